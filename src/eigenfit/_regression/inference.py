"""Standard errors, tests and intervals for the coefficients."""

import math
from dataclasses import dataclass

from .._backend import Array
from .._input.options import check_share
from .._kernels.matrices import descending_eigh, diagonal_matrix, invert_factor, norm, total
from .._kernels.precision import precision_of
from .._kernels.sandwich import standard_errors
from .._result import scoped, static
from .distributions import f_tail, t_multiplier, two_sided_t_tail
from .model import LeastSquaresModel


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class InferentialModel(LeastSquaresModel):
    meat: Array | None
    """For robust errors: the covariance of the whitened terms, over `residual_rms` squared."""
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
        xp, plane = self._backend.xp, self._plane
        at_zero = -(plane.x_mean.high / plane.spread) @ plane.whitener
        one = xp.ones_like(plane.root_weight)
        slopes = xp.concat([plane.whitener, xp.zeros_like(plane.spread.mT)], axis=-1)
        rows = xp.concat([slopes, xp.concat([at_zero, one], axis=-1)], axis=-2)
        errors = standard_errors(rows, plane.residual_rms, self.meat, self._df)
        errors = errors / xp.concat([plane.spread, one], axis=-1).mT
        estimated = self._backend.arange(rows.shape[-2]) < rows.shape[-2] - (not self.has_intercept)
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
        """Standard errors of `coef`; NaN for terms that the data does not identify."""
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
        spread_df = self._float(self.n_samples) - int(self.has_intercept)
        return self._per_response(1 - self._unexplained * spread_df / self._df)

    def _wald(self, meat: Array) -> Array:
        """The robust Wald statistic for all the slopes; NaN if their covariance is singular."""
        backend, plane = self._backend, self._plane
        xp, p = backend.xp, plane.whitener.shape[-2]
        unused = diagonal_matrix(backend.cast(norm(plane.whitener, -2) == 0, meat.dtype))
        q, r = xp.linalg.qr(xp.concat([plane.whitener, unused], axis=-2))
        scaled = plane.coef * plane.spread.mT / plane.residual_rms
        effects = invert_factor(r) @ (q[..., :p, :].mT @ scaled)
        size = norm(meat)
        scaled_meat = meat[..., :-1, :-1] / size + unused[..., None, :, :]
        values, vectors = descending_eigh(xp.where(xp.isfinite(scaled_meat), scaled_meat, 0.0))
        values = xp.where(values > precision_of(meat).gram_noise, values * size, xp.nan)
        return total((vectors @ effects.mT[..., None]) ** 2 / values)[..., 0].mT

    @property
    def _f(self) -> Array:
        xp, df = self._backend.xp, self._df
        wald = (1 / self._unexplained - 1) * df if self.meat is None else self._wald(self.meat)
        rank = self._float(self.rank)
        return xp.abs(wald) / xp.where(rank > 0, rank, xp.nan)

    @property
    @scoped
    def fvalue(self) -> Array:
        """The F statistic for all slopes being zero; a Wald test if the errors are robust."""
        return self._per_response(self._f)

    @property
    @scoped
    def f_pvalue(self) -> Array:
        return self._per_response(f_tail(self._f, self._float(self.rank), self._test_df))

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
