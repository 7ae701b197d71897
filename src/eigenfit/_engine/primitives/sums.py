"""Sums over a block: of the products of [x, y] about their means.

Rows are shifted by a point s near their mean first. With d the mean of x - s, the centred sums are
Σ w (x - s)ᵀ(x - s) - W dᵀd, in which little cancels (Chan, Golub and LeVeque 1983).
"""

from typing import NamedTuple

from eigenfit._engine.backend import Array, Call, backend_of, namespace, primitive
from eigenfit._engine.linalg.double_word import DoubleWord
from eigenfit._engine.linalg.matrices import (
    above,
    beside,
    count,
    diagonal,
    nonzero,
    take_sorted,
    total,
)
from eigenfit._engine.linalg.precision import SINGLE, precision_of, widened
from eigenfit._engine.linalg.products import column_squares, cross

from .blocks import Block, Standardisation, add_all, root_weighted, times

# The shift averages one row in this many. However the rows are ordered it then lies within
# sqrt(17) deviations of the mean, so removing the rest costs at most four bits.
SHIFT_STRIDE = 17
# A block's Gram matrix is worth its merge once the block has this many rows per column...
GRAM_ROWS_PER_COLUMN = 4
# ...or this many in all, however wide it is.
GRAM_ROWS = 2048
# Beyond this many columns, a Gram matrix costs more to multiply than to read. Widening float32
# data is then no longer free, whatever the kernels.
MAX_FREE_GRAM = 128
# A replacement may take its shift from a small sample. Taking out an error of two deviations costs
# two bits. A worse shift is replaced by the mean that it gave, which gains a float's digits.
MAX_SQUARED_ERROR = 4
MAX_SHIFTS = 4


def gram_rows(columns: int) -> int:
    """The fewest rows per block for a pass that forms a Gram matrix."""
    return min(GRAM_ROWS_PER_COLUMN * columns, GRAM_ROWS)


class Sums(NamedTuple):
    """What one pass learns. Floats are in the widest type."""

    tally: Array
    """Rows seen, rows of positive weight, and rows dropped as missing."""
    weight: Array
    log_weight: Array
    """The sum of the positive weights' logarithms, which the likelihood needs."""
    mean: DoubleWord
    squares: Array
    """Both are for the columns of x and then those of y. Squares are weighted, about the mean."""
    xx: Array | None
    xy: Array | None


def _weighted_shift(values: Array, weights: Array) -> Array:
    backend = backend_of(values)
    anchor = take_sorted(values, backend.xp.argmax(weights, axis=-2, keepdims=True), -2)
    return anchor + backend.matmul((weights / nonzero(total(weights))).mT, values - anchor)


