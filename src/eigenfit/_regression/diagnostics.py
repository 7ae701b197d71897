"""What a fit says about single rows. Nothing here makes an n × n matrix."""

from dataclasses import replace
from typing import Literal, NamedTuple

from .._backend import Array, namespace, spans
from .._kernels.blocks import Block, root_weighted, weighted
from .._kernels.matrices import count, nonzero, norm
from .._kernels.pivotal import Directions, at_home, block_values
from .._kernels.plane import (
    Plane,
    block_coordinates,
    block_leverage,
    block_residuals,
    plane_of,
)
from .._kernels.precision import precision_of
from .._kernels.sandwich import HEAVY
from .._solvers.least_squares import least_squares
from .._solvers.robust import MIN_GROUP_VALUES, heavy_rows
from .._sources import Source

# A row's distance from the span is known to this many times the threshold of rank, for each unit
# of its whitened length.
SPAN_SLACK = 4

Statistic = Literal["internal", "external", "cook"]


class Span(NamedTuple):
    """What a deficient design has seen. See `OLSResult.span`."""

    basis: Array
    size: Array
    threshold: Array


class Errors(NamedTuple):
    """What the standard error of a fitted value is made from."""

    df: Array
    factor: Array | None
    pivotal: Array | None
    span: Span | None


def _within(block: Block, plane: Plane, span: Span, length: Array) -> Array:
    xp = namespace(block.x)
    rows = block.x - plane.x_mean.high - plane.x_mean.low
    # A column of zeros has no rounding to allow for.
    unseen = xp.any((span.size == 0) & (rows != 0), axis=-1, keepdims=True)
    rows = rows / nonzero(span.size)
    distance = norm(rows - rows @ span.basis @ span.basis.mT, -1)
    return ~unseen & (distance <= SPAN_SLACK * span.threshold * (1 + length))


