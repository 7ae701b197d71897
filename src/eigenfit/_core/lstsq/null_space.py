"""The coefficients of minimum norm, for columns whose units may differ enormously.

Rounding leaves entries near 1e-16 where a null vector should hold zeros. In the user's units
such an entry can outweigh the true ones, so the vectors are cleaned and brought to echelon form,
pivoting on what is largest in those units, before the units are applied.
"""

import math
from typing import NamedTuple

from eigenfit._engine.backend import Array, backend_of
from eigenfit._engine.linalg.factorisations import invert_factor
from eigenfit._engine.linalg.matrices import anywhere, at_most, largest, nonzero, take_sorted

# Entries above this share of a typical one are never taken for noise, so a pivot always remains.
MAX_NOISE = 0.1


class _Elimination(NamedTuple):
    remaining: Array
    vectors: Array
    """A row for each null vector found so far. It is one at its pivot, and zero at earlier ones."""
    pivots: Array
    """For each coefficient, the place of the vector whose pivot it is, or -1."""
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
        is_free = old.pivots < 0
        lengths = xp.sqrt(backend.row_squares(old.remaining))
        merit = xp.where(is_free & (lengths > noise), lengths * units, 0.0)
        pivot = backend.cast(xp.argmax(merit, axis=-2, keepdims=True), index.dtype)
        length = nonzero(take_sorted(lengths, pivot, -2))
        direction = take_sorted(old.remaining, pivot, -2) / length
        vector = old.remaining @ direction.mT
        cleaned = xp.where(is_free & (abs(vector) > noise), vector / length, 0.0)
        return _Elimination(
            remaining=old.remaining - vector * direction,
            vectors=xp.where(slots[:, None] == old.found, cleaned.mT, old.vectors),
            pivots=xp.where(index == pivot, old.found, old.pivots),
            found=old.found + 1,
            pending=anywhere(old.found + 1 < nullity),
        )

    pending = anywhere(nullity > 0)
    found = backend.cast(nullity * 0, slots.dtype)
    start = _Elimination(null, xp.zeros_like(null.mT), found + 0 * index - 1, found, pending)
    done = backend.loop(eliminate, start)
    pivots = backend.cast(done.pivots == slots, null.dtype)
    # Back substitution then clears the later pivots from each vector.
    reduced = invert_factor(done.vectors @ pivots) @ done.vectors
    echelon = xp.where(done.pivots < 0, reduced.mT, pivots) @ pivots.mT
    significant = abs(echelon) > noise * largest(abs(echelon), -2)
    echelon = xp.where(significant | (index == index.mT), echelon, 0.0)
    relative = xp.where(echelon == 0, 0.0, units / units.mT)
    return backend.eye(order, null.dtype) - ((echelon * relative) * relative).mT, echelon
