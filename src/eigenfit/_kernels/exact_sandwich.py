"""Robust covariances in double-word arithmetic, for when one plain pass cannot be trusted.

A term's variance is the sum of squares of influence times residual. If some rows are far noisier
than others, an influence that should be zero must be very nearly so, and the quiet rows' residuals
must not carry the rounding of the loud ones. So both come from normal equations that are formed
and solved in twice the precision.
"""

from typing import NamedTuple

from .._backend import Array, backend_of, compiled, namespace, tree_map
from .blocks import Block, weighted
from .matrices import diagonal_matrix, invert_factor, nonzero, power_of_two, ratio, total
from .pairs import (
    Pair,
    add,
    as_pair,
    exact_cross,
    exact_product,
    multiply,
    slice_columns,
    subtract,
    two_sum,
)
from .pivotal import Directions, at_home, at_zero, block_values
from .plane import Plane, shares, term_rows, unused_axes, with_constant
from .products import cross
from .sandwich import Covariance, Kind, cluster_scores, row_scores, square_factor

# Exact slices in a product: enough for all the bits of a double word.
DEPTH = 3
# A Newton step gains -log10(eps·κ) digits, so these reach double words within the contract.
NEWTON_STEPS = 4


class Solution(NamedTuple):
    columns: Pair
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


def _units(plane: Plane) -> tuple[Array, Array, Array]:
    """Powers of two, which round nothing, for x, y and the root of the weights."""
    sizes = (plane.spread, nonzero(plane.residual_rms), plane.root_weight)
    x, y, root_weight = (1 / power_of_two(size) for size in sizes)
    return x, y, root_weight


def _beside(*pairs: Pair) -> Pair:
    xp = namespace(pairs[0].high)
    return tree_map(lambda *parts: xp.concat(parts, axis=-1), *pairs)


def _rows(block: Block, plane: Plane) -> tuple[Pair, Pair, Array]:
    """x with its constant, y, and the weights: shifted and scaled without rounding."""
    xp, (x_unit, y_unit, weight_unit) = namespace(block.x), _units(plane)
    x = two_sum(block.x, -plane.x_mean.high).scaled(x_unit)
    x = Pair(
        with_constant(x.high, plane), xp.concat([x.low, xp.zeros_like(x.low[..., :1])], axis=-1)
    )
    y = two_sum(block.y, -plane.y_mean.high).scaled(y_unit)
    weights = weighted(weight_unit, block.weights) * weight_unit
    # A dropped row lies far from the shift, and would set the scale of the slices.
    x, y = tree_map(lambda part: xp.where(weights > 0, part, 0.0), (x, y))
    return x, y, weights


def block_equations(block: Block, plane: Plane) -> Pair:
    """Xᵀ W [X, y]."""
    x, y, weights = _rows(block, plane)
    joint, sliced = _beside(x, y), slice_columns(x, DEPTH)
    joint = joint.scaled(weights) if block.weights is None else multiply(joint, weights)
    return exact_cross(sliced.slices, slice_columns(joint, DEPTH)).scaled(sliced.scale.mT)


@compiled
def solve_equations(equations: Pair, plane: Plane) -> Solution:
    backend = backend_of(plane.whitener)
    xp, order, x_unit = backend.xp, equations.high.shape[-2], _units(plane)[0]
    gram = slice_columns(tree_map(lambda a: a[..., :order], equations), DEPTH)
    rescale = with_constant(x_unit * plane.spread, plane)
    basis = ratio(term_rows(plane, plane.x_mean.high), rescale.mT)
    transposed = slice_columns(as_pair(basis.mT), DEPTH)
    small = exact_product(transposed, exact_product(gram, as_pair(basis))).high
    root = invert_factor(backend.cholesky(small + diagonal_matrix(unused_axes(plane))).mT)
    inverse = root @ root.mT

    # A slope's column picks out its coefficient, and the intercept's is the row where x is zero.
    origin = with_constant(-plane.x_mean.high * x_unit, plane).mT
    terms = as_pair(xp.concat([diagonal_matrix(rescale)[..., :-1], origin], axis=-1))
    right = _beside(terms, tree_map(lambda a: a[..., order:], equations))
    solved = as_pair(xp.zeros_like(right.high))
    for _ in range(NEWTON_STEPS):
        residual = subtract(right, exact_product(gram, solved)).high
        solved = add(solved, as_pair(basis @ (inverse @ (basis.mT @ residual))))
    influence = tree_map(lambda a: a[..., :order], solved)
    coef = tree_map(lambda a: a[..., order:], solved)
    return Solution(_beside(influence, as_pair(basis), coef), inverse)


