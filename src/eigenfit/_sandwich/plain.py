"""Robust covariances in plain arithmetic, in coordinates where the bread is the identity.

A row's score is its coordinates times its share of the weight times its residual, the last in
units of the residuals' root mean square. The meat is Σ s sᵀ over rows' or clusters' scores s.
"""

from typing import NamedTuple

from .._backend import Array, backend_of, compiled, namespace
from .._linalg.entries import anywhere, at_most, count, largest, nonzero, norm, ratio, root, total
from .._linalg.factorisations import invert_factor, square_factor
from .._linalg.matrices import above, beside, diagonal, diagonal_matrix, with_zero_rows
from .._linalg.precision import Precision, precision_of
from .._linalg.products import cross
from .._lstsq.accuracy import SAFETY
from .._lstsq.model import (
    Model,
    block_coordinates,
    block_residuals,
    shares,
    term_rows,
    unused_axes,
    with_constant,
)
from .._primitives.blocks import Block, Standardisation, add_all, row_weights, scaled_rows
from .._primitives.projection import row_squares
from .._primitives.sums import gram_matrix, sums_by_label

# A row or cluster is heavy above this leverage, where one minus it has lost two digits. The value
# is irrational so that no balanced design falls on it.
HEAVY = 1 - 2**-6.5


class Estimator(NamedTuple):
    leverage_power: float
    """Each residual is divided by this power of one minus its leverage."""
    clusters: int
    """At least the number of clusters, or zero if rows are independent."""
    data: Precision


class Scores(NamedTuple):
    """One pass's sums, with what it takes to judge their accuracy."""

    products: Array
    """The meat, (..., m, q, q), or each cluster's score, (..., m, G, q)."""
    units: Array
    """The number of rows and their summed leverage for each cluster, or for the heavy rows."""
    gradient: Array
    """The sum of the scores, which is the error of the coefficients."""
    image: Array
    """The coordinates' Gram matrix, which should be the identity, times a probe."""
    leverage: Array
    """The largest among the rows that are not heavy."""


class Covariance(NamedTuple):
    """Before the small-sample correction, and in units of the residuals' root mean square."""

    variances: Array
    """Of the terms of `term_rows`, (..., p + 1, m)."""
    factor: Array
    """F with `F.mT @ F` the meat, (..., m, q, q). It keeps directions that the meat rounds away."""


def row_scores(rows: Array, residuals: Array) -> Array:
    """Each row times its weighted residual for each response: (..., m, n, width)."""
    return rows[..., None, :, :] * residuals.mT[..., None]


def cluster_scores(rows: Array, residuals: Array, codes: Array, clusters: int) -> Array:
    """The same, summed over each cluster: (..., m, G, width)."""
    if residuals.shape[-1] == 1:
        return sums_by_label(rows, codes, clusters, residuals)[..., None, :, :]
    xp, scores = namespace(rows), rows[..., None, :] * residuals[..., None]
    totals = sums_by_label(xp.reshape(scores, (*scores.shape[:-2], -1)), codes, clusters)
    return xp.moveaxis(xp.reshape(totals, (*totals.shape[:-1], *scores.shape[-2:])), -2, -3)


def _probe(model: Model) -> Array:
    backend, unused = backend_of(model.whitener), unused_axes(model).mT
    index = backend.cast(backend.arange(unused.shape[-2]), unused.dtype)[:, None]
    return (1 - unused) * (1 + backend.xp.cos(index) / 2)


def block_scores(block: Block, model: Model, estimator: Estimator) -> Scores:
    backend = backend_of(model.spread)
    xp, coordinates, share = backend.xp, block_coordinates(block, model), shares(block, model)
    residuals = block_residuals(block, model.plane) / nonzero(model.residual_rms) * share
    leverage = share * row_squares(coordinates)
    checks = cross(coordinates, beside(share * (coordinates @ _probe(model)), residuals))
    is_heavy = leverage > HEAVY
    if estimator.clusters:
        present = backend.cast(row_weights(block) > 0, leverage.dtype)
        units = sums_by_label(beside(present, leverage), block.clusters, estimator.clusters)
        products = cluster_scores(coordinates, residuals, block.clusters, estimator.clusters)
    else:
        heavy = backend.cast(is_heavy, leverage.dtype)
        units = total(beside(heavy, heavy * leverage), -2)
        if estimator.leverage_power:
            # Rows closer to one than this either fit themselves or are redone exactly.
            usable = 1 - leverage > estimator.data.eps**0.5
            free = xp.where(usable, 1 - leverage, 1.0)
            residuals = xp.where(usable, residuals / free**estimator.leverage_power, 0.0)
        scores = scaled_rows(coordinates[..., None, :, :], residuals.mT[..., None])
        products = gram_matrix(scores, Standardisation())
    light = largest(xp.where(is_heavy, 0.0, leverage))
    return Scores(products, units, checks[..., 1:], checks[..., :1], light)


