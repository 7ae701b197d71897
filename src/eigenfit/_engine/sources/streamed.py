"""Data that reaches the device a slab at a time: from disk, or from the host to a GPU."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from eigenfit._engine.backend import to_numpy
from eigenfit._engine.backend.trees import Call, merge_in_order, spans, take_rows, tree_map
from eigenfit._engine.backend.types import Array, DType, T
from eigenfit._engine.primitives.blocks import Block
from eigenfit._engine.primitives.sums import gram_rows

from .base import Source, gather_in_memory, reduce_in_memory, rows_at, to_device

# 64 MB of float64: long enough to keep every core busy between reads.
SLAB_VALUES = 2**23
# A slab grows this far to cover a whole stored chunk, which it would otherwise decode repeatedly.
MAX_SLAB_GROWTH = 2
# A slab that is summarised on its own has at least this many rows for each column.
SLAB_ROWS = 4
# Padded slabs have this many rows times a power of the growth. Padding costs at most that factor
# in arithmetic on one slab, which is far less than compiling for another length.
MIN_PADDED_ROWS = 256
PADDING_GROWTH = 4


@dataclass(frozen=True)
class DiskArray:
    """A stored array seen as (..., rows, columns). Slicing its rows is what reads it."""

    stored: Any
    axes: tuple[int | None, int | None]
    """The stored axes of the rows and the columns; `None` is a new axis of length one."""
    columns: slice = field(default_factory=lambda: slice(None))
    """Those of the stored columns that are seen."""

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.stored.shape
        batch = shape[: -sum(axis is not None for axis in self.axes)]
        rows, columns = (1 if axis is None else shape[axis] for axis in self.axes)
        return (*batch, rows, len(range(columns)[self.columns]))

    @property
    def dtype(self) -> DType:
        return self.stored.dtype

    @property
    def mT(self) -> "DiskArray":
        return DiskArray(self.stored, (self.axes[1], self.axes[0]))

    @property
    def chunk_rows(self) -> int:
        chunks = getattr(self.stored, "chunks", None)
        return 1 if not chunks or self.axes[0] is None else int(chunks[self.axes[0]])

    def __getitem__(self, key: tuple[Any, slice, slice]) -> np.ndarray:
        index = [slice(None)] * len(self.stored.shape)
        if self.axes[0] is not None:
            index[self.axes[0]] = key[1]
        if self.axes[1] is not None:
            index[self.axes[1]] = self.columns
        values = np.asarray(self.stored[tuple(index)])
        if None in self.axes:
            return np.expand_dims(values, self.axes.index(None) - 2)
        return values if self.axes == (-2, -1) else values.mT


@dataclass(frozen=True, eq=False)
class StreamedSource(Source):
    progress: bool = False
    reading_cost = 4

    @property
    def slab_values(self) -> int:
        return SLAB_VALUES

    def some_responses(self, which: slice) -> Self:
        if isinstance(self.data.y, DiskArray):
            return self.with_data(y=replace(self.data.y, columns=which))
        return super().some_responses(which)

    def with_columns(self, **columns: Any) -> Self:
        return self.with_data(**columns)

    def _reduce_slabs(self, task: Callable[[Source], T], merge: Callable[[T, T], T]) -> T:
        parts = self._over_slabs(lambda block: task(self._like(block)), SLAB_ROWS * self.columns)
        return merge_in_order(merge, parts)

    def _rows_at(self, rows: np.ndarray | None) -> Block:
        parts = []
        for start, stop in spans(int(self.rows), self._slab_rows(0)):
            own = None if rows is None else rows[slice(*rows.searchsorted([start, stop]))] - start
            if own is None or own.size:
                parts.append(rows_at(self._read(start, stop), own, self.backend))
        return tree_map(lambda *pieces: self.backend.stack_rows(pieces), *parts)

    def _slab_rows(self, min_rows: int) -> int:
        width = math.prod(self.batch) * self.data.x.shape[-1]
        block = self.backend.block_values
        values = block if self.backend.accelerator else max(self.slab_values, block)
        rows = max(values // width, min_rows, 1)
        chunk: int = getattr(self.data.x, "chunk_rows", 1)
        return max(rows - rows % chunk, chunk) if chunk <= MAX_SLAB_GROWTH * rows else rows

    def _read(self, start: int, stop: int) -> Block:
        return to_device(take_rows(self.data, start, stop), self.backend, self.dtype)

    def _over_slabs(self, task: Callable[[Block], T], min_rows: int = 0) -> Iterator[T]:
        slabs: Iterable[tuple[int, int]] = spans(int(self.rows), self._slab_rows(min_rows))
        if self.progress:
            from tqdm.auto import tqdm

            slabs = tqdm(slabs, desc="eigenfit pass", unit="block")
        return (task(self._read(start, stop)) for start, stop in slabs)

    def _reduce(self, call: Call[T], merge: Callable[[T, T], T], min_rows: int) -> T:
        on_slab = partial(reduce_in_memory, self.backend, call, merge, min_rows)
        parts = self._over_slabs(on_slab, min_rows)
        return merge_in_order(lambda a, b: self.backend.run(merge, a, b), parts)

    def _gather(self, call: Call[Array]) -> Array:
        parts = self._over_slabs(partial(gather_in_memory, self.backend, call))
        return self.backend.joined_in_turn(parts, int(self.rows))


@dataclass(frozen=True, eq=False)
class PaddedSource(StreamedSource):
    """Host data in slabs of a few lengths only, for a backend that compiles for each shape.

    The padding has zero weight.
    """

    def _slab_rows(self, min_rows: int) -> int:
        most = max(self.backend.block_rows(self.data, gram_rows(self.columns)), MIN_PADDED_ROWS)
        rows = MIN_PADDED_ROWS if self.columns <= MIN_PADDED_ROWS else 1
        while rows < min(self.rows, most):
            rows *= PADDING_GROWTH
        return rows

    def _read(self, start: int, stop: int) -> Block:
        block: Any = take_rows(self.data, start, stop)
        if block.weights is None:
            block = block._replace(weights=np.ones((*self.batch, stop - start, 1)))
        padding = [(0, 0)] * len(self.batch) + [(0, self._slab_rows(0) - stop + start), (0, 0)]
        padded = tree_map(lambda array: np.pad(to_numpy(array), padding), block)
        return to_device(padded, self.backend, self.dtype)
