"""The summary of a source: one pass, repeated in other units if its sums are out of range."""

import math
from typing import Any, NamedTuple

from eigenfit._engine.backend import Array, backend_of, compiled, namespace, tree_map
from eigenfit._engine.linalg.double_word import DoubleWord, two_sum
from eigenfit._engine.linalg.matrices import (
    all_finite,
    anywhere,
    at_least,
    beside,
    largest,
    nonzero,
    power_of_two,
    root,
)
from eigenfit._engine.linalg.precision import Precision, precision_for
from eigenfit._engine.linalg.products import SHORT_RUN
from eigenfit._engine.primitives.blocks import Standardisation, Units
from eigenfit._engine.primitives.labels import group_sums
from eigenfit._engine.primitives.sums import Sums, merge_sums, with_outer_product
from eigenfit._engine.sources import Source, UnusableDataError

# A group's rows may be measured from one of them. Beyond this many deviations from the mean, that
# rounds them by more than the sums' own error.
FAR_ANCHOR = 16
AS_GIVEN = Units()


class Summary(NamedTuple):
    """The first and second moments of [x, y]."""

    sums: Sums
    """About the mean, or about zero for a model that is not centred."""
    about_mean: Sums | None
    """In the second case, the sums about the mean, without the Gram matrix."""
    n: Array
    """The rows of positive weight, as a float."""
    units: Units
    """In which the rows were read, and so in which all of this is."""
    factor: Array | None
    """If the rows are gone: F with Fᵀ F equal to the sums, which solvers read in their place."""
    noise: float
    """The relative error of the sums."""
    rounding: Array | float
    """The relative rounding of the values in each column of x."""
    coarse: bool
    """Whether any of them was given in float32."""
    ok: Array

    @property
    def is_centred(self) -> bool:
        return self.about_mean is None

    @property
    def given_mean(self) -> DoubleWord:
        """Of each column, in the units in which it was given."""
        return self.sums.mean.scaled(1 / self.units.columns)

    @property
    def given_spread(self) -> Array:
        """Likewise its root mean square about that."""
        spread: Array = root(self.sums.squares / self.sums.weight) / self.units.columns
        return spread


def summarise(
    rows: Source, *, center: bool, gram: bool, min_rows: int, every_column: bool = True
) -> Summary:
    """`gram` asks for the products between the columns of x, and `min_rows` are needed.

    A tiny column is worth a second pass if `every_column` matters, whatever the others' sizes.
    """
    backend = rows.backend
    sums = rows.sums(gram)
    units = AS_GIVEN
    doubtful = is_doubtful(sums, rows.value_range, center, every_column, min_rows)
    ok = ~doubtful

    if backend.possibly_any(doubtful):
        ones = backend.xp.ones_like(beside(sums.squares, sums.weight))
        sums, safe = rows.when(doubtful, _in_safe_units, (sums, ones), sums, gram)
        if backend.possibly_any(safe != 1):
            units = _as_units(safe)
        ok = is_usable(sums, center, min_rows)
        if backend.known_any(~ok):
            raise UnusableDataError

    sums, centred, n = finished_sums(sums, units, center)
    noise = precision_for(backend.xp, rows.reading.dtype).gram_noise
    return Summary(sums, centred, n, units, None, noise, rows.rounding, rows.is_coarse, ok)


def summarise_groups(rows: Source, groups: int) -> Summary:
    """A centred summary for each label of the source, as a batch, from one pass.

    A group whose sums are in any doubt is not ok, and should be summarised on its own.
    """
    rows = rows.widened().in_blocks_of(groups)
    sums = rows.reduce(group_sums, merge_sums, groups)
    precision = precision_for(rows.backend.xp, rows.reading.dtype)
    doubtful = is_doubtful(sums, rows.value_range, True, True, 2)
    far = sums.mean.low * sums.mean.low * sums.weight > FAR_ANCHOR**2 * abs(sums.squares)
    sums, _, count = finished_sums(sums, AS_GIVEN, True)
    # A group's sums may run over all its rows, so their rounding grows with the root of the count.
    noise = precision.gram_noise * max(1.0, float(rows.backend.xp.max(count)) / SHORT_RUN) ** 0.5
    return Summary(
        sums=sums,
        about_mean=None,
        n=count,
        units=AS_GIVEN,
        factor=None,
        noise=noise,
        rounding=rows.rounding,
        coarse=rows.is_coarse,
        ok=~(doubtful | anywhere(far)),
    )


