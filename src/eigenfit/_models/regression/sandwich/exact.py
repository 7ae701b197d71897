"""Robust covariances in double-word arithmetic, for when one plain pass cannot be trusted.

A term's variance is the sum of squares of influence times residual. If some rows are far noisier
than others, an influence that should be zero must be very nearly so, and the quiet rows' residuals
must not carry the rounding of the loud ones. So both come from normal equations that are formed
and solved in twice the precision.
"""

from typing import NamedTuple

from eigenfit._core.lstsq.model import Model, shares, term_rows, unused_axes, with_constant
from eigenfit._core.refinement import Step, next_size, refined
from eigenfit._engine.backend import Array, compiled, namespace, tree_map
from eigenfit._engine.linalg.double_word import DoubleWord, add, as_double_word, multiply, subtract
from eigenfit._engine.linalg.exact_products import exact_cross, exact_product, slice_columns
from eigenfit._engine.linalg.factorisations import inverse_cholesky, square_factor
from eigenfit._engine.linalg.matrices import (
    above,
    beside,
    diagonal_matrix,
    largest,
    nonzero,
    norm,
    power_of_two,
    ratio,
    total,
)
from eigenfit._engine.linalg.precision import precision_of
from eigenfit._engine.linalg.products import cross
from eigenfit._engine.primitives.blocks import Block, Standardisation, add_all, row_weights, times
from eigenfit._engine.primitives.labels import sums_by_label
from eigenfit._engine.primitives.residuals import standardise_exactly
from eigenfit._engine.primitives.scores import cluster_scores
from eigenfit._engine.sources import Source

from .pivotal import Directions, at_home, at_zero, block_values
from .plain import RobustCovariance, SandwichRule, row_scores
from .serial import Stretch, join_stretches, serial_meat, serial_sums, stretch_of

# Exact slices in a product: enough for all the bits of a double word.
DEPTH = 3


class ExactSolution(NamedTuple):
    columns: DoubleWord
    """Side by side: each term's influence, the whitened coordinates, and the coefficients."""
    inverse: Array
    """Of the Gram matrix of those coordinates, which is only nearly the identity."""


class ExactScores(NamedTuple):
    terms: Array
    """The terms' variances, or each cluster's scores for them and the sizes that cancel there."""
    coordinates: Array
    """The factor of the meat, or each cluster's scores."""
    heavy: Array | None
    """The weighted residual of each heavy row, from those of the other rows."""
    weights: Array | None = None
    """Of each cluster."""


def exact_covariance(
    rows: Source, model: Model, estimator: SandwichRule, heavy: Directions | None
) -> RobustCovariance:
    """`heavy` holds the directions of any rows whose leverage is near one."""
    solution = _solve_equations(rows.in_blocks_of().reduce(_block_equations, add, model), model)
    if estimator.lags and not estimator.clusters:
        whole = rows.in_blocks_of().reduce(
            _block_stretch, join_stretches, model, solution, estimator.lags
        )
        return _serial_covariance(serial_meat(whole), model)
    merge = add_all if estimator.clusters else _merge_row_scores
    rows = rows.in_blocks_of(estimator.clusters)
    scores = rows.reduce(_block_scores, merge, model, solution, estimator, heavy)
    return _covariance(scores, model, estimator, heavy)


def _units(model: Model) -> tuple[Array, Array, Array]:
    """Powers of two, which round nothing, for x, y and the root of the weights."""
    sizes = (model.spread, model.residual_rms, model.root_weight)
    x, y, root_weight = (1 / power_of_two(nonzero(size)) for size in sizes)
    return x, y, root_weight


def _rows(block: Block, model: Model) -> tuple[DoubleWord, DoubleWord, Array]:
    """x with its constant, y, and the weights: shifted and scaled without rounding."""
    x_unit, y_unit, weight_unit = _units(model)
    _, x_mean, y_mean = model.plane
    how = Standardisation(x_mean.high, None, x_unit), Standardisation(y_mean.high, None, y_unit)
    x, y = standardise_exactly(block, *how)
    x = DoubleWord(with_constant(x.high, model), beside(x.low, 0 * x.low[..., :1]))
    return x, y, times(weight_unit, block.weights) * weight_unit


def _block_equations(block: Block, model: Model) -> DoubleWord:
    """Xᵀ W [X, y]."""
    x, y, weights = _rows(block, model)
    joint = tree_map(beside, x, y)
    sliced = slice_columns(x, DEPTH)
    joint = joint.scaled(weights) if block.weights is None else multiply(joint, weights)
    return exact_cross(sliced.slices, slice_columns(joint, DEPTH)).scaled(sliced.scale.mT)


@compiled
def _solve_equations(equations: DoubleWord, model: Model) -> ExactSolution:
    order = equations.high.shape[-2]
    x_unit = _units(model)[0]
    gram = slice_columns(equations.columns(slice(order)), DEPTH)
    rescale = with_constant(x_unit * model.spread, model)
    basis = ratio(term_rows(model, model.plane.x_mean.high), rescale.mT)
    transposed = slice_columns(as_double_word(basis.mT), DEPTH)
    small = exact_product(transposed, exact_product(gram, as_double_word(basis))).high
    root = inverse_cholesky(small + diagonal_matrix(unused_axes(model)))
    inverse = root @ root.mT

    # A slope's column picks out its coefficient, and the intercept's is the row where x is zero.
    origin = with_constant(-model.plane.x_mean.high * x_unit, model).mT
    terms = as_double_word(beside(diagonal_matrix(rescale)[..., :-1], origin))
    right = tree_map(beside, terms, equations.columns(slice(order, None)))

    def solve(sums: Array) -> Array:
        return basis @ (inverse @ (basis.mT @ sums))

    def step(old: Step[DoubleWord]) -> Step[DoubleWord]:
        change = solve(subtract(right, exact_product(gram, old.value)).high)
        size = largest(ratio(norm(change, -2), lengths))
        unfinished = next_size(size, old.size) > precision_of(size).eps ** 2
        return Step(add(old.value, as_double_word(change)), size, unfinished)

    first = solve(right.high)
    lengths = norm(first, -2)
    whole = largest(ratio(lengths, lengths))
    solved = refined(step, Step(as_double_word(first), whole, whole > 0)).value
    influence = solved.columns(slice(order))
    coef = solved.columns(slice(order, None))
    return ExactSolution(tree_map(beside, influence, as_double_word(basis), coef), inverse)


