"""Derivatives at kept axes whose variances are tied.

Such axes would turn towards each other by vⱼᵀ dC vᵢ over a gap of zero, so they are left unmixed.
Their scores then become correlated, by vⱼᵀ dC vᵢ / λ: that is their coupling, which whitening
undoes. The derivative is then right for a loss that no rotation of them changes, unless it pairs
axes with variances by a formula of its own. So a backward pass refuses a loss that feels a
rotation, and one that has read both. A forward pass cannot see the loss, and refuses the axes.
"""

from functools import partial
from typing import Literal, NamedTuple

from eigenfit._engine.backend import Array, backend_of, namespace, tree_map
from eigenfit._engine.linalg.matrices import (
    at_least,
    at_most,
    nonzero,
    norm,
    ratio,
    root,
    total,
    with_zero_rows,
)
from eigenfit._engine.linalg.precision import DOUBLE, SINGLE, Precision, precision_of

from .axes import Axes, Taps
from .gaps import HARMLESS, RESOLVED, tolerance

# A loss feels a rotation if its slope along one is this many times the rounding of its products...
PRODUCT_ROUNDINGS = 4
# ...and this many times the least tolerance for ties: float64's, if the products are ours. The
# user's may be summed from end to end, where repeated values cost a rounding in about 150 rows.
FELT = 10
NO_GRADIENT = (
    "Two principal components have equal variances, so their directions are arbitrary. This loss "
    "changes when they are rotated, or reads explained_variance or its ratio as well as components "
    "or scores, and so has no sure gradient. Keep both components or neither, and use q, t2, "
    "whiten=True, inverse_transform or covariance. If the fit is in float64, keep the loss in "
    "float64 too."
)


class Ties(NamedTuple):
    """The pairs have a row for each kept axis, and a column for each axis, kept ones first."""

    directions: Array
    variances: Array
    """A column, of the kept axes."""
    gaps: Array
    is_tied: Array
    is_close: Array
    blur: Array
    """A column."""


class _Moved(NamedTuple):
    """What leaves the solve, or the loss's derivatives by it."""

    components: Array
    taps: Taps
    products: Array
    """vⱼᵀ dC vᵢ, for each pair."""


def _shared_variances(variances: Array) -> Array:
    """That of each tied pair. In this form, whitening is right across any gap."""
    deviations = root(variances)
    return deviations.mT * (deviations + deviations.mT) / 2


def _of_kept(pairs: Array) -> Array:
    """The pairs of two kept axes. PyTorch cannot vectorise a slice that takes everything."""
    k, order = pairs.shape[-2:]
    return pairs if k == order else pairs[..., :k]


def _levelled(gradient: Array, turns: Array, ties: Ties) -> Array:
    """The gradient by the components, as if the rows varied no more along any louder axis.

    Its slope along one grows with that spread, and would hide a real rotation of quiet axes.
    """
    k = ties.variances.shape[-2]
    excess = 1 - at_most(root(ratio(ties.variances, ties.variances.mT)), 1.0)
    return gradient - (excess * _of_kept(turns)) @ ties.directions[..., :k, :]


def _mirrored(values: Array, ties: Ties) -> Array:
    """Of the other axis of each pair. A discarded one has zero."""
    return with_zero_rows(_of_kept(values + 0 * ties.gaps), ties.gaps.shape[-1]).mT


class _Slopes(NamedTuple):
    """Of a loss. The first two are for each pair, and the others are columns."""

    turning: Array
    """Along a turn of the one axis towards the other."""
    unexplained: Array
    """Along a rotation of both, less what whitening explains. It may be real, or rounding."""
    whole: Array
    levelled: Array
    rounding: Array
    """Of the products that gave them."""
    drift: Array
    """The most that summing those over the rows may have added."""


def _is_read(tap: Array | None, ties: Ties) -> Array:
    return total(0 * ties.variances if tap is None else tap) != 0


def _slopes(ties: Ties, precision: Precision, by: _Moved) -> _Slopes:
    turning = by.components @ ties.directions.mT
    rotating = turning - _mirrored(turning, ties)
    coupling = ratio(by.taps.coupling, _shared_variances(ties.variances))
    coupling = with_zero_rows(coupling.mT, ties.gaps.shape[-1]).mT
    whole = norm(by.components, -1)
    noted_rounding = 0.0 if by.taps.rounding is None else by.taps.rounding
    levelled = norm(_levelled(by.components, turning, ties), -1)
    is_theirs = backend_of(whole).cast(_is_read(by.taps.handed_out, ties), whole.dtype)
    return _Slopes(
        turning=turning,
        unexplained=rotating - ties.gaps * (coupling + _mirrored(coupling, ties)),
        whole=whole,
        levelled=levelled,
        rounding=PRODUCT_ROUNDINGS * (noted_rounding + precision.eps * whole),
        drift=FELT * at_least(is_theirs * precision.residual, DOUBLE.residual) * levelled,
    )


