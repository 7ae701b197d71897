"""Summaries that keep a triangular factor, and so every digit that a QR decomposition would."""

from typing import NamedTuple

from .._backend import Array, backend_of, compiled, namespace
from .matrices import at_least, nonzero, power_of_two
from .pairs import Pair, two_sum
from .scaling import Summary
from .sums import merge_means


class Triangle(NamedTuple):
    """`factor.mT @ factor` is the weighted sum of products about `mean`."""

    factor: Array
    mean: Pair
    weight: Array


@compiled
def unit_gram(summary: Summary) -> tuple[Array, Array]:
    """Powers of two that bring the spreads near one, and the Gram matrix per weight in them."""
    xp, sums = namespace(summary.count), summary.sums
    spread = xp.sqrt(at_least(sums.x.squares, 0.0) / nonzero(sums.weight))
    unit = 1 / power_of_two(nonzero(xp.where(spread > 0, spread, xp.abs(sums.x.mean.high))))
    return unit, None if sums.xx is None else sums.xx * (unit / nonzero(sums.weight)) * unit.mT


@compiled
def as_triangle(rows: Array, summary: Summary, units: Array) -> Triangle:
    """From rows, in `units`, whose Gram matrix is that of the data per unit of weight."""
    backend = backend_of(rows)
    xp, sums = backend.xp, summary.sums
    weight = sums.weight / summary.units.weights
    factor = backend.qr_factor(xp.where(sums.x.squares > 0, rows, 0.0)) * xp.sqrt(weight) / units
    return Triangle(factor, sums.x.mean.scaled(1 / summary.units.x), weight)


@compiled
def merge_triangles(a: Triangle, b: Triangle) -> Triangle:
    backend = backend_of(a.factor)
    mean, link = merge_means(a.mean, b.mean, a.weight, b.weight)
    factor = backend.qr_factor(backend.xp.concat([a.factor, b.factor, link], axis=-2))
    return Triangle(factor, two_sum(*mean), a.weight + b.weight)


@compiled
def stand_in_rows(triangle: Triangle, center: bool) -> tuple[Array, Array]:
    """Rows and weights with the same weighted products: about a mean of zero, or about zero."""
    xp = namespace(triangle.factor)
    rows = triangle.factor / xp.sqrt(triangle.weight)
    rows = xp.concat([rows, -rows] if center else [rows, triangle.mean.high], axis=-2)
    length = rows.shape[-2]
    weights = xp.broadcast_to(triangle.weight / length, rows[..., :1].shape)
    return rows * (length / 2 if center else length) ** 0.5, weights
