"""What a least-squares result holds, and the same as the kernels want it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from eigenfit._core.lstsq.equilibrate import rank_threshold
from eigenfit._core.lstsq.fit import degrees_of_freedom
from eigenfit._core.lstsq.model import Hyperplane, Model
from eigenfit._data import Origin
from eigenfit._data.formula.design import Design
from eigenfit._data.levels import Levels
from eigenfit._engine.backend import Array, Native, move, tree_map
from eigenfit._engine.linalg.entries import at_least
from eigenfit._engine.linalg.matrices import above
from eigenfit._engine.linalg.precision import SINGLE
from eigenfit._engine.sources import Source
from eigenfit._models.result import static, unwrapped

from .absorbed import Absorbed
from .diagnostics import Errors, Span, block_gaps
from .inference import Explained, Inference
from .model import LinearResult


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LeastSquares(LinearResult):
    has_constant: Native
    """Whether there is an intercept, or the columns can make one. If not, R² is uncentred."""
    rank: Native
    """Of the centred design, not counting the intercept."""
    n_dropped: Any
    """The rows that `missing="drop"` left out."""
    df_resid: Any
    """The rows less the parameters."""
    n_clusters: Native | None
    """With several cluster variables, the number in the one that has fewest. With `time`, the
    number of distinct times."""
    lags: Native | None = None
    """With `cov_type="hac"`: how many rows or times apart errors were allowed to be correlated."""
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
    # These three are kept only for a deficient design.
    rank_threshold: Native | None
    # Kept only for a wide fit, whose whitener covers no more than the span of the rows. A large
    # such fit has an empty whitener, which would otherwise be as large as a dense x.
    ridge: Native | None
    robust_stderr: Native | None
    wald: Native | None
    score_factor: Native | None
    decided: Native | None
    pivotal: Native | None
    shared_factor: Native | None = None
    cluster_ways: int = static(1)
    # If moderated, (..., 3): the prior's degrees of freedom, its deviation, and the degrees of
    # freedom that it was estimated from.
    prior: Native | None = None
    # If `coef` or `intercept` has NaN for what cannot be estimated: (..., p + 1, m), the slopes
    # and last the intercept of one fit to the rows. Any other predicts what can be estimated alike.
    working_terms: Native | None = None
    absorbed: Absorbed | None = None
    grouping: Levels | None = static(None)
    n_unlabelled: int = static(0)
    """With `by`: the rows that were dropped for lack of a group."""
    design: Design | None = static(None)

    @property
    def _is_affine(self) -> bool:
        return self.design is None and self.grouping is None and self.absorbed is None

    def _cast(self, bits: int) -> Self:
        fit = super()._cast(bits)
        if fit.rank_threshold is None or bits > 32:
            return fit
        # New rows must be allowed the rounding of the narrower span.
        least = rank_threshold(SINGLE.eps, fit.x_mean.shape[-1])
        return replace(fit, rank_threshold=unwrapped(at_least(fit.rank_threshold, float(least))))

    def _slopes(self, terms: Native) -> Native:
        return self._squeezed(terms[..., :-1, :])

    def _last(self, terms: Native) -> Native:
        return self._squeezed(terms[..., -1, :])

    @property
    def _plane(self) -> Hyperplane:
        plane, terms = super()._plane, self.working_terms
        return plane if terms is None else plane._replace(coef=terms[..., :-1, :])

    @property
    def _intercept_row(self) -> Array:
        terms = self.working_terms
        return super()._intercept_row if terms is None else terms[..., -1:, :]

    @property
    def _terms(self) -> Native:
        return above(self._plane.coef, self._intercept_row)

    @property
    def _is_term(self) -> Native:
        """Whether the model has each of `_terms`, as it may not the intercept."""
        p = self.x_mean.shape[-1]
        return self._backend.arange(p + 1) < p + self.has_intercept

    @property
    def _estimates(self) -> Native:
        """The terms, with NaN for those that the data does not identify."""
        xp = self._backend.xp
        return xp.where((self.identified | ~self._is_term)[..., None], self._terms, xp.nan)

    def _showing_estimates(self) -> Self:
        """With NaN in `coef`, `intercept` and predictions for whatever cannot be estimated."""
        estimates = self._estimates
        shown = {"coef": self._slopes(estimates), "intercept": self._last(estimates)}
        return replace(self, **shown, working_terms=self._terms)

    @property
    def _span(self) -> Span | None:
        if self.span is None or self.x_size is None or self.rank_threshold is None:
            return None
        return Span(self.span, self.x_size[..., None, :], self.rank_threshold[..., None, None])

    def _gaps(self, rows: Source) -> Array | None:
        """For a fit that shows only estimates: NaN for each row that has none, or else zero."""
        if self.working_terms is None or self.absorbed is not None or self._span is None:
            return None
        n = move(self.n_samples, self._backend, self.coef.dtype)[..., None, None]
        return rows.x_alone().map(1, block_gaps, self._model, self._span, n)

    def _predictions(self, rows: Source) -> Array:
        values, gaps = super()._predictions(rows), self._gaps(rows)
        return values if gaps is None else values + gaps

    def _residuals(self, rows: Source) -> Array:
        values, gaps = super()._residuals(rows), self._gaps(rows)
        return values if gaps is None else values + gaps

    def _score(self, rows: Source, effects: Array | None = None) -> Array:
        return super()._score(rows, self._gaps(rows) if effects is None else effects)

    def _with_origin(self, origin: Origin) -> Self:
        means = self._mean_plus("x_mean", origin.x) | self._mean_plus("y_mean", origin.y)
        if self.absorbed is not None:
            return replace(self, **means)
        intercept = self._intercept_at(origin)
        terms = None if self.working_terms is None else above(self._plane.coef, intercept)
        return replace(self, **means, intercept=self._last(intercept), working_terms=terms)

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
        if clusters is not None and self.cov_type == "hac":
            # Times that are all distinct only order the rows, and add no degrees of freedom.
            spare = as_float(self.df_resid)
            clusters = xp.minimum(clusters, spare + 1)
        absorbed = 0 if self.absorbed is None else self.absorbed.n_parameters
        df = degrees_of_freedom(n, rank, self.has_intercept, constant, clusters, absorbed)
        residual, test = (xp.where(d > 0, d, xp.nan) for d in (df.residual, df.test))
        estimated = (self.identified & self._is_term)[..., None]
        robust = self.robust_stderr, self.wald
        whole, tested = (
            Explained(self._response_row(part.r2), self._response_row(part.y_rms))
            for part in (self, self.absorbed or self)
        )
        df, log_weight = df._replace(residual=residual, test=test), self.log_weight[..., None, None]
        inference = Inference(
            self._model, terms, estimated, whole, tested, n, df, log_weight, *robust
        )
        return inference if self.prior is None else inference.moderated(self.prior[..., None, :])

    @property
    def _unmoderated(self) -> Self:
        return self if self.prior is None else replace(self, prior=None)

    @property
    def _errors(self) -> Errors:
        if self.robust_stderr is not None and self.score_factor is None:
            raise ValueError(
                "The robust covariance matrices of this many responses would have been far larger "
                "than the data, so they were not kept. Fit fewer responses at once for "
                "intervals and tests."
            )
        inference = self._inference
        factors = (self.score_factor, self.shared_factor, self.pivotal)
        return Errors(inference.n, inference.df.residual, *factors, self._span)
