"""Small variances, found again from the data with the large ones' axes projected out.

Rounding in a Gram matrix is in proportion to its largest eigenvalue, so only those near the top are
accurate. They are locked, and the Gram matrix of Z (I - Vᵀ V) has the next ones at its top.
"""

from typing import NamedTuple

from eigenfit._engine.backend import Array, compiled, take_rows
from eigenfit._engine.linalg.matrices import anywhere, count, nonzero, norm
from eigenfit._engine.linalg.noise import fixed_noise
from eigenfit._engine.linalg.precision import Precision, precision_for
from eigenfit._engine.operators import DataGram
from eigenfit._engine.operators.iteration import Locked
from eigenfit._engine.operators.plan import Plan
from eigenfit._engine.primitives.blocks import Standardisation
from eigenfit._engine.sources import Source

from .eigenpairs import (
    Eigenpairs,
    joined_pairs,
    orthonormalise,
    places,
    top_eigenpairs,
)

# This many probes put the norm of an error under a third of its size about once in a thousand
# times, and then only if it lies along one direction. The bound itself is seldom near.
ERROR_PROBES = 8
ERROR_MARGIN = 3
# A pair's residual also turns its vector, by its size over the gap. With this margin that too is
# within the contract, down to gaps of a tenth.
RESIDUAL_MARGIN = 10


class Deflation(NamedTuple):
    pairs: Eigenpairs
    locked: Array
    """How many of the pairs meet the contract."""
    pending: Array


def _lock(
    pairs: Eigenpairs, before: Array, top: Array, sums: Precision, data: Precision
) -> Deflation:
    """Accept the values near `top`, the largest of a Gram matrix summed in precision `sums`."""
    values = pairs.values
    place = places(pairs.values)
    locked = count((place < before) | (values >= sums.trusted_share * top))
    at_worst = abs(values) + sums.trusted_share * sums.variance_error * top
    may_be_real = (place >= locked) & (at_worst > data.null_share * values[..., :1, :])
    return Deflation(pairs, locked, anywhere(may_be_real & (locked > before)) & pairs.ok)


@compiled
def any_untrusted(values: Array, sums: Precision, kept: int | None) -> Array:
    """Among the first `kept`, or all."""
    return values[..., :kept, 0][..., -1] < sums.trusted_share * values[..., 0, 0]


@compiled
def first_deflation(pairs: Eigenpairs, sums: Precision, kept: int | None = None) -> Deflation:
    locked = count(pairs.values >= sums.trusted_share * pairs.values[..., :1, :])
    return Deflation(pairs, locked, any_untrusted(pairs.values, sums, kept) & pairs.ok)


@compiled
def locked_axes(state: Deflation, data: Precision) -> Locked:
    values = state.pairs.values
    vectors = state.pairs.vectors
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


def fine_gram(rows: Source, how: Standardisation, dual: bool = False) -> DataGram:
    widest = precision_for(rows.backend.xp, rows.backend.widest_float)
    return DataGram(rows.widened(), how, widest, dual=dual)


def vouched_for(
    state: Deflation, operator: DataGram, how: Standardisation, data: Precision, kept: int | None
) -> Deflation:
    """Lock every pair if the Gram matrix's rounding, once measured, proves too small to matter.

    No eigenvalue moves by more than the Frobenius norm of the error E (Weyl), and its square is
    the mean of ‖E r‖² for standard normal r. The rows' products with a few r cost one thin pass.
    With no wider float, that pass adds a rounding of its own, which only raises the bound.
    """
    backend = operator.rows.backend
    values, vectors = take_rows(state.pairs[:2], 0, kept or state.pairs.values.shape[-2])
    first = nonzero(values[..., :1, :])
    allowed = data.variance_error * values / first

    def is_doubtful() -> Array:
        matrix = operator.matrix(None)
        probes = fixed_noise(backend, values.shape[:-2], ERROR_PROBES, operator.order)
        error = fine_gram(operator.rows, how).times(probes) - probes @ matrix
        of_sums = ERROR_MARGIN * norm(error / first) / ERROR_PROBES**0.5
        of_solver = RESIDUAL_MARGIN * norm((vectors @ matrix - values * vectors) / first, -1)
        return anywhere(~(of_sums + of_solver < allowed))

    # A variance that one rounding of the first would spoil is not worth the pass.
    has_hope = ~anywhere(allowed < data.eps)
    pending = backend.when(state.pending & has_hope, is_doubtful, state.pending)
    return state._replace(pending=pending)


def deflated_pairs(
    rows: Source, how: Standardisation, start: Deflation, trace: Array, plan: Plan, data: Precision
) -> Deflation:
    operator = fine_gram(rows, how)
    k = start.pairs.values.shape[-2]

    def step(old: Deflation) -> Deflation:
        locked = locked_axes(old, data)
        more = top_eigenpairs(operator, k, trace, plan, locked)
        return next_deflation(old, locked.axes, more, operator.precision, data)

    return rows.backend.loop(step, start)
