"""The normal equations in the solver's units."""

from typing import NamedTuple

from .._backend import Array, compiled, namespace
from .blocks import Units
from .factor import rank_threshold
from .matrices import (
    at_least,
    diagonal_matrix,
    largest,
    nonzero,
    power_of_two,
)
from .pairs import Pair, add, as_pair
from .precision import precision_for
from .scaling import Origin, Summary
from .sums import Columns
from .whitening import Design

# A mean within this many deviations of zero costs the later passes no digits if left in.
SMALL_OFFSET = 1


class Side(NamedTuple):
    """The columns of x or of y."""

    shift: Pair
    """The mean of the rows that passes read. They subtract its high part, which may be zero."""
    zero: Pair
    """Where that high part lies among the data, which stand-in rows are apart from."""
    mean: Pair
    variance: Array


class Equations(NamedTuple):
    """Everything is per unit of weight, and scaled by powers of two to a spread near one."""

    units: Units
    weight: Array
    design: Design
    x: Side
    y: Side
    gram: Array | None
    xy: Array


def _side(
    columns: Columns, mean: Pair, origin: Pair | None, weight: Array, ridge: Array
) -> tuple[Side, Array]:
    xp = namespace(weight)
    spread = xp.sqrt(at_least(columns.squares, 0.0) / weight)
    size = xp.hypot(spread, ridge)
    unit = 1 / power_of_two(nonzero(xp.where(size > 0, size, xp.abs(mean.high))))
    shift, mean = columns.mean.scaled(unit), mean.scaled(unit)
    near = xp.abs(shift.high) <= SMALL_OFFSET * spread * unit
    high = xp.where(near, 0.0, shift.high)
    zero = as_pair(high) if origin is None else add(origin.scaled(unit), as_pair(high))
    shift = Pair(high, xp.where(near, shift.high, shift.low))
    return Side(shift, zero, mean, (spread * unit) ** 2), unit


@compiled
def normalise(
    summary: Summary, ridge: Array | None, origin: Origin | None, rounding: Array | float
) -> Equations:
    sums, before = summary.sums, summary.units
    xp, weight = namespace(sums.weight), sums.weight
    assert sums.y is not None and summary.y_mean is not None
    y_origin = None if origin is None or origin.y_mean is None else origin.y_mean.scaled(before.y)
    no_ridge = xp.zeros_like(weight)
    root_ridge = (
        no_ridge if ridge is None else xp.sqrt(ridge * (before.weights / weight)) * before.x
    )
    x, x_unit = _side(
        sums.x, summary.x_mean, origin and origin.x_mean.scaled(before.x), weight, root_ridge
    )
    y, y_unit = _side(sums.y, summary.y_mean, y_origin, weight, no_ridge)
    weight_unit = 1 / power_of_two(weight / summary.count)
    units = Units(before.x * x_unit, before.y * y_unit, before.weights * weight_unit)

    penalty = (root_ridge * x_unit) ** 2
    gram = None if sums.xx is None else sums.xx * (x_unit / weight) * x_unit.mT
    if gram is not None and ridge is not None:
        gram = gram + diagonal_matrix(penalty)
    spread = xp.sqrt(x.variance + penalty)
    # Independent roundings add in quadrature.
    roundings = xp.ones_like(weight) if origin is None else origin.roundings
    eps = xp.hypot(
        xp.zeros_like(spread) + rounding,
        precision_for(xp, weight.dtype).eps * xp.sqrt(roundings - 1),
    )
    coarsest = largest(eps)
    design = Design(
        units=units.x,
        mean=x.mean.high,
        spread=spread,
        size=nonzero(xp.hypot(spread, x.mean.high)) * (eps / coarsest),
        penalty=None if ridge is None else penalty.mT,
        threshold=rank_threshold(coarsest, spread.shape[-1]),
    )
    xy = sums.xy * (y_unit / weight) * x_unit.mT
    return Equations(units, weight * weight_unit, design, x, y, gram, xy)
