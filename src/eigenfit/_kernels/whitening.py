"""From a Gram matrix or a factor to W, where `x @ W` has orthonormal columns.

`W @ W.mT` then inverts the normal equations. For a deficient design, W spans only the
coefficients of minimum norm, so whatever is solved through it has minimum norm too.
"""

from typing import NamedTuple

from .._backend import Array, backend_of, compiled, namespace
from .matrices import (
    anywhere,
    count,
    diagonal,
    diagonal_matrix,
    invert_factor,
    largest,
    nonzero,
    norm,
    ratio,
    svd,
    total,
)
from .null_space import minimum_norm_basis
from .precision import precision_of

# A sound factor inverts a probe to eps·κ², far below this wherever it is then used.
PROBE_ERROR = 1e-2
# Rounding in a leverage or a projection, as a multiple of the rank threshold.
IDENTIFICATION_SLACK = 16


class Design(NamedTuple):
    """The columns of x in the solver's units, in which their spreads are near one."""

    units: Array
    """The user's coefficient is the solver's times this."""
    mean: Array
    spread: Array
    size: Array
    """Uncentred root mean squares, or one for a column of zeros; less for a column that was given
    more precisely than others, so that each has the same rounding in units of its size."""
    penalty: Array | None
    """The ridge on each coefficient, as a column."""
    threshold: Array
    """Of rank."""


class Whitening(NamedTuple):
    matrix: Array
    gain: Array
    """How much it can magnify an error."""
    squared: Array
    """True if it comes from the Gram matrix alone, whose errors it magnifies twice."""
    rank: Array
    identified: Array
    """For each coefficient, and last the intercept: whether the data determines it."""
    span: Array
    """An orthonormal basis for the rows in units of `Design.size`, among columns of zeros."""


@compiled
def whiten_gram(
    gram: Array, design: Design, noise: float, tolerance: float
) -> tuple[Whitening, Array]:
    """Whiten by Cholesky, and say where that cannot be trusted.

    Success proves nothing and failure need not show, so the verdict rests on the result alone.
    """
    backend = backend_of(gram)
    xp, order, batch = backend.xp, gram.shape[-1], gram.shape[:-2]
    # A constant column needs no factorisation to be found, so it is set aside here.
    used = design.spread > 0
    kept = diagonal_matrix(backend.cast(used, gram.dtype))
    gram = xp.where(used & used.mT, gram, backend.eye(order, gram.dtype))
    matrix = invert_factor(backend.cholesky(gram).mT)
    inverse = matrix @ matrix.mT
    probe = 2 + xp.cos(backend.cast(backend.arange(order), gram.dtype))[:, None]
    inverts = norm(gram @ (inverse @ probe) - probe) < PROBE_ERROR
    variances, column_squares = diagonal(inverse), total(inverse * inverse, -2)
    variances_hold = largest(noise * column_squares - 2 * tolerance * variances) < 0
    # The trace of the inverse bounds the smallest singular value from below.
    full_rank = total(xp.where(used, variances * (design.size * design.threshold) ** 2, 0.0)) < 0.25
    intercept = xp.all(used | (design.mean == 0), axis=-1, keepdims=True)
    whitening = Whitening(
        xp.where(used, matrix, 0.0),
        gain=total(column_squares) ** 0.25,
        squared=backend.full((*batch, 1, 1), True),
        rank=backend.cast(count(used), backend.full((), 0).dtype),
        identified=xp.concat([used, intercept], axis=-1),
        span=kept,
    )
    return whitening, anywhere(~(inverts & variances_hold & full_rank))


def _whiten_within(
    images: Array, basis: Array, used: Array, rank: Array, identified: Array, span: Array
) -> Whitening:
    """Whiten the `used` columns of `basis`, given the design's factor times that basis."""
    backend = backend_of(basis)
    xp, shape = backend.xp, rank.shape
    unused = diagonal_matrix(backend.cast(~used, basis.dtype))
    inverse = invert_factor(backend.qr_factor(xp.concat([images, unused], axis=-2)))
    matrix = xp.where(used, basis @ inverse, 0.0)
    rank = backend.cast(rank, backend.full((), 0).dtype)
    return Whitening(matrix, norm(matrix), backend.full(shape, False), rank, identified, span)


