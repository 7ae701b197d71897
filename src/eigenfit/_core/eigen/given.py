"""Principal axes of a covariance matrix that the user supplies, and so must be checked."""

import math
from functools import partial

from eigenfit._engine.backend import (
    Array,
    DType,
    backend_of,
    compiled,
    for_small_matrices,
    transfer,
)
from eigenfit._engine.linalg.double_word import as_double_word
from eigenfit._engine.linalg.entries import anywhere, largest, lower_quartile, norm, total
from eigenfit._engine.linalg.matrices import asymmetric_entries, diagonal, take_sorted
from eigenfit._engine.linalg.precision import (
    DOUBLE,
    FACTORISATION_ROUNDINGS,
    Precision,
    precision_of,
    widened,
)
from eigenfit._engine.linalg.products import cross
from eigenfit._engine.primitives.blocks import Block, Projection, Standardisation
from eigenfit._engine.primitives.projection import project, symmetric_times
from eigenfit._engine.sources import UnusableDataError

from .axes import Axes, Totals, as_axes, with_null_components
from .derivative import linearised_given_axes
from .eigenpairs import Eigenpairs, fixed_noise, reaching, top_eigenpairs
from .low_rank import low_rank_pairs
from .operators import GivenMatrix
from .plan import Costs, TooLargeError
from .schur import complement_pairs, first_progress, resolved_pairs
from .solve import Question
from .ties import with_coupling

# An entry of a covariance matrix is a long sum, so it carries a few roundings.
ENTRY_ROUNDINGS = 4
# A constant variable gets the error of its computed mean as a deviation: up to this many roundings
# of float64. A mean summed in float32 is allowed only the noise of a short sum.
MEAN_ROUNDINGS = 1000
# For a symmetric matrix, u C v = v C u for this many vectors.
PROBES = 2
# A thinner product takes as long, and XLA sums it so coarsely that it would raise false alarms.
MIN_PRODUCT_ROWS = 8


def axes_of_matrix(matrix: Array, mean: Array | None, question: Question) -> Axes:
    def all_axes(matrix: Array) -> Axes:
        costs = Costs.of_matrix(matrix)
        return axes_of_matrix(matrix, None, Question(costs.order, costs.plan(costs.order, "eigh")))

    linearised = partial(linearised_given_axes, all_axes=all_axes)
    backend = backend_of(matrix)
    solve = with_coupling(partial(_solve, question), backend.is_differentiable(matrix))
    return backend.implicit(solve, linearised, (matrix, mean))


def _solve(question: Question, given: tuple[Array, Array | None]) -> Axes:
    """The axes are on the host, if they are small and the matrix is on a device that relays."""
    (k, plan, share), (matrix, mean) = question, given
    backend, data, order = backend_of(matrix), precision_of(matrix), matrix.shape[-1]
    near = for_small_matrices(backend, matrix.shape[:-2], k * order)

    # 1. Check that the matrix is finite and symmetric, by a probe and only if need be in full.
    # Lanczos's first block can be the probes, which saves reading the matrix once.
    concrete = backend.is_concrete(matrix)
    starts = concrete and bool(plan.widths)
    noise = partial(
        fixed_noise, batch=(), rows=plan.widths[0] if starts else MIN_PRODUCT_ROWS, order=order
    )
    variances, trace, product, images = _probe(matrix, noise(backend, orthonormal=starts))
    variances, images, mean = transfer((variances, images, mean), near)
    totals, suspect = _checked(variances, images, noise(near, orthonormal=starts), mean, data)
    ok = near.when(suspect, lambda: transfer(_is_symmetric(matrix), near), totals.ok)
    if near.known_any(~ok):
        raise UnusableDataError
    totals = totals._replace(ok=ok)
    conclude = partial(_conclude, totals=totals, data=data, dtype=near.float_of(data.bits))

    # 2. A matrix of low rank is as good as data with that many rows.
    if concrete and plan.max_rank and (pairs := low_rank_pairs(matrix, k, plan.max_rank)):
        axes, _ = conclude(reaching(transfer(pairs, near), totals.trace, share, data), None)
        return axes if share else with_null_components(axes, k)

    # 3. Find the leading eigenpairs.
    if not (plan.widths or plan.can_decompose):
        raise TooLargeError
    operator, first = GivenMatrix(matrix, data), product if starts else None
    pairs = top_eigenpairs(operator, k, trace, plan, first=first)
    if backend.possibly_any(_may_be_rounding(pairs.values)):
        pairs = _multiplied_out(pairs, matrix)
    pairs = transfer(pairs, near)
    progress = first_progress(reaching(pairs, totals.trace, share, data), variances, data)

    # 4. Find again any that the matrix holds more accurately than the solver could show.
    if refined := near.possibly_any(progress.pending):
        state = transfer((progress, variances, totals.rounding), backend)
        progress = complement_pairs(matrix, *state, plan, data)._replace(complement=None)
        progress = transfer(progress, near)

    # 5. Refuse negative eigenvalues, zero the null components, and fix the signs.
    axes, indefinite = conclude(resolved_pairs(progress), progress.indefinite, polish=refined)
    if near.known_any(indefinite):
        raise UnusableDataError
    return axes


