"""Ways to solve (K + λ) a = y for the n × n matrix K of the rows, without its spectrum."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

from eigenfit._engine.backend import Array, backend_of
from eigenfit._engine.linalg.factorisations import deflate, is_sound
from eigenfit._engine.linalg.matrices import diagonal, ratio, total
from eigenfit._engine.linalg.precision import precision_of
from eigenfit._engine.operators import DataGram
from eigenfit._engine.operators.data import is_sparse
from eigenfit._engine.operators.plan import Costs
from eigenfit._engine.sources import Source

# A step shrinks the error by about the rounding of K over the least eigenvalue of K + λ.
MAX_CONTRACTION = 1e-2
# A multiplication in a product of two sparse matrices costs as much as this many of BLAS's.
SPARSE_PAIR_WORK = 100

# From y, and the error that may be left as a share of a, to a.
Solve: TypeAlias = Callable[[Array, float], Array]


class SlowIterationError(Exception):
    """Conjugate gradients have used up their steps."""


def _steps_allowed(rows: Source) -> int:
    costs = Costs.of_rows(rows)
    if rows.rows >= rows.columns:
        # The rival is then the normal equations, whose sparse product pairs each row's values.
        pairs = rows.stored_values**2 / rows.rows
        costs = costs._replace(forming=min(costs.forming, SPARSE_PAIR_WORK * pairs))
    return costs.steps_before_factoring(rows.responses)


def is_worth_iterating(rows: Source) -> bool:
    """Whether tall rows are so sparse, and have so many columns, that K is best for them too."""
    return rows.rows >= rows.columns and is_sparse(rows) and _steps_allowed(rows) > 0


def ridge_solves(operator: DataGram, ridge: Array, constant: Array | None) -> Iterator[Solve]:
    """Those worth trying, in turn. Centring makes the unit vector `constant` null."""
    rows = operator.rows
    if steps := _steps_allowed(rows):
        # The first solve and those that refine it all draw on the same steps.
        yield partial(_conjugate_gradients, operator, ridge, constant, iter(range(steps)))
    if steps and not Costs.of_rows(rows).fits:
        raise RuntimeError(
            "The regression did not converge, and x is too large to solve directly. "
            "Scale its columns, or raise ridge."
        )
    if rows.rows >= rows.columns:
        return

    backend = backend_of(ridge)
    gram = operator.matrix(None)
    trace = total(diagonal(gram))
    mean = trace / operator.order + ridge
    gram = (gram + ridge * backend.eye(operator.order, gram.dtype)) / mean
    gram = gram if constant is None else gram + constant * constant.mT
    least = precision_of(gram).gram_noise * trace / mean / MAX_CONTRACTION
    if backend.known_any(is_sound(gram, least)):
        w = backend.inverse_cholesky(gram)
        yield lambda right, _: w @ (w.mT @ right) / mean


def _conjugate_gradients(
    operator: DataGram,
    ridge: Array,
    constant: Array | None,
    steps: Iterator[int],
    right: Array,
    error: float,
) -> Array:
    """Errors are measured in the norm of K + λ, in which a residual r leaves at most ‖r‖ / √λ."""
    backend = backend_of(right)
    null = None if constant is None else constant.mT
    direction = residual = given = deflate(right.mT, null)
    solution = 0 * given
    square = backend.row_squares(residual)
    for _ in steps:
        image = deflate(operator.times(direction), null) + ridge * direction
        length = ratio(square, total(direction * image, -1))
        solution = solution + length * direction
        residual = residual - length * image
        before = square
        square = backend.row_squares(residual)
        if not backend.known_any(square > error**2 * ridge * total(solution * given, -1)):
            return solution.mT
        direction = residual + ratio(square, before) * direction
    raise SlowIterationError
