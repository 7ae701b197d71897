"""The products of `_primitives/sparse.py`."""

from typing import Any

import numpy as np

from .._backend import Native
from .launch import Job, added, column_panels, padded

# What a stored value costs for each column of a product, in multiply-adds of a dense one.
SCATTER_WORK = 4


def sparse_products(scores: Native, matrix: Any, right: Native, weights: Native, back: bool) -> Any:
    columns, k = matrix.shape[1], scores.shape[1]
    if matrix.indices.dtype != np.int32 or matrix.dtype != np.float64 or not k:
        return NotImplemented
    scores = padded(scores)
    arrays = {
        "x": scores,
        "y": np.ascontiguousarray(matrix.data)[None],
        "indices": np.ascontiguousarray(matrix.indices)[None],
        "starts": np.ascontiguousarray(matrix.indptr, np.int64)[None],
        "operand": None if right is None else padded(right),
        "weights": weights,
        "scores": scores,
    }
    size = (float(SCATTER_WORK * matrix.nnz * scores.shape[1]), 12 * matrix.nnz)
    job, shape = Job((), arrays), (columns * back, k)
    parts = job.sums_of_parts(
        "sparse_products", column_panels(columns), 0, shape, pad=True, size=size
    )
    return scores[:, :k], added(parts[0]) if back else None
