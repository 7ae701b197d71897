"""The products of `_primitives/projection.py`."""

from typing import Any

import numpy as np

from .._backend import Native
from .._linalg.precision import widened
from .._primitives.blocks import Projection, Standardisation, times
from .launch import column_panels, padded
from .rows import dtype_of, job_for, shifted_rows_of

# With more columns than this in the thin matrix, arithmetic outweighs reading and BLAS is as good.
THIN = {np.dtype(np.float64): 64, np.dtype(np.float32): 24}


def project(block: Any, projection: Projection) -> Any:
    dtype, (p, k) = np.dtype(dtype_of(block)), projection.matrix.shape[-2:]
    if not 0 < k <= THIN.get(dtype, 0) or (block.reading and block.weights is not None):
        return NotImplemented
    folded: Any = widened(projection).folded()
    how, matrix, offset = folded
    if (job := shifted_rows_of(block, how, matrix, offset)) is None:
        return NotImplemented
    offset = None if offset is None else np.broadcast_to(offset, (*offset.shape[:-1], k))
    job, rows = job.given(offset=offset), block.x.shape[-2]
    if k == 1 and block.x.strides[-1] == block.x.itemsize and not block.is_transposed:
        out = np.empty((*job.batch, rows, 1), dtype)
        return job.given(operand=padded(matrix.mT)).fill("dot_rows", column_panels(p), 1, out)
    job = job.given(operand=padded(matrix))
    if block.is_transposed:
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
    # The transpose is the same matrix, and is read faster if that is the row-major one.
    job = job_for(vectors, x=matrix.mT if matrix.strides[-2] == matrix.itemsize else matrix)
    if job is None or not k:
        return NotImplemented
    job = job.given(operand=padded(vectors.mT))
    return job.total("symmetric_times", column_panels(p), k, (p, k)).mT
