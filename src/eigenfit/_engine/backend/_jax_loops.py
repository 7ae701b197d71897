"""Loops that XLA compiles once: over blocks of rows, over members of a batch, and until done."""

import math
from collections.abc import Callable
from functools import partial, reduce
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_jaxpr

from .trees import Call, leaves, merge_in_order, take_rows, tree_map
from .types import Native, T

# A compiled loop adds its blocks one after another, so rounding grows with their number.
MAX_BLOCKS = 256
# Blocks this many times shorter than the best are at most about a third slower.
MAX_SHRINKING = 4


def is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves(tree))


def _reduce_shard(data: Any, call: Call[Any], merge: Any, rows: int) -> Any:
    length = leaves(data)[0].shape[-2]
    least = -(-length // MAX_BLOCKS)
    rows = max(rows, least)
    if length < 2 * rows:
        return call(data)
    # With blocks of one length the kernel is traced only once.
    sizes = chain(range(rows, 2 * rows), range(rows, max(rows // MAX_SHRINKING, least), -1))
    rows = next((size for size in sizes if length % size == 0), rows)
    head = length % rows

    def step(total: Any, start: Native) -> tuple[Any, None]:
        block = tree_map(lambda a: jax.lax.dynamic_slice_in_dim(a, start, rows, a.ndim - 2), data)
        own = call(block)
        merged = merge(total, own)
        return merged if head else tree_map(partial(jnp.where, start == 0), own, merged), None

    if head:
        first = call(take_rows(data, 0, head))
    else:
        shapes = jax.eval_shape(lambda: call(take_rows(data, 0, rows)))
        first = varying_like(tree_map(jnp.zeros_like, shapes), data)
    return jax.lax.scan(step, first, jnp.arange(head, length, rows))[0]


def reduce_rows(data: Any, call: Call[Any], merge: Any, rows: int, shards: int) -> Any:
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


def varying_like(state: T, others: Any) -> T:
    """Under shard_map, a loop's states must vary over the devices alike, as must a derivative."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return state
    anchor = reduce(jnp.logical_or, (jnp.any(leaf != leaf) for leaf in leaves(others)))

    def varying(leaf: Any) -> Any:
        is_value = is_array(leaf) or isinstance(leaf, np.generic)
        return jnp.where(anchor, leaf, leaf) if is_value else leaf

    return tree_map(varying, state)


def kept_in_loop(step: Callable[[T], T], state: T) -> Callable[[T], T]:
    """XLA would move what does not depend on the state out of the loop, and so always run it."""
    traced, shapes = jax.make_jaxpr(step, return_shape=True)(state)

    def run(old: T) -> T:
        own = jax.tree.leaves(old)
        captured = jax.lax.optimization_barrier((traced.consts, own[-1]))[0]
        # Under shard_map, that would make a constant vary over the devices.
        pairs = zip(captured, traced.consts, strict=True)
        captured = [a if jax.typeof(a) == jax.typeof(b) else b for a, b in pairs]
        new: T = jax.tree.structure(shapes).unflatten(eval_jaxpr(traced.jaxpr, captured, *own))
        return varying_like(new, old)

    return run


def row_shards(array: Native) -> int:
    length: int = array.shape[-2]
    if jax.sharding.get_abstract_mesh().manual_axes:
        return 1
    if is_traced(array):
        # A tracer hides its layout, and any even split over the devices divides this one.
        return math.gcd(length, jax.device_count())
    return int(length // array.sharding.shard_shape(array.shape)[-2]) if length else 1


def by_members(solve: Callable[[Any], T], data: Any, axes: Any, values: int) -> T:
    """`solve(data)`, a slice of at least so many `values` at a time.

    The leaves whose `axes` are true have the members first, as have all those of the answer.
    """
    own = [leaf for leaf, axis in zip(leaves(data), leaves(axes), strict=True) if axis]
    members = len(own[0])
    slices = min(members, sum(leaf.size for leaf in own) // values)
    if slices < 2:
        return solve(data)
    size = -(-members // slices)
    # The last slice overlaps the one before it, so that all have one shape.
    starts = np.minimum(np.arange(0, members, size), members - size)

    def on_slice(start: Native) -> T:
        def part(leaf: Native, axis: bool) -> Native:
            return jax.lax.dynamic_slice_in_dim(leaf, start, size) if axis else leaf

        return solve(tree_map(part, data, axes))

    def joined(parts: Native) -> Native:
        head = parts[:-1].reshape((len(starts) - 1) * size, *parts.shape[2:])
        return jnp.concatenate([head[: members - size], parts[-1]])

    whole: T = tree_map(joined, jax.lax.map(on_slice, starts))
    return whole
