"""Derivatives at kept axes whose variances are tied.

Such axes would turn towards each other by vⱼᵀ dC vᵢ over a gap of zero, so they are left unmixed.
That is right for a loss that no rotation of them changes. Their scores then become correlated, by
vⱼᵀ dC vᵢ / λ: that is their coupling, which whitening undoes. Any other loss needs the turn after
all, and has no gradient unless the gap is more than rounding.
"""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import NamedTuple

from eigenfit._engine.backend import Array, T, backend_of, namespace, tree_map
from eigenfit._engine.linalg.matrices import (
    at_most,
    beside,
    diagonal,
    largest,
    nonzero,
    norm,
    ratio,
    total,
    with_zero_rows,
)
from eigenfit._engine.linalg.precision import Precision

from .axes import Axes

# A gap above this share of the tolerance for ties is still several roundings wide. Among many
# float32 components such gaps come up by chance, and should not stop a training run.
RESOLVED = 0.1
# A loss that ignores rotations still seems to feel them, by the rounding of its own arithmetic. It
# does feel them above this many times the tolerance, which in float32 allows for bfloat16 products.
TWISTED = 3000
# It treats tied variances unalike if its slopes differ by this many times the tolerance.
UNALIKE = 10
# A sum of squares over the rows has slopes that err by this many roundings of its terms...
SUM_ROUNDINGS = 8
# ...times the loss's weight, which a gradient scaler can take this far.
LARGEST_WEIGHT = 2.0**17
# What is supposed of a given covariance matrix, in judging that rounding.
USUAL_ROWS = 1000
NO_GRADIENT = (
    "Two principal components have equal variances, so their directions are arbitrary, and this "
    "loss has no gradient through them. Keep both or neither, and use what does not depend on the "
    "choice: the projection, q, t2, whiten=True in place of a formula in explained_variance, or "
    "covariance."
)


def with_coupling(solve: Callable[[T], Axes], is_differentiable: bool) -> Callable[[T], Axes]:
    def solve_coupled(inputs: T) -> Axes:
        axes = solve(inputs)
        zeros = namespace(axes.variances).zeros_like(axes.variances)
        return axes._replace(coupling=zeros * zeros.mT)

    return solve_coupled if is_differentiable else solve


def accounted(variances: Array, coupling: Array) -> tuple[Array, Array]:
    """For a formula that allows for the coupling: the variances, and its other entries.

    The variances gain its diagonal, so that the slopes there show the formula's part in theirs.
    """
    backend = backend_of(coupling)
    k = variances.shape[-1]
    eye = backend.eye(k, coupling.dtype)
    coupling = coupling[..., :k, :k]
    return variances + backend.xp.sum(coupling * eye, axis=-1), coupling * (1 - eye)


