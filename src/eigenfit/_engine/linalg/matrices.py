"""Taking matrices apart and putting them together."""

from eigenfit._engine.backend import Array, backend_of, namespace

from .precision import precision_of


def diagonal(matrix: Array) -> Array:
    """The diagonal, as a row."""
    return namespace(matrix).linalg.diagonal(matrix)[..., None, :]


def diagonal_matrix(row: Array) -> Array:
    backend = backend_of(row)
    index = backend.arange(row.shape[-1])
    return backend.xp.where(index[:, None] == index, row, 0.0)


def beside(*matrices: Array) -> Array:
    return namespace(matrices[0]).concat(matrices, axis=-1)


def above(*matrices: Array) -> Array:
    return namespace(matrices[0]).concat(matrices, axis=-2)


def with_zero_rows(matrix: Array, rows: int) -> Array:
    """`matrix` with zeros below it, if it has fewer than `rows` rows."""
    return matrix if matrix.shape[-2] >= rows else backend_of(matrix).pad_rows(matrix, rows)


def take_sorted(matrix: Array, order: Array, axis: int) -> Array:
    """The rows or the columns of `matrix`, in the `order` that `argsort` gave for them."""
    xp, shape = namespace(matrix), list(matrix.shape)
    shape[axis] = order.shape[axis]
    return xp.take_along_axis(matrix, xp.broadcast_to(order, tuple(shape)), axis=axis)


def asymmetric_entries(matrix: Array) -> Array:
    """Where a matrix differs from its transpose by more than rounding."""
    xp = namespace(matrix)
    deviations = xp.sqrt(xp.abs(diagonal(matrix)))
    allowed = precision_of(matrix).given_slack * deviations * deviations.mT
    return xp.abs(matrix - matrix.mT) > allowed
