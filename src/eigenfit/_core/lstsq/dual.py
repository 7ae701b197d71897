"""Regression of wide data through its n × n matrix K = Z Zᵀ (Saunders and others 1998).

For centred and weighted rows Z, the coefficients are Zᵀ a with (K + λ) a = y, and the residuals
are λ a. Steps on the true residuals remove the rounding of K, and measure what is left. Without a
ridge this is the fit of minimum norm, which serves only if the rows are clearly independent.
Conjugate gradients never form K, so with a ridge they serve tall sparse rows too.
"""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from eigenfit._core.eigen.deflation import fine_gram
from eigenfit._core.refinement import Step, refined
from eigenfit._core.summary.solve import Summary
from eigenfit._engine.backend import Array, backend_of, compiled, namespace
from eigenfit._engine.linalg.factorisations import descending_eigh
from eigenfit._engine.linalg.matrices import (
    anywhere,
    at_least,
    beside,
    largest,
    nonzero,
    norm,
    ratio,
    root,
    total,
    with_zero_rows,
)
from eigenfit._engine.linalg.noise import fixed_noise
from eigenfit._engine.linalg.precision import precision_of
from eigenfit._engine.operators import DataGram
from eigenfit._engine.primitives.blocks import Block, Standardisation, root_weighted, row_weights
from eigenfit._engine.sources import Source

from .accuracy import SAFETY, Estimates, Solution, Tolerances, misses_contract
from .constant import Misfit, fit_ones
from .equilibrate import Equations, equilibrate
from .precondition import DUAL, Preconditioner
from .ridge_solves import MAX_CONTRACTION, SlowIterationError, Solve, ridge_solves

# An iterative solve aims at this share of the contract, so that one step of refinement confirms it.
FIRST_SOLVE_ERROR = 1e-2
# So many random errors show what a step leaves of rounding, down to this share of it.
ROUNDING_PROBES = 4
PROBE_ERROR = 1e-8
# The whitener comes from K alone, and errs by its rounding over its least eigenvalue.
MAX_WHITENER_ERROR = 1e-8
# A unit vector with more of its square than this in the rows' span may lie wholly there.
NEARLY_INSIDE = 0.9999
# A smaller residual than this share could lie along a small real direction yet look orthogonal.
CLEARLY_LEFT = 1e-4


class DualSpectrum(NamedTuple):
    """Of K, with the eigenvectors as rows."""

    values: Array
    vectors: Array
    noise: Array
    """How far its rounding can move an eigenvalue."""


class Dual(NamedTuple):
    solution: Solution
    basis: Preconditioner
    has_constant: Array | None


class _DualIterate(NamedTuple):
    mix: Array
    """a, which combines the rows."""
    coef: Array
    """Zᵀ a, in the user's units."""
    solution: Solution | None = None


@compiled
def _spectrum(gram: Array, constant: Array | None) -> DualSpectrum:
    """Centring makes the unit vector `constant` null. Nothing lies along it, so it is set aside."""
    backend = backend_of(gram)
    trace = backend.xp.linalg.trace(gram)
    if constant is not None:
        gram = gram + 2 * nonzero(trace) * constant * constant.mT
    values, vectors = descending_eigh(gram)
    if constant is not None:
        values = values[1:, :]
        vectors = vectors[1:, :]
    return DualSpectrum(at_least(values, 0.0), vectors, precision_of(gram).gram_noise * trace)


def _solved(spectrum: DualSpectrum, ridge: Array | float, right: Array) -> Array:
    return spectrum.vectors.mT @ ratio(spectrum.vectors @ right, spectrum.values + ridge)


def _roots_and_responses(block: Block, how: Standardisation) -> Array:
    return root_weighted(beside(block.ones(), how.apply(block.y)), block.weights)


