"""Robust covariances in plain arithmetic, in coordinates where the bread is the identity.

A row's score is its coordinates times its share of the weight times its residual, the last in
units of the residuals' root mean square. The meat is Σ s sᵀ over rows' or clusters' scores s.
"""

from typing import NamedTuple

import numpy as np

from eigenfit._core.lstsq.accuracy import SAFETY
from eigenfit._core.lstsq.model import (
    Model,
    coordinate_map,
    term_rows,
    unused_axes,
)
from eigenfit._engine.backend import Array, backend_of, compiled, namespace, tree_map
from eigenfit._engine.linalg.factorisations import square_factor, svd
from eigenfit._engine.linalg.matrices import (
    anywhere,
    at_most,
    beside,
    count,
    diagonal,
    diagonal_matrix,
    largest,
    nonzero,
    norm,
    ratio,
    root,
    total,
)
from eigenfit._engine.linalg.precision import Precision, precision_of
from eigenfit._engine.linalg.products import cross
from eigenfit._engine.primitives.blocks import Block, Projection
from eigenfit._engine.primitives.scores import Scores, Scoring, scored_rows

from .serial import Stretch, stretch_of

# A row or cluster is heavy above this leverage, where one minus it has lost two digits. The value
# is irrational so that no balanced design falls on it.
HEAVY = 1 - 2**-6.5


class SandwichRule(NamedTuple):
    leverage_power: float
    """Each residual is divided by this power of one minus its leverage."""
    clusters: int
    """At least the number of clusters, or zero if rows are independent."""
    data: Precision
    lags: int = 0
    """Over which errors may be correlated: in rows, or in clusters, which are then times."""


class RobustCovariance(NamedTuple):
    """Before the small-sample correction, and in units of the residuals' root mean square."""

    variances: Array
    """Of the terms of `term_rows`, (..., p + 1, m)."""
    factor: Array
    """F with `F.mT @ F` the meat, (..., m, q, q). It keeps directions that the meat rounds away."""


def row_scores(rows: Array, residuals: Array) -> Array:
    """Each row times its weighted residual for each response: (..., m, n, width)."""
    return rows[..., None, :, :] * residuals.mT[..., None]


def _probe(unused: Array) -> Array:
    """A column with unequal entries, and zeros along the `unused` axes."""
    order = unused.shape[-1]
    entries = backend_of(unused).from_numpy(1 + np.cos(np.arange(order)) / 2, unused.dtype)
    return ((1 - unused) * entries).mT


@compiled
def scoring_of(model: Model) -> Scoring:
    """One projection gives the rows' coordinates, those times the probe, and the fit."""
    plane = model.plane
    probe = _probe(unused_axes(model))
    axes = coordinate_map(model).folded()
    fitted = plane.prediction()._replace(offset=plane.y_mean.low).folded()
    assert axes.offset is not None and fitted.offset is not None
    matrix = beside(axes.matrix, axes.matrix @ probe, fitted.matrix)
    images = Projection(axes.how, matrix, beside(axes.offset, axes.offset @ probe, fitted.offset))
    return Scoring(images, plane.y_mean.high, nonzero(model.residual_rms), model.root_weight)


@compiled
def corrected(scoring: Scoring, gradient: Array) -> Scoring:
    """The same after a step of refinement, from the `gradient` that a pass with it measured."""
    how, matrix, offset = scoring.images
    q = gradient.shape[-2]
    step = gradient * scoring.y_scale

    def stepped(images: Array) -> Array:
        return beside(images[..., : q + 1], images[..., q + 1 :] + images[..., :q] @ step)

    return scoring._replace(images=Projection(how, *tree_map(stepped, (matrix, offset))))


def block_stretch(block: Block, scoring: Scoring, lags: int) -> Stretch:
    coordinates, _, _, residuals = scored_rows(block, scoring)
    return stretch_of(row_scores(coordinates, residuals), block.weights, lags, False)


def meat_of(scores: Scores, estimator: SandwichRule) -> Array:
    return cross(scores.products, scores.products) if estimator.clusters else scores.products


def term_variances(terms: Array, meat: Array) -> Array:
    terms = terms[..., None, :, :]
    return namespace(meat).sum((terms @ meat) * terms, axis=-1).mT


