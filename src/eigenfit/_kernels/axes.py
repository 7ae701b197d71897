"""Principal axes: settling small variances level by level, null components and signs."""

from typing import NamedTuple

from .._backend import Array, DType, backend_of, compiled, namespace
from .matrices import (
    anywhere,
    count,
    descending_eigh,
    diagonal,
    diagonal_matrix,
    finisher,
    invert_factor,
    largest,
    nonzero,
    norm,
    ratio,
)
from .pairs import Pair, narrow
from .precision import Precision

EIGH, KRYLOV = 0, 1
# What rounding can make of a component: half a unit in every variable, all in the same direction,
# and a few independent roundings more from the arithmetic that produced the data.
ROUNDINGS_IN_STEP, INDEPENDENT_ROUNDINGS = 0.5, 2


class Eigenpairs(NamedTuple):
    """The leading eigenvalues, as a column, and eigenvectors, as rows."""

    values: Array
    vectors: Array
    lowest: Array
    """The most negative eigenvalue that came to light."""
    solver: Array
    ok: Array


class Level(NamedTuple):
    pairs: Eigenpairs
    settled: Array
    """How many of the pairs meet the contract."""
    pending: Array


@compiled
def leading_eigenpairs(matrix: Array, k: int) -> Eigenpairs:
    backend = backend_of(matrix)
    batch = matrix.shape[:-2]
    values, vectors = descending_eigh(matrix)
    values, vectors = backend.cast(values, backend.wide), vectors[..., :k, :]
    return Eigenpairs(
        values[..., :k, :],
        backend.cast(vectors, backend.wide),
        values[..., -1:, :],
        backend.full(batch, EIGH),
        backend.full(batch, True),
    )


def deflate(rows: Array, settled: Array | None) -> Array:
    """`rows` with their parts along the `settled` axes removed."""
    if settled is None:
        return rows
    settled = backend_of(rows).cast(settled, rows.dtype)
    return rows - (rows @ settled.mT) @ settled


def orthonormalise(rows: Array, used: Array) -> Array:
    """Make nearly orthogonal rows orthonormal, moving the later ones; unused rows become zero."""
    backend = backend_of(rows)
    xp, gram = backend.xp, rows @ rows.mT
    lengths = xp.sqrt(diagonal(gram))
    inverses = xp.where(used.mT & (lengths > 0), 1 / nonzero(lengths), 0.0)
    gram = gram * inverses * inverses.mT + diagonal_matrix(backend.cast(inverses == 0, rows.dtype))
    return (invert_factor(backend.cholesky(gram).mT).mT * inverses) @ rows


def ranks_of(values: Array) -> Array:
    return backend_of(values).arange(values.shape[-2])[:, None]


def _settle(
    pairs: Eigenpairs, before: Array, top: Array, sums: Precision, data: Precision
) -> Level:
    """Accept the values near `top`, the largest of a Gram matrix summed in precision `sums`."""
    xp, values = namespace(top), pairs.values
    ranks = ranks_of(values)
    settled = count((ranks < before) | (values >= sums.trusted_share * top))
    could_be = xp.abs(values) + sums.trusted_share * sums.variance_error * top
    could_matter = (ranks >= settled) & (could_be > data.null_share * values[..., :1, :])
    return Level(pairs, settled, anywhere(could_matter & (settled > before)) & pairs.ok)


@compiled
def first_level(pairs: Eigenpairs, data: Precision) -> Level:
    top = pairs.values[..., :1, :]
    return _settle(pairs, count(top < top), top, data, data)


@compiled
def settled_axes(level: Level, data: Precision) -> tuple[Array, Array, Array]:
    """The settled axes among rows of zeros, how many more are wanted, and to what residual."""
    values, vectors = level.pairs.values, level.pairs.vectors
    floor = data.variance_error * data.variance_range * values[..., :1, :]
    axes = orthonormalise(vectors, ranks_of(values) < level.settled)
    return axes, values.shape[-2] - level.settled, floor


@compiled
def next_level(
    level: Level, axes: Array, more: Eigenpairs, sums: Precision, data: Precision
) -> Level:
    """Put the eigenpairs of the deflated data in place of the unsettled ones."""
    pairs = joined_pairs(level.pairs, level.settled, axes, more)
    return _settle(pairs, level.settled, more.values[..., :1, :], sums, data)


