"""Principal axes of data: the leading eigenpairs of the smaller of ZᵀZ and ZZᵀ.

Z is the centred, scaled and weighted data. If it is wide, an eigenvector u of ZZᵀ gives the
component Zᵀu, so nothing of size p × p is made.
"""

from functools import partial
from typing import NamedTuple

from eigenfit._core.summary.solve import Summary, rows_behind, summarise
from eigenfit._engine.backend import DType, backend_of
from eigenfit._engine.linalg.precision import SINGLE, precision_for
from eigenfit._engine.primitives.blocks import Standardisation, times
from eigenfit._engine.primitives.sums import MAX_FREE_GRAM
from eigenfit._engine.sources import Source, UnusableDataError

from .axes import Axes, as_axes, lose_orthogonality
from .deflation import any_untrusted, deflated_pairs, fine_gram, first_deflation, vouched_for
from .derivative import linearised_axes
from .eigenpairs import places, reaching, top_eigenpairs
from .graded import Graded, graded_pairs, is_graded, limits_of, with_recorded_rounding
from .operators import DataGram
from .plan import Costs, Plan
from .standardise import low_matters, rounding_of, standardisation_of
from .ties import with_coupling

# The components are few if there are this many times more variables.
FEW_COMPONENTS = 4


class Question(NamedTuple):
    """The k leading axes, or fewer if they already explain `share` of the variance."""

    k: int
    plan: Plan
    share: float | None = None


def principal_axes(source: Source, question: Question, *, center: bool, scale: bool) -> Axes:
    """Summarise a source and solve."""

    def from_rows(rows: Source) -> Axes:
        gram, dtype = rows.columns <= rows.rows and not question.plan.widths, rows.dtype
        # Sums in float64 save the passes that would find the smaller variances again. But a large
        # Gram matrix takes half as long in float32, and its leading few rarely need those passes.
        costly = (
            gram and rows.columns > MAX_FREE_GRAM and FEW_COMPONENTS * question.k < rows.columns
        )
        # Without compiled kernels, each of Lanczos's products would make a wider copy of the rows.
        costly = costly or (bool(question.plan.widths) and not rows.device.has_kernels)
        rows = rows.widened() if rows.device.widens_freely and not costly else rows
        summary = summarise(rows, center=center, gram=gram, min_rows=2, every_column=scale)
        return solve_axes(summary, rows, question, scale, dtype)

    def all_axes(rows: Source) -> Axes:
        costs = Costs.of_rows(rows)
        every = Question(costs.order, costs.plan(costs.order, "eigh"))
        return principal_axes(rows, every, center=center, scale=scale)

    linearised = partial(linearised_axes, all_axes=all_axes, center=center, scale=scale)
    solve = with_coupling(from_rows, source.device.is_differentiable(source.data))
    return source.differentiably(solve, linearised)


def solve_axes(
    summary: Summary, rows: Source | None, question: Question, scale: bool, dtype: DType
) -> Axes:
    """The axes in `dtype`. Later passes read the `rows`, or without them the summary's factor."""
    backend, (k, plan, share) = backend_of(summary.n), question
    data = precision_for(backend.xp, dtype)
    null_share = (SINGLE if summary.coarse else data).null_share

    # 1. Standardise. Each step that the data does not need saves a sweep over every block.
    multiplier, totals = standardisation_of(summary, scale, dtype)
    if backend.known_any(~totals.ok):
        raise UnusableDataError
    rows, how = rows_behind(summary, rows, summary.sums.squares.shape[-1])
    sums = precision_for(backend.xp, rows.reading.dtype) if rows.device.widens_freely else data
    how = quick = Standardisation(how.shift, how.low, multiplier, how.unit)
    if summary.centred is not None:
        how = quick = how._replace(shift=None, low=None)
    elif summary.sums.xx is None:
        matters = backend.possibly_any(low_matters(summary, multiplier, totals.trace, sums))
        quick = how if matters else how._replace(low=None)

    # 2. Find the leading eigenpairs, by a full decomposition or by block Lanczos.
    operator = DataGram(rows, quick, data.summed_in(sums), summary.sums.xx)
    pairs = reaching(top_eigenpairs(operator, k, totals.trace, plan), totals.trace, share, data)

    # 3. Find again those that are too far below the first to be accurate.
    spent_at = None
    if deflates := backend.possibly_any(any_untrusted(pairs.values, operator.precision)):
        state = first_deflation(pairs, operator.precision)
        # Near the end of the contract's range, the rounding of loud variables starts to matter.
        if backend.possibly_any(is_graded(pairs, max(2 * data.variance_range, null_share))):
            squares = times(times(summary.sums.squares, multiplier), multiplier)
            totals = totals._replace(rounding=rounding_of(summary, multiplier))
            totals = with_recorded_rounding(totals, squares)
            limits = limits_of(squares, totals, pairs.values[..., :1, :], null_share, data)
            start = Graded(state, backend.full(squares.shape, pairs.values.shape[-2]))
            state, spent_at = rows.when(
                state.pending, graded_pairs, start, how, start, limits, plan, data
            )
        else:
            if sums is SINGLE and rows.device.widens_freely and summary.sums.xx is not None:
                state = vouched_for(state, operator, how, data)
            state = rows.when(
                state.pending, deflated_pairs, state, how, state, totals.trace, plan, data
            )
        pairs = state.pairs

    # 4. For wide data, go from the samples' eigenvectors to the variables' loadings.
    polish = deflates
    if operator.wide:
        polish = deflates or backend.possibly_any(lose_orthogonality(pairs.values, sums, data))
        vectors = pairs.vectors if polish else pairs.vectors / backend.xp.sqrt(pairs.values)
        vectors = (fine_gram(rows, how) if deflates else operator).loadings(vectors)
        if spent_at is not None:
            # Such a loading is only the variable's rounding; orthogonality restores the true one.
            vectors = backend.xp.where(places(vectors) < spent_at, vectors, 0.0)
        pairs = pairs._replace(vectors=vectors)

    # 5. Zero the components that rounding could have made, and fix the signs.
    null_share = 0.0 if spent_at is None else null_share
    return as_axes(pairs, totals, null_share, data.sign_tie, polish, dtype)
