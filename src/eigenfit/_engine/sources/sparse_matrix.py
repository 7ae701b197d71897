"""Centred sums and products of a SciPy sparse matrix, on the host, without making it dense.

Implicit centring subtracts two products that are large where a mean is. So a column whose mean
exceeds its spread, which must be over half full, is "crowded": held dense and centred outright.
"""

from itertools import chain
from typing import Any

import numpy as np
import scipy.sparse

from eigenfit._engine.backend import HOST, Array, Native, leaves, merge_in_order, spans, tree_map
from eigenfit._engine.linalg.double_word import DoubleWord
from eigenfit._engine.linalg.matrices import beside, nonzero
from eigenfit._engine.linalg.products import SHORT_RUN, column_sums, cross
from eigenfit._engine.primitives.blocks import Block, add_all
from eigenfit._engine.primitives.sparse import STORED_PER_TILE, Tile, row_tiles, sparse_products
from eigenfit._engine.primitives.sums import Sums, shifted_sums

GRAMS_AT_ONCE = 2


def canonical(matrix: Any) -> Any:
    """`matrix` as a CSR array without duplicate entries. The caller's is left as it was."""
    rows = scipy.sparse.csr_array(matrix)
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    return rows


def _with_values(matrix: Any, values: np.ndarray) -> Any:
    return scipy.sparse.csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def _transposed_times(tiles: list[Tile], matrix: np.ndarray, power: int = 1) -> Any:
    """The sparse matrix's stored values to a `power`, transposed, times `matrix`."""

    def product(tile: Tile) -> Any:
        rows, part = tile
        values = np.asarray(part.data, np.float64)
        return _with_values(part, values if power == 1 else values**power).T @ matrix[rows]

    return merge_in_order(add_all, HOST.each(product, tiles))


class SparseMatrix:
    def __init__(self, matrix: Any, weights: Native) -> None:
        # float32 values are widened as they are read, since a copy would double the memory.
        dtype = np.float32 if matrix.dtype == np.float32 else np.float64
        self.matrix = _with_values(matrix, np.asarray(matrix.data, dtype))
        if max(matrix.nnz, *matrix.shape) <= np.iinfo(np.int32).max:
            # SciPy keeps 64-bit indices if it was given them, and every product would read them.
            self.matrix.indices = np.asarray(matrix.indices, np.int32)
            self.matrix.indptr = np.asarray(matrix.indptr, np.int32)
        self.weights: Native = np.ones((matrix.shape[0], 1)) if weights is None else weights
        tiles = row_tiles(self.matrix, matrix.nnz / STORED_PER_TILE)
        self.lengths = stored = _transposed_times(tiles, np.ones(matrix.shape[0]), power=0)
        if weights is not None:
            stored = _transposed_times(tiles, weights[:, 0], power=0)
        self.crowded = stored > self.weights.sum() / 2
        self.dense = self.matrix[:, np.flatnonzero(self.crowded)].astype(np.float64).toarray()

    def magnitudes(self) -> Native:
        largest = np.zeros(self.matrix.shape[1])
        np.maximum.at(largest, self.matrix.indices, np.abs(self.matrix.data))
        return largest[None]

    def _gram(self, tiles: list[Tile]) -> Any:
        """The uncentred, weighted products of the columns."""

        def product(tile: Tile) -> Any:
            rows = tile[1].multiply(np.sqrt(self.weights[tile[0]])).tocsr()
            return (rows.T @ rows).toarray()

        # Each product is as large as the result, so only a few are held at once.
        runs = (tiles[start:stop] for start, stop in spans(len(tiles), GRAMS_AT_ONCE))
        return merge_in_order(add_all, chain.from_iterable(HOST.each(product, run) for run in runs))

    def sums(self, y: np.ndarray | None, gram: bool) -> Sums:
        crowded = self.crowded
        weights = self.weights
        width = self.dense.shape[1]
        # Tiles this short keep each column's sum within one run, as the dense kernels do.
        tiles = row_tiles(self.matrix, self.lengths[~crowded].max(initial=0) / SHORT_RUN)

        # The crowded columns and y are an ordinary dense block; the last column keeps it non-empty.
        dense: Native = np.concatenate([self.dense, *([] if y is None else [y]), weights], axis=1)
        dense = np.where(weights == 0, 0.0, dense)
        known: Any = shifted_sums(Block(dense, None, weights), False)
        dense = dense - known.mean.high - known.mean.low

        mean = _transposed_times(tiles, weights).T / nonzero(known.weight)
        squares = _transposed_times(tiles, weights, power=2).T - known.weight * mean * mean

        def with_dense(sparse: Native, of_dense: Native) -> Array:
            """A value for each column of x and y."""
            sparse[:, crowded] = of_dense[:, :width]
            return beside(sparse, of_dense[:, width:-1])

        def products(columns: slice) -> Any:
            """Of the centred x with some columns of the dense block."""
            weighted = weights * dense[:, columns]
            result = _transposed_times(tiles, weighted) - mean.T * column_sums(weighted)
            result[crowded] = cross(dense[:, :width], weighted)
            return result

        own = (DoubleWord(mean.copy(), np.zeros_like(mean)), squares)
        means, squares = tree_map(with_dense, own, (known.mean, known.squares))
        xy = None if y is None else products(slice(width, -1))
        sums: Sums = known._replace(mean=means, squares=squares, xy=xy)
        if gram:
            xx = self._gram(tiles) - known.weight * (mean.T * mean)
            xx[:, crowded] = with_crowded = products(slice(width))
            xx[crowded] = with_crowded.T
            sums = sums._replace(xx=np.tril(xx) + np.tril(xx, -1).T)
        return sums


class StandardisedSparse:
    """The standardised matrix Z, which is never formed."""

    def __init__(self, sparse: SparseMatrix, how: Any) -> None:
        self.matrix = sparse.matrix
        self.crowded = np.flatnonzero(sparse.crowded)
        self.weights = sparse.weights
        self.mean = np.where(sparse.crowded[None, :], 0.0, sum(leaves((how.shift, how.low))))
        self.multiplier = 1.0 if how.multiplier is None else how.multiplier.T
        # The dense part ends in a column of ones, which carries the others' means.
        dense = how._replace(multiplier=None).columns(self.crowded).apply(sparse.dense)
        self.dense = np.column_stack([dense, np.ones(len(dense))])

    def _split(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For Z times `matrix`: the dense part's product, and what to multiply the rest by."""
        matrix = matrix * self.multiplier
        known = self.dense @ np.concatenate([matrix[self.crowded], -(self.mean @ matrix)])
        matrix[self.crowded] = 0
        return known, matrix

    def _joined(self, scores: np.ndarray, image: np.ndarray) -> Any:
        """Zᵀ times `scores`, given the stored values' `image` of them."""
        known = self.dense.T @ scores
        image -= self.mean.T * known[-1]
        image[self.crowded] = known[:-1]
        image *= self.multiplier
        return image

    def times(self, matrix: np.ndarray) -> Any:
        known, rest = self._split(matrix)
        return sparse_products(known, self.matrix, rest, None, False)[0]

    def transposed_times(self, matrix: np.ndarray) -> Any:
        return self._joined(*sparse_products(matrix, self.matrix, None, None, True))

    def gram_times(self, matrix: np.ndarray) -> Any:
        known, rest = self._split(matrix)
        return self._joined(*sparse_products(known, self.matrix, rest, self.weights, True))
