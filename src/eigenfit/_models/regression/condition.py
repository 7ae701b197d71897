"""The condition number of a fitted design, from its whitener."""

from typing import NamedTuple

from eigenfit._engine.backend import Array, backend_of, compiled, namespace
from eigenfit._engine.linalg.entries import anywhere, at_least, count, largest, nonzero, root, total
from eigenfit._engine.linalg.factorisations import descending_eigh, svd
from eigenfit._engine.linalg.precision import precision_of, widened

# Bisection stops at this relative width; a condition number is read for its first digits.
BRACKET_WIDTH = 1e-6


@compiled
def condition_number(whitener: Array, rank: Array) -> Array:
    xp, p, values = namespace(whitener), whitener.shape[-2], svd(whitener)[1]
    full = (rank == p) & (count(values > 0) == p)
    return xp.where(full, largest(values) / values[..., -1:, :], xp.inf)


class _Bracket(NamedTuple):
    low: Array
    high: Array
    pending: Array


def _eigenvalue(diagonal: Array, thin: Array, index: int, low: Array, high: Array) -> Array:
    """Eigenvalue `index`, from the smallest, of D + F Fᵀ, by bisection between the given bounds.

    By Sylvester's law of inertia, the number of eigenvalues below μ is that of D's entries below
    μ, less the number of negative eigenvalues of the small matrix I + Fᵀ (D - μ)⁻¹ F.
    """
    backend = backend_of(thin)
    xp, identity = backend.xp, backend.eye(thin.shape[-1], thin.dtype)

    def bracket(low: Array, high: Array) -> _Bracket:
        return _Bracket(low, high, anywhere(high > low * (1 + BRACKET_WIDTH)))

    def halve(old: _Bracket) -> _Bracket:
        middle = xp.sqrt(old.low) * xp.sqrt(old.high)
        small = identity + thin.mT @ (thin / nonzero(diagonal - middle))
        below = count(diagonal < middle) - count(descending_eigh(small)[0] < 0) > index
        return bracket(xp.where(below, old.low, middle), xp.where(below, middle, old.high))

    return backend.loop(halve, bracket(low, high)).low


def wide_ridge_condition(whitener: Array, penalty_roots: Array) -> Array:
    """For a whitener that covers only the span of the rows. Off it, the penalty acts alone.

    With D the scaled penalties and √D W = Q Σ, the penalised Gram matrix is D + F Fᵀ for
    F = √D Q √(Σ⁻² - 1).
    """
    backend = backend_of(whitener)
    xp, roots = backend.xp, widened(penalty_roots).mT
    left, values, _ = svd(roots * widened(whitener))
    used = backend.arange(values.shape[-2])[:, None] < count(largest(abs(whitener), -2) > 0)
    thin = roots * left * root(1 / nonzero(xp.where(used, values * values, 0.0)) - 1).mT
    diagonal, (p, n) = at_least(roots * roots, precision_of(roots).tiny), thin.shape[-2:]
    ordered, squares = xp.sort(diagonal, axis=-2), largest(total(thin * thin, -2))
    least = _eigenvalue(diagonal, thin, 0, ordered[..., :1, :], ordered[..., n : n + 1, :])
    top = ordered[..., -1:, :]
    most = _eigenvalue(diagonal, thin, p - 1, xp.maximum(top, squares), top + total(thin * thin))
    known = xp.all(xp.isfinite(roots), axis=-2, keepdims=True)
    return backend.cast(xp.where(known, xp.sqrt(most) / xp.sqrt(least), xp.nan), whitener.dtype)
