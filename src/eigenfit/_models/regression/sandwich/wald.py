"""Wald statistics from the factors of a covariance matrix, which is never formed."""

from eigenfit._core.lstsq.fit import Workings
from eigenfit._core.lstsq.model import Model, unused_axes, with_constant
from eigenfit._engine.backend import Array, backend_of, namespace
from eigenfit._engine.linalg.factorisations import invert_factor, square_factor, svd
from eigenfit._engine.linalg.matrices import (
    above,
    count,
    diagonal,
    diagonal_matrix,
    largest,
    norm,
    ratio,
    total,
    with_zero_rows,
)
from eigenfit._engine.linalg.precision import precision_of


def decorrelated(estimates: Array, factor: Array, shared: Array | None, noise: Array) -> Array:
    """A column of estimates with covariance FᵀF - SᵀS, as uncorrelated ones of unit variance.

    Each takes out only those above it, so the squares of the first few add up to their Wald
    statistic. All are NaN if the covariance is not definite beyond the factor's `noise`.
    """
    backend = backend_of(factor)
    order = factor.shape[-1]
    upper = square_factor(factor)
    inverse = invert_factor(upper)
    pivots = abs(diagonal(upper))
    scores = inverse.mT @ estimates
    if shared is not None:
        taken = shared @ inverse
        left = backend.eye(order, factor.dtype) - taken.mT @ taken
        lower = backend.cholesky(left)
        rounding = precision_of(left).eps ** 0.5
        sound = (norm(lower @ lower.mT - left) < rounding) & (diagonal(lower) ** 2 > rounding)
        scores = invert_factor(lower.mT).mT @ scores
        pivots = backend.xp.where(sound, pivots, 0.0)
    return backend.xp.where(count(pivots > noise) == order, scores, backend.xp.nan)


def _projectors(workings: Workings, model: Model) -> tuple[Array, Array]:
    """On the coordinates that the hypothesis is about, and on the rest."""
    axis = with_constant(workings.constant_axis, model)
    axis = ratio(axis, norm(axis))
    untested = (axis.mT @ axis + diagonal_matrix(unused_axes(model)))[..., None, :, :]
    return backend_of(axis).eye(axis.shape[-1], axis.dtype) - untested, untested


def tested_condition(factor: Array, workings: Workings, model: Model) -> Array:
    """Of the factor within those coordinates: (..., 1, m)."""
    tested, untested = _projectors(workings, model)
    within = factor @ tested
    size = largest(norm(within, -2))
    least = svd(above(within, size * untested))[1][..., -1:, :]
    return ratio(size, least)[..., 0].mT


def wald_statistic(factor: Array, shared: Array | None, workings: Workings, model: Model) -> Array:
    """For the hypothesis that the fit is constant, or zero if it cannot be: (..., 1, m)."""
    tested, untested = _projectors(workings, model)
    size = norm(factor)
    xp = namespace(factor)
    effects = ratio(workings.effects, model.residual_rms)
    effects = with_zero_rows(effects, tested.shape[-1]).mT[..., None]
    factors = above(factor @ tested, size * untested), None if shared is None else shared @ tested
    scores = decorrelated(tested @ effects, *factors, precision_of(factor).gram_noise * size)
    return xp.squeeze(total(scores * scores), axis=-1).mT