def block_exact_scores(
    block: Block, plane: Plane, solution: Solution, kind: Kind, heavy: Directions | None
) -> ExactScores:
    xp, (x, y, weights) = namespace(block.x), _rows(block, plane)
    order, end = x.high.shape[-1], x.high.shape[-1] + solution.inverse.shape[-1]
    products = exact_product(slice_columns(x, DEPTH), solution.columns)
    influence, rough = products.high[..., :order], products.high[..., order:end]
    coordinates = rough @ solution.inverse
    residuals = subtract(y, tree_map(lambda a: a[..., end:], products)).high
    residuals = residuals / (nonzero(plane.residual_rms) * _units(plane)[1])
    pulls = residuals * weights
    if kind.clusters:
        labels = (block.clusters, kind.clusters)
        terms = [cluster_scores(f(influence), f(pulls), *labels) for f in (xp.positive, xp.abs)]
        return ExactScores(
            xp.concat(terms, axis=-1), cluster_scores(coordinates, pulls, *labels), None
        )

    free, heavy_residuals = 1 - weights * total(rough * coordinates, -1), None
    if heavy is not None:
        # Residuals are orthogonal to every direction, so a heavy row's balances all the others'.
        values = block_values(block, plane, heavy)[1]
        home = at_home(values)
        heavy_residuals = cross(
            xp.where(home, 0.0, values), residuals * shares(block, plane) ** 0.5
        )
        is_heavy = xp.any(home, axis=-1, keepdims=True)
        pulls, free = xp.where(is_heavy, 0.0, pulls), xp.where(is_heavy, 1.0, free)
    pulls = pulls / free**kind.leverage_power
    factor = square_factor(row_scores(coordinates, pulls))
    return ExactScores(cross(influence * influence, pulls * pulls), factor, heavy_residuals)


def merge_row_scores(a: ExactScores, b: ExactScores) -> ExactScores:
    factor = square_factor(namespace(a.terms).concat([a.coordinates, b.coordinates], axis=-2))
    return ExactScores(a.terms + b.terms, factor, None if a.heavy is None else a.heavy + b.heavy)


def _balanced(totals: Array) -> Array:
    """Scores sum to zero, so a cluster in which most cancels gets its score from the others."""
    xp, order = namespace(totals), totals.shape[-1] // 2
    scores, sizes = totals[..., :order], totals[..., order:]
    # Two thirds, so that no two clusters can both qualify.
    dominant = 3 * sizes > 2 * total(sizes, -2)
    return xp.where(dominant, -total(xp.where(dominant, 0.0, scores), -2), scores)


@compiled
def exact_covariance(
    scores: ExactScores, plane: Plane, kind: Kind, heavy: Directions | None
) -> Covariance:
    xp = namespace(scores.terms)
    if kind.clusters:
        return Covariance(
            xp.sum(_balanced(scores.terms) ** 2, axis=-2).mT, square_factor(scores.coordinates)
        )
    if heavy is None:
        return Covariance(scores.terms, scores.coordinates)
    counted = (heavy.active & ~heavy.is_pivotal).mT
    leak = xp.where(counted, heavy.leak.mT, 1.0)
    pulls = (
        xp.where(counted, scores.heavy, 0.0)
        / (1 + leak)
        / (leak / (1 + leak)) ** kind.leverage_power
    )
    terms = row_scores(at_zero(heavy.terms, heavy.anchor, plane).mT, pulls)
    rows = xp.concat([scores.coordinates, row_scores(heavy.axes.mT, pulls)], axis=-2)
    return Covariance(scores.terms + xp.sum(terms * terms, axis=-2).mT, square_factor(rows))
