"""Robust covariances in plain arithmetic, in coordinates where the bread is the identity.

A row's score is its coordinates times its share of the weight times its residual, the last in
units of the residuals' root mean square. The meat is Σ s sᵀ over rows' or clusters' scores s.
"""

from typing import NamedTuple

from .._backend import Array, backend_of, compiled, namespace
from .blocks import Block, add_all, weighted
from .matrices import (
    anywhere,
    at_least,
    at_most,
    count,
    diagonal,
    diagonal_matrix,
    invert_factor,
    largest,
    nonzero,
    norm,
    ratio,
    total,
)
from .plane import Plane, block_coordinates, block_residuals, shares, term_rows, unused_axes
from .precision import Precision, precision_of
from .products import cross
from .refinement import SAFETY

# A row or cluster is heavy above this leverage, where one minus it has lost two digits. The value
# is irrational so that no balanced design falls on it.
HEAVY = 1 - 2**-6.5


class Kind(NamedTuple):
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


def cluster_totals(values: Array, codes: Array, clusters: int) -> Array:
    """Sums of the rows that share a code. The standard has no scatter, so this sorts."""
    backend = backend_of(values)
    xp, (*batch, rows, width) = backend.xp, values.shape
    members = xp.reshape(codes, (-1, rows)).shape[0]
    offsets = backend.arange(members)[:, None] * clusters
    codes = xp.reshape(xp.where(codes < 0, 0, codes), (members, rows))
    codes = xp.reshape(backend.cast(codes, offsets.dtype) + offsets, (-1,))
    order = xp.argsort(codes)
    ordered = xp.take(xp.reshape(values, (-1, width)), order, axis=0)
    running = xp.cumulative_sum(backend.cast(ordered, backend.wide), axis=0, include_initial=True)
    edges = xp.searchsorted(xp.take(codes, order), backend.arange(members * clusters + 1))
    totals = xp.take(running, edges, axis=0)
    return xp.reshape(totals[1:, :] - totals[:-1, :], (*batch, clusters, width))


def row_scores(rows: Array, pulls: Array) -> Array:
    """Each row times its weighted residual for each response: (..., m, n, width)."""
    return rows[..., None, :, :] * pulls.mT[..., None]


def cluster_scores(rows: Array, pulls: Array, codes: Array, clusters: int) -> Array:
    """The same, summed over each cluster: (..., m, G, width)."""
    xp, scores = namespace(rows), rows[..., None, :] * pulls[..., None]
    totals = cluster_totals(xp.reshape(scores, (*scores.shape[:-2], -1)), codes, clusters)
    return xp.moveaxis(xp.reshape(totals, (*totals.shape[:-1], *scores.shape[-2:])), -2, -3)


def _probe(plane: Plane) -> Array:
    backend, unused = backend_of(plane.whitener), unused_axes(plane).mT
    index = backend.cast(backend.arange(unused.shape[-2]), unused.dtype)[:, None]
    return (1 - unused) * (1 + backend.xp.cos(index) / 2)


def block_scores(block: Block, plane: Plane, kind: Kind) -> Scores:
    backend = backend_of(block.x)
    xp, coordinates, share = backend.xp, block_coordinates(block, plane), shares(block, plane)
    residuals = block_residuals(block, plane.coef, plane.x_mean, plane.y_mean)
    pulls = residuals / nonzero(plane.residual_rms) * share
    leverage = share * total(coordinates * coordinates, -1)
    checks = cross(coordinates, xp.concat([share * (coordinates @ _probe(plane)), pulls], axis=-1))
    is_heavy = leverage > HEAVY
    if kind.clusters:
        present = backend.cast(weighted(xp.ones_like(leverage), block.weights) > 0, leverage.dtype)
        units = cluster_totals(
            xp.concat([present, leverage], axis=-1), block.clusters, kind.clusters
        )
        products = cluster_scores(coordinates, pulls, block.clusters, kind.clusters)
    else:
        heavy = backend.cast(is_heavy, leverage.dtype)
        units = total(xp.concat([heavy, heavy * leverage], axis=-1), -2)
        if kind.leverage_power:
            # Rows closer to one than this either fit themselves or are redone exactly.
            usable = 1 - leverage > kind.data.eps**0.5
            free = xp.where(usable, 1 - leverage, 1.0)
            pulls = xp.where(usable, pulls / free**kind.leverage_power, 0.0)
        scores = row_scores(coordinates, pulls)
        products = cross(scores, scores)
    light = largest(xp.where(is_heavy, 0.0, leverage))
    return Scores(products, units, checks[..., 1:], checks[..., :1], light)


def merge_scores(a: Scores, b: Scores) -> Scores:
    return add_all(a, b)._replace(leverage=namespace(a.leverage).maximum(a.leverage, b.leverage))


def meat_of(scores: Scores, kind: Kind) -> Array:
    return cross(scores.products, scores.products) if kind.clusters else scores.products


def square_factor(rows: Array) -> Array:
    """R of the QR decomposition, square even if there are few rows."""
    backend = backend_of(rows)
    *batch, length, width = rows.shape
    if length < width:
        padding = backend.full((*batch, width - length, width), 0.0, rows.dtype)
        rows = backend.xp.concat([rows, padding], axis=-2)
    return backend.qr_factor(rows)


