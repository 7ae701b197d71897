"""Rows times a matrix that is being differentiated.

The gradient by the matrix is a sum over all the rows, whose rounding would build up as `products`
describes. At nearly equal variances, a PCA's derivative divides that rounding by their gap.
"""

import math

from eigenfit._engine.backend import Array, backend_of
from eigenfit._engine.backend.derivatives import if_differentiated

from .matrices import with_zero_rows

# Repeated values cost a run of this length about two roundings.
GRADIENT_RUN = 64

Factors = tuple[Array, Array]


def _run_by_run(rows: Array, matrix: Array) -> Array:
    backend = backend_of(rows)
    xp = backend.xp
    *batch, length, width = rows.shape
    if batch and matrix.ndim == 2:
        images = _run_by_run(xp.reshape(rows, (math.prod(batch) * length, width)), matrix)
        return xp.reshape(images, (*batch, length, matrix.shape[-1]))
    # The runs' results must not outgrow the rows they come from.
    longest = max(GRADIENT_RUN, min(matrix.shape[-2:]))
    if length <= longest:
        return rows @ matrix
    # A run that crossed from one device to the next would gather the rows.
    shards = backend.row_shards(rows)
    own = length // shards
    runs = math.ceil(own / longest)
    # There is always a row to cut off again. XLA miscompiles a batched product that it can fuse
    # with a reshape and a sum, and it fuses nothing across that cut.
    run = own // runs + 1
    parts = with_zero_rows(xp.reshape(rows, (*batch, shards, own, width)), runs * run)
    parts = xp.reshape(parts, (*batch, shards * runs, run, width))
    # Each run has its own view of the matrix, and so its own term in the matrix's gradient.
    shape = (*matrix.shape[:-2], shards * runs, *matrix.shape[-2:])
    images = parts @ xp.broadcast_to(matrix[..., None, :, :], shape)
    *batch, _, _, width = images.shape
    images = xp.reshape(images, (*batch, shards, runs * run, width))[..., :own, :]
    return xp.reshape(images, (*batch, length, width))


def _product(factors: Factors) -> Array:
    return factors[0] @ factors[1]


def _moved_product(_: Array, old: Factors, new: Factors) -> Array:
    """The rows' own gradient needs no runs."""
    return new[0] @ old[1] + _run_by_run(old[0], new[1])


def rows_times(rows: Array, matrix: Array) -> Array:
    """`rows @ matrix`. Its gradient by the matrix is summed in float64, or else in short runs."""
    backend = backend_of(matrix)
    if not backend.is_differentiable(matrix):
        return rows @ matrix
    if backend.has_float64:
        return if_differentiated(backend.wide_product, _product, rows, matrix)
    if backend.is_concrete(matrix):
        return _run_by_run(rows, matrix)
    return backend.implicit(_product, _moved_product, (rows, matrix))