@compiled
def _may_be_rounding(values: Array) -> Array:
    """The values that would count as real, though a decomposition's rounding can be as large."""
    first = values[..., :1, :]
    rounding = FACTORISATION_ROUNDINGS * DOUBLE.eps * first
    return (values > DOUBLE.given_null_share * first) & (values < rounding)


@compiled
def _multiplied_out(pairs: Eigenpairs, matrix: Array) -> Eigenpairs:
    """With v C vᵀ for those values. Its error is a product's, since that of v enters squared."""
    xp = backend_of(matrix).xp
    quotients = total((pairs.vectors @ widened(matrix)) * pairs.vectors, -1)
    values = xp.where(_may_be_rounding(pairs.values), quotients, pairs.values)
    order = xp.argsort(-values, axis=-2)
    return pairs._replace(
        values=take_sorted(values, order, -2), vectors=take_sorted(pairs.vectors, order, -2)
    )


@compiled
def _probe(matrix: Array, probes: Array) -> tuple[Array, Array, Array, Array]:
    """The diagonal, the trace, a thin product that reads every entry, and its first rows."""
    variances = widened(diagonal(matrix))
    if backend_of(matrix).has_kernels:
        # Their symmetric product would read only one triangle.
        product = widened(project(Block(matrix), Projection(Standardisation(), probes.mT))).mT
    else:
        product = symmetric_times(matrix, probes)
    return variances, total(variances), product, product[..., :PROBES, :]


@compiled
def _checked(
    variances: Array, images: Array, probes: Array, mean: Array | None, precision: Precision
) -> tuple[Totals, Array]:
    """Also whether the matrix needs a closer look."""
    backend, trace = backend_of(variances), total(variances)
    xp, probes = backend.xp, probes[:PROBES, :]
    images = images / xp.where(trace > 0, trace, 1.0)
    small = cross(images.mT, probes.mT)
    # The limit is for probes whose entries are of size one.
    entry = norm(probes) / math.prod(probes.shape) ** 0.5
    symmetric = norm(small - small.mT) <= precision.gram_noise * norm(images) * entry
    positive = variances >= -precision.given_slack * largest(variances)
    finite = xp.isfinite(norm(images) + backend.cast(trace, backend.float_of(precision.bits)))
    ok = ~anywhere(~(positive & finite))
    deviations = xp.sqrt(xp.abs(variances))
    # The size of a variable's values is its mean, or for want of that an ordinary deviation.
    size = lower_quartile(deviations) if mean is None else backend.cast(abs(mean), trace.dtype)
    blur = max(MEAN_ROUNDINGS * DOUBLE.eps, 0.0 if mean is None else 2 * precision.gram_noise)
    rounding = (ENTRY_ROUNDINGS * precision.eps) ** 0.5 * deviations
    rounding = xp.where(deviations > blur * size, rounding, 0.0)
    centre = None if mean is None else as_double_word(mean)
    totals = Totals(trace, trace, centre, xp.ones_like(variances), None, rounding, ok)
    return totals, ok & ~anywhere(symmetric)


@compiled
def _is_symmetric(matrix: Array) -> Array:
    return ~anywhere(asymmetric_entries(matrix))


@compiled
def _conclude(
    pairs: Eigenpairs,
    negative: Array | None,
    totals: Totals,
    data: Precision,
    dtype: DType,
    polish: bool = False,
) -> tuple[Axes, Array]:
    """Also whether the matrix is indefinite, as it is if a `negative` value was already seen."""
    slack = data.given_slack * pairs.values[..., :1, :]
    # Leading values that add up to more than the trace imply negative ones, seen or not.
    excess = total(pairs.values) - totals.trace
    indefinite = anywhere((pairs.lowest < -slack) | (excess > slack * pairs.vectors.shape[-1]))
    indefinite = indefinite if negative is None else indefinite | negative
    totals = totals._replace(ok=totals.ok & ~indefinite)
    return as_axes(pairs, totals, data.given_null_share, data.sign_tie, polish, dtype), indefinite
