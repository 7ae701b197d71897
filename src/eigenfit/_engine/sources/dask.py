"""Dask arrays: each chunk is folded where it lives, and the summaries merge in a tree."""

import math
import uuid
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import dask
import dask.array as da
import numpy as np

from eigenfit._engine.backend import (
    Array,
    Backend,
    Call,
    DType,
    T,
    leaves,
    merge_in_order,
    to_numpy,
    tree_map,
)
from eigenfit._engine.primitives.blocks import Block, Standardisation

from .base import Source, gather_in_memory, reduce_in_memory, to_device
from .streamed import SLAB_VALUES

# Summaries merged by one task: few tasks, yet little memory held while they wait.
MERGED_AT_ONCE = 8


def _rows_unknown(array: Any) -> bool:
    return bool(math.isnan(array.shape[-2]))


def _sized(array: Any) -> Any:
    return array.copy().compute_chunk_sizes() if _rows_unknown(array) else array


def _in_row_chunks(array: Any, rows: Any) -> Any:
    """`array` cut only between rows, into the chunks `rows`."""
    chunks = (*[-1] * (array.ndim - 2), rows, -1)
    if not isinstance(array, da.Array):
        return da.from_array(to_numpy(array), chunks=chunks, name=False)
    if _rows_unknown(array):
        return array.rechunk({axis: -1 for axis in range(array.ndim) if axis != array.ndim - 2})
    return array.rechunk(chunks)


