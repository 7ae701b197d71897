"""The result of `ols` and `lm`."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from eigenfit._core.lstsq.model import block_leverage
from eigenfit._core.lstsq.solve import SOLVER_NAMES
from eigenfit._data.frames import make_frame
from eigenfit._data.options import check_choice
from eigenfit._engine.backend import Array, Native, to_numpy
from eigenfit._engine.linalg.entries import total
from eigenfit._engine.sources import Source
from eigenfit._models.affine import affine
from eigenfit._models.report import Report
from eigenfit._models.result import scoped, scoped_property, unwrapped

from .anova import anova_table
from .condition import condition_number, wide_ridge_condition
from .contrasts import Contrast, covariance_matrix, test_contrast
from .diagnostics import Deletion, Scale, block_half_width, deletion_statistic, leverage_from_rows
from .fields import LeastSquares
from .model import GRAPH_FIELDS, predictions_in_graph
from .moderation import adjusted_in_family, moderated
from .rows import Compute, NewRows, new_rows
from .tables import one_term, regression_report, response_names, table_columns


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OLSResult(LeastSquares):
    """A least-squares fit. It is frozen and holds no training rows.

    Methods that take rows need `weights` too if the fit had them and the answer depends on them,
    and likewise the labels `by` or `absorb`. A frame supplies labels from its columns of the same
    names. For a fit from `lm` it also supplies y, and weights that were named.
    """

    # The fit

    @scoped_property
    def condition(self) -> Native:
        """The condition number of the centred, scaled design; infinite if it is deficient."""
        xp, model = self._backend.xp, self._model
        if 0 in self.whitener.shape[-2:]:
            return unwrapped(xp.full_like(self.root_weight, xp.nan))
        condition = condition_number(self.whitener, self.rank[..., None, None])
        if self.ridge is not None:
            ridge = self.ridge[..., None, None]
            roots = xp.sqrt(ridge) / model.root_weight / model.spread
            condition = xp.where(ridge == 0, condition, wide_ridge_condition(self.whitener, roots))
        return unwrapped(xp.where(self.ok, condition[..., 0, 0], xp.nan))

    @property
    def solver(self) -> str:
        """How the fit was found; in a batch, for its hardest member."""
        return SOLVER_NAMES[to_numpy(self.solver_code).max()]

    @property
    def formula(self) -> str | None:
        """From `lm`: its text."""
        return None if self.design is None else self.design.formula

    @property
    def groups(self) -> np.ndarray | None:
        """With `by`: the label of each member of the batch, or a tuple of them."""
        if self.grouping is None:
            return None
        first, *others = self.grouping.columns
        return np.fromiter(self.grouping.keys(), object) if others else first.copy()

    @property
    def within_r2(self) -> Native | None:
        """With absorbed effects: the share that x explains of the variation that they leave."""
        return None if self.absorbed is None else self.absorbed.r2

    @property
    def n_singletons(self) -> int:
        """The rows left out because an absorbed effect would have fitted them exactly."""
        return 0 if self.absorbed is None else self.absorbed.n_singletons

    def effects(self) -> dict[str, Any]:
        """For each absorbed factor, a frame of its levels' effects, to be added to `x @ coef`.

        The factor with most levels carries the overall level. Each other averages zero over the
        rows of each connected set, so effects can be compared only within one.
        """
        if self.absorbed is None:
            raise ValueError(
                "This fit absorbed no effects. Fit with absorb=, or with y ~ x | group."
            )
        coef, x_mean, y_mean = self.to("numpy")._model.widened().plane
        level = (y_mean.high - x_mean.high @ coef) + (y_mean.low - x_mean.low @ coef)
        names = ["effect"] if self._one_response else response_names(self)
        return self.absorbed._frames(np.asarray(level), names)

    @scoped
    def vif(self) -> Native:
        """The factor by which collinearity inflates each coefficient's variance: 1 / (1 - R²).

        That R² is of its column on the others: uncentred without an intercept, and within any
        absorbed effects. The factor is infinite for a coefficient that is not identified.
        """
        xp, whitener = self._backend.xp, self._inference.model.whitener
        factors = xp.where(
            self.identified[..., :-1], total(whitener * whitener, -1)[..., 0], xp.inf
        )
        return xp.where(self.ok[..., None], factors, xp.nan)

    # Inference

    @scoped_property
    def sigma(self) -> Native:
        """The residual standard deviation of a row of unit weight."""
        return self._last(self._inference.sigma)

    @scoped_property
    def stderr(self) -> Native:
        """Standard errors of `coef`; NaN where the data cannot give one, and `summary` says why."""
        return self._slopes(self._inference.stderr)

    @scoped_property
    def intercept_stderr(self) -> Native:
        """NaN if the model has no intercept."""
        return self._last(self._inference.stderr)

    @scoped_property
    def tvalue(self) -> Native:
        """`coef` over `stderr`."""
        return self._slopes(self._inference.t)

    @scoped_property
    def intercept_tvalue(self) -> Native:
        """`intercept` over its standard error."""
        return self._last(self._inference.t)

    @scoped_property
    def pvalue(self) -> Native:
        """Two-sided, on `df_resid` degrees of freedom, or G - 1 with G clusters or times."""
        return self._slopes(self._inference.p)

    @scoped_property
    def intercept_pvalue(self) -> Native:
        """As `pvalue`, for the intercept."""
        return self._last(self._inference.p)

    @scoped_property
    def adjusted_pvalue(self) -> Native:
        """The false discovery rate at each p-value, among that term's tests of all responses.

        With one response it is among the groups of `by`, and with neither it is an error.
        """
        return self._slopes(adjusted_in_family(self._inference.p, self.grouping is not None))

    @scoped
    def conf_int(self, level: float = 0.95) -> Native:
        """Confidence limits for `coef`, lower and upper along a new last axis."""
        return self._backend.xp.stack([*map(self._slopes, self._inference.bounds(level))], axis=-1)

    @scoped
    def intercept_conf_int(self, level: float = 0.95) -> Native:
        """Confidence limits for `intercept`."""
        return self._backend.xp.stack([*map(self._last, self._inference.bounds(level))], axis=-1)

    @scoped_property
    def adjusted_r2(self) -> Native:
        """R², less what that many predictors would explain by chance."""
        return self._last(self._unmoderated._inference.adjusted_r2)

    @scoped_property
    def fvalue(self) -> Native:
        """F against a constant model, or else against zero.

        With robust errors it is a Wald test, and NaN if clusters are too few or one decides a term.
        """
        return self._last(self._inference.f)

    @scoped_property
    def f_pvalue(self) -> Native:
        """Of `fvalue`."""
        return self._last(self._inference.f_p)

    @scoped_property
    def adjusted_f_pvalue(self) -> Native:
        """The false discovery rate at each `f_pvalue`, among all the responses or else groups."""
        return self._last(adjusted_in_family(self._inference.f_p, self.grouping is not None))

    @scoped_property
    def log_likelihood(self) -> Native:
        """Under normal errors, as in statsmodels."""
        return self._last(-0.5 * self._unmoderated._inference.deviance(0.0))

    @scoped_property
    def aic(self) -> Native:
        """As in statsmodels. R also counts sigma as a parameter, and so reports 2 more."""
        return self._last(self._unmoderated._inference.deviance(2.0))

    @scoped_property
    def bic(self) -> Native:
        """As in statsmodels. R reports log(n) more."""
        return self._last(
            self._unmoderated._inference.deviance(self._backend.xp.log(self._inference.n))
        )

    @scoped_property
    def cov(self) -> Native:
        """The covariance matrix of `coef`: (..., p, p), or (..., m, p, p) for m responses."""
        matrices = covariance_matrix(self)
        return matrices[..., 0, :, :] if self._one_response else matrices

    @scoped
    def test(self, hypothesis: Any, value: Any = None) -> Contrast:
        """Test linear combinations of the coefficients together, under the fit's kind of errors.

        Parameters
        ----------
        hypothesis : str, list of str, or array, (r, p) or (p,)
            Equations in the names that `table()` shows, such as `"a = b, 2 * c + d = 1"`. A side
            that is left out is zero, and a formula's term stands for all its columns. A matrix
            has a column for each coefficient, and may have a first one for the intercept.
        value : number or array, (r,), optional
            What a matrix's combinations are tested against. By default, zero.
        """
        return test_contrast(self, hypothesis, value)

    def anova(self, type: Literal[1, 2, 3] = 2) -> Any:
        """A frame of df, sum_sq, fvalue and pvalue for each term of the formula, or else column.

        Type 1 tests a term after those before it, and type 2 after all that do not contain it.
        Type 3 tests it after all the others, as if every factor's contrasts summed to zero.
        """
        return anova_table(self.to("numpy"), type)

    @scoped
    def moderated(self) -> Self:
        """The fit with each response's variance drawn towards the others' (Smyth 2004).

        Its `sigma`, errors, t and F tests, intervals and contrasts all use the moderated variance.
        """
        return moderated(self, False)

    @scoped_property
    def prior_df(self) -> Native:
        """If moderated: how many rows' worth of residuals the common variance counts for."""
        return None if self.prior is None else unwrapped(self.prior[..., 0])

    @scoped_property
    def prior_variance(self) -> Native:
        """If moderated: the variance that the responses are drawn towards."""
        return None if self.prior is None else self.prior[..., 1] ** 2

    # Single rows

    @affine(predictions_in_graph, *GRAPH_FIELDS)
    def predict(self, x: Any, *, by: Any = None, absorb: Any = None) -> Native:
        """Fitted values for the rows of `x`. A frame's columns are matched by name.

        From `lm` they are NaN where the fitted rows cannot tell, as in an empty cell of `a * b`.
        """
        rows = new_rows(self, x, by=by, absorb=absorb)
        return self._per_row(rows, LeastSquares._predictions, 1)

    def residuals(self, x: Any, y: Any = None, *, by: Any = None, absorb: Any = None) -> Native:
        """`y - predict(x)`."""
        rows = new_rows(self, x, y, with_y=True, by=by, absorb=absorb)
        return self._per_row(rows, LeastSquares._residuals, -1)

    def score(
        self, x: Any, y: Any = None, *, weights: Any = None, by: Any = None, absorb: Any = None
    ) -> Native:
        """R² on these rows, about their own mean, for each response and group.

        It is NaN if any row has no prediction or no y.
        """
        rows = new_rows(self, x, y, with_y=True, weights=weights, scores=True, by=by, absorb=absorb)
        scores = rows.summarised(lambda fit, source: fit._score(source, rows.effects))
        with rows.source.backend.scope():
            return self._squeezed(scores[..., 0, :])

    def predict_interval(
        self,
        x: Any,
        level: float = 0.95,
        *,
        kind: Literal["prediction", "confidence"] = "prediction",
        weights: Any = None,
        by: Any = None,
    ) -> Native:
        """Limits for a new value at each row, or for the mean, along a new last axis.

        They are NaN for a row that the fit knows nothing about: one that breaks a pattern that
        tied the fitted columns together, or, with robust errors, one that rests on a single row or
        cluster.
        """
        is_new = check_choice("kind", kind, ("prediction", "confidence")) == "prediction"
        weights = weights if is_new else None
        rows = self._measured("predict_interval", x, weights=weights, weighted=is_new, by=by)

        def half_widths(fit: LeastSquares, source: Source) -> Array:
            inference = fit._inference
            model = inference.model
            sigma, t = inference.sigma if is_new else None, inference.t_multiplier(level)
            return source.map(
                model.plane.coef.shape[-1], block_half_width, model, fit._errors, sigma, t
            )

        width = self._per_row(rows, half_widths)
        centre, backend = self._per_row(rows, LeastSquares._predictions), rows.source.backend
        with backend.scope():
            signs = backend.from_numpy(np.array([-1.0, 1.0]), rows.fit.coef.dtype)
            return centre[..., None] + width[..., None] * signs

    def leverage(self, x: Any, *, weights: Any = None, by: Any = None) -> Native:
        """The diagonal of the hat matrix, for the rows that were fitted."""

        def leverages(fit: LeastSquares, source: Source) -> Array:
            if not fit.whitener.shape[-1]:
                return leverage_from_rows(source, fit._model, fit.ridge, fit.n_samples)
            return source.map(1, block_leverage, fit._model)

        rows = self._measured("leverage", x, weights=weights, weighted=True, by=by)
        with rows.source.backend.scope():
            return rows.each(leverages)[..., 0]

    def studentized_residuals(
        self, x: Any, y: Any = None, *, weights: Any = None, external: bool = True, by: Any = None
    ) -> Native:
        """Residuals over their deviations, estimated without their own row if `external`."""
        statistic: Deletion = "external" if external else "internal"
        return self._deletion("studentized_residuals", statistic, x, y, weights=weights, by=by)

    def cooks_distance(
        self, x: Any, y: Any = None, *, weights: Any = None, by: Any = None
    ) -> Native:
        """How far the fit would move without each of the rows that were fitted.

        Where a row holds nearly all of a leverage or of the residual sum of squares, this and
        `studentized_residuals` refit without it. That needs all the fitted rows and their values;
        for a subset, a Dask array or under `jit`, such a row gets NaN.
        """
        return self._deletion("cooks_distance", "cook", x, y, weights=weights, by=by)

    def _per_row(self, rows: NewRows, compute: Compute, sign: int = 0) -> Native:
        """With any absorbed effects added, times `sign`."""
        with rows.source.backend.scope():
            values = rows.each(compute)
            return self._squeezed(values if rows.effects is None else values + sign * rows.effects)

    def _measured(self, method: str, x: Any, y: Any = None, **more: Any) -> NewRows:
        """Rows for a method that needs their leverage."""
        if self.absorbed is not None:
            raise ValueError(
                f"{method} does not combine with absorbed effects, whose leverages are never "
                "computed. Put the factors among the predictors, as in y ~ x + C(group)."
            )
        return new_rows(self, x, y, **more)

    def _deletion(self, method: str, statistic: Deletion, x: Any, y: Any, **more: Any) -> Native:
        def values(fit: LeastSquares, source: Source) -> Array:
            inference = fit._unmoderated._inference
            scale = Scale(inference.sigma, inference.df)
            return deletion_statistic(source, fit._model, scale, statistic, inference.n)

        return self._per_row(
            self._measured(method, x, y, with_y=True, weighted=True, **more), values
        )

    # Tables

    def table(self, level: float = 0.95, *, term: Any = None) -> Any:
        """A frame with a row for each term, response and group, in the library of the input.

        With a `term`, it lists that one alone, most significant first, with `adjusted_pvalue` if
        there are several responses or groups. A term that cannot be estimated is NaN.
        """
        if isinstance(level, str):
            raise TypeError(f"level is a number. For one term, pass term={level!r}.")
        fit = self.to("numpy")
        columns = table_columns(fit, level) if term is None else one_term(fit, level, term)
        return make_frame(*columns, self.labels.library)

    def summary(self, level: float = 0.95) -> Report:
        """The table and the fit's statistics, as text that a notebook shows as HTML."""
        fit = self._single("summary()") if self.grouping is None else self.to("numpy")
        return regression_report(fit, level)

    def _repr(self) -> str:
        p, one = self.x_mean.shape[-1], self._one_response
        m = 1 if one else self.coef.shape[-1]

        def details() -> str:
            r2 = f", r2={float(to_numpy(self.r2)):.4g}" if one else ""
            return f"n_samples={int(self.n_samples)}, rank={int(self.rank)}{r2}"

        return self._described(f"predictors={p}" + f", responses={m}" * (m > 1), details)
