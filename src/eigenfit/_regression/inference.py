"""Standard errors, tests and intervals for the coefficients."""

import math
from dataclasses import dataclass

from .._backend import Array
from .._input.options import check_share
from .._kernels.matrices import norm
from .._kernels.plane import term_rows
from .._result import scoped, static
from .distributions import f_tail, t_multiplier, two_sided_t_tail
from .model import LeastSquaresModel


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class InferentialModel(LeastSquaresModel):
    robust_stderr: Array | None
    """Of the coefficients and last the intercept, (..., p + 1, m)."""
    wald: Array | None
    score_factor: Array | None
    """F, where `F.mT @ F` is the robust covariance of the whitened terms over `residual_rms`²."""
    decided: Array | None
    """For each term: whether it cannot be estimated once some one row or cluster is left out."""
    pivotal: Array | None
    """The directions of that kind, in whitened coordinates."""
    n_clusters: Array | None
    cov_type: str | None = static()
    """The kind of standard errors, or `None` for a ridge fit, which has none."""

    @property
    def _df(self) -> Array:
        """The residual degrees of freedom, NaN where there are none."""
        if self.cov_type is None:
            raise ValueError(
                "A ridge fit is biased, so the usual standard errors, tests and intervals do not "
                "apply to it. Fit with ridge=0 for inference."
            )
        xp, df = self._backend.xp, self._float(self.df_resid)
        return xp.where(df > 0, df, xp.nan)

    @property
    def _test_df(self) -> Array:
        return self._df if self.n_clusters is None else self._float(self.n_clusters) - 1

    @property
    def _sigma(self) -> Array:
        per_df = self.root_weight[..., None, None] / self._backend.xp.sqrt(self._df)
        return self._as_row(self.residual_rms) * per_df

    @property
    def _terms(self) -> Array:
        """The coefficients, and last the intercept: (..., p + 1, m)."""
        return self._backend.xp.concat([self._coef_matrix, self._as_row(self.intercept)], axis=-2)

    @property
    def _term_errors(self) -> Array:
        xp, plane, df = self._backend.xp, self._plane, self._df
        errors = self.robust_stderr
        if errors is None:
            spread = xp.concat([plane.spread, xp.ones_like(plane.root_weight)], axis=-1).mT
            errors = norm(term_rows(plane), -1) * (plane.residual_rms / xp.sqrt(df)) / spread
        terms = errors.shape[-2]
        estimated = self._backend.arange(terms) < terms - (not self.has_intercept)
        return xp.where((self.identified & estimated)[..., None], errors, xp.nan)

    @property
    def _term_t(self) -> Array:
        return self._terms / self._term_errors

    @property
    def _term_p(self) -> Array:
        return two_sided_t_tail(self._term_t, self._test_df)

    def _term_bounds(self, level: float) -> tuple[Array, Array]:
        reach = t_multiplier(check_share("level", level), self._test_df) * self._term_errors
        return self._terms - reach, self._terms + reach

    def _of_coef(self, terms: Array) -> Array:
        return self._squeezed(terms[..., :-1, :])

    def _of_intercept(self, terms: Array) -> Array:
        return self._squeezed(terms[..., -1, :])

    @property
    @scoped
    def sigma(self) -> Array:
        """The residual standard deviation of a row of unit weight."""
        return self._per_response(self._sigma)

    @property
    @scoped
    def stderr(self) -> Array:
        """Standard errors of `coef`; NaN where the data cannot give one, and `summary` says why."""
        return self._of_coef(self._term_errors)

    @property
    @scoped
    def intercept_stderr(self) -> Array:
        """NaN if the model has no intercept."""
        return self._of_intercept(self._term_errors)

    @property
    @scoped
    def tvalue(self) -> Array:
        return self._of_coef(self._term_t)

    @property
    @scoped
    def intercept_tvalue(self) -> Array:
        return self._of_intercept(self._term_t)

    @property
    @scoped
    def pvalue(self) -> Array:
        """Two-sided, on `df_resid` degrees of freedom, or on G - 1 with G clusters."""
        return self._of_coef(self._term_p)

    @property
    @scoped
    def intercept_pvalue(self) -> Array:
        return self._of_intercept(self._term_p)

    @scoped
    def conf_int(self, level: float = 0.95) -> Array:
        """Confidence limits for `coef`, lower and upper along a new last axis."""
        return self._backend.xp.stack([*map(self._of_coef, self._term_bounds(level))], axis=-1)

    @scoped
    def intercept_conf_int(self, level: float = 0.95) -> Array:
        """Confidence limits for `intercept`."""
        return self._backend.xp.stack([*map(self._of_intercept, self._term_bounds(level))], axis=-1)

    @property
    @scoped
    def adjusted_r2(self) -> Array:
        penalty = self._unexplained * self._model_df / self._df
        return self._per_response(self._as_row(self.r2) - penalty)

    @property
    def _model_df(self) -> Array:
        """The parameters beyond a constant."""
        constants = self._float(self.has_constant) - int(self.has_intercept)
        return self._float(self.rank) - constants

    @property
    def _f(self) -> Array:
        xp, df, tested = self._backend.xp, self._df, self._model_df
        wald = self._as_row(self.r2) / self._unexplained * df if self.wald is None else self.wald
        return wald / xp.where(tested > 0, tested, xp.nan)

    @property
    @scoped
    def fvalue(self) -> Array:
        """F against a constant model, or else against zero; a Wald test with robust errors."""
        return self._per_response(self._f)

    @property
    @scoped
    def f_pvalue(self) -> Array:
        return self._per_response(f_tail(self._f, self._model_df, self._test_df))

    def _deviance(self, price: Array | float) -> Array:
        """Minus twice the normal log likelihood, plus `price` for each parameter."""
        xp, n = self._backend.xp, self._float(self.n_samples)
        log_variance = 2 * xp.log(self._sigma) + xp.log(self._df / n)
        deviance = n * (math.log(2 * math.pi) + 1 + log_variance) - self.log_weight[..., None, None]
        parameters = self._float(self.rank) + int(self.has_intercept)
        return self._per_response(deviance + price * parameters)

    @property
    @scoped
    def log_likelihood(self) -> Array:
        return -0.5 * self._deviance(0.0)

    @property
    @scoped
    def aic(self) -> Array:
        """As in statsmodels. R also counts sigma as a parameter, and so reports 2 more."""
        return self._deviance(2.0)

    @property
    @scoped
    def bic(self) -> Array:
        """As in statsmodels. R reports log(n) more."""
        return self._deviance(self._backend.xp.log(self._float(self.n_samples)))