def solve_dual(
    summary: Summary,
    rows: Source | None,
    equations: Equations,
    ridge: Array | None,
    tolerances: Tolerances,
) -> Dual | None:
    """`None` unless this is one problem, and K is fine enough for the contract."""
    if rows is None or not summary.units.are_plain:
        return None
    backend = rows.backend
    # The way back to the general solver depends on the values, so those must be known.
    if rows.batch or not backend.is_concrete(summary.n):
        return None
    is_penalised = ridge is not None
    ridge = 0 * summary.n if ridge is None else ridge
    if is_penalised and not backend.known_any(ridge > 0):
        return None

    # 1. Find a way to solve with K + λ.
    p = rows.columns
    how = Standardisation(*summary.sums.mean)
    operator = fine_gram(rows, how.columns(slice(p)), dual=True)
    both = operator.rows.without_x().gather(_roots_and_responses, how.columns(slice(p, None)))
    roots = both[:, :1]
    y = both[:, 1:]
    constant = roots / norm(roots) if tolerances.intercept else None
    # A whitener is as large as a dense x, and only inference and derivatives need one.
    whitens = not is_penalised or rows.may_be_differentiated
    spectrum = None
    solves: Iterable[Solve] = ridge_solves(operator, ridge, constant)
    if whitens:
        spectrum = _spectrum(operator.matrix(None), constant)
        if not spectrum.values.shape[0] or backend.known_any(_too_coarse(spectrum)):
            return None
        solves = [lambda right, _: _solved(spectrum, ridge, right)]

    # 2. Solve, and refine on the true residuals.
    attempts = (_refined(solve, operator, y, ridge, equations, tolerances) for solve in solves)
    if (solution := next(filter(None, attempts), None)) is None:
        return None

    # 3. What inference needs: the whitener, the rank and the terms that the rows determine.
    whitener = backend.full((p, 0), 0.0, y.dtype)
    identified = backend.full((1, p + 1), True)
    # Without a spectrum the effects are one sum of squares, whose error does not grow.
    growth = backend.xp.ones_like(ridge)
    if spectrum is not None:
        scaled = fine_gram(rows, operator.how._replace(multiplier=1 / equations.x(equations.units)))
        # As from an SVD, there is a column for each row: one of zeros for any constant.
        mixes = with_zero_rows(_whitening_mixes(spectrum, ridge, equations.weight), operator.order)
        whitener = scaled.loadings(mixes).mT
        effects = with_zero_rows(_effects(spectrum, ridge, y, equations), operator.order)
        solution = solution._replace(effects=effects)
        growth = root((largest(spectrum.values) + ridge) / (spectrum.values[-1:, :] + ridge))
    rank = p
    if spectrum is not None and not is_penalised:
        rank = spectrum.values.shape[0]
        identified, unclear = _identified(whitener[:, :rank], spectrum, equations)
        if backend.known_any(unclear):
            return None
    method, ranks = (backend.full((1, 1), value) for value in (DUAL, rank))
    basis = Preconditioner(whitener, growth, method, ranks, identified, whitener[:, :0])
    if tolerances.intercept:
        return Dual(solution, basis, None)
    has_constant = _spans_constant(summary, rows, roots)
    return None if has_constant is None else Dual(solution, basis, has_constant)


def _refined(
    solve: Solve,
    operator: DataGram,
    y: Array,
    ridge: Array,
    equations: Equations,
    tolerances: Tolerances,
) -> Solution | None:
    """`None` if that misses the contract."""
    backend = backend_of(y)

    def step(rounding: Array, old: Step[_DualIterate]) -> Step[_DualIterate]:
        mix, coef, _ = old.value
        fitted = operator.scores(coef)
        change = solve(y - fitted - ridge * mix, 1.0)
        moved = operator.loadings(change.mT).mT
        new = _DualIterate(mix + change, coef + moved)
        return _measured(new, moved, fitted, ridge, rounding, equations, tolerances)

    # Zᵀ a rounds in proportion to the size of a, partly off the rows' span, where no step sees it.
    spread = root(equations.x(equations.variance)) / equations.x(equations.units)
    rounding = SAFETY * precision_of(y).eps * spread
    try:
        mix = solve(y, FIRST_SOLVE_ERROR * tolerances.data.coef_error)
        first = _DualIterate(mix, operator.loadings(mix.mT).mT)
        size = norm(first.coef, -2)
        last = refined(partial(step, rounding), Step(first, size, backend.full(size.shape, True)))
        if backend.known_any(last.unfinished):
            last = refined(partial(step, _unseen(rounding, solve, operator)), last)
    except SlowIterationError:
        return None
    return None if backend.known_any(last.unfinished) else last.value.solution


def _unseen(rounding: Array, solve: Solve, operator: DataGram) -> Array:
    """What a step leaves of errors of these sizes in the coefficients, as measured on a few.

    A loud column has much rounding, but it moves the fitted values, and so is mostly taken out.
    """
    errors = fixed_noise(backend_of(rounding), (), ROUNDING_PROBES, rounding.shape[-1]) * rounding
    taken = operator.loadings(solve(operator.scores(errors.mT), PROBE_ERROR).mT)
    return root(total((errors - taken) ** 2, -2) / ROUNDING_PROBES)


@compiled
def _too_coarse(spectrum: DualSpectrum) -> Array:
    """For a whitener, which needs every direction of the rows, whatever the ridge."""
    return anywhere(~(spectrum.noise < MAX_WHITENER_ERROR * spectrum.values))


@compiled
def _effects(spectrum: DualSpectrum, ridge: Array, y: Array, equations: Equations) -> Array:
    shrinkage = root(spectrum.values / (spectrum.values + ridge) / equations.weight)
    return shrinkage * (spectrum.vectors @ y) * equations.y(equations.units)


@compiled
def _whitening_mixes(spectrum: DualSpectrum, ridge: Array, weight: Array) -> Array:
    return spectrum.vectors / (root(spectrum.values) * root((spectrum.values + ridge) / weight))