def _beyond_contract(model: Model, data: Precision) -> Array:
    """The error of QR in the widest float, where the contract asks no more; and elsewhere zero."""
    xp = namespace(model.whitener)
    values = svd(model.whitener)[1]
    condition = ratio(values[..., :1, :], values[..., -1:, :])
    is_beyond = (count(unused_axes(model)[..., :-1] > 0) == 0) & (condition > data.stderr_condition)
    return xp.where(is_beyond, precision_of(values).gram_noise * condition, 0.0)


@compiled
def plain_covariance(
    scores: Scores,
    model: Model,
    estimator: SandwichRule,
    decided: Array,
    pivotal: Array | None,
    outlying: Array,
    n: Array,
) -> tuple[RobustCovariance, Array]:
    """The covariance from one plain pass, and whether it may miss the contract.

    The terms that are `decided` by one row or cluster, along `pivotal`, will be NaN anyway. A
    problem is `outlying` if it has a heavy one that decides nothing.
    """
    backend = backend_of(scores.products)
    xp = backend.xp
    sums = precision_of(scores.products)
    terms = term_rows(model)
    unused = unused_axes(model)
    meat = meat_of(scores, estimator)
    data = estimator.data
    loudest = largest(diagonal(meat))
    if estimator.clusters:
        factor = square_factor(scores.products)
        unresolved = None
        variances = xp.sum((terms[..., None, :, :] @ factor.mT) ** 2, axis=-1).mT
        units = backend.cast(count(scores.units[..., :1] > 0), meat.dtype)
        leverage = at_most(largest(scores.units[..., 1:]), 1.0)
    else:
        variances = term_variances(terms, meat)
        units = n
        leverage = scores.leverage
        # No score lies along these directions, so they get a variance that nothing will read.
        empty = diagonal_matrix(unused)
        empty = empty if pivotal is None else empty + pivotal @ pivotal.mT
        filled = meat + empty[..., None, :, :] * loudest
        factor = xp.where(loudest > 0, backend.cholesky(filled).mT, 0.0)
        sound = xp.abs(total(factor * factor, -2) - diagonal(filled)) <= sums.eps**0.5 * loudest
        resolved = diagonal(factor) ** 2 * data.variance_error >= sums.gram_noise * loudest
        unresolved = anywhere(~(sound & resolved))[..., None, :]

    # First-order errors of each variance, from the whitener, the residuals, and the sums.
    amplification = (1 - scores.leverage) ** -estimator.leverage_power
    whitening_error = amplification * norm(scores.image - _probe(unused))
    lengths = norm(terms, -1)
    images = norm(terms[..., None, :, :] @ meat, -1)[..., 0].mT
    size = 1 + norm(model.plane.coef * model.spread.mT / nonzero(model.residual_rms), -2)
    shift = amplification * (norm(scores.gradient, -2) + sums.eps * size)
    # A row's leverage is usually spread over all the terms, but a heavy row's may lie along one.
    share = xp.where(outlying[..., None, None], 1.0, leverage / terms.shape[-1])
    shift = shift * lengths * xp.sqrt((1 + estimator.lags) * (1 / units + share))
    magnitudes = (xp.abs(terms) @ xp.sqrt(diagonal(meat)[..., 0, :]).mT) ** 2
    errors = sums.gram_noise * (root(magnitudes * variances) if estimator.clusters else magnitudes)
    errors = errors + 2 * whitening_error * lengths * images + (2 * root(variances) + shift) * shift
    misses = ~(errors <= 2 * data.coef_error / SAFETY * variances) & ~decided & (lengths > 0)
    if backend.known_any(misses):
        # The rows of a cluster add up QR's rounding as they do ours.
        allowed = _beyond_contract(model, data) * xp.sqrt(n / units)
        misses = misses & ~(errors <= 2 * allowed / SAFETY * variances)
    misses = misses if unresolved is None else misses | unresolved
    if estimator.leverage_power:
        # One minus a heavy row's leverage has lost its digits.
        misses = misses | outlying[..., None, None]
    return RobustCovariance(variances, factor), anywhere(misses & (model.residual_rms > 0))
