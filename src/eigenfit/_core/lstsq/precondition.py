"""The preconditioner W, for which X W has orthonormal columns, so that W Wᵀ inverts XᵀX.

For a deficient design W spans only the coefficients of minimum norm, so whatever is solved through
it has minimum norm too. With `Aliasing` it spans only those of the columns that are not omitted.
"""

import math
from functools import partial
from typing import NamedTuple

from eigenfit._core.summary.factor import gram_factor, projected_gram
from eigenfit._core.summary.triangle import compress
from eigenfit._engine.backend import Array, backend_of, compiled, namespace
from eigenfit._engine.linalg.aliasing import Aliasing
from eigenfit._engine.linalg.factorisations import (
    checked_cholesky,
    invert_factor,
    is_sound,
    reorthonormalised,
    revealing_svd,
)
from eigenfit._engine.linalg.matrices import (
    above,
    beside,
    count,
    diagonal,
    diagonal_matrix,
    largest,
    nonzero,
    norm,
    ratio,
    take_sorted,
    total,
    with_zero_rows,
)
from eigenfit._engine.linalg.precision import precision_of
from eigenfit._engine.primitives.blocks import Projection
from eigenfit._engine.primitives.projection import standardise, weighted_rows
from eigenfit._engine.primitives.sums import Sums
from eigenfit._engine.sources import Source

from .accuracy import SAFETY, Tolerances
from .aliases import leading_whitener
from .equilibrate import Equations, Rereader, Rereading, rank_threshold, with_exact_columns
from .null_space import minimum_norm_basis, null_noise

# The least singular value must clear the threshold of rank by this factor to be taken on trust.
RANK_MARGIN = 2
# Rounding in a leverage or a projection, as a multiple of the rank threshold.
IDENTIFICATION_SLACK = 16
# A Gram matrix this close to the identity loses under two bits to its Cholesky factor.
NEARLY_WHITE = 0.5

# Saved files hold the places of these names. A refined fit has the place after its method's.
SOLVER_NAMES = (
    *("cholesky", "cholesky+refinement", "svd", "svd+refinement", "dual"),
    *("cholesky-qr", "cholesky-qr+refinement"),
)
CHOLESKY, SVD, DUAL, CHOLESKY_QR = map(
    SOLVER_NAMES.index, ("cholesky", "svd", "dual", "cholesky-qr")
)


class Preconditioner(NamedTuple):
    matrix: Array
    growth: Array
    """About ‖X⁺‖, the most by which an error in the fitted values can grow in the coefficients."""
    method: Array
    """Its place in `SOLVER_NAMES`."""
    rank: Array
    identified: Array
    """For each coefficient, and last the intercept: whether the data determines it."""
    span: Array
    """An orthonormal basis for the rows over `Equations.span_units`, among columns of zeros."""

    @property
    def from_gram(self) -> Array:
        """True if it comes from the Gram matrix alone, whose errors it magnifies twice."""
        return (self.method == CHOLESKY) | (self.method == DUAL)


def precondition(
    equations: Equations, reread: Rereader, tolerances: Tolerances, aliasing: Aliasing | None = None
) -> Preconditioner:
    n = reread.summary.n
    by_rank = partial(_by_rank, center=tolerances.intercept, aliasing=aliasing)
    if equations.gram is None:
        return by_rank(*reread(), equations, n)
    preconditioner, doubtful = from_cholesky(equations, tolerances, aliasing is not None)
    if not backend_of(doubtful).possibly_any(doubtful):
        return preconditioner
    rows, how = reread()
    backend = rows.backend
    # A factor that has kept a digit can be mended by one more.
    has_digits = (tolerances.noise * preconditioner.growth**2 < 1)[..., 0, 0]
    if not how.from_factor and backend.possibly_any(doubtful & has_digits):
        again = partial(_by_second_factor, center=tolerances.intercept)
        old = preconditioner, doubtful
        preconditioner, doubtful = rows.when(
            doubtful & has_digits, again, old, how, preconditioner, equations
        )
    return rows.when(doubtful, by_rank, preconditioner, how, equations, n)