@compiled
def _measured(
    new: _DualIterate,
    moved: Array,
    fitted: Array,
    ridge: Array,
    rounding: Array,
    equations: Equations,
    tolerances: Tolerances,
) -> Step[_DualIterate]:
    """With its solution, in the solver's units. A step leaves no more error than it has `moved`."""
    x_units = equations.x(equations.units)
    y_units = equations.y(equations.units)
    x_mean = equations.x(equations.mean.high)
    y_mean = equations.y(equations.mean.high)
    coef = new.coef * (y_units / x_units.mT)
    step = moved * (y_units / x_units.mT)
    length = norm(new.mix, -2) * y_units
    values = Estimates(coef, y_mean - x_mean @ coef, (ridge * length) ** 2 / equations.weight)

    eps = precision_of(coef).eps
    rounding = rounding / x_units
    cancelling = abs(y_mean) + abs(x_mean) @ abs(coef)
    errors = Estimates(
        coef=norm(step, -2) + norm(rounding) * length,
        intercept=abs(x_mean @ step) + norm(x_mean * rounding) * length + eps * cancelling,
        mean_square=0 * length,
    )
    misses = misses_contract(values, errors, equations, tolerances, tolerances.data.coef_error)

    effects = root((total(fitted**2, -2) + ridge * total(new.coef**2, -2)) / equations.weight)
    effects = effects * y_units
    solution = Solution(
        *values, effects, namespace(coef).zeros_like(misses[0, 0]), anywhere(misses)
    )
    return Step(new._replace(solution=solution), norm(moved, -2), misses)


@compiled
def _identified(
    whitener: Array, spectrum: DualSpectrum, equations: Equations
) -> tuple[Array, Array]:
    """The terms that independent rows determine, and whether that or the rank needs an SVD.

    A slope is identified if its axis lies in the span of the rows, and the intercept if the mean
    does. With far more columns than rows, that is only an intercept at a mean of zero.
    """
    xp = namespace(whitener)
    units = equations.x(equations.units)
    values = spectrum.values / equations.weight
    mean = equations.x(equations.mean.high) / units
    inside = whitener**2 @ values * units.mT**2
    mean_inside = (mean * units @ whitener) ** 2 @ values
    sizes = xp.where(equations.spread > 0, equations.size / units, 0.0)
    independent = root(values[-1:, :]) > SAFETY * equations.threshold * largest(sizes)
    unclear = (largest(inside) > NEARLY_INSIDE) | (mean_inside > NEARLY_INSIDE * total(mean * mean))
    identified = beside(xp.zeros_like(mean > 0), xp.all(mean == 0, axis=-1, keepdims=True))
    return identified, anywhere(unclear | ~independent)


def _spans_constant(summary: Summary, rows: Source, roots: Array) -> Array | None:
    """Whether the columns can make a constant, or `None` if that lies beyond what K resolves.

    The columns are scaled, so that their units do not decide.
    """
    backend = rows.backend
    equations = equilibrate(summary, None)
    weight = equations.weight
    operator = fine_gram(rows, Standardisation(multiplier=equations.x(equations.multiplier)))
    spectrum = _spectrum(operator.matrix(None), None)
    is_resolved = spectrum.noise < MAX_CONTRACTION * spectrum.values
    values = backend.xp.where(is_resolved, spectrum.values, 0.0)
    squared = spectrum._replace(values=values * values / weight)

    def misfit_of(coef: Array) -> Misfit:
        residuals = roots - operator.scores(coef)
        return Misfit(operator.loadings(residuals.mT).mT / weight, total(residuals**2) / weight)

    def solve(gradient: Array) -> Array:
        # The pseudo-inverse of ZᵀZ is Zᵀ K⁻² Z.
        return operator.loadings(_solved(squared, 0.0, operator.scores(gradient)).mT).mT

    zeros = backend.xp.zeros_like(equations.size.mT)
    coef, misfit, found = fit_ones(misfit_of, solve, zeros, weight > 0, equations)
    # There is none if much is left, and it is orthogonal to every column but for rounding.
    left = root(misfit.mean_square)
    size = left + norm(coef)
    rounding = precision_of(coef).gram_noise * size * root(total(values) / weight)
    is_absent = (norm(misfit.gradient) <= rounding) & (left > CLEARLY_LEFT * size)
    return found if backend.known_any(found | is_absent) else None


def dual_leverage(
    rows: Source, how: Standardisation, ridge: Array, intercept: bool
) -> Array | None:
    """The diagonal of a ridge fit's hat matrix, as a column, unless K is too coarse for it."""
    operator = fine_gram(rows, how)
    weights = operator.rows.gather(row_weights)
    shares = weights / total(weights)
    spectrum = _spectrum(operator.matrix(None), root(shares) if intercept else None)
    if rows.backend.possibly_any(
        ~(spectrum.noise < MAX_WHITENER_ERROR * (spectrum.values + ridge))
    ):
        return None
    kept = spectrum.values / (spectrum.values + ridge)
    return total(kept * spectrum.vectors**2, -2).mT + shares * float(intercept)
