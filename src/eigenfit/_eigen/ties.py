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
from .._linalg.entries import nonzero, norm, ratio, total
from .._linalg.matrices import beside, diagonal, with_zero_rows
from .axes import Axes

# A gap above this share of the tolerance for ties is still several roundings wide. Among many
# float32 components such gaps come up by chance, and should not stop a training run.
RESOLVED = 0.1
# A loss that ignores rotations seems to feel them by about the tolerance for ties, and by more if
# its own terms cancel. It does feel them above this many times that.
FELT = 100
NO_GRADIENT = (
    "Two principal components have equal variances, so their directions are arbitrary, and this "
    "loss has no gradient through them. Keep both or neither, and use what does not depend on the "
    "choice: the projection, q, t2, whiten=True in place of a formula in explained_variance, or "
    "covariance. Second derivatives need variances that differ."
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


def _reseed(ties: Ties, tolerance: float, seeds: Array) -> Array:
    """The loss's derivatives, with those by the products that turn tied axes if it needs them."""
    xp, (k, order) = namespace(ties.gaps), ties.gaps.shape[-2:]
    by_axes, by_variances, by_coupling = _parts(seeds, ties.directions.shape[-1])

    def mirrored(pairs: Array) -> Array:
        return with_zero_rows(pairs[..., :k], order).mT

    turns, by_whitening = by_axes @ ties.directions.mT, diagonal(by_coupling).mT
    sizes = FELT * tolerance * (norm(by_axes, -1) + abs(by_whitening)) + 0 * turns
    sizes = sizes + mirrored(sizes)
    twists = abs(turns - mirrored(turns)) > sizes

    # A formula that pairs axes with variances twists by nothing at a tie, but over a gap of nothing
    # too. Whitening is such a formula; the coupling accounts for its part in both factors.
    stretches = abs(ties.variances * by_variances - by_whitening) + 0 * turns
    shears = abs(abs(turns) - 2 * abs(mirrored(by_coupling.mT)))
    pairs = (stretches + mirrored(stretches) > sizes) & (shears + mirrored(shears) > sizes)

    mixes = ties.is_tied & (twists | pairs)
    is_unknown = mixes & (abs(ties.gaps) <= RESOLVED * tolerance * ties.variances)
    backend_of(turns).refuse_if(is_unknown, NO_GRADIENT)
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
    joined = backend.reseeded(joined, partial(_reseed, tree_map(backend.constant, ties), tolerance))
    components, variances, coupling = _parts(joined, residuals.shape[-1])
    return moved._replace(components=components, variances=variances, coupling=coupling)
