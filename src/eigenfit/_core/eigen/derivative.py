"""Implicit derivatives of eigenpairs: dλᵢ = vᵢᵀ dC vᵢ and dvᵢ = Σⱼ vⱼ (vⱼᵀ dC vᵢ) / (λᵢ - λⱼ).

Where a kept variance is tied with another, see `ties.py`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, cast

from eigenfit._core.summary.linearised import Rows, in_types_of
from eigenfit._engine.backend import Array, backend_of
from eigenfit._engine.linalg.double_word import DoubleWord
from eigenfit._engine.linalg.factorisations import remainder_of
from eigenfit._engine.linalg.matrices import (
    above,
    beside,
    diagonal,
    nonzero,
    power_of_two,
    ratio,
    root,
    total,
)
from eigenfit._engine.linalg.precision import precision_of, widened
from eigenfit._engine.sources import Source

from .axes import Axes
from .ties import Ties, at_ties, close_gap, gaps_between

# Variances within a factor of two are too alike for one's rounding to swamp the other.
NEAR = 0.5


def _unit(axes: Axes) -> Array:
    """A variance, in whose terms the others and their derivatives stay within range.

    It is a power of two. Otherwise a compiler that fuses the division with a subtraction would
    round the gap from i to j unlike that from j to i, and their large terms would not cancel.
    """
    return power_of_two(nonzero(widened(axes.total_variance)))


def _perturbed(axes: Axes, every: Axes, times: Callable[[Array], Array], trace: Any) -> Axes:
    """First-order perturbation theory, in the widest float.

    `times` is by the moved covariance over `_unit`.
    """
    backend = backend_of(axes.variances)
    basis = every.components
    unit = _unit(axes)
    others = every.variances.mT / unit
    coupling = every.taps and widened(every.taps.coupling)
    xp = backend.xp
    own = widened(axes.variances) / unit
    precision = precision_of(axes.variances)
    tie = precision.residual
    k = own.shape[-2]
    places = backend.arange(others.shape[-1])
    itself = (places[:k, None] == places) & (own > 0)
    exact = total(xp.where(itself, others, 0.0), -1)

    # A narrow float's rounding towards a large axis would swamp the derivative of a small one.
    is_near = gaps_between(exact, others, NEAR) == 0
    components = xp.where(is_near, widened(axes.components) @ basis.mT, 0.0) @ basis
    images = times(components)
    residuals = images - own * components

    # Kept axes turn towards each other as the loss saw them, not as `every` has them. The two
    # differ by a rounding over the gap, and that difference would be divided by the gap again.
    products = residuals @ components.mT
    gaps = gaps_between(own, own.mT, tie)
    is_kept = xp.any(itself, axis=-2, keepdims=True)
    beyond = xp.where(is_kept, 0.0, gaps_between(exact, others, tie))
    mixing = ratio(residuals @ basis.mT, beyond)
    if coupling is not None:
        # Nothing in value, but a second derivative needs it where discarded variances are tied.
        mixing = mixing + ratio((mixing * others) @ coupling, beyond)
    outside = ratio(remainder_of(residuals, basis), exact)
    moved = axes._replace(
        components=components + ratio(products, gaps) @ components + mixing @ basis + outside,
        variances=total(images * components, -1),
        total_variance=trace,
    )
    is_tied = (beside(gaps, beyond[..., k:]) == 0) & (own > 0) & ~itself
    distances = beside(own - own.mT, exact - others[..., k:])
    is_close = is_tied | ((abs(distances) < close_gap(precision) * own) & ~itself)
    ties = Ties(above(components, basis[..., k:, :]), own, distances, is_tied, is_close)
    moved = at_ties(moved, ties, residuals, precision)
    return moved._replace(variances=moved.variances * unit)


def linearised_axes(
    axes: Axes,
    source: Source,
    moved_source: Source,
    *_: object,
    all_axes: Callable[[Source], Axes],
    center: bool,
    scale: bool,
) -> Axes:
    own = axes
    rows = Rows.of(source, moved_source, center)[1]
    unit = _unit(axes)
    scales = source.backend.constant(widened(axes.scale))
    sizes = scales * root(unit)
    variances = cache(lambda: rows.unbias * rows.mean_squares(sizes))
    stretch = nonzero(root(variances() * unit)) if scale else 1.0

    def times(vectors: Array) -> Array:
        images = rows.gram_times((vectors / stretch / sizes).mT).mT
        return rows.unbias * images / sizes / stretch

    assert axes.mean is not None
    mean = DoubleWord(cast(Array, lambda: center * rows.mean()), axes.mean.low)
    axes = axes._replace(mean=mean, scale=scales * stretch)
    every = all_axes(replace(source.widened(), dtype=rows.shifted.dtype))
    moved = _perturbed(axes, every, times, lambda: total(variances() / stretch**2) * unit)
    return in_types_of(own, moved)


def linearised_given_axes(
    axes: Axes,
    inputs: tuple[Array, Array | None],
    moved: tuple[Array, Array | None],
    *,
    all_axes: Callable[[Array], Axes],
) -> Axes:
    own = axes
    matrix, mean = widened(moved)
    if axes.mean is not None and mean is not None:
        axes = axes._replace(mean=DoubleWord(mean, axes.mean.low))
    every = all_axes(inputs[0])
    every = every._replace(components=widened(every.components), variances=widened(every.variances))
    symmetric = (matrix / 2 + matrix.mT / 2) / _unit(axes)
    found = _perturbed(axes, every, lambda vectors: vectors @ symmetric, total(diagonal(matrix)))
    return in_types_of(own, found)


def linearised_covariance(matrix: Array, source: Source, moved_source: Source, *_: object) -> Array:
    rows = Rows.of(source, moved_source, True)[1]
    assert rows.change is not None
    x = rows.shifted + rows.change
    x = x - rows.shares.mT @ x
    return in_types_of(matrix, x.mT @ (x * (rows.shares * rows.unbias)))
