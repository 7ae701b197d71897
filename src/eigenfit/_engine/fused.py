"""The primitives for a device that can shift, weight and cast a block in one kernel.

Importing this offers them to such a backend. They return `NotImplemented` for the rarer cases.
"""

from typing import Any, cast

from .backend import Array, DType, backend_of, leaves, tree_map
from .backend.kernels import FUSED_PRIMITIVES, Fusing
from .linalg.matrices import above, diagonal
from .linalg.precision import widened
from .linalg.products import add_runs, cross
from .primitives.blocks import Block, Projection, Standardisation
from .primitives.sums import MAX_SHIFTS, centred_sums, far_from_shift, shift_of, tally_of

# The shift is the mean of about this many rows, and is checked afterwards.
SHIFT_ROWS = 256


def _fusing(array: Array) -> Fusing:
    return cast(Fusing, backend_of(array))


def _is_plain(block: Block) -> bool:
    """Whether it is one matrix of floats, which reading would only cast, weight or join."""
    xp = backend_of(block.x).xp
    reading = block.reading
    if reading and (reading.drop_missing or reading.steps):
        return False
    floats = all(array.dtype in (xp.float32, xp.float64) for array in block.values)
    return floats and block.x.ndim == 2 and 0 not in block.x.shape and block.row_scaling is None


def _joined_gram(x: Array, y: Any, shift: Any, factors: Any, dtype: DType) -> Array:
    if (parts := _fusing(x).joined_grams(x, y, shift, factors, dtype)) is not None:
        return add_runs(widened(parts))
    rows = _fusing(x).joined_rows(x, y, shift, factors, dtype)
    return cross(rows, rows)


def shifted_sums(block: Block, gram: bool) -> Any:
    if not gram or not _is_plain(block):
        return NotImplemented
    backend = backend_of(block.x)
    x, y, weights = block[:3]
    dtype = block.dtype
    q = x.shape[-1] + (0 if y is None else y.shape[-1])
    p = q if block.reading and block.reading.join_y else x.shape[-1]
    if q > 2 * p + 1:
        # Most of the products would be between responses.
        return NotImplemented

    stride = max(x.shape[0] // SHIFT_ROWS, 1)
    sample = Block(*tree_map(lambda array: array[::stride, :], block[:3]), reading=block.reading)
    sample = sample.read()
    shift = shift_of(sample.values, sample.weights)
    tally, _, log_weight = tally_of(block)
    roots = None if weights is None else backend.cast(backend.xp.sqrt(weights), dtype)
    for _ in range(MAX_SHIFTS):
        products = _joined_gram(x, y, shift, roots, dtype)
        squares = diagonal(products)[:, :q]
        mixed = products[p:q, :p] if q > p else None
        sums = centred_sums(
            tally=tally,
            weight=products[q:, q:],
            log_weight=log_weight,
            shift=widened(shift),
            sums=products[q:, :q],
            squares=squares,
            xx=products[:p, :p],
            yx=mixed,
        )
        if not backend.known_any(far_from_shift(sums)):
            break
        shift = backend.cast(sums.mean.high + sums.mean.low, dtype)
    return sums


def gram_matrix(block: Block, how: Standardisation) -> Any:
    """Only for rows that each have a factor, as one response's scores do."""
    scaling = block.row_scaling
    if scaling is None or leaves(how) or len(leaves(scaling)) > 1:
        return NotImplemented
    if (factors := scaling.how.multiplier) is None:
        return NotImplemented
    *batch, rows, p = block.x.shape
    if factors.shape != (*batch, rows, 1) or batch != [1] or not rows:
        return NotImplemented
    x = block.x[0, ...]
    factors = backend_of(block.x).cast(factors[0, ...], block.dtype)
    return _joined_gram(x, None, None, factors, block.dtype)[None, :p, :p]


def project(block: Block, projection: Projection) -> Any:
    how = projection.how
    dtype = block.dtype
    if how.shift is None or not _is_plain(block):
        return NotImplemented
    if block.reading and (block.weights is not None or block.reading.join_y):
        return NotImplemented
    if any(array.ndim > 2 for array in leaves(projection)):
        return NotImplemented
    backend = backend_of(block.x)
    how, matrix, offset = tree_map(lambda array: backend.cast(array, dtype), projection).folded()
    rows = _fusing(block.x).joined_rows(block.x, None, how.shift, None, dtype)
    last = backend.xp.zeros_like(matrix[:1, :])
    return rows @ above(matrix, last if offset is None else last + offset)


def row_squares(values: Array) -> Array:
    return _fusing(values).row_squares(values)


FUSED_PRIMITIVES.update({f.__name__: f for f in (shifted_sums, gram_matrix, project, row_squares)})
