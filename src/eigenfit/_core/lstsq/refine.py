"""The steps b ← b + W Wᵀ Xᵀ (y - X b), each with an estimate of the error that it leaves.

They read the residuals at some depth: 0 is plain arithmetic, and each level above adds one exact
slice (Demmel and others 2009). docs/methods.md derives the estimates.
"""

from functools import partial
from typing import NamedTuple

from eigenfit._core.refinement import Step, next_size, refined
from eigenfit._engine.backend import Array, compiled, namespace
from eigenfit._engine.linalg.double_word import DoubleWord, add, as_double_word
from eigenfit._engine.linalg.exact_products import slice_bits
from eigenfit._engine.linalg.matrices import anywhere, at_least, norm, total
from eigenfit._engine.linalg.precision import precision_of
from eigenfit._engine.primitives.blocks import Block, Standardisation, times
from eigenfit._engine.primitives.residuals import Residuals, merge_residuals, residual_products
from eigenfit._engine.sources import Source

from .accuracy import SAFETY, Estimates, Solution, Tolerances, misses_contract
from .equilibrate import Equations, Rereader, Rereading
from .precondition import Preconditioner

# Plain residuals, then exact ones with two and three slices: each costs more and reaches further.
DEPTHS = (0, 2, 3, 4)
# This one reaches the end of a double word. The next only keeps the sums from adding their own
# rounding, which is worth a pass for the contract, but not for polish.
FULL_DEPTH = 3
# Steps within this factor of the estimated rounding may be rounding, which need not shrink.
FLOOR_MARGIN = 64


def refine(
    solution: Solution,
    equations: Equations,
    preconditioner: Preconditioner,
    reread: Rereader,
    tolerances: Tolerances,
) -> Solution:
    """Afterwards `inaccurate` means that the steps did not converge."""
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
    failed: Array
    """If the steps stop here, their error is beyond both the contract and a QR solve's."""


def _iterate(rows: Source, solution: Solution, problem: _Problem) -> Solution:
    backend = rows.backend
    how = problem.how

    def step(depth: int, old: Step[_Iterate]) -> Step[_Iterate]:
        sums = rows.reduce(
            residual_products, merge_residuals, how.x, how.y, old.value.coef, old.value.level, depth
        )
        return _step(old, sums, problem, depth)

    # Under tracing every depth is compiled whether or not it runs, so only two are used.
    depths = DEPTHS if backend.is_concrete(solution.coef) else (0, FULL_DEPTH)
    state = _start(solution, problem)
    for depth in depths[depths.index(FULL_DEPTH) if problem.tolerances.small else 0 :]:
        if backend.possibly_any(state.solution.inaccurate):
            state = refined(partial(step, depth), _at_next_depth(state, problem.equations)).value
    return state.solution._replace(inaccurate=state.failed)


def _left_in(how: Standardisation, like: Array) -> Array:
    """The mean that a pass's shift leaves in the rows, in the solver's units."""
    return 0 * like if how.low is None else times(how.low, how.multiplier)


@compiled
def _start(solution: Solution, problem: _Problem) -> _Iterate:
    coef = solution.coef
    x_mean = _left_in(problem.how.x, problem.equations.spread)
    level = _left_in(problem.how.y, solution.intercept) - x_mean @ coef
    failed = namespace(coef).zeros_like(solution.inaccurate)
    return _Iterate(solution, as_double_word(coef), as_double_word(level), failed)


@compiled
def _at_next_depth(state: _Iterate, equations: Equations) -> Step[_Iterate]:
    """A step's size is how far it moves the fitted values. The first solution moved them by y."""
    xp = namespace(equations.xy)
    spread = xp.sqrt(equations.y(equations.variance))
    unfinished = xp.broadcast_to(state.solution.inaccurate[..., None, None], spread.shape)
    return Step(state, spread, unfinished)


def _intercept(coef: DoubleWord, level: DoubleWord, origin: DoubleWord, depth: int) -> Array:
    p = coef.high.shape[-2]
    x = origin.columns(slice(p))
    y = origin.columns(slice(p, None))
    if depth == 0:
        return y.high + level.high - x.high @ coef.high
    # It is the residual of one row, the origin, under the model with its level reversed.
    level = DoubleWord(-level.high, x.low @ coef.high - y.low - level.low)
    as_given = Standardisation()
    return residual_products(
        Block(x.high, y.high), as_given, as_given, coef, level, depth
    ).total.high


