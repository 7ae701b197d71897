"""Sums over the rows that share a label, and taking a value for each label from the rows."""

from eigenfit._engine.backend import Array, Call, DType, backend_of, namespace, primitive
from eigenfit._engine.linalg.double_word import two_sum
from eigenfit._engine.linalg.matrices import beside, diagonal, nonzero
from eigenfit._engine.linalg.precision import widened
from eigenfit._engine.linalg.products import column_squares

from .blocks import Block, Reading, add_all, root_weighted, row_weights, times
from .sums import Sums, centred_sums


@primitive
def sums_by_label(values: Array, codes: Array, labels: int) -> Array:
    """Sums of the rows that share each code from 0 to `labels` - 1.

    Rows with a negative code must be zero.
    """
    # The standard has no scatter, so this sorts the rows and sums each stretch.
    backend = backend_of(values)
    xp = backend.xp
    *batch, rows, width = values.shape
    members = xp.reshape(codes, (-1, rows)).shape[0]
    offsets = backend.arange(members)[:, None] * labels
    codes = xp.reshape(xp.where(codes < 0, 0, codes), (members, rows))
    codes = xp.reshape(backend.cast(codes, offsets.dtype) + offsets, (-1,))
    order = xp.argsort(codes)
    values = xp.take(xp.reshape(widened(values), (-1, width)), order, axis=0)
    edges = xp.searchsorted(xp.take(codes, order), backend.arange(members * labels + 1))
    return xp.reshape(_stretch_sums(values, edges[:-1], edges[1:], rows), (*batch, labels, width))


def _stretch_sums(values: Array, start: Array, stop: Array, longest: int) -> Array:
    """The sum of the rows from each `start` to its `stop`, from sums of 1, 2, 4, ... neighbours.

    Differences of running sums would let the rounding of one large stretch into all the later ones.
    """
    backend = backend_of(values)
    xp = namespace(values)
    sums = backend.full((start.shape[0], values.shape[-1]), 0.0, values.dtype)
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
    values = times(beside(*block.values), block.weights)
    codes = (block.codes[:, j : j + 1] for j in range(block.codes.shape[-1]))
    first, *others = (sums_by_label(values, column, levels) for column in codes)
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
    values = beside(block.x, block.y)
    weights = row_weights(block)

    def by_group(*columns: Array) -> Array:
        return sums_by_label(beside(*columns), block.codes, groups)[:, None, :]

    dropped = xp.zeros_like(weights > 0) if block.missing is None else block.missing
    flags = backend.cast(beside(weights > 0, dropped & (block.codes >= 0)), weights.dtype)
    firsts = by_group(flags, weights, xp.log(nonzero(weights)), weights * values)
    counts = firsts[..., :2]
    weight = firsts[..., 2:3]
    log_weight = firsts[..., 3:4]
    tally = beside(counts[..., :1] + counts[..., 1:], counts)
    shift = firsts[..., 4:] / nonzero(weight)
    q = values.shape[-1]

    z = values - _rows_for(shift[:, 0, :], block.codes[:, 0])
    outer = (beside(z, block.ones()) * weights)[:, :, None] * z[:, None, :]
    products = xp.reshape(by_group(xp.reshape(outer, (-1, (q + 1) * q))), (groups, q + 1, q))
    tally = backend.cast(tally, backend.arange(0).dtype)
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
