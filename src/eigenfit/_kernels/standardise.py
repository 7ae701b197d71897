"""Centring and scaling the variables, as the eigen solvers see them."""

from typing import NamedTuple

from .._backend import Array, DType, backend_of, compiled, namespace, tree_map
from .axes import Frame, deflate
from .blocks import Block, root_weighted, weighted
from .matrices import anywhere, at_least, largest, nonzero, ratio, total
from .pairs import Pair, narrow
from .precision import precision_for
from .products import cross
from .scaling import Summary

# The mean's rounding error enters the variances squared. It is left in only if that square is
# this small a share of the smallest error that the contract or the null rule could notice.
NEGLIGIBLE = 1e-2


class Standard(NamedTuple):
    """`(x * units - mean - mean_error) * multiplier`, with `None` for a step not needed."""

    units: Array | None
    mean: Array | None
    mean_error: Array | None
    multiplier: Array | None


def _representable(variance: Array, nonzero_spread: Array, dtype: DType) -> Array:
    precision = precision_for(namespace(variance), dtype)
    return ~anywhere(
        nonzero_spread & ~((variance >= precision.tiny) & (variance <= precision.huge))
    )


def _variance_factor(summary: Summary) -> Array:
    return summary.count / (summary.count - 1) / summary.sums.weight


@compiled
def standard_of(
    summary: Summary, scale: bool, dtype: DType, eps: Array | float
) -> tuple[Standard, Frame, Array, Array]:
    """The standardisation with every step, then whether its units and mean error are needed.

    `eps` is the relative rounding of the values, for all the variables or for each.
    """
    xp, units = namespace(summary.count), summary.units.x
    precision = precision_for(xp, dtype)
    squares, mean = at_least(summary.sums.x.squares, 0.0), summary.x_mean
    deviation = xp.sqrt(squares * _variance_factor(summary))
    if scale:
        # A spread within the rounding of the values is no spread.
        varies = deviation > eps * xp.abs(mean.high)
        multiplier = xp.where(varies, 1 / nonzero(deviation), 0.0)
        scales, unit = xp.where(varies, deviation / units, 1.0), xp.ones_like(summary.count)
    else:
        # All columns must share their units again: those of the widest.
        rescaled = xp.any(units != 1, axis=-1, keepdims=True)
        unit = xp.where(rescaled, nonzero(largest(deviation / units)), 1.0)
        multiplier = xp.where(squares > 0, 1 / (units * unit), 0.0)
        scales = xp.ones_like(units)
    trace = total(squares * multiplier * multiplier)
    total_variance = trace * _variance_factor(summary) * unit * unit
    ok = summary.ok & _representable(total_variance, trace > 0, dtype)
    size = xp.hypot(eps * xp.sqrt(squares), eps * mean.high * xp.sqrt(summary.sums.weight))
    tally = summary.sums.tally
    frame = Frame(
        trace, total_variance, mean.scaled(1 / units), scales, tally, size * multiplier, ok
    )

    shift = summary.sums.x.mean
    rounding = total((precision.eps * shift.high * multiplier) ** 2) * summary.sums.weight
    noticed = min(precision.null_share, precision.variance_error * precision.variance_range)
    least_first = trace / xp.minimum(summary.count, xp.full_like(trace, units.shape[-1]))
    return (
        Standard(units, shift.high, shift.low, multiplier),
        frame,
        anywhere(units != 1),
        anywhere(rounding > NEGLIGIBLE * noticed * least_first),
    )


def in_dtype(standard: Standard, dtype: DType) -> Standard:
    """`standard` for a pass in `dtype`, with the mean split between two floats of that type."""
    if standard.mean is not None and standard.mean_error is not None:
        high, low = narrow(Pair(standard.mean, standard.mean_error), dtype)
        standard = standard._replace(mean=high, mean_error=low)
    return tree_map(lambda array: backend_of(array).cast(array, dtype), standard)


