"""Implicit derivatives of eigenpairs: dλᵢ = vᵢᵀ dC vᵢ and dvᵢ = Σⱼ vⱼ (vⱼᵀ dC vᵢ) / (λᵢ - λⱼ).

Where a kept variance is tied with another, see `ties.py`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, cast

from eigenfit._core.summary.linearised import Rows, in_types_of
from eigenfit._engine.backend import Array, Call, backend_of, tree_map
from eigenfit._engine.linalg.double_word import DoubleWord
from eigenfit._engine.linalg.factorisations import remainder_of
from eigenfit._engine.linalg.matrices import (
    above,
    beside,
    count,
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
from .gaps import NEAR, blur_of, close_gap, gaps_between, solver_blur, tolerance
from .resolvent import Resolvent, ShiftedCovariance
from .ties import Ties, at_ties


def _unit(axes: Axes) -> Array:
    """A variance, in whose terms the others and their derivatives stay within range.

    It is a power of two. Otherwise a compiler that fuses the division with a subtraction would
    round the gap from i to j unlike that from j to i, and their large terms would not cancel.
    """
    return power_of_two(nonzero(widened(axes.total_variance)))


def _perturbed(
    axes: Axes, every: Axes, before: Call[Array], after: Call[Array], trace: Any, is_given: bool
) -> Axes:
    """First-order perturbation theory, in the widest float.

    The calls multiply by the covariance over `_unit`, `before` the move and `after`.
    """
    backend = backend_of(axes.variances)
    xp = backend.xp
    unit = _unit(axes)
    basis = widened(every.components)
    others = widened(every.variances.mT) / unit
    own = widened(axes.variances) / unit
    precision = precision_of(axes.variances)
    k = own.shape[-2]
    places = backend.arange(others.shape[-1])
    itself = (places[:k, None] == places) & (own > 0)
    exact = total(xp.where(itself, others, 0.0), -1)

    # A narrow float's rounding towards a large axis would swamp the derivative of a small one.
    rounded = widened(axes.components)
    fixed = backend.constant(rounded)
    is_near = gaps_between(exact, others, NEAR) == 0
    refined = xp.where(is_near, fixed @ basis.mT, 0.0) @ basis
    components = refined + (rounded - fixed)
    leading = above(components, basis[..., k : k + 1, :])
    images = after(leading)
    measured = total(images * leading, -1)
    residuals = images[..., :k, :] - own * components

    spreads = others @ (basis * basis)
    blur = blur_of(ratio((refined * refined) @ spreads.mT, exact), precision, is_given)
    found = above(own, others.mT[..., k : k + 1, :])
    along = backend.constant(ratio(measured, total(leading * leading, -1)))
    blur = xp.maximum(blur, solver_blur(found, along, k, precision))
    tie = tolerance(blur, precision)

    # Kept axes turn towards each other as the loss saw them, not as `every` has them. The two
    # differ by a rounding over the gap, and that difference would be divided by the gap again.
    products = residuals @ components.mT
    # The large terms of a close pair then cancel here, before the rows' rounding can part them.
    products = (products + products.mT) / 2
    gaps = gaps_between(own, own.mT, xp.maximum(tie, tie.mT))
    inward = ratio(products, gaps) @ rounded

    beyond = gaps_between(exact, others, tie)
    system = ShiftedCovariance(before, components, own)
    resolvent = Resolvent(refined, exact, basis, others, beyond)
    outward = backend.linear_solve(system, resolvent, remainder_of(residuals, components))
    # A backward pass comes the other way, and must not bring a loud axis's rounding into the solve.
    outward = remainder_of(outward, components)
    # Where the kept axes leave no direction to turn to, that is nothing but rounding.
    outward = xp.where(count(own > 0) < basis.shape[-1], outward, 0.0)
    moved = axes._replace(
        components=components + inward + outward,
        variances=measured[..., :k, :],
        total_variance=trace,
    )

    is_tied = (beside(gaps, beyond[..., k:]) == 0) & (own > 0) & ~itself
    distances = beside(own - own.mT, exact - others[..., k:])
    is_close = is_tied | ((abs(distances) < close_gap(precision) * own) & ~itself)
    directions = above(rounded, basis[..., k:, :])
    ties = Ties(directions, own, distances, is_tied, is_close, blur)
    moved = at_ties(moved, ties, residuals, precision)
    return moved._replace(variances=moved.variances * unit)


def _covariance_times(vectors: Array, rows: Rows, sizes: Array, stretch: Array | float) -> Array:
    images = rows.gram_times((vectors / stretch / sizes).mT).mT
    return rows.unbias * images / sizes / stretch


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
    constant = source.backend.constant
    old, rows = Rows.of(source, moved_source, center)
    unit = _unit(axes)
    scales = constant(widened(axes.scale))
    sizes = scales * root(unit)
    variances = cache(lambda: rows.unbias * rows.mean_squares(sizes))
    stretch = nonzero(root(variances() * unit)) if scale else 1.0
    before = Call(_covariance_times, (old, sizes, axes.scale / scales if scale else 1.0))
    after = Call(_covariance_times, (rows, sizes, stretch))

    assert axes.mean is not None
    mean = DoubleWord(cast(Array, lambda: center * rows.mean()), axes.mean.low)
    axes = axes._replace(mean=mean, scale=scales * stretch)
    fixed = tree_map(constant, source.data)
    every = all_axes(replace(source, data=fixed, dtype=rows.shifted.dtype).widened())

    def trace() -> Array:
        return total(variances() / stretch**2) * unit

    return in_types_of(own, _perturbed(axes, every, before, after, trace, is_given=False))


def _matrix_times(vectors: Array, matrix: Array, unit: Array) -> Array:
    matrix = widened(matrix)
    return vectors @ ((matrix / 2 + matrix.mT / 2) / unit)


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
    every = all_axes(backend_of(matrix).constant(inputs[0]))
    before, after = (Call(_matrix_times, (each, _unit(axes))) for each in (inputs[0], matrix))
    trace = total(diagonal(matrix))
    return in_types_of(own, _perturbed(axes, every, before, after, trace, is_given=True))


def linearised_covariance(matrix: Array, source: Source, moved_source: Source, *_: object) -> Array:
    rows = Rows.of(source, moved_source, True)[1]
    x = rows.uncentred
    x = x - rows.shares.mT @ x
    return in_types_of(matrix, x.mT @ (x * (rows.shares * rows.unbias)))
