"""Every eigenpair of a covariance matrix of low rank, from a thin factor F with C = Fᵀ F.

F grows by randomly pivoted Cholesky (Chen, Epperly, Tropp and Webber 2022): variables are drawn by
the share of their variance that it has yet to explain. Probes then measure what it leaves out, and
if that is not null the matrix goes to the other solvers.
"""

from typing import NamedTuple

from eigenfit._engine.backend import (
    Array,
    backend_of,
    brought_to,
    compiled,
    namespace,
    to_numpy,
)
from eigenfit._engine.linalg.factorisations import deflate, descending_eigh, inverse_cholesky
from eigenfit._engine.linalg.matrices import (
    above,
    anywhere,
    at_least,
    count,
    diagonal,
    diagonal_matrix,
    largest,
    nonzero,
    norm,
    ratio,
    total,
    with_zero_rows,
)
from eigenfit._engine.linalg.noise import fixed_noise
from eigenfit._engine.linalg.precision import DOUBLE, Precision, precision_of, widened
from eigenfit._engine.operators.plan import Costs
from eigenfit._engine.primitives.projection import symmetric_times
from eigenfit._engine.sources import Source

from .eigenpairs import LOW_RANK, Eigenpairs
from .solve import Question, principal_axes

# The variables drawn at a step. Only half as many directions are kept, the strongest, because
# pivoting on every one would magnify the matrix's rounding by the square of the rank.
FIRST_DRAW = 64
MAX_DRAW = 256
# A direction among the drawn variables is real if its variance, in correlations, is this many
# roundings, and this many times the negative values that show how large the rounding has grown.
PIVOT_ROUNDINGS = 64
NEGATIVE_MARGIN = 4
# The most by which Fᵀ F may differ from the matrix, as a root mean square over its correlations.
REMAINDER_ROUNDINGS = 64
# Four probes put a norm under a third of its size about once in fifty times, and then only if the
# error lies along one direction. The bounds made from it are seldom near.
PROBES = 4
PROBE_MARGIN = 3


class Correlations(NamedTuple):
    """A matrix with what it takes to read it as correlations."""

    matrix: Array
    variances: Array
    inverse_deviations: Array
    """Zero for a variable that does not vary."""


def low_rank_pairs(matrix: Array, k: int, max_rank: int) -> Eigenpairs | None:
    """The leading k pairs, or if it has fewer that are not null, at least those.

    `None` if the rank is above `max_rank`, or the pairs cannot be shown to meet the contract.
    """
    backend = backend_of(matrix)
    data = precision_of(matrix)
    noise = fixed_noise(backend, (), 2 * PROBES, matrix.shape[-1])
    variances, inverse_deviations, drawn = _spreads(matrix, noise)
    scaled = Correlations(matrix, variances, inverse_deviations)

    # 1. A few variables that are independent of each other rule out a low rank at little cost.
    sizes = sorted({min(size, max_rank) for size in (FIRST_DRAW, 4 * MAX_DRAW, max_rank)})
    if all(backend.known_any(_are_independent(scaled, drawn[:size], data)) for size in sizes):
        return None

    # 2. Grow the factor until a draw finds nothing more.
    if (factor := _factor(scaled, noise, max_rank, data)) is None:
        return None

    # 3. Its principal axes are the matrix's, if what it leaves is null. A step of the power method
    # mends any that the pivots' rounding has made coarse.
    trace = total(scaled.variances)
    k = min(k, factor.shape[0])
    values, vectors = _eigenpairs_of(factor, trace)
    is_null, is_accurate = to_numpy(_judge(scaled, factor, values[:k, :], vectors, noise, data))
    if not is_null:
        return None
    if not is_accurate:
        values, vectors = _eigenpairs_of(_powered(matrix, values, vectors), trace)
    return Eigenpairs(
        values=values[:k, :],
        vectors=vectors[:k, :],
        lowest=0 * trace,
        solver=backend.full((), LOW_RANK),
        ok=backend.full((), True),
    )


