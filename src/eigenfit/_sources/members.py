"""Taking some members out of a batch, and putting their results back."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._backend import Array, Backend, T, compiled, namespace, tree_map


def _flat(array: Array, batch_axes: int) -> Array:
    return namespace(array).reshape(array, (-1, *array.shape[batch_axes:]))


@compiled
def _take(members: Array, tree: T, batch_axes: int) -> T:
    """The `members`, counted in row-major order, of every array in `tree`, along one axis."""

    def take(leaf: Any) -> Any:
        if isinstance(leaf, np.dtype) or not isinstance(getattr(leaf, "shape", None), tuple):
            return leaf
        return namespace(leaf).take(_flat(leaf, batch_axes), members, axis=0)

    return tree_map(take, tree)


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
    flags, members = needed.ravel(), np.flatnonzero(needed)
    places = np.where(flags, len(flags) + np.cumsum(flags) - 1, np.arange(len(flags)))
    if backend.compiles:
        # Repeating members up to a power of two leaves few shapes to compile for.
        members = np.resize(members, 1 << (len(members) - 1).bit_length())
    part = compute(_take(backend.from_numpy(members), tree, needed.ndim))
    return _put(backend.from_numpy(places), otherwise, part, needed.ndim)
