"""The steps b ← b + W Wᵀ Xᵀ (y - X b), each with an estimate of the error that it leaves.

The first starts from zero and needs only the summary. Later ones read the residuals at some depth:
0 is plain arithmetic, and each level above adds one exact slice (Demmel and others 2009).
"""

from functools import partial
from typing import NamedTuple

from eigenfit._engine.backend import Array, backend_of, compiled, namespace
from eigenfit._engine.linalg.double_word import DoubleWord, add, as_double_word, subtract
from eigenfit._engine.linalg.entries import anywhere, at_most, largest, nonzero, norm, total
from eigenfit._engine.linalg.exact_products import exact_product, slice_bits, slice_columns
from eigenfit._engine.linalg.precision import precision_of
from eigenfit._engine.primitives.blocks import Standardisation, times
from eigenfit._engine.primitives.residuals import Residuals, merge_residuals, residual_products
from eigenfit._engine.sources import Source

from .accuracy import SAFETY, Solution, Tolerances, misses_contract
from .equilibrate import Equations, Rereader, Rereading
from .precondition import Preconditioner

# Plain residuals, then exact ones with two and three slices: each costs more and reaches further.
DEPTHS = (0, 2, 3, 4)
# This one reaches the end of a double word. The next only keeps the sums from adding their own
# rounding, which is worth a pass for the contract, but not for polish.
FULL_DEPTH = 3
# A step gains -log10(eps·κ) digits, which at the threshold of rank is about one.
MAX_STEPS = 30
# Steps within this factor of the estimated rounding may be rounding, which need not shrink.
FLOOR_MARGIN = 64
# Products of mixed sign leave roundings that mostly cancel: this many times less than of one sign.
NOISE_OF_SMALL_SUMS = 32


@compiled
def first_solution(
    equations: Equations, preconditioner: Preconditioner, tolerances: Tolerances
) -> Solution:
    backend, w, noise = backend_of(equations.xy), preconditioner.matrix, tolerances.noise
    xp, product = backend.xp, backend.matmul
    x_mean, y_mean = equations.x(equations.mean.high), equations.y(equations.mean.high)
    y_variance, effects = equations.y(equations.variance), product(w.mT, equations.xy)
    coef = product(w, effects)
    intercept = y_mean - product(x_mean, coef)
    mean_square = y_variance - total(effects * effects, -2)
    if equations.penalty is not None:
        mean_square = mean_square - total(equations.penalty * coef * coef, -2)

    # The error in each equation. A sum of products errs mostly in proportion to its own size.
    size = sums = xp.sqrt(y_variance) + norm(coef, -2)
    if equations.gram is not None:
        terms = product(equations.gram**2, coef**2) + equations.xy**2
        sums = xp.sqrt(terms) + size / NOISE_OF_SMALL_SUMS
    cancelling = abs(y_mean) + product(abs(x_mean), abs(coef))
    extrapolated = norm(product(w, product(x_mean, w).mT) * sums, -2)
    errors = (
        noise * preconditioner.inverse_norm**2 * largest(sums, -2),
        noise * (extrapolated + size) + precision_of(w).eps * cancelling,
        noise * size**2,
    )
    aim = tolerances.data.small_error if tolerances.small else tolerances.data.coef_error
    values = (coef, intercept, mean_square)
    misses = anywhere(misses_contract(values, errors, equations, tolerances, aim))
    return Solution(*values, effects, xp.zeros_like(misses), misses)


def refine(
    solution: Solution,
    equations: Equations,
    preconditioner: Preconditioner,
    reread: Rereader,
    tolerances: Tolerances,
) -> Solution:
    """Afterwards `inaccurate` means that the steps did not converge."""
    if not backend_of(solution.coef).possibly_any(solution.inaccurate):
        return solution
    rows, how = reread()
    problem = _Problem(equations, preconditioner, how, tolerances)
    solution = rows.when(solution.inaccurate, _iterate, solution, solution, problem)
    if rows.backend.known_any(solution.inaccurate):
        raise RuntimeError(
            "The regression did not converge: the columns of x are too close to dependent for "
            "this float type. Drop the nearly redundant ones, or use ridge."
        )
    return solution


class _Problem(NamedTuple):
    equations: Equations
    preconditioner: Preconditioner
    how: Rereading
    tolerances: Tolerances


class _Iterate(NamedTuple):
    """The model `y - y_origin = (x - x_origin) @ coef + level`."""

    solution: Solution
    coef: DoubleWord
    level: DoubleWord
    moved: Array
    """How far the last step at this depth moved the fitted values; at first, y's spread."""
    steps: Array
    failed: Array
    """The steps ran out with an error beyond both the contract and a QR solve's."""
    pending: Array
    """Inaccurate, and another step at the same depth would help."""


def _iterate(rows: Source, solution: Solution, problem: _Problem) -> Solution:
    backend, how = rows.backend, problem.how

    def step(depth: int, old: _Iterate) -> _Iterate:
        model = (how.x, how.y, old.coef, old.level)
        sums = rows.reduce(residual_products, merge_residuals, *model, depth)
        return _step(old, sums, problem, depth)

    # Under tracing every depth is compiled whether or not it runs, so only two are used.
    depths = DEPTHS if backend.is_concrete(solution.coef) else (0, FULL_DEPTH)
    state = _start(solution, problem)
    for depth in depths[depths.index(FULL_DEPTH) if problem.tolerances.small else 0 :]:
        if backend.possibly_any(state.solution.inaccurate):
            state = backend.loop(partial(step, depth), _at_next_depth(state, problem.equations))
    return state.solution._replace(inaccurate=state.failed)


