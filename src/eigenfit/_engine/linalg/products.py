"""Sums over many rows, taken in short runs so that rounding cannot build up.

Adding the same value again and again rounds the same way each time. On counts, indicators or
repeated rows, the error of one long sum therefore grows with its length, not its square root.
"""

import math
from collections.abc import Callable
from functools import partial

from eigenfit._engine.backend import Array, backend_of, take_rows
from eigenfit._engine.backend.derivatives import if_differentiated

from .matrices import with_zero_rows
from .precision import widened

# BLAS sums a thin product from end to end, so it gets runs this short.
SHORT_RUN = 256
# The rounding of a gradient may be divided by a narrow gap, so its runs are shorter still.
GRADIENT_RUN = 64
# BLAS cuts a large product into such runs itself, but a GPU library need not.
LONG_RUN = 2048
# A product with at most this many entries, or columns on one side, is thin.
THIN_ENTRIES = 1024
THIN_COLUMNS = 4
# Runs are added this many at a time.
FAN_IN = 16


def add_runs(parts: Array) -> Array:
    """Sum along the third axis from the end, as a tree."""
    xp = backend_of(parts).xp
    *batch, runs, rows, columns = parts.shape
    if runs <= FAN_IN:
        return xp.sum(parts, axis=-3)
    whole = runs - runs % FAN_IN
    groups = xp.reshape(parts[..., :whole, :, :], (*batch, whole // FAN_IN, FAN_IN, rows, columns))
    result = add_runs(xp.sum(groups, axis=-3))
    return result if whole == runs else result + xp.sum(parts[..., whole:, :, :], axis=-3)


def _in_runs(reduce: Callable[..., Array], run: int, *arrays: Array) -> Array:
    """`reduce(*arrays)`, a sum over rows, in the widest float."""
    backend = backend_of(arrays[0])
    rows = arrays[0].shape[-2]
    if rows < 2 * run:
        return widened(reduce(*arrays))
    whole = rows - rows % run
    shapes = ((*a.shape[:-2], whole // run, run, a.shape[-1]) for a in arrays)
    runs = map(backend.xp.reshape, take_rows(arrays, 0, whole), shapes)
    result = add_runs(widened(reduce(*runs)))
    if whole == rows:
        return result
    return result + _in_runs(reduce, run, *(a[..., whole:, :] for a in arrays))


def _run_for(widths: tuple[int, ...], short: int) -> int:
    is_thin = math.prod(widths) <= THIN_ENTRIES or min(widths) <= THIN_COLUMNS
    # The runs' results must not outgrow the rows they come from.
    return short if is_thin else max(LONG_RUN, 2 * min(widths))


def cross(a: Array, b: Array) -> Array:
    """`a.mT @ b`, in the widest float."""
    backend = backend_of(a)
    run = _run_for((a.shape[-1], b.shape[-1]), SHORT_RUN)
    return _in_runs(lambda a, b: backend.matmul(a.mT, b), run, a, b)


def _times_run_by_run(longest: int, rows: Array, matrix: Array) -> Array:
    backend = backend_of(rows)
    xp = backend.xp
    *batch, length, width = rows.shape
    # A run that crossed from one device to the next would gather the rows.
    shards = backend.row_shards(rows)
    own = length // shards
    runs = math.ceil(own / longest)
    run = math.ceil(own / runs)
    parts = with_zero_rows(xp.reshape(rows, (*batch, shards, own, width)), runs * run)
    parts = xp.reshape(parts, (*batch, shards * runs, run, width))
    # Each run has its own view of the matrix, and so its own term in the matrix's gradient.
    shape = (*matrix.shape[:-2], shards * runs, *matrix.shape[-2:])
    images = parts @ xp.broadcast_to(matrix[..., None, :, :], shape)
    *batch, _, _, width = images.shape
    images = xp.reshape(images, (*batch, shards, runs * run, width))[..., :own, :]
    return xp.reshape(images, (*batch, length, width))


def rows_times(rows: Array, matrix: Array) -> Array:
    """`rows @ matrix`. Its gradient by the matrix is a sum over the rows, and is taken in runs."""
    run = _run_for(matrix.shape[-2:], GRADIENT_RUN)
    if rows.shape[-2] <= run or not backend_of(matrix).is_differentiable(matrix):
        return rows @ matrix
    in_runs = partial(_times_run_by_run, run)
    return if_differentiated(in_runs, lambda pair: pair[0] @ pair[1], rows, matrix)


def column_sums(values: Array) -> Array:
    return cross(backend_of(values).full((values.shape[-2], 1), 1.0, values.dtype), values)


def column_squares(values: Array) -> Array:
    return _in_runs(backend_of(values).column_squares, SHORT_RUN, values)
