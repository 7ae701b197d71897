"""Cutting rows into blocks and tiles, and sharing them among cores.

A source yields blocks, which may go to different threads. A primitive may cut its block into tiles
that fit a cache, and takes those in turn.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

from .control import ControlFlow
from .devices import Devices
from .trees import Call, leaves, merge_in_order, spans, take_rows
from .types import Array, T

# With fewer rows than these, merging the results costs as much as making them.
MIN_BLOCK_ROWS, MIN_TILE_ROWS = 64, 8
# Tiles in a block, for a primitive that makes its own.
TILES_PER_BLOCK = 10


def _width(data: Any) -> int:
    return max(1, sum([math.prod(a.shape[:-2]) * a.shape[-1] for a in leaves(data)]))


def _round_rows(rows: int) -> int:
    """Round down to a multiple of the runs that kernels sum over, to leave them no remainder."""
    return rows - rows % next((run for run in (256, 64) if rows >= 4 * run), 1)


@cache
def _accelerator_block_values(backend: Devices) -> int:
    """A 32nd of the memory leaves room for temporaries, and 1 GB hides the kernels' launches."""
    return min(backend.memory() // (32 * 8), 2**27)


class Scheduling(ControlFlow):
    @property
    def block_values(self) -> int:
        """How many values a block should hold: enough to keep the device busy."""
        if self.accelerator:
            return _accelerator_block_values(self)
        # A compiled block is made in one sweep and need only fit the cache; an eager one must
        # also pay for starting each operation.
        return 2**18 if self.compiles else 2**19

    @property
    def tiles(self) -> bool:
        """Whether operations run one at a time through a CPU's cache, so that tiles pay."""
        return not (self.accelerator or self.compiles)

    def block_rows(self, data: Any, min_rows: int = 0) -> int:
        return _round_rows(max(self.block_values // _width(data), min_rows, MIN_BLOCK_ROWS))

    def tiled_rows(self, data: Any) -> int:
        """The least rows for a block that will be cut into tiles, and so need not fit the cache."""
        return TILES_PER_BLOCK * self.block_values // _width(data) if self.tiles else 0

    def each(self, task: Callable[[Any], T], items: Sequence[Any]) -> Iterable[T]:
        """Yield `task(item)` in order, using several cores if the library does not."""
        return map(task, items)

    def sharing_cores(self) -> AbstractContextManager[object]:
        """Wrap many short calls of `each`, so the library's own threads stay out of their way."""
        return nullcontext()

    def one_core(self) -> AbstractContextManager[object]:
        """Wrap a task that a scheduler already runs beside others."""
        return nullcontext()

    def reduce_blocks(self, call: Call[T], merge: Callable[[T, T], T], data: Any, rows: int) -> T:
        """Merge `call(block)` over blocks of `rows` rows."""
        length = leaves(data)[0].shape[-2]
        if length <= rows:
            return call(data)
        return merge_in_order(merge, (call(take_rows(data, *span)) for span in spans(length, rows)))

    def reduce_tiles(
        self, call: Call[T], merge: Callable[[T, T], T], block: Any, min_rows: int
    ) -> T:
        """`call(block)`, merged over tiles if a cache gains by them."""
        *batch, length, width = block[0].shape
        rows = max(self.block_values // math.prod(batch, start=width), min_rows, MIN_TILE_ROWS)
        if length < 2 * rows or not self.tiles:
            return call(block)
        return self.reduce_blocks(call, merge, block, _round_rows(rows))

    def map_blocks(self, call: Call[Array], data: Any) -> Array:
        """Stack `call(block)` over blocks."""
        blocks = spans(leaves(data)[0].shape[-2], self.block_rows(data))
        return self.stack_rows(list(self.each(lambda span: call(take_rows(data, *span)), blocks)))

    def map_batch(self, solve: Callable[[Any], T], data: Any) -> T:
        """`solve(data)`, perhaps a slice of the first batch axis at a time."""
        return solve(data)

    def stack_rows(self, parts: Sequence[Array]) -> Array:
        return parts[0] if len(parts) == 1 else self.xp.concat(parts, axis=-2)