def row_whitener(equations: Equations, reread: Rereader, center: bool) -> Array:
    """A ridge fit's `Fit.whitener`, but within the span of its rows."""
    assert equations.gram is not None
    assert equations.penalty is not None
    gram = equations.gram - diagonal_matrix(equations.penalty.mT)
    factor = _factor(*reread(), equations._replace(gram=gram, penalty=None), center)
    w = _from_wide_rows(_varying(factor, equations), equations, False).matrix
    return w * nonzero(equations.spread).mT


def _by_second_factor(
    rows: Source, how: Rereading, first: Preconditioner, equations: Equations, center: bool
) -> tuple[Preconditioner, Array]:
    sums = rows.x_alone().projected(Projection(how.x, first.matrix)).sums(gram=True)
    return _factored_again(first, sums, equations, center)


def _by_rank(
    rows: Source,
    how: Rereading,
    equations: Equations,
    n: Array,
    center: bool,
    aliasing: Aliasing | None,
) -> Preconditioner:
    """From a factor that is accurate enough to show the rank."""
    factor = _varying(_factor(rows, how, equations, center), equations)
    if aliasing is not None:
        return _omitting(factor, equations, aliasing)
    # If the columns may differ in their rounding, the rank and the span are in different units.
    is_uneven = rows.is_coarse or how.from_factor
    equations = with_exact_columns(equations, rows)
    if equations.gram is None:
        return _from_wide_rows(factor, equations, is_uneven)
    return _from_factor(factor, equations, is_uneven, n - int(center))


def _factor(rows: Source, how: Rereading, equations: Equations, center: bool) -> Array:
    """F with Fᵀ F = `gram`: square, or the rows themselves if they are wide."""
    gram = equations.gram
    penalty = equations.penalty
    if gram is None:
        return rows.gather(weighted_rows, how.x) / equations.weight**0.5
    if not how.from_factor:
        return gram_factor(rows, how.x, gram, penalty, center=center, least=math.inf)
    factor = rows.gather(standardise, how.x)
    if penalty is not None:
        factor = above(factor, diagonal_matrix(penalty.mT**0.5))
    return compress(with_zero_rows(factor, rows.columns), rows.columns)


@compiled
def _span(factor: Array, rank: Array, equations: Equations) -> Array:
    backend = backend_of(factor)
    right = revealing_svd(factor / equations.span_units, equations.threshold)[2]
    return backend.xp.where(backend.arange(right.shape[-2]) < rank, right.mT, 0.0)


def _spanned(left: Array, kept: Array, factor: Array, equations: Equations) -> Array:
    """The same from the `kept` left singular vectors in other units.

    As a product it has the span to a rounding or two, which a library's Q need not.
    """
    backend = backend_of(factor)
    images = backend.xp.where(kept.mT, (factor / equations.span_units).mT @ left, 0.0)
    basis = backend.xp.where(kept.mT, images @ invert_factor(backend.qr_factor(images)), 0.0)
    return reorthonormalised(reorthonormalised(basis.mT)).mT


def _omitting(factor: Array, equations: Equations, aliasing: Aliasing) -> Preconditioner:
    xp = namespace(factor)
    w = leading_whitener(factor, equations, aliasing)
    kept = diagonal(w) != 0
    rank = count(kept)
    identified = beside(kept, xp.ones_like(kept[..., :1]))
    method = xp.full_like(rank, SVD)
    return Preconditioner(w, norm(w), method, rank, identified, _span(factor, rank, equations))