def _robust_errors(coordinates: Array, factor: Array) -> Array:
    xp, (m, order) = namespace(factor), factor.shape[-3:-1]
    groups = spans(m, max(1, MIN_GROUP_VALUES // max(order * coordinates.shape[-2], 1)))
    rows = coordinates[..., None, :, :]
    parts = [norm(rows @ factor[..., a:b, :, :].mT, -1)[..., 0].mT for a, b in groups]
    return xp.concat(parts, axis=-1)


def block_reach(block: Block, plane: Plane, errors: Errors, sigma: Array | None, t: Array) -> Array:
    """Half the width of the interval for the mean, or, given `sigma`, for a new value."""
    xp, coordinates = namespace(block.x), block_coordinates(block, plane)
    length = norm(coordinates, -1)
    if errors.factor is None:
        error = length / xp.sqrt(errors.df) * plane.residual_rms
    else:
        error = _robust_errors(coordinates, errors.factor) * plane.residual_rms
    if errors.pivotal is not None:
        resting = norm(coordinates @ errors.pivotal, -1) > precision_of(length).eps ** 0.5 * length
        error = xp.where(resting, xp.nan, error)
    if errors.span is not None:
        error = xp.where(_within(block, plane, errors.span, length), error, xp.nan)
    if sigma is not None:
        new = sigma if block.weights is None else sigma / xp.sqrt(block.weights)
        error = xp.where(xp.isnan(error), xp.nan, xp.hypot(error, new))
    return t * error


class Scale(NamedTuple):
    sigma: Array
    df: Array
    parameters: Array


def _weighted_residuals(block: Block, plane: Plane) -> Array:
    residuals = block_residuals(block, plane.coef, plane.x_mean, plane.y_mean)
    return root_weighted(residuals, block.weights)


def block_deletion(
    block: Block, plane: Plane, scale: Scale, statistic: Statistic, least: float
) -> Array:
    """The statistic by the usual formulas, and NaN where a difference from one is under `least`.

    They take from one both the leverage and the row's share of the residual sum of squares.
    """
    xp, leverage = namespace(block.x), block_leverage(block, plane)
    free = xp.where(1 - leverage > least, 1 - leverage, xp.nan)
    internal = _weighted_residuals(block, plane) / (scale.sigma * xp.sqrt(free))
    if statistic == "cook":
        return internal**2 * leverage / free / scale.parameters
    if statistic == "internal":
        return internal
    left = 1 - internal**2 / scale.df
    return internal * xp.sqrt((scale.df - 1) / (scale.df * xp.where(left > least, left, xp.nan)))


def _block_weights(block: Block) -> Array:
    return weighted(namespace(block.x).ones_like(block.x[..., :1]), block.weights)


def _block_pivotal(block: Block, plane: Plane, directions: Directions) -> Array:
    home = at_home(block_values(block, plane, directions)[1]) & directions.is_pivotal
    return namespace(home).any(home, axis=-1, keepdims=True)


def _block_held_out(block: Block, plane: Plane, scale: Scale, statistic: Statistic) -> Array:
    """The statistic for a row that the fit behind `plane` has left out."""
    xp = namespace(block.x)
    residuals, odds = _weighted_residuals(block, plane), block_leverage(block, plane)
    if statistic == "cook":
        return (residuals / scale.sigma) ** 2 * (1 - 1 / (1 + odds)) / scale.parameters
    sigma = scale.sigma
    if statistic == "external":
        sigma = plane.residual_rms * plane.root_weight / xp.sqrt(scale.df - 1)
    return residuals / (sigma * xp.sqrt(1 + odds))


def deletion_statistic(
    source: Source, plane: Plane, scale: Scale, statistic: Statistic, n_samples: Array
) -> Array:
    """A statistic that compares each row with the fit that leaves it out.

    Where the usual formulas cancel, the fit is made again without the row. That takes the values
    of all the fitted rows; without them the statistic is NaN once half its digits are gone.
    """
    backend, eps = source.backend, source.precision.eps
    xp, model = backend.xp, (plane, scale, statistic)
    values = source.map(block_deletion, *model, eps**0.5, width=plane.coef.shape[-1])
    can_refit = source.batch == plane.coef.shape[:-2] and not source.is_lazy
    if not (can_refit and backend.is_concrete(values)):
        return values

    rows = replace(source, reading=source.reading._replace(drop_missing=True))
    cancels = xp.isnan(source.gather(block_deletion, *model, eps**0.25))
    has_answer = (scale.sigma > 0) & (scale.df > int(statistic == "external"))
    doubtful = xp.any(cancels & has_answer, axis=-1, keepdims=True)
    if not backend.surely(doubtful):
        return values
    weights, wide = rows.gather(_block_weights), rows.widened()
    all_given = backend.cast(count(weights > 0), n_samples.dtype) == n_samples
    doubtful = doubtful & (weights > 0) & all_given
    if backend.surely(heavy := doubtful & (rows.gather(block_leverage, plane) > HEAVY)):
        # These have no statistic, and there may be hundreds: too many to refit for.
        basis = plane.widened()
        directions = heavy_rows(wide, basis, count(heavy))
        doubtful = doubtful & ~wide.gather(_block_pivotal, basis, directions)

    while backend.surely(doubtful):
        row = doubtful & (xp.cumulative_sum(xp.astype(doubtful, xp.int32), axis=-2) == 1)
        others = replace(rows, data=rows.data._replace(weights=xp.where(row, 0.0, weights)))
        fit = least_squares(others, intercept=plane.has_intercept, ridge=None)
        exact = wide.gather(_block_held_out, plane_of(fit, plane.has_intercept), scale, statistic)
        kept_rank = (
            backend.cast(fit.rank, values.dtype) + int(plane.has_intercept) >= scale.parameters
        )
        exact = xp.where(kept_rank, backend.cast(exact, values.dtype), xp.nan)
        values, doubtful = xp.where(row, exact, values), doubtful & ~row
    return values
