"""Least squares by the normal equations, with more passes only where those fall short.

The method is iterative refinement of the seminormal equations (Björck 1987). Given W with X W
nearly orthonormal, the step b ← b + W Wᵀ Xᵀ (y - X b) converges to the solution. On an easy
problem, W comes from a Cholesky factor and the first step, from zero, is already accurate.
"""

import math
from functools import partial

from eigenfit._core.summary.solve import Summary, summarise
from eigenfit._engine.backend import Array, DType, backend_of
from eigenfit._engine.linalg.aliasing import Aliasing
from eigenfit._engine.linalg.matrices import anywhere
from eigenfit._engine.linalg.precision import precision_of
from eigenfit._engine.primitives.blocks import Block
from eigenfit._engine.sources import Source

from .accuracy import Tolerances, first_solution
from .constant import constant_in_summary, spans_constant
from .derivative import linearised_fit
from .direct import from_triangle
from .dual import solve_dual
from .equilibrate import Rereader, equilibrate
from .fit import Fit, in_user_units
from .precondition import from_cholesky, precondition, row_whitener
from .refine import refine
from .ridge_solves import is_worth_iterating

# Up to this many values, an exact pass costs no more than the Python around it.
SMALL_PROBLEM = 10_000
# Up to this many columns, wide data too is solved through p × p matrices: they cost little, and
# their explicit null space stays exact whatever the units of the dependent columns.
ALWAYS_SQUARE = 64


def least_squares(
    source: Source,
    *,
    intercept: bool,
    ridge: Array | None,
    aliasing: Aliasing | None = None,
    in_dual: bool = True,
    for_sandwich: bool = False,
) -> Fit:
    """Summarise a source and solve. `ridge` is `None` or has shape (..., 1, 1).

    Dependent columns get the coefficients of minimum norm, or with `aliasing` are omitted. Wide
    data is first tried `in_dual` form, which may give a ridge fit no whitener. Robust errors
    need a finer whitener, which `for_sandwich` asks for.
    """
    batch = source.batch
    size = (source.rows, source.columns + source.responses)

    def from_rows(rows: Source, ridge: Array | None, small: bool) -> Fit:
        if in_dual and iterates(rows, intercept, ridge) and (fit := _iterated(rows, ridge, small)):
            return fit
        gram = needs_gram(rows.rows, rows.columns) and not _needs_span(rows, ridge)
        summary = summarise_regression(rows, intercept, small, gram)
        if _needs_wider_sums(summary, ridge, rows.dtype, for_sandwich):
            summary = summarise_regression(rows.widened(), intercept, small, gram)
        options = (small, aliasing, in_dual, for_sandwich)
        fit = solve_least_squares(summary, rows, ridge, rows.dtype, *options)
        if ridge is not None and rows.may_be_differentiated:
            return _with_row_whitener(fit, summary, rows, ridge)
        return fit

    def solve(rows: Source, ridge: Array | None) -> Fit:
        if not is_small(batch, *size):
            return from_rows(rows, ridge, False)
        refill = rows.refiller()

        def among(members: int, given: tuple[Block, Array | None]) -> Fit:
            return from_rows(refill(given[0]), given[1], is_small((members, *batch), *size))

        return rows.backend.counting_members(among, (rows.data, ridge))

    return source.differentiably(solve, partial(linearised_fit, intercept=intercept), ridge)


def iterates(rows: Source, intercept: bool, ridge: Array | None) -> bool:
    """Whether tall rows are tried in dual form. With no intercept, R² would need a spectrum."""
    return ridge is not None and intercept and is_worth_iterating(rows)


def _iterated(rows: Source, ridge: Array | None, small: bool) -> Fit | None:
    summary = summarise(rows.widened(), center=True, gram=False, min_rows=2)
    equations = equilibrate(summary, ridge)
    tolerances = Tolerances.of(summary, rows.dtype, small)
    if (dual := solve_dual(summary, rows, equations, ridge, tolerances)) is None:
        return None
    return in_user_units(dual.solution, equations, dual.basis, summary, None, rows.dtype)


def _needs_span(rows: Source, ridge: Array | None) -> bool:
    """Whether a derivative may need a whitener that spans only the rows.

    A square one is as large as 1 / √λ outside their span, and its rounding would swamp the rest.
    """
    return rows.columns > rows.rows and ridge is not None and rows.may_be_differentiated


