"""The normal equations, scaled by powers of two so that each column has a spread near one.

That scaling rounds nothing, and is within a small factor of the best for the condition number
(van der Sluis 1969). These are the solver's units.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from eigenfit._core.summary.solve import Summary, rows_behind, spread_units
from eigenfit._engine.backend import Array, backend_of, compiled, namespace
from eigenfit._engine.linalg.double_word import DoubleWord, as_double_word
from eigenfit._engine.linalg.matrices import (
    at_most,
    beside,
    diagonal_matrix,
    largest,
    nonzero,
)
from eigenfit._engine.linalg.precision import SINGLE, precision_of
from eigenfit._engine.primitives.blocks import Standardisation
from eigenfit._engine.sources import Source

# A mean within this many deviations of zero costs the later passes no digits if left in.
SMALL_OFFSET = 1


class Equations(NamedTuple):
    """`gram @ coef = xy`, per unit of weight. The first four fields are rows for [x, y]."""

    multiplier: Array
    """From the summary's units to the solver's."""
    units: Array
    """From the user's units to the solver's."""
    mean: DoubleWord
    variance: Array
    gram: Array | None
    xy: Array
    penalty: Array | None
    """The ridge on each coefficient, as a column. It is included in `gram` and `spread`."""
    spread: Array
    magnitude: Array
    """Uncentred root mean squares of x, or one for a column of zeros."""
    size: Array
    """Each of those times its column's eps over the largest eps, so that one threshold serves
    float32 and float64 columns."""
    threshold: Array
    """Singular values of `x / size` up to this are rounding error."""
    weight: Array

    @property
    def span_units(self) -> Array:
        """Those in which new rows are compared with the fitted ones.

        They are `size`, but with no column counted finer than float32, in which a span may be kept.
        """
        single = rank_threshold(SINGLE.eps, self.size.shape[-1])
        least = self.magnitude * at_most(single / self.threshold, 1.0)
        return namespace(least).maximum(self.size, least)

    def x(self, row: Array) -> Array:
        return row[..., : self.xy.shape[-2]]

    def y(self, row: Array) -> Array:
        return row[..., self.xy.shape[-2] :]


def rank_threshold(eps: Array | float, columns: int) -> Any:
    """What rounding can make of a combination of columns that each have unit uncentred norm."""
    return 4 * eps * math.sqrt(columns)


@compiled
def equilibrate(summary: Summary, ridge: Array | None) -> Equations:
    sums = summary.sums
    assert sums.xy is not None
    backend = backend_of(sums.xy)
    xp = backend.xp
    p = sums.xy.shape[-2]
    weight = sums.weight
    units = summary.units

    # A penalty counts as part of its column's spread.
    sizes = spreads = xp.sqrt(backend.at_least(sums.squares, 0.0) / weight)
    if ridge is not None:
        root_ridge = xp.sqrt(ridge * units.weight / weight)
        root_ridge = (root_ridge * xp.ones_like(spreads) * units.columns)[..., :p]
        sizes = beside(xp.hypot(spreads[..., :p], root_ridge), spreads[..., p:])
    multiplier = spread_units(sizes, sums.mean.high)
    x_multiplier = multiplier[..., :p]

    gram = None if sums.xx is None else sums.xx * (x_multiplier / weight) * x_multiplier.mT
    penalty = None if ridge is None else ((root_ridge * x_multiplier) ** 2).mT
    if gram is not None and penalty is not None:
        gram = gram + diagonal_matrix(penalty.mT)

    mean = sums.mean.scaled(multiplier)
    spread = sizes[..., :p] * x_multiplier
    magnitude = nonzero(xp.hypot(spread, mean.high[..., :p]))
    size, threshold = _rounding_limits(magnitude, summary.rounding)
    return Equations(
        multiplier=multiplier,
        units=multiplier * units.columns,
        mean=mean,
        variance=(spreads * multiplier) ** 2,
        gram=gram,
        xy=sums.xy * (multiplier[..., p:] / weight) * x_multiplier.mT,
        penalty=penalty,
        spread=spread,
        magnitude=magnitude,
        size=size,
        threshold=threshold,
        weight=weight,
    )


def _rounding_limits(magnitude: Array, eps: Array | float) -> tuple[Array, Array]:
    """`size` and `threshold`."""
    size = magnitude
    if not isinstance(eps, float):
        size = size * (eps / largest(eps))
        eps = largest(eps)
    zeros = backend_of(size).full((*size.shape[:-1], 1), 0.0, size.dtype)
    return size, zeros + rank_threshold(eps, size.shape[-1])


def with_exact_columns(equations: Equations, rows: Source) -> Equations:
    """Float32 holds whole numbers exactly, so they have only the rounding of our own arithmetic.

    It takes a pass to find them, which is worth making only once a rank is in doubt.
    """
    if not rows.is_coarse:
        return equations
    xp = rows.backend.xp
    # The arithmetic is on shifted values, and the shift may be a deviation from the mean.
    share = at_most(2 * equations.spread / equations.magnitude, 1.0)
    arithmetic = precision_of(share).eps * nonzero(share)
    eps = xp.where(rows.exact_columns(), arithmetic, rows.rounding + xp.zeros_like(share))
    size, threshold = _rounding_limits(equations.magnitude, eps)
    return equations._replace(size=size, threshold=threshold)


class Rereading(NamedTuple):
    """How a later pass brings its rows to the solver's units."""

    x: Standardisation
    y: Standardisation
    origin: DoubleWord
    """The point of [x, y] that the shifts move to zero, in the solver's units."""
    from_factor: bool
    """If the rows are a factor's. Those are centred already, and have no column of ones."""


@compiled
def _rereading(equations: Equations, how: Standardisation) -> tuple[Rereading, Array]:
    """Also which columns of x need their shift."""
    xp = namespace(equations.xy)
    origin = equations.mean
    p = equations.xy.shape[-2]
    far = abs(origin.high) > SMALL_OFFSET * xp.sqrt(equations.variance)
    if how.shift is not None:
        shift = xp.where(far, how.shift, 0.0)
        low = xp.where(far, how.low, how.shift)
        how = how._replace(shift=shift, low=low)
        origin = as_double_word(xp.where(far, origin.high, 0.0))
    how = how._replace(multiplier=equations.multiplier)
    x = how.columns(slice(p))
    y = how.columns(slice(p, None))
    return Rereading(x, y, origin, False), far[..., :p]


@dataclass
class Rereader:
    """Sets up later passes when called. An easy problem never calls it."""

    summary: Summary
    equations: Equations
    rows: Source | None

    def __call__(self) -> tuple[Source, Rereading]:
        rows, how = rows_behind(self.summary, self.rows, self.equations.xy.shape[-2])
        rereading, far = _rereading(self.equations, how)
        # Each step that the data does not need saves a sweep over every block.
        x = rereading.x if rows.backend.possibly_any(far) else rereading.x._replace(shift=None)
        return rows.widened(), rereading._replace(x=x, from_factor=self.rows is None)