def term_variances(terms: Array, meat: Array) -> Array:
    terms = terms[..., None, :, :]
    return namespace(meat).sum((terms @ meat) * terms, axis=-1).mT


@compiled
def plain_covariance(
    scores: Scores, plane: Plane, kind: Kind, decided: Array, pivotal: Array | None, n: Array
) -> tuple[Covariance, Array]:
    """The covariance from one plain pass, and whether it may miss the contract.

    The terms that are `decided` by one row or cluster, along `pivotal`, will be NaN anyway.
    """
    backend = backend_of(scores.products)
    xp, sums, terms = backend.xp, precision_of(scores.products), term_rows(plane)
    meat = meat_of(scores, kind)
    loudest = largest(diagonal(meat))
    if kind.clusters:
        factor, blurred = square_factor(scores.products), None
        variances = xp.sum((terms[..., None, :, :] @ factor.mT) ** 2, axis=-1).mT
        units = backend.cast(count(scores.units[..., :1] > 0), meat.dtype)
        leverage = at_most(largest(scores.units[..., 1:]), 1.0)
    else:
        variances, units, leverage = term_variances(terms, meat), n, scores.leverage
        # No score lies along these directions, so they get a variance that nothing will read.
        empty = diagonal_matrix(unused_axes(plane))
        empty = empty if pivotal is None else empty + pivotal @ pivotal.mT
        filled = meat + empty[..., None, :, :] * loudest
        factor = backend.cholesky(filled).mT
        factor = xp.where(loudest > 0, factor, 0.0)
        sound = xp.abs(total(factor * factor, -2) - diagonal(filled)) <= sums.eps**0.5 * loudest
        resolved = diagonal(factor) ** 2 * kind.data.variance_error >= sums.gram_noise * loudest
        blurred = anywhere(~(sound & resolved))[..., None, :]

    # First-order errors of each variance, from the whitener, the residuals, and the sums.
    gain = (1 - scores.leverage) ** -kind.leverage_power
    skew = gain * norm(scores.image - _probe(plane))
    lengths, images = (
        norm(terms, -1),
        xp.sqrt(xp.sum((terms[..., None, :, :] @ meat) ** 2, axis=-1)).mT,
    )
    size = 1 + norm(plane.coef * plane.spread.mT / nonzero(plane.residual_rms), -2)
    shift = gain * (norm(scores.gradient, -2) + sums.eps * size)
    shift = shift * lengths * xp.sqrt(1 / units + leverage / terms.shape[-1])
    magnitudes = (xp.abs(terms) @ xp.sqrt(diagonal(meat)[..., 0, :]).mT) ** 2
    errors = 2 * skew * lengths * images + (2 * xp.sqrt(at_least(variances, 0.0)) + shift) * shift
    errors = errors + (
        sums.gram_noise * (xp.sqrt(magnitudes * variances) if kind.clusters else magnitudes)
    )
    misses = ~(errors <= 2 * kind.data.coef_error / SAFETY * variances) & ~decided & (lengths > 0)
    misses = misses if blurred is None else misses | blurred
    return Covariance(variances, factor), anywhere(misses & (plane.residual_rms > 0))


def whitened_coef(plane: Plane) -> Array:
    """The coordinates of the slopes, in units of the residuals' root mean square: (..., q, m)."""
    xp, p = namespace(plane.whitener), plane.whitener.shape[-2]
    unused = diagonal_matrix(unused_axes(plane)[..., :-1])
    q, r = xp.linalg.qr(xp.concat([plane.whitener, unused], axis=-2))
    scaled = ratio(plane.coef * plane.spread.mT, plane.residual_rms)
    effects = invert_factor(r) @ (q[..., :p, :].mT @ scaled)
    return xp.concat([effects, xp.zeros_like(effects[..., :1, :])], axis=-2)


def wald_statistic(factor: Array, effects: Array, constant_axis: Array, plane: Plane) -> Array:
    """For the hypothesis that the fit is constant, or zero if it cannot be: (..., 1, m).

    It is NaN if the covariance is singular.
    """
    xp = namespace(factor)
    axis = xp.concat(
        [constant_axis, xp.full_like(constant_axis[..., :1], float(plane.has_intercept))], axis=-1
    )
    axis = ratio(axis, norm(axis))
    untested = axis.mT @ axis + diagonal_matrix(unused_axes(plane))
    tested = backend_of(factor).eye(axis.shape[-1], axis.dtype) - untested
    size = norm(factor)
    stacked = [factor @ tested[..., None, :, :], size * untested[..., None, :, :]]
    upper = xp.linalg.qr(xp.concat(stacked, axis=-2))[1]
    statistic = total((invert_factor(upper).mT @ (tested @ effects).mT[..., None]) ** 2)
    regular = xp.all(
        xp.abs(diagonal(upper)) > precision_of(upper).gram_noise * size, axis=-1, keepdims=True
    )
    return xp.where(regular, statistic, xp.nan)[..., 0].mT
