"""The result of `ols`."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from .._backend import Native, move, to_numpy, tree_map
from .._input.frames import make_frame
from .._input.options import check_choice
from .._linalg.matrices import above
from .._lstsq.fit import degrees_of_freedom
from .._lstsq.model import Model, block_leverage
from .._lstsq.solve import SOLVER_NAMES
from .._report import Report
from .._result import scoped, scoped_property, static, unwrapped
from .._sources import Source
from .condition import condition_number, wide_ridge_condition
from .diagnostics import (
    Errors,
    Scale,
    Span,
    Statistic,
    block_half_width,
    deletion_statistic,
    leverage_from_rows,
)
from .inference import Inference
from .model import LinearResult
from .tables import regression_report, table_columns


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OLSResult(LinearResult):
    """A least-squares fit. It is frozen and holds no training rows.

    Methods that take rows need `weights` too if the fit had them and the answer depends on them.
    """

    has_constant: Native
    """Whether there is an intercept, or the columns can make one. If not, R² is about zero."""
    rank: Native
    """Of the centred design, not counting the intercept."""
    n_dropped: Any
    """The rows that `missing="drop"` left out."""
    df_resid: Any
    n_clusters: Native | None
    cov_type: str | None = static()
    """The kind of standard errors, or `None` for a ridge fit, which has none."""

    # The rest supports the methods. See `Fit` and `Robust` for what each holds.
    has_intercept: bool = static()
    is_weighted: bool = static()
    residual_rms: Native
    y_rms: Native
    x_spread: Native
    whitener: Native
    identified: Native
    root_weight: Native
    log_weight: Native
    solver_code: Native
    span: Native | None
    x_size: Native | None
    rank_threshold: Native | None
    """These three are kept only for a deficient design."""
    ridge: Native | None
    """Kept only for a wide fit, whose whitener covers no more than the span of the rows.
    A large such fit has an empty whitener, which would otherwise be as large as a dense x."""
    robust_stderr: Native | None
    wald: Native | None
    score_factor: Native | None
    decided: Native | None
    pivotal: Native | None

    # The fit

    @scoped_property
    def condition(self) -> Native:
        """The condition number of the centred, scaled design; infinite if it is deficient."""
        xp, model = self._backend.xp, self._model
        if not self.whitener.shape[-1]:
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
        return self._slopes(self._inference.t)

    @scoped_property
    def intercept_tvalue(self) -> Native:
        return self._last(self._inference.t)

    @scoped_property
    def pvalue(self) -> Native:
        """Two-sided, on `df_resid` degrees of freedom, or on G - 1 with G clusters."""
        return self._slopes(self._inference.p)

    @scoped_property
    def intercept_pvalue(self) -> Native:
        return self._last(self._inference.p)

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
        return self._last(self._inference.adjusted_r2)

    @scoped_property
    def fvalue(self) -> Native:
        """F against a constant model, or else against zero; a Wald test with robust errors."""
        return self._last(self._inference.f)

    @scoped_property
    def f_pvalue(self) -> Native:
        return self._last(self._inference.f_p)

    @scoped_property
    def log_likelihood(self) -> Native:
        return self._last(-0.5 * self._inference.deviance(0.0))

    @scoped_property
    def aic(self) -> Native:
        """As in statsmodels. R also counts sigma as a parameter, and so reports 2 more."""
        return self._last(self._inference.deviance(2.0))

    @scoped_property
    def bic(self) -> Native:
        """As in statsmodels. R reports log(n) more."""
        return self._last(self._inference.deviance(self._backend.xp.log(self._inference.n)))

    # Single rows

    def predict_interval(
        self,
        x: Any,
        level: float = 0.95,
        *,
        kind: Literal["prediction", "confidence"] = "prediction",
        weights: Any = None,
    ) -> Native:
        """Limits for a new value at each row, or for the mean, along a new last axis.

        They are NaN for a row that the fit knows nothing about: one outside the span of a
        deficient design, or, with robust errors, one that rests on a single row or cluster.
        """
        check_choice("kind", kind, ("prediction", "confidence"))
        is_new = kind == "prediction"
        fit, rows = self._weighted_rows(x, None, weights) if is_new else self._rows(x)
        with fit._backend.scope():
            inference, model = fit._inference, fit._model
            sigma, t = inference.sigma if is_new else None, inference.t_multiplier(level)
            m = model.plane.coef.shape[-1]
            width = rows.map(m, block_half_width, model, fit._errors, sigma, t)
            signs = fit._backend.from_numpy(np.array([-1.0, 1.0]), fit.coef.dtype)
            centre = rows.project(model.plane.prediction())
            return fit._squeezed(centre)[..., None] + fit._squeezed(width)[..., None] * signs

    def leverage(self, x: Any, *, weights: Any = None) -> Native:
        """The diagonal of the hat matrix, for the rows that were fitted."""
        fit, rows = self._weighted_rows(x, None, weights)
        with fit._backend.scope():
            if not fit.whitener.shape[-1]:
                return leverage_from_rows(rows, fit._model, fit.ridge, fit.n_samples)[..., 0]
            return rows.map(1, block_leverage, fit._model)[..., 0]

    def studentized_residuals(
        self, x: Any, y: Any, *, weights: Any = None, external: bool = True
    ) -> Native:
        """Residuals over their deviations, estimated without their own row if `external`."""
        return self._deletion(x, y, weights, "external" if external else "internal")

    def cooks_distance(self, x: Any, y: Any, *, weights: Any = None) -> Native:
        """How far the fit would move without each of the rows that were fitted."""
        return self._deletion(x, y, weights, "cook")

    # Tables

    def table(self, level: float = 0.95) -> Any:
        """A frame with a row for each term, in the frame library of the input."""
        return make_frame(*table_columns(self._single("table()"), level), self.labels.library)

    def summary(self, level: float = 0.95) -> Report:
        """The table and the fit's statistics, as text that a notebook shows as HTML."""
        return regression_report(self._single("summary()"), level)

    def _repr(self) -> str:
        p, one = self.x_mean.shape[-1], self._one_response
        m = 1 if one else self.coef.shape[-1]

        def details() -> str:
            r2 = f", r2={float(self.r2):.4g}" if one else ""
            return f"n_samples={int(self.n_samples)}, rank={int(self.rank)}{r2}"

        return self._described(f"predictors={p}" + f", responses={m}" * (m > 1), details)

    # The fields as the kernels want them

    def _slopes(self, terms: Native) -> Native:
        return self._squeezed(terms[..., :-1, :])

    def _last(self, terms: Native) -> Native:
        return self._squeezed(terms[..., -1, :])

    @property
    def _terms(self) -> Native:
        return above(self._plane.coef, self._response_row(self.intercept))

    @property
    def _model(self) -> Model:
        rms, spread = self._response_row(self.residual_rms), self.x_spread[..., None, :]
        root_weight = self.root_weight[..., None, None]
        return Model(self._plane, rms, spread, self.whitener, root_weight, self.has_intercept)

    @property
    def _inference(self) -> Inference:
        if self.cov_type is None:
            raise ValueError(
                "A ridge fit is biased, so the usual standard errors, tests and intervals do not "
                "apply to it. Fit with ridge=0 for inference."
            )
        backend, terms, xp = self._backend, self._terms, self._backend.xp

        def as_float(counts: Any) -> Native:
            counts = np.asarray(counts) if isinstance(counts, int) else counts
            return move(counts, backend, terms.dtype)[..., None, None]

        counts = (self.n_samples, self.rank, self.has_constant, self.n_clusters)
        n, rank, constant, clusters = tree_map(as_float, counts)
        df = degrees_of_freedom(n, rank, self.has_intercept, constant, clusters)
        residual, test = (xp.where(d > 0, d, xp.nan) for d in (df.residual, df.test))
        is_term = backend.arange(terms.shape[-2]) < terms.shape[-2] - (not self.has_intercept)
        estimated, robust = (self.identified & is_term)[..., None], (self.robust_stderr, self.wald)
        r2, y_rms = self._response_row(self.r2), self._response_row(self.y_rms)
        df, log_weight = df._replace(residual=residual, test=test), self.log_weight[..., None, None]
        return Inference(self._model, terms, estimated, r2, y_rms, n, df, log_weight, *robust)

    @property
    def _errors(self) -> Errors:
        if self.robust_stderr is not None and self.score_factor is None:
            raise ValueError(
                "The robust covariance matrices of this many responses would have been far larger "
                "than the data, so they were not kept. Fit fewer responses at once for intervals."
            )
        inference, span = self._inference, None
        if self.span is not None and self.x_size is not None and self.rank_threshold is not None:
            span = Span(self.span, self.x_size[..., None, :], self.rank_threshold[..., None, None])
        return Errors(inference.n, inference.df.residual, self.score_factor, self.pivotal, span)

    def _weighted_rows(self, x: Any, y: Any, weights: Any) -> tuple[Self, Source]:
        if self.is_weighted and weights is None:
            raise ValueError("This fit has weights, so pass weights= for these rows too.")
        return self._rows(x, y, weights)

    def _deletion(self, x: Any, y: Any, weights: Any, statistic: Statistic) -> Native:
        fit, rows = self._weighted_rows(x, y, weights)
        with fit._backend.scope():
            inference = fit._inference
            scale = Scale(inference.sigma, inference.df)
            values = deletion_statistic(rows, fit._model, scale, statistic, inference.n)
            return fit._squeezed(values)
