"""What the calibrations share: their errors, their summary, and their outlier limits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from eigenfit._core.lstsq.model import Hyperplane
from eigenfit._data import Problem
from eigenfit._data.frames import make_frame
from eigenfit._data.options import required
from eigenfit._data.problem import Origin
from eigenfit._engine.backend import Native, picking
from eigenfit._engine.linalg.double_word import DoubleWord
from eigenfit._models.affine import affine
from eigenfit._models.distances import Statistic
from eigenfit._models.linear import Linear, moved_to, predictions_in_graph
from eigenfit._models.one_sample import per_sample
from eigenfit._models.report import Report
from eigenfit._models.result import Record, Result, on_host, static, unwrapped

from .outliers import OutlierLimits, listed


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Calibration(Linear, Record):
    """A linear model with `coef` and `intercept` in the original variables.

    The curves have a row for each candidate, and are `None` without cross-validation.
    """

    _plane: Hyperplane
    _one_response: bool = static()
    intercept: Native
    """The fitted value where every predictor is zero: (...), or (..., m)."""
    r2: Native
    """The share of y's variation explained in the training rows, and NaN if it has none."""
    n_samples: Any
    """The rows of positive weight."""
    rmse: Native | None
    """Of each response in the training rows."""
    cv_mse: Native | None = None
    """The folds' average mean squared error, averaged over the responses too."""
    cv_stderr: Native | None = None
    """The standard error of that average."""
    cv_rmse: Native | None = None
    """For each response, the root mean square error of all the held-out rows together."""
    cv_criterion: Native | None = None
    """With several responses: the mean and the standard error that decided, where each response's
    squared error is divided by its variance. PCR and PLS weigh each by its best R²."""
    chance_rmse: Native | None = None
    """For each response, the least `cv_rmse` that a model with no skill is likely to reach."""
    held_out: str | None = static(None)
    """How rows were held out, in words."""
    fold_codes: np.ndarray | None = on_host()
    """If `folds` were labels, a code for each training row's. The limits inherit them."""
    limits: OutlierLimits | None = None
    """From `with_limits`."""

    _title: ClassVar[str]

    @picking
    def coef(self) -> Native:
        """The slope on each predictor: (..., p), or (..., p, m) for several responses."""
        return self._plane.coef[..., 0] if self._one_response else self._plane.coef

    @affine(predictions_in_graph)
    @per_sample
    def predict(self, x: Any) -> Native:
        """Fitted values for the rows of `x`. A frame's columns are matched by name."""
        fit, rows = self._rows(x)
        with rows.backend.scope():
            return fit._squeezed(fit._predictions(rows))

    @per_sample
    def residuals(self, x: Any, y: Any) -> Native:
        """`y - predict(x)`."""
        fit, rows = self._rows(x, required(y))
        with rows.backend.scope():
            return fit._squeezed(fit._residuals(rows))

    def score(self, x: Any, y: Any, *, weights: Any = None) -> Native:
        """R² on these rows, about their own mean, for each response. It can be negative."""
        fit, rows = self._rows(x, required(y), weights)
        with rows.backend.scope():
            return fit._squeezed(fit._score(rows)[..., 0, :])

    @property
    def _graph_parts(self) -> tuple[Any, ...]:
        coef, x_mean, y_mean = self._plane
        return self._one_response, coef, *x_mean, *y_mean

    @property
    def _space(self) -> Any:
        """What has `t2`, `q` and `contributions`."""
        raise NotImplementedError

    def _candidates(self) -> tuple[str, np.ndarray, Any]:
        """What varies along the curves, its values, and the place taken for each response."""
        raise NotImplementedError

    def _choice_notes(self, mean: np.ndarray | None) -> list[str]:
        raise NotImplementedError

    def _with_origin(self, origin: Origin) -> Self:
        inner = {name: part for name, part in vars(self).items() if isinstance(part, Result)}
        moved: dict[str, Any] = {name: part._with_origin(origin) for name, part in inner.items()}
        plane, change = moved_to(self._plane, origin)
        intercept = self.intercept + self._squeezed(change[..., 0, :])
        intercept = unwrapped(self._backend.cast(intercept, plane.coef.dtype))
        return replace(self, _plane=plane, intercept=intercept, **moved)

    def _with_means(self, change: Callable[[DoubleWord], DoubleWord]) -> Self:
        coef, x_mean, y_mean = self._plane
        return replace(self, _plane=Hyperplane(coef, change(x_mean), change(y_mean)))

    def _training_rows(self, x: Any, y: Any) -> tuple[Self, Problem]:
        """This result beside the rows, which must be those that it was fitted to."""
        fit, problem = self._open(self.coef, self._n_predictors, x, y, centred=True)
        self._single("with_limits()")
        source = problem.one_matrix("with_limits").source.sized()
        with source.backend.scope():
            source = source.in_memory()
        if source.rows != int(fit.n_samples):
            raise ValueError(
                f"x has {source.rows} rows, and this was fitted to {int(fit.n_samples)}. "
                "Pass its training rows."
            )
        return fit, replace(problem, source=source)

    @per_sample
    def t2(self, x: Any) -> Native:
        """Hotelling's T² of each sample: its squared distance within the model, in variances."""
        return self._space.t2(x)

    @per_sample
    def q(self, x: Any) -> Native:
        """Each sample's squared distance from the model, after any scaling."""
        return self._space.q(x)

    @per_sample
    def contributions(self, x: Any, statistic: Statistic = "q") -> Native:
        """Each variable's part in each sample's "q" or "t2"; the parts add up to it."""
        return self._space.contributions(x, statistic)

    @per_sample
    def outliers(self, x: Any) -> Native:
        """Whether each sample is beyond either limit, has a gap, or is a training outlier."""
        if self.limits is None:
            raise ValueError("This calibration has no limits. Add them with fit.with_limits(x, y).")
        t2 = self.t2(x)
        q = self.q(x)
        limits = self.limits
        with self._backend.scope():
            return limits._flags(t2, q)

    @property
    def _criterion(self) -> tuple[np.ndarray, np.ndarray] | None:
        fit = self.to("numpy")
        if fit.cv_mse is None:
            return None
        mean, stderr = (fit.cv_mse, fit.cv_stderr) if fit.cv_criterion is None else fit.cv_criterion
        return np.asarray(mean), np.asarray(stderr)

    def table(self) -> Any:
        """A frame of `coef`, with a row for each member of a batch, response and term."""
        fit = self.to("numpy")
        slopes = fit._plane.coef.mT
        terms = np.concat([np.reshape(fit.intercept, (*slopes.shape[:-1], 1)), slopes], axis=-1)
        keys = fit._row_keys(fit._term_names)
        return make_frame(keys, {"coef": terms.ravel()}, self.labels.library)

    def _skill_notes(self, names: Sequence[Any], errors: np.ndarray) -> list[str]:
        if self.chance_rmse is None:
            return []
        lacking = [repr(names[j]) for j in np.flatnonzero(errors >= self.chance_rmse).tolist()]
        which = f" for {listed(lacking)}" * (len(names) > 1)
        note = f"Cross-validation finds no skill{which}: a constant predicts about as well"
        return [note] * bool(lacking)

    def summary(self) -> Report:
        """Each response's errors, how rows were held out, what was chosen, and any limits."""
        fit = self._single("summary()")
        criterion = self._criterion
        names: Sequence[Any] = fit.labels.responses or (
            ["y"] if fit._one_response else fit._response_names
        )
        columns: dict[str, Any] = {"response": [*map(str, names)], "training R²": np.ravel(fit.r2)}
        if fit.rmse is not None:
            columns["training RMSE"] = np.ravel(fit.rmse)
        notes = [f"{fit.n_samples} samples of {fit._n_predictors} variables"]
        notes += ["A response that is constant has no R²"] * bool(np.isnan(fit.r2).any())
        notes += [f"Held out: {fit.held_out}"] * (fit.held_out is not None)
        if fit.cv_rmse is not None and np.max(place := fit._candidates()[2]) < len(fit.cv_rmse):
            curves = fit.cv_rmse.reshape(len(fit.cv_rmse), -1)
            columns["cross-validated RMSE"] = errors = curves[place, np.arange(len(names))]
            notes += fit._skill_notes(names, errors)
        notes += fit._choice_notes(criterion and criterion[0])
        notes += [] if fit.limits is None else fit.limits._notes()
        return Report.of(self._title, notes, [*columns], [*columns.values()])