def _with_row_whitener(fit: Fit, summary: Summary, rows: Source, ridge: Array) -> Fit:
    """Besides a wide fit, an intercept, zero weights or gaps can leave too few rows."""
    if summary.sums.xx is None:
        return fit._replace(workings=fit.workings._replace(row_whitener=fit.workings.whitener))
    parameters = rows.columns + summary.is_centred
    may_lose_rows = rows.data.weights is not None or rows.reading.drop_missing
    if not (may_lose_rows or rows.rows < parameters):
        return fit
    is_wide = (fit.n_samples < parameters) & anywhere(ridge > 0)
    if not rows.backend.possibly_any(is_wide):
        return fit
    equations = equilibrate(summary, ridge)
    reread = Rereader(summary, equations, rows)
    within_span = partial(row_whitener, equations, reread, summary.is_centred)
    whitener = rows.backend.when(is_wide, within_span, fit.workings.whitener)
    return fit._replace(workings=fit.workings._replace(row_whitener=whitener))


def summarise_regression(rows: Source, intercept: bool, small: bool, gram: bool) -> Summary:
    # One pass in float64 beats the two that float32 sums would usually need.
    rows = rows.widened() if small else rows.widened_unless_slow()
    return summarise(rows, center=intercept, gram=gram, min_rows=1 + intercept)


def _needs_wider_sums(
    summary: Summary, ridge: Array | None, dtype: DType, for_sandwich: bool
) -> bool:
    """Where float64 is slow, summing again in it costs a third as much as mending the factor."""
    if summary.sums.xx is None or summary.noise <= precision_of(summary.n).gram_noise:
        return False
    tolerances = Tolerances.of(summary, dtype, False, for_sandwich)
    doubtful = from_cholesky(equilibrate(summary, ridge), tolerances, False)[1]
    return backend_of(doubtful).known_any(doubtful)


def solve_least_squares(
    summary: Summary,
    rows: Source | None,
    ridge: Array | None,
    dtype: DType,
    small: bool,
    aliasing: Aliasing | None = None,
    in_dual: bool = True,
    for_sandwich: bool = False,
) -> Fit:
    """The fit in `dtype`, with an intercept if the summary is centred.

    Later passes read the `rows`, or without them the summary's factor. A `small` problem that needs
    any refinement is refined until every digit is right.
    """
    tolerances = Tolerances.of(summary, dtype, small, for_sandwich)

    # 1. Scale the normal equations so that every column has a spread near one.
    equations = equilibrate(summary, ridge)
    reread = Rereader(summary, equations, rows)

    # A wide problem is smaller in the dual, and comes back here only if that is too coarse.
    is_smaller = in_dual and equations.gram is None and aliasing is None
    if is_smaller and (dual := solve_dual(summary, rows, equations, ridge, tolerances)):
        return in_user_units(
            dual.solution, equations, dual.basis, summary, dual.has_constant, dtype
        )

    # 2. Find W: by Cholesky, twice if once is too coarse, or by an SVD if the rank is in doubt.
    preconditioner = precondition(equations, reread, tolerances, aliasing)

    # 3. Take the first step, which needs only the summary, and estimate its error.
    solution = first_solution(equations, preconditioner.matrix, preconditioner.growth, tolerances)

    # 4. While the error may miss the contract, take more steps on ever more exact residuals.
    if backend_of(summary.n).possibly_any(solution.inaccurate):
        solution = refine(solution, equations, preconditioner, reread, tolerances)

    # 5. Without an intercept, find whether the columns can make a constant, which R² depends on.
    has_constant = None
    if not summary.is_centred:
        has_constant = spans_constant(reread, preconditioner if ridge is None else None, tolerances)

    return in_user_units(solution, equations, preconditioner, summary, has_constant, dtype)


def solve_if_easy(summary: Summary, ridge: Array | None, dtype: DType, omits: bool) -> Fit:
    """The same for a summary alone. A problem that would need its rows again is not ok."""
    tolerances = Tolerances.of(summary, dtype, False)
    equations = equilibrate(summary, ridge)
    preconditioner, doubtful = from_cholesky(equations, tolerances, omits)
    if summary.factor is None:
        w = preconditioner.matrix
        solution = first_solution(equations, w, preconditioner.growth, tolerances)
    else:
        preconditioner, solution, doubtful = from_triangle(
            summary.factor, equations, preconditioner, tolerances
        )
    has_constant = None
    if not summary.is_centred:
        has_constant, is_unsure = constant_in_summary(summary, tolerances)
        doubtful = doubtful | is_unsure
    solution = solution._replace(inaccurate=solution.inaccurate | doubtful)
    return in_user_units(solution, equations, preconditioner, summary, has_constant, dtype)


def is_small(batch: tuple[int, ...], rows: float, columns: int) -> bool:
    return math.prod(batch) * rows * columns <= SMALL_PROBLEM


def needs_gram(rows: float, columns: int) -> bool:
    return columns <= max(rows, ALWAYS_SQUARE)
