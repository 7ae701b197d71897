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

from .._backend import Array, T, backend_of, namespace, tree_map
from .._linalg.entries import largest, nonzero, norm, ratio, total
from .._linalg.matrices import beside, with_zero_rows
from .axes import Axes

# A gap above this share of the tolerance for ties is still several roundings wide. Among many
# float32 components such gaps come up by chance, and should not stop a training run.
RESOLVED = 0.1
# A loss that ignores rotations still seems to feel them, by the rounding of its own arithmetic. It
# does feel them above this many times the tolerance, which in float32 allows for bfloat16 products.
TWISTED = 3000
# It treats tied variances unalike if its slopes differ by this many times the tolerance.
UNALIKE = 10
# What is supposed of a given covariance matrix, in judging the rounding of a sum over its rows.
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


def coupled(components: Array, coupling: Array | None, power: float) -> Array:
    """The components, times this power of their scores' correlation matrix to first order."""
    if coupling is None or not (backend := backend_of(coupling)).is_differentiable(coupling):
        return components
    k = components.shape[-2]

    def moved(*pairs: tuple[Array, Array]) -> Array:
        axes, correlations = pairs[-1]
        return axes + power * (correlations[..., :k, :k] @ axes)

    if backend.is_concrete(components):
        return moved((components, coupling))
    # A traced function that takes no derivative is spared the product.
    return backend.implicit(itemgetter(0), moved, (components, coupling))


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


def _noise(axes: Axes, tolerance: float) -> Array:
    """The rounding in the slopes of a sum of squares over the rows.

    At its minimum, where PCA puts the reconstruction error, such a loss sends back nothing else.
    """
    size = largest(axes.variances) * largest(axes.scale) ** 2
    size = size if axes.mean is None else size + largest(axes.mean.high**2)
    rows = (
        USUAL_ROWS
        if axes.tally is None
        else backend_of(size).cast(axes.tally, size.dtype)[..., 1:2]
    )
    return RESOLVED * tolerance * rows * (1 + size)


def _reseed(ties: Ties, noise: Array, tolerance: float, seeds: Array) -> Array:
    """The loss's derivatives, with those by the products that turn tied axes if it needs them."""
    backend, (k, order) = backend_of(ties.gaps), ties.gaps.shape[-2:]
    xp, p = backend.xp, ties.directions.shape[-1]
    by_axes, by_variances, by_coupling = _parts(seeds, p)
    turns = by_axes @ ties.directions.mT

    def mirrored(values: Array) -> Array:
        """Of the other axis of each pair. A discarded one has zero."""
        return with_zero_rows((values + 0 * turns)[..., :k], order).mT

    # Whitening's part in the slope by a variance is also that by the coupling's diagonal.
    stretches = ties.variances * by_variances
    own_stretches = stretches - total(by_coupling * backend.eye(k, turns.dtype), -1)
    sizes = tolerance * (norm(by_axes, -1) + abs(stretches))
    sizes = sizes + mirrored(sizes)

    # A formula that pairs axes with variances twists by nothing, but over a gap of nothing too.
    is_twisted = abs(turns - mirrored(turns)) > TWISTED * sizes + noise
    is_unalike = abs(own_stretches - mirrored(own_stretches)) > UNALIKE * sizes + noise
    is_paired = is_unalike & (abs(turns) + mirrored(abs(turns)) > 0)

    mixes = ties.is_tied & (is_twisted | is_paired)
    is_unknown = mixes & (abs(ties.gaps) <= RESOLVED * tolerance * ties.variances)
    backend.refuse_if(is_unknown, NO_GRADIENT)
    by_products = xp.where(is_unknown, xp.nan, xp.where(mixes, turns / nonzero(ties.gaps), 0.0))
    return beside(by_axes, by_variances, xp.where(mixes[..., :k], 0.0, by_coupling), by_products)


def at_ties(moved: Axes, ties: Ties, residuals: Array, tolerance: float) -> Axes:
    """Axes that were moved without mixing at ties, completed. `residuals` are C vᵢ - λᵢ vᵢ."""
    backend, k = backend_of(residuals), residuals.shape[-2]
    if moved.coupling is None or not backend.possibly_any(ties.is_tied):
        return moved
    xp, products = backend.xp, residuals @ ties.directions.mT
    coupling = ratio(xp.where(ties.is_tied, products, 0.0)[..., :k], ties.variances)
    # Tied variances part like |t| at zero. This is such a zero, with no derivative, so that second
    # derivatives are NaN and not some other number.
    is_tied = xp.any(ties.is_tied, axis=-1, keepdims=True)
    change = ties.variances - backend.constant(ties.variances)
    parting = total(xp.where(is_tied, xp.sqrt(xp.where(is_tied, change**2, 1.0)), 0.0))
    joined = beside(moved.components, moved.variances, coupling, products) * (1 + parting)
    known = tree_map(backend.constant, (ties, _noise(moved, tolerance)))
    joined = backend.reseeded(joined, partial(_reseed, *known, tolerance))
    components, variances, coupling = _parts(joined, residuals.shape[-1])
    return moved._replace(components=components, variances=variances, coupling=coupling)
