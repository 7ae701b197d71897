"""Products with the standardised rows Z, and with a symmetric matrix."""

from eigenfit._engine.backend import Array, backend_of, primitive
from eigenfit._engine.linalg.matrices import total
from eigenfit._engine.linalg.precision import widened
from eigenfit._engine.linalg.products import cross
from eigenfit._engine.linalg.row_products import rows_times

from .blocks import Block, Projection, Standardisation, root_weighted, times


@primitive
def standardise(block: Block, how: Standardisation) -> Array:
    """Z itself."""
    return how.apply(block.read().x)


def _column_major_product(rows: Array, matrix: Array) -> Array:
    return (matrix.mT @ rows.mT).mT


@primitive
def project(block: Block, projection: Projection) -> Array:
    """Z V, plus an offset: predictions, scores and whitened coordinates."""
    # The images of variables become components, which are stored as rows.
    multiply = rows_times if block.row_scaling is None else _column_major_product
    return projection.apply(block.read().x, multiply)


@primitive
def row_squares(values: Array) -> Array:
    """The sum of the squares in each row."""
    return backend_of(values).row_squares(values)


@primitive
def back_project(block: Block, how: Standardisation, columns: Array) -> Array:
    """Zᵀ U, for the matrix U of `columns` with a row for each of the block's."""
    return cross(columns, standardise(block, how)).mT


@primitive
def gram_times(block: Block, how: Standardisation, vectors: Array) -> Array:
    """V Zᵀ W Z, for `vectors` V as rows and weights W, without the Gram matrix.

    If `how` has no `low` part its shift is small, and is taken from the products, not the rows.
    """
    block = block.read()
    x = block.x
    backend = backend_of(x)
    vectors = backend.cast(times(vectors, how.multiplier), x.dtype)
    if how.shift is None or how.low is not None:
        x = how._replace(multiplier=None).apply(x)
        image = cross(times(backend.matmul(vectors, x.mT).mT, block.weights), x)
    else:
        scores = times((backend.matmul(vectors, x.mT) - vectors @ how.shift.mT).mT, block.weights)
        image = cross(scores, x) - widened(total(scores, -2).mT * how.shift)
    return image if how.multiplier is None else image * backend.cast(how.multiplier, image.dtype)


@primitive
def symmetric_times(matrix: Array, vectors: Array) -> Array:
    """`vectors @ matrix` in the widest float. A replacement may read only one triangle."""
    # BLAS is twice as fast this way round.
    return widened(backend_of(matrix).cast(vectors, matrix.dtype) @ matrix)


def weighted_rows(block: Block, how: Standardisation) -> Array:
    """√W Z, whose plain products are the weighted ones."""
    return root_weighted(standardise(block, how), block.weights)
