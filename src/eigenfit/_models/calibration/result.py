"""What the calibrations share: their errors, their summary, and their outlier limits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, cast

import numpy as np

from eigenfit._core.lstsq.model import Hyperplane
from eigenfit._core.summary.solve import summarise
from eigenfit._data import Problem
from eigenfit._data.diagnosis import FILL_REMEDY
from eigenfit._data.frames import make_frame
from eigenfit._data.options import required
from eigenfit._data.problem import Origin
from eigenfit._engine.backend import Native, or_on_host, picking, to_numpy
from eigenfit._engine.linalg.double_word import DoubleWord
from eigenfit._engine.primitives.blocks import row_weights
from eigenfit._engine.sources import Source
from eigenfit._models.affine import affine
from eigenfit._models.distances import Statistic
from eigenfit._models.hints import A, on_rows
from eigenfit._models.linear import Linear, moved_to, predictions_in_graph
from eigenfit._models.one_sample import per_sample
from eigenfit._models.report import Report
from eigenfit._models.result import Record, Result, on_host, scoped_property, static, unwrapped

from .folds import Folds, Splits, read_folds
from .held_out import HeldOut
from .outliers import OutlierLimits, listed
from .validate import one_problem

# The training rows give their errors again to this share of y's deviation, even in float32.
SAME_RMSE = 1e-3


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Calibration(Linear[A], Record[A]):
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
    cv_mse: A | None = None
    """The folds' average mean squared error, averaged over the responses too."""
    cv_stderr: A | None = None
    """The standard error of that average."""
    cv_rmse: Native | None = None
    """For each response, the root mean square error of all the held-out rows together."""
    cv_criterion: A | None = None
    """(2, candidates): the mean and the standard error that decided, where each response's squared
    error is divided by its variance. PCR and PLS weigh several responses by their best R²."""
    chance_rmse: Native | None = None
    """For each response, the least `cv_rmse` that a model with no skill is likely to reach."""
    held_out: str | None = static(None)
    """How rows were held out, in words."""
    fold_codes: np.ndarray | None = on_host()
    """If `folds` were labels, a code for each training row's. The limits inherit them."""
    # Each response's root mean square about its mean, which `cv_r2` measures against.
    _y_rms: Native | None = None
    # The `rule` of the folds; or if they were given, the two parts of their `Splits`.
    _folds: str | int | tuple[int, ...] | None = static("default")
    _splits: np.ndarray | None = on_host(None)
    limits: OutlierLimits | None = None
    """From `with_limits`."""

    _title: ClassVar[str]

    @picking
    def coef(self) -> A:
        """The slope on each predictor: (..., p), or (..., p, m) for several responses."""
        return cast(A, self._plane.coef[..., 0] if self._one_response else self._plane.coef)

    @property
    def _chosen_rmse(self) -> np.ndarray:
        curves = to_numpy(self.cv_rmse).reshape(-1, self._n_responses)
        return np.asarray(curves[self._candidates()[2], np.arange(self._n_responses)])

    @scoped_property
    def cv_r2(self) -> Native | None:
        """For each response, the R² of this model's held-out predictions. It can be negative."""
        if self.cv_rmse is None or self._y_rms is None:
            return None
        is_constant = np.isnan(to_numpy(self.r2))
        r2 = np.where(is_constant, np.nan, 1 - (self._chosen_rmse / to_numpy(self._y_rms)) ** 2)
        return self._squeezed(self._backend.from_numpy(r2, self._plane.coef.dtype))

    @on_rows
    @or_on_host
    def cross_predict(self, x: Any, y: Any, *, folds: Any = None, weights: Any = None) -> Native:
        """For the training rows: each one's prediction by this model, refitted without its fold.

        By default the folds are those of the fit. A row that they hold out several times gets the
        mean of its predictions, and one that they never do gets NaN.
        """
        self._single("cross_predict()")
        self._check_weighted(weights is not None)
        options = {"weights": weights, "centred": self._centres}
        fit, problem = self._open(self.coef, self._n_predictors, x, required(y), **options)
        problem = one_problem(problem.without_gradient("cross_predict"), "cross_predict")
        problem = replace(problem, one_response=self._one_response)
        problem.check_weights()
        source = problem.source
        with problem.solving(2, FILL_REMEDY):
            sums = summarise(source.widened(), center=True, gram=False, min_rows=2)
            shape = int(to_numpy(sums.n).item()), source.responses
            if shape != (expected := (int(fit.n_samples), self._n_responses)):
                raise ValueError(
                    f"y has {shape} samples and responses, and this was fitted to {expected}. Pass "
                    "its training rows, or for new ones use predict."
                )
            splits = (
                fit._own_splits(problem) if folds is None else read_folds(folds, problem).splits
            )
            held_out = fit._held_out_errors(source, splits)
            if folds is None:
                self._check_order(held_out.rmse(to_numpy(source.widened().gather(row_weights))))
            values = held_out.predictions(source.host_responses())
            values = values if problem.origin is None else values + problem.origin.y
            return self._squeezed(source.backend.from_numpy(values, source.dtype))

    def _check_order(self, rmse: np.ndarray) -> None:
        """Folds go by position, so rows in another order could leak from one into another."""
        if self._y_rms is None or self._folds in ("default", "loo"):
            return
        if np.any(abs(rmse - self._chosen_rmse) > SAME_RMSE * to_numpy(self._y_rms)):
            raise ValueError(
                "These rows do not give the fit's own cross-validated errors. Pass its training "
                "rows in their order, or else pass folds= for them."
            )

    def _own_splits(self, problem: Problem) -> Splits:
        if self._folds == "default":
            return self._default_folds(problem).splits
        if isinstance(self._folds, str | int):
            return read_folds(self._folds, problem).splits
        if self._folds is None or self._splits is None or len(self._splits) != problem.source.rows:
            raise ValueError("This fit does not know the folds of these rows. Pass folds=.")
        return Splits(to_numpy(self._splits), self._folds)

    def _default_folds(self, problem: Problem) -> Folds:
        return read_folds(None, problem)

    def _check_weighted(self, has_weights: bool) -> None:
        if has_weights:
            raise ValueError("This fit was made without weights, so leave them out here too.")

    @property
    def _centres(self) -> bool:
        return True

    def _held_out_errors(self, source: Source, splits: Splits) -> HeldOut:
        raise NotImplementedError

    @on_rows
    @affine(predictions_in_graph)
    @per_sample
    def predict(self, x: Any) -> Native:
        """Fitted values for the rows of `x`. A frame's columns are matched by name."""
        fit, rows = self._rows(x)
        with rows.backend.scope():
            return fit._squeezed(fit._predictions(rows))

    @on_rows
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

    @on_rows
    @per_sample
    def t2(self, x: Any) -> Native:
        """Hotelling's T² of each sample: its squared distance within the model, in variances."""
        return self._space.t2(x)

    @on_rows
    @per_sample
    def q(self, x: Any) -> Native:
        """Each sample's squared distance from the model, after any scaling."""
        return self._space.q(x)

    @on_rows
    @per_sample
    def contributions(self, x: Any, statistic: Statistic = "q") -> Native:
        """Each variable's part in each sample's "q" or "t2"; the parts add up to it."""
        return self._space.contributions(x, statistic)

    @on_rows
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
        if fit.cv_rmse is not None and np.max(fit._candidates()[2]) < len(fit.cv_rmse):
            columns["cross-validated RMSE"] = errors = fit._chosen_rmse
            if (cv_r2 := fit.cv_r2) is not None:
                columns["cross-validated R²"] = np.ravel(cv_r2)
            notes += fit._skill_notes(names, errors)
        notes += fit._choice_notes(criterion and criterion[0])
        notes += [] if fit.limits is None else fit.limits._notes()
        return Report.of(self._title, notes, [*columns], [*columns.values()])
