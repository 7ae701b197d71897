"""Moving many small arrays between the host and a device in one trip."""

import math
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from .control import ControlFlow
from .types import Array

# Other libraries import an array without a copy only if it starts on such a boundary.
ALIGNMENT_BYTES = 256
# Larger arrays travel alone, since packing them would cost more than a trip.
MAX_PACKED_VALUES = 2**17
NUMPY_TYPES = ("float64", "float32", "int64", "int32", "int8", "bool")


class Relay(ControlFlow):
    @property
    def relays(self) -> bool:
        """Whether small matrices are better worked on by the host.

        That is so where every operation is a launch, and every decision a wait.
        """
        return self.accelerator and not self.compiles and self.widest_float == self.xp.float64

    def numpy_type(self, dtype: Any) -> np.dtype:
        return np.dtype(next(name for name in NUMPY_TYPES if dtype == getattr(self.xp, name)))

    def download(self, arrays: list[Array]) -> list[np.ndarray]:
        """With one wait. They travel as float64, which holds any count exactly."""
        xp, sizes = self.xp, [math.prod(array.shape) for array in arrays]
        if len(arrays) < 2 or not self.relays or sum(sizes) > 4 * MAX_PACKED_VALUES:
            return [self.to_numpy(array) for array in arrays]
        flat = [xp.reshape(self.cast(array, xp.float64), (-1,)) for array in arrays]
        packed, edges = self.to_numpy(xp.concat(flat)), pairwise(accumulate(sizes, initial=0))
        return [
            packed[start:stop].astype(self.numpy_type(array.dtype)).reshape(array.shape)
            for array, (start, stop) in zip(arrays, edges, strict=True)
        ]

    def upload(self, arrays: list[np.ndarray]) -> list[Array]:
        """With one copy for each type. The results are views of it."""
        moved, packs = {}, dict[np.dtype, list[int]]()
        for i, array in enumerate(arrays):
            if self.relays and array.size <= MAX_PACKED_VALUES:
                packs.setdefault(array.dtype, []).append(i)
            else:
                moved[i] = self.from_numpy(array)
        for dtype, members in packs.items():
            unit = ALIGNMENT_BYTES // dtype.itemsize
            room = (math.ceil(arrays[i].size / unit) * unit for i in members)
            *starts, length = accumulate(room, initial=0)
            packed = np.zeros(length + 1, dtype)
            for i, start in zip(members, starts, strict=True):
                packed[start : start + arrays[i].size] = arrays[i].ravel()
            there = self.from_numpy(packed)
            for i, start in zip(members, starts, strict=True):
                moved[i] = self.xp.reshape(there[start : start + arrays[i].size], arrays[i].shape)
        return [moved[i] for i in range(len(arrays))]
