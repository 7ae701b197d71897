"""The accuracy contract for a regression, as a test on estimated errors."""

from typing import NamedTuple, Self

from eigenfit._core.summary.solve import Summary
from eigenfit._engine.backend import Array, DType, namespace
from eigenfit._engine.linalg.entries import at_least, norm
from eigenfit._engine.linalg.precision import Precision, precision_for

from .equilibrate import Equations

# The estimates are typical sizes, not bounds, so they must clear the contract by this factor.
SAFETY = 4


class Tolerances(NamedTuple):
    data: Precision
    """That of the user's floats."""
    noise: float
    """The relative error of the summary's sums."""
    small: bool
    intercept: bool

    @classmethod
    def of(cls, summary: Summary, dtype: DType, small: bool) -> Self:
        data = precision_for(namespace(summary.n), dtype)
        return cls(data, summary.noise, small, summary.centred is None)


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


def misses_contract(
    values: tuple[Array, Array, Array],
    errors: tuple[Array, Array, Array],
    equations: Equations,
    tolerances: Tolerances,
    aim: float,
) -> Array:
    """For each response, from the coefficients, intercept and mean square, and their errors.

    `aim` is the relative error allowed in the first two.
    """
    (coef, intercept, mean_square), (coef_error, intercept_error, square_error) = values, errors
    xp, data = namespace(coef), tolerances.data
    y_spread = xp.sqrt(equations.y(equations.variance))
    sigma = xp.sqrt(at_least(mean_square - square_error, 0.0))
    # Nothing can be known more finely than y's own rounding.
    floor = xp.maximum(sigma, data.eps * xp.hypot(y_spread, equations.y(equations.mean.high)))
    allowed = data.coef_error / SAFETY * floor
    misses = square_error > allowed * (2 * sigma + allowed)
    misses = misses | (coef_error > aim / SAFETY * xp.maximum(norm(coef, -2), y_spread))
    if tolerances.intercept:
        misses = misses | (intercept_error > aim / SAFETY * xp.maximum(abs(intercept), floor))
    return misses
