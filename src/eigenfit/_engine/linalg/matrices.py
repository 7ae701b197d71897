"""Small matrices: arithmetic on their entries, reductions that keep their axes, and their parts."""

import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from eigenfit._engine.backend import Array, DType, backend_of, namespace

from .precision import precision_for, precision_of


def ratio(top: Array, bottom: Array) -> Array:
    """`top / bottom`, and zero where `bottom` is."""
    xp = namespace(bottom)
    is_zero = bottom == 0
    return xp.where(is_zero, 0.0, top / xp.where(is_zero, 1.0, bottom))


def quotient(top: Any, bottom: np.ndarray) -> np.ndarray:
    """The same for code that is written for the host alone."""
    return np.where(bottom == 0, 0.0, top / np.where(bottom == 0, 1.0, bottom))


def nonzero(array: Array) -> Array:
    """`array` with ones for zeros, safe to divide by."""
    return namespace(array).where(array == 0, 1.0, array)


def root(square: Array) -> Array:
    """A square root whose derivative at zero is zero."""
    xp = namespace(square)
    is_zero = square <= 0
    return xp.where(is_zero, 0.0, xp.sqrt(xp.where(is_zero, 1.0, square)))


def at_least(array: Array, floor: float) -> Array:
    return backend_of(array).at_least(array, floor)


def at_most(array: Array, ceiling: float) -> Array:
    return backend_of(array).at_most(array, ceiling)


def power_of_two(array: Array) -> Array:
    """The power of two just below each magnitude, kept clear of the float's limits."""
    backend = backend_of(array)
    precision = precision_for(backend.xp, array.dtype)
    safe = backend.at_least(backend.constant(array), 2 * precision.tiny / precision.eps)
    return backend.leading_bit(backend.at_most(safe, precision.huge / 4), precision.eps)


def total(array: Array, axis: int | tuple[int, int] = (-2, -1)) -> Array:
    return namespace(array).sum(array, axis=axis, keepdims=True)


def largest(array: Array, axis: int | tuple[int, int] = (-2, -1)) -> Array:
    return namespace(array).max(array, axis=axis, keepdims=True)


def least_positive(array: Array) -> Array:
    """The smallest entry above zero, or infinity."""
    xp = namespace(array)
    return xp.min(xp.where(array > 0, array, xp.inf), axis=(-2, -1), keepdims=True)


def lower_quartile(row: Array) -> Array:
    """Of the entries above zero."""
    xp = namespace(row)
    ordered = xp.sort(xp.where(row > 0, row, xp.inf), axis=-1)
    return xp.take_along_axis(ordered, count(row > 0) // 4, axis=-1)


def norm(array: Array, axis: int | tuple[int, int] = (-2, -1)) -> Array:
    xp = namespace(array)
    return xp.sqrt(xp.sum(array * array, axis=axis, keepdims=True))


def count(mask: Array, axis: int | tuple[int, int] = (-2, -1)) -> Array:
    backend = backend_of(mask)
    return backend.xp.sum(backend.cast(mask, backend.xp.int32), axis=axis, keepdims=True)


def anywhere(mask: Array) -> Array:
    """One flag per problem."""
    return namespace(mask).any(mask, axis=(-2, -1))


def all_finite(array: Array) -> Array:
    """One flag per problem."""
    xp = namespace(array)
    return xp.all(xp.isfinite(array), axis=(-2, -1))


def finisher(ok: Array, dtype: DType) -> Callable[[Array], Array]:
    """A function that casts an answer to `dtype`, and makes it NaN for problems that are not ok."""
    backend = backend_of(ok)
    if not backend.possibly_any(~ok):
        return lambda array: backend.cast(array, dtype)
    return lambda array: backend.xp.where(ok[..., None, None], backend.cast(array, dtype), math.nan)


def safe_norm(array: Array, axis: int | tuple[int, int] = (-2, -1)) -> Array:
    """`norm`, for entries whose squares may be out of range."""
    size = nonzero(largest(abs(array), axis))
    return size * norm(array / size, axis)


def diagonal(matrix: Array) -> Array:
    """The diagonal, as a row."""
    return backend_of(matrix).diagonal(matrix)[..., None, :]


def diagonal_matrix(row: Array) -> Array:
    backend = backend_of(row)
    index = backend.arange(row.shape[-1])
    return backend.xp.where(index[:, None] == index, row, 0.0)


def beside(*matrices: Array) -> Array:
    return backend_of(matrices[0]).concat(matrices, -1)


def above(*matrices: Array) -> Array:
    return backend_of(matrices[0]).concat(matrices, -2)


def with_zero_rows(matrix: Array, rows: int) -> Array:
    """`matrix` with zeros below it, if it has fewer than `rows` rows."""
    return matrix if matrix.shape[-2] >= rows else backend_of(matrix).pad_rows(matrix, rows)


def take_sorted(matrix: Array, order: Array, axis: int) -> Array:
    """The rows or the columns of `matrix`, in the `order` that `argsort` gave for them."""
    xp = namespace(matrix)
    if math.prod(order.shape) == order.shape[axis]:
        return xp.take(matrix, xp.reshape(order, (-1,)), axis=axis)
    shape = list(matrix.shape)
    shape[axis] = order.shape[axis]
    return xp.take_along_axis(matrix, xp.broadcast_to(order, tuple(shape)), axis=axis)


def asymmetric_entries(matrix: Array) -> Array:
    """Where a matrix differs from its transpose by more than rounding."""
    xp = namespace(matrix)
    deviations = xp.sqrt(xp.abs(diagonal(matrix)))
    allowed = precision_of(matrix).given_slack * deviations * deviations.mT
    return xp.abs(matrix - matrix.mT) > allowed


def safe_quotient(a: Any, b: Array) -> Array:
    """`a / b`, whose derivative by a b of any size is within range. JAX's own would square b."""
    backend = backend_of(b)
    if not backend.is_differentiable(b):
        return cast(Array, a / b)
    # XLA would rearrange a quotient of quotients into products that overflow.
    unit = 1 / power_of_two(nonzero(abs(b)))
    return cast(Array, (a * unit) / (b * unit))
