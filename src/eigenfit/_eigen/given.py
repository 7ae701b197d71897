"""Principal axes of a covariance matrix that the user supplies, and so must be checked."""

from functools import partial

from .._backend import Array, DType, backend_of, compiled
from .._linalg.double_word import as_double_word
from .._linalg.entries import anywhere, largest, lower_quartile, norm, total
from .._linalg.matrices import diagonal
from .._linalg.precision import DOUBLE, Precision, precision_of, widened
from .._linalg.products import cross
from .._primitives.blocks import Block, Projection, Standardisation
from .._primitives.projection import project
from .._summary.solve import UnusableDataError
from .axes import Axes, Totals, as_axes
from .derivative import linearised_given_axes
from .eigenpairs import fixed_noise, reaching, top_eigenpairs
from .operators import GivenMatrix
from .plan import Costs
from .schur import Progress, complement_pairs, first_progress, resolved_pairs
from .solve import Question

# An entry of a covariance matrix is a long sum, so it carries a few roundings.
ENTRY_ROUNDINGS = 4
# A constant variable gets the error of its computed mean as a deviation: up to this many roundings
# of float64. A mean summed in float32 is allowed only the noise of a short sum.
MEAN_ROUNDINGS = 1000


def axes_of_matrix(matrix: Array, mean: Array | None, question: Question) -> Axes:
    def all_axes(matrix: Array) -> Axes:
        costs = Costs.of_matrix(matrix)
        return axes_of_matrix(matrix, None, Question(costs.order, costs.plan(costs.order, "eigh")))

    linearised = partial(linearised_given_axes, all_axes=all_axes)
    return backend_of(matrix).implicit(partial(_solve, question), linearised, (matrix, mean))


def _solve(question: Question, given: tuple[Array, Array | None]) -> Axes:
    (k, plan, share), (matrix, mean) = question, given
    backend, data = backend_of(matrix), precision_of(matrix)

    # 1. Check that the matrix is finite and symmetric, by a probe and only if need be in full.
    probes = fixed_noise(backend, (), 2, matrix.shape[-1])
    totals, variances, suspect = _probe(matrix, mean, probes)
    totals = totals._replace(ok=backend.when(suspect, lambda: _is_symmetric(matrix), totals.ok))
    if backend.known_any(~totals.ok):
        raise UnusableDataError

    # 2. Find the leading eigenpairs.
    pairs = top_eigenpairs(GivenMatrix(matrix, data), k, totals.trace, plan)
    progress = first_progress(reaching(pairs, totals.trace, share, data), variances, data)

    # 3. Find again any that the matrix holds more accurately than the solver could show.
    if refined := backend.possibly_any(progress.pending):
        progress = complement_pairs(matrix, progress, variances, totals.rounding, plan, data)

    # 4. Refuse negative eigenvalues, zero the null components, and fix the signs.
    axes, indefinite = _conclude(progress, totals, refined, data, matrix.dtype)
    if backend.known_any(indefinite):
        raise UnusableDataError
    return axes


@compiled
def _probe(matrix: Array, mean: Array | None, probes: Array) -> tuple[Totals, Array, Array]:
    """Check a matrix with one thin product. Also its diagonal, and if it needs a closer look."""
    backend = backend_of(matrix)
    xp, precision = backend.xp, precision_of(matrix)
    variances = widened(diagonal(matrix))
    trace = total(variances)
    images = widened(project(Block(matrix), Projection(Standardisation(), probes.mT))).mT
    images = images / xp.where(trace > 0, trace, 1.0)
    small = cross(images.mT, probes.mT)
    symmetric = norm(small - small.mT) <= precision.gram_noise * norm(images)
    positive = variances >= -precision.given_slack * largest(variances)
    ok = ~anywhere(~(positive & xp.isfinite(norm(images) + backend.cast(trace, matrix.dtype))))
    deviations = xp.sqrt(xp.abs(variances))
    # The size of a variable's values is its mean, or for want of that an ordinary deviation.
    size = lower_quartile(deviations) if mean is None else backend.cast(abs(mean), trace.dtype)
    blur = max(MEAN_ROUNDINGS * DOUBLE.eps, 0.0 if mean is None else 2 * precision.gram_noise)
    rounding = (ENTRY_ROUNDINGS * precision.eps) ** 0.5 * deviations
    rounding = xp.where(deviations > blur * size, rounding, 0.0)
    centre = None if mean is None else as_double_word(mean)
    totals = Totals(trace, trace, centre, xp.ones_like(variances), None, rounding, ok)
    return totals, variances, ok & ~anywhere(symmetric)


def asymmetric_entries(matrix: Array) -> Array:
    """Where a matrix differs from its transpose by more than rounding."""
    xp = backend_of(matrix).xp
    deviations = xp.sqrt(xp.abs(diagonal(matrix)))
    allowed = precision_of(matrix).given_slack * deviations * deviations.mT
    return xp.abs(matrix - matrix.mT) > allowed


@compiled
def _is_symmetric(matrix: Array) -> Array:
    return ~anywhere(asymmetric_entries(matrix))


@compiled
def _conclude(
    progress: Progress, totals: Totals, polish: bool, data: Precision, dtype: DType
) -> tuple[Axes, Array]:
    pairs = resolved_pairs(progress)
    slack = data.given_slack * pairs.values[..., :1, :]
    # Leading values that add up to more than the trace imply negative ones, seen or not.
    excess = total(pairs.values) - totals.trace
    indefinite = anywhere((pairs.lowest < -slack) | (excess > slack * pairs.vectors.shape[-1]))
    indefinite = indefinite | progress.indefinite
    totals = totals._replace(ok=totals.ok & ~indefinite)
    return as_axes(pairs, totals, data.given_null_share, data.sign_tie, polish, dtype), indefinite