def _varying(factor: Array, design: Design) -> Array:
    """`factor` with exact zeros in the columns that are constant."""
    return namespace(factor).where(design.spread > 0, factor, 0.0)


@compiled
def whiten_factor(factor: Array, design: Design) -> Whitening:
    """Whiten a square factor, whatever its rank."""
    xp = namespace(factor)
    factor = _varying(factor, design)
    scaled = factor / design.size
    left, values, right = svd(scaled)
    kept = values > design.threshold
    pseudo_inverse = right.mT @ (xp.where(kept, 1 / nonzero(values), 0.0) * left.mT)
    null = xp.where(kept, 0.0, right).mT
    # One correction makes the small entries of the null vectors accurate in relative terms.
    null = null - pseudo_inverse @ (scaled @ null)
    noise = design.threshold * (1 + norm(pseudo_inverse, -1))
    basis, echelon = minimum_norm_basis(null, count(~kept), noise, (design.units / design.size).mT)
    share = design.mean / design.size
    drift = xp.abs(share @ echelon)
    allowed = IDENTIFICATION_SLACK * (xp.abs(share) @ xp.where(echelon == 0, 0.0, noise))
    intercept = xp.all(drift <= allowed * norm(echelon, -2), axis=-1, keepdims=True)
    identified = xp.concat([xp.all(echelon == 0, axis=-1)[..., None, :], intercept], axis=-1)
    used = diagonal(echelon) == 0
    span = xp.where(kept, right, 0.0).mT
    return _whiten_within(
        scaled @ basis, basis / design.size.mT, used, count(kept), identified, span
    )


def _sorted_orthonormal(columns: Array) -> Array:
    """An orthonormal basis. Taking the large rows first keeps the small ones accurate."""
    xp = namespace(columns)
    order = xp.argsort(-largest(xp.abs(columns), -1), axis=-2)

    def permuted(matrix: Array, rows: Array) -> Array:
        return xp.take_along_axis(matrix, xp.broadcast_to(rows, matrix.shape), axis=-2)

    return permuted(xp.linalg.qr(permuted(columns, order))[0], xp.argsort(order, axis=-2))


@compiled
def whiten_rows(rows: Array, weight: Array, design: Design) -> Whitening:
    """Whiten centred data with more columns than rows, making nothing of size p × p."""
    xp = namespace(rows)
    rows = _varying(rows / xp.sqrt(weight), design)
    left, values, right = svd(rows / design.size)
    # Many columns in step make the first singular value large, and the SVD's own error with it.
    kept = values > design.threshold + precision_of(rows).gram_noise * values[..., :1, :]
    if design.penalty is not None:
        # The penalised problem has full rank, so even the rows' rounding bears on its answer.
        kept = kept | (largest(design.penalty) > 0)
    # Minimum-norm and ridge coefficients are combinations of the rows, in the user's units.
    scale = 1 / design.units.mT
    span = xp.where(kept.mT, rows.mT @ left, 0.0) * scale
    basis = xp.where(kept.mT & (design.spread.mT > 0), _sorted_orthonormal(span) * scale, 0.0)
    basis = ratio(basis, largest(xp.abs(basis), -2))
    images, rank = rows @ basis, count(kept)
    right, share = xp.where(kept, right, 0.0), design.mean / design.size
    slack = IDENTIFICATION_SLACK * design.threshold + precision_of(rows).gram_noise
    intercept = norm(share - (share @ right.mT) @ right) <= slack * norm(share)
    identified = xp.concat([1 - total(right * right, -2) <= slack, intercept], axis=-1)
    if design.penalty is not None:
        images = xp.concat([images, xp.sqrt(design.penalty) * basis], axis=-2)
        penalised = largest(design.penalty) > 0
        rank, identified = xp.where(penalised, rows.shape[-1], rank), identified | penalised
    return _whiten_within(images, basis, kept.mT, rank, identified, right.mT)
