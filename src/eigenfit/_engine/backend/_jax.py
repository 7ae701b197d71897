"""JAX: compiled kernels, traceable loops, implicit derivatives and sharded rows."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, fields
from functools import cache, partial
from typing import Any, Self

import jax
import jax.custom_batching
import jax.experimental
import jax.numpy as jnp
import numpy as np
import scipy.linalg  # noqa: F401
from jax.flatten_util import ravel_pytree

from . import _jax_linalg as jax_linalg
from . import suits_the_host
from ._jax_loops import (
    by_members,
    is_array,
    is_traced,
    kept_in_loop,
    reduce_rows,
    row_shards,
    varying_like,
)
from ._jax_mesh import explicit_mesh, on_automatic_axes
from .base import MAX_EIGH_VALUES, VISITED, Backend, State, Visit
from .forks import fork_safe_lock
from .kernels import HOST_KERNELS, STANDARD, chosen_kernels
from .packing import MAX_PACKED_VALUES
from .threads import find_new_pools, holding_blas
from .trees import Call, leaves, tree_map
from .types import DType, LinearMap, Native, P, T

# Marks a result that has every part already. Its leaves may be placeholders, and cannot be read.
FROM_A_TREE = "_is_from_a_tree"

find_new_pools()

# JAX has had this at its top level since 0.8.
_enable_x64 = vars(jax if hasattr(jax, "enable_x64") else jax.experimental)["enable_x64"]

_registered: set[type] = set()
_registering = fork_safe_lock()


def _register_pytree(kind: type) -> None:
    """As `register_dataclass` would, but with the same leaves whether or not a fit was traced."""
    static = [field.name for field in fields(kind) if "static" in field.metadata]
    arrays = [field.name for field in fields(kind) if field.name not in static]

    def flatten(result: Any) -> tuple[Any, Any]:
        is_new = not vars(result).get(FROM_A_TREE)
        own = vars(result._with_every_part() if is_new else result)
        parts = tuple(own[name] for name in arrays)
        if is_new and is_traced(parts):
            parts = varying_like(parts, parts)
        children = zip(map(jax.tree_util.GetAttrKey, arrays), parts, strict=True)
        return list(children), tuple(own[name] for name in static)

    def unflatten(constants: Any, children: Any) -> Any:
        result = kind(**dict(zip(static + arrays, (*constants, *children), strict=True)))
        vars(result)[FROM_A_TREE] = True
        return result

    jax.tree_util.register_pytree_with_keys(kind, flatten, unflatten)


@cache
def _compile(kernel: Callable[..., Any]) -> Any:
    def call(arrays: list[Any], constants: tuple[Any, ...], structure: Any) -> Any:
        mixed = [c if a is None else a for a, c in zip(arrays, constants, strict=True)]
        args, kwargs = structure.unflatten(mixed)
        return kernel(*args, **kwargs)

    call.__name__ = kernel.__name__
    return jax.jit(call, static_argnums=(1, 2))


def _is_tracing() -> bool:
    """Inside jit even a captured constant is traced as soon as anything is computed from it."""
    return is_traced(jax.device_put(np.False_))


def _default_device() -> Any:
    chosen = jax.config.jax_default_device
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def picked(getter: Callable[[Any], T], result: Any) -> T:
    """A result from `jax.eval_shape` holds only shapes, and so gives only those."""
    is_outline = isinstance(result.ok, jax.ShapeDtypeStruct)
    part: T = jax.eval_shape(getter, result) if is_outline else getter(result)
    return part


def _lent(array: Native) -> Any:
    view = np.asarray(array)
    return view if view.ndim else view[()]


def _staged(leaf: Any) -> Any:
    """A custom derivative fails on a NumPy constant that vmap has wrapped. jit drops the copy."""
    return jnp.copy(leaf) if is_traced(leaf) else leaf


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _without_derivative(array: Native, message: str) -> Native:
    return array


@_without_derivative.defjvp  # type: ignore[untyped-decorator]
def _refuse_derivative(message: str, *_: Any) -> Any:
    raise ValueError(f"{message}. Pass it through jax.lax.stop_gradient.")


@dataclass(frozen=True)
class JaxBackend(Backend):
    had_float64: bool | None = None
    """For the home of an eager call: whether x64 was on, which the call itself may change."""

    compiles = True
    float64_remedy = 'call jax.config.update("jax_enable_x64", True) at start-up'

    @classmethod
    def of(cls, array: Native) -> Self:
        devices = () if is_traced(array) else tuple(array.devices())
        return cls(jnp, devices[0] if len(devices) == 1 else None)

    @classmethod
    def default(cls) -> Self:
        jax.devices()
        return cls(jnp)

    def devices(self) -> list[str]:
        return [f"{device.platform}:{device.id} {device.device_kind}" for device in jax.devices()]

    @property
    def device_name(self) -> str:
        device = self.device or jax.devices()[0]
        return str(device.device_kind) if self.accelerator else super().device_name

    @property
    def accelerator(self) -> bool:
        return bool((self.device or jax.devices()[0]).platform != "cpu")

    @property
    def kernels(self) -> str:
        return STANDARD if self.accelerator else HOST_KERNELS.name

    # An eager call reaches them by visiting NumPy. What stays in XLA has none.
    has_kernels = False

    @property
    def widest_float(self) -> DType:
        return jax.dtypes.canonicalize_dtype(np.float64)

    @property
    def has_float64(self) -> bool:
        return super().has_float64 if self.had_float64 is None else self.had_float64

    @property
    def max_eigh_order(self) -> float:
        return math.isqrt(MAX_EIGH_VALUES) if self.accelerator else math.inf

    def enable_float64(self) -> None:
        jax.config.update("jax_enable_x64", True)

    def memory(self) -> int:
        statistics = (self.device or jax.local_devices()[0]).memory_stats() or {}
        return int(statistics.get("bytes_limit") or super().memory())

    def is_out_of_memory(self, error: Exception) -> bool:
        return "RESOURCE_EXHAUSTED" in str(error) or super().is_out_of_memory(error)

    @classmethod
    def visit(cls, arrays: list[Native], values: int) -> Visit | None:
        if not all(isinstance(array, jax.Array) for array in arrays):
            return None
        has_float64 = cls(jnp).has_float64
        if (mesh := explicit_mesh(arrays)) is not None:
            return on_automatic_axes(cls(jnp), mesh, arrays)
        if is_traced(tuple(arrays)) or chosen_kernels() == STANDARD:
            return None
        device, *others = {d for array in arrays for d in array.devices()} or {_default_device()}
        home = cls(jnp, device, has_float64)
        if others or device.platform == "tpu":
            return None
        # A device would compile each step of a small call, such as reading a fit's errors.
        if not home.accelerator or suits_the_host((), values):
            return Visit(home, nullcontext(), _lent, home._returned, True)
        if _is_tracing():
            return None
        # The host's steps are in float64, and so must be the sums that they are given.
        return Visit(home, _enable_x64(True), lambda array: array, home._returned, False)

    def _returned(self, array: Any) -> Native:
        """On this device, in the caller's widths. Narrowing on the device would be compiled."""
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        if isinstance(array, jax.Array) and (
            array.dtype == dtype or array.size > MAX_PACKED_VALUES
        ):
            return array if array.dtype == dtype else array.astype(dtype)
        is_default = self.device == _default_device()
        return jax.device_put(np.asarray(array, dtype), None if is_default else self.device)

    @classmethod
    def needed_values(cls, error: Exception) -> bool:
        return isinstance(error, jax.errors.JAXTypeError)

    @property
    def relays_passes(self) -> bool:
        visited: Any = VISITED.get()
        return self.accelerator and getattr(visited, "had_float64", None) is not None

    def all_to_numpy(self, arrays: list[Native]) -> list[np.ndarray]:
        return [np.array(array) for array in jax.device_get(arrays)]

    def on_device(self, device: Any) -> Self:
        if isinstance(device, str):
            platform, _, number = device.partition(":")
            device = jax.devices(platform)[int(number or 0)]
        return super().on_device(device)

    # New arrays stay uncommitted, so they follow the data to its device or devices.
    _new_on = None

    def from_numpy(self, array: np.ndarray, dtype: DType = None) -> Native:
        native = array.dtype.newbyteorder("=") if dtype is None else dtype
        # Unlike jnp.asarray, this compiles nothing.
        return jax.device_put(np.asarray(array, dtype=native))

    def to_numpy(self, array: Native) -> np.ndarray:
        if is_traced(array):
            array = jax.lax.stop_gradient(array)
        if is_traced(array):
            raise TypeError(
                "This needs values, which jit and vmap hide, so it cannot be traced. Call it "
                "outside the transformed function, which may return a result for it."
            )
        return np.asarray(array)

    def compact(self, array: Native) -> Native:
        return array

    def full(self, shape: tuple[int, ...], value: float, dtype: DType = None) -> Native:
        return jnp.full(shape, value, dtype=type(value) if dtype is None else dtype)

    def wait(self, array: Native) -> None:
        array.block_until_ready()

    def with_rows(self, matrix: Native, start: int, rows: Native) -> Native:
        return jax.lax.dynamic_update_slice_in_dim(matrix, rows, start, axis=matrix.ndim - 2)

    def diagonal(self, matrix: Native) -> Native:
        return jax_linalg.diagonal(matrix)

    def cholesky(self, matrix: Native) -> Native:
        return jax_linalg.cholesky(matrix)

    def invert_upper(self, upper: Native) -> Native:
        return jax_linalg.invert_upper(upper)

    def qr(self, matrix: Native) -> Any:
        return jax_linalg.factored(jnp.linalg.qr, matrix)

    def qr_factor(self, matrix: Native) -> Native:
        return jax_linalg.factored(partial(jnp.linalg.qr, mode="r"), matrix)

    def svd(self, matrix: Native) -> Any:
        return jax_linalg.factored(partial(jnp.linalg.svd, full_matrices=False), matrix)

    def _eigh(self, matrix: Native) -> Any:
        return jax_linalg.factored(jnp.linalg.eigh, matrix)

    @contextmanager
    def scope(self) -> Iterator[None]:
        at_home = self.device is None or self.device == jax.devices()[0]
        device = nullcontext() if at_home else jax.default_device(self.device)
        # On a GPU, float32 products otherwise keep only ten bits.
        precision = jax.default_matmul_precision("highest")
        ranks = jax.numpy_rank_promotion("allow")
        with device, precision, ranks, jax.numpy_dtype_promotion("standard"):
            yield

    def sharing_cores(self) -> AbstractContextManager[object]:
        # On a CPU, JAX factors matrices with SciPy's BLAS, whose threads would spin against XLA's.
        return nullcontext() if self.accelerator else holding_blas()

    def run(self, kernel: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        mixed, structure = jax.tree.flatten((args, kwargs))
        arrays = [leaf if is_array(leaf) else None for leaf in mixed]
        constants = tuple(None if is_array(leaf) else leaf for leaf in mixed)
        result: T = _compile(kernel)(arrays, constants, structure)
        return result

    def barrier(self, tree: T) -> T:
        hidden: T = jax.lax.optimization_barrier(tree)
        return hidden

    def constant(self, array: Native) -> Native:
        return jax.lax.stop_gradient(array)

    def is_concrete(self, array: Native) -> bool:
        return not is_traced(array) and not _is_tracing()

    @classmethod
    def refuse_derivative(cls, array: Native, message: str) -> None:
        if is_traced(array):
            _without_derivative(_staged(array), message)

    def refusing_gradient(self, value: Native, origins: Any, what: str) -> Native:
        if not (traced := [leaf for leaf in leaves(origins) if is_traced(leaf)]):
            return value

        def unknown(_: Any, __: Any, moved: Any) -> Native:
            return value + jnp.nan * sum(jnp.sum(origin) for origin in moved)

        return self.implicit(lambda _: value, unknown, tuple(traced))

    def counting_members(self, solve: Callable[[int, Any], T], data: Any) -> T:
        if not is_traced(data):
            return solve(1, data)

        def mapped(count: int, is_mapped: list[Any], data: Any) -> tuple[T, T]:
            axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_mapped))
            with self.scope():
                solved = self._sliced(jax.vmap(partial(solve, count), axes), data, is_mapped[0])
            return solved, jax.tree.map(lambda _: True, solved)

        alone = jax.custom_batching.custom_vmap(lambda data: solve(1, data))
        alone.def_vmap(mapped)
        result: T = alone(data)
        return result

    def map_batch(self, solve: Callable[[Any], T], data: Any) -> T:
        if leaves(data)[0].ndim == 2 or not is_traced(data):
            return solve(data)
        return self._sliced(solve, data, tree_map(lambda _: True, data))

    def _sliced(self, solve: Callable[[Any], T], data: Any, axes: Any) -> T:
        """Each slice stays in a CPU's cache, and a hard member slows only its own."""
        # Members that are spread over devices would be gathered.
        if self.accelerator or jax.device_count() > 1:
            return solve(data)
        # A slice may hold twice this, and should still be read as one block.
        return by_members(solve, data, axes, self.block_values // 2)

    def known_any(self, condition: Native) -> bool:
        return not is_traced(condition) and bool(np.any(jax.device_get(condition)))

    def possibly_any(self, condition: Native) -> bool:
        return is_traced(condition) or self.known_any(condition)

    def loop(self, trip: Callable[[State], State], state: State) -> State:
        state = super().loop(trip, state)
        if not is_traced(state.pending):
            return state
        state = varying_like(state, state)
        step = kept_in_loop(partial(self._advance, trip), state)
        final: State = jax.lax.while_loop(lambda old: jnp.any(old.pending), step, state)
        return final

    def implicit(self, solve: Callable[[Any], T], linearised: Callable[..., T], data: Any) -> T:
        if not is_traced(data):
            return solve(data)

        @jax.custom_jvp  # type: ignore[untyped-decorator]
        def solved(data: Any) -> T:
            with self.scope():
                return varying_like(solve(varying_like(data, data)), data)

        def rule(primals: tuple[Any], tangents: tuple[Any]) -> tuple[T, T]:
            solution = solved(*primals)

            def moved(data: Any) -> T:
                images = linearised(solution, *primals, data)
                images = tree_map(lambda image: image() if callable(image) else image, images)
                return varying_like(images, data)

            with self.scope():
                return solution, jax.jvp(moved, primals, tangents)[1]

        solved.defjvp(rule)
        result: T = solved(tree_map(_staged, data))
        return result

    def linear_solve(self, operator: LinearMap, inverse: LinearMap, right: Native) -> Native:
        operator, inverse = varying_like((operator, inverse), right)
        return jax.lax.custom_linear_solve(
            operator.times, right, lambda _, vectors: inverse.times(vectors), symmetric=True
        )

    def reseeded(
        self, arrays: T, backward: Callable[[T], T], forward: Callable[[T], T] = lambda same: same
    ) -> T:
        # A second derivative fails unless they are one array.
        joined, split = ravel_pytree(varying_like(arrays, arrays))

        def through(change: Callable[[T], T], _: Any, flat: Native) -> Native:
            return ravel_pytree(change(split(flat)))[0]

        # Solving the identity has a transpose of our choice and, unlike custom_vjp, forward mode.
        solves = partial(through, forward), partial(through, backward)
        same: T = split(jax.lax.custom_linear_solve(lambda x: x, joined, *solves))
        return same

    @classmethod
    def register_result(cls, kind: type) -> None:
        with _registering:
            if kind not in _registered:
                _register_pytree(kind)
                _registered.add(kind)

    def reduce_blocks(self, call: Call[T], merge: Callable[[T, T], T], data: Any, rows: int) -> T:
        result: T = self.run(reduce_rows, data, call, merge, rows, row_shards(leaves(data)[0]))
        return result

    def row_shards(self, array: Native) -> int:
        return row_shards(array)

    def map_blocks(self, call: Call[Native], data: Any) -> Native:
        return self.run(call.kernel, data, *call.args)