@compiled
def from_cholesky(
    equations: Equations, tolerances: Tolerances, omits: bool
) -> tuple[Preconditioner, Array]:
    """W = R⁻¹ for the Gram matrix Rᵀ R, and whether that is in doubt."""
    assert equations.gram is not None
    backend = backend_of(equations.xy)
    xp = backend.xp
    gram = equations.gram
    size = equations.size
    identity = backend.eye(gram.shape[-1], gram.dtype)

    # A constant column needs no factorisation to be found, so it is set aside here.
    used = equations.spread > 0
    has_intercept = used[..., :1]
    if has_constants := backend.possibly_any(~used):
        gram = xp.where(used & used.mT, gram, identity)
        size = xp.where(used, size, 0.0)
        # A model that `omits` it leaves the constant to the intercept.
        is_apart = used | (equations.x(equations.mean.high) == 0) | omits
        has_intercept = xp.all(is_apart, axis=-1, keepdims=True)
    lower, is_factor = checked_cholesky(gram)
    may_have_failed = backend.possibly_any(~is_factor)
    w = invert_factor(lower.mT) if may_have_failed else backend.invert_upper(lower.mT)
    w = xp.where(used, w, 0.0) if has_constants else w
    variances = backend.row_squares(w)

    # A standard error errs by half the sums' noise over the least eigenvalue.
    for_accuracy = SAFETY * tolerances.noise / (2 * tolerances.whitener_error)
    least = for_accuracy + (RANK_MARGIN * equations.threshold * size) ** 2
    doubtful = ~(is_factor & _is_plainly_sound(variances, least))
    if backend.possibly_any(doubtful & is_factor):
        doubtful = backend.when(doubtful & is_factor, lambda: ~is_sound(gram, least), doubtful)

    rank = count(used)
    preconditioner = Preconditioner(
        w,
        growth=xp.where(is_factor[..., None, None], xp.sqrt(total(variances)), xp.inf),
        method=backend.full(rank.shape, CHOLESKY, rank.dtype),
        rank=rank,
        identified=beside(used, has_intercept),
        span=xp.where(used, identity, 0.0) if has_constants or w.ndim > 2 else identity,
    )
    return preconditioner, doubtful


def _is_plainly_sound(variances: Array, least: Array) -> Array:
    """A test that passes only sound matrices, from the diagonal of the inverse.

    The trace of an inverse is at least its largest eigenvalue.
    """
    return (least @ variances < 1)[..., 0, 0]


@compiled
def _factored_again(
    first: Preconditioner, sums: Sums, equations: Equations, center: bool
) -> tuple[Preconditioner, Array]:
    """From the `sums` of X W, whose Gram matrix shows what W lacks. Also whether it is in doubt.

    A second Cholesky factor then makes it as good as QR's (Yamamoto and others 2015).
    """
    backend = backend_of(first.matrix)
    w = first.matrix
    gram = projected_gram(sums, w, equations.penalty, center)
    gram = gram + diagonal_matrix(backend.cast(equations.spread == 0, w.dtype))
    is_near = norm(gram - backend.eye(w.shape[-1], w.dtype))[..., 0, 0] < NEARLY_WHITE
    w = w @ backend.inverse_cholesky(gram)
    variances = backend.row_squares(w)
    least = (RANK_MARGIN * equations.threshold * equations.size) ** 2
    method = backend.xp.full_like(first.method, CHOLESKY_QR)
    second = first._replace(matrix=w, growth=backend.xp.sqrt(total(variances)), method=method)
    return second, ~(is_near & _is_plainly_sound(variances, least))


def _within(
    images: Array, basis: Array, used: Array, rank: Array, identified: Array, span: Array
) -> Preconditioner:
    """W within the `used` columns of `basis`, given the design's factor times that basis."""
    backend = backend_of(basis)
    unused = diagonal_matrix(backend.cast(~used, basis.dtype))
    w = backend.xp.where(used, basis @ invert_factor(backend.qr_factor(above(images, unused))), 0.0)
    return Preconditioner(w, norm(w), backend.xp.full_like(rank, SVD), rank, identified, span)


def _varying(factor: Array, equations: Equations) -> Array:
    """`factor` with exact zeros in the columns that are constant."""
    return namespace(factor).where(equations.spread > 0, factor, 0.0)


