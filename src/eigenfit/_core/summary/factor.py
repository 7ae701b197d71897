"""A factor of a Gram matrix that is as accurate as R from a QR decomposition of the rows.

Forming XᵀX rounds away the directions in which X is small. Rotating X onto the eigenvectors V of
that matrix puts those directions in columns of their own. The Gram matrix of X V, scaled to a unit
diagonal, is then well conditioned, and its root times Vᵀ is the factor. This is the idea of
Cholesky QR with reorthogonalisation (Stathopoulos and Wu 2002), and it needs only products.
"""

import math
from typing import NamedTuple

from eigenfit._engine.backend import Array, backend_of, compiled, namespace
from eigenfit._engine.linalg.factorisations import descending_eigh, is_sound, reorthonormalised, svd
from eigenfit._engine.linalg.matrices import (
    all_finite,
    at_least,
    diagonal,
    diagonal_matrix,
    nonzero,
)
from eigenfit._engine.linalg.precision import precision_of
from eigenfit._engine.primitives.blocks import Projection, Standardisation
from eigenfit._engine.primitives.sums import Sums
from eigenfit._engine.sources import Source

from .solve import about_zero, spread_units

# One rotation resolves about half the digits that are left; this is ample even in float32.
MAX_ROTATIONS = 5


class _Rotating(NamedTuple):
    factor: Array
    rotation: Array
    """The next, if one is pending."""
    rotations: Array
    pending: Array


def gram_factor(
    rows: Source,
    how: Standardisation,
    gram: Array,
    penalty: Array | None,
    *,
    center: bool,
    least: float,
) -> Array:
    """F with Fᵀ F = `gram`, the mean products of the standardised rows plus any `penalty`.

    If its correlations have no eigenvalue below `least`, F is its Cholesky factor, and the rows are
    not read. That is infinite for a matrix that is known to be too coarse.
    """
    # A constant column is set aside as if it were penalised, lest it mix with small directions.
    backend = rows.backend
    is_constant = diagonal(gram) == 0
    aside = backend.cast(is_constant, gram.dtype)
    added = aside.mT if penalty is None else aside.mT + penalty

    def rotate(old: _Rotating) -> _Rotating:
        sums = rows.projected(Projection(how, old.rotation)).sums(gram=True)
        return _next_factor(old, sums, added, center)

    rows = rows.x_alone()
    found = backend.loop(rotate, _first_factor(gram + diagonal_matrix(aside), least))
    return backend.xp.where(is_constant, 0.0, found.factor)


@compiled
def equilibrated(sums: Sums) -> tuple[Array, Array | None]:
    """Powers of two that bring the spreads near one, and the mean products in those units."""
    weight = nonzero(sums.weight)
    multiplier = spread_units(namespace(weight).sqrt(sums.squares / weight), sums.mean.high)
    return multiplier, None if sums.xx is None else sums.xx * (multiplier / weight) * multiplier.mT


def factor_of_sums(
    rows: Source, how: Standardisation, sums: Sums, center: bool, least: float
) -> Array:
    """The same for sums of products in any units."""
    multiplier, gram = equilibrated(sums)
    assert gram is not None
    how = how._replace(multiplier=multiplier)
    factor = gram_factor(rows, how, gram, None, center=center, least=least)
    return factor * (sums.weight**0.5 / multiplier)


def factor_if_sound(sums: Sums, least: Array | float) -> tuple[Array, Array]:
    """The Cholesky factor of the sums, and whether their correlations are as sound as `least`."""
    multiplier, gram = equilibrated(sums)
    assert gram is not None
    backend = backend_of(gram)
    is_constant = diagonal(gram) == 0
    gram = gram + diagonal_matrix(backend.cast(is_constant, gram.dtype))
    factor = backend.cholesky(gram).mT * (sums.weight**0.5 / multiplier)
    return backend.xp.where(is_constant, 0.0, factor), is_sound(gram, least * diagonal(gram))


def _unit_diagonal(gram: Array) -> Array:
    """With a floor under the diagonal, so that a column of mere rounding counts as independent."""
    xp = namespace(gram)
    floor = gram.shape[-1] * precision_of(gram).gram_noise ** 2
    floored = gram + diagonal_matrix(xp.full_like(diagonal(gram), floor))
    size = xp.sqrt(diagonal(floored))
    return floored / size / size.mT


def _needs_rotation(unit: Array, least: float) -> Array:
    return ~is_sound(unit, least) & all_finite(unit)


def _root(gram: Array) -> Array:
    """It is triangular, so its small rows stay small and keep their digits when rotated back."""
    backend = backend_of(gram)
    size = backend.xp.sqrt(at_least(diagonal(gram), 0.0))
    unit = gram / nonzero(size) / nonzero(size).mT

    def by_eigenvectors() -> Array:
        values, vectors = descending_eigh(unit)
        return backend.qr_factor(backend.xp.sqrt(at_least(values, 0.0)) * vectors * size)

    is_blurred = ~is_sound(unit, precision_of(gram).well_conditioned)
    return backend.when(is_blurred, by_eigenvectors, backend.cholesky(unit).mT * size)


def _as_rotation(axes: Array) -> Array:
    # Its transpose turns the factor back, so it must be orthogonal to the last digits.
    return reorthonormalised(axes).mT


@compiled
def _first_factor(gram: Array, least: float) -> _Rotating:
    backend = backend_of(gram)
    rotations = backend.full(gram.shape[:-2], 0)

    def rotation() -> Array:
        return _as_rotation(descending_eigh(gram)[1])

    if least == math.inf:
        return _Rotating(gram, rotation(), rotations, rotations == 0)
    unit = _unit_diagonal(gram)
    pending = _needs_rotation(unit, least)
    cholesky = backend.cholesky(unit).mT * backend.xp.sqrt(at_least(diagonal(gram), 0.0))
    return _Rotating(cholesky, backend.when(pending, rotation, gram), rotations, pending)


def projected_gram(sums: Sums, matrix: Array, penalty: Array | None, center: bool) -> Array:
    """The mean products from the `sums` of the rows times `matrix`, and any penalty's likewise."""
    products = (sums if center else about_zero(sums)).xx
    assert products is not None
    gram = products / nonzero(sums.weight)
    return gram if penalty is None else gram + matrix.mT @ (penalty * matrix)


@compiled
def _next_factor(old: _Rotating, sums: Sums, penalty: Array, center: bool) -> _Rotating:
    gram = projected_gram(sums, old.rotation, penalty, center)
    factor = _root(gram) @ old.rotation.mT
    rotations = old.rotations + 1
    is_blurred = _needs_rotation(_unit_diagonal(gram), precision_of(gram).well_conditioned)
    pending = is_blurred & (rotations < MAX_ROTATIONS)
    rotation = backend_of(gram).when(pending, lambda: _as_rotation(svd(factor)[2]), old.rotation)
    return _Rotating(factor, rotation, rotations, pending)
