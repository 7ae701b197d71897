"""Summaries that keep a triangular factor, and so every digit that a QR decomposition would."""

from typing import NamedTuple

from .._backend import Array, backend_of, compiled, namespace
from .blocks import Block, View
from .matrices import at_least, largest, nonzero, norm, power_of_two
from .pairs import Pair, two_sum
from .scaling import Summary
from .sums import centred_rows, merge_means


class Triangle(NamedTuple):
    """`factor.mT @ factor` holds the weighted sums of products of [x, y] about `mean`.

    Products between different responses are not kept, so it has at most p + 1 rows.
    """

    factor: Array
    mean: Pair
    weight: Array


def compress(rows: Array, p: int) -> Array:
    """R of the first p columns, Qᵀ times the others, and in a last row their residuals' norms."""
    backend = backend_of(rows)
    xp, (length, width) = backend.xp, rows.shape[-2:]
    if width <= p + 1 or length <= p + 1:
        return backend.qr_factor(rows)
    (q, r), y = xp.linalg.qr(rows[..., :p]), rows[..., p:]
    effects = q.mT @ y
    residuals = y - q @ effects
    size = nonzero(largest(xp.abs(residuals), -2))
    last = xp.concat([xp.zeros_like(r[..., :1, :]), size * norm(residuals / size, -2)], axis=-1)
    return xp.concat([xp.concat([r, effects], axis=-1), last], axis=-2)


def block_factor(block: Block, view: View, rest: Array, p: int) -> Array:
    """The compressed centred rows of a block, always p + 1 of them."""
    backend, rows = backend_of(block.x), centred_rows(block, view, rest)
    *batch, length, width = rows.shape
    if length <= p:
        padding = backend.full((*batch, p + 1 - length, width), 0.0, rows.dtype)
        rows = backend.xp.concat([rows, padding], axis=-2)
    return compress(rows, p)


def merge_factors(a: Array, b: Array) -> Array:
    return compress(namespace(a).concat([a, b], axis=-2), a.shape[-2] - 1)


@compiled
def unit_gram(summary: Summary) -> tuple[Array, Array]:
    """Powers of two that bring the spreads near one, and the Gram matrix per weight in them."""
    xp, sums = namespace(summary.count), summary.sums
    spread = xp.sqrt(at_least(sums.x.squares, 0.0) / nonzero(sums.weight))
    unit = 1 / power_of_two(nonzero(xp.where(spread > 0, spread, xp.abs(sums.x.mean.high))))
    return unit, None if sums.xx is None else sums.xx * (unit / nonzero(sums.weight)) * unit.mT


@compiled
def as_triangle(rows: Array, summary: Summary, units: Array, p: int) -> Triangle:
    """From rows, in `units`, whose Gram matrix is that of the data per unit of weight."""
    xp, sums = namespace(rows), summary.sums
    weight = sums.weight / summary.units.weights
    factor = compress(xp.where(sums.x.squares > 0, rows, 0.0), p) * xp.sqrt(weight) / units
    return Triangle(factor, sums.x.mean.scaled(1 / summary.units.x), weight)


@compiled
def merge_triangles(a: Triangle, b: Triangle, p: int) -> Triangle:
    mean, link = merge_means(a.mean, b.mean, a.weight, b.weight)
    factor = compress(namespace(link).concat([a.factor, b.factor, link], axis=-2), p)
    return Triangle(factor, two_sum(*mean), a.weight + b.weight)


@compiled
def stand_in_rows(triangle: Triangle, center: bool) -> tuple[Array, Array]:
    """Rows and weights with the same centred products, and the same mean unless `center`."""
    xp = namespace(triangle.factor)
    rows = triangle.factor / xp.sqrt(triangle.weight) * triangle.factor.shape[-2] ** 0.5
    rows = xp.concat([rows, -rows], axis=-2)
    weights = xp.broadcast_to(triangle.weight / rows.shape[-2], rows[..., :1].shape)
    return rows if center else rows + triangle.mean.high, weights
