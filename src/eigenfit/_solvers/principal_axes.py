"""Principal axes and the covariance matrix of a source."""

from functools import partial

import numpy as np

from .._backend import Array
from .._kernels.axes import (
    Axes,
    Eigenpairs,
    Level,
    as_axes,
    first_level,
    next_level,
    ranks_of,
    settled_axes,
)
from .._kernels.blocks import weighted
from .._kernels.graded import (
    GradedLevel,
    Limits,
    Remainder,
    corrected,
    first_remainder,
    is_graded,
    limits_of,
    measured,
    with_recorded_rounding,
)
from .._kernels.matrices import anywhere, total
from .._kernels.precision import DOUBLE, SINGLE, precision_for, precision_of
from .._kernels.standardise import Standard, covariance_of, standard_of
from .._kernels.sums import centred_rows
from .._sources import DataGram, RemainderGram, Source
from .derivatives import nearby_axes, nearby_covariance
from .eigenpairs import Deflation, Plan, Solver, plan, reaching, top_eigenpairs
from .summary import UnusableDataError, reread, summarise

# Each factorisation behind a summary disturbs a column by about this many roundings.
FACTOR_ROUNDINGS = 4


def plan_for_source(source: Source, k: int, solver: Solver) -> Plan:
    order = int(min(source.rows, source.columns))
    work = (source.rows * source.columns * order / 2, 2 * source.stored_values)
    return plan(source.backend, source.batch, order, work, k, solver)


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
    full, frame, has_units, has_mean_error = standard_of(summary, scale, source.dtype, _eps(source))
    if backend.surely(~frame.ok):
        raise UnusableDataError
    # Each step that the data does not need saves a sweep over every block.
    needed = full if center else full._replace(mean=None, mean_error=None)
    if backend.maybe(has_units):
        source = source.in_units(summary.units)
    else:
        needed = needed._replace(units=None, multiplier=needed.multiplier if scale else None)
    standard = (
        needed if center and backend.maybe(has_mean_error) else needed._replace(mean_error=None)
    )

    operator = DataGram(source, standard, data, summary.sums.xx)
    pairs = top_eigenpairs(operator, k, frame.trace, chosen)
    level = first_level(reaching(pairs, frame.trace, share, data), data)
    null_share = SINGLE.null_share if np.max(source.x_eps) > DOUBLE.eps else data.null_share
    refined = backend.maybe(level.pending)
    # The first level shows a variance well enough to tell whether it is near the contract's edge.
    graded = refined and backend.maybe(
        is_graded(level.pairs, max(2 * data.variance_range, null_share))
    )
    spent_at = None
    if graded:
        squares = summary.sums.x.squares * full.multiplier * full.multiplier
        frame = with_recorded_rounding(frame, squares)
        limits = limits_of(squares, frame, pairs.values[..., :1, :], null_share, data)
        start = GradedLevel(level, backend.full(squares.shape, level.pairs.values.shape[-2]))
        resolve = partial(_graded_levels, chosen)
        level, spent_at = source.when(level.pending, resolve, start, needed, limits, start)
        standard = needed
    elif refined:
        resolve_finer = partial(_finer_levels, chosen)
        level = source.when(level.pending, resolve_finer, level, standard, frame.trace, level)

    pairs = level.pairs
    if wide:
        vectors = (_fine_gram(source, standard) if refined else operator).lift(pairs.vectors)
        if spent_at is not None:
            # Such a loading is only the variable's rounding; orthogonality restores the true one.
            vectors = backend.xp.where(ranks_of(vectors) < spent_at, vectors, 0.0)
        pairs = pairs._replace(vectors=vectors)
    frame = frame if graded else frame._replace(rounding=None)
    return as_axes(pairs, frame, null_share, data.sign_tie, wide or refined, source.dtype)


def _eps(source: Source) -> Array | float:
    """The relative rounding of the values of x, with that of any summary they have been through."""
    if source.origin is None:
        return source.rounding
    factorised = FACTOR_ROUNDINGS * precision_of(source.origin.roundings).eps
    return (source.rounding**2 + factorised**2 * source.origin.roundings) ** 0.5


def _fine_gram(source: Source, standard: Standard) -> DataGram:
    widest = precision_for(source.backend.xp, source.backend.wide)
    return DataGram(source.widened(), standard, widest, finely=True)


def _finer_levels(
    chosen: Plan, source: Source, standard: Standard, trace: Array, level: Level
) -> Level:
    """Find the unsettled variances again, from the data with the settled axes projected out."""
    operator, data = _fine_gram(source, standard), source.precision

    def step(level: Level) -> Level:
        deflation = Deflation(*settled_axes(level, data))
        more = top_eigenpairs(operator, level.pairs.values.shape[-2], trace, chosen, deflation)
        return next_level(level, deflation.axes, more, operator.precision, data)

    return source.backend.loop(step, level)


def _graded_levels(
    chosen: Plan, source: Source, standard: Standard, limits: Limits, start: GradedLevel
) -> GradedLevel:
    """The same, down to each variable's own rounding: see `_kernels.graded`."""
    backend, whole = source.backend, _fine_gram(source, standard)
    xp, k = backend.xp, start.level.pairs.values.shape[-2]
    data = source.precision._replace(null_share=0.0)

    def step(state: GradedLevel) -> GradedLevel:
        level = state.level
        axes, wanted, _ = settled_axes(level, data)

        def measure(left: Remainder) -> Remainder:
            return measured(left, RemainderGram.of(whole, left.axes, left.live).squares(), limits)

        def correct(left: Remainder) -> Remainder:
            leak = RemainderGram.of(whole, left.axes, left.live).leak()
            return measure(left._replace(axes=corrected(left.axes, leak, level)))

        left = backend.loop(correct, measure(first_remainder(axes, state.spent_at)))

        def decompose() -> Eigenpairs:
            operator = RemainderGram.of(whole, left.axes, left.live)
            deflation = Deflation(left.axes, wanted, limits.least)
            more = top_eigenpairs(operator, k, total(left.squares), chosen, deflation)
            return more._replace(vectors=weighted(more.vectors, operator.kept))

        nothing = level.pairs._replace(values=xp.zeros_like(level.pairs.values))
        more = backend.when(anywhere(left.live), decompose, nothing)
        settled = backend.cast(level.settled, state.spent_at.dtype)
        return GradedLevel(
            next_level(level, left.axes, more, whole.precision, data),
            xp.where(left.live, state.spent_at, xp.minimum(state.spent_at, settled)),
        )

    return backend.loop(step, start)


def covariance_matrix(source: Source) -> Array:
    def solve(source: Source) -> Array:
        wide, rows = source.columns > source.rows, None
        summary = summarise(source, center=True, gram=not wide, min_rows=2)
        if wide:
            mean = summary.sums.x.mean
            source, view = reread(source, summary, summary.units, mean.high)
            rows = source.gather(centred_rows, view, mean.low)
        rescaled = source.backend.maybe(summary.units.x != 1)
        matrix, ok = covariance_of(summary, rows, rescaled, source.dtype)
        if source.backend.surely(~ok):
            raise UnusableDataError
        return matrix

    return source.solve(solve, nearby_covariance)
