"""Implicit derivatives of eigenpairs: dλᵢ = vᵢᵀ dC vᵢ and dvᵢ = Σⱼ vⱼ (vⱼᵀ dC vᵢ) / (λᵢ - λⱼ).

Axes with tied variances have no preferred directions among them, and are left unmixed. Their scores
then become correlated, by vⱼᵀ dC vᵢ / λ. That is their coupling, which whitening has to undo.
"""

from collections.abc import Callable
from dataclasses import replace

from .._backend import Array, T, backend_of, namespace
from .._linalg.double_word import DoubleWord
from .._linalg.entries import nonzero, ratio, root, total
from .._linalg.factorisations import remainder_of
from .._linalg.matrices import diagonal
from .._linalg.precision import precision_of, widened
from .._sources import Source
from .._summary.linearised import all_rows, in_types_of
from .axes import Axes


def with_coupling(solve: Callable[[T], Axes], is_differentiable: bool) -> Callable[[T], Axes]:
    def coupled(data: T) -> Axes:
        axes = solve(data)
        zeros = namespace(axes.variances).zeros_like(axes.variances)
        return axes._replace(coupling=zeros * zeros.mT)

    return coupled if is_differentiable else solve


def _perturbed(axes: Axes, every: Axes, times: Callable[[Array], Array], trace: Array) -> Axes:
    """First-order perturbation theory, in the widest float. `times` is by the moved covariance."""
    backend, basis = backend_of(trace), every.components
    xp, k, others = backend.xp, axes.variances.shape[-2], every.variances.mT
    itself = backend.arange(k)[:, None] == backend.arange(others.shape[-1])
    own = total(xp.where(itself, others, 0.0), -1) * backend.cast(axes.variances > 0, others.dtype)
    # Both axes of a pair must reach the same verdict, or one would turn without the other.
    near = precision_of(axes.variances).residual * xp.maximum(own, others)
    tied = itself | (xp.abs(own - others) <= near)
    # A narrow float's rounding towards a large axis would swamp the derivative of a small one.
    components = xp.where(tied, widened(axes.components) @ basis.mT, 0.0) @ basis
    images = times(components)
    residuals = images - own * components
    gaps = xp.where(tied | (own == 0), 0.0, own - others)
    mixing, outside = ratio(residuals @ basis.mT, gaps), ratio(remainder_of(residuals, basis), own)
    if axes.coupling is not None:
        pairs = (tied & ~itself)[..., :k]
        axes = axes._replace(coupling=ratio(xp.where(pairs, residuals @ components.mT, 0.0), own))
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