def shift_of(parts: list[Array], weights: Array | None) -> Array:
    """A point near the mean. It starts from a real row, so a constant column cancels exactly."""
    backend = backend_of(parts[0])
    rows = parts[0].shape[-2]
    if rows == 0:
        return total(beside(*parts), -2)
    if weights is not None:
        return beside(*[_weighted_shift(part, weights) for part in parts])
    stride = min(SHIFT_STRIDE, 1 + rows // SHIFT_STRIDE)
    sample = beside(*[part[..., ::stride, :] for part in parts])
    anchor = sample[..., :1, :]
    count = sample.shape[-2]
    centre = anchor + backend.full((1, count), 1 / count, sample.dtype) @ (sample - anchor)
    if precision_of(sample) is not SINGLE:
        return centre
    # A value from the data keeps zeros, counts and indicators exact. Any other shift makes their
    # products round the same way every time, which adds up to a visible bias in float32.
    nearest = backend.xp.argmin(abs(sample - centre), axis=-2, keepdims=True)
    return backend.xp.take_along_axis(sample, nearest, axis=-2)


def _tile_products(
    tile: tuple[Array, Array, Array | None], shift: Array, gram: bool
) -> tuple[Array, Array]:
    """The products of the shifted x with itself, and with the tile's other columns."""
    values, others, root_weights = tile
    backend = backend_of(values)
    p = values.shape[-1]
    x = times(backend.subtract_row(values, shift), root_weights)
    if gram and backend.compiles and others.shape[-1] <= p <= x.shape[-2] // GRAM_ROWS_PER_COLUMN:
        # A compiler shifts and joins in one sweep, for one product. Transposing as well speeds up
        # XLA's product in float64, but in float32 costs more than it saves.
        joined = beside(x, others) if precision_of(x) is SINGLE else above(x.mT, others.mT).mT
        products = cross(joined, joined)
        return products[..., :p, :p], products[..., p:, :p]
    return cross(x, x) if gram else column_squares(x), cross(others, x)


def tally_of(block: Block) -> tuple[Array, Array]:
    """The `tally` and the `log_weight` of its sums."""
    backend = backend_of(block.x)
    shape = (*block.x.shape[:-2], 1, 1)
    length = block.x.shape[-2]
    widest = backend.widest_float
    rows = backend.full(shape, length)
    if block.weights is None:
        return beside(rows, rows, rows * 0), backend.full(shape, 0.0, widest)
    kept, log_weight = backend.positive_tally(widened(block.weights))
    dropped = kept * 0 if block.missing is None else count(block.missing)
    tally = beside(rows, backend.cast(beside(kept, dropped), rows.dtype))
    return tally, log_weight


@primitive
def shifted_sums(block: Block, gram: bool) -> Sums:
    """The sums of [x, y]. `gram` asks for the products between the columns of x."""
    block = block.read()
    backend = backend_of(block.x)
    p = block.x.shape[-1]
    parts = block.values
    shift = shift_of(parts, block.weights)
    tally, log_weight = tally_of(block)
    weight = widened(tally[..., :1]) if block.weights is None else total(widened(block.weights))
    roots = None if block.weights is None else backend.xp.sqrt(block.weights)
    # One thin product gives both the sums of x and its products with y.
    others = ones = block.ones() if roots is None else roots
    if block.y is not None:
        y = times(backend.subtract_row(parts[1], shift[..., p:]), roots)
        others = beside(ones, y)
    call = Call(_tile_products, (shift[..., :p], gram))
    own, mixed = backend.reduce_tiles(call, add_all, (parts[0], others, roots), gram * gram_rows(p))

    sums = mixed[..., :1, :]
    squares = diagonal(own) if gram else own
    if block.y is not None:
        sums = beside(sums, cross(ones, y))
        squares = beside(squares, column_squares(y))
    return centred_sums(
        tally=tally,
        weight=weight,
        log_weight=log_weight,
        shift=widened(shift),
        sums=sums,
        squares=squares,
        xx=own if gram else None,
        yx=None if block.y is None else mixed[..., 1:, :],
    )


def centred_sums(
    tally: Array,
    weight: Array,
    log_weight: Array,
    shift: Array,
    sums: Array,
    squares: Array,
    xx: Array | None,
    yx: Array | None,
) -> Sums:
    """From sums about the `shift` to sums about the mean. `xx` is changed in place."""
    root_weight = nonzero(weight) ** 0.5
    excess = sums / root_weight
    squares = squares - excess * excess
    if xx is not None:
        x_excess = excess[..., : xx.shape[-1]]
        xx -= x_excess.mT * x_excess
    xy = None
    if yx is not None:
        xy = yx.mT - excess[..., : yx.shape[-1]].mT * excess[..., yx.shape[-1] :]
    mean = DoubleWord(shift, excess / root_weight)
    return Sums(tally, weight, log_weight, mean, squares, xx, xy)


def far_from_shift(sums: Sums) -> Array:
    """The columns of one block whose shift was too far from their mean."""
    return sums.mean.low * sums.mean.low * sums.weight > MAX_SQUARED_ERROR * abs(sums.squares)


@primitive
def gram_matrix(block: Block, how: Standardisation) -> Array:
    """Zᵀ W Z, for the standardised rows Z and weights W."""
    block = block.read()
    rows = root_weighted(how.apply(block.x), block.weights)
    return cross(rows, rows)


def with_outer_product(sums: Sums, row: Array) -> Sums:
    """`sums` with the products of one more weighted row."""
    xx = sums.xx
    xy = sums.xy
    if xx is not None:
        x = row[..., : xx.shape[-1]]
        xx = x.mT * x + xx
    if xy is not None:
        xy = row[..., : xy.shape[-2]].mT * row[..., xy.shape[-2] :] + xy
    return sums._replace(squares=sums.squares + row * row, xx=xx, xy=xy)


def merge_means(
    a: DoubleWord, b: DoubleWord, a_weight: Array, b_weight: Array
) -> tuple[DoubleWord, Array]:
    """The joint mean, and the row whose outer product the centred sums gain."""
    xp = namespace(a_weight)
    both = nonzero(a_weight + b_weight)
    gap = (b.high - a.high) + (b.low - a.low)
    # Stepping from the heavier side keeps a light part with a far mean from costing digits.
    from_a = a_weight >= b_weight
    step = gap * (xp.where(from_a, b_weight, -a_weight) / both)
    mean = DoubleWord(xp.where(from_a, a.high, b.high), xp.where(from_a, a.low, b.low) + step)
    return mean, gap * xp.sqrt(a_weight * (b_weight / both))


def merge_sums(a: Sums, b: Sums) -> Sums:
    mean, between = merge_means(a.mean, b.mean, a.weight, b.weight)
    return with_outer_product(add_all(a, b)._replace(mean=mean), between)
