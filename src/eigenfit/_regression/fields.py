"""What a least-squares result holds, and the same as the kernels want it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from .._backend import Native, move, tree_map
from .._formula.design import Design
from .._input.levels import Levels
from .._linalg.entries import at_least
from .._linalg.matrices import above
from .._linalg.precision import SINGLE
from .._lstsq.equilibrate import rank_threshold
from .._lstsq.fit import degrees_of_freedom
from .._lstsq.model import Model
from .._result import static, unwrapped
from .absorbed import Absorbed
from .diagnostics import Errors, Span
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
    """With several cluster variables, the number in the one that has fewest."""
    lags: Native | None = None
    """With `cov_type="hac"`: how many rows apart errors were allowed to be correlated."""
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
        absorbed = 0 if self.absorbed is None else self.absorbed.n_parameters
        df = degrees_of_freedom(n, rank, self.has_intercept, constant, clusters, absorbed)
        residual, test = (xp.where(d > 0, d, xp.nan) for d in (df.residual, df.test))
        is_term = backend.arange(terms.shape[-2]) < terms.shape[-2] - (not self.has_intercept)
        estimated, robust = (self.identified & is_term)[..., None], (self.robust_stderr, self.wald)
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
        inference, span = self._inference, None
        if self.span is not None and self.x_size is not None and self.rank_threshold is not None:
            span = Span(self.span, self.x_size[..., None, :], self.rank_threshold[..., None, None])
        factors = (self.score_factor, self.shared_factor, self.pivotal)
        return Errors(inference.n, inference.df.residual, *factors, span)
