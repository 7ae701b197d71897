"""Sums over the rows that share a label, and taking a value for each label from the rows."""

import math
from typing import NamedTuple, Self

from eigenfit._engine.backend import Array, Call, DType, backend_of, namespace, primitive, spans
from eigenfit._engine.linalg.double_word import two_sum
from eigenfit._engine.linalg.matrices import above, beside, diagonal, nonzero
from eigenfit._engine.linalg.precision import widened
from eigenfit._engine.linalg.products import column_squares

from .blocks import Block, Reading, add_all, root_weighted, row_weights, times
from .sums import Sums, centred_sums

# The rows' outer products are formed a few columns at a time, in this share of the memory.
OUTER_SHARE = 1 / 32


class Segments(NamedTuple):
    """A list of rows, cut into segments. It is a sparse matrix with a row for each segment."""

    edges: Array
    """Segment s runs from the place `edges[s]` in the list to `edges[s + 1]`."""
    picks: Array
    """The row that each place stands for..."""
    factors: Array | None = None
    """...times this."""

    @classmethod
    def by_label(cls, codes: Array, labels: int) -> Self:
        """The rows with each code from 0 to `labels` - 1."""
        backend = backend_of(codes)
        codes = backend.compact(backend.xp.reshape(codes, (-1,)))
        # The standard has no scatter, and a sum in sorted order has the same bits on every run.
        order = backend.xp.argsort(codes)
        starts = backend.cast(backend.arange(labels + 1), codes.dtype)
        return cls(backend.xp.searchsorted(codes, starts, sorter=order), order)


@primitive
def segment_sums(block: Block, segments: Segments) -> Array:
    """The weighted sum of [x, y] over each segment, in the widest float."""
    block = block.read()
    edges, picks, factors = segments
    values = widened(times(beside(*block.values), block.weights))
    values = namespace(values).take(values, picks, axis=0)
    values = values if factors is None else values * widened(factors)[:, None]
    return _stretch_sums(values, edges[:-1], edges[1:])


@primitive
def segment_products(block: Block, segments: Segments, shifts: Array) -> Array:
    """Likewise of the products of [z, 1] with z, which is [x, y] less its label's row of `shifts`.

    The segments are those of the labels.
    """
    block = block.read()
    backend = backend_of(shifts)
    reshape = backend.xp.reshape
    z = beside(*block.values) - _rows_for(shifts, block.codes[:, 0])
    left = beside(z, block.ones())
    rows, q = z.shape

    def with_columns(start: int, stop: int) -> Array:
        outer = reshape(left[:, start:stop, None] * z[:, None, :], (rows, (stop - start) * q))
        return reshape(
            segment_sums(Block(outer, None, block.weights), segments), (-1, stop - start, q)
        )

    step = max(1, int(OUTER_SHARE * backend.memory() / (8 * max(rows, 1) * q)))
    return above(*(with_columns(*span) for span in spans(q + 1, step)))


@primitive
def sums_by_label(values: Array, codes: Array, labels: int) -> Array:
    """Sums of the rows that share each code from 0 to `labels` - 1.

    Rows with a negative code must be zero.
    """
    backend = backend_of(values)
    xp = backend.xp
    *batch, rows, width = values.shape
    members = math.prod(batch)
    if members > 1:
        offsets = backend.arange(members)[:, None] * labels
        codes = xp.reshape(xp.where(codes < 0, 0, codes), (members, rows))
        codes = backend.cast(codes, offsets.dtype) + offsets
    segments = Segments.by_label(codes, members * labels)
    sums = segment_sums(Block(xp.reshape(values, (-1, width))), segments)
    return xp.reshape(sums, (*batch, labels, width))