def in_row_blocks(data: Block) -> Block:
    """Chunk all the arrays alike, in whole rows, computing their sizes only if it must."""
    arrays = leaves(data)
    if all(isinstance(a, da.Array) and _rows_unknown(a) for a in arrays) and (
        len({array.numblocks[-2] for array in arrays}) == 1
    ):
        return tree_map(lambda array: _in_row_chunks(array, None), data)
    data = tree_map(_sized, data)
    lengths = sorted({array.shape[-2] for array in leaves(data)})
    if len(lengths) > 1:
        raise ValueError(f"The arrays have {lengths} rows. They need one row for each sample.")
    lead: Any = next(array for array in leaves(data) if isinstance(array, da.Array))
    rows = lead.chunks[-2]
    width = math.prod(data.x.shape[:-2]) * data.x.shape[-1]
    chunk = math.prod(getattr(data.x, "chunksize", ()))
    if max(rows) * width > max(SLAB_VALUES, chunk):
        # Joining a row of chunks would make a block too large for a worker.
        rows = max(1, SLAB_VALUES // width)
    return tree_map(lambda array: _in_row_chunks(array, rows), data)


def _distinct(chunk: Any) -> np.ndarray:
    labels = to_numpy(chunk)
    return np.unique(labels[labels == labels])


def _chunk_codes(chunk: Any, distinct: np.ndarray) -> np.ndarray:
    labels = to_numpy(chunk)
    return np.where(labels != labels, -1, np.searchsorted(distinct, labels))


def encode_lazily(labels: Any) -> tuple[Any, int]:
    """Lazy codes on the host for labels in any library, and the number of distinct ones."""
    parts = dask.compute(*map(dask.delayed(_distinct), labels.to_delayed().ravel()))
    distinct = np.unique(np.concatenate(parts))
    meta = np.empty((0,) * labels.ndim, np.intp)
    return labels.map_blocks(_chunk_codes, distinct=distinct, meta=meta), len(distinct)


@dataclass(frozen=True)
class _ChunkTask:
    """Runs on a worker: `action` on one chunk of each array."""

    layout: Block
    backend: Backend
    dtype: DType
    action: Callable[[Block], Any]
    if_empty: Any

    def __call__(self, *chunks: Array) -> Any:
        lengths = sorted({chunk.shape[-2] for chunk in chunks})
        if len(lengths) > 1:
            raise ValueError(
                f"Corresponding chunks have {lengths} rows. Filter all the arrays with the same "
                "mask, or call compute_chunk_sizes() on them."
            )
        if lengths == [0]:
            return self.if_empty
        block = tree_map(lambda position: chunks[position], self.layout)
        with self.backend.scope(), self.backend.one_core():
            return self.action(to_device(block, self.backend, self.dtype))


def merge_summaries(action: Callable[..., T], *parts: T | None) -> T | None:
    present = [part for part in parts if part is not None]
    return action(present) if present else None


def _merge(backend: Backend, merge: Callable[[T, T], T], parts: list[T]) -> T:
    with backend.scope():
        return merge_in_order(merge, parts)


def _compiled_merge(backend: Backend, merge: Callable[[T, T], T], a: T, b: T) -> T:
    merged: T = backend.run(merge, a, b)
    return merged


def _on_slab(task: Callable[[Source], T], as_source: Callable[[Block], Source], block: Block) -> T:
    return task(as_source(block))


@dataclass(frozen=True, eq=False)
class DaskSource(Source):
    progress: bool = False
    is_lazy = True
    can_relay = False
    reading_cost = 4

    def _over_chunks(self, action: Callable[[Block], Any], if_empty: Any, **output: Any) -> Any:
        arrays = leaves(self.data)
        positions = iter(range(len(arrays)))
        layout = tree_map(lambda _: next(positions), self.data)
        task = _ChunkTask(layout, self.backend, self.dtype, action, if_empty)
        return da.map_blocks(task, *arrays, name=f"eigenfit-{uuid.uuid4().hex}", **output)

    def _per_chunk(self, action: Callable[[Block], Any]) -> list[Any]:
        """The delayed result for each chunk, which is `None` if the chunk is empty."""
        meta = np.empty((0,) * self.data.x.ndim, dtype=object)
        return list(self._over_chunks(action, None, meta=meta).to_delayed().ravel())

    def _compute(self, lazy: Any) -> Any:
        bar: Any = nullcontext()
        if self.progress:
            from tqdm.dask import TqdmCallback

            bar = TqdmCallback(desc="eigenfit pass")
        with bar:
            return lazy.compute()

    def _reduce(self, call: Call[T], merge: Callable[[T, T], T], min_rows: int) -> T:
        parts = self._per_chunk(partial(reduce_in_memory, self.backend, call, merge, min_rows))
        merged: T = self._merged(parts, partial(_compiled_merge, self.backend, merge))
        return merged

    def _reduce_slabs(self, task: Callable[[Source], T], merge: Callable[[T, T], T]) -> T:
        parts = self._per_chunk(partial(_on_slab, task, self._like))
        return self._merged(parts, merge)

    def _merged(self, parts: list[Any], merge: Callable[[T, T], T]) -> T:
        merge_task = partial(dask.delayed(merge_summaries), partial(_merge, self.backend, merge))
        while len(parts) > 1:
            parts = [
                merge_task(*parts[i : i + MERGED_AT_ONCE])
                for i in range(0, len(parts), MERGED_AT_ONCE)
            ]
        result: T | None = self._compute(parts[0])
        if result is None:
            raise ValueError("x has no rows. Check the filter that made it.")
        return result

    def _map(self, call: Call[Array], width: int) -> Any:
        empty = self.backend.full((*self.batch, 0, width), 0.0, self.reading.dtype)
        chunks = (*self._x.chunks[:-1], (width,))
        action = partial(gather_in_memory, self.backend, call)
        return self._over_chunks(action, empty, chunks=chunks, meta=empty)

    def _gather(self, call: Call[Array]) -> Array:
        parts = self._compute(
            dask.delayed(self._per_chunk(partial(gather_in_memory, self.backend, call)))
        )
        return self.backend.stack_rows([part for part in parts if part is not None])

    def transposed(self, how: Standardisation) -> Self:
        source = super().transposed(how)
        return replace(source, data=in_row_blocks(source.data))

    def with_columns(self, **columns: Any) -> Self:
        return replace(self, data=in_row_blocks(self.data._replace(**columns)))

    def _rows_at(self, rows: np.ndarray | None) -> Block:
        data = self.data if rows is None else tree_map(lambda a: a[rows], self.sized().data)
        loaded = self._compute(dask.delayed(list(data)))
        return to_device(Block(*loaded), self.backend, self.dtype)

    def _x_transposed(self) -> Any:
        return self._x.swapaxes(-1, -2)

    def sized(self) -> Self:
        return replace(self, data=tree_map(_sized, self.data))
