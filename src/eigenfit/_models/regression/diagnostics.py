"""What a fit says about single rows. Only wide data makes an n × n matrix here."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from eigenfit._core.lstsq.accuracy import SAFETY
from eigenfit._core.lstsq.dual import dual_leverage
from eigenfit._core.lstsq.fit import Fit, Freedom, Span, degrees_of_freedom
from eigenfit._core.lstsq.model import (
    Model,
    block_cancellation,
    block_coordinates,
    block_leverage,
    block_residuals,
    model_as_kept,
    model_of,
)
from eigenfit._core.lstsq.solve import least_squares
from eigenfit._core.summary.solve import is_doubtful
from eigenfit._engine.backend import Array, backend_of, namespace, spans
from eigenfit._engine.backend.derivatives import spoiling
from eigenfit._engine.linalg.factorisations import remainder_of
from eigenfit._engine.linalg.matrices import all_finite, anywhere, count, nonzero, norm, total
from eigenfit._engine.linalg.precision import (
    MAX_GRADIENT_ERROR,
    precision_for,
    precision_of,
    widened,
)
from eigenfit._engine.primitives.blocks import (
    Block,
    Projection,
    Standardisation,
    root_weighted,
    row_weights,
)
from eigenfit._engine.primitives.projection import standardise
from eigenfit._engine.primitives.sums import Sums
from eigenfit._engine.sources import Source

from .sandwich.pivotal import Directions, at_home, block_values, heavy_rows
from .sandwich.plain import HEAVY
from .sandwich.solve import MIN_GROUP_VALUES, Robust

# A row of the design is within this many times the threshold of rank from its span.
SPAN_SLACK = 4

Deletion = Literal["internal", "external", "cook"]


def is_in_span(rows: Array, coordinates: Array, span: Span, n: Array) -> Array:
    """Whether a deficient design has an estimate at each centred row."""
    xp = namespace(rows)
    # A column of zeros has no rounding to allow for.
    unseen = xp.any((span.size == 0) & (rows != 0), axis=-1, keepdims=True)
    rows = rows / nonzero(span.size)
    distance = norm(remainder_of(rows, span.basis.mT), -1)
    # The span is uncertain in proportion to a row's whitened length: by the rounding of the data,
    # which averages out over the rows, and by that of the decomposition, which does not.
    arithmetic = precision_for(xp, backend_of(n).widest_float).eps / precision_of(n).eps
    uncertainty = norm(coordinates, -1) * (1 / (SPAN_SLACK * xp.sqrt(n)) + SPAN_SLACK * arithmetic)
    return ~unseen & (distance <= span.threshold * (SPAN_SLACK + norm(rows, -1) + uncertainty))


def is_off_pivots(coordinates: Array, pivotal: Array) -> Array:
    """Whether the estimate at each row survives leaving out any one row or cluster."""
    rounding = math.sqrt(precision_of(coordinates).eps)
    return norm(coordinates @ pivotal, -1) <= rounding * norm(coordinates, -1)


def block_gaps(block: Block, model: Model, span: Span, n: Array) -> Array:
    """NaN for each row at which a deficient design has no estimate, and zero for the others."""
    xp = namespace(n)
    rows = standardise(block, Standardisation(*model.plane.x_mean))
    coordinates = block_coordinates(block, model)
    zeros = xp.zeros_like(coordinates[..., :1])
    return xp.where(is_in_span(rows, coordinates, span, n), zeros, xp.nan)


def _image_lengths(coordinates: Array, factor: Array) -> Array:
    xp = namespace(factor)
    m, order = factor.shape[-3:-1]
    groups = spans(m, max(1, MIN_GROUP_VALUES // max(order * coordinates.shape[-2], 1)))
    rows = coordinates[..., None, :, :]
    parts = [norm(rows @ factor[..., a:b, :, :].mT, -1)[..., 0].mT for a, b in groups]
    return xp.concat(parts, axis=-1)


def standard_errors(coordinates: Array, robust: Robust | None, df: Array) -> Array:
    """Of the fit's value at these rows, in units of the residuals' root mean square."""
    xp = namespace(coordinates)
    if robust is None:
        return norm(coordinates, -1) / xp.sqrt(df)
    assert robust.factor is not None
    error = _image_lengths(coordinates, robust.factor)
    if robust.shared is None:
        return error
    return xp.sqrt(error**2 - _image_lengths(coordinates, robust.shared) ** 2)


class Interval(NamedTuple):
    """What the limits at a row are made from."""

    t: Array
    sigma: Array | None
    """For a new value. Without it, they are for the mean."""
    n: Array
    df: Array


def block_half_width(
    block: Block, model: Model, robust: Robust | None, span: Span | None, interval: Interval
) -> Array:
    xp = namespace(model.spread)
    coordinates = block_coordinates(block, model)
    error = standard_errors(coordinates, robust, interval.df) * model.residual_rms
    if span is not None:
        rows = standardise(block, Standardisation(*model.plane.x_mean))
        error = xp.where(is_in_span(rows, coordinates, span, interval.n), error, xp.nan)
    if robust is not None and robust.pivotal is not None:
        error = xp.where(is_off_pivots(coordinates, robust.pivotal), error, xp.nan)
    if (sigma := interval.sigma) is not None:
        new = sigma if block.weights is None else sigma / xp.sqrt(block.weights)
        error = xp.where(xp.isnan(error), xp.nan, xp.hypot(error, new))
    return interval.t * error


def _are_other_rows(rows: Source, sums: Sums, fit: Fit, intercept: bool, ridge: Array) -> Array:
    """Whether their count, weight, means, spreads or fitted values differ from a ridge fit's."""
    xp = rows.backend.xp
    model = model_as_kept(fit, intercept).widened()
    penalty = ridge / sums.weight
    tolerance = math.sqrt(rows.precision.coef_error)

    def differs(found: Array, expected: Array, scale: Array) -> Array:
        return anywhere(abs(found - expected) > tolerance * scale)

    mean = sums.mean.high + sums.mean.low
    spread = xp.sqrt(sums.squares / sums.weight + penalty)
    spread = spread if intercept else xp.hypot(spread, mean)
    spread = xp.where(xp.isfinite(spread) & (spread > 0), spread, model.spread)
    other: Array = (sums.tally[..., 0, 1] != fit.n_samples) | ~all_finite(mean)
    other = other | differs(xp.sqrt(sums.weight), model.root_weight, model.root_weight)
    other = other | differs(spread, model.spread, model.spread)
    if not intercept:
        return other

    # Standardised tables agree in all those. By the normal equations, y's variance is that of the
    # fitted values and the residuals, and twice the penalty.
    coef, x_mean, _ = model.plane
    y_rms = nonzero(widened(fit.y_rms))
    scores = rows.projected(Projection(Standardisation(*x_mean), coef / y_rms))
    fitted = scores.sums(gram=False).squares / sums.weight
    expected = 1 - (model.residual_rms / y_rms) ** 2 - 2 * penalty * total((coef / y_rms) ** 2, -2)
    other = other | differs(mean, x_mean.high, model.spread + abs(x_mean.high))
    return other | differs(fitted, xp.where(fit.y_rms > 0, expected, 0.0), xp.ones_like(fitted))


