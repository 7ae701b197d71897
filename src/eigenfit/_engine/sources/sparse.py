"""Sparse matrices as a source: sparse arithmetic where it pays, else dense slabs."""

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
    tree_map,
)
from eigenfit._engine.linalg.matrices import beside, largest
from eigenfit._engine.primitives.blocks import (
    Block,
    Projection,
    Standardisation,
    add_all,
    row_weights,
)
from eigenfit._engine.primitives.sums import Sums, tally_of

from .base import Source, SparseRows, to_device
from .sparse_matrix import SparseMatrix, StandardisedSparse
from .stored import HostSparse
from .streamed import StreamedSource

# A sparse product is made whole, in a few copies. On a GPU one of more blocks is made in slabs.
RESULT_BLOCKS = 2


@dataclass(frozen=True, eq=False)
class SparseSource(StreamedSource):
    can_relay = False
    reading_cost = 0

    @property
    def slab_values(self) -> int:
        """No reading waits on a disk, so a slab need only be a few blocks."""
        return super().slab_values // 8

    def _read(self, start: int, stop: int) -> Block:
        dense = Block(self._x.dense_rows(start, stop), *take_rows(self.data[1:], start, stop))
        return to_device(dense, self.backend, self.dtype)

    def _x_transposed(self) -> Any:
        return self._x.transposed()

    @cached_property
    def _is_plain(self) -> bool:
        """Whether the stored values can be used as they are. If not, dense slabs cope."""
        xp = self._x.backend.xp
        only_drops = self.reading._replace(drop_missing=False).only_casts
        return only_drops and bool(xp.all(xp.isfinite(self._x.values)))

    @cached_property
    def _matrix(self) -> SparseMatrix:
        if self.reading.drop_missing:
            weights = self.without_x().widened().gather(row_weights)
            return SparseMatrix(self._x, self._beside_x(weights))
        return SparseMatrix(self._x, self._beside_x(self.data.weights))

    def _beside_x(self, arrays: Any) -> Any:
        return tree_map(lambda array: move(array[..., :, :], self._x.backend, np.float64), arrays)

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
        return float(self._x.values.size) if self._is_plain else super().stored_values

    def sums(self, gram: bool) -> Sums:
        if not self._is_plain or (gram and not self._x.has_sparse_gram):
            return super().sums(gram)
        with self._x.backend.scope():
            sums = tree_map(self._to_backend, self._matrix.sums(self._beside_x(self.data.y), gram))
        if not self.reading.drop_missing:
            return sums
        # The matrix takes a dropped row for one of zero weight.
        return sums._replace(tally=self.without_x().reduce(tally_of, add_all)[0])

    def magnitudes(self) -> Array:
        if not (isinstance(self._x, HostSparse) and self._is_plain):
            return super().magnitudes()
        matrix = self._x.matrix
        is_read = self._matrix.weights != 0
        values = abs(matrix.data) * np.repeat(is_read[:, 0], np.diff(matrix.indptr))
        own: Any = np.zeros((1, self.columns))
        np.maximum.at(own[0], matrix.indices, values)
        others = abs(beside(*leaves(self._beside_x(self.data.y)), self._matrix.weights))
        return self._to_backend(beside(own, largest(HOST.xp.where(is_read, others, 0.0), -2)))

    def project(self, projection: Projection) -> Array:
        *batch, _, width = projection.matrix.shape
        is_large = self.rows * width > RESULT_BLOCKS * self.backend.block_values
        if not self._is_plain or batch or (is_large and self.backend.accelerator):
            return super().project(projection)
        how, matrix, offset = self._beside_x(projection)
        product = StandardisedSparse(self._matrix, how).times(matrix)
        product = product + (0.0 if offset is None else offset)
        return move(product, self.backend, projection.matrix.dtype)

    def sparse_rows(self, how: Standardisation) -> SparseRows | None:
        if not self._is_plain:
            return None
        z = StandardisedSparse(self._matrix, self._beside_x(how))
        roots = z.weights**0.5

        def from_backend(product: Callable[[Any], Any]) -> Callable[[Array], Array]:
            compact = self._x.backend.compact
            return lambda columns: self._to_backend(product(compact(self._beside_x(columns))))

        products = (lambda v: roots * z.times(v), lambda u: z.transposed_times(roots * u))
        return SparseRows(*map(from_backend, (*products, z.gram_times)))
