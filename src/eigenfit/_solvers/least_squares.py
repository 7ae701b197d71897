"""Least squares: one pass if that meets the contract, otherwise precondition and refine."""

import math
from functools import partial

from .._backend import Array
from .._kernels.blocks import View, add_all
from .._kernels.constant import (
    Search,
    block_misfit,
    continue_search,
    has_constant_column,
    start_search,
)
from .._kernels.fit import Fit, in_user_units
from .._kernels.normal_equations import Equations, normalise
from .._kernels.precision import precision_for
from .._kernels.refinement import (
    SAFETY,
    Estimate,
    Goal,
    deeper,
    first_estimate,
    merge_residuals,
    next_estimate,
    residual_sums,
)
from .._kernels.scaling import Summary
from .._kernels.sums import centred_rows
from .._kernels.whitening import Design, Whitening, whiten_factor, whiten_gram, whiten_rows
from .._sources import Source
from .derivatives import nearby_fit
from .root import accurate_root
from .summary import reread, summarise

SOLVER_NAMES = ("cholesky", "cholesky+refinement", "svd", "svd+refinement")
# Up to this many values, an exact pass costs less than the Python around it.
SMALL_PROBLEM = 10_000
# Up to this many columns, wide data too is solved through p × p matrices: they cost little, and
# their explicit null space stays exact whatever the units of the dependent columns.
ALWAYS_SQUARE = 64
# Plain residuals, then exact ones with two and three slices: each costs more and reaches further.
DEPTHS = (0, 2, 3)


def least_squares(source: Source, *, intercept: bool, ridge: Array | None) -> Fit:
    """`ridge` is `None` or has shape (..., 1, 1)."""
    width = source.columns + source.data.y.shape[-1]
    small = math.prod(source.batch) * source.rows * width <= SMALL_PROBLEM
    solve = partial(_solve, intercept=intercept, polish=small)
    return source.solve(solve, partial(nearby_fit, intercept=intercept), ridge)


def _solve(source: Source, ridge: Array | None, *, intercept: bool, polish: bool) -> Fit:
    backend, data = source.backend, source.precision
    wide = source.columns > max(source.rows, ALWAYS_SQUARE)
    if polish or not backend.accelerator:
        # On a CPU, one float64 pass beats the two that float32 sums would usually need.
        source = source.widened()
    noise = precision_for(backend.xp, source.reading.dtype).gram_noise
    goal = Goal(data, noise, data.polished_error if polish else data.coef_error, intercept)

    summary = summarise(source, center=intercept, gram=not wide, min_rows=1 + intercept)
    equations = normalise(summary, ridge, source.origin, source.rounding)
    rows, view = reread(source, summary, equations.units, equations.x.shift.high)
    whitening = _whiten(rows, view, equations, goal)
    estimate = first_estimate(equations, whitening, goal)
    # Under tracing every depth is compiled whether or not it runs, so the middle one is left out.
    traced = not backend.is_concrete(summary.ok)
    refine = partial(_refine, goal, DEPTHS[-1:] if polish else DEPTHS[::2] if traced else DEPTHS)
    estimate = rows.when(
        estimate.inaccurate, refine, estimate, view, equations, whitening, estimate
    )

    has_constant = None
    if not intercept:
        unpenalised = (equations, whitening) if ridge is None else None
        has_constant = _has_constant(source, summary, unpenalised, goal)[..., None, None]
    return in_user_units(estimate, equations, whitening, summary, has_constant, source.dtype)


def _whiten(source: Source, view: View, equations: Equations, goal: Goal) -> Whitening:
    design, gram = equations.design, equations.gram
    if gram is None:
        return whiten_rows(
            source.gather(centred_rows, view, equations.x.shift.low), equations.weight, design
        )

    def from_root(source: Source, gram: Array, view: View, design: Design) -> Whitening:
        root = accurate_root(
            source, gram, view, center=goal.intercept, penalty=design.penalty, must_turn=True
        )
        return whiten_factor(root, design)

    whitening, doubtful = whiten_gram(gram, design, goal.noise, goal.data.coef_error / SAFETY)
    return source.when(doubtful, from_root, whitening, gram, view, design)


def _refine(
    goal: Goal,
    depths: tuple[int, ...],
    source: Source,
    view: View,
    equations: Equations,
    whitening: Whitening,
    estimate: Estimate,
) -> Estimate:
    def step(depth: int, estimate: Estimate) -> Estimate:
        model = (view, equations.y.shift.high, estimate.coef, estimate.lift)
        sums = source.reduce(residual_sums, merge_residuals, *model, depth)
        return next_estimate(estimate, sums, equations, whitening, goal, depth)

    for depth in depths:
        estimate = source.backend.loop(partial(step, depth), deeper(estimate, equations))
    if source.backend.surely(estimate.failed):
        raise RuntimeError(
            "The regression did not converge: the columns of x are too close to dependent for "
            "this float type. Drop the nearly redundant ones, or use ridge."
        )
    return estimate


def _has_constant(
    source: Source, summary: Summary, solved: tuple[Equations, Whitening] | None, goal: Goal
) -> Array:
    """Whether the columns can make a constant. `solved` is the unpenalised problem, if known."""

    def search() -> Array:
        equations = (
            solved[0] if solved else normalise(summary, None, source.origin, source.rounding)
        )
        rows, view = reread(source, summary, equations.units, equations.x.shift.high)
        whitening = solved[1] if solved else _whiten(rows, view, equations, goal)

        def step(state: Search) -> Search:
            misfit = rows.reduce(block_misfit, add_all, view, state.coef)
            return continue_search(state, misfit, equations, whitening)

        return source.backend.loop(
            step, start_search(summary, equations, whitening, goal.noise)
        ).found

    explicit = has_constant_column(summary)
    return source.backend.when(~explicit, search, explicit)
