"""The variances that a Gram matrix holds too coarsely, because they are far below its first.

They are found again from rows, which for tall data are those of its factor. So however many steps
that takes, the data is read once more at most, or not at all if its correlations are sound.
"""

import math
from typing import NamedTuple

from eigenfit._core.summary.factor import factor_of_sums
from eigenfit._core.summary.solve import summarise
from eigenfit._core.summary.triangle import SHORT_ROWS_PER_COLUMN
from eigenfit._engine.backend import Array, backend_of, take_rows, to_numpy
from eigenfit._engine.linalg.factorisations import graded_svd
from eigenfit._engine.linalg.matrices import above, count, largest, least_positive
from eigenfit._engine.linalg.precision import DOUBLE, SINGLE, precision_of
from eigenfit._engine.operators.plan import Plan
from eigenfit._engine.primitives.blocks import Projection, Standardisation, times
from eigenfit._engine.primitives.projection import weighted_rows
from eigenfit._engine.primitives.sums import MAX_FREE_GRAM
from eigenfit._engine.sources import Source

from .axes import Totals
from .deflation import deflated_pairs, first_deflation, vouched_for
from .eigenpairs import Eigenpairs
from .graded import Graded, graded_pairs, is_graded, limits_of, with_recorded_rounding
from .standardise import Standardised, rounding_of

# Up to this many values, an SVD takes less time than two levels of deflation.
MAX_SVD_VALUES = 2**15
# Below this many times the null share, a variance may be no more than rounding.
CLEAR_OF_NULL = 10
# If no variable has this many times another's spread, an SVD resolves the rounding of them all.
EVEN_SPREADS = 1e3
# Scores on up to this share of the components cost much less than a factor of all the rows.
FEW_SMALL = 1 / 4


class Found(NamedTuple):
    pairs: Eigenpairs
    totals: Totals
    needs_polish: bool = False
    """Whether the vectors must be made orthonormal again."""
    spent_at: Array | None = None
    """As in `Graded`, if the search went down to each variable's rounding."""


def with_small_pairs(z: Standardised, pairs: Eigenpairs, plan: Plan, kept: int | None) -> Found:
    """The `pairs` made accurate, less any that constant variables leave null."""
    backend = backend_of(pairs.values)
    squares = times(times(z.summary.sums.squares, z.how.multiplier), z.how.multiplier)
    pairs = _without_constants(pairs, squares)
    if (direct := _by_svd(z, pairs, squares, plan)) is not None:
        return direct
    state = first_deflation(pairs, z.gram.precision, kept)
    if _is_worth_measuring(z):
        state = vouched_for(state, z.gram, z.how, z.contract, kept)

    # Near the end of the contract's range, the rounding of loud variables starts to matter.
    if backend.possibly_any(is_graded(pairs, max(2 * z.contract.variance_range, z.null_share))):
        totals = _with_rounding(z, squares)
        limits = limits_of(squares, totals, pairs.values[..., :1, :], z.null_share, z.contract)
        start = Graded(state, backend.full(squares.shape, pairs.values.shape[-2]))
        rows, how = _fewest_rows(z, state.pending)
        # The members that are not pending keep their start.
        end = rows.when(state.pending, graded_pairs, start, how, start, limits, plan, z.contract)
        return Found(end.deflation.pairs, totals, True, end.spent_at)

    rows, how = _fewest_rows(z, state.pending)
    trace = z.totals.trace
    state = rows.when(state.pending, deflated_pairs, state, how, state, trace, plan, z.contract)
    return Found(state.pairs, z.totals, True)


def _is_worth_measuring(z: Standardised) -> bool:
    """Whether a Gram matrix was summed in float32, and costs much more than a thin pass."""
    return z.gram.known is not None and z.summed_in is SINGLE and z.rows.columns > MAX_FREE_GRAM


def _with_rounding(z: Standardised, squares: Array) -> Totals:
    totals = z.totals._replace(rounding=rounding_of(z.summary, z.how.multiplier))
    return with_recorded_rounding(totals, squares)


