"""Integers that a float would round, such as times in nanoseconds: shifted, and then converted."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from eigenfit._engine.linalg.precision import DOUBLE, SINGLE

LARGE = 2.0**DOUBLE.bits
# An integer of 32 or 64 bits, less its remainder by this, is exact in a float of as many bits.
SPLIT = 2**16


def origin_at(first: np.ndarray, dtype: Any = np.float64) -> np.ndarray | None:
    """For columns with this first row: a float near each large one, and zero for the others.

    A column that starts small and has large values too is so spread that their rounding is nothing.
    """
    floats = first.astype(dtype).astype(np.float64)
    is_large = abs(floats) >= 2 / np.finfo(dtype).eps
    return np.where(is_large, floats, 0.0) if is_large.any() else None


def would_blur(origin: Any, extent: Any) -> Any:
    """Whether float64's rounding near `origin` is beyond the contract for values this spread."""
    return (DOUBLE.eps * abs(origin) > DOUBLE.coef_error * extent) & (extent > 0)


def less_origin(integers: Any, origin: Any) -> Any:
    """In the origin's float. Taking them apart keeps the subtraction from overflowing."""
    xp = array_namespace(integers)
    low = integers % SPLIT
    dtype = getattr(origin, "dtype", xp.float64)
    return (xp.astype(integers - low, dtype) - origin) + xp.astype(low, dtype)


def unless_blurred(integers: Any, axis: int) -> Any:
    """As float32, for a trace, which can read no origin: NaN for a variable that would need one."""
    xp = array_namespace(integers)
    floats = xp.astype(integers, xp.float32)
    high, low = (bound(integers, axis=axis, keepdims=True) for bound in (xp.max, xp.min))
    size = xp.max(abs(floats), axis=axis, keepdims=True)
    extent = xp.astype(high, xp.float32) - xp.astype(low, xp.float32)
    is_rounded = (size > 2.0**SINGLE.bits) & (high > low)
    return xp.where(is_rounded & (SINGLE.eps * size > SINGLE.coef_error * extent), xp.nan, floats)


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
