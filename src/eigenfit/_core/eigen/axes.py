"""From eigenpairs to principal axes: null components, signs and the user's units."""

from functools import partial
from typing import Any, NamedTuple

from eigenfit._engine.backend import Array, DType, backend_of, compiled, namespace
from eigenfit._engine.linalg.double_word import DoubleWord, narrow
from eigenfit._engine.linalg.matrices import (
    count,
    finisher,
    largest,
    nonzero,
    norm,
    ratio,
    take_sorted,
    total,
    with_zero_rows,
)
from eigenfit._engine.linalg.precision import Precision

from .eigenpairs import Eigenpairs, orthonormalise, places

# What rounding can make of a component: half a unit in every variable, all in the same direction,
# and a few independent roundings more from the arithmetic that produced the data.
ROUNDINGS_IN_STEP = 0.5
INDEPENDENT_ROUNDINGS = 2
# Components are orthonormal to about this many roundings, as those of a large decomposition are.
LOADING_ROUNDINGS = 64


def with_fixed_signs(components: Array, tie: float) -> Array:
    """Make the first of each row's largest loadings positive."""
    backend = backend_of(components)
    xp = namespace(components)
    # Large temporaries would cost more than the arithmetic, so there are only masks.
    highest = largest(components, -1)
    lowest = xp.min(components, axis=-1, keepdims=True)
    least = (1 - tie) * xp.maximum(highest, -lowest)
    negative = highest < least
    if backend.possibly_any(~negative & (lowest <= -least) & (least > 0)):
        tied = xp.astype((components >= least) | (components <= -least), xp.int8)
        first = xp.argmax(tied, axis=-1, keepdims=True)
        negative = xp.take_along_axis(components, first, axis=-1) < 0
    components = components * (1 - 2 * backend.cast(negative, components.dtype))
    components += 0.0  # Turns -0.0 into 0.0.
    return components


@compiled
def lose_orthogonality(values: Array, sums: Precision, data: Precision) -> Array:
    """Whether loadings made from the samples' eigenvectors need more than scaling to unit length.

    Their products err by the rounding of the first eigenvalue over their own.
    """
    return ~(sums.eps * values[..., 0, 0] < LOADING_ROUNDINGS * data.eps * values[..., -1, 0])


class Taps(NamedTuple):
    """Zeros that are only there for their derivatives: see `taps.py`."""

    coupling: Array
    """(..., k, k). The others are columns, and `None` if no kept variances can be tied."""
    axes_read: Array | None = None
    variances_read: Array | None = None
    rounding: Array | None = None
    handed_out: Array | None = None
    """The user has the components themselves, for products that are not ours."""


class Axes(NamedTuple):
    """A principal component analysis in the user's units and float type."""

    components: Array
    variances: Array
    total_variance: Array
    mean: DoubleWord | None
    scale: Array
    rank: Array
    tally: Array | None
    solver: Array
    ok: Array
    taps: Taps | None = None


class Totals(NamedTuple):
    """What a principal component analysis knows of the data before any decomposition."""

    trace: Array
    """The sum of all the eigenvalues."""
    total_variance: Array
    mean: DoubleWord | None
    scale: Array
    tally: Array | None
    rounding: Any
    """The root of the sum of squares that one rounding of every value adds to each variable, or
    `None` where no component is small enough for that to matter."""
    ok: Array


def beyond_rounding(pairs: Eigenpairs, rounding: Array, tiny: Array) -> Array:
    """A component is null if it is `tiny` and its own variables' rounding could have made it."""
    xp = namespace(pairs.values)
    values = pairs.values
    loadings = xp.abs(pairs.vectors)
    loadings = ratio(loadings, largest(loadings, -1))
    loadings = ratio(loadings, norm(loadings, -1))
    in_step = loadings @ rounding.mT
    independent = norm(loadings * rounding, -1)
    floor = (ROUNDINGS_IN_STEP * in_step + INDEPENDENT_ROUNDINGS * independent) ** 2
    # A constant variable has no rounding, and no variance either.
    varies = total(xp.where(rounding > 0, loadings * loadings, 0.0), -1) > 0.5
    return (values > 0) & ((varies & (values > floor)) | (values > tiny))


@compiled
def as_axes(
    pairs: Eigenpairs,
    totals: Totals,
    null_share: float,
    tie: float,
    polish: Array | None,
    dtype: DType,
) -> Axes:
    """Zero the null components and fix the signs; re-orthonormalise the members to `polish`.

    With a `null_share` of zero, every positive value is taken to be real.
    """
    backend = backend_of(pairs.values)
    xp = backend.xp
    vectors = pairs.vectors
    real = pairs.values > 0
    top = pairs.values[..., :1, :]
    may_be_null = null_share and backend.possibly_any(pairs.values <= null_share * top)
    if may_be_null:
        real = beyond_rounding(pairs, totals.rounding, null_share * top)
    values = xp.where(real, pairs.values, 0.0)
    if polish is not None or null_share:
        # A later level's rounding can put two nearly equal values out of order.
        values = -xp.sort(-values, axis=-2)
    if may_be_null and backend.possibly_any(real != (values > 0)):
        # The rounding of loud variables can outweigh a real component of quiet ones.
        vectors = take_sorted(vectors, xp.argsort(xp.astype(~real, xp.int8), axis=-2), -2)
    real = values > 0
    if backend.possibly_any(~real):
        vectors = xp.where(real, vectors, 0.0)
    if polish is not None:
        vectors = backend.when(polish, partial(orthonormalise, vectors, real), vectors)
    ok = totals.ok & pairs.ok
    final = finisher(ok, dtype)

    return Axes(
        components=final(with_fixed_signs(vectors, tie)),
        variances=final(values / nonzero(totals.trace) * totals.total_variance),
        total_variance=final(totals.total_variance),
        mean=None if totals.mean is None else DoubleWord(*map(final, narrow(totals.mean, dtype))),
        scale=final(totals.scale),
        rank=backend.cast(count(real), pairs.solver.dtype),
        tally=totals.tally,
        solver=pairs.solver,
        ok=ok,
    )


@compiled
def with_rank_at_most(axes: Axes, most: Array) -> Axes:
    """Beyond what its rows can span, a factor that has been merged holds only rounding."""
    backend = backend_of(axes.variances)
    is_beyond = backend.cast(places(axes.variances), most.dtype) >= most
    is_null = is_beyond & (axes.variances > 0)
    return axes._replace(
        components=backend.xp.where(is_null, 0.0, axes.components),
        variances=backend.xp.where(is_null, 0.0, axes.variances),
        rank=axes.rank - backend.cast(count(is_null), axes.rank.dtype),
    )


def with_null_components(axes: Axes, k: int) -> Axes:
    components = with_zero_rows(axes.components, k)
    variances = with_zero_rows(axes.variances, k)
    return axes._replace(components=components, variances=variances)
