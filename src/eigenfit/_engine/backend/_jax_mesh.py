"""Rows on a mesh with explicit axes. The solvers run on the same mesh with automatic ones."""

from functools import partial
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec, reshard, use_abstract_mesh

from .base import Backend, Visit
from .types import Native


def explicit_mesh(arrays: list[Native]) -> Any:
    """That of these arrays or of the caller's context, or `None`."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(a).sharding.mesh for a in arrays)]
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def _spec_like(array: Native, given: Native) -> list[Any]:
    """An answer is split like the `given` input, along the batch axes and rows that they share."""
    spec = []
    for length, own, axis in zip(array.shape, given.shape, jax.typeof(given).sharding.spec):  # noqa: B905
        if length != own:
            break
        spec.append(axis)
    return spec[: max(given.ndim - 1, 1)]


def on_automatic_axes(home: Backend, mesh: Any, arrays: list[Native]) -> Visit:
    automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    split = [a for a in arrays if any(axis is not None for axis in jax.typeof(a).sharding.spec)]
    largest = max(split, key=lambda array: array.size, default=None)

    def enter(array: Native) -> Native:
        return reshard(array, NamedSharding(automatic, PartitionSpec()))

    def leave(axes: int | None, array: Native) -> Native:
        spec = () if largest is None else _spec_like(array, largest)[:axes]
        with use_abstract_mesh(mesh):
            return reshard(array, NamedSharding(mesh, PartitionSpec(*spec)))

    # A fit has no rows, even if one of its axes is as long as they are.
    return Visit(home, use_abstract_mesh(automatic), enter, partial(leave, None), False, leave)
