"""Standard errors, tests and intervals for a fit.

Tail probabilities are computed on the host in float64. They are returned in the widest float, since
float32 cannot hold one below 1e-38.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from eigenfit._core.lstsq.fit import Freedom
from eigenfit._core.lstsq.model import Model, term_rows, term_spreads
from eigenfit._data.options import check_share
from eigenfit._engine.backend import Array, backend_of, namespace, to_numpy
from eigenfit._engine.linalg.entries import root, total


def tail(function: str, *arguments: Any) -> Array:
    """A function of `scipy.special`, for the backend of the first argument."""
    import scipy.special

    floats = (np.asarray(to_numpy(argument), dtype=np.float64) for argument in arguments)
    backend, values = backend_of(arguments[0]), getattr(scipy.special, function)(*floats)
    values = backend.from_numpy(np.asarray(values), backend.widest_float)
    return backend.refusing_gradient(values, arguments, "p-values")


class Explained(NamedTuple):
    r2: Array
    y_rms: Array

    def left(self, residual_rms: Array) -> Array:
        """1 - R², without the subtraction."""
        xp = namespace(self.y_rms)
        return (residual_rms / xp.where(self.y_rms > 0, self.y_rms, xp.nan)) ** 2


class Inference(NamedTuple):
    """Columns are for the responses. Terms are the coefficients and last the intercept."""

    model: Model
    terms: Array
    estimated: Array
    """For each term: whether the model has it and the data identifies it."""
    whole: Explained
    tested: Explained
    """The same, or with absorbed effects, of what they leave."""
    n: Array
    df: Freedom
    """With NaN where there are no residual degrees of freedom."""
    log_weight: Array
    robust_stderr: Array | None
    wald: Array | None

    def moderated(self, prior: Array) -> "Inference":
        """With each variance averaged with the prior's, on their joint degrees of freedom."""
        xp, model = namespace(prior), self.model
        prior_df, prior_sigma, pooled = (prior[..., i : i + 1] for i in range(3))
        own = xp.where(xp.isnan(self.df.residual), 0.0, self.df.residual)
        sigma = xp.where(own > 0, self.sigma, 0.0)
        share = own / (own + prior_df)
        sigma = xp.hypot(xp.sqrt(share) * sigma, xp.sqrt(1 - share) * prior_sigma)
        # The prior is no surer than all the residuals that it came from.
        df = xp.minimum(own + prior_df, pooled)
        model = model._replace(residual_rms=sigma * xp.sqrt(df) / model.root_weight)
        return self._replace(model=model, df=self.df._replace(residual=df, test=df))

    @property
    def sigma(self) -> Array:
        return self.model.residual_rms * (self.model.root_weight / root(self.df.residual))

    @property
    def stderr(self) -> Array:
        """The classical ones are σ √diag((XᵀX)⁻¹), where (XᵀX)⁻¹ = W Wᵀ."""
        xp, model, errors = namespace(self.terms), self.model, self.robust_stderr
        if errors is None:
            errors = model.residual_rms / root(self.df.residual)
            errors = root(total(term_rows(model) ** 2, -1)) * errors / term_spreads(model)
        return xp.where(self.estimated, errors, xp.nan)

    @property
    def t(self) -> Array:
        # Dividing by an absent term's NaN would spoil the other terms' gradients.
        xp, known = namespace(self.terms), self.estimated
        return xp.where(known, self.terms / xp.where(known, self.stderr, 1.0), xp.nan)

    @property
    def p(self) -> Array:
        return 2 * tail("stdtr", self.df.test, -abs(self.t))

    def t_multiplier(self, level: float) -> Array:
        """Half the width of an interval, in standard errors."""
        beyond = (1 - check_share("level", level)) / 2
        return backend_of(self.n).cast(-tail("stdtrit", self.df.test, beyond), self.n.dtype)

    def bounds(self, level: float) -> tuple[Array, Array]:
        half_width = self.t_multiplier(level) * self.stderr
        return self.terms - half_width, self.terms + half_width

    @property
    def adjusted_r2(self) -> Array:
        df: Array = self.df.explanatory / self.df.residual
        return self.whole.r2 - self.whole.left(self.model.residual_rms) * df

    @property
    def f(self) -> Array:
        xp, df = namespace(self.n), self.df
        left = self.tested.left(self.model.residual_rms)
        wald = self.tested.r2 / left * df.residual if self.wald is None else self.wald
        return wald / xp.where(df.model > 0, df.model, xp.nan)

    @property
    def f_p(self) -> Array:
        return tail("fdtrc", self.df.model, self.df.test, self.f)

    def deviance(self, price: Array | float) -> Array:
        """Minus twice the normal log likelihood, plus `price` for each parameter."""
        xp, n, parameters = namespace(self.n), self.n, self.df.parameters
        log_variance = 2 * xp.log(self.sigma) + xp.log(self.df.residual / n)
        deviance = n * (math.log(2 * math.pi) + 1 + log_variance) - self.log_weight
        return xp.add(deviance, parameters * price)
