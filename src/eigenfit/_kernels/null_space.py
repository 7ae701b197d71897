"""The coefficients of minimum norm, for columns whose units may differ enormously.

Rounding leaves entries near 1e-16 where a null vector should hold zeros. In the user's units
such an entry can outweigh the true ones, so the vectors are cleaned and brought to echelon form,
pivoting on what is largest in those units, before the units are applied.
"""

import math
from typing import NamedTuple

from .._backend import Array, backend_of
from .matrices import anywhere, at_most, largest, nonzero, norm

# Entries above this share of a typical one are never taken for noise, so a pivot always remains.
MAX_NOISE = 0.1


class _Elimination(NamedTuple):
    remaining: Array
    echelon: Array
    left: Array
    pending: Array


def minimum_norm_basis(
    null: Array, nullity: Array, noise: Array, units: Array
) -> tuple[Array, Array]:
    """A basis of the b orthogonal to the null space when measured as `units * b`.

    `null` holds orthonormal null vectors, among columns of zeros, with error `noise` in each row.
    Also returns the echelon form: column j is the null vector with pivot j, or zero.
    """
    backend = backend_of(null)
    xp, order = backend.xp, null.shape[-1]
    index = backend.arange(order)[:, None]
    noise = at_most(noise, MAX_NOISE / math.sqrt(order))

    def eliminate(state: _Elimination) -> _Elimination:
        lengths = norm(state.remaining, -1)
        merit = xp.where(lengths > noise, lengths * units, 0.0)
        is_pivot = index == xp.argmax(merit, axis=-2, keepdims=True)
        pivot = backend.cast(is_pivot, null.dtype)
        direction = (pivot.mT @ state.remaining) / nonzero(pivot.mT @ lengths)
        vector = state.remaining @ direction.mT
        remaining = xp.where(is_pivot, 0.0, state.remaining - vector * direction)
        vector = xp.where(xp.abs(vector) > noise, vector, 0.0) / nonzero(pivot.mT @ vector)
        echelon = state.echelon + vector * (pivot.mT - pivot.mT @ state.echelon)
        return _Elimination(remaining, echelon, state.left - 1, anywhere(state.left > 1))

    start = _Elimination(null, xp.zeros_like(null), nullity, anywhere(nullity > 0))
    echelon = backend.loop(eliminate, start).echelon
    significant = xp.abs(echelon) > noise * largest(xp.abs(echelon), -2)
    echelon = xp.where(significant | (index == index.mT), echelon, 0.0)
    relative = xp.where(echelon == 0, 0.0, units / units.mT)
    return backend.eye(order, null.dtype) - ((echelon * relative) * relative).mT, echelon
