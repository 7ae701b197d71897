"""The sums of `_engine/primitives/scores.py`, for one response."""

from typing import Any

import numpy as np

from eigenfit._engine.backend import backend_of
from eigenfit._engine.linalg.matrices import largest
from eigenfit._engine.primitives import scores as standard
from eigenfit._engine.primitives.blocks import Block, Standardisation
from eigenfit._engine.primitives.labels import sums_by_label
from eigenfit._engine.primitives.scores import Scores, Scoring
from eigenfit._engine.primitives.sums import gram_matrix

from .launch import (
    MAX_TILE_COLUMNS,
    PATCH_ORDER,
    Tiling,
    added_parts,
    in_type,
    is_in_doubles,
    is_thin_matrix,
    may_copy,
)
from .projection import example_projection
from .trials import EXAMPLE_LABELS, Form, Trial, powers_of_two, replaces, whole_numbers


def _tile_columns(block: Block, scoring: Scoring) -> int:
    return int(max(block.x.shape[-1] + 1, scoring.images.matrix.shape[-1]))


def _suits(
    block: Block, scoring: Scoring, clusters: int, heavy: float, power: float, _: Any
) -> bool:
    if not is_thin_matrix(block, scoring) or not is_in_doubles(block):
        return False
    fits = _tile_columns(block, scoring) <= MAX_TILE_COLUMNS and block.y.shape[-1] == 1
    return fits and power in (0, 0.5, 1) and may_copy(block)


def _others(
    _: Block, scoring: Scoring, clusters: int, heavy: float, power: float, least: float
) -> tuple[Any, ...]:
    return scoring.images.matrix.shape[-1], min(clusters, 1), power


def _example(block: Block, images: int, has_clusters: int, power: float) -> tuple[Any, ...]:
    """The total weight is such that about half the rows are heavy, and some cannot be used."""
    projection = example_projection(block.x.shape[-1], images)
    coordinates: Any = projection.apply(block.read().x)[:, :-2]
    leverages: Any = block.weights * (coordinates**2).sum(axis=1, keepdims=True)
    root_weight = 2 ** np.ceil(np.log2(np.median(leverages, keepdims=True)) / 2)
    scoring = Scoring(projection, whole_numbers(1, 1), powers_of_two(1, 1), root_weight)
    return block, scoring, has_clusters * EXAMPLE_LABELS, 0.5, power, 0.25


@replaces(standard.score_sums, _suits, Trial(_example, _others, Form(others=(6, 1, 0.0))))
def _score_sums(
    block: Block, scoring: Scoring, clusters: int, heavy: float, power: float, least: float
) -> Scores:
    backend = backend_of(block.x)
    dtype = block.dtype
    (how, matrix, offset), *scales = in_type(scoring, dtype)
    q = matrix.shape[-1] - 2
    tiling = Tiling.of(block, _tile_columns(block, scoring))
    scores = backend.empty((block.x.shape[0], q + 2 * bool(clusters)), dtype)
    checks = backend.empty((tiling.slices, 2, q), dtype)
    tallies = backend.empty((tiling.parts * tiling.groups * PATCH_ORDER, 3), dtype)
    rule = map(float, (heavy, 0 if clusters else power, least))
    tiling.launch("scores", *how, matrix, offset, *scales, *rule, scores, checks, tallies)

    both = added_parts(checks)[0, ...].mT
    if clusters:
        by_cluster = sums_by_label(scores, block.codes, clusters)
        products = by_cluster[:, :q]
        units = by_cluster[:, q:]
    else:
        products = gram_matrix(Block(scores), Standardisation())
        units = added_parts(tallies)[0, :, :2]
    return Scores(products[None, ...], units, both[q:, :], both[:q, :], largest(tallies[:, 2:]))
