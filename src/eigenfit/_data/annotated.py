"""AnnData, and sparse matrices that are too large to hold: on disk, or as Dask's chunks."""

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from eigenfit._engine.sources.streamed import SLAB_VALUES


def is_anndata(data: Any) -> bool:
    return "anndata" in sys.modules and isinstance(data, sys.modules["anndata"].AnnData)


def is_backed_sparse(data: Any) -> bool:
    return hasattr(data, "to_memory") and getattr(data, "format", None) in ("csr", "csc")


@dataclass(frozen=True)
class StoredColumns:
    """Some columns of a matrix on disk, sparse or not, as a dense stored array."""

    stored: Any
    columns: np.ndarray
    chunks = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.stored.shape[0], len(self.columns)

    @property
    def dtype(self) -> np.dtype:
        dtype: np.dtype = self.stored.dtype
        return dtype

    def __getitem__(self, key: tuple[slice, slice]) -> np.ndarray:
        start, stop, _ = key[0].indices(self.shape[0])
        columns = self.columns[key[1]]
        # The stored rows may be far wider than those that are wanted.
        step = max(SLAB_VALUES // self.stored.shape[1], 1)
        parts = []
        for first in range(start, max(stop, start + 1), step):
            part = self.stored[first : min(first + step, stop)][:, columns]
            parts.append(part.toarray() if hasattr(part, "toarray") else part)
        return np.concatenate(parts)


def with_columns(matrix: Any, columns: np.ndarray | None) -> Any:
    """The matrix of an AnnData, or some of its columns, still on disk if it was and can be."""
    if is_backed_sparse(matrix):
        # Each slab of rows from CSC, or of columns from CSR, would read the whole file.
        n = matrix.shape[0]
        p = matrix.shape[1] if columns is None else len(columns)
        if matrix.format == "csr" and n >= p:
            return StoredColumns(matrix, np.arange(p) if columns is None else columns)
        matrix = matrix.to_memory()
    if columns is None:
        return matrix
    is_stored = hasattr(matrix, "chunks") and not hasattr(matrix, "dask")
    return StoredColumns(matrix, columns) if is_stored else matrix[:, columns]


def _dense(chunk: Any) -> Any:
    return chunk.toarray()


def _by_rows(chunk: Any) -> Any:
    return chunk.tocsr()


def in_dense_slabs(data: Any) -> Any:
    """A Dask array with sparse chunks, each made dense a slab at a time when it is needed."""
    rows = data.chunks[0]
    width = max(data.chunks[1])
    if not any(map(math.isnan, rows)):
        step = max(SLAB_VALUES // width, 1)
        cuts = tuple(min(step, n - i) for n in rows for i in range(0, max(n, 1), step))
        data = data.map_blocks(_by_rows, meta=_by_rows(data._meta)).rechunk({0: cuts})
    return data.map_blocks(_dense, meta=_dense(data._meta))
