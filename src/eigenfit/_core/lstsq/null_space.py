"""The coefficients of minimum norm, for columns whose units may differ enormously.

Rounding leaves entries near 1e-16 where a null vector should hold zeros. In the user's units
such an entry can outweigh the true ones, so the vectors are cleaned and brought to echelon form,
pivoting on what is largest in those units, before the units are applied.
"""

import math
from typing import NamedTuple

from eigenfit._engine.backend import Array, backend_of
from eigenfit._engine.linalg.matrices import anywhere, at_most, largest, nonzero

# Entries above this share of a typical one are never taken for noise, so a pivot always remains.
MAX_NOISE = 0.1


class _Elimination(NamedTuple):
    remaining: Array
    echelon: Array
    pivots: Array
    """A column for each null vector found so far, and a one in the row of its pivot."""
    found: Array
    pending: Array


def minimum_norm_basis(
    null: Array, nullity: Array, noise: Array, units: Array
) -> tuple[Array, Array]:
    """A basis of the b orthogonal to the null space when measured as `units * b`.

    The last `nullity` columns of `null` are orthonormal null vectors, with error `noise` in each
    row, and the others are zero. Also returns the echelon form: column j is the null vector with
    pivot j, or zero.
    """
    backend = backend_of(null)
    xp = backend.xp
    order = null.shape[-1]
    if backend.is_concrete(nullity):
        null = null[..., order - max(1, int(xp.max(nullity))) :]
    index = backend.arange(order)[:, None]
    slots = backend.arange(null.shape[-1])
    noise = at_most(noise, MAX_NOISE / math.sqrt(order))

    def eliminate(old: _Elimination) -> _Elimination:
        lengths = xp.sqrt(backend.column_squares(old.remaining.mT)).mT
        merit = xp.where(lengths > noise, lengths * units, 0.0)
        pivot = backend.cast(index == xp.argmax(merit, axis=-2, keepdims=True), null.dtype)
        direction = (pivot.mT @ old.remaining) / nonzero(pivot.mT @ lengths)
        vector = old.remaining @ direction.mT
        remaining = (old.remaining - vector * direction) * (1 - pivot)
        vector = xp.where(abs(vector) > noise, vector, 0.0) / nonzero(pivot.mT @ vector)
        slot = backend.cast(slots == backend.cast(old.found, slots.dtype), null.dtype)
        echelon = old.echelon + vector * (slot - pivot.mT @ old.echelon)
        found = old.found + 1
        pivots = old.pivots + pivot * slot
        return _Elimination(remaining, echelon, pivots, found, anywhere(found < nullity))

    zeros = xp.zeros_like(null)
    pending = anywhere(nullity > 0)
    done = backend.loop(eliminate, _Elimination(null, zeros, zeros, nullity * 0, pending))
    echelon = done.echelon @ done.pivots.mT
    significant = abs(echelon) > noise * largest(abs(echelon), -2)
    echelon = xp.where(significant | (index == index.mT), echelon, 0.0)
    relative = xp.where(echelon == 0, 0.0, units / units.mT)
    return backend.eye(order, null.dtype) - ((echelon * relative) * relative).mT, echelon