@compiled
def _spreads(matrix: Array, noise: Array) -> tuple[Array, Array, Array]:
    """For `Correlations`. Also the variables in a random order, with any constant ones last."""
    xp = namespace(matrix)
    variances = at_least(widened(diagonal(matrix)), 0.0)
    inverses = ratio(xp.ones_like(variances), xp.sqrt(variances))
    return variances, inverses, _draw(xp.astype(variances > 0, noise.dtype), noise[:1, :])


def _draw(shares: Array, noise: Array) -> Array:
    """An order in which a variable is likely to come early if it has a large share."""
    return namespace(shares).argsort(-shares / (noise * noise), axis=-1, stable=False)[0, :]


def _correlations(scaled: Correlations, block: Array, drawn: Array) -> tuple[Array, Array]:
    """A `block` of the `drawn` variables as correlations, and their inverse deviations."""
    inverses = namespace(block).take(scaled.inverse_deviations, drawn, axis=-1)
    return block * inverses * inverses.mT, inverses


@compiled
def _are_independent(scaled: Correlations, drawn: Array, data: Precision) -> Array:
    """A wrong answer here, as from a factorisation that fails silently, costs only time."""
    xp = namespace(drawn)
    block = widened(xp.take(xp.take(scaled.matrix, drawn, axis=0), drawn, axis=1))
    block = _correlations(scaled, block, drawn)[0]
    pivots = diagonal(backend_of(block).cholesky(block)) ** 2
    return ~anywhere(~((pivots > PIVOT_ROUNDINGS * data.eps) & (pivots < 2)))


def _factor(scaled: Correlations, noise: Array, max_rank: int, data: Precision) -> Array | None:
    backend = backend_of(noise)
    size = FIRST_DRAW
    order = noise.shape[-1]
    factor = backend.full((0, order), 0.0, noise.dtype)
    left = scaled.variances
    found_so_far = 0
    for step in range(max_rank + 1):
        row = step % noise.shape[0]
        new, left, found = _pivot(scaled, factor, left, noise[row : row + 1, :], size, data)
        if not (rank := int(to_numpy(found)[0, 0])):
            return factor if step else None
        if (found_so_far := found_so_far + rank) > max_rank:
            break
        factor = above(factor, backend.without_padding(new, rank))
        size = min(2 * size, MAX_DRAW) if rank == size // 2 else FIRST_DRAW
    return None


