"""JAX: compiled kernels, traceable loops, implicit derivatives and sharded rows."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import fields
from functools import cache, partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import scipy.linalg  # noqa: F401

from .base import MAX_EIGH_VALUES, Backend, State
from .forks import fork_safe_lock
from .threads import find_new_pools, holding_blas
from .trees import Call, leaves, merge_in_order, take_rows, tree_map
from .types import DType, Native, P, T

# A compiled loop adds its blocks one after another, so rounding grows with their number.
MAX_BLOCKS = 256

find_new_pools()

_registered: set[type] = set()
_registering = fork_safe_lock()


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


def _register_pytree(kind: type) -> None:
    """As `register_dataclass` would, but with the same leaves whether or not a fit was traced."""
    static = [field.name for field in fields(kind) if "static" in field.metadata]
    arrays = [field.name for field in fields(kind) if field.name not in static]
    blanks = {field.name: field.metadata.get("transient") for field in fields(kind)}

    def child(result: Any, name: str) -> Any:
        value = getattr(result, name)
        blank = blanks[name]
        return blank(result) if value is None and blank else value

    def flatten(result: Any) -> tuple[Any, Any]:
        children = [(jax.tree_util.GetAttrKey(name), child(result, name)) for name in arrays]
        return children, tuple(getattr(result, name) for name in static)

    def unflatten(constants: Any, children: Any) -> Any:
        return kind(**dict(zip(static + arrays, (*constants, *children), strict=True)))

    jax.tree_util.register_pytree_with_keys(kind, flatten, unflatten)


def _is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves(tree))


@cache
def _compile(kernel: Callable[..., Any]) -> Any:
    def call(arrays: list[Any], constants: tuple[Any, ...], structure: Any) -> Any:
        mixed = [c if a is None else a for a, c in zip(arrays, constants, strict=True)]
        args, kwargs = structure.unflatten(mixed)
        return kernel(*args, **kwargs)

    call.__name__ = kernel.__name__
    return jax.jit(call, static_argnums=(1, 2))


def _reduce_shard(data: Any, call: Call[Any], merge: Any, rows: int) -> Any:
    length = leaves(data)[0].shape[-2]
    rows = max(rows, -(-length // MAX_BLOCKS))
    if length < 2 * rows:
        return call(data)
    head = length % rows or rows

    def step(total: Any, start: Native) -> tuple[Any, None]:
        block = tree_map(lambda a: jax.lax.dynamic_slice_in_dim(a, start, rows, a.ndim - 2), data)
        return merge(total, call(block)), None

    first = call(take_rows(data, 0, head))
    return jax.lax.scan(step, first, jnp.arange(head, length, rows))[0]


def _reduce(data: Any, call: Call[Any], merge: Any, rows: int, shards: int) -> Any:
    if shards == 1:
        return _reduce_shard(data, call, merge, rows)

    # Slicing sharded rows would gather them. A leading axis of shards keeps each at home.
    def split(array: Native) -> Native:
        *batch, length, width = array.shape
        return jnp.moveaxis(array.reshape(*batch, shards, length // shards, width), -3, 0)

    def pick(shard: int, parts: Native) -> Native:
        chosen = jnp.arange(shards).reshape(-1, *[1] * (parts.ndim - 1)) == shard
        return jnp.sum(jnp.where(chosen, parts, 0), axis=0, dtype=parts.dtype)

    parts = jax.vmap(lambda own: _reduce_shard(own, call, merge, rows))(tree_map(split, data))
    return merge_in_order(merge, (tree_map(partial(pick, i), parts) for i in range(shards)))


def _row_shards(array: Native) -> int:
    length: int = array.shape[-2]
    if _is_traced(array):
        # A tracer hides its layout, and any even split over the devices divides this one.
        return math.gcd(length, jax.device_count())
    return int(length // array.sharding.shard_shape(array.shape)[-2])


class JaxBackend(Backend):
    compiles = True
    float64_remedy = 'call jax.config.update("jax_enable_x64", True) at start-up'

    @classmethod
    def of(cls, array: Native) -> Self:
        devices = () if _is_traced(array) else tuple(array.devices())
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
    def widest_float(self) -> DType:
        return jax.dtypes.canonicalize_dtype(np.float64)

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

    def accepted(self, array: Native, name: str) -> Native:
        if any(axis is not None for axis in jax.typeof(array).sharding.spec):
            raise ValueError(
                f"{name} is sharded over explicit mesh axes. Use automatic ones: build the mesh "
                "with jax.sharding.Mesh, or give jax.make_mesh axis_types=(AxisType.Auto,)."
            )
        return array

    def on_device(self, device: Any) -> Self:
        if isinstance(device, str):
            platform, _, number = device.partition(":")
            device = jax.devices(platform)[int(number or 0)]
        return super().on_device(device)

    # New arrays stay uncommitted, so they follow the data to its device or devices.
    _new_on = None

    def from_numpy(self, array: np.ndarray, dtype: DType = None) -> Native:
        native = array.dtype.newbyteorder("=") if dtype is None else dtype
        return jnp.asarray(np.asarray(array, dtype=native))

    def to_numpy(self, array: Native) -> np.ndarray:
        if _is_traced(array):
            array = jax.lax.stop_gradient(array)
        if _is_traced(array):
            raise TypeError(
                "This needs values, which jit and vmap hide. Return the result from the "
                "transformed function and ask for this outside it."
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

    def invert_upper(self, upper: Native) -> Native:
        identity = jnp.broadcast_to(self.eye(upper.shape[-1], upper.dtype), upper.shape)
        return jax.scipy.linalg.solve_triangular(upper, identity)

    def qr_factor(self, matrix: Native) -> Native:
        return jnp.linalg.qr(matrix, mode="r")

    @contextmanager
    def scope(self) -> Iterator[None]:
        at_home = self.device is None or self.device == jax.devices()[0]
        device = nullcontext() if at_home else jax.default_device(self.device)
        # On a GPU, float32 products otherwise keep only ten bits.
        with device, jax.default_matmul_precision("highest"):
            yield

    def sharing_cores(self) -> AbstractContextManager[object]:
        # On a CPU, JAX factors matrices with SciPy's BLAS, whose threads would spin against XLA's.
        return nullcontext() if self.accelerator else holding_blas()

    def run(self, kernel: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        mixed, structure = jax.tree.flatten((args, kwargs))
        arrays = [leaf if _is_array(leaf) else None for leaf in mixed]
        constants = tuple(None if _is_array(leaf) else leaf for leaf in mixed)
        result: T = _compile(kernel)(arrays, constants, structure)
        return result

    def barrier(self, tree: T) -> T:
        hidden: T = jax.lax.optimization_barrier(tree)
        return hidden

    def constant(self, array: Native) -> Native:
        return jax.lax.stop_gradient(array)

    def is_concrete(self, array: Native) -> bool:
        # Inside jit even a captured constant is traced as soon as anything is computed from it.
        return not _is_traced(array) and not _is_traced(jax.lax.full((), 0))

    def known_any(self, condition: Native) -> bool:
        return not _is_traced(condition) and bool(np.any(jax.device_get(condition)))

    def possibly_any(self, condition: Native) -> bool:
        return _is_traced(condition) or self.known_any(condition)

    def loop(self, trip: Callable[[State], State], state: State) -> State:
        state = super().loop(trip, state)
        if not _is_traced(state.pending):
            return state
        step = partial(self._advance, trip)
        final: State = jax.lax.while_loop(lambda old: jnp.any(old.pending), step, state)
        return final

    def implicit(self, solve: Callable[[Any], T], linearised: Callable[..., T], data: Any) -> T:
        if not _is_traced(data):
            return solve(data)

        @jax.custom_jvp  # type: ignore[untyped-decorator]
        def solved(data: Any) -> T:
            with self.scope():
                return solve(data)

        def rule(primals: tuple[Any], tangents: tuple[Any]) -> tuple[T, T]:
            solution = solved(*primals)
            moved = partial(linearised, solution, *primals)
            with self.scope():
                return solution, jax.jvp(moved, primals, tangents)[1]

        solved.defjvp(rule)
        result: T = solved(data)
        return result

    def reseeded(self, array: Native, reseed: Callable[[Native], Native]) -> Native:
        # Solving the identity has a transpose of our choice and, unlike custom_vjp, forward mode.
        return jax.lax.custom_linear_solve(
            lambda x: x, array, lambda _, x: x, lambda _, x: reseed(x)
        )

    @classmethod
    def register_result(cls, kind: type) -> None:
        with _registering:
            if kind not in _registered:
                _register_pytree(kind)
                _registered.add(kind)

    def reduce_blocks(self, call: Call[T], merge: Callable[[T, T], T], data: Any, rows: int) -> T:
        result: T = self.run(_reduce, data, call, merge, rows, _row_shards(leaves(data)[0]))
        return result

    def map_blocks(self, call: Call[Native], data: Any) -> Native:
        return self.run(call.kernel, data, *call.args)