def leverage_from_rows(source: Source, fit: Fit, intercept: bool, ridge: Array) -> Array:
    """For a ridge fit that keeps no whitener, and so needs all its rows again."""
    refusal = ValueError(
        "A wide or large sparse ridge fit finds its leverages from all the rows that were "
        "fitted, with their weights, and these are not those. Pass them all, but for any whose y "
        "was missing, and select from the result."
    )
    if source.batch != fit.ok.shape:
        raise refusal
    backend = source.backend
    xp = backend.xp
    source = source.sized()
    rows = source.widened()
    sums = rows.sums(gram=False)
    if backend.possibly_any(xp.isnan(sums.mean.low)):
        rows = rows.read_with(drop_missing=True)
        sums = rows.sums(gram=False)
    ridge = widened(ridge)
    differs = _are_other_rows(rows, sums, fit, intercept, ridge)
    if backend.known_any(differs & fit.ok):
        raise refusal

    is_plain = not (rows.batch or rows.is_differentiable or rows.reading.drop_missing)
    is_plain = is_plain and rows.rows < rows.columns
    if is_plain and not backend.known_any(is_doubtful(sums, rows.value_range, True, False, 1)):
        found = dual_leverage(rows, Standardisation(*widened(fit.x_mean)), ridge, intercept)
        if found is not None:
            return backend.cast(found, source.dtype)
    if rows.batch:
        # A member with no fit must not stop the others'.
        weights = xp.where(fit.ok[..., None, None], rows.gather(row_weights), 1.0)
        rows = rows.with_columns(weights=weights).read_with(drop_missing=True)
    rows = rows.with_columns(y=np.zeros((*rows.batch, int(rows.rows), 1), np.float32))
    again = least_squares(rows, intercept=intercept, ridge=ridge, in_dual=False)
    leverage = source.widened().gather(block_leverage, model_of(again, intercept))
    return xp.where(
        (differs | ~fit.ok)[..., None, None], xp.nan, backend.cast(leverage, source.dtype)
    )


