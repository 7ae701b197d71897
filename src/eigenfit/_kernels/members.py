"""Taking some members out of a batch, and putting their results back."""

from typing import Any, TypeVar

from .._backend import Array, compiled, namespace, tree_map

T = TypeVar("T")


def _flat(array: Array, batch_axes: int) -> Array:
    return namespace(array).reshape(array, (-1, *array.shape[batch_axes:]))


@compiled
def take_members(members: Array, tree: T, batch_axes: int) -> T:
    """The `members`, counted in row-major order, of every array in `tree`, along one axis."""

    def take(leaf: Any) -> Any:
        if not hasattr(leaf, "shape"):
            return leaf
        return namespace(leaf).take(_flat(leaf, batch_axes), members, axis=0)

    return tree_map(take, tree)


@compiled
def put_members(places: Array, whole: T, part: T, batch_axes: int) -> T:
    """A batch like `whole`, with member i from `places[i]` in `whole` followed by `part`."""

    def put(old: Array, new: Array) -> Array:
        xp = namespace(old)
        joined = xp.concat([_flat(old, batch_axes), new], axis=0)
        return xp.reshape(xp.take(joined, places, axis=0), old.shape)

    return tree_map(put, whole, part)
