"""The products of `_engine/primitives/projection.py`."""

import math
from typing import Any

import numpy as np

from eigenfit._engine.backend import HOST, Native
from eigenfit._engine.linalg.precision import widened
from eigenfit._engine.primitives.blocks import Block, Projection, Reading, Standardisation, times

from .launch import WIDE_PANEL, column_panels, job_for, padded, padded_zeros, shifted_rows_of

# With more columns than this in the thin matrix, arithmetic outweighs reading and BLAS is as good.
THIN = {np.dtype(np.float64): 64, np.dtype(np.float32): 24}
# With fewer values than this, NumPy's separate sweeps take less time than setting up the kernel.
MIN_STANDARDISED = 2**14
# As in c/symmetric.h.
BAND = 32
GROUP = 4


def standardise(block: Any, how: Standardisation) -> Any:
    dtype = np.dtype(block.dtype)
    shape = block.x.shape
    if dtype not in THIN or math.prod(shape) < MIN_STANDARDISED or block.row_scaling:
        return NotImplemented
    if (block.reading and block.weights is not None) or not (job := shifted_rows_of(block, how)):
        return NotImplemented
    multiplier = np.ones((1, shape[-1])) * (1.0 if how.multiplier is None else how.multiplier)
    job = job.given(operand=padded(np.asarray(multiplier)))
    out = np.empty((*job.batch, *shape[-2:]), dtype)
    return job.fill("standardise", column_panels(shape[-1], WIDE_PANEL), 1, out)


def project(block: Any, projection: Projection) -> Any:
    is_thin = 0 < projection.matrix.shape[-1] <= THIN.get(np.dtype(block.dtype), 0)
    if not is_thin or (block.reading and block.weights is not None):
        return NotImplemented
    return projected(block, projection)


def projected(block: Any, projection: Projection) -> Any:
    """The same, however many columns the matrix has."""
    dtype = np.dtype(block.dtype)
    p, k = projection.matrix.shape[-2:]
    folded: Any = widened(projection).folded()
    how, matrix, offset = folded
    if (job := shifted_rows_of(block, how, matrix, offset)) is None:
        return NotImplemented
    offset = None if offset is None else HOST.xp.broadcast_to(offset, (*offset.shape[:-1], k))
    job = job.given(offset=offset)
    rows = block.x.shape[-2]
    if k == 1 and block.x.strides[-1] == block.x.itemsize and not block.row_scaling:
        out = np.empty((*job.batch, rows, 1), dtype)
        return job.given(operand=padded(matrix.mT)).fill("dot_rows", column_panels(p), 1, out)
    job = job.given(operand=padded(matrix))
    if block.row_scaling:
        return job.fill("project", column_panels(p), k, np.empty((*job.batch, k, rows), dtype).mT)
    return job.fill("project", column_panels(p), k, np.empty((*job.batch, rows, k), dtype))


def row_squares(values: Native) -> Any:
    job = job_for(x=values)
    if job is None or values.dtype != np.float64 or values.strides[-1] != values.itemsize:
        return NotImplemented
    out = np.empty((*values.shape[:-1], 1))
    return job.fill("row_squares", column_panels(values.shape[-1]), 1, out)


def gram_times(block: Any, how: Standardisation, vectors: Native) -> Any:
    k, p = vectors.shape[-2:]
    if not 0 < k <= THIN[np.dtype(np.float64)] or not (job := shifted_rows_of(block, how, vectors)):
        return NotImplemented
    job = job.given(operand=padded(np.asarray(times(widened(vectors), how.multiplier)).mT))
    return times(job.total("gram_times", column_panels(p), 2 * k, (p, k)).mT, how.multiplier)


def symmetric_times(matrix: Native, vectors: Native) -> Any:
    k, p = vectors.shape[-2:]
    # The transpose is the same matrix, and may be the row-major one.
    matrix = matrix if matrix.strides[-1] == matrix.itemsize else matrix.mT
    job = job_for(vectors, x=matrix)
    if job is None or not 0 < k <= THIN[np.dtype(np.float64)]:
        return NotImplemented
    if job.batch or matrix.strides[-1] != matrix.itemsize:
        # The general kernel reads any layout, though it reads both triangles.
        whole = Block(matrix, reading=Reading(np.float64))
        return project(whole, Projection(Standardisation(), vectors.mT)).mT
    columns = math.ceil(p / BAND) * BAND * matrix.itemsize // 8
    rows = padded_zeros(math.ceil(k / GROUP) * GROUP, columns).view(matrix.dtype)
    rows[:k, :p] = vectors
    return job.given(y=rows).total("symmetric_times", column_panels(p), k, (k, p), pad=True)
