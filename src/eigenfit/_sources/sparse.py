"""SciPy sparse matrices as a source: sparse arithmetic where it pays, else dense slabs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from .._backend import HOST, Array, move, take_rows, to_numpy, tree_map
from .._kernels.blocks import Block
from .._kernels.standardise import Standard
from .._kernels.sums import Sums
from .sparse_matrix import SparseMatrix, canonical
from .streamed import StreamedSource, to_device

T = TypeVar("T")

# A sparse product does a multiplication some hundred times slower than BLAS, so it forms a Gram
# matrix faster than dense blocks do only below about this density.
SPARSE_GRAM_DENSITY = 0.04


def _on_host(arrays: T) -> T:
    return tree_map(lambda array: np.asarray(to_numpy(array[..., :, :]), np.float64), arrays)


@dataclass(frozen=True, eq=False)
class SparseSource(StreamedSource):
    def _read(self, start: int, stop: int) -> Block:
        others = take_rows(self.data._replace(x=None), start, stop)
        dense = others._replace(x=self.data.x[start:stop].toarray())
        return to_device(dense, self.backend, self.dtype)

    def _x_transposed(self) -> Any:
        return canonical(self.data.x.T)

    @cached_property
    def _is_plain(self) -> bool:
        """Whether the stored values can be used as they are. If not, dense slabs cope."""
        reading = self.reading
        changes = reading.units is not None or reading.drop_missing or reading.join_y
        return not changes and bool(np.isfinite(self.data.x.data).all())

    @cached_property
    def _matrix(self) -> SparseMatrix:
        return SparseMatrix(self.data.x, _on_host(self.data.weights))

    def _to_backend(self, array: np.ndarray) -> Array:
        return move(array, self.backend, self.backend.wide if array.dtype.kind == "f" else None)

    @property
    def stored_values(self) -> float:
        return float(self.data.x.nnz) if self._is_plain else super().stored_values

    def sums(self, gram: bool) -> Sums:
        too_dense = self.data.x.nnz > SPARSE_GRAM_DENSITY * self.rows * self.columns
        if not self._is_plain or (gram and too_dense):
            return super().sums(gram)
        with HOST.scope():
            return tree_map(self._to_backend, self._matrix.sums(_on_host(self.data.y), gram))

    def magnitudes(self) -> Block:
        if not (self._is_plain and self._matrix.weights.all()):
            return super().magnitudes()
        others = _on_host((self.data.y, self.data.weights))
        others = tree_map(lambda array: np.abs(array).max(axis=0, keepdims=True), others)
        return tree_map(self._to_backend, Block(self._matrix.magnitudes(), *others))

    def project(self, mean: Array, matrix: Array, offset: Array) -> Array:
        if not self._is_plain or matrix.ndim > 2:
            return super().project(mean, matrix, offset)
        times = self._matrix.products(Standard(None, _on_host(mean), None, None))[0]
        return move(times(_on_host(matrix)), self.backend, matrix.dtype) + offset

    def implicit_gram(
        self, standard: Standard, wide: bool, finely: bool
    ) -> Callable[[Array], Array] | None:
        if not self._is_plain:
            return None
        times, transposed_times = self._matrix.products(_on_host(standard))
        weights = self._matrix.weights
        roots = np.sqrt(weights)

        def apply(vectors: Array) -> Array:
            columns = np.ascontiguousarray(to_numpy(vectors).T)
            if wide:
                image = roots * times(transposed_times(roots * columns))
            else:
                image = transposed_times(weights * times(columns))
            return self._to_backend(image.T)

        return apply