def summarise_windows(sums: Sums, rows: Source, center: bool) -> Summary:
    """From the sums of a batch of windows. One whose sums are in any doubt is not ok.

    Each has its own `noise`, since centring cancels as many digits as its shift was far away.
    """
    xp = namespace(sums.weight)
    excess = sums.mean.low * sums.mean.low * sums.weight
    growth = 1 + largest(xp.where(excess == 0, 0.0, excess / abs(sums.squares)), -1)
    noise: Any = precision_for(xp, rows.reading.dtype).gram_noise * growth
    ok = ~is_doubtful(sums, rows.value_range, center, True, 1) & anywhere(growth < FAR_ANCHOR**2)
    sums, centred, count = finished_sums(sums, AS_GIVEN, center)
    return Summary(sums, centred, count, AS_GIVEN, None, noise, rows.rounding, rows.is_coarse, ok)


def _as_units(row: Array) -> Units:
    return Units(row[..., :-1], row[..., -1:])


def _in_safe_units(rows: Source, sums: Sums, gram: bool) -> tuple[Sums, Array]:
    """Also those units as a row, with that of the weights last."""
    sizes = rows.magnitudes()
    rows.check_magnitudes(sizes[..., :-1])
    units = safe_units(sizes, precision_for(rows.backend.xp, rows.reading.dtype))

    def again() -> Sums:
        return rows.in_units(_as_units(units)).sums(gram)

    return rows.backend.when(anywhere(units != 1), again, sums), units


def rows_behind(summary: Summary, rows: Source | None, p: int) -> tuple[Source, Standardisation]:
    """What later passes read, in the summary's units, and how they centre it.

    Without the `rows` that is the factor, which is centred already.
    """
    if rows is not None:
        return rows.in_units(summary.units), Standardisation(*summary.sums.mean)
    assert summary.factor is not None
    y = None if summary.sums.xy is None else summary.factor[..., p:]
    return Source.of(summary.factor[..., :p], y), Standardisation()


def about_zero(sums: Sums) -> Sums:
    """Uncentred sums from centred ones. Going this way adds squares, so nothing cancels."""
    xp = namespace(sums.weight)
    mean = sums.mean
    uncentred = with_outer_product(sums, (mean.high + mean.low) * xp.sqrt(sums.weight))
    return uncentred._replace(mean=tree_map(xp.zeros_like, mean))


def _count(sums: Sums) -> Array:
    return backend_of(sums.weight).cast(sums.tally[..., 1:2], sums.weight.dtype)


def _squares_about_zero(sums: Sums) -> Sums:
    return about_zero(sums._replace(xx=None, xy=None))


@compiled
def is_doubtful(
    sums: Sums, precision: Precision, center: bool, every_column: bool, min_rows: int
) -> Array:
    """Whether the sums may have overflowed or underflowed, hold NaN, or have too few rows."""
    xp = namespace(sums.weight)
    rows = _count(sums)
    sums = sums if center else _squares_about_zero(sums)
    smallest = precision.tiny / precision.eps**2
    # Squares that are exactly zero beside a fair-sized mean are a constant column's.
    size = sums.squares + sums.weight * (precision.eps * sums.mean.high) ** 2
    if every_column:
        large_enough = size >= smallest * xp.maximum(rows, sums.weight)
    else:
        large_enough = largest(sums.squares, -1) >= smallest * rows
    moderate_weights = abs(xp.log(sums.weight / rows)) < -0.25 * math.log(precision.tiny)
    in_range = large_enough & (size < precision.huge * precision.eps)
    return ~xp.all(in_range & (moderate_weights & (rows >= min_rows)), axis=(-2, -1))


@compiled
def is_usable(sums: Sums, center: bool, min_rows: int) -> Array:
    rows = _count(sums)
    squares = (sums if center else _squares_about_zero(sums)).squares
    return anywhere((rows >= min_rows) & ((sums.weight > 0) == (rows > 0))) & all_finite(squares)


@compiled
def safe_units(magnitudes: Array, precision: Precision) -> Array:
    """Powers of two that bring extreme magnitudes near one, and ones for the others."""
    # A value within the fourth root of the limits can be squared, weighted and summed.
    limit = precision.tiny**0.25
    extreme = (magnitudes > 0) & ((magnitudes < limit) | (magnitudes > 1 / limit))
    units = 1 / power_of_two(at_least(magnitudes, precision.tiny))
    return namespace(units).where(extreme, units, 1.0)


@compiled
def finished_sums(sums: Sums, units: Units, center: bool) -> tuple[Sums, Sums | None, Array]:
    """The sums about the model's origin, about the mean if that differs, and the count of rows."""
    count = _count(sums)
    sums = sums._replace(mean=two_sum(*sums.mean))
    if not units.are_plain:
        log_unit = namespace(count).log(units.weight)
        sums = sums._replace(log_weight=sums.log_weight - count * log_unit)
    return (sums, None, count) if center else (about_zero(sums), sums._replace(xx=None), count)


def spread_units(spread: Array, mean: Array) -> Array:
    """Powers of two that bring each spread near one, or a constant column's value."""
    return 1 / power_of_two(nonzero(namespace(spread).where(spread > 0, spread, abs(mean))))
