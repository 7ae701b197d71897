"""The components of partial least squares, by NIPALS (Wold 1975).

Each weight vector is the direction of x that covaries most with what is left of y. Deflating y and
keeping both the weights and the scores orthogonal makes it as stable as an SVD (Björck 2014). x is
only multiplied, so it may be a factor or the rows themselves.
"""

from typing import NamedTuple

from eigenfit._core.lstsq.equilibrate import rank_threshold
from eigenfit._engine.backend import Array, backend_of, compiled
from eigenfit._engine.linalg.factorisations import descending_eigh, invert_factor
from eigenfit._engine.linalg.matrices import diagonal, largest, nonzero, ratio
from eigenfit._engine.linalg.precision import precision_of

from .paths import Path, response_units
from .training import Training

# A product of two vectors within this many roundings of their lengths is zero.
ORTHOGONAL_ROUNDINGS = 2


class Scaled(NamedTuple):
    """Whether the variables, and the responses, are divided by their standard deviations."""

    x: bool
    y: bool


class Components(NamedTuple):
    """A row for each, of zeros once nothing is left to fit."""

    weights: Array
    """Orthonormal, for the scaled variables."""
    scores: Array
    """Orthonormal, and centred."""
    lengths: Array
    """Of each score before it was normalised, as a column."""
    images: Array
    """Of the path's directions under x as it is stored, which includes any rows held out."""
    path: Path
    x_scale: Array
    y_scale: Array
    """The divisors, which are ones without scaling."""
    varies: Array
    """Whether each variable's spread exceeds its rounding."""


class _Scaling(NamedTuple):
    """From the variables to ones of which the widest has a spread of one."""

    multiplier: Array
    product_noise: Array
    """The rounding of each one's product with a vector of unit length."""
    rounding: Array
    """Of each one's values."""
    y_noise: Array
    """The square of each response's, as a column."""


def _dominant(products: Array) -> Array:
    """The leading right singular vector, of any length, as a row."""
    if products.shape[-2] == 1:
        return products
    products = ratio(products, largest(abs(products)))
    if products.shape[-2] <= products.shape[-1]:
        return descending_eigh(products @ products.mT)[1][..., :1, :] @ products
    return descending_eigh(products.mT @ products)[1][..., :1, :] @ products.mT @ products


def _remainder(row: Array, axes: Array) -> Array:
    """The second projection takes out the rounding of the first."""
    row = row - (row @ axes.mT) @ axes
    return row - (row @ axes.mT) @ axes


@compiled
def _step(
    training: Training, scaling: _Scaling, weights: Array, scores: Array, y: Array
) -> tuple[Array, Array, Array, Array, Array]:
    """The next weight, its image and its score; what is left of y; and whether they are real."""
    backend = backend_of(y)
    xp = backend.xp
    squares = backend.row_squares
    products = training.covariances(y) * scaling.multiplier

    # A response is finished once it is fitted exactly, or by least squares.
    left = squares(y)
    is_open = xp.any(abs(products) > xp.sqrt(left) * scaling.product_noise, axis=-1, keepdims=True)
    products = xp.where(is_open & (left > scaling.y_noise), products, 0.0)

    weight = _remainder(_dominant(products), weights)
    size = largest(abs(weight), -1)
    weight = weight / size
    weight = weight / xp.sqrt(squares(weight))
    image = training.images(weight * scaling.multiplier)
    score = _remainder(training.masked(image), scores)
    square = squares(score)

    # If every response is finished all these are NaN, which fails the test too.
    is_real = square > squares(weight * scaling.rounding)
    weight = xp.where(is_real, weight, 0.0)
    image = xp.where(is_real, image, 0.0)
    score = xp.where(is_real, score / xp.sqrt(square), 0.0)
    y = y - (y @ score.mT) * score
    return weight, image, score, y - (y @ scores.mT) @ scores, is_real


def pls_components(training: Training, scaled: Scaled, k: int) -> Components:
    backend = backend_of(training.y)
    x_scale, y_scale, varies, unit, scaling, y = _start(training, scaled)
    *batch, _, rows = y.shape
    p = x_scale.shape[-1]

    weights = backend.full((*batch, k, p), 0.0, y.dtype)
    images = backend.full((*batch, k, rows), 0.0, y.dtype)
    # The first score is the constant, so keeping the others orthogonal centres them.
    scores = backend.full((*batch, 1 + k, rows), 0.0, y.dtype)
    if training.mask is not None:
        scores = backend.with_rows(scores, 0, training.mask.roots)
    for j in range(k):
        before = backend.without_padding(weights, j or 1), backend.without_padding(scores, 1 + j)
        weight, image, score, y, is_real = _step(training, scaling, *before, y)
        if not backend.known_any(is_real):
            break
        weights = backend.with_rows(weights, j, weight)
        images = backend.with_rows(images, j, image)
        scores = backend.with_rows(scores, 1 + j, score)

    scores = scores[..., 1:, :]
    lengths, images, path = _orthogonal(training, weights * scaling.multiplier, images, scores)
    return Components(weights, scores, lengths * unit, images, path, x_scale, y_scale, varies)


@compiled
def _start(
    training: Training, scaled: Scaled
) -> tuple[Array, Array, Array, Array, _Scaling, Array]:
    """The divisors, which variables vary, the widest scaled spread, and y as rows."""
    backend = backend_of(training.y)
    xp = backend.xp
    spread = training.x_spread
    p = spread.shape[-1]
    mean = training.mean.high[..., :p]
    unbias = xp.sqrt(training.n / (training.n - 1))
    varies = spread * unbias > training.rounding * abs(mean)
    x_scale = xp.where(varies, spread * unbias, 1.0) if scaled.x else xp.ones_like(spread)
    y_scale = xp.ones_like(training.mean.high[..., p:])
    y_scale = response_units(training) * unbias if scaled.y else y_scale

    unit = nonzero(largest(xp.where(varies, spread / x_scale, 0.0)))
    multiplier = xp.where(varies, 1 / (x_scale * unit), 0.0)
    y = (training.y / y_scale).mT
    y = y / nonzero(largest(abs(y)))
    noise = ORTHOGONAL_ROUNDINGS * precision_of(y).eps
    stored = spread if training.mask is None else xp.hypot(spread, training.mask.offset)
    scaling = _Scaling(
        multiplier,
        product_noise=noise * stored * multiplier,
        rounding=rank_threshold(training.rounding, p) * xp.hypot(spread, mean) * multiplier,
        y_noise=noise * noise * backend.row_squares(y),
    )
    return x_scale, y_scale, varies, unit, scaling, y


@compiled
def _orthogonal(
    training: Training, directions: Array, images: Array, scores: Array
) -> tuple[Array, Array, Path]:
    """Mix each direction with those before it, so that its scores are the orthonormal ones."""
    upper = scores @ training.masked(images).mT
    lengths = diagonal(upper).mT
    mix = invert_factor(upper).mT
    is_real = backend_of(upper).cast(lengths > 0, upper.dtype)
    return lengths, mix @ images, Path.nested((mix @ directions).mT, is_real, scores @ training.y)
