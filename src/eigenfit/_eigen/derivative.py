"""Implicit derivatives of eigenpairs: dλᵢ = vᵢᵀ dC vᵢ and dvᵢ = Σⱼ vⱼ (vⱼᵀ dC vᵢ) / (λᵢ - λⱼ)."""

from collections.abc import Callable
from dataclasses import replace

from .._backend import Array, backend_of
from .._linalg.double_word import DoubleWord
from .._linalg.entries import nonzero, ratio, root, total
from .._linalg.factorisations import remainder_of
from .._linalg.matrices import diagonal
from .._linalg.precision import precision_of, widened
from .._sources import Source
from .._summary.linearised import all_rows, in_types_of
from .axes import Axes


def _perturbed(axes: Axes, every: Axes, times: Callable[[Array], Array], trace: Array) -> Axes:
    """First-order perturbation theory, in the widest float. `times` is by the moved covariance.

    Axes with tied variances have no preferred directions among them, and are left unmixed.
    """
    backend, basis = backend_of(trace), every.components
    xp, own = backend.xp, widened(axes.variances)
    gaps = own - every.variances.mT
    itself = backend.arange(own.shape[-2])[:, None] == backend.arange(gaps.shape[-1])
    tied = itself | (xp.abs(gaps) <= precision_of(axes.variances).residual * own)
    # A narrow float's rounding towards a large axis would swamp the derivative of a small one.
    components = xp.where(tied, widened(axes.components) @ basis.mT, 0.0) @ basis
    own = total(xp.where(itself, every.variances.mT, 0.0), -1) * backend.cast(own > 0, own.dtype)
    images = times(components)
    residuals = images - own * components
    gaps = xp.where(tied | (own == 0), 0.0, own - every.variances.mT)
    mixing, outside = ratio(residuals @ basis.mT, gaps), ratio(remainder_of(residuals, basis), own)
    return axes._replace(
        components=components + mixing @ basis + outside,
        variances=total(images * components, -1),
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
    own, rows = axes, all_rows(moved_source, center)
    shares, x = rows.shares * rows.unbias, rows.x
    if scale:
        deviations = nonzero(root(shares.mT @ x**2))
        x, axes = x / deviations, axes._replace(scale=deviations)
    assert axes.mean is not None
    axes = axes._replace(mean=DoubleWord(rows.x_mean, axes.mean.low))
    every = all_axes(replace(source.widened(), dtype=x.dtype))
    moved = _perturbed(axes, every, lambda v: (shares * (x @ v.mT)).mT @ x, total(shares * x**2))
    return in_types_of(own, moved)


def linearised_given_axes(
    axes: Axes,
    inputs: tuple[Array, Array | None],
    moved: tuple[Array, Array | None],
    *,
    all_axes: Callable[[Array], Axes],
) -> Axes:
    own, (matrix, mean) = axes, widened(moved)
    if axes.mean is not None and mean is not None:
        axes = axes._replace(mean=DoubleWord(mean, axes.mean.low))
    every = all_axes(inputs[0])
    every = every._replace(components=widened(every.components), variances=widened(every.variances))
    found = _perturbed(axes, every, lambda v: v @ (matrix + matrix.mT) / 2, total(diagonal(matrix)))
    return in_types_of(own, found)


def linearised_covariance(matrix: Array, source: Source, moved_source: Source, *_: object) -> Array:
    rows = all_rows(moved_source, True)
    return in_types_of(matrix, rows.x.mT @ (rows.x * (rows.shares * rows.unbias)))
