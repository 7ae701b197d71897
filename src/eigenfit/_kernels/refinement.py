"""Newton steps on the least-squares problem, each with an estimate of the error it leaves.

The first step starts from zero and needs only the sums of the first pass. Later steps read the
residuals at some `depth`: 0 is plain arithmetic, and each level above adds one exact slice.
"""

from typing import NamedTuple

from .._backend import Array, backend_of, compiled, namespace, tree_map
from .blocks import Block, View, weighted
from .matrices import anywhere, at_least, at_most, largest, nonzero, norm, total
from .normal_equations import Equations
from .pairs import (
    Pair,
    add,
    as_pair,
    exact_cross,
    exact_product,
    multiply,
    slice_bits,
    slice_columns,
    subtract,
    two_sum,
)
from .precision import Precision, precision_of
from .products import column_sums, cross
from .whitening import Whitening

# A step gains -log10(eps·κ) digits, which at the threshold of rank is about one.
MAX_STEPS = 30
# The estimates are typical sizes, not bounds, so they must clear the contract by this factor.
SAFETY = 4
# Steps within this factor of the estimated rounding may be rounding, which need not shrink.
FLOOR_MARGIN = 64
# A sum that cancels to nothing has no bias, so it errs this many times less than one that grows.
NOISE_OF_SMALL_SUMS = 32


class Goal(NamedTuple):
    data: Precision
    """Of the user's floats."""
    noise: float
    """Relative error of the first pass's sums."""
    coef_error: float
    intercept: bool


class Estimate(NamedTuple):
    """The model `y - y_shift = (x - x_shift) @ coef + lift`, with the shifts' high parts."""

    coef: Pair
    lift: Pair
    intercept: Array
    mean_square: Array
    moved: Array
    """How far the last step at this depth moved the fitted values; at first, y's spread."""
    steps: Array
    failed: Array
    """The steps ran out with an error beyond both the contract and a QR solve's."""
    inaccurate: Array
    pending: Array
    """Inaccurate, and another step at the same depth would help."""


class Residuals(NamedTuple):
    """Weighted sums of the residuals times x, times one, and times themselves."""

    gradient: Pair
    level: Pair
    squares: Array


def residual_sums(
    block: Block, view: View, y_shift: Array, coef: Pair, lift: Pair, depth: int
) -> Residuals:
    backend = backend_of(block.x)
    xp, weights = backend.xp, block.weights
    coef, units = coef.scaled(view.units.mT), view.units.mT
    if depth == 0:
        x = view.shifted(block.x)
        residuals = (block.y - y_shift) - (x @ coef.high + lift.high)
        pull = weighted(residuals, weights)
        return Residuals(
            as_pair(cross(x, pull) * units),
            as_pair(column_sums(pull)),
            column_sums(pull * residuals),
        )
    x = Pair(block.x, None) if view.shift is None else two_sum(block.x, -view.shift)
    y = two_sum(block.y, -y_shift)
    if weights is not None:
        # A dropped row lies far from the shift, and would set the scale of the slices.
        x = tree_map(lambda part: xp.where(weights > 0, part, 0.0), x)
    x = slice_columns(x, depth)
    residuals = subtract(y, add(exact_product(x, coef), lift))
    pull = residuals if weights is None else multiply(residuals, weights)
    sliced = slice_columns(pull, depth)
    ones = backend.full((block.x.shape[-2], 1), 1.0, block.x.dtype)
    return Residuals(
        exact_cross(x.slices, sliced).scaled(x.scale.mT * units),
        exact_cross((ones,), sliced),
        column_sums(pull.high * residuals.high),
    )


def merge_residuals(a: Residuals, b: Residuals) -> Residuals:
    return Residuals(add(a.gradient, b.gradient), add(a.level, b.level), a.squares + b.squares)


class _Errors(NamedTuple):
    coef: Array
    intercept: Array
    mean_square: Array


def _misses(estimate: Estimate, errors: _Errors, equations: Equations, goal: Goal) -> Array:
    """Whether errors of these sizes break the contract, for each response."""
    xp, y = namespace(errors.coef), equations.y
    coef_tolerance, sigma_tolerance = goal.coef_error / SAFETY, goal.data.coef_error / SAFETY
    y_spread = xp.sqrt(y.variance)
    sigma = xp.sqrt(at_least(estimate.mean_square - errors.mean_square, 0.0))
    sigma_floor = xp.maximum(sigma, goal.data.eps * xp.hypot(y_spread, y.mean.high))

    coef_size = xp.maximum(norm(estimate.coef.high, -2), y_spread)
    coef_misses = errors.coef > coef_tolerance * coef_size
    intercept_size = xp.maximum(xp.abs(estimate.intercept), sigma_floor)
    intercept_misses = errors.intercept > coef_tolerance * intercept_size
    allowed = sigma_tolerance * sigma_floor
    misses = coef_misses | (errors.mean_square > allowed * (2 * sigma + allowed))
    return misses | intercept_misses if goal.intercept else misses


def _intercept(coef: Pair, lift: Pair, equations: Equations, depth: int) -> tuple[Array, Array]:
    """The intercept, and the size of the terms that cancel in it."""
    xp, x, y = namespace(coef.high), equations.x, equations.y
    terms = xp.abs(y.mean.high) + xp.abs(x.mean.high) @ xp.abs(coef.high)
    if depth == 0:
        return y.zero.high + lift.high - x.zero.high @ coef.high, terms
    fitted = exact_product(slice_columns(x.zero, depth), coef)
    return subtract(add(y.zero, lift), fitted).high, terms


