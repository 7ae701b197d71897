"""A backend: what the Array API standard lacks, with defaults written in the standard alone."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar, cast

import array_api_compat
import numpy as np

from .kernels import STANDARD
from .memory import host_memory
from .trees import Call, leaves, merge_in_order, spans, take_rows, tree_map
from .types import Array, DType, LinearMap, Namespace, Native, P, T

FLOAT32_BITS = 24
# With fewer rows than these, merging the results costs as much as making them.
MIN_BLOCK_ROWS = 64
MIN_TILE_ROWS = 8
# On an accelerator, a block this small beside the memory leaves room for temporaries, and one of
# 1 GB hides the kernels' launches.
BLOCKS_IN_MEMORY = 64
MAX_BLOCK_VALUES = 2**27
# Tiles in a block, for a primitive that makes its own.
TILES_PER_BLOCK = 10
# cuSOLVER's eigensolver has been reported to fail above about this order, on about twice this many
# matrices at once, and under JAX on more values than this.
MAX_CUSOLVER_ORDER = 25_000
MAX_BATCHED_EIGH = 2**14
MAX_EIGH_VALUES = 2**28 - 1
NUMPY_TYPES = ("float64", "float32", "int64", "int32", "int8", "bool")


# During a visit: the backend that the call came from, and that its results go back to.
VISITED = ContextVar["Backend | None"]("visited", default=None)


class Visit(NamedTuple):
    """How to make a call on other terms than its arrays came in."""

    home: "Backend"
    context: AbstractContextManager[object]
    enter: Callable[[Native], Native]
    leave: Callable[[Native], Native]
    """These change each array of the arguments, and of the result."""
    is_on_host: bool
    leave_fit: Callable[[int, Native], Native] | None = None
    """In place of `leave`, for the arrays of a fit or a summary with so many batch axes."""


@cache
def _has_float64(xp: Namespace, device: Any) -> bool:
    return "float64" in xp.__array_namespace_info__().dtypes(device=device)


def is_bfloat16(dtype: np.dtype) -> bool:
    """NumPy has it only as a type that JAX and others add."""
    return dtype.kind == "V" and dtype.name == "bfloat16"


def without_bfloat16(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if is_bfloat16(array.dtype) else array


class LoopState(Protocol):
    """A tuple of arrays that says which members of its batch need another trip."""

    @property
    def pending(self) -> Array: ...


State = TypeVar("State", bound=LoopState)


class _Once(NamedTuple):
    value: Any
    pending: Array


def _width(data: Any) -> int:
    return max(1, sum([math.prod(a.shape[:-2]) * a.shape[-1] for a in leaves(data)]))


def _round_rows(rows: int) -> int:
    """Round down to a multiple of the runs that kernels sum over, to leave them no remainder."""
    return rows - rows % next((run for run in (256, 64) if rows >= 4 * run), 1)


@dataclass(frozen=True)
class Backend:
    """One array library on one device. Any conforming library works through the defaults."""

    xp: Namespace
    device: Any = None

    float64_remedy: ClassVar[str] = "use a device that has float64"
    flushes_subnormals: ClassVar[bool] = False
    """Whether float32 arithmetic takes subnormal values for zero, though `cast` keeps them."""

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
    def device_name(self) -> str:
        return "the host"

    def on_fastest_device(self) -> Self:
        """For programs such as the benchmark, in a library whose default device may be the CPU."""
        return self

    @property
    def accelerator(self) -> bool:
        """Whether the device is apart from the host, with its own memory."""
        return False

    @property
    def widest_float(self) -> DType:
        """The widest float that the device has."""
        return self.xp.float64 if _has_float64(self.xp, self.device) else self.xp.float32

    @property
    def has_float64(self) -> bool:
        return bool(self.widest_float == self.xp.float64)

    def float_of(self, significand_bits: int) -> DType:
        return self.xp.float32 if significand_bits == FLOAT32_BITS else self.xp.float64

    def enable_float64(self) -> None:
        """For programs such as the demo. The library itself never changes this setting."""

    def memory(self) -> int:
        """The most that this process may use on the device, in bytes."""
        return host_memory()

    def free_memory(self) -> int:
        """The same less what arrays and a pass hold, where the library counts that."""
        return self.memory()

    def release_memory(self) -> None:
        """Hand back what the library has cached on the device, for another library to use."""

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError)

    @classmethod
    def visit(cls, arrays: list[Array], values: int) -> Visit | None:
        """For a call on these arrays of this library, whose largest input has so many `values`."""
        return None

    @classmethod
    def needed_values(cls, error: Exception) -> bool:
        """Whether `error` is this library's refusal to show values that it is tracing."""
        return False

    def accepted(self, array: Array, name: str) -> Array:
        """The user's array, unless this library can hold it but eigenfit cannot use it."""
        return array

    def on_device(self, device: Any) -> Self:
        """The same library on another of its devices."""
        return self.of(self.xp.zeros(1, device=device))

    def put(self, array: Array) -> Native:
        """An array of this library, on this backend's device."""
        return array_api_compat.to_device(array, self.device)

    def from_numpy(self, array: np.ndarray, dtype: DType = None) -> Array:
        return self.xp.asarray(without_bfloat16(array), dtype=dtype, device=self.device)

    def from_scipy(self, matrix: Any) -> Any:
        """A sparse matrix as this library would hold it, or as it is if eigenfit reads no such."""
        return matrix

    def to_numpy(self, array: Native) -> np.ndarray:
        return np.from_dlpack(array)

    def all_to_numpy(self, arrays: list[Native]) -> list[np.ndarray]:
        return [self.to_numpy(array) for array in arrays]

    def numpy_type(self, dtype: Any) -> np.dtype:
        return np.dtype(next(name for name in NUMPY_TYPES if dtype == getattr(self.xp, name)))

    def compact(self, array: Array) -> Array:
        """`array` in row-major order without gaps, the one layout that every library imports."""
        return self.xp.reshape(self.xp.reshape(array, (-1,), copy=True), array.shape)

    def cast(self, array: Array, dtype: DType) -> Array:
        return array if array.dtype == dtype else self.xp.astype(array, dtype)

    @property
    def _new_on(self) -> Any:
        return self.device

    def full(self, shape: tuple[int, ...], value: float, dtype: DType = None) -> Array:
        return self.xp.full(shape, value, dtype=dtype, device=self._new_on)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return self.xp.empty(shape, dtype=dtype, device=self._new_on)

    def eye(self, order: int, dtype: DType) -> Array:
        return self.xp.eye(order, dtype=dtype, device=self._new_on)

    def arange(self, stop: int) -> Array:
        return self.xp.arange(stop, device=self._new_on)

    def wait(self, array: Array) -> None:
        """Return once `array` has been computed."""

    def scope(self) -> AbstractContextManager[object]:
        """Select the device and full precision, and put everything back afterwards."""
        # Bad values are found by inspecting results, so NumPy's warnings would only be noise.
        return np.errstate(all="ignore")

    # Control flow and derivatives, which also work where values are traced and cannot be read

    compiles: ClassVar[bool] = False
    """Whether each new shape costs a compilation."""

    def run(self, kernel: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `kernel`, compiled if the library compiles. Non-arrays are constants."""
        return kernel(*args, **kwargs)

    def barrier(self, tree: T) -> T:
        """Hide values from a compiler that would simplify away their rounding."""
        return tree

    def constant(self, array: Array) -> Array:
        """`array`, with no derivative."""
        return array

    def tracks(self, array: Array) -> bool:
        """Whether a gradient is being recorded for `array`, and a trip to the host would lose it.

        A library that traces hides the values instead: see `is_concrete`.
        """
        return False

    def refusing_gradient(self, value: Array, origins: Any, what: str) -> Array:
        """`value`, which came from `origins` by way of the host and so has no derivative."""
        return value

    @classmethod
    def refuse_derivative(cls, array: Array, message: str) -> None:
        """Raise the `message` if a trace asks for a derivative by `array`, now or later."""

    def is_concrete(self, array: Array) -> bool:
        """Whether the values can be read now, as they cannot under tracing."""
        return True

    def is_differentiable(self, tree: Any) -> bool:
        """Whether a gradient may be asked of what is computed from these arrays now."""
        return any(self.tracks(array) or not self.is_concrete(array) for array in leaves(tree))

    def known_any(self, condition: Array) -> bool:
        """Whether `condition` is known to hold somewhere. Waits for the device."""
        return self.is_concrete(condition) and bool(self.xp.any(condition))

    def possibly_any(self, condition: Array) -> bool:
        """Whether `condition` holds somewhere or cannot be read. Waits for the device."""
        return not self.is_concrete(condition) or bool(self.xp.any(condition))

    def _advance(self, trip: Callable[[State], State], state: State) -> State:
        """One trip, whose result is taken only for the members that are pending."""
        chosen = state.pending

        def pick(a: Array, b: Array) -> Array:
            return self.xp.where(chosen[(..., *[None] * (a.ndim - chosen.ndim))], a, b)

        return tree_map(pick, trip(state), state) if chosen.ndim else trip(state)

    def without_padding(self, matrix: Array, rows: int) -> Array:
        """Its first `rows`, if the rest are zeros. A compiler gets them all, for fewer shapes."""
        return matrix if self.compiles else matrix[..., :rows, :]

    def with_rows(self, matrix: Native, start: int, rows: Array) -> Native:
        """`matrix` with these `rows` from `start` on. It may be changed in place."""
        matrix[..., start : start + rows.shape[-2], :] = rows
        return matrix

    def loop(self, trip: Callable[[State], State], state: State) -> State:
        """Repeat `trip` while any member is pending; the others keep their state."""
        while self.known_any(state.pending):
            state = self._advance(trip, state)
        return state

    def when(self, needed: Array, compute: Callable[[], T], otherwise: T) -> T:
        """A loop of zero or one trips: unlike a branch, it is skipped under vmap too."""

        def trip(state: _Once) -> _Once:
            return _Once(compute(), self.xp.zeros_like(needed))

        value: T = self.loop(trip, _Once(otherwise, needed)).value
        return value

    def implicit(self, solve: Callable[[Any], T], linearised: Callable[..., T], data: Any) -> T:
        """`solve(data)`, with the derivative of `linearised(solution, data, moved_data)`."""
        return solve(data)

    def linear_solve(self, operator: LinearMap, inverse: LinearMap, right: Array) -> Array:
        """`inverse.times(right)`, differentiated through the symmetric `operator` alone."""
        return inverse.times(right)

    def reseeded(
        self, arrays: T, backward: Callable[[T], T], forward: Callable[[T], T] = lambda same: same
    ) -> T:
        """A tuple of `arrays`, whose gradients a backward pass replaces by `backward(gradients)`.

        Likewise a forward pass their tangents. `forward` keeps each entry or makes it NaN, and may
        spoil the values.
        """
        return arrays

    def refuse_if(self, condition: Array, message: str) -> None:
        """In a backward pass, raise if `condition` is known to hold somewhere."""
        if self.known_any(condition):
            raise RuntimeError(message)

    @classmethod
    def register_result(cls, kind: type) -> None:
        """Teach the library's transformations to look inside a result class."""

    # Linear algebra that libraries do differently, or faster than the standard can say

    symmetric_gram: ClassVar[bool] = False
    """Whether `a.mT @ a` is symmetric to the last bit."""

    @property
    def max_eigh_order(self) -> float:
        return MAX_CUSOLVER_ORDER if self.accelerator else math.inf

    @property
    def float32_product_error(self) -> float:
        """Of the user's own products. On a GPU they may keep only ten bits of each factor."""
        return 2.0**-10 if self.accelerator else 0.0

    def leading_bit(self, positive: Array, eps: float) -> Array:
        """From the gap to the next float, because `2 ** n` is not exact on every device."""
        return (self.xp.nextafter(positive, positive + positive) - positive) / eps

    def matmul(self, a: Array, b: Array) -> Array:
        return a @ b

    def wide_product(self, rows: Array, matrix: Array) -> Array:
        """`rows @ matrix` in their own type. It and its gradients are worked out in float64."""
        wide = self.xp.float64
        return self.cast(self.cast(rows, wide) @ self.cast(matrix, wide), rows.dtype)

    def change_product(self, new: Array, old: Array, factor: Array, is_left: bool) -> Array:
        """`new - old` times a `factor`, on either side. They differ only in derivative."""
        return factor @ (new - old) if is_left else (new - old) @ factor

    def own_product(self, rows: Array) -> Array:
        """`rows.mT @ rows`."""
        return rows.mT @ rows

    def diagonal(self, matrix: Array) -> Array:
        return self.xp.linalg.diagonal(matrix)

    def at_least(self, array: Array, floor: float) -> Array:
        return self.xp.where(array < floor, floor, array)

    def at_most(self, array: Array, ceiling: float) -> Array:
        return self.xp.where(array > ceiling, ceiling, array)

    def concat(self, arrays: tuple[Array, ...], axis: int) -> Array:
        return self.xp.concat(arrays, axis=axis)

    def pad_rows(self, matrix: Array, rows: int) -> Array:
        """`matrix` with zeros below it, up to `rows` rows."""
        *batch, length, width = matrix.shape
        zeros = self.full((*batch, rows - length, width), 0.0, matrix.dtype)
        return self.concat((matrix, zeros), -2)

    def subtract_row(self, values: Array, row: Array) -> Array:
        return values - row

    def row_squares(self, values: Array) -> Array:
        """The sum of squares of each row, as a column."""
        return self.xp.sum(values * values, axis=-1, keepdims=True)

    def column_squares(self, values: Array) -> Array:
        """The sum of squares of each column, as a row."""
        return self.xp.sum(values * values, axis=-2, keepdims=True)

    def positive_tally(self, values: Array) -> tuple[Array, Array]:
        """For each matrix: how many values are above zero, and the sum of their logarithms."""
        xp = self.xp
        whole = {"axis": (-2, -1), "keepdims": True}
        logarithms = xp.log(xp.where(values == 0, 1.0, values))
        return xp.sum(xp.astype(values > 0, xp.int32), **whole), xp.sum(logarithms, **whole)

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

    def invert_factor(self, upper: Array) -> Array:
        """The same for any matrix's upper triangle; meaningless, but no error, if it has none."""
        xp = self.xp
        index = self.arange(upper.shape[-1])
        upper = xp.where(xp.isfinite(upper) & (index[:, None] <= index), upper, 0.0)
        return self.invert_upper(xp.where((upper == 0) & (index[:, None] == index), 1.0, upper))

    def inverse_cholesky(self, matrix: Array) -> Array:
        """R⁻¹, where `matrix` = Rᵀ R. It must be checked unless `matrix` is surely definite."""
        return self.invert_factor(self.cholesky(matrix).mT)

    def qr(self, matrix: Array) -> tuple[Array, Array]:
        return self.xp.linalg.qr(matrix)

    def qr_factor(self, matrix: Array) -> Array:
        """R of the reduced QR decomposition."""
        return self.qr(matrix)[1]

    def gram_schmidt_factor(self, matrix: Array) -> Array:
        """The same for a whole batch of tall matrices at once.

        Modified Gram-Schmidt gives an R as accurate as Householder's (Björck and Paige 1992).
        """
        xp = self.xp
        order = matrix.shape[-1]
        rows = []
        index = self.arange(order)
        for j in range(order):
            column = matrix[..., j : j + 1]
            # Dividing by the largest entry keeps the squares in range.
            size = xp.max(xp.abs(column), axis=-2, keepdims=True)
            column = column / xp.where(size == 0, 1.0, size)
            unit = column / xp.sqrt(self.at_least(self.column_squares(column), 1.0))
            rows.append(xp.where(index >= j, self.matmul(unit.mT, matrix), 0.0))
            matrix = matrix - unit * rows[-1]
        return xp.concat(rows, axis=-2)

    def svd(self, matrix: Array) -> tuple[Array, Array, Array]:
        return self.xp.linalg.svd(matrix, full_matrices=False)

    def eigh(self, matrix: Array) -> tuple[Array, Array]:
        """On an accelerator, a large batch is taken in parts."""
        xp = self.xp
        *batch, _, order = matrix.shape
        members = math.prod(batch)
        if not self.accelerator or members <= (step := self._eigh_members(order)):
            return self._eigh(matrix)
        stack = xp.reshape(matrix, (members, order, order))
        parts = [self._eigh(stack[start:stop, ...]) for start, stop in spans(members, step)]
        values, vectors = (xp.concat(part, axis=0) for part in zip(*parts, strict=True))
        return xp.reshape(values, matrix.shape[:-1]), xp.reshape(vectors, matrix.shape)

    def _eigh_members(self, order: int) -> int:
        return max(1, min(MAX_BATCHED_EIGH, MAX_EIGH_VALUES // max(order, 1) ** 2))

    def _eigh(self, matrix: Array) -> tuple[Array, Array]:
        return self.xp.linalg.eigh(matrix)

    # Blocks of rows, which may go to different threads, and their tiles, which fit a cache

    @property
    def block_values(self) -> int:
        """How many values a block should hold: enough to keep the device busy."""
        if self.accelerator:
            return min(self.memory() // (8 * BLOCKS_IN_MEMORY), MAX_BLOCK_VALUES)
        # A compiled block is made in one sweep and need only fit the cache; an eager one must
        # also pay for starting each operation.
        return 2**18 if self.compiles else 2**19

    @property
    def tiles(self) -> bool:
        """Whether operations run one at a time through a CPU's cache, so that tiles pay."""
        return not (self.accelerator or self.compiles)

    def block_rows(self, data: Any, min_rows: int = 0) -> int:
        # A few rows of wide data may be all that an accelerator has room to copy.
        fewest = 1 if self.accelerator else MIN_BLOCK_ROWS
        return _round_rows(max(self.block_values // _width(data), min_rows, fewest))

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

    def row_shards(self, array: Array) -> int:
        """Into how many equal parts its rows may be split among devices."""
        return 1

    def map_blocks(self, call: Call[Array], data: Any) -> Array:
        """Stack `call(block)` over blocks."""
        rows = leaves(data)[0].shape[-2]
        blocks = spans(rows, self.block_rows(data))
        parts = self.each(lambda span: call(take_rows(data, *span)), blocks)
        return self.joined_in_turn(parts, rows)

    def counting_members(self, solve: Callable[[int, Any], T], data: Any) -> T:
        """`solve(count, data)`, with how many problems a transformation passes off as this one."""
        return solve(1, data)

    def map_batch(self, solve: Callable[[Any], T], data: Any) -> T:
        """`solve(data)`, perhaps a slice of the first batch axis at a time."""
        return solve(data)

    def stack_rows(self, parts: Sequence[Array]) -> Array:
        return parts[0] if len(parts) == 1 else self.xp.concat(parts, axis=-2)

    def joined_in_turn(self, parts: Iterable[Array], rows: int) -> Array:
        """The same for parts with so many `rows` in all. A GPU never holds them twice over."""
        if not self.accelerator or self.compiles:
            return self.stack_rows(list(parts))
        whole: Any = None
        start = 0
        for part in parts:
            *batch, length, width = part.shape
            if length == rows:
                return part
            whole = self.empty((*batch, rows, width), part.dtype) if whole is None else whole
            whole = self.with_rows(whole, start, part)
            start += length
        return cast(Array, whole)

    # What a device leaves to the host

    @property
    def relays(self) -> bool:
        """Whether small matrices are better worked on by the host.

        That is so where every operation is a launch, and every decision a wait.
        """
        return self.accelerator and not self.compiles and self.widest_float == self.xp.float64

    @property
    def relays_passes(self) -> bool:
        """Whether a whole solver may be put on the host, leaving only its passes here."""
        return self.relays

    # Compiled kernels

    def replacement(self, primitive: str) -> Callable[..., Any] | None:
        """A faster version of the function of this name in `primitives`, if there is one.

        It takes the same arguments, and may return `NotImplemented` to leave a case to the default.
        """
        return None

    @property
    def kernels(self) -> str:
        """Which compiled kernels stand in for the primitives."""
        return STANDARD

    @property
    def has_kernels(self) -> bool:
        """Whether they are the host's, which read the rows in place for every primitive."""
        return self.kernels != STANDARD

    @property
    def widens_freely(self) -> bool:
        """Whether a pass over float32 data costs no more in float64."""
        return self.has_kernels
