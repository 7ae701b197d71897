"""The first solution of the normal equations, and the test of any solution against the contract.

docs/methods.md derives the estimates of its errors.
"""

from typing import NamedTuple, Self

from eigenfit._core.summary.solve import Summary
from eigenfit._engine.backend import Array, DType, backend_of, compiled, namespace
from eigenfit._engine.linalg.matrices import anywhere, largest, norm, total
from eigenfit._engine.linalg.precision import Precision, precision_for

from .equilibrate import Equations

# The estimates are typical sizes, not bounds, so they must clear the contract by this factor.
SAFETY = 4
# Products of mixed sign leave roundings that mostly cancel: this many times less than of one sign.
NOISE_OF_SMALL_SUMS = 32
# Unequal noise commonly magnifies the error of W this many times in a robust standard error.
SANDWICH_GROWTH = 8


class Tolerances(NamedTuple):
    data: Precision
    """That of the user's floats."""
    noise: float
    """The relative error of the summary's sums."""
    small: bool
    intercept: bool
    whitener_error: float
    """The relative error allowed in the standard errors that W gives."""

    @classmethod
    def of(cls, summary: Summary, dtype: DType, small: bool, for_sandwich: bool = False) -> Self:
        data = precision_for(namespace(summary.n), dtype)
        whitener_error = data.coef_error / (SANDWICH_GROWTH if for_sandwich else 1)
        return cls(data, summary.noise, small, summary.is_centred, whitener_error)


class Solution(NamedTuple):
    """In the solver's units."""

    coef: Array
    intercept: Array
    mean_square: Array
    """Of the residuals."""
    effects: Array
    """Wᵀ Xᵀ y: the coordinates of the fitted values along the orthonormal columns of X W."""
    refined: Array
    inaccurate: Array


class Estimates(NamedTuple):
    """What the contract covers, with a column for each response; or the errors of those."""

    coef: Array
    intercept: Array
    mean_square: Array


def misses_contract(
    values: Estimates, errors: Estimates, equations: Equations, tolerances: Tolerances, aim: float
) -> Array:
    """For each response. `aim` is the relative error allowed in the coefficients and intercept."""
    backend = backend_of(values.coef)
    xp = backend.xp
    data = tolerances.data
    y_spread = xp.sqrt(equations.y(equations.variance))
    sigma = xp.sqrt(backend.at_least(values.mean_square - errors.mean_square, 0.0))
    # Nothing can be known more finely than y's own rounding.
    floor = xp.maximum(sigma, data.eps * xp.hypot(y_spread, equations.y(equations.mean.high)))

    sigma_error = data.coef_error / SAFETY * floor
    misses = errors.mean_square > sigma_error * (2 * sigma + sigma_error)
    misses = misses | (errors.coef > aim / SAFETY * xp.maximum(norm(values.coef, -2), y_spread))
    if tolerances.intercept:
        size = xp.maximum(abs(values.intercept), floor)
        misses = misses | (errors.intercept > aim / SAFETY * size)
    return misses


@compiled
def first_solution(
    equations: Equations, w: Array, growth: Array, tolerances: Tolerances
) -> Solution:
    """b = W Wᵀ Xᵀy, which needs only the summary. `growth` is the norm of W."""
    backend = backend_of(w)
    xp = backend.xp
    product = backend.matmul
    x_mean = equations.x(equations.mean.high)
    y_mean = equations.y(equations.mean.high)
    y_variance = equations.y(equations.variance)

    effects = product(w.mT, equations.xy)
    coef = product(w, effects)
    mean_square = y_variance - total(effects * effects, -2)
    if equations.penalty is not None:
        mean_square = mean_square - total(equations.penalty * coef * coef, -2)
    values = Estimates(coef, y_mean - product(x_mean, coef), backend.at_least(mean_square, 0.0))

    # The error in each equation. A sum of products errs mostly in proportion to its own size.
    size = sums = xp.sqrt(y_variance) + norm(coef, -2)
    if equations.gram is not None:
        terms = product(equations.gram**2, coef**2) + equations.xy**2
        sums = xp.sqrt(terms) + size / NOISE_OF_SMALL_SUMS
    cancelling = abs(y_mean) + product(abs(x_mean), abs(coef))
    extrapolated = norm(product(w, product(x_mean, w).mT) * sums, -2)
    noise = tolerances.noise
    errors = Estimates(
        coef=noise * growth**2 * largest(sums, -2),
        intercept=noise * (extrapolated + size) + precision_for(xp, w.dtype).eps * cancelling,
        mean_square=noise * size**2,
    )

    aim = tolerances.data.small_error if tolerances.small else tolerances.data.coef_error
    misses = anywhere(misses_contract(values, errors, equations, tolerances, aim))
    refined = backend.full(misses.shape, False)
    return Solution(*values, effects, refined, misses)