def _stretch_sums(values: Array, start: Array, stop: Array) -> Array:
    """The sum of the rows from each `start` to its `stop`, from sums of 1, 2, 4, ... neighbours.

    Differences of running sums would let the rounding of one large stretch into all the later ones.
    """
    backend = backend_of(values)
    xp = namespace(values)
    sums = backend.full((start.shape[0], values.shape[-1]), 0.0, values.dtype)
    longest = values.shape[0]
    if longest and backend.is_concrete(start):
        longest = int(xp.max(stop - start))
    for _ in range(longest.bit_length()):
        # A row at either end is taken now if its neighbour lies outside the stretch.
        for end, row in ((start, start), (stop, stop - 1)):
            taken = (end % 2 == 1) & (start < stop)
            sums = sums + xp.where(
                taken[:, None], xp.take(values, xp.where(taken, row, 0), axis=0), 0.0
            )
        paired = values.shape[0] // 2 * 2
        values = values[0:paired:2, :] + values[1:paired:2, :]
        start = (start + 1) // 2
        stop = stop // 2
    return sums


def _rows_for(table: Array, codes: Array) -> Array:
    backend = backend_of(table)
    codes = backend.cast(backend.xp.where(codes < 0, 0, codes), backend.arange(0).dtype)
    return backend.xp.take(table, codes, axis=0)


@primitive
def level_sums(block: Block, levels: int) -> Array:
    """Dᵀ W [x, y], for the indicators D of the codes in every column of the block's labels."""
    block = block.read()
    factors = (Segments.by_label(block.codes[:, j], levels) for j in range(block.codes.shape[-1]))
    first, *others = (segment_sums(block, segments) for segments in factors)
    return sum(others, first)


def _less_levels(block: Block, table: Array, dtype: DType) -> Array:
    block = block._replace(reading=Reading(dtype)).read()
    values = beside(*block.values)
    errors = namespace(values).zeros_like(values)
    for j in range(block.codes.shape[-1]):
        values, error = two_sum(values, -_rows_for(table, block.codes[:, j]))
        errors = errors + error
    return namespace(values).where(row_weights(block) == 0, 0.0, values + errors)


def _change(rows: tuple[Block, Array]) -> Array:
    block = rows[0]._replace(reading=Reading(rows[1].dtype)).read()
    return column_squares(root_weighted(beside(*block.values) - rows[1], block.weights))


@primitive
def less_levels(whole: Block, table: Array, may_overwrite: bool) -> tuple[Array, Array]:
    """[x, y] - D `table`, rounded once however much cancels, and the weighted squares of D `table`.

    It takes all the rows at once, with no reading but to cast them. A dropped row becomes zero.
    """
    backend = backend_of(table)
    rest = backend.map_blocks(Call(_less_levels, (table, table.dtype)), whole)
    both = (whole, rest)
    return rest, backend.reduce_blocks(Call(_change, ()), add_all, both, backend.block_rows(both))


@primitive
def group_sums(block: Block, groups: int) -> Sums:
    """The sums of the rows with each label, about their own mean, as a batch."""
    block = block.read()
    backend = backend_of(block.x)
    p = block.x.shape[-1]
    xp = backend.xp
    segments = Segments.by_label(block.codes, groups)
    seen = widened(segments.edges[1:] - segments.edges[:-1])[:, None, None]
    weight = kept = seen
    dropped = log_weight = xp.zeros_like(seen)
    if (weights := block.weights) is not None:
        missing = xp.zeros_like(weights > 0) if block.missing is None else block.missing
        flags = backend.cast(beside(weights > 0, missing), weights.dtype)
        tallies = segment_sums(Block(beside(flags, weights, xp.log(nonzero(weights)))), segments)
        kept, dropped, weight, log_weight = (tallies[:, None, j : j + 1] for j in range(4))
    tally = backend.cast(beside(kept + dropped, kept, dropped), backend.arange(0).dtype)

    shift = segment_sums(block, segments)[:, None, :] / nonzero(weight)
    products = segment_products(block, segments, shift[:, 0, :])
    q = shift.shape[-1]
    return centred_sums(
        tally=tally,
        weight=weight,
        log_weight=log_weight,
        shift=shift,
        sums=products[:, q:, :],
        squares=diagonal(products[:, :q, :]),
        xx=products[:, :p, :p],
        yx=products[:, p:q, :p],
    )