@compiled
def _pivot(
    scaled: Correlations, factor: Array, left: Array, noise: Array, size: int, data: Precision
) -> tuple[Array, Array, Array]:
    """More rows of the factor, the variances `left` after them, and how many are not zero."""
    xp = namespace(factor)
    drawn = _draw(abs(left) * scaled.inverse_deviations * scaled.inverse_deviations, noise)[:size]
    rows = widened(xp.take(scaled.matrix, drawn, axis=0))
    known = xp.take(factor, drawn, axis=1)
    block, inverses = _correlations(scaled, xp.take(rows, drawn, axis=1) - known.mT @ known, drawn)
    values, vectors = descending_eigh(block)
    floor = at_least(-NEGATIVE_MARGIN * values[-1:, :], PIVOT_ROUNDINGS * data.eps)
    values = values[: size // 2, :]
    vectors = vectors[: size // 2, :]
    real = values > floor
    mix = xp.where(real, vectors / xp.sqrt(xp.where(real, values, 1.0)), 0.0) * inverses
    new = mix @ rows - (mix @ known.mT) @ factor
    return new, left - backend_of(new).column_squares(new), count(real)


def _eigenpairs_of(factor: Array, trace: Array) -> tuple[Array, Array]:
    """Of Fᵀ F, one for each row of F. As data, F keeps the digits of its small components."""
    length = factor.shape[0]
    rows = Source.of_factor(factor / trace**0.5)
    rank = min(length, int(rows.rows))
    question = Question(rank, Costs.of_rows(rows).plan(rank, "eigh"))
    axes = principal_axes(rows, question, center=False, scale=False)
    pairs = with_zero_rows(axes.variances, length), with_zero_rows(axes.components, length)
    variances, components = brought_to(pairs, factor)
    return variances * (rows.rows - 1) * trace, components


def _judge(
    scaled: Correlations,
    factor: Array,
    values: Array,
    vectors: Array,
    noise: Array,
    data: Precision,
) -> Array:
    """Whether the remainder E = C - Fᵀ F is null, and whether the `values` meet the contract."""
    backend = backend_of(factor)

    def remainder_times(rows: Array) -> Array:
        images = backend.run(symmetric_times, scaled.matrix, rows)
        return _less_explained(images, rows, factor, values)

    # Rounding has most of its norm in a multitude of small eigenvalues. A second product shows
    # whether E has a larger one among them, away from the axes.
    first = remainder_times(_probes(scaled, noise, vectors))
    second = remainder_times(_unit_rows(first[PROBES:, :], vectors, scaled.matrix))
    return _verdict(scaled, first[:PROBES, :], second, values, vectors, data)


def _unit_rows(rows: Array, axes: Array, matrix: Array) -> Array:
    """Away from the `axes`, and in the matrix's type so that every product sees the same rows."""
    rows = deflate(rows, axes)
    return widened(backend_of(rows).cast(ratio(rows, norm(rows, -1)), matrix.dtype))


@compiled
def _probes(scaled: Correlations, noise: Array, axes: Array) -> Array:
    """Some that weigh every correlation alike, and then some away from the axes."""
    even = noise[:PROBES, :] * scaled.inverse_deviations * largest(scaled.variances) ** 0.5
    even = widened(backend_of(even).cast(even, scaled.matrix.dtype))
    return above(even, _unit_rows(noise[PROBES:, :], axes, scaled.matrix))


@compiled
def _less_explained(images: Array, rows: Array, factor: Array, values: Array) -> Array:
    """In shares of the first eigenvalue."""
    return (images - (rows @ factor.mT) @ factor) / values[:1, :]


@compiled
def _verdict(
    scaled: Correlations, even: Array, away: Array, values: Array, vectors: Array, data: Precision
) -> Array:
    xp = namespace(values)
    top = values[:1, :]
    shares = values / top
    inverses = scaled.inverse_deviations
    hidden = largest(norm(deflate(away, vectors), -1))
    # The Frobenius norm of E in correlations, which bounds how far it moves each eigenvalue.
    error = norm(even * (inverses * (top / largest(scaled.variances) ** 0.5))) / PROBES**0.5
    rounding = REMAINDER_ROUNDINGS * data.eps * total(xp.astype(inverses > 0, values.dtype))
    own_variances = vectors[: values.shape[0], :] ** 2 @ (scaled.variances / top).mT
    allowed = at_least(data.variance_error * shares, DOUBLE.given_null_share)
    # What is hidden also moves an eigenvalue that is not far above it, and no step mends that.
    separate = hidden * xp.minimum(hidden / nonzero(shares), xp.ones_like(shares)) <= allowed
    separate = separate | (shares < data.variance_range)
    is_null = (hidden <= data.given_null_share) & (error <= rounding) & separate
    is_accurate = PROBE_MARGIN * error * own_variances <= allowed
    return xp.stack([xp.all(is_null), xp.all(is_accurate)])


@compiled
def _powered(matrix: Array, values: Array, vectors: Array) -> Array:
    """The factor that reproduces the matrix exactly along these vectors (Nyström's)."""
    backend = backend_of(values)
    sketch = ratio(vectors, backend.xp.sqrt(values))
    images = sketch @ widened(matrix)
    small = images @ sketch.mT + diagonal_matrix(backend.cast(values == 0, values.dtype).mT)
    return inverse_cholesky(small).mT @ images
