"""Small eigenvalues of a given covariance matrix, from Schur complements.

A decomposition errs in proportion to the largest eigenvalue. Once the large ones are locked, the
variables are regressed on their scores: S = C - Bᵀ B with B = (V C Vᵀ)^(-1/2) V C. Each entry of S
errs only in proportion to its own two variables, and S has the eigenvalues that are left.
"""

from functools import partial
from typing import Any, NamedTuple

from eigenfit._engine.backend import Array, backend_of, compiled, namespace
from eigenfit._engine.linalg.double_word import as_double_word, subtract
from eigenfit._engine.linalg.exact_products import exact_cross, slice_columns
from eigenfit._engine.linalg.factorisations import deflate, inverse_cholesky
from eigenfit._engine.linalg.matrices import (
    anywhere,
    count,
    diagonal,
    diagonal_matrix,
    least_positive,
    norm,
    take_sorted,
    total,
)
from eigenfit._engine.linalg.precision import DOUBLE, SINGLE, Precision, precision_of, widened
from eigenfit._engine.operators import GivenMatrix
from eigenfit._engine.operators.iteration import Locked
from eigenfit._engine.operators.plan import Plan

from .axes import beyond_rounding
from .eigenpairs import (
    KRYLOV,
    Eigenpairs,
    joined_pairs,
    orthonormalise,
    places,
    top_eigenpairs,
)

# Variables count as alike while the first eigenvalue is within this factor of what it would be if
# all were as quiet as the quietest. Their own rounding then hides about as much as the solver's.
ALIKE = 100
# Exact slices for a complement in float32, where plain products would leave 1e-7 of the first.
COMPLEMENT_DEPTH = 2


class Progress(NamedTuple):
    pairs: Eigenpairs
    before: Array
    locked: Array
    """How many pairs were locked before the last decomposition, and after it."""
    resolution: Array
    """Values of the last decomposition up to this cannot be told from zero."""
    indefinite: Array
    pending: Array
    complement: Any = None
    """The matrix of the last decomposition."""


def complement_pairs(
    matrix: Array, start: Progress, variances: Array, rounding: Array, plan: Plan, data: Precision
) -> Progress:
    """Find the eigenvalues that are not locked again, as those of a Schur complement."""
    backend = backend_of(matrix)
    k = start.pairs.values.shape[-2]

    def step(old: Progress) -> Progress:
        left, axes, live, floor = _complement(old, variances, data)
        pairs = old.pairs
        locked = Locked(axes, k - old.locked, floor)
        operator = GivenMatrix(left, precision_of(left))
        size = total(abs(diagonal(left)))
        decompose = partial(top_eigenpairs, operator, k, size, plan, locked)
        nothing = pairs._replace(values=0 * pairs.values, lowest=0 * pairs.lowest)
        more = backend.when(anywhere(live > 0), decompose, nothing)
        return _next_progress(old, axes, more, live, rounding, data)._replace(complement=left)

    return backend.loop(step, start._replace(complement=widened(matrix)))._replace(complement=None)


def _assess(
    pairs: Eigenpairs, before: Array, top: Array, single: Array, variances: Array, data: Precision
) -> Progress:
    """`single` says if the solver ran in float32, and `variances` are of the live variables."""
    xp = namespace(top)
    values = pairs.values
    place = places(pairs.values)
    resolution = xp.where(single, SINGLE.gram_noise * top, DOUBLE.given_null_share * top)
    trusted = xp.where(single, SINGLE.trusted_share * top, DOUBLE.trusted_share * top)
    locked = count((place < before) | (values >= trusted))
    coarse = (place >= locked) & (data.variance_error * values < resolution)
    graded = top > ALIKE * variances.shape[-1] * least_positive(variances)
    pending = anywhere(coarse & (single | graded) & (locked > before)) & pairs.ok
    return Progress(pairs, before, locked, resolution, xp.zeros_like(pending), pending)


