"""Principal axes and the covariance matrix of a source."""

from functools import partial

from .._backend import Array
from .._kernels.axes import (
    Axes,
    Level,
    as_axes,
    first_level,
    next_level,
    settled_axes,
)
from .._kernels.precision import Precision, precision_for
from .._kernels.standardise import covariance_of, standard_of
from .._kernels.sums import centred_rows
from .._sources import DataGram, Source
from .derivatives import nearby_axes, nearby_covariance
from .eigenpairs import Deflation, Plan, Solver, plan, reaching, top_eigenpairs
from .summary import UnusableDataError, reread, summarise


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
    level = first_level(reaching(pairs, frame.trace, share, data), data)
    refined = backend.maybe(level.pending)
    if refined:
        widest = precision_for(backend.xp, backend.wide)
        operator = DataGram(source.widened(), standard, widest, finely=True)
        level = backend.loop(partial(_next_level, operator, frame.trace, chosen, data), level)
    pairs = level.pairs
    if wide:
        pairs = pairs._replace(vectors=operator.lift(pairs.vectors))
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
