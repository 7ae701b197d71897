"""What the Array API standard lacks, with defaults written in the standard alone."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar

import array_api_compat
import numpy as np

from .trees import Array, DType, T, leaves, merge_in_order, spans, take_rows, tree_map

# Fewer rows than this and merging a block's summary costs as much as making it.
MIN_BLOCK_ROWS = 64
# The same for a tile, whose summary is merged by plain addition.
MIN_TILE_ROWS = 8
# Stands in for the host's memory where the system does not report it.
AMPLE_MEMORY = 2**40


class LoopState(Protocol):
    """A tuple of arrays that says which members of its batch need another trip."""

    @property
    def pending(self) -> Array: ...


State = TypeVar("State", bound=LoopState)


class _Once(NamedTuple):
    value: Any
    pending: Array


def _round_rows(rows: int) -> int:
    """Round down to a multiple of the runs that kernels sum over, to leave them no remainder."""
    return rows - rows % next((run for run in (256, 64) if rows >= 4 * run), 1)


@cache
def _has_float64(xp: Any, device: Any) -> bool:
    return "float64" in xp.__array_namespace_info__().dtypes(device=device)


@cache
def _accelerator_block_values(backend: "Backend") -> int:
    """A 32nd of the memory leaves room for temporaries, and 1 GB hides the kernels' launches."""
    return min(backend.memory() // (32 * 8), 2**27)


@dataclass(frozen=True)
class Backend:
    """One array library on one device. Any conforming library works through these defaults."""

    xp: Any
    device: Any = None

    compiles: ClassVar[bool] = False
    """Whether each new shape costs a compilation."""
    symmetric_gram: ClassVar[bool] = False
    """Whether `a.mT @ a` is symmetric to the last bit."""
    max_eigh_order: ClassVar[float] = math.inf
    float64_remedy: ClassVar[str] = "use a device that has float64"

    @classmethod
    def of(cls, array: Array) -> Self:
        """The backend that holds `array`."""
        return cls(array_api_compat.array_namespace(array), array.device)

    @classmethod
    def default(cls) -> Self:
        """The backend on its library's default device; raises if it cannot run."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        return str(self.xp.__name__).removeprefix("array_api_compat.").partition(".")[0]

    def devices(self) -> list[str]:
        return [str(device) for device in self.xp.__array_namespace_info__().devices()]

    @property
    def accelerator(self) -> bool:
        """Whether the device is apart from the host, with its own memory."""
        return False

    @property
    def wide(self) -> DType:
        """The widest float that the device has."""
        return self.xp.float64 if _has_float64(self.xp, self.device) else self.xp.float32

    def enable_float64(self) -> None:
        """For programs such as the demo. The library itself never changes this setting."""

    def memory(self) -> int:
        """The device's total memory in bytes."""
        if not hasattr(os, "sysconf"):
            return AMPLE_MEMORY
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

    # Moving and making arrays

    def check_input(self, array: Array, name: str) -> None:
        """Refuse an array that this library can hold but eigenfit cannot use."""

    def from_numpy(self, array: np.ndarray, dtype: DType = None) -> Array:
        return self.xp.asarray(array, dtype=dtype, device=self.device)

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.from_dlpack(array)

    def compact(self, array: Array) -> Array:
        """`array` in row-major order without gaps, the one layout that every library imports."""
        return self.xp.reshape(self.xp.reshape(array, (-1,), copy=True), array.shape)

    def cast(self, array: Array, dtype: DType) -> Array:
        return array if array.dtype == dtype else self.xp.astype(array, dtype)

    def full(self, shape: tuple[int, ...], value: float, dtype: DType = None) -> Array:
        return self.xp.full(shape, value, dtype=dtype, device=self.device)

    def eye(self, order: int, dtype: DType) -> Array:
        return self.xp.eye(order, dtype=dtype, device=self.device)

    def arange(self, stop: int) -> Array:
        return self.xp.arange(stop, device=self.device)

    def wait(self, array: Array) -> None:
        """Return once `array` has been computed."""

    # Linear algebra

    def matmul(self, a: Array, b: Array) -> Array:
        return a @ b

    def subtract_row(self, values: Array, row: Array) -> Array:
        return values - row

    def column_squares(self, values: Array) -> Array:
        """The sum of squares of each column, as a row."""
        return self.xp.sum(values * values, axis=-2, keepdims=True)

    def cholesky(self, matrix: Array) -> Array:
        """The lower factor. Never raises: failure gives arbitrary values, so check them."""
        try:
            return self.xp.linalg.cholesky(matrix)
        except np.linalg.LinAlgError:
            if math.prod(matrix.shape[:-2]) == 1:
                return self.xp.zeros_like(matrix)
        # One bad member fails the whole call, so halve the batch until it is alone.
        stack = self.xp.reshape(matrix, (-1, *matrix.shape[-2:]))
        half = stack.shape[0] // 2
        factors = [self.cholesky(stack[:half, ...]), self.cholesky(stack[half:, ...])]
        return self.xp.reshape(self.xp.concat(factors, axis=0), matrix.shape)

    def invert_upper(self, upper: Array) -> Array:
        """The inverse of an upper triangular matrix with no zero on its diagonal."""
        return self.xp.linalg.inv(upper)

    def qr_factor(self, matrix: Array) -> Array:
        """R of the reduced QR decomposition."""
        return self.xp.linalg.qr(matrix)[1]

    def eigh(self, matrix: Array) -> tuple[Array, Array]:
        values, vectors = self.xp.linalg.eigh(matrix)
        return values, vectors

    # Control flow and transformations

    def scope(self) -> AbstractContextManager[object]:
        """Select the device and full precision, and put everything back afterwards."""
        # Bad values are found by inspecting results, so NumPy's warnings would only be noise.
        return np.errstate(all="ignore")

    def run(self, kernel: Callable[..., T], *args: Any) -> T:
        """Call `kernel`, compiled if the library compiles. Non-arrays are constants."""
        return kernel(*args)

    def barrier(self, tree: T) -> T:
        """Hide values from a compiler that would simplify away their rounding."""
        return tree

    def is_concrete(self, array: Array) -> bool:
        """Whether the values can be read now, as they cannot under tracing."""
        return True

    def surely(self, condition: Array) -> bool:
        """Whether `condition` is known to hold somewhere. Waits for the device."""
        return self.is_concrete(condition) and bool(self.xp.any(condition))

    def maybe(self, condition: Array) -> bool:
        """Whether `condition` holds somewhere or cannot be read. Waits for the device."""
        return not self.is_concrete(condition) or bool(self.xp.any(condition))

    def select(self, chosen: Array, new: T, old: T) -> T:
        """Take `new` for the chosen members of a batch and `old` for the others."""
        if chosen.ndim == 0:
            return new

        def pick(a: Array, b: Array) -> Array:
            return self.xp.where(chosen[(..., *[None] * (a.ndim - chosen.ndim))], a, b)

        return tree_map(pick, new, old)

    def loop(self, trip: Callable[[State], State], state: State) -> State:
        """Repeat `trip` while any member is pending; the others keep their state."""
        while self.surely(state.pending):
            state = self.select(state.pending, trip(state), state)
        return state

    def when(self, needed: Array, compute: Callable[[], T], otherwise: T) -> T:
        """A loop of zero or one trips: unlike a branch, it is skipped under vmap too."""

        def trip(state: _Once) -> _Once:
            return _Once(compute(), self.xp.zeros_like(needed))

        value: T = self.loop(trip, _Once(otherwise, needed)).value
        return value

    def implicit(self, solve: Callable[[Any], T], nearby: Callable[..., T], data: Any) -> T:
        """`solve(data)`, differentiated as `nearby(solution, data, moved_data)` is."""
        return solve(data)

    @classmethod
    def register_result(cls, kind: type, arrays: Sequence[str], static: Sequence[str]) -> None:
        """Teach the library's transformations to look inside a result class."""

    # Loops over blocks of rows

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
        """Whether operations run one at a time through a CPU's cache."""
        return not (self.accelerator or self.compiles)

    def block_rows(self, block: Any, min_rows: int = 0) -> int:
        width = sum(math.prod(a.shape[:-2]) * a.shape[-1] for a in leaves(block))
        rows = max(self.block_values // max(width, 1), min_rows, MIN_BLOCK_ROWS)
        return _round_rows(rows)

    def each(self, task: Callable[[Any], T], items: Sequence[Any]) -> Iterable[T]:
        """Yield `task(item)` in order, using several cores if the library does not."""
        return map(task, items)

    def sharing_cores(self) -> AbstractContextManager[object]:
        """Wrap many short calls of `each`, so the library's own threads stay out of their way."""
        return nullcontext()

    def one_core(self) -> AbstractContextManager[object]:
        """Wrap a task that a scheduler already runs beside others."""
        return nullcontext()

    def fold(
        self, kernel: Callable[..., T], merge: Callable[[T, T], T], data: Any, *args: Any, rows: int
    ) -> T:
        """Merge `kernel(block, *args)` over blocks of `rows` rows."""
        pieces = spans(next(leaves(data)).shape[-2], rows)
        return merge_in_order(merge, (kernel(take_rows(data, *span), *args) for span in pieces))

    def fold_tiles(
        self,
        kernel: Callable[..., T],
        merge: Callable[[T, T], T],
        block: Any,
        *args: Any,
        min_rows: int,
    ) -> T:
        """`kernel(block, *args)` for a light kernel, in still smaller pieces if a cache gains."""
        *batch, length, width = next(leaves(block)).shape
        rows = max(self.block_values // math.prod(batch, start=width), min_rows, MIN_TILE_ROWS)
        if not self.tiles or length < 2 * rows:
            return kernel(block, *args)
        return self.fold(kernel, merge, block, *args, rows=_round_rows(rows))

    def map_rows(self, kernel: Callable[..., Array], data: Any, *args: Any) -> Array:
        """Stack `kernel(block, *args)` over blocks."""
        pieces = spans(next(leaves(data)).shape[-2], self.block_rows(data))
        parts = list(self.each(lambda span: kernel(take_rows(data, *span), *args), pieces))
        return self.stack_rows(parts)

    def map_batch(self, solve: Callable[[Any], T], data: Any) -> T:
        """`solve(data)`, perhaps a slice of the first batch axis at a time."""
        return solve(data)

    def stack_rows(self, parts: Sequence[Array]) -> Array:
        return parts[0] if len(parts) == 1 else self.xp.concat(parts, axis=-2)