@compiled
def _from_factor(
    factor: Array, equations: Equations, is_uneven: bool, most: Array
) -> Preconditioner:
    """From a square factor of any rank up to the `most` that its rows allow, by its SVD."""
    xp = namespace(factor)
    scaled = factor / equations.size
    left, values, right = revealing_svd(scaled, equations.threshold)
    kept = values > equations.threshold
    whitener = xp.where(kept, right / nonzero(values), 0.0).mT
    null = xp.where(kept, 0.0, right).mT
    # One correction makes the small entries of the null vectors accurate in relative terms.
    null = null - whitener @ (left.mT @ (scaled @ null))
    rank = count(kept)
    noise = null_noise(scaled, rank, whitener, equations, most)
    units = (equations.x(equations.units) / equations.size).mT
    basis, echelon = minimum_norm_basis(null, count(~kept), noise, units)
    share = equations.x(equations.mean.high) / equations.size
    drift = xp.abs(share @ echelon)
    allowed = IDENTIFICATION_SLACK * (xp.abs(share) @ xp.where(echelon == 0, 0.0, noise.worst))
    intercept = xp.all(drift <= allowed * norm(echelon, -2), axis=-1, keepdims=True)
    identified = xp.concat([xp.all(echelon == 0, axis=-1)[..., None, :], intercept], axis=-1)
    used = diagonal(echelon) == 0
    span = _spanned(left, kept, factor, equations) if is_uneven else xp.where(kept, right, 0.0).mT
    return _within(scaled @ basis, basis / equations.size.mT, used, rank, identified, span)


def _sorted_orthonormal(columns: Array) -> Array:
    """An orthonormal basis. Taking the large rows first keeps the small ones accurate."""
    xp = namespace(columns)
    order = xp.argsort(-largest(xp.abs(columns), -1), axis=-2)
    basis = backend_of(columns).qr(take_sorted(columns, order, -2))[0]
    return take_sorted(basis, xp.argsort(order, axis=-2, stable=False), -2)


@compiled
def _from_wide_rows(rows: Array, equations: Equations, is_uneven: bool) -> Preconditioner:
    """From centred rows that are fewer than the columns, making nothing of size p × p."""
    xp = namespace(rows)
    scaled = rows / equations.size
    threshold = equations.threshold
    if equations.penalty is not None:
        # The penalised problem has full rank, so only the rounding of the products is left out.
        arithmetic = rank_threshold(precision_of(rows).eps, 1) * norm(scaled)
        threshold = xp.where(largest(equations.penalty) > 0, arithmetic, threshold)
    left, values, right = revealing_svd(scaled, threshold)
    kept = values > threshold
    # Minimum-norm and ridge coefficients are combinations of the rows, in the user's units.
    scale = 1 / equations.x(equations.units).mT
    span = xp.where(kept.mT, rows.mT @ left, 0.0) * scale
    basis = xp.where(kept.mT & (equations.spread.mT > 0), _sorted_orthonormal(span) * scale, 0.0)
    basis = ratio(basis, largest(xp.abs(basis), -2))
    images = rows @ basis
    rank = count(kept)
    right = _spanned(left, kept, rows, equations).mT if is_uneven else xp.where(kept, right, 0.0)
    share = equations.x(equations.mean.high) / equations.span_units
    slack = IDENTIFICATION_SLACK * equations.threshold + precision_of(rows).gram_noise
    intercept = norm(share - (share @ right.mT) @ right) <= slack * norm(share)
    identified = xp.concat([1 - total(right * right, -2) <= slack, intercept], axis=-1)
    if equations.penalty is not None:
        images = xp.concat([images, xp.sqrt(equations.penalty) * basis], axis=-2)
        penalised = largest(equations.penalty) > 0
        rank = xp.where(penalised, rows.shape[-1], rank)
        identified = identified | penalised
    return _within(images, basis, kept.mT, rank, identified, right.mT)
