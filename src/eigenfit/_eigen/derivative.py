"""Implicit derivatives of eigenpairs: dλᵢ = vᵢᵀ dC vᵢ and dvᵢ = Σⱼ vⱼ (vⱼᵀ dC vᵢ) / (λᵢ - λⱼ)."""

from collections.abc import Callable

from .._backend import Array, backend_of
from .._linalg.double_word import DoubleWord
from .._linalg.entries import nonzero, ratio, root, total
from .._linalg.matrices import diagonal
from .._linalg.precision import precision_of
from .._sources import Source
from .._summary.linearised import all_rows
from .axes import Axes


def _perturbed(axes: Axes, every: Axes, images: Array, trace: Array) -> Axes:
    """First-order perturbation theory, given the components times the moved covariance.

    Axes with tied variances have no preferred directions among them, and are left unmixed.
    """
    backend = backend_of(images)
    xp, own = backend.xp, axes.variances
    residuals = images - own * axes.components
    along = residuals @ every.components.mT
    gaps = own - every.variances.mT
    tied = precision_of(own).residual * own
    itself = backend.arange(own.shape[-2])[:, None] == backend.arange(gaps.shape[-1])
    mixing = ratio(along, xp.where(itself | (xp.abs(gaps) <= tied) | (own == 0), 0.0, gaps))
    outside = ratio(residuals - along @ every.components, own)
    return axes._replace(
        components=axes.components + mixing @ every.components + outside,
        variances=total(images * axes.components, -1),
        total_variance=trace,
    )


def linearised_axes(
    axes: Axes,
    source: Source,
    moved_source: Source,
    *_: object,
    all_axes: Callable[[Source], Axes],
    center: bool,
    scale: bool,
) -> Axes:
    rows = all_rows(moved_source, center)
    shares, x = rows.shares * rows.unbias, rows.x
    if scale:
        deviations = nonzero(root(shares.mT @ x**2))
        x, axes = x / deviations, axes._replace(scale=deviations)
    images = (shares * (x @ axes.components.mT)).mT @ x
    assert axes.mean is not None
    axes = axes._replace(mean=DoubleWord(rows.x_mean, axes.mean.low))
    return _perturbed(axes, all_axes(source), images, total(shares * x**2))


def linearised_given_axes(
    axes: Axes,
    inputs: tuple[Array, Array | None],
    moved: tuple[Array, Array | None],
    *,
    all_axes: Callable[[Array], Axes],
) -> Axes:
    matrix, mean = moved
    if axes.mean is not None and mean is not None:
        axes = axes._replace(mean=DoubleWord(mean, axes.mean.low))
    images = axes.components @ (matrix + matrix.mT) / 2
    return _perturbed(axes, all_axes(inputs[0]), images, total(diagonal(matrix)))


def linearised_covariance(matrix: Array, source: Source, moved_source: Source, *_: object) -> Array:
    rows = all_rows(moved_source, True)
    return rows.x.mT @ (rows.x * (rows.shares * rows.unbias))
