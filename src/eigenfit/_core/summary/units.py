"""Keeping sums of squares inside the range of the floats, and moving them to an origin of zero."""

import math

from eigenfit._engine.backend import Array, backend_of, compiled, namespace, tree_map
from eigenfit._engine.linalg.double_word import two_sum
from eigenfit._engine.linalg.entries import (
    all_finite,
    anywhere,
    at_least,
    largest,
    nonzero,
    power_of_two,
)
from eigenfit._engine.linalg.precision import Precision
from eigenfit._engine.primitives.blocks import Units
from eigenfit._engine.primitives.sums import Sums, with_outer_product


def about_zero(sums: Sums) -> Sums:
    """Uncentred sums from centred ones. Going this way adds squares, so nothing cancels."""
    xp, mean = namespace(sums.weight), sums.mean
    uncentred = with_outer_product(sums, (mean.high + mean.low) * xp.sqrt(sums.weight))
    return uncentred._replace(mean=tree_map(xp.zeros_like, mean))


def _count(sums: Sums) -> Array:
    return backend_of(sums.weight).cast(sums.tally[..., 1:2], sums.weight.dtype)


def _diagonal_only(sums: Sums, center: bool) -> Sums:
    return sums if center else about_zero(sums._replace(xx=None, xy=None))


@compiled
def is_doubtful(
    sums: Sums, precision: Precision, center: bool, every_column: bool, min_rows: int
) -> Array:
    """Whether the sums may have overflowed or underflowed, hold NaN, or have too few rows."""
    xp, rows, sums = namespace(sums.weight), _count(sums), _diagonal_only(sums, center)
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
    rows, squares = _count(sums), _diagonal_only(sums, center).squares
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
    count, sums = _count(sums), sums._replace(mean=two_sum(*sums.mean))
    if not units.are_plain:
        log_unit = namespace(count).log(units.weight)
        sums = sums._replace(log_weight=sums.log_weight - count * log_unit)
    return (sums, None, count) if center else (about_zero(sums), sums._replace(xx=None), count)


def spread_units(spread: Array, mean: Array) -> Array:
    """Powers of two that bring each spread near one, or a constant column's value."""
    return 1 / power_of_two(nonzero(namespace(spread).where(spread > 0, spread, abs(mean))))
