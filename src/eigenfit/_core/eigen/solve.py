"""Principal axes of data: the leading eigenpairs of the smaller of ZᵀZ and ZZᵀ.

Z is the centred, scaled and weighted data. If it is wide, an eigenvector u of ZZᵀ gives the
component Zᵀu, so nothing of size p × p is made.
"""

from functools import partial
from typing import NamedTuple

from eigenfit._core.summary.solve import Summary, summarise
from eigenfit._engine.backend import DType, backend_of
from eigenfit._engine.operators.plan import Costs, Plan
from eigenfit._engine.primitives.sums import MAX_FREE_GRAM
from eigenfit._engine.sources import Source

from .axes import Axes, as_axes, lose_orthogonality, with_null_components
from .deflation import any_untrusted, fine_gram
from .derivative import linearised_axes
from .eigenpairs import places, reaching, top_eigenpairs
from .small import Found, with_small_pairs
from .standardise import Standardised, standardised
from .taps import with_taps

# The components are few if there are this many times more variables.
FEW_COMPONENTS = 4


class Question(NamedTuple):
    """The k leading axes, or fewer if they already explain `share` of the variance."""

    k: int
    plan: Plan
    share: float | None = None
    kept: int | None = None
    """For a derivative of so many leading axes, which needs the others no finer than those are."""


def principal_axes(source: Source, question: Question, *, center: bool, scale: bool) -> Axes:
    """Summarise a source and solve."""

    def from_rows(rows: Source) -> Axes:
        dtype = rows.dtype
        gram = rows.columns <= rows.rows and not question.plan.widths
        # Sums in float64 save the passes that would find the smaller variances again. But a large
        # Gram matrix takes half as long in float32, and its leading few rarely need those passes.
        wants_few = rows.columns > max(MAX_FREE_GRAM, FEW_COMPONENTS * question.k)
        if not (gram and wants_few):
            rows = rows.widened_if_free(thin=bool(question.plan.widths))
        summary = summarise(rows, center=center, gram=gram, min_rows=2, every_column=scale)
        return solve_axes(summary, rows, question, scale, dtype)

    def all_axes(rows: Source) -> Axes:
        costs = Costs.of_rows(rows)
        # The loadings of wide data are independent only if their variances are resolved.
        kept = question.k if rows.columns <= rows.rows else None
        every = Question(costs.order, costs.plan(costs.order, "eigh"), kept=kept)
        return principal_axes(rows, every, center=center, scale=scale)

    linearised = partial(linearised_axes, all_axes=all_axes, center=center, scale=scale)
    solve = with_taps(from_rows, source.is_differentiable)
    return source.differentiably(solve, linearised)


def solve_axes(
    summary: Summary, rows: Source | None, question: Question, scale: bool, dtype: DType
) -> Axes:
    """The axes in `dtype`. Later passes read the `rows`, or without them the summary's factor."""
    backend = backend_of(summary.n)

    # 1. Centre and scale the variables.
    z = standardised(summary, rows, scale, dtype)

    # 2. Find the leading eigenpairs, by a full decomposition or by block Lanczos.
    pairs = top_eigenpairs(z.gram, question.k, z.totals.trace, question.plan)
    pairs = reaching(pairs, z.totals.trace, question.share, z.contract)

    # 3. Find again those that are too far below the first to be accurate.
    found = Found(pairs, z.totals)
    if backend.possibly_any(any_untrusted(pairs.values, z.gram.precision, question.kept)):
        found = with_small_pairs(z, pairs, question.plan, question.kept)

    # 4. For wide data, go from the samples' eigenvectors to the variables' loadings.
    if z.gram.wide:
        found = _as_loadings(z, found)

    # 5. Zero the components that rounding could have made, and fix the signs.
    # Only a search down to each variable's rounding leaves values that may be nothing else.
    null_share = 0.0 if found.spent_at is None else z.null_share
    tie = z.contract.sign_tie
    polish = found.pairs.ok if found.needs_polish else None
    axes = as_axes(found.pairs, found.totals, null_share, tie, polish, dtype)
    return with_null_components(axes, pairs.values.shape[-2])


def _as_loadings(z: Standardised, found: Found) -> Found:
    backend = backend_of(found.pairs.values)
    values, vectors = found.pairs[:2]
    operator = fine_gram(z.rows, z.how) if found.needs_polish else z.gram
    needs_polish = found.needs_polish or backend.possibly_any(
        lose_orthogonality(values, z.summed_in, z.contract)
    )
    loadings = operator.loadings(vectors if needs_polish else vectors / backend.xp.sqrt(values))
    if found.spent_at is not None:
        # Such a loading is only the variable's rounding; orthogonality restores the true one.
        loadings = backend.xp.where(places(loadings) < found.spent_at, loadings, 0.0)
    return found._replace(pairs=found.pairs._replace(vectors=loadings), needs_polish=needs_polish)