def standardised(x: Array, standard: Standard) -> Array:
    if standard.units is not None:
        x = x * standard.units
    if standard.mean is not None:
        x = x - standard.mean
    if standard.mean_error is not None:
        x -= standard.mean_error
    return x if standard.multiplier is None else x * standard.multiplier


def tall_block(block: Block, standard: Standard) -> Array:
    """Standardised rows, from a block of samples."""
    return root_weighted(standardised(block.x, standard), block.weights)


def wide_block(block: Block, weights: Array | None) -> Array:
    """Standardised columns as rows, from a block of variables with their standard as y."""
    rows = standardised(block.x, block.y)
    if weights is None:
        return rows
    return namespace(rows).where(weights.mT > 0, root_weighted(rows, weights.mT), 0.0)


def gram_of(rows: Array, settled: Array | None) -> Array:
    rows = deflate(rows, settled)
    return cross(rows, rows)


def remainder_of(rows: Array, settled: Array) -> Array:
    """`rows` without the `settled` axes. The second projection takes out the first's rounding."""
    return deflate(deflate(rows, settled), settled)


def gram_times(rows: Array, vectors: Array) -> Array:
    """`vectors @ rows.mT @ rows`, without the Gram matrix."""
    backend = backend_of(rows)
    return cross(backend.matmul(backend.cast(vectors, rows.dtype), rows.mT).mT, rows)


@compiled
def before_products(vectors: Array, standard: Standard, dtype: DType) -> tuple[Array, Array]:
    """Move the standardisation from the data into the vectors and an offset of their scores."""
    backend = backend_of(vectors)
    scaled = backend.cast(weighted(vectors, standard.multiplier), dtype)
    mean = backend.xp.zeros_like(scaled[..., :1, :]) if standard.mean is None else standard.mean
    return scaled, scaled @ backend.cast(mean, dtype).mT


def raw_products(block: Block, vectors: Array, offsets: Array) -> tuple[Array, Array]:
    """The scores times the uncentred rows, and the sums of the scores."""
    scores = (backend_of(vectors).matmul(vectors, block.x.mT) - offsets).mT
    scores = weighted(scores, block.weights)
    return cross(scores, block.x), total(scores, -2).mT


@compiled
def after_products(products: Array, totals: Array, standard: Standard) -> Array:
    if standard.mean is not None:
        products = products - backend_of(totals).cast(totals, products.dtype) * standard.mean
    return weighted(products, standard.multiplier)


def projection(rows: Array, vectors: Array) -> Array:
    # In this order the result is laid out as the components will be.
    return (backend_of(rows).cast(vectors, rows.dtype) @ rows.mT).mT


@compiled
def scaled_gram(gram: Array, multiplier: Array | None) -> Array:
    return gram if multiplier is None else gram * multiplier * multiplier.mT


@compiled
def covariance_of(
    summary: Summary, rows: Array | None, rescaled: bool, dtype: DType
) -> tuple[Array, Array]:
    """The covariance matrix, from the sums or the centred `rows`, and if `dtype` can hold it."""
    backend = backend_of(summary.count)
    xp, units, squares = backend.xp, summary.units.x, summary.sums.x.squares
    factor = _variance_factor(summary)
    ok = summary.ok & _representable(ratio(squares * factor, units) / units, squares > 0, dtype)
    factor = xp.where(ok[..., None, None], factor, xp.nan)
    if rows is not None:
        # Wide rows are smaller than their product, so all the scaling is done on them.
        rows = backend.cast(rows * (xp.sqrt(factor) / units), dtype)
        return rows.mT @ rows, ok
    matrix = summary.sums.xx * factor
    if rescaled:
        matrix = matrix / units / units.mT
    if not backend.symmetric_gram:
        matrix = xp.tril(matrix) + xp.tril(matrix, k=-1).mT
    return backend.cast(matrix, dtype), ok
