"""Integers that float64 would round, such as times in nanoseconds: shifted, and then converted."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from eigenfit._engine.linalg.precision import DOUBLE

LARGE = 2.0**DOUBLE.bits
# Each half of a 64-bit integer is exact in float64.
HALF = 2**32


def origin_at(first: np.ndarray) -> np.ndarray | None:
    """For columns with this first row: a float near each large one, and zero for the others.

    A column that starts small and has large values too is so spread that their rounding is nothing.
    """
    floats = first.astype(np.float64)
    is_large = abs(floats) >= LARGE
    return np.where(is_large, floats, 0.0) if is_large.any() else None


def would_blur(origin: Any, extent: Any) -> Any:
    """Whether float64's rounding near `origin` is beyond the contract for values this spread."""
    return (DOUBLE.eps * abs(origin) > DOUBLE.coef_error * extent) & (extent > 0)


def less_origin(integers: Any, origin: Any) -> Any:
    """As float64. Taking the halves apart keeps the subtraction from overflowing."""
    xp = array_namespace(integers)
    low = integers % HALF
    return (xp.astype(integers - low, xp.float64) - origin) + xp.astype(low, xp.float64)


@dataclass(frozen=True)
class StoredIntegers:
    """An array on disk, which is shifted as it is read."""

    stored: Any
    origin: np.ndarray
    dtype = np.dtype(np.float64)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored.shape)

    @property
    def chunks(self) -> Any:
        return getattr(self.stored, "chunks", None)

    def __getitem__(self, key: Any) -> Any:
        origin = np.broadcast_to(self.origin, self.shape)[key]
        return less_origin(np.asarray(self.stored[key]), origin)