def joined_pairs(old: Eigenpairs, settled: Array, axes: Array, more: Eigenpairs) -> Eigenpairs:
    """The `settled` old values with their `axes`, then as many of `more` as there is room for."""
    xp = namespace(axes)
    place = ranks_of(old.values) - settled

    def joined(settled: Array, new: Array) -> Array:
        source = xp.broadcast_to(xp.where(place < 0, 0, place), new.shape)
        return xp.where(place < 0, settled, xp.take_along_axis(new, source, axis=-2))

    return Eigenpairs(
        joined(old.values, more.values),
        joined(axes, deflate(more.vectors, axes)),
        old.lowest,
        xp.minimum(old.solver, more.solver),
        more.ok,
    )


def with_fixed_signs(components: Array, tie: float) -> Array:
    """Make the first of each row's largest loadings positive."""
    backend = backend_of(components)
    xp, size = backend.xp, backend.xp.abs(components)
    tied = size >= (1 - tie) * largest(size, -1)
    first = xp.argmax(xp.astype(tied, xp.int8), axis=-1, keepdims=True)
    flipped = xp.take_along_axis(components, first, axis=-1) < 0
    signed = components * (1 - 2 * backend.cast(flipped, components.dtype))
    signed += 0.0  # Turns -0.0 into 0.0.
    return signed


class Axes(NamedTuple):
    """A principal component analysis in the user's units and float type."""

    components: Array
    variances: Array
    total_variance: Array
    mean: Pair | None
    scale: Array
    rank: Array
    tally: Array | None
    solver: Array
    ok: Array


class Frame(NamedTuple):
    """What turns eigenpairs of the standardised data into the user's terms."""

    trace: Array
    """The sum of all the eigenvalues."""
    total_variance: Array
    mean: Pair | None
    scale: Array
    tally: Array | None
    rounding: Array | None
    """The root of the sum of squares that one rounding of every value adds to each variable."""
    ok: Array


def _is_real(pairs: Eigenpairs, rounding: Array | None, null_share: float) -> Array:
    """A component is null if it is tiny and its own variables' rounding could have made it."""
    xp, values = namespace(pairs.values), pairs.values
    if rounding is None:
        return values > 0
    loadings = xp.abs(pairs.vectors)
    loadings = ratio(loadings, largest(loadings, -1))
    loadings = ratio(loadings, norm(loadings, -1))
    in_step, independent = loadings @ rounding.mT, norm(loadings * rounding, -1)
    floor = (ROUNDINGS_IN_STEP * in_step + INDEPENDENT_ROUNDINGS * independent) ** 2
    return (values > 0) & ((values > floor) | (values > null_share * values[..., :1, :]))


@compiled
def as_axes(
    pairs: Eigenpairs, frame: Frame, null_share: float, tie: float, polish: bool, dtype: DType
) -> Axes:
    """Zero the null components and fix the signs; `polish` also re-orthonormalises."""
    backend = backend_of(pairs.values)
    xp, vectors, real = backend.xp, pairs.vectors, _is_real(pairs, frame.rounding, null_share)
    # A later level's rounding can put two nearly equal values out of order.
    values = -xp.sort(-xp.where(real, pairs.values, 0.0), axis=-2)
    if frame.rounding is not None and backend.maybe(real != (values > 0)):
        # The rounding of loud variables can outweigh a real component of quiet ones.
        order = xp.argsort(xp.astype(~real, xp.int8), axis=-2)
        vectors = xp.take_along_axis(vectors, xp.broadcast_to(order, vectors.shape), axis=-2)
    real = values > 0
    vectors = orthonormalise(vectors, real) if polish else xp.where(real, vectors, 0.0)
    ok = frame.ok & pairs.ok
    final = finisher(ok, dtype)

    return Axes(
        components=final(with_fixed_signs(vectors, tie)),
        variances=final(xp.where(real, ratio(values, frame.trace), 0.0) * frame.total_variance),
        total_variance=final(frame.total_variance),
        mean=None if frame.mean is None else Pair(*map(final, narrow(frame.mean, dtype))),
        scale=final(frame.scale),
        rank=backend.cast(count(real), pairs.solver.dtype),
        tally=frame.tally,
        solver=pairs.solver,
        ok=ok,
    )
