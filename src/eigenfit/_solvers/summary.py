"""The first pass over a source, repeated in other units if its sums leave the floats' range."""

from .._backend import Array, compiled
from .._kernels.blocks import Units, View
from .._kernels.scaling import Summary, conclude, out_of_range, safe_units
from .._kernels.sums import Sums
from .._sources import Source


class UnusableDataError(Exception):
    """Stops a solve whose values are known to be bad. The public function says why."""


def summarise(
    source: Source, *, center: bool, gram: bool, min_rows: int, every_column: bool = True
) -> Summary:
    backend, dtype = source.backend, source.reading.dtype
    sums = source.sums(gram)
    doubtful, ones = out_of_range(sums, dtype, center, every_column)

    def rescale(source: Source, sums: Sums, ones: Units) -> tuple[Sums, Units]:
        units, changed = safe_units(source.widened().magnitudes(), ones, dtype)
        return backend.when(changed, lambda: source.in_units(units).sums(gram), sums), units

    sums, units = source.when(doubtful, rescale, (sums, ones), sums, ones)
    summary = conclude(sums, units, source.origin, center, min_rows)
    if backend.surely(~summary.ok):
        raise UnusableDataError
    return summary


@compiled
def _as_view(read: Array, wanted: Array, shift: Array) -> tuple[View, Array, Array]:
    units = wanted / read
    return View(shift / units, units), read != 1, shift != 0


def reread(source: Source, summary: Summary, units: Units, shift: Array) -> tuple[Source, View]:
    """Set up later passes to see `x * units.x - shift`, sweeping the blocks as little as can be."""
    backend, read = source.backend, summary.units.x
    view, rescaled, shifted = _as_view(read, units.x, shift)
    source = source.widened().in_units(units._replace(x=read if backend.maybe(rescaled) else None))
    return source, view if backend.maybe(shifted) else view._replace(shift=None)