def _by_svd(z: Standardised, pairs: Eigenpairs, squares: Array, plan: Plan) -> Found | None:
    """All the levels at once, if that is sooner done and no variable is drowned by the others."""
    backend = backend_of(pairs.values)
    k = pairs.values.shape[-2]
    clear = CLEAR_OF_NULL * z.null_share
    if precision_of(pairs.values) is not DOUBLE or backend.possibly_any(~pairs.ok):
        return None
    is_even = not backend.possibly_any(largest(squares) > EVEN_SPREADS**2 * least_positive(squares))
    is_deep = backend.possibly_any(is_graded(pairs, clear))
    values = z.rows.columns**2 if _has_factor(z) else z.rows.rows * z.rows.columns
    is_sooner = values <= MAX_SVD_VALUES or (is_deep and _has_factor(z) and not plan.widths)
    if not is_sooner or (is_deep and not is_even):
        return None

    if is_even and values > MAX_SVD_VALUES and (mended := _last_few_again(z, pairs, squares)):
        pairs = mended
    else:
        rows, how = _fewest_rows(z, pairs.ok)
        left, roots, right = graded_svd(rows.widened().gather(weighted_rows, how))
        vectors = left.mT if z.gram.wide else right
        pairs = pairs._replace(values=roots[..., :k, :] ** 2, vectors=vectors[..., :k, :])
    if not backend.possibly_any(is_graded(pairs, clear)):
        return Found(pairs, z.totals, z.gram.wide)
    none_spent = backend.full(squares.shape, k)
    return Found(pairs, _with_rounding(z, squares), z.gram.wide, none_spent) if is_even else None


def _last_few_again(z: Standardised, pairs: Eigenpairs, squares: Array) -> Eigenpairs | None:
    """If all the pairs are there and few are small, from the rows' scores on those few alone.

    The Gram matrix gives their span, though not their values. Indicators and shares leave one.
    """
    backend = backend_of(pairs.values)
    k = pairs.values.shape[-2]
    if z.rows.batch or not backend.is_concrete(squares) or z.summed_in is not DOUBLE:
        return None
    large = int(first_deflation(pairs, DOUBLE).locked[0, 0])
    if k < int(count(squares > 0)[0, 0]) or k - large > k * FEW_SMALL:
        return None
    span = pairs.vectors[large:, :]
    scores = z.rows.widened().projected(Projection(z.how, span.mT))
    summary = summarise(scores, center=z.summary.is_centred, gram=True, min_rows=0)
    if not summary.units.are_plain:
        return None
    how = Standardisation(*summary.sums.mean)
    factor = factor_of_sums(scores, how, summary.sums, z.summary.is_centred, DOUBLE.trusted_share)
    _, roots, turn = graded_svd(factor)
    values = above(pairs.values[:large, :], roots**2)
    return pairs._replace(values=values, vectors=above(pairs.vectors[:large, :], turn @ span))


def _without_constants(pairs: Eigenpairs, squares: Array) -> Eigenpairs:
    """There are no more real components than variables that vary, so the rest need no search."""
    if not backend_of(squares).is_concrete(squares):
        return pairs
    varying = max(1, int(to_numpy(count(squares > 0)).max()))
    k = min(varying, pairs.values.shape[-2])
    values, vectors = take_rows((pairs.values, pairs.vectors), 0, k)
    return pairs._replace(values=values, vectors=vectors)


def _has_factor(z: Standardised) -> bool:
    """Whether one would be much smaller than the rows."""
    return z.summary.sums.xx is not None and z.rows.rows > SHORT_ROWS_PER_COLUMN * z.rows.columns


def _fewest_rows(z: Standardised, needed: Array) -> tuple[Source, Standardisation]:
    """Rows with the same products as Z, and what makes Z of them."""
    sums = z.summary.sums
    if not _has_factor(z):
        return z.rows, z.how
    assert sums.xx is not None
    # An eigenvalue of the correlations meets the contract from this size on, and then so does every
    # eigenvalue of the factor. Sums in a narrower float can only guide the rotation.
    widest = precision_of(sums.xx)
    least = widest.trusted_share if z.summary.noise == widest.gram_noise else math.inf
    center = z.summary.is_centred
    rows = z.rows.widened()
    factor = rows.when(needed, factor_of_sums, 0 * sums.xx, z.how, sums, center, least)
    return Source.of(factor), Standardisation(multiplier=z.how.multiplier)