def merge_scores(a: Scores, b: Scores) -> Scores:
    return add_all(a, b)._replace(leverage=namespace(a.leverage).maximum(a.leverage, b.leverage))


def meat_of(scores: Scores, estimator: Estimator) -> Array:
    return cross(scores.products, scores.products) if estimator.clusters else scores.products


def term_variances(terms: Array, meat: Array) -> Array:
    terms = terms[..., None, :, :]
    return namespace(meat).sum((terms @ meat) * terms, axis=-1).mT


@compiled
def plain_covariance(
    scores: Scores,
    model: Model,
    estimator: Estimator,
    decided: Array,
    pivotal: Array | None,
    n: Array,
) -> tuple[Covariance, Array]:
    """The covariance from one plain pass, and whether it may miss the contract.

    The terms that are `decided` by one row or cluster, along `pivotal`, will be NaN anyway.
    """
    backend = backend_of(scores.products)
    xp, sums, terms = backend.xp, precision_of(scores.products), term_rows(model)
    meat, data = meat_of(scores, estimator), estimator.data
    loudest = largest(diagonal(meat))
    if estimator.clusters:
        factor, unresolved = square_factor(scores.products), None
        variances = xp.sum((terms[..., None, :, :] @ factor.mT) ** 2, axis=-1).mT
        units = backend.cast(count(scores.units[..., :1] > 0), meat.dtype)
        leverage = at_most(largest(scores.units[..., 1:]), 1.0)
    else:
        variances, units, leverage = term_variances(terms, meat), n, scores.leverage
        # No score lies along these directions, so they get a variance that nothing will read.
        empty = diagonal_matrix(unused_axes(model))
        empty = empty if pivotal is None else empty + pivotal @ pivotal.mT
        filled = meat + empty[..., None, :, :] * loudest
        factor = xp.where(loudest > 0, backend.cholesky(filled).mT, 0.0)
        sound = xp.abs(total(factor * factor, -2) - diagonal(filled)) <= sums.eps**0.5 * loudest
        resolved = diagonal(factor) ** 2 * data.variance_error >= sums.gram_noise * loudest
        unresolved = anywhere(~(sound & resolved))[..., None, :]

    # First-order errors of each variance, from the whitener, the residuals, and the sums.
    amplification = (1 - scores.leverage) ** -estimator.leverage_power
    whitening_error = amplification * norm(scores.image - _probe(model))
    lengths, images = norm(terms, -1), norm(terms[..., None, :, :] @ meat, -1)[..., 0].mT
    size = 1 + norm(model.plane.coef * model.spread.mT / nonzero(model.residual_rms), -2)
    shift = amplification * (norm(scores.gradient, -2) + sums.eps * size)
    shift = shift * lengths * xp.sqrt(1 / units + leverage / terms.shape[-1])
    magnitudes = (xp.abs(terms) @ xp.sqrt(diagonal(meat)[..., 0, :]).mT) ** 2
    errors = sums.gram_noise * (root(magnitudes * variances) if estimator.clusters else magnitudes)
    errors = errors + 2 * whitening_error * lengths * images + (2 * root(variances) + shift) * shift
    misses = ~(errors <= 2 * data.coef_error / SAFETY * variances) & ~decided & (lengths > 0)
    misses = misses if unresolved is None else misses | unresolved
    return Covariance(variances, factor), anywhere(misses & (model.residual_rms > 0))


def wald_statistic(factor: Array, effects: Array, constant_axis: Array, model: Model) -> Array:
    """For the hypothesis that the fit is constant, or zero if it cannot be: (..., 1, m).

    It is NaN if the covariance is singular.
    """
    xp = namespace(factor)
    axis = with_constant(constant_axis, model)
    axis = ratio(axis, norm(axis))
    untested = axis.mT @ axis + diagonal_matrix(unused_axes(model))
    tested = backend_of(factor).eye(axis.shape[-1], axis.dtype) - untested
    size = norm(factor)
    upper = square_factor(above(factor @ tested[..., None, :, :], size * untested[..., None, :, :]))
    effects = with_zero_rows(ratio(effects, model.residual_rms), axis.shape[-1])
    statistic = total((invert_factor(upper).mT @ (tested @ effects).mT[..., None]) ** 2)
    regular = count(abs(diagonal(upper)) > precision_of(upper).gram_noise * size) == axis.shape[-1]
    return xp.where(regular, statistic, xp.nan)[..., 0].mT
