"""A robust covariance at slightly different data, in forms whose derivatives keep their digits.

A row whose leverage h nears one has lost both 1 - h and its residual e to cancellation. Its column
H of the hat matrix gives each from the other rows alone: h (1 - h) = Σ H², and h e = -Σ H e.
"""

from typing import NamedTuple

from eigenfit._core.lstsq.fit import Fit
from eigenfit._core.lstsq.model import (
    Model,
    block_coordinates,
    block_residuals,
    shares,
)
from eigenfit._engine.backend import Array, backend_of, namespace
from eigenfit._engine.backend.derivatives import spoiled, spoiling
from eigenfit._engine.linalg.matrices import at_least, largest, nonzero, ratio, total
from eigenfit._engine.linalg.precision import MAX_GRADIENT_ERROR, Precision, precision_of
from eigenfit._engine.linalg.products import cross
from eigenfit._engine.primitives.blocks import Block, add_all
from eigenfit._engine.sources import Source

from .pivotal import at_home, heaviest_rows
from .plain import HEAVY, RobustCovariance, SandwichRule, row_scores, term_variances


class _Others(NamedTuple):
    """Sums over the other rows, with a row for each of the heaviest."""

    squares: Array
    """Σ H²."""
    products: Array
    """Σ H e."""
    weighted_squares: Array
    """Σ H² times each row's share of the weight."""
    own_share: Array


def _block_others(block: Block, model: Model, heaviest: Array) -> _Others:
    xp = namespace(heaviest)
    share = shares(block, model)
    values = block_coordinates(block, model) @ heaviest.mT
    is_own = at_home(values * share**0.5)
    weighted = xp.where(is_own, 0.0, values * share)
    residuals = block_residuals(block, model.plane) / nonzero(model.residual_rms)
    return _Others(
        squares=total(weighted * values, -2).mT,
        products=cross(weighted, residuals),
        weighted_squares=total(weighted * weighted, -2).mT,
        own_share=total(xp.where(is_own, share, 0.0), -2).mT,
    )


def heavy_scores(
    rows: Source, model: Model, estimator: SandwichRule, how_many: Array, pivotal: Array
) -> Array:
    """Those of HC2 or HC3, among rows of zeros: (..., m, slots, q).

    A row that lies along the `pivotal` directions fits itself, and has none.
    """
    xp = namespace(pivotal)
    heaviest = heaviest_rows(rows, model, how_many)
    leverage = total(heaviest * heaviest, -1)
    counted = (leverage > HEAVY) & ~at_home(total((heaviest @ pivotal) ** 2, -1))
    others = rows.reduce(_block_others, add_all, model, heaviest)
    leverage = xp.where(counted, leverage, 1.0)
    residuals = xp.where(counted, -others.products, 0.0) / leverage
    free = xp.where(counted, others.squares, 1.0) / leverage
    power = estimator.leverage_power

    # The gradient by such a row is the difference of two that are this many times as large.
    extra_weight = at_least(others.own_share * ratio(others.squares, others.weighted_squares), 1.0)
    cancellation = extra_weight ** (power - 0.5) / xp.sqrt(free)
    is_lost = counted & (estimator.data.eps * cancellation > MAX_GRADIENT_ERROR)
    return row_scores(heaviest, spoiled(residuals / free**power, is_lost))


def checked_wald(
    wald: Array, old: Array, condition: Array, cancellation: Array, data: Precision
) -> Array:
    """With NaN for the derivatives that inverting a covariance of this `condition` would spoil."""
    error = (data.eps + precision_of(condition).eps * cancellation) * condition
    second_error = error * condition**0.5
    # Only a second derivative sees the `old` statistic move.
    one = spoiling(namespace(old).ones_like(old), old, second_error > MAX_GRADIENT_ERROR)
    return spoiled(wald * one, error > MAX_GRADIENT_ERROR)


def checked_weights(weights: Array, fit: Fit, data: Precision) -> Array:
    """Each moves the means by y's spread, and all but a residual of that must cancel."""
    error = largest(data.eps * ratio(fit.y_rms, fit.residual_rms))
    return spoiling(weights, weights, backend_of(error).constant(error) > MAX_GRADIENT_ERROR)


def moved_covariance(
    factor: Array, meat: Array, heavy: Array, terms: Array, data: Precision
) -> RobustCovariance:
    """From the old `factor`, the new `meat` of the light rows, and the `heavy` rows' scores.

    Those may dwarf the rest, and so are never added to the meat.
    """
    xp = namespace(meat)
    influence = heavy @ terms.mT[..., None, :, :]
    variances = term_variances(terms, meat) + xp.sum(influence * influence, axis=-2).mT
    # With P the projector on the rows of F, the change F⁺ᵀ dM (I - P/2) changes FᵀF by dM.
    inverse = xp.linalg.pinv(factor, rtol=data.gram_noise)
    change = inverse.mT @ (meat - factor.mT @ factor) + (heavy @ inverse).mT @ heavy
    # Its value is only the factor's rounding, which the inverse has magnified.
    change = change - backend_of(change).constant(change)
    return RobustCovariance(variances, factor + change - change @ inverse @ factor / 2)
