"""Implicit derivatives: each function moves a known solution to slightly different data.

They are only ever differentiated, at the point where the data has not moved, so they need be
right only to first order and their values are never used.
"""

from collections.abc import Callable
from typing import NamedTuple

from .._backend import Array, backend_of
from .._kernels.axes import Axes
from .._kernels.blocks import prepare
from .._kernels.fit import Fit
from .._kernels.matrices import diagonal, nonzero, ratio, root, total
from .._kernels.pairs import Pair
from .._kernels.precision import precision_of
from .._sources import Source


class _Rows(NamedTuple):
    """A whole source at once, centred, with each row's share of the weight."""

    x: Array
    y: Array
    x_mean: Array
    y_mean: Array
    shares: Array
    weight: Array
    log_weight: Array
    unbias: Array
    """n / (n - 1)."""


def _rows(source: Source, center: bool) -> _Rows:
    block = prepare(source.data, source.reading)
    xp = source.backend.xp
    weights = xp.ones_like(block.x[..., :1]) if block.weights is None else block.weights
    shares, count = weights / total(weights), total(xp.astype(weights > 0, weights.dtype))

    def centred(values: Array) -> tuple[Array, Array]:
        if not center:
            return values, xp.zeros_like(values[..., :1, :])
        rough = shares.mT @ values
        rest = shares.mT @ (values - rough)
        return values - rough - rest, rough + rest

    x, x_mean = centred(block.x)
    y, y_mean = (None, None) if block.y is None else centred(block.y)
    return _Rows(
        x,
        y,
        x_mean,
        y_mean,
        shares,
        total(weights),
        total(xp.log(nonzero(weights))),
        count / (count - 1),
    )


def nearby_fit(
    fit: Fit,
    source: Source,
    moved_source: Source,
    ridges: tuple[Array | None],
    moved_ridges: tuple[Array | None],
    *,
    intercept: bool,
) -> Fit:
    xp, cast = source.backend.xp, source.backend.cast
    old, new = _rows(source, intercept), _rows(moved_source, intercept)
    old_ridge, ridge = (
        0.0 if value is None else cast(value, fit.coef.dtype) / rows.weight
        for value, rows in ((ridges[0], old), (moved_ridges[0], new))
    )
    whitener = fit.whitener / fit.spread.mT

    def inverse(columns: Array) -> Array:
        return whitener @ (whitener.mT @ columns)

    def gram(rows: _Rows, penalty: Array, columns: Array) -> Array:
        return rows.x.mT @ (rows.shares * (rows.x @ columns)) + penalty * columns

    coef = fit.coef + inverse(new.x.mT @ (new.shares * new.y) - gram(new, ridge, fit.coef))
    # A minimum-norm solution is a combination of the rows, and turns with them.
    mix = old.shares * (old.x @ inverse(fit.coef))
    if ridges[0] is not None:
        pull = old.shares * (old.y - old.x @ fit.coef)
        mix = xp.where(old_ridge > 0, pull / nonzero(old_ridge), mix)
    turned = new.x.mT @ mix
    deficient = (fit.rank < source.columns) | (source.columns > source.rows)
    coef = coef + xp.where(deficient, turned - inverse(gram(old, old_ridge, turned)), 0.0)

    spread = nonzero(root(new.shares.mT @ new.x**2 + ridge))
    whitener = 1.5 * whitener - 0.5 * inverse(gram(new, ridge, whitener))
    squares = new.shares.mT @ (new.y - new.x @ coef) ** 2
    variance = new.shares.mT @ (new.y - xp.where(fit.has_constant, new.shares.mT @ new.y, 0.0)) ** 2
    axis = xp.where(fit.has_constant, (new.shares.mT @ new.x) @ whitener, 0.0)
    return fit._replace(
        coef=coef,
        intercept=new.y_mean - new.x_mean @ coef,
        residual_rms=root(squares),
        y_rms=root(variance),
        r2=1 - ratio(squares, variance),
        constant_axis=cast(axis, fit.constant_axis.dtype),
        x_mean=Pair(new.x_mean, fit.x_mean.low),
        y_mean=Pair(new.y_mean, fit.y_mean.low),
        spread=spread,
        whitener=whitener * spread.mT,
        root_weight=xp.sqrt(new.weight),
        log_weight=new.log_weight,
    )


def _turned_axes(axes: Axes, every: Axes, images: Array, trace: Array) -> Axes:
    """First-order perturbation theory, given the components times the moved covariance.

    Axes with tied variances have no preferred directions among them, and are left unmixed.
    """
    backend = backend_of(images)
    xp, own = backend.xp, axes.variances
    residuals = images - own * axes.components
    along = residuals @ every.components.mT
    gaps = own - every.variances.mT
    blur = precision_of(own).residual * own
    itself = backend.arange(own.shape[-2])[:, None] == backend.arange(gaps.shape[-1])
    mixing = ratio(along, xp.where(itself | (xp.abs(gaps) <= blur) | (own == 0), 0.0, gaps))
    outside = ratio(residuals - along @ every.components, own)
    return axes._replace(
        components=axes.components + mixing @ every.components + outside,
        variances=total(images * axes.components, -1),
        total_variance=trace,
    )


def nearby_axes(
    axes: Axes,
    source: Source,
    moved_source: Source,
    *_: object,
    all_axes: Callable[[Source], Axes],
    center: bool,
    scale: bool,
) -> Axes:
    rows = _rows(moved_source, center)
    shares, x = rows.shares * rows.unbias, rows.x
    if scale:
        deviations = nonzero(root(shares.mT @ x**2))
        x, axes = x / deviations, axes._replace(scale=deviations)
    images = (shares * (x @ axes.components.mT)).mT @ x
    assert axes.mean is not None
    axes = axes._replace(mean=Pair(rows.x_mean, axes.mean.low))
    return _turned_axes(axes, all_axes(source), images, total(shares * x**2))


def nearby_given_axes(
    axes: Axes,
    inputs: tuple[Array, Array | None],
    moved: tuple[Array, Array | None],
    *,
    all_axes: Callable[[Array], Axes],
) -> Axes:
    matrix, mean = moved
    if axes.mean is not None:
        axes = axes._replace(mean=Pair(mean, axes.mean.low))
    images = axes.components @ (matrix + matrix.mT) / 2
    return _turned_axes(axes, all_axes(inputs[0]), images, total(diagonal(matrix)))


def nearby_covariance(matrix: Array, source: Source, moved_source: Source, *_: object) -> Array:
    rows = _rows(moved_source, True)
    return rows.x.mT @ (rows.x * (rows.shares * rows.unbias))
