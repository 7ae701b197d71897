"""Principal axes of a covariance matrix that the user supplies, and so must be checked."""

import math
from functools import partial

from eigenfit._engine.backend import (
    Array,
    DType,
    backend_of,
    compiled,
)
from eigenfit._engine.linalg.double_word import as_double_word
from eigenfit._engine.linalg.matrices import (
    anywhere,
    asymmetric_entries,
    largest,
    lower_quartile,
    norm,
    take_sorted,
    total,
)
from eigenfit._engine.linalg.precision import (
    DOUBLE,
    FACTORISATION_ROUNDINGS,
    Precision,
    precision_of,
    widened,
)
from eigenfit._engine.linalg.products import cross
from eigenfit._engine.operators import GivenMatrix, RelayedMatrix
from eigenfit._engine.operators.plan import Costs, Plan, TooLargeError
from eigenfit._engine.sources import UnusableDataError

from .axes import Axes, Totals, as_axes, with_null_components
from .derivative import linearised_given_axes
from .eigenpairs import Eigenpairs, reaching, top_eigenpairs
from .low_rank import low_rank_pairs
from .schur import complement_pairs, first_progress, resolved_pairs
from .solve import Question
from .taps import with_taps

# An entry of a covariance matrix is a long sum, so it carries a few roundings.
ENTRY_ROUNDINGS = 4
# A constant variable gets the error of its computed mean as a deviation: up to this many roundings
# of float64. A mean summed in float32 is allowed only the noise of a short sum.
MEAN_ROUNDINGS = 1000
# For a symmetric matrix, u C v = v C u for this many vectors.
SYMMETRY_PROBES = 2


def axes_of_matrix(matrix: Array, mean: Array | None, question: Question) -> Axes:
    def all_axes(matrix: Array) -> Axes:
        costs = Costs.of_matrix(matrix)
        return axes_of_matrix(matrix, None, Question(costs.order, costs.plan(costs.order, "eigh")))

    linearised = partial(linearised_given_axes, all_axes=all_axes)
    backend = backend_of(matrix)
    solve = with_taps(partial(_solve, question), backend.is_differentiable(matrix))
    return backend.implicit(solve, linearised, (matrix, mean))


def _solve(question: Question, arrays: tuple[Array, Array | None]) -> Axes:
    k, plan, share, _ = question
    matrix, mean = arrays
    given = RelayedMatrix(matrix, k)
    backend = given.backend
    data = precision_of(matrix)
    concrete = backend_of(matrix).is_concrete(matrix)

    # 1. Check that the matrix is finite and symmetric, by a probe and only if need be in full.
    # Lanczos's first block can be the probes, which saves reading the matrix once.
    probe, mean = given.probe(
        SYMMETRY_PROBES, plan.widths[0] if concrete and plan.widths else None, mean
    )
    totals, suspect = _checked(probe.variances, probe.images, probe.vectors, mean, data)
    ok = backend.when(suspect, lambda: given.run(_is_symmetric), totals.ok)
    if backend.known_any(~ok):
        raise UnusableDataError
    totals = totals._replace(ok=ok)
    conclude = partial(_conclude, totals=totals, data=data, dtype=backend.float_of(data.bits))

    # 2. A matrix of low rank is as good as data with that many rows.
    if concrete and plan.max_rank and (pairs := given.run(low_rank_pairs, k, plan.max_rank)):
        axes, _ = conclude(reaching(pairs, totals.trace, share, data), None)
        return axes if share else with_null_components(axes, k)

    # 3. Find the leading eigenpairs.
    if not (plan.widths or plan.can_decompose):
        raise TooLargeError
    pairs = given.run(_leading_pairs, k, probe.trace, plan, probe.first)
    is_doubtful = anywhere(_may_be_rounding(pairs.values))
    pairs = backend.when(is_doubtful, partial(given.run, _multiplied_out, pairs), pairs)
    progress = first_progress(reaching(pairs, totals.trace, share, data), probe.variances, data)

    # 4. Find again any that the matrix holds more accurately than the solver could show.
    refined = progress.pending if backend.possibly_any(progress.pending) else None
    if refined is not None:
        progress = given.run(
            complement_pairs, progress, probe.variances, totals.rounding, plan, data
        )

    # 5. Refuse negative eigenvalues, zero the null components, and fix the signs.
    axes, indefinite = conclude(resolved_pairs(progress), progress.indefinite, polish=refined)
    if backend.known_any(indefinite):
        raise UnusableDataError
    return axes


def _leading_pairs(
    matrix: Array, k: int, trace: Array, plan: Plan, first: Array | None
) -> Eigenpairs:
    return top_eigenpairs(GivenMatrix(matrix, precision_of(matrix)), k, trace, plan, first=first)


@compiled
def _may_be_rounding(values: Array) -> Array:
    """The values that would count as real, though a decomposition's rounding can be as large."""
    first = values[..., :1, :]
    rounding = FACTORISATION_ROUNDINGS * DOUBLE.eps * first
    return (values > DOUBLE.given_null_share * first) & (values < rounding)


@compiled
def _multiplied_out(matrix: Array, pairs: Eigenpairs) -> Eigenpairs:
    """With v C vᵀ for those values. Its error is a product's, since that of v enters squared."""
    xp = backend_of(matrix).xp
    quotients = total((pairs.vectors @ widened(matrix)) * pairs.vectors, -1)
    values = xp.where(_may_be_rounding(pairs.values), quotients, pairs.values)
    order = xp.argsort(-values, axis=-2)
    return pairs._replace(
        values=take_sorted(values, order, -2), vectors=take_sorted(pairs.vectors, order, -2)
    )


@compiled
def _checked(
    variances: Array, images: Array, probes: Array, mean: Array | None, precision: Precision
) -> tuple[Totals, Array]:
    """Also whether the matrix needs a closer look."""
    backend = backend_of(variances)
    trace = total(variances)
    xp = backend.xp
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
    polish: Array | None = None,
) -> tuple[Axes, Array]:
    """Also whether the matrix is indefinite, as it is if a `negative` value was already seen."""
    slack = data.given_slack * pairs.values[..., :1, :]
    # Leading values that add up to more than the trace imply negative ones, seen or not.
    excess = total(pairs.values) - totals.trace
    indefinite = anywhere((pairs.lowest < -slack) | (excess > slack * pairs.vectors.shape[-1]))
    indefinite = indefinite if negative is None else indefinite | negative
    totals = totals._replace(ok=totals.ok & ~indefinite)
    return as_axes(pairs, totals, data.given_null_share, data.sign_tie, polish, dtype), indefinite