def _backward(ties: Ties, precision: Precision, by: _Moved) -> _Moved:
    """With the derivatives by the products that turn tied axes, if the loss needs them."""
    backend = backend_of(ties.gaps)
    xp = backend.xp
    k, order = ties.gaps.shape[-2:]
    slopes = _slopes(ties, precision, by)
    gaps = ratio(ties.gaps, ties.variances)
    is_kept = backend.arange(order) < k
    is_near = ties.is_close & ~ties.is_tied

    def exceeds(slope: Array, allowed: Array | float) -> Array:
        slack = allowed + slopes.rounding
        return abs(slope) > slack + _mirrored(slack, ties)

    # q, t2 and contributions are known to ignore rotations of the kept axes, so they do not count.
    reads_axes = _is_read(by.taps.axes_read, ties)
    may_pair = reads_axes & _is_read(by.taps.variances_read, ties)
    blurring = PRODUCT_ROUNDINGS * ties.blur * slopes.levelled
    is_felt = reads_axes & exceeds(slopes.unexplained, blurring + slopes.drift)
    # No loss ignores a turn towards a discarded axis, though its slope may happen to be zero.
    mixes = ties.is_tied & xp.where(is_kept, is_felt | may_pair, exceeds(slopes.whole, 0.0))
    is_resolved = abs(gaps) > RESOLVED * tolerance(ties.blur, precision)
    is_unknown = mixes & ~is_resolved if precision_of(gaps) is DOUBLE else mixes
    by_products = xp.where(mixes, slopes.turning / nonzero(ties.gaps), 0.0)

    rest = slopes.unexplained
    if precision is SINGLE:
        # A near pair's slope has been divided by its gap, so its rounding is taken out again.
        is_rounding = is_near & is_kept & ~exceeds(rest, blurring) & ~may_pair
        by_products = by_products - xp.where(is_rounding, ratio(rest, ties.gaps) / 2, 0.0)
    else:
        # The loss may be in float32, whose rounding cannot be told from a faint slope.
        is_harmful = exceeds(rest, HARMLESS * abs(gaps) * slopes.levelled)
        is_faint = is_harmful & ~exceeds(rest, FELT * SINGLE.residual * slopes.whole)
        is_divided = mixes | (is_near & (reads_axes | ~is_kept))
        is_unknown = is_unknown | (is_divided & is_faint & ~may_pair)
    if precision is not SINGLE or backend.possibly_any(ties.is_tied):
        backend.refuse_if(is_unknown, NO_GRADIENT)
    by_products = xp.where(is_unknown, xp.nan, by_products)
    by_coupling = xp.where(_of_kept(mixes), 0.0, by.taps.coupling)
    return _Moved(by.components, by.taps._replace(coupling=by_coupling), by_products)


def _forward(ties: Ties, moved: _Moved) -> _Moved:
    """NaN for each tied axis that is read, and for any use of one whose partner is discarded."""
    xp = namespace(ties.gaps)
    k = ties.gaps.shape[-2]

    def unless(is_tied: Array, array: Array) -> Array:
        return array * xp.where(
            xp.any(is_tied, axis=-1, keepdims=True), xp.nan, 1 + 0 * ties.variances
        )

    read = tree_map(partial(unless, ties.is_tied), moved.taps.axes_read)
    components = unless(ties.is_tied[..., k:], moved.components)
    return moved._replace(components=components, taps=moved.taps._replace(axes_read=read))


def _parting(variances: Array, pairs: Array, order: Literal[2, 3] = 2) -> Array:
    """One, which makes a derivative of this `order` NaN if any of the `pairs` is true.

    It is 1 + |t| at zero, which is how tied variances part. |t|^1.5 has one derivative more.
    """
    backend = backend_of(variances)
    xp = backend.xp
    is_paired = xp.any(pairs, axis=-1, keepdims=True)
    change = xp.where(is_paired, variances - backend.constant(variances), 1.0)
    kink = xp.sqrt(change**2) if order == 2 else abs(change) ** 1.5
    return 1 + total(xp.where(is_paired, kink, 0.0))


def at_ties(moved: Axes, ties: Ties, residuals: Array, precision: Precision) -> Axes:
    """Axes that were moved without mixing at ties, completed. `residuals` are C vᵢ - λᵢ vᵢ."""
    backend = backend_of(residuals)
    xp = backend.xp
    k = residuals.shape[-2]
    # Each further derivative by kept axes divides by their gap again, and so needs a wider one.
    gaps = abs(ratio(_of_kept(ties.gaps), ties.variances))
    is_pair = (ties.variances > 0) & (backend.eye(k, residuals.dtype) == 0)
    twice, thrice = (is_pair & (gaps**n < RESOLVED * precision.residual) for n in (2, 3))
    narrowing = _parting(ties.variances, twice) * _parting(ties.variances, thrice, 3)
    if moved.taps is None or not backend.possibly_any(ties.is_close):
        return moved._replace(components=moved.components * narrowing)
    products = residuals @ ties.directions.mT
    shared = _shared_variances(ties.variances)
    coupling = ratio(xp.where(ties.is_tied, products, 0.0)[..., :k], shared)
    taps = tree_map(lambda _: 0 * moved.variances, moved.taps)._replace(coupling=coupling)
    parting = _parting(ties.variances, ties.is_tied)
    leaving = tree_map(lambda array: array * parting, _Moved(moved.components, taps, products))
    ties = tree_map(backend.constant, ties)
    left = backend.reseeded(leaving, partial(_backward, ties, precision), partial(_forward, ties))
    variances = moved.variances * parting
    components = left.components * narrowing
    return moved._replace(components=components, variances=variances, taps=left.taps)
