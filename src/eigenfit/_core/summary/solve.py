"""The summary of a source: one pass, repeated in other units if its sums are out of range."""

from typing import NamedTuple

from eigenfit._engine.backend import Array
from eigenfit._engine.linalg.entries import anywhere
from eigenfit._engine.linalg.matrices import beside
from eigenfit._engine.linalg.precision import precision_for
from eigenfit._engine.linalg.products import SHORT_RUN
from eigenfit._engine.primitives.blocks import Standardisation
from eigenfit._engine.primitives.labels import group_sums
from eigenfit._engine.primitives.sums import Sums, merge_sums
from eigenfit._engine.sources import Source, UnusableDataError

from .units import finished_sums, is_doubtful, is_usable, safe_units

# A group's rows may be measured from one of them. Beyond this many deviations from the mean, that
# rounds them by more than the sums' own error.
FAR_ANCHOR = 16


class Summary(NamedTuple):
    """The first and second moments of [x, y]."""

    sums: Sums
    """About the mean, or about zero for a model that is not centred."""
    centred: Sums | None
    """In the second case, the sums about the mean, without the Gram matrix."""
    n: Array
    """The rows of positive weight, as a float."""
    units: Array | None
    weight_unit: Array | None
    """What the columns and the weights were multiplied by before summing, if anything."""
    factor: Array | None
    """If the rows are gone: F with Fᵀ F equal to the sums, which solvers read in their place."""
    noise: float
    """The relative error of the sums."""
    rounding: Array | float
    """The relative rounding of the values in each column of x."""
    coarse: bool
    """Whether any of them was given in float32."""
    ok: Array


def summarise(
    rows: Source, *, center: bool, gram: bool, min_rows: int, every_column: bool = True
) -> Summary:
    """`gram` asks for the products between the columns of x, and `min_rows` are needed.

    A tiny column is worth a second pass if `every_column` matters, whatever the others' sizes.
    """
    backend, precision = rows.backend, precision_for(rows.backend.xp, rows.reading.dtype)
    sums, units = rows.sums(None, gram), None
    doubtful = is_doubtful(sums, rows.value_range, center, every_column, min_rows)
    ok = ~doubtful

    if backend.possibly_any(doubtful):
        ones = backend.xp.ones_like(beside(sums.squares, sums.weight))
        sums, units = rows.when(doubtful, _in_safe_units, (sums, ones), sums, ones, gram)
        units = units if backend.possibly_any(units != 1) else None
        ok = is_usable(sums, center, min_rows)
        if backend.known_any(~ok):
            raise UnusableDataError

    sums, centred, count = finished_sums(sums, units, center)
    units, weight_unit = (None, None) if units is None else (units[..., :-1], units[..., -1:])
    errors = (precision.gram_noise, rows.rounding, rows.is_coarse)
    return Summary(sums, centred, count, units, weight_unit, None, *errors, ok)


def summarise_groups(rows: Source, groups: int) -> Summary:
    """A centred summary for each label of the source, as a batch, from one pass.

    A group whose sums are in any doubt is not ok, and should be summarised on its own.
    """
    rows = rows.widened().in_blocks_of(groups)
    sums, precision = (
        rows.reduce(group_sums, merge_sums, groups),
        precision_for(rows.backend.xp, rows.reading.dtype),
    )
    doubtful = is_doubtful(sums, rows.value_range, True, True, 2)
    far = sums.mean.low * sums.mean.low * sums.weight > FAR_ANCHOR**2 * abs(sums.squares)
    sums, _, count = finished_sums(sums, None, True)
    # A group's sums may run over all its rows, so their rounding grows with the root of the count.
    noise = precision.gram_noise * max(1.0, float(rows.backend.xp.max(count)) / SHORT_RUN) ** 0.5
    errors = (noise, rows.rounding, rows.is_coarse)
    return Summary(sums, None, count, None, None, None, *errors, ~(doubtful | anywhere(far)))


def _in_safe_units(rows: Source, sums: Sums, ones: Array, gram: bool) -> tuple[Sums, Array]:
    sizes = rows.magnitudes()
    rows.check_magnitudes(sizes[..., :-1])
    units = safe_units(sizes, precision_for(rows.backend.xp, rows.reading.dtype))

    def again() -> Sums:
        return rows.read_with(weight_unit=units[..., -1:]).sums(units[..., :-1], gram)

    return rows.backend.when(anywhere(units != ones), again, sums), units


def rows_behind(summary: Summary, rows: Source | None, p: int) -> tuple[Source, Standardisation]:
    """What later passes read, and how they bring it to the summary's units and centre.

    Without the `rows` that is the factor, which is in those units and centred already.
    """
    if rows is not None:
        if summary.weight_unit is not None:
            rows = rows.read_with(weight_unit=summary.weight_unit)
        return rows, Standardisation(*summary.sums.mean, None, summary.units)
    assert summary.factor is not None
    y = None if summary.sums.xy is None else summary.factor[..., p:]
    return Source.of(summary.factor[..., :p], y), Standardisation()