def _left_in(how: Standardisation, like: Array) -> Array:
    """The mean that a pass's shift leaves in the rows, in the solver's units."""
    return 0 * like if how.low is None else times(how.low, how.multiplier)


@compiled
def _start(solution: Solution, problem: _Problem) -> _Iterate:
    backend, coef = backend_of(solution.coef), solution.coef
    x_mean = _left_in(problem.how.x, problem.equations.spread)
    level = as_double_word(_left_in(problem.how.y, solution.intercept) - x_mean @ coef)
    steps = backend.full(solution.refined.shape, 0)
    return _Iterate(solution, as_double_word(coef), level, level.low, steps, steps < 0, steps < 0)


@compiled
def _at_next_depth(state: _Iterate, equations: Equations) -> _Iterate:
    spread = namespace(state.moved).sqrt(equations.y(equations.variance))
    return state._replace(moved=spread, steps=state.steps * 0, pending=state.solution.inaccurate)


def _intercept(coef: DoubleWord, level: DoubleWord, origin: DoubleWord, depth: int) -> Array:
    p = coef.high.shape[-2]
    x, y = origin.columns(slice(p)), origin.columns(slice(p, None))
    if depth == 0:
        return y.high + level.high - x.high @ coef.high
    return subtract(add(y, level), exact_product(slice_columns(x, depth), coef)).high


@compiled
def _step(old: _Iterate, sums: Residuals, problem: _Problem, depth: int) -> _Iterate:
    (equations, preconditioner, how, tolerances), xp = problem, namespace(sums.squares)
    w, penalty, x_left = preconditioner.matrix, equations.penalty, _left_in(how.x, equations.spread)
    mean = sums.total.high / equations.weight * float(tolerances.intercept and not how.from_factor)
    gradient = sums.gradient.high / equations.weight - x_left.mT * mean
    if penalty is not None:
        gradient = gradient - penalty * old.coef.high
    whitened, squares = w.mT @ gradient, sums.squares / equations.weight
    step, moved = w @ whitened, xp.sqrt(total(whitened * whitened, -2) + mean * mean)
    mean_square = squares - moved * moved
    if penalty is not None:
        mean_square = mean_square - total(penalty * step * (2 * old.coef.high + step), -2)
    coef = add(old.coef, as_double_word(step))
    level = add(old.level, as_double_word(mean - x_left @ step))
    values = (coef.high, _intercept(coef, level, how.origin, depth), mean_square)

    # The error that the arithmetic of the residuals leaves. Only a greater depth would shrink it.
    precision, growth, data = precision_of(step), preconditioner.inverse_norm, tolerances.data
    rounding = max(precision.eps * 2.0 ** (-depth * slice_bits(precision)), precision.eps**2)
    size, rms = xp.sqrt(equations.y(equations.variance)) + norm(coef.high, -2), xp.sqrt(squares)
    floor = rounding * (size + growth * rms)
    # The error that an imperfect W leaves of this step. The next step would shrink it.
    leftover = growth * moved + xp.where(preconditioner.from_gram, growth, 1.0) * norm(step, -2)
    leftover = tolerances.noise * leftover
    # That assumes the steps shrink as they should, so it is checked against how fast they do.
    observed = moved * at_most(moved / nonzero(old.moved), 1.0)
    leftover = xp.where(moved > FLOOR_MARGIN * floor, xp.maximum(leftover, observed), leftover)

    x_mean, y_mean = equations.x(equations.mean.high), equations.y(equations.mean.high)
    extrapolation, cancelling = 1 + norm(x_mean @ w), abs(y_mean) + abs(x_mean) @ abs(coef.high)
    aim = data.polished_error if tolerances.small else data.coef_error

    def misses(fitted_error: Array, square_error: Array | float, aim: float = aim) -> Array:
        errors = (
            growth * fitted_error,
            extrapolation * fitted_error + rounding * cancelling,
            square_error + (2 * rms + rounding * size) * (rounding * size),
        )
        return misses_contract(values, errors, equations, tolerances, aim)

    error = leftover + floor
    inaccurate = misses(error, moved * (2 * error + precision.gram_noise * moved))
    worth_repeating = (leftover > floor) | (moved > SAFETY * floor) & (moved * moved > mean_square)
    if depth == 0:
        worth_repeating = worth_repeating & ~misses(floor, 0.0)
    harmless = (leftover <= data.eps * size) | (growth * leftover <= data.coef_error * size)
    spent = old.steps >= MAX_STEPS
    goes_deeper = misses(floor, 0.0, data.coef_error) if depth == FULL_DEPTH else inaccurate
    solution = Solution(*values, old.solution.effects, old.steps >= 0, anywhere(goes_deeper))
    failed = spent & anywhere(inaccurate & ~harmless)
    pending = ~spent & anywhere(inaccurate & worth_repeating)
    return _Iterate(solution, coef, level, moved, old.steps + 1, failed, pending)
