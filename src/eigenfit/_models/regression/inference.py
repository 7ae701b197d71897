"""Standard errors, tests and intervals, each worked out from a fit when it is asked for.

Each has a column for each response, and a row for each term if it has several. Tail probabilities
are computed on the host in float64. They are returned in the widest float, since float32 cannot
hold one below 1e-38.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from eigenfit._core.lstsq.fit import Freedom, degrees_of_freedom
from eigenfit._core.lstsq.model import term_rows, term_spreads
from eigenfit._data.options import check_share
from eigenfit._engine.backend import Array, backend_of, namespace, to_numpy, tree_map
from eigenfit._engine.backend.derivatives import spoiling
from eigenfit._engine.linalg.factorisations import svd
from eigenfit._engine.linalg.matrices import count, largest, root, safe_quotient, total

from .solution import Regression


def tail(function: str, *arguments: Any) -> Array:
    """A function of `scipy.special`, for the backend of the first argument."""
    import scipy.special

    backend = backend_of(arguments[0])
    floats = (np.asarray(to_numpy(argument), dtype=np.float64) for argument in arguments)
    values = getattr(scipy.special, function)(*floats)
    values = backend.from_numpy(np.asarray(values), backend.widest_float)
    return backend.refusing_gradient(values, arguments, "p-values")


def require_errors(solution: Regression) -> None:
    if solution.about.cov_type is None:
        raise ValueError(
            "A ridge fit is biased, so the usual standard errors, tests and intervals do not "
            "apply to it. Fit with ridge=0 for inference."
        )


def require_covariance(solution: Regression) -> None:
    """For intervals and tests of several terms together."""
    require_errors(solution)
    if solution.robust is not None and solution.robust.factor is None:
        raise ValueError(
            "The robust covariance matrices of this many responses would have been far larger "
            "than the data, so they were not kept. Fit fewer responses at once for "
            "intervals and tests."
        )


def unmoderated(solution: Regression) -> Regression:
    return solution if solution.prior is None else replace(solution, prior=None)


def freedom(solution: Regression) -> Freedom:
    """As floats, with NaN where there are no residual degrees of freedom."""
    require_errors(solution)
    backend = solution._backend
    xp = backend.xp
    fit = solution.fit
    counts = (fit.rank, fit.has_constant, solution.robust and solution.robust.n_clusters)
    rank, constant, clusters = tree_map(lambda array: backend.cast(array, fit.coef.dtype), counts)
    intercept = solution.about.intercept
    df = degrees_of_freedom(solution.n, rank, intercept, constant, clusters, solution.n_absorbed)

    if solution.prior is not None:
        # The prior is no surer than all the residuals that it came from.
        prior = solution.prior[..., None, :]
        joint = xp.minimum(df.residual + prior[..., :1], prior[..., 2:])
        return df._replace(residual=joint, test=joint)
    if solution.about.cov_type == "hac":
        # Times that are all distinct only order the rows, and add no degrees of freedom.
        df = df._replace(test=xp.minimum(df.test, df.residual))
    residual, test = (xp.where(value > 0, value, xp.nan) for value in (df.residual, df.test))
    return df._replace(residual=residual, test=test)


def sigma(solution: Regression) -> Array:
    """If moderated, each variance is averaged with the prior's."""
    fit = solution.fit
    df = freedom(unmoderated(solution)).residual
    own = fit.residual_rms * (fit.root_weight / root(df))
    if solution.prior is None:
        return own
    xp = namespace(own)
    prior = solution.prior[..., None, :]
    df = xp.where(xp.isnan(df), 0.0, df)
    share = df / (df + prior[..., :1])
    return xp.hypot(
        xp.sqrt(share) * xp.where(df > 0, own, 0.0), xp.sqrt(1 - share) * prior[..., 1:2]
    )


def residual_rms(solution: Regression) -> Array:
    """That which would give `sigma`, on the degrees of freedom of `freedom`."""
    if solution.prior is None:
        return solution.fit.residual_rms
    return sigma(solution) * root(freedom(solution).residual) / solution.fit.root_weight


def _is_estimated(solution: Regression) -> Array:
    return solution.fit.identified.mT & solution.is_term