@compiled
def first_estimate(equations: Equations, whitening: Whitening, goal: Goal) -> Estimate:
    backend = backend_of(equations.xy)
    xp, x, y = backend.xp, equations.x, equations.y
    whitened = whitening.matrix.mT @ equations.xy
    coef = as_pair(whitening.matrix @ whitened)
    mean_square = y.variance - total(whitened * whitened, -2)
    if equations.design.penalty is not None:
        mean_square = mean_square - total(equations.design.penalty * coef.high**2, -2)
    lift = as_pair(y.shift.low - x.shift.low @ coef.high)
    intercept, terms = _intercept(coef, lift, equations, 0)
    steps = backend.full(equations.xy.shape[:-2], 0)
    estimate = Estimate(
        coef, lift, intercept, mean_square, xp.sqrt(y.variance), steps, steps < 0, None, None
    )

    size = xp.sqrt(y.variance) + norm(coef.high, -2)
    # The error in each equation. A sum of products errs mostly in proportion to its own size.
    noise, eps = goal.noise * size, precision_of(size).eps
    if equations.gram is not None:
        sums = xp.sqrt(equations.gram**2 @ coef.high**2 + equations.xy**2)
        noise = goal.noise * (sums + size / NOISE_OF_SMALL_SUMS)
    pull = whitening.matrix @ (x.mean.high @ whitening.matrix).mT
    errors = _Errors(
        coef=whitening.gain**2 * largest(noise, -2),
        intercept=norm(pull * noise, -2) + goal.noise * size + eps * terms,
        mean_square=goal.noise * size**2,
    )
    inaccurate = anywhere(_misses(estimate, errors, equations, goal))
    return estimate._replace(inaccurate=inaccurate, pending=inaccurate)


@compiled
def deeper(estimate: Estimate, equations: Equations) -> Estimate:
    """Ready for steps at the next depth, which get their own allowance."""
    return estimate._replace(
        moved=namespace(estimate.moved).sqrt(equations.y.variance),
        steps=at_most(estimate.steps, 1),
        pending=estimate.inaccurate,
    )


@compiled
def next_estimate(
    old: Estimate,
    sums: Residuals,
    equations: Equations,
    whitening: Whitening,
    goal: Goal,
    depth: int,
) -> Estimate:
    xp, penalty = namespace(sums.squares), equations.design.penalty
    x_low, gain = equations.x.shift.low, whitening.gain
    level = sums.level.high / equations.weight * float(goal.intercept)
    squares = sums.squares / equations.weight
    gradient = sums.gradient.high / equations.weight - x_low.mT * level
    if penalty is not None:
        gradient = gradient - penalty * old.coef.high
    whitened = whitening.matrix.mT @ gradient
    step = whitening.matrix @ whitened
    moved = xp.sqrt(total(whitened * whitened, -2) + level * level)
    mean_square = squares - moved * moved
    if penalty is not None:
        mean_square = mean_square - total(penalty * step * (2 * old.coef.high + step), -2)
    coef, lift = add(old.coef, as_pair(step)), add(old.lift, as_pair(level - x_low @ step))
    intercept, terms = _intercept(coef, lift, equations, depth)
    estimate = Estimate(coef, lift, intercept, mean_square, moved, old.steps + 1, None, None, None)

    # What the imperfect whitening left of this step; the next step would shrink it.
    drift = goal.noise * (gain * moved + xp.where(whitening.squared, gain, 1.0) * norm(step, -2))
    # What the arithmetic of the residuals left; only a greater depth would shrink that.
    precision = precision_of(step)
    rounding = max(precision.eps * 2.0 ** (-depth * slice_bits(precision)), precision.eps**2)
    size, rms = xp.sqrt(equations.y.variance) + norm(coef.high, -2), xp.sqrt(squares)
    floor, blur = rounding * (size + gain * rms), rounding * size
    # That assumes the steps shrink as they should, so it is checked against how fast they do.
    observed = moved * at_most(moved / nonzero(old.moved), 1.0)
    drift = xp.where(moved > FLOOR_MARGIN * floor, xp.maximum(drift, observed), drift)
    reach = 1 + norm(equations.x.mean.high @ whitening.matrix)

    def misses(fitted: Array, cancelled: Array | float) -> Array:
        mean_square = cancelled + (2 * rms + blur) * blur
        errors = _Errors(gain * fitted, reach * fitted + rounding * terms, mean_square)
        return _misses(estimate, errors, equations, goal)

    inaccurate = misses(drift + floor, moved * (2 * (drift + floor) + precision.gram_noise * moved))
    worth_repeating = (drift > floor) | (moved > SAFETY * floor) & (moved * moved > mean_square)
    if depth == 0:
        worth_repeating = worth_repeating & ~misses(floor, 0.0)
    spent = estimate.steps > MAX_STEPS
    harmless = (drift <= goal.data.eps * size) | (gain * drift <= goal.data.coef_error * size)
    return estimate._replace(
        failed=spent & anywhere(inaccurate & ~harmless),
        inaccurate=anywhere(inaccurate),
        pending=anywhere(inaccurate & worth_repeating) & ~spent,
    )
