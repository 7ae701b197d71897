"""Sums over the rows' scores: their coordinates times their weighted residuals."""

from typing import NamedTuple

from eigenfit._engine.backend import Array, backend_of, namespace, primitive
from eigenfit._engine.linalg.matrices import above, beside, largest, total
from eigenfit._engine.linalg.products import cross

from .blocks import Block, Projection, Standardisation, add_all, row_weights, scaled_rows, times
from .labels import sums_by_label
from .projection import project, row_squares
from .sums import gram_matrix


class Scoring(NamedTuple):
    """How rows become scores."""

    images: Projection
    """From x to q coordinates, their product with a probe, and the fit of each response."""
    y_shift: Array
    y_scale: Array
    """A residual is `(y - y_shift - fit) / y_scale`."""
    root_weight: Array
    """A row's share is its weight over the square of this."""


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


def cluster_scores(rows: Array, residuals: Array, codes: Array, clusters: int) -> Array:
    """Each row times its weighted residuals, summed over each cluster: (..., m, G, width)."""
    xp = namespace(rows)
    scores = rows[..., None, :] * residuals[..., None]
    totals = sums_by_label(xp.reshape(scores, (*scores.shape[:-2], -1)), codes, clusters)
    return xp.moveaxis(xp.reshape(totals, (*totals.shape[:-1], *scores.shape[-2:])), -2, -3)


def scored_rows(block: Block, scoring: Scoring) -> tuple[Array, Array, Array, Array]:
    """For each row: its coordinates, their product with the probe, its share and its residuals.

    The residuals are multiplied by the share.
    """
    image = project(block, scoring.images)
    q = image.shape[-1] - 1 - block.y.shape[-1]
    share = times(1 / scoring.root_weight, block.weights) / scoring.root_weight
    residuals = ((block.y - scoring.y_shift) - image[..., q + 1 :]) / scoring.y_scale * share
    return image[..., :q], image[..., q : q + 1], share, residuals


@primitive
def score_sums(
    block: Block, scoring: Scoring, clusters: int, heavy: float, power: float, least: float
) -> Scores:
    """By cluster if there are `clusters`. A row is `heavy` above that leverage h.

    Each residual is divided by this `power` of 1 - h, and left out if 1 - h is under `least`.
    """
    block = block.read()
    backend = backend_of(scoring.y_shift)
    xp = backend.xp
    coordinates, probed, share, residuals = scored_rows(block, scoring)
    leverage = share * row_squares(coordinates)
    checks = cross(above((share * probed).mT, residuals.mT).mT, coordinates).mT
    is_heavy = leverage > heavy
    if clusters:
        present = backend.cast(row_weights(block) > 0, leverage.dtype)
        units = sums_by_label(beside(present, leverage), block.codes, clusters)
        products = cluster_scores(coordinates, residuals, block.codes, clusters)
    else:
        counted = backend.cast(is_heavy, leverage.dtype)
        units = beside(total(counted), total(counted * leverage))
        if power:
            usable = 1 - leverage > least
            free = xp.where(usable, 1 - leverage, 1.0)
            residuals = xp.where(usable, residuals / free**power, 0.0)
        scores = scaled_rows(coordinates[..., None, :, :], residuals.mT[..., None])
        products = gram_matrix(scores, Standardisation())
    light = largest(xp.where(is_heavy, 0.0, leverage))
    return Scores(products, units, checks[..., 1:], checks[..., :1], light)


def merge_scores(a: Scores, b: Scores) -> Scores:
    return add_all(a, b)._replace(leverage=namespace(a.leverage).maximum(a.leverage, b.leverage))
