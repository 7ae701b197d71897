"""Principal axes of a source, and of a given covariance matrix."""

from functools import partial

import numpy as np

from .._backend import Array, DType, backend_of, compiled, take_rows, to_numpy
from .._kernels.axes import (
    Axes,
    Eigenpairs,
    Frame,
    Level,
    as_axes,
    first_level,
    next_level,
    settled_axes,
)
from .._kernels.matrices import anywhere, diagonal, largest, norm, total
from .._kernels.pairs import as_pair
from .._kernels.precision import Precision, precision_for, precision_of
from .._kernels.standardise import covariance_of, standard_of
from .._sources import DataGram, GivenMatrix, Source
from .derivatives import nearby_axes, nearby_covariance, nearby_given_axes
from .eigenpairs import Deflation, Plan, Solver, fixed_noise, plan, top_eigenpairs
from .summary import UnusableDataError, summarise


def plan_for_source(source: Source, k: int, solver: Solver) -> Plan:
    order = int(min(source.rows, source.columns))
    work = (source.rows * source.columns * order / 2, 2 * source.stored_values)
    return plan(source.backend, source.batch, order, work, k, solver)


def plan_for_matrix(matrix: Array, k: int, solver: Solver) -> Plan:
    order = matrix.shape[-1]
    return plan(backend_of(matrix), matrix.shape[:-2], order, (0.0, order**2), k, solver)


def _reaching(pairs: Eigenpairs, trace: Array, share: float | None, data: Precision) -> Eigenpairs:
    """The fewest leading pairs that explain `share` of the trace, or all if none do."""
    if share is None or share == 1:
        return pairs
    explained = np.cumsum(to_numpy(pairs.values)[:, 0])
    k = 1 + int(np.sum(explained < (share - data.gram_noise) * to_numpy(trace)[0, 0]))
    values, vectors = take_rows((pairs.values, pairs.vectors), 0, min(k, len(explained)))
    return pairs._replace(values=values, vectors=vectors)


def principal_axes(
    source: Source, k: int, *, center: bool, scale: bool, solver: Solver, share: float | None = None
) -> Axes:
    """The k leading axes, or fewer if they already explain `share` of the variance."""
    chosen = plan_for_source(source, k, solver)
    solve = partial(_axes_of_source, k=k, chosen=chosen, share=share, center=center, scale=scale)

    def all_axes(source: Source) -> Axes:
        order = int(min(source.rows, source.columns))
        return principal_axes(source, order, center=center, scale=scale, solver="eigh")

    return source.solve(solve, partial(nearby_axes, all_axes=all_axes, center=center, scale=scale))


def _axes_of_source(
    source: Source, *, k: int, chosen: Plan, share: float | None, center: bool, scale: bool
) -> Axes:
    backend, data = source.backend, source.precision
    wide = source.columns > source.rows
    gram = not (wide or chosen.widths)
    summary = summarise(source, center=center, gram=gram, min_rows=2, every_column=scale)
    standard, frame, has_units, has_mean_error = standard_of(summary, scale, source.dtype)
    if backend.surely(~frame.ok):
        raise UnusableDataError
    # Each step that the data does not need saves a sweep over every block.
    if backend.maybe(has_units):
        source = source.in_units(summary.units)
    else:
        standard = standard._replace(units=None, multiplier=standard.multiplier if scale else None)
    if not center:
        standard = standard._replace(mean=None, mean_error=None)
    elif not backend.maybe(has_mean_error):
        standard = standard._replace(mean_error=None)

    operator = DataGram(source, standard, data, summary.sums.xx)
    pairs = top_eigenpairs(operator, k, frame.trace, chosen)
    level = first_level(_reaching(pairs, frame.trace, share, data), data)
    refined = backend.maybe(level.pending)
    if refined:
        widest = precision_for(backend.xp, backend.wide)
        operator = DataGram(source.widened(), standard, widest, finely=True)
        level = backend.loop(partial(_next_level, operator, frame.trace, chosen, data), level)
    pairs = (
        level.pairs._replace(vectors=operator.lift(level.pairs.vectors)) if wide else level.pairs
    )
    return as_axes(pairs, frame, data.null_share, data.sign_tie, wide or refined, source.dtype)


def _next_level(
    operator: DataGram, trace: Array, chosen: Plan, data: Precision, level: Level
) -> Level:
    """Find the unsettled variances again, from the data with the settled axes projected out."""
    deflation = Deflation(*settled_axes(level, data))
    more = top_eigenpairs(operator, level.pairs.values.shape[-2], trace, chosen, deflation)
    return next_level(level, deflation.axes, more, operator.precision, data)


def covariance_matrix(source: Source) -> Array:
    def solve(source: Source) -> Array:
        summary = summarise(source, center=True, gram=True, min_rows=2)
        rescaled = source.backend.maybe(summary.units.x != 1)
        matrix, ok = covariance_of(summary, rescaled, source.dtype)
        if source.backend.surely(~ok):
            raise UnusableDataError
        return matrix

    return source.solve(solve, nearby_covariance)


@compiled
def _probe(matrix: Array, probes: Array) -> tuple[Frame, Array]:
    """Check a matrix with one thin product, and say whether it needs a closer look."""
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
    return Frame(trace, trace, None, xp.ones_like(variances), None, ok), ok & ~anywhere(symmetric)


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
    pairs: Eigenpairs, frame: Frame, mean: Array | None, data: Precision, dtype: DType
) -> tuple[Axes, Array]:
    slack = data.given_slack * pairs.values[..., :1, :]
    # Leading values that add up to more than the trace imply negative ones, seen or not.
    excess = total(pairs.values) - frame.trace
    indefinite = anywhere((pairs.lowest < -slack) | (excess > slack * pairs.vectors.shape[-1]))
    frame = frame._replace(mean=None if mean is None else as_pair(mean), ok=frame.ok & ~indefinite)
    return as_axes(pairs, frame, data.given_null_share, data.sign_tie, False, dtype), indefinite


def axes_of_matrix(
    matrix: Array, k: int, mean: Array | None, solver: Solver, share: float | None = None
) -> Axes:
    backend, data = backend_of(matrix), precision_of(matrix)
    chosen = plan_for_matrix(matrix, k, solver)

    def solve(inputs: tuple[Array, Array | None]) -> Axes:
        matrix, mean = inputs
        frame, suspect = _probe(matrix, fixed_noise(backend, (), 2, matrix.shape[-1]))
        frame = frame._replace(ok=backend.when(suspect, lambda: _is_symmetric(matrix), frame.ok))
        if backend.surely(~frame.ok):
            raise UnusableDataError
        pairs = top_eigenpairs(GivenMatrix(matrix, backend, data), k, frame.trace, chosen)
        axes, indefinite = _conclude(
            _reaching(pairs, frame.trace, share, data), frame, mean, data, matrix.dtype
        )
        if backend.surely(indefinite):
            raise UnusableDataError
        return axes

    def all_axes(matrix: Array) -> Axes:
        return axes_of_matrix(matrix, matrix.shape[-1], None, "eigh")

    return backend.implicit(solve, partial(nearby_given_axes, all_axes=all_axes), (matrix, mean))
