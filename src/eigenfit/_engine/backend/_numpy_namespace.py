"""NumPy's Array API namespace, with its most used functions made direct.

On small arrays, the Python layers of `numpy.sum` take several times as long as the sum.
"""

import inspect
from functools import partial
from typing import Any

import numpy as np
from array_api_compat.numpy import *  # noqa: F403
from array_api_compat.numpy import __array_namespace_info__, linalg  # noqa: F401

sum = partial(np.add.reduce, axis=None)
max = partial(np.maximum.reduce, axis=None)
min = partial(np.minimum.reduce, axis=None)
any = partial(np.logical_or.reduce, axis=None)
all = partial(np.logical_and.reduce, axis=None)
argmax = np.ndarray.argmax
sign = np.sign
# Only NumPy's own arrays come here, so no other library need be asked whether it overrides these.
where = inspect.unwrap(np.where)
concat = inspect.unwrap(np.concatenate)


def ones_like(array: Any) -> Any:
    result = np.empty_like(array)
    result.fill(1)
    return result


def zeros_like(array: Any) -> Any:
    return np.zeros(array.shape, array.dtype)


def full_like(array: Any, value: Any) -> Any:
    result = np.empty(array.shape, array.dtype)
    result.fill(value)
    return result


def reshape(array: Any, shape: tuple[int, ...], *, copy: bool | None = None) -> Any:
    return (array.copy() if copy else array).reshape(shape)


def broadcast_to(array: Any, shape: tuple[int, ...]) -> Any:
    return array if getattr(array, "shape", None) == shape else np.broadcast_to(array, shape)


def argsort(array: Any, *, axis: int = -1, stable: bool = True) -> Any:
    return array.argsort(axis, stable=stable)


def cumulative_sum(array: Any, *, axis: int | None = None) -> Any:
    return array.cumsum(axis)


def astype(array: Any, dtype: Any, *, copy: bool = True) -> Any:
    return array.astype(dtype, copy=copy)


def flip(array: Any, *, axis: int | None = None) -> Any:
    if axis is None:
        return np.flip(array)
    return array[(*[slice(None)] * (axis % array.ndim), slice(None, None, -1))]


def take_along_axis(array: Any, indices: Any, *, axis: int = -1) -> Any:
    if array.ndim == 2 and axis == -1 and len(indices) == len(array):
        return array[np.arange(len(array))[:, None], indices]
    return np.take_along_axis(array, indices, axis)


def take(array: Any, indices: Any, *, axis: int | None = None) -> Any:
    # numpy.take would first copy the whole of an array that is not in row-major order.
    if axis == 0 and not array.flags.c_contiguous:
        return array[indices]
    return array.take(indices, axis)