def _exact_rows(
    block: Block, model: Model, solution: ExactSolution
) -> tuple[Array, Array, Array, Array]:
    """Each row's influence on the terms, its rough coordinates, its residuals and its weight."""
    x, y, weights = _rows(block, model)
    order = x.high.shape[-1]
    end = x.high.shape[-1] + solution.inverse.shape[-1]
    products = exact_product(slice_columns(x, DEPTH), solution.columns)
    residuals = subtract(y, products.columns(slice(end, None))).high
    residuals = residuals / (nonzero(model.residual_rms) * _units(model)[1])
    return products.high[..., :order], products.high[..., order:end], residuals, weights


def _block_stretch(block: Block, model: Model, solution: ExactSolution, lags: int) -> Stretch:
    influence, rough, residuals, weights = _exact_rows(block, model, solution)
    scores = row_scores(beside(influence, rough @ solution.inverse), residuals * weights)
    return stretch_of(scores, block.weights, lags, True)


@compiled
def _serial_covariance(factor: Array, model: Model) -> RobustCovariance:
    terms = model.spread.shape[-1] + 1
    variances = namespace(factor).sum(factor[..., :terms] ** 2, axis=-2).mT
    return RobustCovariance(variances, square_factor(factor[..., terms:]))


def _block_scores(
    block: Block,
    model: Model,
    solution: ExactSolution,
    estimator: SandwichRule,
    heavy: Directions | None,
) -> ExactScores:
    influence, rough, plain, weights = _exact_rows(block, model, solution)
    xp = namespace(rough)
    coordinates = rough @ solution.inverse
    residuals = plain * weights
    if estimator.clusters:
        labels = (block.codes, estimator.clusters)
        terms = [cluster_scores(f(influence), f(residuals), *labels) for f in (xp.positive, xp.abs)]
        totals = sums_by_label(row_weights(block), *labels)
        return ExactScores(
            beside(*terms), cluster_scores(coordinates, residuals, *labels), None, totals
        )

    free = 1 - weights * total(rough * coordinates, -1)
    heavy_residuals = None
    if heavy is not None:
        # Residuals are orthogonal to every direction, so a heavy row's balances all the others'.
        values = block_values(block, model, heavy)[1]
        home = at_home(values)
        heavy_residuals = cross(xp.where(home, 0.0, values), plain * shares(block, model) ** 0.5)
        is_heavy = xp.any(home, axis=-1, keepdims=True)
        residuals = xp.where(is_heavy, 0.0, residuals)
        free = xp.where(is_heavy, 1.0, free)
    residuals = residuals / free**estimator.leverage_power
    factor = square_factor(row_scores(coordinates, residuals))
    return ExactScores(cross(influence * influence, residuals * residuals), factor, heavy_residuals)


def _merge_row_scores(a: ExactScores, b: ExactScores) -> ExactScores:
    factor = square_factor(above(a.coordinates, b.coordinates))
    return ExactScores(a.terms + b.terms, factor, add_all(a.heavy, b.heavy))


def _balanced(totals: Array) -> Array:
    """Scores sum to zero, so a cluster in which most cancels gets its score from the others."""
    xp = namespace(totals)
    order = totals.shape[-1] // 2
    scores = totals[..., :order]
    sizes = totals[..., order:]
    # Two thirds, so that no two clusters can both qualify.
    dominant = 3 * sizes > 2 * total(sizes, -2)
    return xp.where(dominant, -total(xp.where(dominant, 0.0, scores), -2), scores)


@compiled
def _covariance(
    scores: ExactScores, model: Model, estimator: SandwichRule, heavy: Directions | None
) -> RobustCovariance:
    xp = namespace(scores.terms)
    if scores.weights is not None:
        terms = serial_sums(_balanced(scores.terms), scores.weights > 0, estimator.lags)
        coordinates = serial_sums(scores.coordinates, scores.weights > 0, estimator.lags)
        return RobustCovariance(xp.sum(terms * terms, axis=-2).mT, square_factor(coordinates))
    if heavy is None:
        return RobustCovariance(scores.terms, scores.coordinates)
    counted = (heavy.active & ~heavy.is_pivotal).mT
    leak = xp.where(counted, heavy.leak.mT, 1.0)
    residuals = xp.where(counted, scores.heavy, 0.0) / (1 + leak)
    residuals = residuals / (leak / (1 + leak)) ** estimator.leverage_power
    terms = row_scores(at_zero(heavy.terms, heavy.anchor, model).mT, residuals)
    rows = above(scores.coordinates, row_scores(heavy.axes.mT, residuals))
    return RobustCovariance(scores.terms + xp.sum(terms * terms, axis=-2).mT, square_factor(rows))
