"""The products of `_engine/primitives/sparse.py`."""

from typing import Any

import numpy as np

from eigenfit._engine.backend import Native

from .launch import PAD, Job, added, column_panels, padded

# What a stored value costs for each column of a product, in multiply-adds of a dense one.
STORED_WORK = 4
# The parts' images may take this many times their usual room, or they would keep to one thread.
ROOM = 4


def sparse_products(scores: Native, matrix: Any, right: Native, weights: Native, back: bool) -> Any:
    return _products(scores, matrix, right, weights, back)


def sparse_gram_times(right: Native, matrix: Any, weights: Native) -> Any:
    products = _products(None, matrix, right, weights, True)
    return products if products is NotImplemented else products[1]


def _products(scores: Native, matrix: Any, right: Native, weights: Native, back: bool) -> Any:
    rows, columns = matrix.shape
    k = (right if scores is None else scores).shape[1]
    if matrix.indices.dtype != np.int32 or matrix.dtype not in (np.float32, np.float64):
        return NotImplemented
    if k < 2:
        # SciPy's product with one vector reads an eighth of the memory that a padded one does.
        return NotImplemented
    scores = None if scores is None else padded(scores)
    arrays = {
        "x": np.broadcast_to(0.0, (rows, 1)),
        "y": np.ascontiguousarray(matrix.data)[None],
        "indices": np.ascontiguousarray(matrix.indices)[None],
        "starts": np.ascontiguousarray(matrix.indptr, np.int64)[None],
        "operand": None if right is None else padded(right),
        "weights": weights,
        "scores": scores,
    }
    size = (float(STORED_WORK * matrix.nnz * max(k, PAD)), ROOM * 12 * matrix.nnz)
    job = Job((), arrays)
    shape = (columns * back, k)
    parts = job.sums_of_parts(
        "sparse_products", column_panels(columns), 0, shape, pad=True, size=size
    )
    return None if scores is None else scores[:, :k], added(parts[0]) if back else None
