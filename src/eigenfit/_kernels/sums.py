"""Means and centred sums of products of one block, and how two such summaries merge."""

from typing import NamedTuple

from .._backend import Array, backend_of, namespace, tree_map
from .blocks import Block, View, add_all, root_weighted
from .matrices import count, diagonal, largest, nonzero, total
from .pairs import Pair
from .precision import SINGLE, precision_of
from .products import column_squares, cross

# The shift averages one row in this many. However the rows are ordered it then lies within
# sqrt(17) deviations of the mean, so removing the rest costs at most four bits.
SHIFT_STRIDE = 17
# A block's Gram matrix is worth its merge once the block has this many rows per column...
GRAM_ROWS_PER_COLUMN = 4
# ...or this many in all, however wide it is.
GRAM_ROWS = 2048


def gram_rows(columns: int) -> int:
    """The fewest rows per block for a pass that forms a Gram matrix."""
    return min(GRAM_ROWS_PER_COLUMN * columns, GRAM_ROWS)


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
    if rows == 0:
        return total(values, -2)
    if weights is not None:
        heaviest = xp.argmax(weights, axis=-2, keepdims=True)
        row = xp.broadcast_to(heaviest, values[..., :1, :].shape)
        anchor = xp.take_along_axis(values, row, axis=-2)
        return anchor + backend.matmul((weights / nonzero(total(weights))).mT, values - anchor)
    anchor, sample = (
        values[..., :1, :],
        values[..., :: min(SHIFT_STRIDE, 1 + rows // SHIFT_STRIDE), :],
    )
    share = backend.full((1, sample.shape[-2]), 1 / sample.shape[-2], values.dtype)
    centre = anchor + share @ (sample - anchor)
    if precision_of(values) is not SINGLE:
        return centre
    # A value from the data keeps zeros, counts and indicators exact. Any other shift makes their
    # products round the same way every time, which adds up to a visible bias in float32.
    nearest = xp.argmin(xp.abs(sample - centre), axis=-2, keepdims=True)
    return xp.take_along_axis(sample, nearest, axis=-2)


def _shifted(values: Array, shift: Array | None, roots: Array | None) -> Array:
    values = values if shift is None else backend_of(values).subtract_row(values, shift)
    return values if roots is None else values * roots


def _products(tile: Block, shift: Array | None, gram: bool) -> tuple[Array, Array]:
    """Of the shifted x with itself, and with the tile's y. Its weights are already roots."""
    backend, x = backend_of(tile.x), _shifted(tile.x, shift, tile.weights)
    p = x.shape[-1]
    if gram and backend.compiles and tile.y.shape[-1] <= p <= x.shape[-2] // GRAM_ROWS_PER_COLUMN:
        # A compiler shifts, transposes and joins in one sweep, for one product in its best layout.
        joined = backend.xp.concat([x.mT, tile.y.mT], axis=-2).mT
        products = cross(joined, joined)
        return products[..., :p, :p], products[..., p:, :p]
    return cross(x, x) if gram else column_squares(x), cross(tile.y, x)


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


def _about_mean(
    shift: Array | None, sums: Array, squares: Array, weight: Array
) -> tuple[Columns, Array]:
    """From shifted sums: the columns, and the row whose outer product centres their products."""
    backend = backend_of(sums)
    if shift is None:
        sums = shift = backend.xp.zeros_like(sums)
    root = nonzero(backend.xp.sqrt(weight))
    rest = sums / root
    return Columns(
        Pair(backend.cast(shift, backend.wide), rest / root), squares - rest * rest
    ), rest


def block_sums(block: Block, center: bool, gram: bool) -> Sums:
    """Summarise a block; `gram` asks for the products between the columns of x."""
    backend = backend_of(block.x)
    xp, (tally, weight, log_weight) = backend.xp, _tally(block)
    x_shift, y_shift = (
        _shift(values, block.weights) if center and values is not None else None
        for values in (block.x, block.y)
    )
    roots = None if block.weights is None else xp.sqrt(block.weights)
    # One thin product gives both the sums of x and its products with y.
    beside = ones = xp.ones_like(block.x[..., :1]) if roots is None else roots
    if block.y is not None:
        y = _shifted(block.y, y_shift, roots)
        beside = xp.concat([ones, y], axis=-1)
    min_rows = gram_rows(block.x.shape[-1]) if gram else 0
    own, mixed = backend.fold_tiles(
        _products, add_all, Block(block.x, beside, roots), x_shift, gram, min_rows=min_rows
    )

    x, x_rest = _about_mean(x_shift, mixed[..., :1, :], diagonal(own) if gram else own, weight)
    if gram:
        own -= x_rest.mT * x_rest
    sums = Sums(tally, weight, log_weight, x, None, own if gram else None, None)
    if block.y is None:
        return sums
    y_columns, y_rest = _about_mean(y_shift, cross(ones, y), column_squares(y), weight)
    return sums._replace(y=y_columns, xy=mixed[..., 1:, :].mT - x_rest.mT * y_rest)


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

    def magnitude(array: Array) -> Array:
        sizes = backend.cast(backend.xp.abs(array), backend.wide)
        return largest(sizes, -2) if sizes.shape[-2] else total(sizes, -2)

    return tree_map(magnitude, Block(block.x, block.y, block.weights))


def merge_magnitudes(a: Block, b: Block) -> Block:
    return tree_map(namespace(a.x).maximum, a, b)


def centred_rows(block: Block, view: View, rest: Array) -> Array:
    """The weighted deviations of x from its mean, which lies at `rest` in the view."""
    return root_weighted(view.shifted(block.x) * view.units - rest, block.weights)
