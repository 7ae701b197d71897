"""Products with a SciPy matrix in compressed sparse rows, on the host."""

from typing import Any

import numpy as np
import scipy.sparse

from eigenfit._engine.backend import HOST, Native, merge_in_order, primitive, spans

from .blocks import add_all, times

# Stored values per tile of a product: enough to pay for a thread, and tiles to share out.
STORED_PER_TILE = 2**20

Tile = tuple[slice, Any]


def row_tiles(matrix: Any, count: float) -> list[Tile]:
    """About `count` runs of rows, sharing the matrix's memory."""
    rows = matrix.shape[0]
    if count <= 1:
        return [(slice(0, rows), matrix)]
    tiles = []
    for start, stop in spans(rows, max(1, int(rows / count))):
        tile = scipy.sparse.csr_array((stop - start, matrix.shape[1]), dtype=matrix.dtype)
        stored = slice(matrix.indptr[start], matrix.indptr[stop])
        # The constructor would copy a slice of a much larger array.
        tile.data = matrix.data[stored]
        tile.indices = matrix.indices[stored]
        tile.indptr = matrix.indptr[start : stop + 1] - matrix.indptr[start]
        tiles.append((slice(start, stop), tile))
    return tiles


@primitive
def sparse_products(
    scores: Native, matrix: Any, right: Native, weights: Native, back: bool
) -> tuple[Native, Native]:
    """S = weights * (scores + matrix @ right), or `scores` without `right`; and if `back`, Xᵀ S."""

    def products(tile: Tile) -> tuple[Native, Native]:
        rows, part = tile
        own = scores[rows]
        if right is not None:
            own = times(own + part @ right, None if weights is None else weights[rows])
        return own, part.T @ own if back else None

    tiles = row_tiles(matrix, matrix.nnz / STORED_PER_TILE)
    parts, images = zip(*HOST.each(products, tiles), strict=True)
    return HOST.stack_rows(parts), merge_in_order(add_all, images)


@primitive
def sparse_gram_times(right: Native, matrix: Any, weights: Native) -> Native:
    """Xᵀ W X `right`, for when the scores between them are not wanted."""
    zeros = np.broadcast_to(0.0, (matrix.shape[0], right.shape[1]))
    return sparse_products(zeros, matrix, right, weights, True)[1]