def coupled(
    components: Array, variances: Array, coupling: Array | None, power: float
) -> tuple[Array, Array]:
    """To whiten: the components times a power of their scores' correlation, and the variances."""
    if coupling is None or not (backend := backend_of(coupling)).is_differentiable(coupling):
        return components, variances

    def moved(*inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        axes, values, zeros = inputs[-1]
        values, zeros = accounted(values, zeros)
        return axes + power * (zeros @ axes), values

    if backend.is_concrete(components):
        return moved((components, variances, coupling))
    # A traced function that takes no derivative is spared the product.
    return backend.implicit(itemgetter(0, 1), moved, (components, variances, coupling))


class Ties(NamedTuple):
    """The pairs have a row for each kept axis, and a column for each axis, kept ones first."""

    directions: Array
    variances: Array
    """A column, of the kept axes."""
    gaps: Array
    is_tied: Array


def _parts(joined: Array, p: int) -> tuple[Array, Array, Array]:
    """The components, variances and coupling that `at_ties` put side by side."""
    k = joined.shape[-2]
    return joined[..., :p], joined[..., p : p + 1], joined[..., p + 1 : p + 1 + k]


def _noise(axes: Axes, eps: float) -> Array:
    """The rounding in the slopes of a sum of squares over the rows.

    At its minimum, where PCA puts the reconstruction error, such a loss sends back nothing else.
    """
    size = largest(axes.variances) * largest(axes.scale) ** 2
    size = size if axes.mean is None else size + largest(axes.mean.high**2)
    tally = axes.tally
    rows = USUAL_ROWS if tally is None else backend_of(size).cast(tally, size.dtype)[..., 1:2]
    return SUM_ROUNDINGS * eps * rows * (1 + size)


def _reseed(ties: Ties, noise: Array, tolerance: float, seeds: Array) -> Array:
    """The loss's derivatives, with those by the products that turn tied axes if it needs them."""
    backend = backend_of(ties.gaps)
    k, order = ties.gaps.shape[-2:]
    xp = backend.xp
    p = ties.directions.shape[-1]
    by_axes, by_variances, by_coupling = _parts(seeds, p)
    turns = by_axes @ ties.directions.mT

    def mirrored(values: Array) -> Array:
        """Of the other axis of each pair. A discarded one has zero."""
        return with_zero_rows((values + 0 * turns)[..., :k], order).mT

    sizes = norm(by_axes, -1) + abs(ties.variances * by_variances)
    sizes = tolerance * (sizes + mirrored(sizes))
    is_resolved = abs(ties.gaps) > RESOLVED * tolerance * ties.variances

    # Rounding alone can look like a twist, so a refusal needs far more than that.
    noise = xp.where(is_resolved, noise, LARGEST_WEIGHT * noise)
    is_twisted = abs(turns - mirrored(turns)) > TWISTED * sizes + noise

    # A formula that pairs axes with variances twists by nothing, but over a gap of nothing too. It
    # shows by its slopes. Those of a penalty that pulls the variances together differ by the gap.
    by_whitening = diagonal(by_coupling).mT
    slopes = ties.variances * (by_variances - by_whitening)
    of_penalty = tolerance * at_most(ties.variances, 1) ** 2
    is_unalike = abs(slopes - mirrored(slopes)) > UNALIKE * (sizes + of_penalty)
    is_paired = is_unalike & (abs(turns) + mirrored(abs(turns)) > 0)

    mixes = ties.is_tied & (is_twisted | is_paired)
    is_unknown = mixes & ~is_resolved
    backend.refuse_if(is_unknown, NO_GRADIENT)
    by_products = xp.where(is_unknown, xp.nan, xp.where(mixes, turns / nonzero(ties.gaps), 0.0))
    return beside(by_axes, by_variances, xp.where(mixes[..., :k], 0.0, by_coupling), by_products)


def at_ties(moved: Axes, ties: Ties, residuals: Array, precision: Precision) -> Axes:
    """Axes that were moved without mixing at ties, completed. `residuals` are C vᵢ - λᵢ vᵢ."""
    backend = backend_of(residuals)
    k = residuals.shape[-2]
    if moved.coupling is None or not backend.possibly_any(ties.is_tied):
        return moved
    xp = backend.xp
    products = residuals @ ties.directions.mT
    coupling = ratio(xp.where(ties.is_tied, products, 0.0)[..., :k], ties.variances)
    # Tied variances part like |t| at zero. This is such a zero, with no derivative, so that second
    # derivatives are NaN and not some other number.
    is_tied = xp.any(ties.is_tied, axis=-1, keepdims=True)
    change = ties.variances - backend.constant(ties.variances)
    parting = total(xp.where(is_tied, xp.sqrt(xp.where(is_tied, change**2, 1.0)), 0.0))
    joined = beside(moved.components, moved.variances, coupling, products) * (1 + parting)
    known = tree_map(backend.constant, (ties, _noise(moved, precision.eps)))
    joined = backend.reseeded(joined, partial(_reseed, *known, precision.residual))
    components, variances, coupling = _parts(joined, residuals.shape[-1])
    return moved._replace(components=components, variances=variances, coupling=coupling)
