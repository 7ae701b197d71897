"""Centred sums and products of a SciPy sparse matrix, on the host, without making it dense.

Implicit centring subtracts two products that are large where a mean is. So a column whose mean
exceeds its spread, which must be over half full, is "crowded": held dense and centred outright.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

from .._backend import HOST, Array, merge_in_order, spans, tree_map
from .._kernels.blocks import Block, add_all
from .._kernels.matrices import nonzero
from .._kernels.pairs import Pair
from .._kernels.products import SHORT_RUN, column_sums, cross
from .._kernels.standardise import Standard, standardised
from .._kernels.sums import Columns, Sums, block_sums

# Stored values per piece of a product: enough to pay for a thread, and pieces to share out.
PIECE_VALUES = 2**20

Piece = tuple[slice, Any]


def canonical(matrix: Any) -> Any:
    """`matrix` as a CSR array without duplicate entries. The caller's is left as it was."""
    rows = scipy.sparse.csr_array(matrix)
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    return rows


def _with_values(matrix: Any, values: np.ndarray) -> Any:
    return scipy.sparse.csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def _pieces(matrix: Any, count: float) -> list[Piece]:
    """About `count` runs of rows, sharing the matrix's memory."""
    rows, pieces = matrix.shape[0], []
    for start, stop in spans(rows, max(1, int(rows / max(count, 1)))):
        piece = scipy.sparse.csr_array((stop - start, matrix.shape[1]), dtype=matrix.dtype)
        stored = slice(matrix.indptr[start], matrix.indptr[stop])
        # The constructor would copy a slice of a much larger array.
        piece.data, piece.indices = matrix.data[stored], matrix.indices[stored]
        piece.indptr = matrix.indptr[start : stop + 1] - matrix.indptr[start]
        pieces.append((slice(start, stop), piece))
    return pieces


def _transposed_times(pieces: list[Piece], matrix: np.ndarray, power: int = 1) -> Array:
    """The sparse matrix's stored values to a `power`, transposed, times `matrix`."""

    def product(piece: Piece) -> Array:
        rows, part = piece
        return (part if power == 1 else _with_values(part, part.data**power)).T @ matrix[rows]

    return merge_in_order(add_all, HOST.each(product, pieces))


class SparseMatrix:
    def __init__(self, matrix: Any, weights: np.ndarray | None) -> None:
        self.matrix = _with_values(matrix, np.asarray(matrix.data, dtype=np.float64))
        self.weights = np.ones((matrix.shape[0], 1)) if weights is None else weights
        self.pieces = _pieces(self.matrix, matrix.nnz / PIECE_VALUES)
        stored = _transposed_times(self.pieces, self.weights, power=0)[:, 0]
        self.crowded = stored > self.weights.sum() / 2
        self.dense = self.matrix[:, np.flatnonzero(self.crowded)].toarray()

    def magnitudes(self) -> np.ndarray:
        largest = np.zeros(self.matrix.shape[1])
        np.maximum.at(largest, self.matrix.indices, np.abs(self.matrix.data))
        return largest[None]

    def _gram(self, pieces: list[Piece]) -> Array:
        """The uncentred, weighted products of the columns."""

        def product(piece: Piece) -> Array:
            rows = piece[1].multiply(np.sqrt(self.weights[piece[0]])).tocsr()
            return (rows.T @ rows).toarray()

        return merge_in_order(add_all, map(product, pieces))

    def sums(self, y: np.ndarray | None, gram: bool) -> Sums:
        crowded, weights, width = self.crowded, self.weights, self.dense.shape[1]
        # Pieces this short keep each column's sum within one run, as the dense kernels do.
        lengths = np.bincount(self.matrix.indices, minlength=len(crowded))
        pieces = _pieces(self.matrix, lengths[~crowded].max(initial=0) / SHORT_RUN)

        # The crowded columns and y are an ordinary dense block; the last column keeps it non-empty.
        dense = np.concatenate([self.dense, *([] if y is None else [y]), weights], axis=1)
        dense = np.where(weights == 0, 0.0, dense)
        known = block_sums(Block(dense, None, weights), True, False)
        dense = dense - known.x.mean.high - known.x.mean.low

        mean = _transposed_times(pieces, weights).T / nonzero(known.weight)
        squares = _transposed_times(pieces, weights, power=2).T - known.weight * mean * mean
        x = Columns(Pair(mean, np.zeros_like(mean)), squares)
        for whole, part in zip((*x.mean, x.squares), (*known.x.mean, known.x.squares), strict=True):
            whole[:, crowded] = part[:, :width]

        def products(columns: slice) -> Array:
            """Of the centred x with some columns of the dense block."""
            pull = weights * dense[:, columns]
            result = _transposed_times(pieces, pull) - mean.T * column_sums(pull)
            result[crowded] = cross(dense[:, :width], pull)
            return result

        sums = known._replace(x=x)
        if y is not None:
            of_y = tree_map(lambda row: row[:, width:-1], known.x)
            sums = sums._replace(y=of_y, xy=products(slice(width, -1)))
        if gram:
            xx = self._gram(pieces) - known.weight * (mean.T * mean)
            xx[:, crowded] = beside = products(slice(width))
            xx[crowded] = beside.T
            sums = sums._replace(xx=np.tril(xx) + np.tril(xx, -1).T)
        return sums

    def products(self, standard: Standard) -> tuple[Callable[..., Array], Callable[..., Array]]:
        """Functions that multiply by the standardised matrix, and by its transpose."""
        crowded = self.crowded
        centring = tree_map(lambda row: row[:, crowded], standard._replace(multiplier=None))
        dense = standardised(self.dense, centring)
        mean = np.where(crowded, 0.0, 0.0 if standard.mean is None else standard.mean).reshape(
            1, -1
        )
        multiplier = 1.0 if standard.multiplier is None else standard.multiplier.T

        def times(matrix: np.ndarray) -> Array:
            matrix = matrix * multiplier
            thin = np.ascontiguousarray(np.where(crowded[:, None], 0.0, matrix))
            result = np.concatenate(list(HOST.each(lambda piece: piece[1] @ thin, self.pieces)))
            return result + (dense @ matrix[crowded] - mean @ matrix)

        def transposed_times(matrix: np.ndarray) -> Array:
            result = _transposed_times(self.pieces, matrix) - mean.T * matrix.sum(axis=0)
            result[crowded] = dense.T @ matrix
            return result * multiplier

        return times, transposed_times
