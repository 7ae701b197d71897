"""Taking some members out of a batch, and putting their results back."""

from collections.abc import Callable
from typing import Any

import numpy as np

from eigenfit._engine.backend import Array, Backend, T, compiled, leaves, namespace, tree_map
from eigenfit._engine.backend.trees import is_array_leaf


def _flat(array: Array, batch_axes: int) -> Array:
    return namespace(array).reshape(array, (-1, *array.shape[batch_axes:]))


@compiled
def _take(members: Array, arrays: tuple[Array, ...], batch_axes: int) -> list[Array]:
    """The `members`, counted in row-major order, of each array, along one axis."""
    return [namespace(a).take(_flat(a, batch_axes), members, axis=0) for a in arrays]


@compiled
def _put(places: Array, whole: T, part: T, batch_axes: int) -> T:
    """A batch like `whole`, with member i from `places[i]` in `whole` followed by `part`."""

    def put(old: Array, new: Array) -> Array:
        xp = namespace(old)
        joined = xp.concat([_flat(old, batch_axes), new], axis=0)
        return xp.reshape(xp.take(joined, places, axis=0), old.shape)

    return tree_map(put, whole, part)


def on_members(
    backend: Backend, needed: np.ndarray, compute: Callable[[Any], T], tree: Any, otherwise: T
) -> T:
    """`otherwise`, but with `compute` of their part of `tree` for the `needed` members."""
    flags = needed.ravel()
    members = np.flatnonzero(needed)
    places = np.where(flags, len(flags) + np.cumsum(flags) - 1, np.arange(len(flags)))
    if backend.compiles:
        # Repeating members up to a power of two leaves few shapes to compile for.
        members = np.resize(members, 1 << (len(members) - 1).bit_length())
    arrays = tuple(filter(is_array_leaf, leaves(tree)))
    taken = iter(_take(backend.from_numpy(members), arrays, needed.ndim))
    part = compute(tree_map(lambda leaf: next(taken) if is_array_leaf(leaf) else leaf, tree))
    return _put(backend.from_numpy(places), otherwise, part, needed.ndim)