class _Correction(NamedTuple):
    coef: Array
    level: Array
    moved: Array
    """The root mean square of its change to the fitted values."""
    mean_square: Array
    """Of the residuals that it leaves."""


def _correction(coef: Array, sums: Residuals, problem: _Problem) -> _Correction:
    equations, preconditioner, how, tolerances = problem
    w = preconditioner.matrix
    penalty = equations.penalty
    x_left = _left_in(how.x, equations.spread)

    has_level = tolerances.intercept and not how.from_factor
    mean = sums.total.high / equations.weight * float(has_level)
    gradient = sums.gradient.high / equations.weight - x_left.mT * mean
    if penalty is not None:
        gradient = gradient - penalty * coef
    whitened = w.mT @ gradient
    step = w @ whitened

    moved = namespace(step).sqrt(total(whitened * whitened, -2) + mean * mean)
    mean_square = sums.squares / equations.weight - moved * moved
    if penalty is not None:
        mean_square = mean_square - total(penalty * step * (2 * coef + step), -2)
    return _Correction(step, mean - x_left @ step, moved, mean_square)


@compiled
def _step(last: Step[_Iterate], sums: Residuals, problem: _Problem, depth: int) -> Step[_Iterate]:
    equations, preconditioner, how, tolerances = problem
    xp = namespace(sums.squares)
    old = last.value
    step = _correction(old.coef.high, sums, problem)
    moved = step.moved
    coef = add(old.coef, as_double_word(step.coef))
    level = add(old.level, as_double_word(step.level))
    intercept = _intercept(coef, level, how.origin, depth)
    values = Estimates(coef.high, intercept, at_least(step.mean_square, 0.0))

    # The floor: what the arithmetic of the residuals leaves. Only a greater depth would shrink it.
    precision = precision_of(moved)
    growth = preconditioner.growth
    rounding = max(precision.eps * 2.0 ** (-depth * slice_bits(precision)), precision.eps**2)
    size = xp.sqrt(equations.y(equations.variance)) + norm(coef.high, -2)
    rms = xp.sqrt(sums.squares / equations.weight)
    floor = rounding * (size + growth * rms)

    # The leftover: what an imperfect W leaves of this step. The next step would shrink it.
    step_growth = xp.where(preconditioner.from_gram, growth, 1.0)
    leftover = tolerances.noise * (growth * moved + step_growth * norm(step.coef, -2))
    # That assumes the steps shrink as they should, so it is checked against how fast they do.
    observed = next_size(moved, last.size)
    leftover = xp.where(moved > FLOOR_MARGIN * floor, xp.maximum(leftover, observed), leftover)

    x_mean = equations.x(equations.mean.high)
    extrapolation = 1 + norm(x_mean @ preconditioner.matrix)
    cancelling = abs(equations.y(equations.mean.high)) + abs(x_mean) @ abs(coef.high)
    data = tolerances.data
    aim = data.polished_error if tolerances.small else data.coef_error

    def misses(fitted_error: Array, square_error: Array | float, aim: float = aim) -> Array:
        errors = Estimates(
            coef=growth * fitted_error,
            intercept=extrapolation * fitted_error + rounding * cancelling,
            mean_square=square_error + (2 * rms + rounding * size) * (rounding * size),
        )
        return misses_contract(values, errors, equations, tolerances, aim)

    error = leftover + floor
    inaccurate = misses(error, moved * (2 * error + precision.gram_noise * moved))
    # A step that moved more than it left has also cancelled the digits of the mean square.
    has_cancelled = (moved > SAFETY * floor) & (moved * moved > step.mean_square)
    unfinished = inaccurate & ((leftover > floor) | has_cancelled)
    if depth == 0:
        unfinished = unfinished & ~misses(floor, 0.0)

    is_harmless = (leftover <= data.eps * size) | (growth * leftover <= data.coef_error * size)
    failed = anywhere(unfinished) & anywhere(inaccurate & ~is_harmless)
    goes_deeper = misses(floor, 0.0, data.coef_error) if depth == FULL_DEPTH else inaccurate
    solution = Solution(*values, old.solution.effects, xp.ones_like(failed), anywhere(goes_deeper))
    return Step(_Iterate(solution, coef, level, failed), moved, unfinished)
