"""A factor of a Gram matrix that is as accurate as R from a QR decomposition of the rows.

Forming XᵀX rounds away the directions in which X is small. Rotating X onto the eigenvectors V of
that matrix puts those directions in columns of their own. The Gram matrix of X V, scaled to a unit
diagonal, is then well conditioned, and its root times Vᵀ is the factor. This is the idea of
Cholesky QR with reorthogonalisation (Stathopoulos and Wu 2002), and it needs only products.
"""

from typing import NamedTuple

from eigenfit._engine.backend import Array, backend_of, compiled, namespace
from eigenfit._engine.linalg.entries import all_finite, anywhere, at_least, nonzero, norm
from eigenfit._engine.linalg.factorisations import descending_eigh, reorthonormalised, svd
from eigenfit._engine.linalg.matrices import diagonal, diagonal_matrix
from eigenfit._engine.linalg.precision import precision_of
from eigenfit._engine.primitives.blocks import Projection, Standardisation
from eigenfit._engine.primitives.sums import Sums
from eigenfit._engine.sources import Source

from .units import about_zero

# One rotation resolves about half the digits that are left; this is ample even in float32.
MAX_ROTATIONS = 5


class GramFactor(NamedTuple):
    factor: Array
    rotations: Array
    pending: Array


def gram_factor(
    rows: Source,
    how: Standardisation,
    gram: Array,
    penalty: Array | None,
    *,
    center: bool,
    must_rotate: bool,
) -> Array:
    """F with Fᵀ F = `gram`, the mean products of the standardised rows plus any `penalty`."""

    def rotate(old: GramFactor) -> GramFactor:
        rotation = _rotation(old.factor)
        sums = rows.projected(Projection(how, rotation)).sums(None, True)
        return _next_factor(old, rotation, sums, penalty, center)

    rows = rows.x_alone()
    return rows.backend.loop(rotate, _first_factor(gram, must_rotate)).factor


def _unit_diagonal(gram: Array) -> Array:
    """With a floor under the diagonal, so that a column of mere rounding counts as independent."""
    xp, floor = namespace(gram), gram.shape[-1] * precision_of(gram).gram_noise ** 2
    floored = gram + diagonal_matrix(xp.full_like(diagonal(gram), floor))
    size = xp.sqrt(diagonal(floored))
    return floored / size / size.mT


def _needs_rotation(unit: Array) -> Array:
    """Whether rounding in a Gram matrix blurs a direction that rounding in the data does not.

    It has an eigenvalue below a bound if, less that bound, it has no Cholesky factor.
    """
    backend, precision = backend_of(unit), precision_of(unit)
    lowered = unit - precision.well_conditioned * backend.eye(unit.shape[-1], unit.dtype)
    lower = backend.cholesky(lowered)
    factored = norm(lower @ lower.mT - lowered) < precision.well_conditioned / 2
    return anywhere(~factored) & all_finite(unit)


def _root(gram: Array) -> Array:
    backend = backend_of(gram)
    size = backend.xp.sqrt(at_least(diagonal(gram), 0.0))
    values, vectors = descending_eigh(gram / nonzero(size) / nonzero(size).mT)
    # In triangular form the small rows stay small, so rotating them back keeps their digits.
    return backend.qr_factor(backend.xp.sqrt(at_least(values, 0.0)) * vectors * size)


@compiled
def _first_factor(gram: Array, must_rotate: bool) -> GramFactor:
    backend, batch = backend_of(gram), gram.shape[:-2]
    if must_rotate:
        return GramFactor(_root(gram), backend.full(batch, 0), backend.full(batch, True))
    unit = _unit_diagonal(gram)
    pending, size = _needs_rotation(unit), backend.xp.sqrt(at_least(diagonal(gram), 0.0))
    factor = backend.when(pending, lambda: _root(gram), backend.cholesky(unit).mT * size)
    return GramFactor(factor, backend.full(batch, 0), pending)


@compiled
def _rotation(factor: Array) -> Array:
    # Its transpose turns the factor back, so it must be orthogonal to the last digits.
    return reorthonormalised(svd(factor)[2]).mT


@compiled
def _next_factor(
    old: GramFactor, rotation: Array, sums: Sums, penalty: Array | None, center: bool
) -> GramFactor:
    products = (sums if center else about_zero(sums)).xx
    assert products is not None
    gram = products / nonzero(sums.weight)
    if penalty is not None:
        gram = gram + rotation.mT @ (penalty * rotation)
    rotations = old.rotations + 1
    pending = _needs_rotation(_unit_diagonal(gram)) & (rotations < MAX_ROTATIONS)
    return GramFactor(_root(gram) @ rotation.mT, rotations, pending)
