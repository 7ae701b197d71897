"""SciPy sparse matrices as a source: sparse arithmetic where it pays, else dense slabs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from eigenfit._engine.backend import (
    HOST,
    Array,
    cached_property,
    leaves,
    move,
    take_rows,
    to_numpy,
    tree_map,
)
from eigenfit._engine.linalg.matrices import beside, largest
from eigenfit._engine.primitives.blocks import Block, Projection, Standardisation
from eigenfit._engine.primitives.sums import Sums

from .base import Source, SparseRows, to_device
from .sparse_matrix import SparseMatrix, StandardisedSparse, canonical
from .streamed import StreamedSource

# A sparse product does a multiplication some hundred times slower than BLAS, so it forms a Gram
# matrix faster than dense blocks do only below about this density.
SPARSE_GRAM_DENSITY = 0.04


def _on_host(arrays: Any) -> Any:
    return tree_map(lambda array: np.asarray(to_numpy(array[..., :, :]), np.float64), arrays)


@dataclass(frozen=True, eq=False)
class SparseSource(StreamedSource):
    can_relay = False
    reading_cost = 0

    @property
    def slab_values(self) -> int:
        """No reading waits on a disk, so a slab need only be a few blocks."""
        return super().slab_values // 8

    def _read(self, start: int, stop: int) -> Block:
        others = take_rows(self.data[1:], start, stop)
        dense = Block(self._x[start:stop].toarray(), *others)
        return to_device(dense, self.backend, self.dtype)

    def _x_transposed(self) -> Any:
        return canonical(self._x.T)

    @cached_property
    def _is_plain(self) -> bool:
        """Whether the stored values can be used as they are. If not, dense slabs cope."""
        return self.reading.only_casts and bool(np.isfinite(self._x.data).all())

    @cached_property
    def _matrix(self) -> SparseMatrix:
        return SparseMatrix(self._x, _on_host(self.data.weights))

    def _to_backend(self, array: Array) -> Array:
        dtype = self.backend.widest_float if array.dtype.kind == "f" else None
        return move(array, self.backend, dtype)

    def without_x(self) -> Source:
        if not self._is_plain:
            return self
        others = tree_map(lambda array: array[..., :, :], self.data[1:])
        nothing = Block(HOST.full((int(self.rows), 0), 0.0), *others)
        return self._like(to_device(nothing, self.backend, self.dtype))

    @property
    def stored_values(self) -> float:
        return float(self._x.nnz) if self._is_plain else super().stored_values

    def sums(self, gram: bool) -> Sums:
        too_dense = self._x.nnz > SPARSE_GRAM_DENSITY * self.rows * self.columns
        if not self._is_plain or (gram and too_dense):
            return super().sums(gram)
        with HOST.scope():
            return tree_map(self._to_backend, self._matrix.sums(_on_host(self.data.y), gram))

    def magnitudes(self) -> Array:
        if not (self._is_plain and self._matrix.weights.all()):
            return super().magnitudes()
        others = abs(beside(*leaves(_on_host(self.data.y)), self._matrix.weights))
        return self._to_backend(beside(self._matrix.magnitudes(), largest(others, -2)))

    def project(self, projection: Projection) -> Array:
        if not self._is_plain or projection.matrix.ndim > 2:
            return super().project(projection)
        how, matrix, offset = _on_host(projection)
        product = StandardisedSparse(self._matrix, how).times(matrix)
        product = product + (0.0 if offset is None else offset)
        return move(product, self.backend, projection.matrix.dtype)

    def sparse_rows(self, how: Standardisation) -> SparseRows | None:
        if not self._is_plain:
            return None
        z = StandardisedSparse(self._matrix, _on_host(how))
        roots = np.sqrt(z.weights)

        def from_backend(product: Callable[[np.ndarray], Any]) -> Callable[[Array], Array]:
            return lambda columns: self._to_backend(
                product(np.ascontiguousarray(to_numpy(columns)))
            )

        products = (lambda v: roots * z.times(v), lambda u: z.transposed_times(roots * u))
        return SparseRows(*map(from_backend, (*products, z.gram_times)))
