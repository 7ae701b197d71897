"""The weights of partial least squares, by NIPALS (Wold 1975) on a factor of the rows.

Each weight vector is the direction of x that covaries most with what is left of y. Deflating y and
keeping both the weights and the scores orthogonal makes it as stable as an SVD (Björck 2014).
"""

from typing import NamedTuple

from eigenfit._core.eigen.axes import with_fixed_signs
from eigenfit._core.lstsq.equilibrate import rank_threshold
from eigenfit._engine.backend import Array, backend_of, compiled, namespace
from eigenfit._engine.linalg.factorisations import descending_eigh, remainder_of
from eigenfit._engine.linalg.matrices import anywhere, largest, nonzero, norm, ratio, safe_norm
from eigenfit._engine.linalg.precision import precision_for, precision_of

from .paths import response_units
from .summaries import Training

# A product of two vectors within this many roundings of their lengths is zero.
ORTHOGONAL_ROUNDINGS = 2


class Scaled(NamedTuple):
    """Whether the variables, and the responses, are divided by their standard deviations."""

    x: bool
    y: bool


class Scaling(NamedTuple):
    """The divisors of the variables and of the responses, which are ones without scaling."""

    x: Array
    y: Array
    varies: Array
    """Whether each variable's spread exceeds its rounding."""

    @classmethod
    def of(cls, training: Training, scaled: Scaled) -> "Scaling":
        xp = namespace(training.x)
        p = training.x.shape[-1]
        n = training.n
        unbias = xp.sqrt(n / (n - 1))
        x = safe_norm(training.x, -2) * unbias
        y = response_units(training) * unbias
        varies = x > training.rounding * abs(training.mean.high[..., :p])
        y = y if scaled.y else xp.ones_like(y)
        return cls(xp.where(varies, x, 1.0) if scaled.x else xp.ones_like(x), y, varies)


class _State(NamedTuple):
    weights: Array
    scores: Array
    """Both are orthonormal rows, followed by zeros."""
    y: Array


def _dominant(products: Array) -> Array:
    """The leading right singular vector, of any length, as a row."""
    products = ratio(products, largest(abs(products)))
    if products.shape[-2] == 1:
        return products
    if products.shape[-2] <= products.shape[-1]:
        return descending_eigh(products @ products.mT)[1][..., :1, :] @ products
    return descending_eigh(products.mT @ products)[1][..., :1, :] @ products.mT @ products


@compiled
def _step(
    old: _State, x: Array, sizes: tuple[Array, Array, Array], slot: Array
) -> tuple[_State, Array]:
    """Also whether the component is real."""
    xp = namespace(x)
    eps = precision_of(x).eps
    x_sizes, y_sizes, rounding = sizes
    products = old.y.mT @ x
    left = norm(old.y, -2).mT
    # A response is finished once it is fitted exactly, or by least squares.
    noise = ORTHOGONAL_ROUNDINGS * eps
    is_open = xp.any(abs(products) > noise * left * x_sizes, axis=-1, keepdims=True)
    products = xp.where(is_open & (left > noise * y_sizes.mT), products, 0.0)
    weight = remainder_of(_dominant(products), old.weights)
    weight = ratio(weight, safe_norm(weight))
    score = remainder_of(weight @ x.mT, old.scores)
    is_real = norm(score) > norm(weight * rounding)
    weight, score = (xp.where(is_real, v, 0.0) for v in (weight, score / nonzero(norm(score))))
    scores = old.scores + slot * score
    state = _State(old.weights + slot * weight, scores, remainder_of(old.y.mT, scores).mT)
    return state, anywhere(is_real)


def pls_weights(training: Training, scaling: Scaling, k: int) -> Array:
    """(..., p, k), for the scaled variables. Columns are zero once nothing is left to fit."""
    backend = backend_of(training.x)
    *batch, rows, p = training.x.shape
    xp = backend.xp
    dtype = training.x.dtype
    x = xp.where(scaling.varies, training.x / scaling.x, 0.0)
    y = training.y / scaling.y
    unit = nonzero(largest(abs(x)))
    x = x / unit
    y = ratio(y, largest(abs(y)))
    uncentred = xp.hypot(norm(x, -2), training.mean.high[..., :p] / scaling.x / unit)
    sizes = norm(x, -2), norm(y, -2), rank_threshold(training.rounding, p) * uncentred
    weights, scores = (backend.full((*batch, k, width), 0.0, dtype) for width in (p, rows))
    state = _State(weights, scores, y)
    for slot in range(k):
        state, is_real = _step(
            state, x, sizes, backend.cast(backend.arange(k)[:, None] == slot, dtype)
        )
        if not backend.known_any(is_real):
            break
    return with_fixed_signs(state.weights, precision_for(xp, training.dtype).sign_tie).mT
