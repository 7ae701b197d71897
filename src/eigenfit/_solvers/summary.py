"""The first pass over a source, repeated in other units if its sums leave the floats' range."""

from .._kernels.blocks import Units
from .._kernels.scaling import Summary, conclude, out_of_range, safe_units
from .._kernels.sums import Sums
from .._sources import Source


class UnusableDataError(Exception):
    """Stops a solve whose values are known to be bad. The public function says why."""


def summarise(
    source: Source, *, center: bool, gram: bool, min_rows: int, every_column: bool = True
) -> Summary:
    backend, dtype = source.backend, source.reading.dtype
    sums = source.sums(center, gram)
    doubtful, ones = out_of_range(sums, dtype, every_column)

    def rescale() -> tuple[Sums, Units]:
        units, changed = safe_units(source.widened().magnitudes(), ones, dtype)
        return backend.when(changed, lambda: source.in_units(units).sums(center, gram), sums), units

    summary = conclude(*backend.when(doubtful, rescale, (sums, ones)), source.origin, min_rows)
    if backend.surely(~summary.ok):
        raise UnusableDataError
    return summary
