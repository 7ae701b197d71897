"""SciPy sparse matrices. Centring stays implicit, so the whole is never dense.

Implicit centring subtracts two products that are large where a mean is. So a column whose mean
exceeds its spread, which must be over half full, is held dense and centred outright.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from .._backend import HOST, Array, merge_in_order, move, spans, take_rows, to_numpy, tree_map
from .._kernels.blocks import Block, add_all, root_weighted
from .._kernels.matrices import nonzero
from .._kernels.pairs import Pair
from .._kernels.standardise import Standard, standardised
from .._kernels.sums import Columns, Sums, block_sums
from .streamed import StreamedSource, to_device

# Stored values per piece of a product: enough to pay for a thread, and pieces to share out.
PIECE_VALUES = 2**20
# A sparse product does a multiplication some hundred times slower than BLAS, so it forms a Gram
# matrix faster than dense blocks do only below about this density.
SPARSE_GRAM_DENSITY = 0.04


def canonical(matrix: Any) -> Any:
    """`matrix` as a CSR array without duplicate entries. The caller's is left as it was."""
    rows = scipy.sparse.csr_array(matrix)
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    return rows


def _with_values(matrix: Any, values: np.ndarray) -> Any:
    return scipy.sparse.csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def _pieces(matrix: Any) -> list[tuple[slice, Any]]:
    """Runs of rows, sharing the matrix's memory."""
    rows = matrix.shape[0]
    pieces = []
    for start, stop in spans(rows, max(1, rows * PIECE_VALUES // max(matrix.nnz, 1))):
        piece = scipy.sparse.csr_array((stop - start, matrix.shape[1]), dtype=matrix.dtype)
        stored = slice(matrix.indptr[start], matrix.indptr[stop])
        # The constructor would copy a slice of a much larger array.
        piece.data, piece.indices = matrix.data[stored], matrix.indices[stored]
        piece.indptr = matrix.indptr[start : stop + 1] - matrix.indptr[start]
        pieces.append((slice(start, stop), piece))
    return pieces


@dataclass(frozen=True)
class _Split:
    """A float64 sparse matrix, and its crowded columns again as a dense one."""

    pieces: list[tuple[slice, Any]]
    crowded: np.ndarray
    dense: np.ndarray

    def times(self, matrix: np.ndarray) -> np.ndarray:
        """The product of the uncrowded columns with `matrix`."""
        matrix = np.ascontiguousarray(np.where(self.crowded[:, None], 0.0, matrix))
        return np.concatenate(list(HOST.each(lambda piece: piece[1] @ matrix, self.pieces)))

    def transposed_times(self, matrix: np.ndarray) -> np.ndarray:
        parts = HOST.each(lambda piece: piece[1].T @ matrix[piece[0]], self.pieces)
        return merge_in_order(add_all, parts)


@dataclass(frozen=True, eq=False)
class SparseSource(StreamedSource):
    def _read(self, start: int, stop: int) -> Block:
        others = take_rows(self.data._replace(x=None), start, stop)
        dense = others._replace(x=self.data.x[start:stop].toarray())
        return to_device(dense, self.backend, self.dtype)

    def _x_transposed(self) -> Any:
        return canonical(self.data.x.T)

    @property
    def stored_values(self) -> float:
        return float(self.data.x.nnz) if self._is_plain else super().stored_values

    @cached_property
    def _is_plain(self) -> bool:
        """Whether the stored values can be used as they are. If not, dense blocks cope."""
        return (
            self.reading.units is None
            and not (self.reading.drop_missing or self.reading.join_y)
            and bool(np.isfinite(self.data.x.data).all())
        )

    @cached_property
    def _matrix(self) -> Any:
        return _with_values(self.data.x, np.asarray(self.data.x.data, dtype=np.float64))

    def _host(self, array: Any) -> Any:
        rows = int(self.rows)
        return tree_map(lambda a: np.asarray(to_numpy(a[..., :rows, :]), np.float64), array)

    def _to_backend(self, array: np.ndarray) -> Array:
        return move(array, self.backend, self.backend.wide if array.dtype.kind == "f" else None)

    @cached_property
    def _weights(self) -> np.ndarray:
        weights = self._host(self.data.weights)
        return np.ones((int(self.rows), 1)) if weights is None else np.asarray(weights)

    @cached_property
    def _split(self) -> _Split:
        matrix, weights = self._matrix, self._weights
        pieces = _pieces(matrix)

        def stored_weight(piece: tuple[slice, Any]) -> Any:
            return _with_values(piece[1], np.ones(piece[1].nnz)).T @ weights[piece[0]]

        crowded = (
            merge_in_order(add_all, HOST.each(stored_weight, pieces))[:, 0] > weights.sum() / 2
        )
        dense = matrix[:, np.flatnonzero(crowded)].toarray() if crowded.any() else weights[:, :0]
        return _Split(pieces, crowded, dense)

    def sums(self, center: bool, gram: bool) -> Sums:
        density = self.data.x.nnz / (self.rows * self.columns)
        if not self._is_plain or (gram and density > SPARSE_GRAM_DENSITY):
            return super().sums(center, gram)
        with HOST.scope():
            return tree_map(self._to_backend, self._sparse_sums(center, gram))

    def _sparse_sums(self, center: bool, gram: bool) -> Sums:
        split, weights, y = self._split, self._weights, self._host(self.data.y)
        crowded, width = split.crowded, split.dense.shape[1]
        # One extra column, so that the dense block is never empty.
        dense = np.concatenate([split.dense, weights * 0] + ([] if y is None else [y]), axis=1)
        dense = np.where(weights == 0, 0.0, dense)
        known = block_sums(Block(dense, None, weights), center, False)
        dense = dense - known.x.mean.high - known.x.mean.low

        def squared(piece: tuple[slice, Any]) -> Any:
            return _with_values(piece[1], piece[1].data ** 2).T @ weights[piece[0]]

        mean = split.transposed_times(weights).T / nonzero(known.weight) * center
        squares = merge_in_order(add_all, HOST.each(squared, split.pieces)).T
        x = Columns(Pair(mean, np.zeros_like(mean)), squares - known.weight * mean * mean)
        for whole, part in zip((*x.mean, x.squares), (*known.x.mean, known.x.squares), strict=True):
            whole[:, crowded] = part[:, :width]

        def products(columns: np.ndarray) -> Array:
            """The centred x, transposed, times centred and weighted `columns`."""
            result = split.transposed_times(columns) - mean.T * columns.sum(axis=0)
            result[crowded] = dense[:, :width].T @ columns
            return result

        xx = xy = y_columns = None
        if y is not None:
            y_columns = tree_map(lambda row: row[:, width + 1 :], known.x)
            xy = products(weights * dense[:, width + 1 :])
        if gram:
            rows = self._matrix.multiply(np.sqrt(weights)).tocsr()
            xx = (rows.T @ rows).toarray() - known.weight * (mean.T * mean)
            xx[:, crowded] = beside = products(weights * dense[:, :width])
            xx[crowded] = beside.T
            xx = np.tril(xx) + np.tril(xx, -1).T
        return Sums(known.tally, known.weight, known.log_weight, x, y_columns, xx, xy)

    def magnitudes(self) -> Block:
        weights = self._weights
        if not self._is_plain or not (weights > 0).all():
            return super().magnitudes()
        largest = np.zeros(self.columns)
        np.maximum.at(largest, self._matrix.indices, np.abs(self._matrix.data))
        others = tree_map(
            lambda array: np.abs(self._host(array)).max(axis=0, keepdims=True),
            (self.data.y, self.data.weights),
        )
        return tree_map(self._to_backend, Block(largest[None], *others))

    def _centred(self, standard: Standard) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """Functions for the products of the standardised x, and of its transpose."""
        split = self._split
        standard = tree_map(lambda array: np.asarray(to_numpy(array), np.float64), standard)
        crowded = tree_map(lambda row: row[:, split.crowded], standard._replace(multiplier=None))
        dense = standardised(split.dense, crowded)
        mean = np.zeros((1, self.columns)) if standard.mean is None else standard.mean
        mean = np.where(split.crowded, 0.0, mean)
        multiplier = 1.0 if standard.multiplier is None else standard.multiplier.T

        def times(matrix: np.ndarray) -> Any:
            matrix = matrix * multiplier
            return split.times(matrix) + (dense @ matrix[split.crowded] - mean @ matrix)

        def transposed_times(matrix: np.ndarray) -> Any:
            result = split.transposed_times(matrix) - mean.T * matrix.sum(axis=0)
            result[split.crowded] = dense.T @ matrix
            return result * multiplier

        return times, transposed_times

    def project(self, mean: Array, matrix: Array, offset: Array) -> Array:
        if not self._is_plain or matrix.ndim > 2:
            return super().project(mean, matrix, offset)
        times = self._centred(Standard(None, mean, None, None))[0]
        return move(times(to_numpy(matrix)), self.backend, matrix.dtype) + offset

    def implicit_gram(
        self, standard: Standard, wide: bool, finely: bool
    ) -> Callable[[Array], Array] | None:
        if not self._is_plain:
            return None
        times, transposed_times = self._centred(standard)
        weights = self._weights

        def apply(vectors: Array) -> Array:
            columns = np.ascontiguousarray(to_numpy(vectors).T)
            if wide:
                image = root_weighted(
                    times(transposed_times(root_weighted(columns, weights))), weights
                )
            else:
                image = transposed_times(weights * times(columns))
            return self._to_backend(image.T)

        return apply
