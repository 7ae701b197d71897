"""Principal axes of a covariance matrix that the user supplies, and so must be checked."""

from functools import partial

from .._backend import Array, DType, backend_of, compiled
from .._kernels.axes import (
    Axes,
    Frame,
    as_axes,
)
from .._kernels.matrices import anywhere, diagonal, largest, norm, total
from .._kernels.pairs import as_pair
from .._kernels.precision import Precision, precision_of
from .._kernels.schur import (
    Complement,
    Progress,
    complement,
    first_progress,
    next_progress,
    resolved_pairs,
)
from .._sources import GivenMatrix
from .derivatives import nearby_given_axes
from .eigenpairs import Deflation, Plan, Solver, fixed_noise, plan, reaching, top_eigenpairs
from .summary import UnusableDataError

# An entry of a covariance matrix is a long sum, so it carries a few roundings.
ENTRY_ROUNDINGS = 4


def plan_for_matrix(matrix: Array, k: int, solver: Solver) -> Plan:
    order = matrix.shape[-1]
    return plan(backend_of(matrix), matrix.shape[:-2], order, (0.0, order**2), k, solver)


@compiled
def _probe(matrix: Array, probes: Array) -> tuple[Frame, Array, Array]:
    """Check a matrix with one thin product. Also its diagonal, and if it needs a closer look."""
    backend = backend_of(matrix)
    xp, precision = backend.xp, precision_of(matrix)
    variances = backend.cast(diagonal(matrix), backend.wide)
    trace = total(variances)
    images = backend.cast(backend.cast(probes, matrix.dtype) @ matrix, backend.wide)
    images = images / xp.where(trace > 0, trace, 1.0)
    small = images @ probes.mT
    symmetric = norm(small - small.mT) <= precision.gram_noise * norm(images)
    positive = variances >= -precision.given_slack * largest(variances)
    ok = ~anywhere(~(positive & xp.isfinite(norm(images) + backend.cast(trace, matrix.dtype))))
    rounding = xp.sqrt(ENTRY_ROUNDINGS * precision.eps * xp.abs(variances))
    frame = Frame(trace, trace, None, xp.ones_like(variances), None, rounding, ok)
    return frame, variances, ok & ~anywhere(symmetric)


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
    progress: Progress,
    frame: Frame,
    mean: Array | None,
    polish: bool,
    data: Precision,
    dtype: DType,
) -> tuple[Axes, Array]:
    pairs = resolved_pairs(progress)
    slack = data.given_slack * pairs.values[..., :1, :]
    # Leading values that add up to more than the trace imply negative ones, seen or not.
    excess = total(pairs.values) - frame.trace
    indefinite = anywhere((pairs.lowest < -slack) | (excess > slack * pairs.vectors.shape[-1]))
    indefinite = indefinite | progress.indefinite
    frame = frame._replace(mean=None if mean is None else as_pair(mean), ok=frame.ok & ~indefinite)
    return as_axes(pairs, frame, data.given_null_share, data.sign_tie, polish, dtype), indefinite


def _next_level(variances: Array, chosen: Plan, data: Precision, old: Complement) -> Complement:
    """Find the unsettled eigenvalues again, as those of a Schur complement."""
    backend, pairs = backend_of(variances), old.progress.pairs
    matrix, axes, live_variances, floor = complement(old, variances, data)
    operator, k = GivenMatrix(matrix, backend, precision_of(matrix)), pairs.values.shape[-2]
    deflation = Deflation(axes, k - old.progress.settled, floor)
    zeros = backend.xp.zeros_like
    more = backend.when(
        anywhere(live_variances > 0),
        lambda: top_eigenpairs(operator, k, total(abs(diagonal(matrix))), chosen, deflation),
        pairs._replace(values=zeros(pairs.values), lowest=zeros(pairs.lowest)),
    )
    return Complement(next_progress(old.progress, axes, more, live_variances, data), matrix)


def axes_of_matrix(
    matrix: Array, k: int, mean: Array | None, solver: Solver, share: float | None = None
) -> Axes:
    backend, data = backend_of(matrix), precision_of(matrix)
    chosen = plan_for_matrix(matrix, k, solver)

    def solve(inputs: tuple[Array, Array | None]) -> Axes:
        matrix, mean = inputs
        frame, variances, suspect = _probe(matrix, fixed_noise(backend, (), 2, matrix.shape[-1]))
        frame = frame._replace(ok=backend.when(suspect, lambda: _is_symmetric(matrix), frame.ok))
        if backend.surely(~frame.ok):
            raise UnusableDataError
        pairs = top_eigenpairs(GivenMatrix(matrix, backend, data), k, frame.trace, chosen)
        progress = first_progress(reaching(pairs, frame.trace, share, data), variances, data)
        if refined := backend.maybe(progress.pending):
            start = Complement(progress, backend.cast(matrix, backend.wide))
            progress = backend.loop(partial(_next_level, variances, chosen, data), start).progress
        axes, indefinite = _conclude(progress, frame, mean, refined, data, matrix.dtype)
        if backend.surely(indefinite):
            raise UnusableDataError
        return axes

    def all_axes(matrix: Array) -> Axes:
        return axes_of_matrix(matrix, matrix.shape[-1], None, "eigh")

    return backend.implicit(solve, partial(nearby_given_axes, all_axes=all_axes), (matrix, mean))
