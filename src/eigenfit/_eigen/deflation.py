"""Small variances, found again from the data with the large ones' axes projected out.

Rounding in a Gram matrix is in proportion to its largest eigenvalue, so only those near the top are
accurate. They are locked, and the Gram matrix of Z (I - Vᵀ V) has the next ones at its top.
"""

from typing import NamedTuple

from .._backend import Array, compiled
from .._linalg.entries import anywhere, count
from .._linalg.precision import Precision, precision_for
from .._primitives.blocks import Standardisation
from .._sources import Source
from .eigenpairs import Eigenpairs, Locked, joined_pairs, orthonormalise, places, top_eigenpairs
from .operators import DataGram
from .plan import Plan


class Deflation(NamedTuple):
    pairs: Eigenpairs
    locked: Array
    """How many of the pairs meet the contract."""
    pending: Array


def _lock(
    pairs: Eigenpairs, before: Array, top: Array, sums: Precision, data: Precision
) -> Deflation:
    """Accept the values near `top`, the largest of a Gram matrix summed in precision `sums`."""
    values, place = pairs.values, places(pairs.values)
    locked = count((place < before) | (values >= sums.trusted_share * top))
    at_worst = abs(values) + sums.trusted_share * sums.variance_error * top
    may_be_real = (place >= locked) & (at_worst > data.null_share * values[..., :1, :])
    return Deflation(pairs, locked, anywhere(may_be_real & (locked > before)) & pairs.ok)


@compiled
def first_deflation(pairs: Eigenpairs, sums: Precision, data: Precision) -> Deflation:
    top = pairs.values[..., :1, :]
    return _lock(pairs, count(top < top), top, sums, data)


@compiled
def locked_axes(state: Deflation, data: Precision) -> Locked:
    values, vectors = state.pairs.values, state.pairs.vectors
    floor = data.variance_error * data.variance_range * values[..., :1, :]
    axes = orthonormalise(vectors, places(values) < state.locked)
    return Locked(axes, values.shape[-2] - state.locked, floor)


@compiled
def next_deflation(
    old: Deflation, axes: Array, more: Eigenpairs, sums: Precision, data: Precision
) -> Deflation:
    """Put the eigenpairs of the deflated data in place of those that were not locked."""
    pairs = joined_pairs(old.pairs, old.locked, axes, more)
    return _lock(pairs, old.locked, more.values[..., :1, :], sums, data)


def fine_gram(rows: Source, how: Standardisation) -> DataGram:
    return DataGram(rows.widened(), how, precision_for(rows.backend.xp, rows.backend.widest_float))


def deflated_pairs(
    rows: Source, how: Standardisation, start: Deflation, trace: Array, plan: Plan, data: Precision
) -> Deflation:
    operator, k = fine_gram(rows, how), start.pairs.values.shape[-2]

    def step(old: Deflation) -> Deflation:
        locked = locked_axes(old, data)
        more = top_eigenpairs(operator, k, trace, plan, locked)
        return next_deflation(old, locked.axes, more, operator.precision, data)

    return rows.backend.loop(step, start)
