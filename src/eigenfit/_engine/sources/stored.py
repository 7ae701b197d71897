"""The stored values of a sparse matrix, in compressed rows: SciPy's on the host, or on a GPU."""

from dataclasses import dataclass
from itertools import chain
from typing import Any, Self, TypeAlias

import numpy as np
import scipy.sparse
from array_api_compat import is_array_api_obj

from eigenfit._engine.backend import (
    HOST,
    Backend,
    DType,
    Native,
    backend_of,
    cached_property,
    merge_in_order,
    move,
    spans,
    to_numpy,
)
from eigenfit._engine.linalg.precision import widened
from eigenfit._engine.linalg.products import SHORT_RUN
from eigenfit._engine.primitives.blocks import Block, add_all, times
from eigenfit._engine.primitives.labels import Segments, segment_sums
from eigenfit._engine.primitives.sparse import STORED_PER_TILE, Tile, row_tiles, sparse_products

# A sparse product does a multiplication some hundred times slower than BLAS, so it forms a Gram
# matrix faster than dense blocks do only below about this density.
SPARSE_GRAM_DENSITY = 0.04
GRAMS_AT_ONCE = 2
# A device holds the matrix, its transpose, and for a while the sorting that makes that.
DEVICE_BYTES_PER_VALUE = 64


def _with_values(matrix: Any, values: np.ndarray) -> Any:
    return scipy.sparse.csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def _float_type(dtype: DType) -> DType:
    # float32 values are widened as they are read, since a copy would double the memory.
    return np.float32 if dtype == np.float32 else np.float64


@dataclass(frozen=True, eq=False)
class HostSparse:
    matrix: Any
    """In compressed rows, without duplicate entries."""
    backend = HOST

    @classmethod
    def of(cls, matrix: Any) -> Self:
        """The caller's is left as it was."""
        rows = scipy.sparse.csr_array(matrix)
        if not rows.has_canonical_format:
            rows = rows.copy()
            rows.sum_duplicates()
        rows = _with_values(rows, np.asarray(rows.data, _float_type(rows.dtype)))
        if max(rows.nnz, *rows.shape) <= np.iinfo(np.int32).max:
            # SciPy keeps 64-bit indices if it was given them, and every product would read them.
            rows.indices = np.asarray(rows.indices, np.int32)
            rows.indptr = np.asarray(rows.indptr, np.int32)
        return cls(rows)

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[0], self.matrix.shape[1]

    @property
    def values(self) -> Native:
        return self.matrix.data

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def has_sparse_gram(self) -> bool:
        return bool(self.matrix.nnz <= SPARSE_GRAM_DENSITY * self.shape[0] * self.shape[1])

    def transposed(self) -> Self:
        return self.of(self.matrix.T)

    def dense_rows(self, start: int, stop: int) -> Native:
        return self.matrix[start:stop].toarray()

    def dense_columns(self, places: Native) -> Native:
        return self.matrix[:, places].astype(np.float64).toarray()

    def without_columns(self, is_emptied: np.ndarray) -> Self:
        return self.of(self.matrix.multiply(~is_emptied))

    def _tiles(self, longest: float) -> list[Tile]:
        """So short that a column with this many values has no more than a run of them in each."""
        return row_tiles(self.matrix, max(longest / SHORT_RUN, self.matrix.nnz / STORED_PER_TILE))

    def transposed_times(self, matrix: Native, power: int = 1, longest: float = 0) -> Native:
        """The stored values to a `power`, transposed, times `matrix`."""

        def product(tile: Tile) -> Any:
            rows, part = tile
            values = np.asarray(part.data, np.float64)
            return _with_values(part, values if power == 1 else values**power).T @ matrix[rows]

        return merge_in_order(add_all, HOST.each(product, self._tiles(longest)))

    def products(self, scores: Native, right: Native, weights: Native, back: bool) -> Any:
        return sparse_products(scores, self.matrix, right, weights, back)

    def gram(self, weights: Native, longest: float) -> Native:
        """The uncentred, weighted products of the columns."""

        def product(tile: Tile) -> Any:
            rows, part = tile
            roots = np.repeat(np.sqrt(weights[rows, 0]), np.diff(part.indptr))
            weighted = _with_values(part, part.data * roots)
            return (weighted.T @ weighted).toarray()

        # Each product is as large as the result, so only a few are held at once.
        tiles = self._tiles(longest)
        runs = (tiles[start:stop] for start, stop in spans(len(tiles), GRAMS_AT_ONCE))
        return merge_in_order(add_all, chain.from_iterable(HOST.each(product, run) for run in runs))


