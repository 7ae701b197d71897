"""Means and centred sums of products of one block, and how two such summaries merge."""

from typing import NamedTuple

from .._backend import Array, backend_of, namespace, tree_map
from .blocks import Block, root_weighted
from .matrices import count, cross, diagonal, largest, nonzero, total
from .pairs import Pair

# The shift averages one row in this many. However the rows are ordered it then lies within
# sqrt(17) deviations of the mean, so removing the rest costs at most four bits.
SHIFT_STRIDE = 17


class Columns(NamedTuple):
    mean: Pair
    squares: Array
    """Weighted sums of squares about the mean."""


class Sums(NamedTuple):
    """What one pass learns. Floats are in the widest type."""

    tally: Array
    """Rows seen, rows of positive weight, and rows dropped as missing."""
    weight: Array
    log_weight: Array
    """The sum of the positive weights' logarithms, which the likelihood needs."""
    x: Columns
    y: Columns | None
    xx: Array | None
    xy: Array | None


def _shift(values: Array, weights: Array | None) -> Array:
    """A point near the mean. It starts from a real row, so a constant column cancels exactly."""
    backend = backend_of(values)
    xp, rows = backend.xp, values.shape[-2]
    if weights is None:
        anchor = values[..., :1, :]
        sample = values[..., :: min(SHIFT_STRIDE, 1 + rows // SHIFT_STRIDE), :] - anchor
        share = backend.full((1, sample.shape[-2]), 1 / sample.shape[-2], values.dtype)
        return anchor + share @ sample
    heaviest = xp.argmax(weights, axis=-2, keepdims=True)
    anchor = xp.take_along_axis(
        values, xp.broadcast_to(heaviest, values[..., :1, :].shape), axis=-2
    )
    return anchor + backend.matmul((weights / nonzero(total(weights))).mT, values - anchor)


def _centre(
    values: Array, weights: Array | None, weight: Array, center: bool
) -> tuple[Array, Pair]:
    """Rows shifted by the high part of their mean and weighted, and that mean."""
    backend = backend_of(values)
    if not center:
        zeros = backend.full(values[..., :1, :].shape, 0.0, backend.wide)
        return root_weighted(values, weights), Pair(zeros, zeros)
    shift = _shift(values, weights)
    shifted = values - shift
    each = backend.full((values.shape[-2], 1), 1.0, values.dtype) if weights is None else weights
    rest = cross(each, shifted) / nonzero(weight)
    return root_weighted(shifted, weights), Pair(backend.cast(shift, backend.wide), rest)


def _squares(rows: Array) -> Array:
    backend = backend_of(rows)
    ones = backend.full((rows.shape[-2], 1), 1.0, rows.dtype)
    return cross(ones, rows * rows)


def _tally(block: Block) -> tuple[Array, Array, Array]:
    backend = backend_of(block.x)
    xp, shape, length = backend.xp, (*block.x.shape[:-2], 1, 1), block.x.shape[-2]
    rows = backend.full(shape, length)
    dropped = rows * 0 if block.missing is None else backend.cast(count(block.missing), rows.dtype)
    if block.weights is None:
        kept, weight = rows, backend.full(shape, length, backend.wide)
        log_weight = weight * 0
    else:
        kept = backend.cast(count(block.weights > 0), rows.dtype)
        weights = backend.cast(block.weights, backend.wide)
        weight, log_weight = total(weights), total(xp.log(nonzero(weights)))
    return xp.concat([rows, kept, dropped], axis=-1), weight, log_weight


def block_sums(block: Block, center: bool, gram: bool) -> Sums:
    """Summarise a block; `gram` asks for the products between the columns of x."""
    xp = namespace(block.x)
    tally, weight, log_weight = _tally(block)
    root = xp.sqrt(weight)
    x, x_mean = _centre(block.x, block.weights, weight, center)
    x_rest = x_mean.low * root
    xx = xy = y_columns = None
    if gram:
        xx = cross(x, x)
        xx -= x_rest.mT * x_rest
    x_squares = diagonal(xx) if gram else _squares(x) - x_rest * x_rest
    if block.y is not None:
        y, y_mean = _centre(block.y, block.weights, weight, center)
        y_rest = y_mean.low * root
        xy = cross(x, y) - x_rest.mT * y_rest
        y_columns = Columns(y_mean, _squares(y) - y_rest * y_rest)
    return Sums(tally, weight, log_weight, Columns(x_mean, x_squares), y_columns, xx, xy)


def merge_means(a: Pair, b: Pair, a_weight: Array, b_weight: Array) -> tuple[Pair, Array]:
    """The joint mean, and the row whose outer product the centred sums gain (Chan's update)."""
    xp = namespace(a_weight)
    both = nonzero(a_weight + b_weight)
    gap = (b.high - a.high) + (b.low - a.low)
    # Stepping from the heavier side keeps a light, wild part from costing digits.
    from_a = a_weight >= b_weight
    step = gap * (xp.where(from_a, b_weight, -a_weight) / both)
    mean = Pair(xp.where(from_a, a.high, b.high), xp.where(from_a, a.low, b.low) + step)
    return mean, gap * xp.sqrt(a_weight * (b_weight / both))


def merge_sums(a: Sums, b: Sums) -> Sums:
    def merge_columns(first: Columns, second: Columns) -> tuple[Columns, Array]:
        mean, link = merge_means(first.mean, second.mean, a.weight, b.weight)
        return Columns(mean, first.squares + second.squares + link * link), link

    x, x_link = merge_columns(a.x, b.x)
    y = xx = xy = None
    if a.xx is not None:
        xx = x_link.mT * x_link
        xx += a.xx
        xx += b.xx
    if a.y is not None and b.y is not None:
        y, y_link = merge_columns(a.y, b.y)
        xy = x_link.mT * y_link + a.xy + b.xy
    return Sums(a.tally + b.tally, a.weight + b.weight, a.log_weight + b.log_weight, x, y, xx, xy)


def block_magnitudes(block: Block) -> Block:
    """The largest magnitude in each column."""
    backend = backend_of(block.x)
    return tree_map(
        lambda array: backend.cast(largest(backend.xp.abs(array), -2), backend.wide),
        Block(block.x, block.y, block.weights),
    )


def merge_magnitudes(a: Block, b: Block) -> Block:
    return tree_map(namespace(a.x).maximum, a, b)


def centred_rows(block: Block, mean: Pair) -> Array:
    """The weighted deviations of x from `mean`."""
    return root_weighted(block.x - mean.high - mean.low, block.weights)
