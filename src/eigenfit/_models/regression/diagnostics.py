"""What a fit says about single rows. Only wide data makes an n × n matrix here."""

from typing import Literal, NamedTuple

from eigenfit._core.lstsq.dual import dual_leverage
from eigenfit._core.lstsq.fit import Freedom, degrees_of_freedom
from eigenfit._core.lstsq.model import (
    Model,
    block_coordinates,
    block_leverage,
    block_residuals,
    model_of,
)
from eigenfit._core.lstsq.solve import least_squares
from eigenfit._engine.backend import Array, Native, backend_of, namespace, spans
from eigenfit._engine.linalg.entries import count, nonzero, norm
from eigenfit._engine.linalg.factorisations import remainder_of
from eigenfit._engine.linalg.precision import precision_for, precision_of, widened
from eigenfit._engine.primitives.blocks import Block, Standardisation, root_weighted, row_weights
from eigenfit._engine.primitives.projection import standardise
from eigenfit._engine.sources import Source

from .sandwich.pivotal import Directions, at_home, block_values, heavy_rows
from .sandwich.plain import HEAVY
from .sandwich.solve import MIN_GROUP_VALUES

# A row of the design is within this many times the threshold of rank from its span.
SPAN_SLACK = 4

Deletion = Literal["internal", "external", "cook"]


class Span(NamedTuple):
    """What a deficient design has seen. See `OLSResult.span`."""

    basis: Array
    size: Array
    threshold: Array


class Errors(NamedTuple):
    """What the standard error of a fitted value is made from."""

    n: Array
    df: Array
    factor: Array | None
    shared: Array | None
    pivotal: Array | None
    span: Span | None


def _within(rows: Array, span: Span, length: Array, n: Array) -> Array:
    xp = namespace(rows)
    # A column of zeros has no rounding to allow for.
    unseen = xp.any((span.size == 0) & (rows != 0), axis=-1, keepdims=True)
    rows = rows / nonzero(span.size)
    distance = norm(remainder_of(rows, span.basis.mT), -1)
    # The span is uncertain in proportion to a row's whitened length: by the rounding of the data,
    # which averages out over the rows, and by that of the decomposition, which does not.
    arithmetic = precision_for(xp, backend_of(n).widest_float).eps / precision_of(n).eps
    uncertainty = length * (1 / (SPAN_SLACK * xp.sqrt(n)) + SPAN_SLACK * arithmetic)
    return ~unseen & (distance <= span.threshold * (SPAN_SLACK + norm(rows, -1) + uncertainty))


def is_known(rows: Array | None, coordinates: Array, errors: Errors) -> Array:
    """Whether the fit gives a standard error for its value at each centred row.

    The `rows` are needed only for a deficient design.
    """
    xp, length = namespace(coordinates), norm(coordinates, -1)
    known = xp.ones_like(length > 0)
    if errors.pivotal is not None:
        known = norm(coordinates @ errors.pivotal, -1) <= precision_of(length).eps ** 0.5 * length
    if errors.span is not None and rows is not None:
        known = known & _within(rows, errors.span, length, errors.n)
    return known


def block_gaps(block: Block, model: Model, span: Span, n: Array) -> Array:
    """NaN for each row at which a deficient design has no estimate, and zero for the others."""
    rows = standardise(block, Standardisation(*model.plane.x_mean))
    length = norm(block_coordinates(block, model), -1)
    xp = namespace(length)
    return xp.where(_within(rows, span, length, n), xp.zeros_like(length), xp.nan)


def _image_lengths(coordinates: Array, factor: Array) -> Array:
    xp, (m, order) = namespace(factor), factor.shape[-3:-1]
    groups = spans(m, max(1, MIN_GROUP_VALUES // max(order * coordinates.shape[-2], 1)))
    rows = coordinates[..., None, :, :]
    parts = [norm(rows @ factor[..., a:b, :, :].mT, -1)[..., 0].mT for a, b in groups]
    return xp.concat(parts, axis=-1)


def standard_errors(coordinates: Array, errors: Errors) -> Array:
    """Of the fit's value at these rows, in units of the residuals' root mean square."""
    xp = namespace(coordinates)
    if errors.factor is None:
        return norm(coordinates, -1) / xp.sqrt(errors.df)
    error = _image_lengths(coordinates, errors.factor)
    if errors.shared is None:
        return error
    return xp.sqrt(error**2 - _image_lengths(coordinates, errors.shared) ** 2)


def block_half_width(
    block: Block, model: Model, errors: Errors, sigma: Array | None, t: Array
) -> Array:
    """Half the width of the interval for the mean, or, given `sigma`, for a new value."""
    xp, coordinates = namespace(model.spread), block_coordinates(block, model)
    rows = None if errors.span is None else standardise(block, Standardisation(*model.plane.x_mean))
    error = standard_errors(coordinates, errors) * model.residual_rms
    if errors.span is not None or errors.pivotal is not None:
        error = xp.where(is_known(rows, coordinates, errors), error, xp.nan)
    if sigma is not None:
        new = sigma if block.weights is None else sigma / xp.sqrt(block.weights)
        error = xp.where(xp.isnan(error), xp.nan, xp.hypot(error, new))
    return t * error


def leverage_from_rows(rows: Source, model: Model, ridge: Native, n_samples: Native) -> Array:
    """For a wide ridge fit that kept no whitener, and so needs all its rows again."""
    backend, wide = rows.backend, model.widened()
    sums, mean = rows.widened().sums(gram=False), wide.plane.x_mean.high
    drift = abs(sums.mean.high + sums.mean.low - mean) * float(model.has_intercept)
    moved = ~(drift <= rows.precision.coef_error * (wide.spread + abs(mean)))
    if rows.batch or int(sums.tally[0, 1]) != int(n_samples) or backend.known_any(moved):
        raise ValueError(
            "A ridge fit of this much wide data finds its leverages from all the rows that were "
            "fitted, and these are not those. Pass them all, and select from the result."
        )
    how, penalty = Standardisation(*wide.plane.x_mean), widened(ridge[None, None])
    return backend.cast(dual_leverage(rows, how, penalty, model.has_intercept), rows.dtype)


class Scale(NamedTuple):
    sigma: Array
    df: Freedom


def block_deletion(
    block: Block, model: Model, scale: Scale, statistic: Deletion, least: float
) -> Array:
    """The statistic by the usual formulas, and NaN where a difference from one is under `least`.

    They take from one both the leverage and the row's share of the residual sum of squares.
    """
    xp, leverage = namespace(model.spread), block_leverage(block, model)
    free = xp.where(1 - leverage > least, 1 - leverage, xp.nan)
    residuals = root_weighted(block_residuals(block, model.plane), block.weights)
    internal = residuals / (scale.sigma * xp.sqrt(free))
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
    xp, odds = namespace(model.spread), block_leverage(block, model)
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
    backend, eps = source.backend, source.precision.eps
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
    weights, wide = rows.gather(row_weights), rows.widened()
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
        values, doubtful = xp.where(row, exact, values), doubtful & ~row
    return values
