"""The coefficients of minimum norm, for columns whose units may differ enormously.

Rounding leaves entries near 1e-16 where a null vector should hold zeros. In the user's units
such an entry can outweigh the true ones, so the vectors are cleaned and brought to echelon form,
pivoting on what is largest in those units, before the units are applied.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from eigenfit._engine.backend import Array, backend_of
from eigenfit._engine.linalg.factorisations import invert_factor, svd
from eigenfit._engine.linalg.matrices import (
    anywhere,
    at_least,
    at_most,
    largest,
    nonzero,
    norm,
    ratio,
    take_sorted,
)
from eigenfit._engine.linalg.precision import SINGLE, precision_of

from .equilibrate import Equations, rank_threshold

# Entries above this share of a typical one are never taken for noise, so a pivot always remains.
MAX_NOISE = 0.1
# Rounding that leaves no residual is taken for no more than this share of a column's spread. There
# may be some: if a column has few values, the rounding of its copy is one of their indicators.
EXACT_NOISE = 1e-3
# The other columns take up some of a dependence's rounding. Even if only one distinct row is to
# spare, they will hardly take this many times what they leave...
HIDDEN_RESIDUALS = 1e4
# ...but then float32's own arithmetic would excuse any small part. There, with several rows to
# spare, this many will do.
HIDDEN_IN_FLOAT32 = 16
SEVERAL_ROWS = 3


class Noise(NamedTuple):
    """Of the null vectors. Each has a row for each coefficient."""

    errors: Array
    """How the entries move if all the columns are off by as much as the rank allows.

    Its last columns are zero, one for each null vector.
    """
    shares: Array
    """How much of that, and of the floor, each column can be off. The residuals show it."""
    floor: Array
    """What any entry may be off besides."""
    slight: Array
    """An entry up to this adds no more to its dependence than the rank allows."""
    slight_shares: Array
    """How much of that each column can be off without leaving a residual."""
    worst: Array
    """The most that an entry can be off."""

    def level(self, errors: Array, weighed: Callable[[Array], Array]) -> Array:
        """The entries that count as zero, in vectors whose columns' shares are so `weighed`."""
        backend = backend_of(errors)
        xp = backend.xp
        reach = self.floor + xp.sqrt(backend.row_squares(errors))
        # Only rounding that is seen may be magnified, or it would excuse most of a dense vector.
        unseen = weighed(self.slight_shares) * xp.minimum(reach, self.floor + self.slight)
        ceiling = at_most(self.worst, MAX_NOISE / math.sqrt(errors.shape[-2]))
        return xp.minimum(xp.maximum(weighed(self.shares) * reach, unseen), ceiling)


def _residual_share(scaled: Array, lengths: Array, rank: Array) -> Array:
    """The most that any dependence leaves, as a share of its columns' spreads."""
    backend = backend_of(scaled)
    values = svd(ratio(scaled, lengths.mT))[1]
    return largest(backend.xp.where(backend.arange(scaled.shape[-1])[:, None] < rank, 0.0, values))


def null_noise(
    scaled: Array, rank: Array, whitener: Array, equations: Equations, most: Array
) -> Noise:
    """If the rank is the `most` that the rows allow, no rounding of theirs moved the null space."""
    backend = backend_of(scaled)
    xp = backend.xp
    order = scaled.shape[-1]
    threshold = equations.threshold
    lengths = norm(scaled, -2).mT
    spare_rows = most - xp.astype(rank, most.dtype)
    is_short_of_rows = spare_rows <= 0
    may_be_rounded = anywhere(~is_short_of_rows & (rank < order))
    measure = partial(_residual_share, scaled, lengths, rank)
    left = backend.when(may_be_rounded, measure, 0 * threshold)
    is_modest = (spare_rows >= SEVERAL_ROWS) & (precision_of(scaled) is SINGLE)
    hidden = xp.where(is_modest, HIDDEN_IN_FLOAT32 * left, HIDDEN_RESIDUALS * left)
    # The arithmetic rounds a null vector as it would one column.
    arithmetic = rank_threshold(precision_of(scaled).eps, 1)
    seen = at_least(hidden, arithmetic) * lengths
    slight = ratio(threshold, lengths)
    errors = threshold * whitener
    # A finely rounded column is long in these units, so its part in a dependence is small.
    floor = threshold * (equations.size / equations.magnitude).mT
    return Noise(
        errors=errors,
        shares=at_most(seen / threshold, 1.0),
        floor=floor,
        slight=slight,
        slight_shares=xp.where(is_short_of_rows, 0.0, EXACT_NOISE / at_least(slight, EXACT_NOISE)),
        worst=floor + norm(errors, -1),
    )


