"""Factorisations of small matrices, and projections off orthonormal axes."""

from eigenfit._engine.backend import Array, backend_of, namespace

from .matrices import anywhere, norm, ratio, take_sorted, with_zero_rows
from .noise import fixed_noise
from .precision import precision_of

# A Cholesky factor gives back a diagonal near one to some roundings, even of float32. Where the
# factorisation has failed, the miss is of the size of the entries.
FACTORED = 1e-4


def descending_eigh(matrix: Array) -> tuple[Array, Array]:
    """Eigenvalues as a column, largest first, and their eigenvectors as rows."""
    backend = backend_of(matrix)
    values, vectors = backend.eigh(matrix)
    return backend.xp.flip(values, axis=-1)[..., None], backend.xp.flip(vectors.mT, axis=-2)


def square_factor(rows: Array) -> Array:
    """R of the QR decomposition, square even if there are few rows."""
    return backend_of(rows).qr_factor(with_zero_rows(rows, rows.shape[-1]))


def svd(matrix: Array) -> tuple[Array, Array, Array]:
    """The thin SVD, with singular values as a column."""
    xp = namespace(matrix)
    # Under tracing, bad input gets this far, and LAPACK may never return from an infinity.
    finite = xp.where(xp.isfinite(matrix), matrix, 0.0)
    left, values, right = backend_of(matrix).svd(finite)
    return left, values[..., None], right


def graded_svd(matrix: Array) -> tuple[Array, Array, Array]:
    """The same, keeping the digits of small singular values that come from small columns.

    With the large columns first, the reductions within an SVD keep the small ones apart from them.
    """
    backend = backend_of(matrix)
    xp = backend.xp
    rows, columns = matrix.shape[-2:]
    turn = None
    if rows < columns:
        # Those of a wide matrix pivot on its first rows, in which a large column may happen to be
        # small. Mixing the rows makes that improbable, and rounds each column only by its own size.
        turn = backend.cast(fixed_noise(backend, (), rows, rows, orthonormal=True), matrix.dtype)
        matrix = turn @ matrix
    order = xp.argsort(-xp.max(abs(matrix), axis=-2, keepdims=True), axis=-1)
    left, values, right = svd(take_sorted(matrix, order, -1))
    left = left if turn is None else turn.mT @ left
    return left, values, take_sorted(right, xp.argsort(order, axis=-1, stable=False), -1)


def reorthonormalised(rows: Array) -> Array:
    """Nearly orthonormal rows, or zeros, with their error squared by a Newton step."""
    return rows + (rows - (rows @ rows.mT) @ rows) / 2


def revealing_svd(matrix: Array, negligible: Array) -> tuple[Array, Array, Array]:
    """The SVD of a square or wide matrix, with errors that are those of a product.

    A decomposition leaves a null singular value at anything up to some hundred roundings of the
    first, depending on the library. So each left vector is multiplied out. The long images span the
    rows, and what the short ones have outside that span is measured on its own. Values that are all
    `negligible` are left in no order.
    """
    backend = backend_of(matrix)
    xp = backend.xp
    left, values, right = svd(matrix)
    doubt = precision_of(matrix).eps ** 0.5 * values[..., :1, :]
    is_clear = values > doubt
    images = left.mT @ matrix
    clear = xp.where(is_clear, ratio(images, values), 0.0)
    clear = reorthonormalised(reorthonormalised(clear))
    rest = xp.where(is_clear, 0.0, deflate(images, clear))

    def resolved() -> tuple[Array, Array, Array]:
        # The clear directions are kept just above the others, so that the two cannot mix.
        turn, small, axes = svd(rest + 2 * doubt * clear)
        return left @ turn, small, axes

    measured = (left, norm(rest, -1), right)
    others = backend.when(anywhere(norm(rest) > negligible), resolved, measured)
    return (
        xp.where(is_clear.mT, left, others[0]),
        xp.where(is_clear, values, others[1]),
        xp.where(is_clear, clear, others[2]),
    )


def invert_factor(upper: Array) -> Array:
    return backend_of(upper).invert_factor(upper)


def inverse_cholesky(matrix: Array) -> Array:
    return backend_of(matrix).inverse_cholesky(matrix)


def deflate(rows: Array, axes: Array | None) -> Array:
    """`rows` without their parts along the orthonormal rows `axes`."""
    if axes is None:
        return rows
    axes = backend_of(rows).cast(axes, rows.dtype)
    return rows - (rows @ axes.mT) @ axes


def remainder_of(rows: Array, axes: Array) -> Array:
    """The same, projecting twice. The second projection takes out the rounding of the first."""
    return deflate(deflate(rows, axes), axes)


def is_sound(gram: Array, least: Array | float) -> Array:
    """Whether a Gram matrix with a diagonal near one has no eigenvalue below `least`.

    That is so if it still has a Cholesky factor once `least` is taken from its diagonal, and so
    `least` may be a row. The rounding of a Gram matrix is relative to each column's own spread, so
    the units that were scaled away do not matter (Demmel and Veselić 1992).
    """
    return checked_cholesky(gram - least * backend_of(gram).eye(gram.shape[-1], gram.dtype))[1]


def checked_cholesky(gram: Array) -> tuple[Array, Array]:
    """The lower factor of a matrix with a diagonal near one, and whether there is one."""
    backend = backend_of(gram)
    lower = backend.cholesky(gram)
    # On a GPU, Cholesky fails without saying so.
    is_factor = abs(backend.row_squares(lower)[..., 0] - backend.diagonal(gram)) < FACTORED
    return lower, backend.xp.all(is_factor & (backend.diagonal(lower) > 0), axis=-1)
