"""A robust covariance at slightly different data, in forms whose derivatives keep their digits.

A row whose leverage h nears one has lost both 1 - h and its residual e to cancellation. Its column
H of the hat matrix gives each from the other rows alone: h (1 - h) = Σ H², and h e = -Σ H e.
"""

from eigenfit._core.lstsq.fit import Workings
from eigenfit._core.lstsq.model import (
    Model,
    block_cancellation,
    block_coordinates,
    block_residuals,
    shares,
)
from eigenfit._engine.backend import Array, backend_of, namespace
from eigenfit._engine.linalg.matrices import largest, nonzero, total
from eigenfit._engine.linalg.precision import MAX_GRADIENT_ERROR, Precision, precision_of
from eigenfit._engine.linalg.products import cross
from eigenfit._engine.primitives.blocks import Block, add_all
from eigenfit._engine.sources import Source

from .pivotal import at_home, heaviest_rows
from .plain import HEAVY, RobustCovariance, SandwichRule, row_scores, term_variances
from .wald import tested_condition


def _block_others(block: Block, model: Model, heaviest: Array) -> tuple[Array, Array]:
    """Σ H² and Σ H e over the other rows, with a row for each of the `heaviest`."""
    share = shares(block, model)
    values = block_coordinates(block, model) @ heaviest.mT
    weighted = namespace(values).where(at_home(values * share**0.5), 0.0, values * share)
    residuals = block_residuals(block, model.plane) / nonzero(model.residual_rms)
    return total(weighted * values, -2).mT, cross(weighted, residuals)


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
    squares, products = rows.reduce(_block_others, add_all, model, heaviest)
    leverage = xp.where(counted, leverage, 1.0)
    residuals = xp.where(counted, -products, 0.0) / leverage
    divisor = (xp.where(counted, squares, 1.0) / leverage) ** estimator.leverage_power
    # The gradient by such a row is the difference of two that are this many times as large.
    is_lost = estimator.data.eps / divisor > MAX_GRADIENT_ERROR
    return row_scores(heaviest, residuals / xp.where(is_lost, xp.nan, divisor))


def wald_error(
    block: Block, factor: Array, workings: Workings, model: Model, data: Precision
) -> Array:
    """About the relative error of the gradient of a statistic that inverts the covariance."""
    of_rows = precision_of(factor).eps * largest(block_cancellation(block, model))
    return (data.eps + of_rows) * tested_condition(factor, workings, model) ** 2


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