class _Elimination(NamedTuple):
    remaining: Array
    errors: Array
    """`Noise.errors` of those. What rows have in common, a pivot takes away."""
    vectors: Array
    """A row for each null vector found so far. It is one at its pivot, and zero at earlier ones."""
    pivots: Array
    """For each coefficient, the place of the vector whose pivot it is, or -1."""
    found: Array
    pending: Array


def minimum_norm_basis(
    null: Array, nullity: Array, noise: Noise, units: Array
) -> tuple[Array, Array]:
    """A basis of the b orthogonal to the null space when measured as `units * b`.

    The last `nullity` columns of `null` are orthonormal null vectors, and the others are zero. Also
    returns the echelon form: column j is the null vector with pivot j, or zero.
    """
    backend = backend_of(null)
    xp = backend.xp
    order = null.shape[-1]
    if backend.is_concrete(nullity):
        null = null[..., order - max(1, int(xp.max(nullity))) :]
        noise = noise._replace(errors=noise.errors[..., : max(1, order - int(xp.min(nullity)))])
    index = backend.arange(order)[:, None]
    slots = backend.arange(null.shape[-1])

    def eliminate(old: _Elimination) -> _Elimination:
        is_free = old.pivots < 0
        lengths = xp.sqrt(backend.row_squares(old.remaining))
        level = noise.level(old.errors, lambda shares: at_most(norm(shares * lengths), 1.0))
        merit = xp.where(is_free & (lengths > level), lengths * units, 0.0)
        pivot = backend.cast(xp.argmax(merit, axis=-2, keepdims=True), index.dtype)
        length = nonzero(take_sorted(lengths, pivot, -2))
        direction = take_sorted(old.remaining, pivot, -2) / length
        vector = old.remaining @ direction.mT
        cleaned = xp.where(is_free & (abs(vector) > level), vector / length, 0.0)
        return _Elimination(
            remaining=old.remaining - vector * direction,
            errors=old.errors - cleaned * take_sorted(old.errors, pivot, -2),
            vectors=xp.where(slots[:, None] == old.found, cleaned.mT, old.vectors),
            pivots=xp.where(index == pivot, old.found, old.pivots),
            found=old.found + 1,
            pending=anywhere(old.found + 1 < nullity),
        )

    pending = anywhere(nullity > 0)
    found = backend.cast(nullity * 0, slots.dtype)
    no_pivots = found + 0 * index - 1
    start = _Elimination(null, noise.errors, xp.zeros_like(null.mT), no_pivots, found, pending)
    done = backend.loop(eliminate, start)
    pivots = backend.cast(done.pivots == slots, null.dtype)
    # Back substitution then clears the later pivots from each vector.
    reduced = invert_factor(done.vectors @ pivots) @ done.vectors
    echelon = xp.where(done.pivots < 0, reduced.mT, pivots) @ pivots.mT
    sizes = abs(echelon) / nonzero(largest(abs(echelon), -2))
    significant = sizes > noise.level(done.errors, lambda shares: largest(shares * sizes, -2))
    echelon = xp.where(significant | (index == index.mT), echelon, 0.0)
    relative = xp.where(echelon == 0, 0.0, units / units.mT)
    return backend.eye(order, null.dtype) - ((echelon * relative) * relative).mT, echelon