@dataclass(frozen=True, eq=False)
class DeviceSparse:
    """Both its products gather rows and scatter nothing, so every run gives the same bits."""

    by_rows: Segments
    shape: tuple[int, int]
    # Such a device multiplies dense slabs in less time.
    has_sparse_gram = False

    @property
    def backend(self) -> Backend:
        return backend_of(self.values)

    @property
    def values(self) -> Native:
        return self.by_rows.factors

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @cached_property
    def _by_columns(self) -> Segments:
        backend = self.backend
        edges, order, _ = Segments.by_label(self.by_rows.picks, self.shape[1])
        rows = backend.xp.searchsorted(self.by_rows.edges, order, side="right") - 1
        return Segments(edges, backend.cast(rows, self.by_rows.edges.dtype), self.values[order])

    def transposed(self) -> "DeviceSparse":
        other = DeviceSparse(self._by_columns, self.shape[::-1])
        vars(other)["_by_columns"] = self.by_rows
        return other

    def dense_rows(self, start: int, stop: int) -> Native:
        backend = self.backend
        edges, picks, _ = self.by_rows
        first, last = to_numpy(edges[start : stop + 1 : max(stop - start, 1)])[[0, -1]].tolist()
        rows = backend.xp.searchsorted(edges, first + backend.arange(last - first), side="right")
        dense: Native = backend.full((stop - start, self.shape[1]), 0.0, self.dtype)
        dense[rows - (start + 1), picks[first:last]] = self.values[first:last]
        return dense

    def dense_columns(self, places: Native) -> Native:
        backend = self.backend
        if not places.shape[0]:
            return backend.empty((self.shape[0], 0), backend.widest_float)
        is_picked = backend.arange(self.shape[1])[:, None] == places
        return segment_sums(Block(backend.cast(is_picked, backend.widest_float)), self.by_rows)

    def without_columns(self, is_emptied: np.ndarray) -> "DeviceSparse":
        is_kept: Native = self.backend.from_numpy(~is_emptied)
        values = self.values * is_kept[self.by_rows.picks]
        return DeviceSparse(self.by_rows._replace(factors=values), self.shape)

    def transposed_times(self, matrix: Native, power: int = 1, longest: float = 0) -> Native:
        segments = self._by_columns
        if power != 1:
            assert segments.factors is not None
            segments = segments._replace(factors=widened(segments.factors) ** power)
        return segment_sums(Block(self.backend.compact(matrix)), segments)

    def products(self, scores: Native, right: Native, weights: Native, back: bool) -> Any:
        """As `sparse_products`."""
        if right is not None:
            own = segment_sums(Block(self.backend.compact(right)), self.by_rows)
            scores = times(scores + own, weights)
        return scores, self.transposed_times(scores) if back else None


Stored: TypeAlias = HostSparse | DeviceSparse


def stored_for(matrix: Any, backend: Backend) -> Stored:
    """A SciPy matrix or a GPU's like it: on the backend's device, if that has kernels and room."""
    home = backend_of(matrix.data) if is_array_api_obj(getattr(matrix, "data", None)) else HOST
    has_kernels = backend.replacement(segment_sums.__name__) is not None
    is_wanted = has_kernels and DEVICE_BYTES_PER_VALUE * matrix.nnz <= backend.memory()
    is_compressed = home is not HOST and matrix.format in ("csr", "csc")
    if not (is_wanted and is_compressed and matrix.nnz and matrix.has_canonical_format):
        on_host = HostSparse.of(matrix if home is HOST else matrix.get())
        if not (is_wanted and matrix.nnz):
            return on_host
        matrix = on_host.matrix
    values = move(matrix.data, backend, _float_type(matrix.dtype))
    segments = Segments(move(matrix.indptr, backend), move(matrix.indices, backend), values)
    if matrix.format == "csc":
        return DeviceSparse(segments, matrix.shape[::-1]).transposed()
    return DeviceSparse(segments, matrix.shape)