def stderr(solution: Regression) -> Array:
    """The classical ones are σ √diag((XᵀX)⁻¹), where (XᵀX)⁻¹ = W Wᵀ."""
    xp = solution._backend.xp
    if solution.robust is None:
        model = solution.model
        unit = residual_rms(solution) / root(freedom(solution).residual)
        errors = root(total(term_rows(model) ** 2, -1)) * safe_quotient(unit, term_spreads(model))
    else:
        errors = solution.robust.stderr
    return spoiling(xp.where(_is_estimated(solution), errors, xp.nan), solution.fit.coef)


def t_values(solution: Regression) -> Array:
    # Dividing by an absent term's NaN would spoil the other terms' gradients.
    xp = solution._backend.xp
    known = _is_estimated(solution)
    values = safe_quotient(solution.terms, xp.where(known, stderr(solution), 1.0))
    return spoiling(xp.where(known, values, xp.nan), solution.fit.coef)


def p_values(solution: Regression) -> Array:
    return 2 * tail("stdtr", freedom(solution).test, -abs(t_values(solution)))


def t_multiplier(solution: Regression, level: float) -> Array:
    """Half the width of an interval, in standard errors."""
    df = freedom(solution).test
    beyond = (1 - check_share("level", level)) / 2
    return solution._backend.cast(-tail("stdtrit", df, beyond), df.dtype)


def bounds(solution: Regression, level: float) -> tuple[Array, Array]:
    half_width = t_multiplier(solution, level) * stderr(solution)
    return solution.terms - half_width, solution.terms + half_width


def _unexplained(solution: Regression, y_rms: Array) -> Array:
    """1 - R², without the subtraction."""
    xp = namespace(y_rms)
    return safe_quotient(residual_rms(solution), xp.where(y_rms > 0, y_rms, xp.nan)) ** 2


def adjusted_r2(solution: Regression) -> Array:
    solution = unmoderated(solution)
    df = freedom(solution)
    chance: Array = df.explanatory / df.residual
    return solution.fit.r2 - _unexplained(solution, solution.fit.y_rms) * chance


def f_values(solution: Regression) -> Array:
    """With absorbed effects, for what they leave."""
    xp = solution._backend.xp
    df = freedom(solution)
    tested = solution.absorbed or solution.fit
    if solution.robust is None:
        wald = tested.r2 / _unexplained(solution, tested.y_rms) * df.residual
    else:
        wald = spoiling(solution.robust.wald, solution.fit.coef)
    return xp.divide(wald, xp.where(df.model > 0, df.model, xp.nan))


def f_p_values(solution: Regression) -> Array:
    df = freedom(solution)
    return tail("fdtrc", df.model, df.test, f_values(solution))


def deviance(solution: Regression, price: Array | float) -> Array:
    """Minus twice the normal log likelihood, plus `price` for each parameter."""
    solution = unmoderated(solution)
    xp = solution._backend.xp
    df = freedom(solution)
    n = solution.n
    log_variance = 2 * xp.log(sigma(solution)) + xp.log(df.residual / n)
    twice_loss = n * (math.log(2 * math.pi) + 1 + log_variance) - solution.fit.log_weight
    return xp.add(twice_loss, df.parameters * price)


def inflation(solution: Regression) -> Array:
    """The variance inflation factor of each slope, as a vector."""
    require_errors(solution)
    xp = solution._backend.xp
    fit = solution.fit
    factors = total(fit.whitener * fit.whitener, -1)[..., 0]
    factors = xp.where(fit.identified[..., 0, :-1], factors, xp.inf)
    return xp.where(fit.ok[..., None], factors, xp.nan)


def condition(solution: Regression) -> Array:
    """One for each problem. The whitener's singular values are the inverses of the design's."""
    xp = solution._backend.xp
    fit = solution.fit
    p = solution._n_predictors
    if solution.wide_ridge is not None or not p:
        return xp.full_like(fit.root_weight[..., 0, 0], xp.nan)
    values = svd(fit.whitener)[1]
    is_full = (fit.rank == p) & (count(values > 0) == p)
    ratio = xp.where(is_full, largest(values) / values[..., -1:, :], xp.inf)
    is_known = fit.ok
    if solution.about.cov_type is None:
        # A group may be wide where the whole table is not.
        is_known = is_known & (solution.n[..., 0, 0] >= p)
    return xp.where(is_known, ratio[..., 0, 0], xp.nan)
