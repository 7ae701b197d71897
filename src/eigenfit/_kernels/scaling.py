"""Keeping sums of squares inside the range of the floats."""

import math
from typing import NamedTuple

from .._backend import Array, DType, backend_of, compiled, namespace, tree_map
from .blocks import Block, Units
from .matrices import all_finite, anywhere, nonzero, power_of_two
from .pairs import Pair, add, two_sum
from .precision import precision_for
from .sums import Columns, Sums


class Origin(NamedTuple):
    """What a few stand-in rows, made to have the moments of many, leave out about those."""

    count: Array
    log_weight: Array
    x_mean: Pair
    y_mean: Pair | None
    roundings: Array
    """How many factorisations lie between the data and the stand-in."""


class Summary(NamedTuple):
    """The first pass over a source, in `units`."""

    sums: Sums
    units: Units
    count: Array
    """The rows of positive weight, as a float."""
    log_weight: Array
    """In the user's units."""
    x_mean: Pair
    """The mean of the data, which for stand-in rows is not that of `sums`."""
    y_mean: Pair | None
    centred: Sums | None
    """If `sums` are about zero, the same about the mean."""
    ok: Array


def about_zero(sums: Sums) -> Sums:
    """Uncentred sums from centred ones. Going this way adds squares, so nothing cancels."""
    xp = namespace(sums.weight)

    def uncentred(columns: Columns) -> tuple[Columns, Array]:
        link = (columns.mean.high + columns.mean.low) * xp.sqrt(sums.weight)
        return Columns(tree_map(xp.zeros_like, columns.mean), columns.squares + link * link), link

    x, x_link = uncentred(sums.x)
    sums = sums._replace(x=x, xx=None if sums.xx is None else sums.xx + x_link.mT * x_link)
    if sums.y is None:
        return sums
    y, y_link = uncentred(sums.y)
    return sums._replace(y=y, xy=sums.xy + x_link.mT * y_link)


@compiled
def out_of_range(sums: Sums, dtype: DType, center: bool, every_column: bool) -> tuple[Array, Units]:
    """Whether the sums may have overflowed or underflowed, and units that change nothing.

    A small column matters only if `every_column` is set, or all the others are small too.
    """
    xp = namespace(sums.weight)
    sums = sums if center else about_zero(sums._replace(xx=None))
    precision = precision_for(xp, dtype)
    smallest = precision.tiny / precision.eps**2
    rows = xp.astype(sums.tally[..., 1:2], sums.weight.dtype)

    def doubtful(columns: Columns) -> Array:
        # Squares that are exactly zero beside a fair-sized mean are a constant column's.
        size = columns.squares + sums.weight * (precision.eps * columns.mean.high) ** 2
        small = size / nonzero(xp.maximum(rows, sums.weight)) < smallest
        if not every_column:
            small = xp.all(columns.squares < smallest * rows, axis=-1, keepdims=True)
        return anywhere(small | ~(size < precision.huge * precision.eps))

    typical_weight = sums.weight / nonzero(rows)
    doubt = anywhere(~(xp.abs(xp.log(typical_weight)) < -0.25 * math.log(precision.tiny)))
    for columns in (sums.x, sums.y):
        if columns is not None:
            doubt = doubt | doubtful(columns)
    ones = (sums.x.squares, None if sums.y is None else sums.y.squares, sums.weight)
    return doubt, Units(*tree_map(xp.ones_like, ones))


@compiled
def safe_units(magnitudes: Block, ones: Units, dtype: DType) -> tuple[Units, Array]:
    """Units that bring extreme columns near one, and whether there were any."""
    xp = namespace(ones.x)
    # A value within the fourth root of the limits can be squared, weighted and summed.
    limit = precision_for(xp, dtype).tiny ** 0.25

    def unit(magnitude: Array, limit: float) -> Array:
        extreme = (magnitude > 0) & ((magnitude < limit) | (magnitude > 1 / limit))
        floor = xp.full_like(magnitude, precision_for(xp, dtype).tiny)
        return xp.where(extreme, 1 / power_of_two(xp.maximum(magnitude, floor)), 1.0)

    units = Units(
        unit(magnitudes.x, limit),
        None if ones.y is None else unit(magnitudes.y, limit),
        ones.weights if magnitudes.weights is None else unit(magnitudes.weights, limit),
    )
    changed = xp.concat([part for part in units if part is not None], axis=-1) != 1
    return units, anywhere(changed)


def _rounded(columns: Columns) -> Columns:
    """With the high part of the mean as near to it as a float can be."""
    return columns._replace(mean=two_sum(*columns.mean))


@compiled
def conclude(
    sums: Sums, units: Units, origin: Origin | None, center: bool, min_rows: int
) -> Summary:
    backend = backend_of(sums.weight)
    sums = sums._replace(x=_rounded(sums.x), y=sums.y and _rounded(sums.y))
    sums, centred = (sums, None) if center else (about_zero(sums), sums._replace(xx=None))
    count = backend.cast(sums.tally[..., 1:2], backend.wide) if origin is None else origin.count
    ok = anywhere((count >= min_rows) & ((sums.weight > 0) == (count > 0)))
    ok = ok & all_finite(sums.x.squares)
    x_mean, y_mean = sums.x.mean, None
    log_weight = sums.log_weight - count * backend.xp.log(units.weights)
    if origin is not None:
        log_weight = origin.log_weight
        x_mean = add(x_mean, origin.x_mean.scaled(units.x))
    if sums.y is not None:
        ok = ok & all_finite(sums.y.squares)
        y_mean = sums.y.mean
        if origin is not None and origin.y_mean is not None:
            y_mean = add(y_mean, origin.y_mean.scaled(units.y))
    return Summary(sums, units, count, log_weight, x_mean, y_mean, centred, ok)