@compiled
def first_progress(pairs: Eigenpairs, variances: Array, data: Precision) -> Progress:
    top = pairs.values[..., :1, :]
    in_own_type = (pairs.solver == KRYLOV)[..., None, None] | (precision_of(top) is SINGLE)
    single = in_own_type & (data.bits == SINGLE.bits)
    return _assess(pairs, count(top < top), top, single, variances, data)


@compiled
def _complement(
    old: Progress, variances: Array, data: Precision
) -> tuple[Array, Array, Array, Array]:
    """The complement, the locked axes, the live variables' variances, and a harmless error."""
    backend = backend_of(variances)
    pairs, before, locked, *_ = old
    xp = backend.xp
    place = places(pairs.values)
    is_new = (place >= before) & (place < locked)
    vectors = xp.where(is_new, pairs.vectors, 0.0)
    images = vectors @ old.complement
    small = images @ vectors.mT + diagonal_matrix(backend.cast(~is_new.mT, images.dtype))
    factor = inverse_cholesky(small).mT @ images
    # The factor is a step of the power method, so its small loadings are better than the vectors'.
    axes = orthonormalise(xp.where(is_new, factor, pairs.vectors), place < locked)
    if precision_of(factor) is SINGLE:
        sliced = slice_columns(as_double_word(factor), COMPLEMENT_DEPTH)
        explained = exact_cross(sliced.slices, sliced).scaled(sliced.scale.mT)
        # The factor's own rounding leaves errors along the locked axes, and those can be removed.
        matrix = subtract(as_double_word(old.complement), explained).high
        matrix = deflate(deflate(matrix, axes).mT, axes)
    else:
        matrix = old.complement - factor.mT @ factor
    matrix = (matrix + matrix.mT) / 2

    first = pairs.values[..., :1, :]
    left = diagonal(matrix)
    rounding = data.gram_noise * variances
    # Leaving variables out must not move any variance that the contract covers.
    unnoticed = data.variance_error * data.variance_range * first / variances.shape[-1]
    uncovered = norm(matrix / first) <= data.given_null_share
    spent = xp.where(uncovered, rounding, xp.minimum(rounding, unnoticed))
    live = xp.abs(left) > xp.maximum(spent, DOUBLE.gram_noise * variances)
    live = live & (diagonal(old.complement) != 0)
    variances = xp.where(live, variances, 0.0)
    matrix = xp.where(live & live.mT, matrix, 0.0)
    return matrix, axes, variances, data.eps * least_positive(variances)


@compiled
def _next_progress(
    old: Progress, axes: Array, more: Eigenpairs, variances: Array, rounding: Array, data: Precision
) -> Progress:
    xp = namespace(axes)
    top = more.values[..., :1, :]
    more = more._replace(vectors=xp.where(variances > 0, more.vectors, 0.0))
    # The complement's rounding has eigenvectors too, largely along the locked axes. They are
    # judged now, because with those parts taken out they would pass for quiet components.
    real = beyond_rounding(more, rounding, data.given_null_share * old.pairs.values[..., :1, :])
    values = xp.where(real & (norm(deflate(more.vectors, axes), -1) > 0.5), more.values, 0.0)
    order = xp.argsort(-values, axis=-2)
    values, vectors = (take_sorted(array, order, -2) for array in (values, more.vectors))
    pairs = joined_pairs(old.pairs, old.locked, axes, more._replace(values=values, vectors=vectors))
    single = xp.zeros_like(top > 0) | (precision_of(top) is SINGLE)
    # Complements magnify the matrix's rounding, so only a gross negative value counts here.
    negative = anywhere(more.lowest < -(data.given_slack**0.5) * total(variances))
    progress = _assess(pairs, old.locked, top, single, variances, data)
    return progress._replace(indefinite=old.indefinite | negative)


@compiled
def resolved_pairs(progress: Progress) -> Eigenpairs:
    """With zeros for the values that were not told from zero."""
    xp = namespace(progress.resolution)
    values = progress.pairs.values
    known = (places(values) < progress.locked) | (values > progress.resolution)
    return progress.pairs._replace(values=xp.where(known, values, 0.0))