def _guarded(values: Array, block: Block, model: Model, leverage: Array, divisor: Any = 1) -> Array:
    """With no gradient at a heavy row, if its path through the fit would cancel the direct one."""
    origin = model.spread.mT
    if not backend_of(origin).is_differentiable(origin):
        return values
    error = SAFETY * precision_of(origin).eps * block_cancellation(block, model) / divisor
    return spoiling(values, origin, (leverage > HEAVY) & (error > MAX_GRADIENT_ERROR))


def block_hat_values(block: Block, model: Model) -> Array:
    leverage = block_leverage(block, model)
    return _guarded(leverage, block, model, leverage)


class Scale(NamedTuple):
    sigma: Array
    df: Freedom


def block_deletion(
    block: Block, model: Model, scale: Scale, statistic: Deletion, least: float
) -> Array:
    """The statistic by the usual formulas, and NaN where a difference from one is under `least`.

    They take from one both the leverage and the row's share of the residual sum of squares.
    """
    xp = namespace(model.spread)
    leverage = block_leverage(block, model)
    free = xp.where(1 - leverage > least, 1 - leverage, xp.nan)
    residuals = root_weighted(block_residuals(block, model.plane), block.weights)
    internal = _guarded(residuals / (scale.sigma * xp.sqrt(free)), block, model, leverage, free)
    if statistic == "cook":
        return xp.divide(internal**2 * leverage / free, scale.df.parameters)
    if statistic == "internal":
        return internal
    left = 1 - internal**2 / scale.df.residual
    return internal * xp.sqrt((1 - 1 / scale.df.residual) / xp.where(left > least, left, xp.nan))


def _block_pivotal(block: Block, model: Model, directions: Directions) -> Array:
    home = at_home(block_values(block, model, directions)[1]) & directions.is_pivotal
    return namespace(home).any(home, axis=-1, keepdims=True)


def _block_held_out(block: Block, model: Model, scale: Scale, statistic: Deletion) -> Array:
    """The statistic for a row that the fit behind `model` has left out."""
    xp = namespace(model.spread)
    odds = block_leverage(block, model)
    residuals = root_weighted(block_residuals(block, model.plane), block.weights)
    if statistic == "cook":
        return xp.divide((residuals / scale.sigma) ** 2 * (1 - 1 / (1 + odds)), scale.df.parameters)
    sigma = scale.sigma
    if statistic == "external":
        sigma = model.residual_rms * model.root_weight / xp.sqrt(scale.df.residual - 1)
    return residuals / (sigma * xp.sqrt(1 + odds))


def deletion_statistic(
    source: Source, model: Model, scale: Scale, statistic: Deletion, n_samples: Array
) -> Array:
    """A statistic that compares each row with the fit that leaves it out.

    Where the usual formulas cancel, the fit is made again without the row. That takes the values
    of all the fitted rows; without them the statistic is NaN once half its digits are gone.
    """
    backend = source.backend
    eps = source.precision.eps
    xp = backend.xp
    values = source.map(source.responses, block_deletion, model, scale, statistic, eps**0.5)
    can_refit = source.batch == model.plane.coef.shape[:-2] and not source.is_lazy
    if not (can_refit and backend.is_concrete(values)):
        return values

    rows = source.read_with(drop_missing=True)
    cancels = xp.isnan(source.gather(block_deletion, model, scale, statistic, eps**0.25))
    has_answer = (scale.sigma > 0) & (scale.df.residual > int(statistic == "external"))
    doubtful = xp.any(cancels & has_answer, axis=-1, keepdims=True)
    if not backend.known_any(doubtful):
        return values
    weights = rows.gather(row_weights)
    wide = rows.widened()
    all_given = backend.cast(count(weights > 0), n_samples.dtype) == n_samples
    doubtful = doubtful & (weights > 0) & all_given
    if backend.known_any(heavy := doubtful & (rows.gather(block_leverage, model) > HEAVY)):
        # These have no statistic, and there may be hundreds: too many to refit for.
        basis = model.widened()
        directions = heavy_rows(wide, basis, count(heavy))
        doubtful = doubtful & ~wide.gather(_block_pivotal, basis, directions)

    while backend.known_any(doubtful):
        row = doubtful & (xp.cumulative_sum(xp.astype(doubtful, xp.int32), axis=-2) == 1)
        others = rows.with_data(weights=xp.where(row, 0.0, weights))
        fit = least_squares(others, intercept=model.has_intercept, ridge=None)
        exact = wide.gather(_block_held_out, model_of(fit, model.has_intercept), scale, statistic)
        rank = backend.cast(fit.rank, values.dtype)
        df = degrees_of_freedom(n_samples, rank, model.has_intercept).residual
        exact = xp.where(df <= scale.df.residual, backend.cast(exact, values.dtype), xp.nan)
        values = xp.where(row, exact, values)
        doubtful = doubtful & ~row
    return values
