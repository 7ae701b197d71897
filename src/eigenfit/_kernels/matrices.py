"""Small operations on stacks of matrices."""

import math
from collections.abc import Callable

from .._backend import Array, DType, backend_of, namespace
from .precision import precision_of


def ratio(top: Array, bottom: Array) -> Array:
    """`top / bottom`, and zero where `bottom` is."""
    xp = namespace(bottom)
    return xp.where(bottom == 0, 0.0, top / nonzero(bottom))


def nonzero(array: Array) -> Array:
    """`array` with ones for zeros, safe to divide by."""
    return namespace(array).where(array == 0, 1.0, array)


def root(square: Array) -> Array:
    """A square root whose derivative at zero is zero."""
    xp = namespace(square)
    return xp.where(square <= 0, 0.0, xp.sqrt(xp.where(square <= 0, 1.0, square)))


def at_least(array: Array, floor: float) -> Array:
    return namespace(array).where(array < floor, floor, array)


def at_most(array: Array, ceiling: float) -> Array:
    return namespace(array).where(array > ceiling, ceiling, array)


def total(array: Array, axis: int | tuple[int, int] = (-2, -1)) -> Array:
    return namespace(array).sum(array, axis=axis, keepdims=True)


def largest(array: Array, axis: int | tuple[int, int] = (-2, -1)) -> Array:
    return namespace(array).max(array, axis=axis, keepdims=True)


def norm(array: Array, axis: int | tuple[int, int] = (-2, -1)) -> Array:
    return namespace(array).sqrt(total(array * array, axis))


def count(mask: Array, axis: int | tuple[int, int] = (-2, -1)) -> Array:
    xp = namespace(mask)
    return xp.sum(xp.astype(mask, xp.int32), axis=axis, keepdims=True)


def anywhere(mask: Array) -> Array:
    """One flag per problem."""
    return namespace(mask).any(mask, axis=(-2, -1))


def all_finite(array: Array) -> Array:
    """One flag per problem."""
    return ~anywhere(~namespace(array).isfinite(array))


def finisher(ok: Array, dtype: DType) -> Callable[[Array], Array]:
    """A function that casts an answer to `dtype`, and makes it NaN for problems that are not ok."""
    backend = backend_of(ok)
    if not backend.maybe(~ok):
        return lambda array: backend.cast(array, dtype)
    return lambda array: backend.xp.where(ok[..., None, None], backend.cast(array, dtype), math.nan)


def diagonal(matrix: Array) -> Array:
    """The diagonal, as a row."""
    return namespace(matrix).linalg.diagonal(matrix)[..., None, :]


def diagonal_matrix(row: Array) -> Array:
    backend = backend_of(row)
    index = backend.arange(row.shape[-1])
    return backend.xp.where(index[:, None] == index, row, 0.0)


def power_of_two(array: Array) -> Array:
    """The power of two just below each magnitude, kept clear of the float's limits.

    It comes from the gap to the next float, because `2 ** n` is not exact on every device.
    """
    xp, precision = namespace(array), precision_of(array)
    safe = at_most(at_least(array, 2 * precision.tiny / precision.eps), precision.huge / 4)
    return (xp.nextafter(safe, 2 * safe) - safe) / precision.eps


def descending_eigh(matrix: Array) -> tuple[Array, Array]:
    """Eigenvalues as a column, largest first, and their eigenvectors as rows."""
    backend = backend_of(matrix)
    values, vectors = backend.eigh(matrix)
    return backend.xp.flip(values, axis=-1)[..., None], backend.xp.flip(vectors.mT, axis=-2)


def svd(matrix: Array) -> tuple[Array, Array, Array]:
    """The thin SVD, with singular values as a column."""
    xp = namespace(matrix)
    # Under tracing, bad input gets this far, and LAPACK may never return from an infinity.
    left, values, right = xp.linalg.svd(
        xp.where(xp.isfinite(matrix), matrix, 0.0), full_matrices=False
    )
    return left, values[..., None], right


def invert_factor(upper: Array) -> Array:
    """The inverse of an upper triangular factor; meaningless, but no error, if it has none."""
    backend = backend_of(upper)
    xp = backend.xp
    upper = xp.where(xp.isfinite(upper), xp.triu(upper), 0.0)
    missing = backend.cast(diagonal(upper) == 0, upper.dtype)
    return backend.invert_upper(upper + diagonal_matrix(missing))
