"""Moving many small arrays between the host and a device in one trip."""

import math
from itertools import accumulate, pairwise

import numpy as np

from .base import Backend
from .types import Array

# Other libraries import an array without a copy only if it starts on such a boundary.
ALIGNMENT_BYTES = 256
# Larger arrays travel alone, since packing them would cost more than a trip.
MAX_PACKED_VALUES = 2**17


def download(origin: Backend, arrays: list[Array]) -> list[np.ndarray]:
    """With one wait. They travel as float64, which holds any count exactly."""
    xp = origin.xp
    sizes = [math.prod(array.shape) for array in arrays]
    if len(arrays) < 2 or not origin.relays or sum(sizes) > 4 * MAX_PACKED_VALUES:
        return origin.all_to_numpy(arrays)
    flat = [xp.reshape(origin.cast(array, xp.float64), (-1,)) for array in arrays]
    packed = origin.to_numpy(xp.concat(flat))
    edges = pairwise(accumulate(sizes, initial=0))
    return [
        packed[start:stop].astype(origin.numpy_type(array.dtype)).reshape(array.shape)
        for array, (start, stop) in zip(arrays, edges, strict=True)
    ]


def upload(target: Backend, values: list[np.ndarray | np.generic]) -> list[Array]:
    """With one copy for each type. The results are views of it."""
    arrays = [np.asarray(value) for value in values]
    moved = {}
    packs = dict[np.dtype, list[int]]()
    for i, array in enumerate(arrays):
        if target.relays and array.size <= MAX_PACKED_VALUES:
            packs.setdefault(array.dtype, []).append(i)
        else:
            moved[i] = target.from_numpy(array)
    for dtype, members in packs.items():
        unit = ALIGNMENT_BYTES // dtype.itemsize
        room = (math.ceil(arrays[i].size / unit) * unit for i in members)
        *starts, length = accumulate(room, initial=0)
        packed = np.zeros(length + 1, dtype)
        for i, start in zip(members, starts, strict=True):
            packed[start : start + arrays[i].size] = arrays[i].ravel()
        there = target.from_numpy(packed)
        for i, start in zip(members, starts, strict=True):
            moved[i] = target.xp.reshape(there[start : start + arrays[i].size], arrays[i].shape)
    return [moved[i] for i in range(len(arrays))]
