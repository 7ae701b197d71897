"""Steps that change what a derivative sees, and no values."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

from . import backend_of
from .types import Array, T


def if_differentiated(moved: Callable[..., T], value: Callable[..., T], *arrays: Any) -> T:
    """`moved(*arrays)`. A trace that takes no derivative gets its `value` alone, at no cost."""
    backend = backend_of(arrays[0])
    if backend.is_concrete(arrays[-1]):
        return moved(*arrays)
    return backend.implicit(value, lambda _, __, inputs: moved(*inputs), arrays)


def spoiled(values: Array, is_unsure: Array) -> Array:
    """With NaN for those that are unsure, and for the gradient of any loss that uses the array."""
    xp = backend_of(values).xp
    return values * xp.where(is_unsure, xp.nan, xp.ones_like(values))


def spoiling(values: Array, origin: Array, is_unsure: Array | None = None) -> Array:
    """`values`. A loss that uses a NaN among them gets NaN for its gradient by their `origin`.

    So does one that uses a value whose own gradient `is_unsure`.
    A NaN that `where` put there has a gradient of zero, and one that was multiplied in would
    spoil the losses that leave it out.
    """
    backend = backend_of(origin)
    xp = backend.xp
    if not backend.is_differentiable(origin):
        return values
    is_nan = xp.isnan(values) if is_unsure is None else xp.isnan(values) | is_unsure
    if not backend.possibly_any(is_nan):
        return values

    def moved(values: Array, is_nan: Array, origin: Array) -> Array:
        def backward(seeds: tuple[Array, Array]) -> tuple[Array, Array]:
            return seeds[0], xp.where(is_nan & (seeds[0] != 0), xp.nan, seeds[1])

        def forward(tangents: tuple[Array, Array]) -> tuple[Array, Array]:
            return xp.where(is_nan, xp.nan, tangents[0]), tangents[1]

        tap = xp.zeros_like(values) + 0 * xp.sum(origin, axis=-2, keepdims=True)
        return backend.reseeded((values, tap), backward, forward)[0]

    return if_differentiated(moved, itemgetter(0), values, is_nan, origin)
