"""Exact leave-one-out residuals for a whole ridge path: each residual over one minus its leverage.

Most rows take the leverage from the path's decomposition, in one pass. Where it is near one, as in
every row of wide data, that subtraction would cancel. There both parts are sums over a complete
set of left singular vectors, in which every term of the denominator is positive.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from eigenfit._engine.backend import Array, namespace, to_numpy, tree_map
from eigenfit._engine.linalg.factorisations import graded_svd
from eigenfit._engine.linalg.matrices import (
    above,
    beside,
    count,
    largest,
    ratio,
    with_zero_rows,
)
from eigenfit._engine.primitives.blocks import (
    Block,
    Projection,
    Standardisation,
    add_all,
    row_weights,
)
from eigenfit._engine.primitives.projection import project
from eigenfit._engine.sources import Source
from eigenfit._models.regression.sandwich.plain import HEAVY

from .curves import Curve, FoldErrors
from .folds import Splits
from .paths import Path, response_units
from .ridge_path import Complete, Mirror, Ridges, joint_rows
from .summaries import FoldSummaries, as_triangle
from .training import Training

# With up to this many rows for each column, many are heavy, and all are treated so.
SHORT = 2


def _scores_and_leverages(
    block: Block, path: Path, whole: Training, center: bool
) -> tuple[Array, Array]:
    how = Standardisation(*whole.mean.columns(slice(whole.x.shape[-1])))
    scores = project(block, Projection(how, path.directions))
    inverses = ratio(path.filters, path.lengths)
    shares = row_weights(block) / whole.weight
    return scores, shares * ((scores * scores) @ inverses + float(center))


def centred_y(block: Block, whole: Training) -> Array:
    return Standardisation(*whole.mean.columns(slice(whole.x.shape[-1], None))).apply(block.y)


def _light_residuals(
    block: Block, path: Path, whole: Training, leverages: Array, scores: Array
) -> Iterator[Array]:
    """(rows, some penalties, m)."""
    y = centred_y(block, whole)[:, None, :]
    start = 0
    for fitted in path.fitted(scores):
        start += fitted.shape[-2]
        yield (y - fitted) / (1 - leverages[:, start - fitted.shape[-2] : start, None])


def _joined(parts: list[FoldErrors]) -> FoldErrors:
    """From some penalties at a time."""
    return FoldErrors(*tree_map(above, *(part[:3] for part in parts)), *parts[0][3:])


def _block_errors(
    block: Block, path: Path, whole: Training, unit: Array, center: bool
) -> tuple[FoldErrors, Array]:
    """Also how many leverages are near one."""
    scores, leverages = _scores_and_leverages(block, path, whole, center)
    shares = (row_weights(block) / whole.weight)[..., None]
    residuals = _light_residuals(block, path, whole, leverages, scores)
    parts = [FoldErrors.of((part / unit) ** 2, shares, shares, unit) for part in residuals]
    return _joined(parts), count(leverages > HEAVY)


def _block_residuals(block: Block, path: Path, whole: Training, center: bool) -> Array:
    scores, leverages = _scores_and_leverages(block, path, whole, center)
    xp = namespace(scores)
    residuals = xp.concat([*_light_residuals(block, path, whole, leverages, scores)], axis=1)
    return xp.reshape(residuals, (scores.shape[0], -1))


def _block_largest(block: Block, path: Path, whole: Training, center: bool) -> Array:
    return largest(_scores_and_leverages(block, path, whole, center)[1], -1)


def complete_path(
    source: Source, is_heavy: np.ndarray, whole: Training, ridges: Ridges
) -> tuple[Path, Array, Array]:
    """A path whose fitted values are residuals, the heavy rows' scores, and their shares' roots."""
    if (complete := ridges.complete) is None:
        p = source.columns
        matrix = rows = source.in_memory(np.flatnonzero(is_heavy)).gather(
            joint_rows, whole.mean, whole.weight
        )
        if rows.shape[0] < float(whole.n[0, 0]):
            matrix = above(rows, _standing_for(source, is_heavy, whole))
        mirror = Mirror.of(matrix[:, -1:], ridges.center)
        x = mirror.reflected(matrix[:, :p])
        left, values, _ = graded_svd(with_zero_rows(x.mT, x.shape[0]).mT)
        effects = left.mT @ mirror.reflected(matrix[:, p:-1])
        complete = Complete(mirror.back(left)[: rows.shape[0], :], values, effects, rows[:, -1:])
    vectors, values, effects, roots = complete
    penalties = ridges.penalties / whole.weight
    kept = penalties / (values * values + penalties)
    return Path(vectors, values, kept, effects), vectors, roots


def _heavy_residuals(complete: Path, vectors: Array, roots: Array) -> Iterator[Array]:
    free = (vectors * vectors) @ complete.filters * roots
    start = 0
    for part in complete.fitted(vectors):
        start += part.shape[-2]
        yield part / free[:, start - part.shape[-2] : start, None]


def _standing_for(source: Source, is_heavy: np.ndarray, whole: Training) -> Array:
    """A few rows like those of `joint_rows`, with the same products as all that are not heavy."""
    summaries = FoldSummaries(source, Splits(2 * is_heavy[:, None].astype(np.int32), (1,)), True)
    light = as_triangle(summaries.first_fold.moments)
    x, y = whole.centred(light)
    is_mean = source.backend.arange(x.shape[0])[:, None] == x.shape[0] - 1
    return (
        beside(x, y, source.backend.cast(is_mean, x.dtype)) * (light.weight / whole.weight) ** 0.5
    )


def is_short(source: Source, whole: Training) -> bool:
    return float(whole.n[0, 0]) <= SHORT * (source.columns + 1)


def held_out_residuals(source: Source, whole: Training, ridges: Ridges) -> Iterator[Array]:
    """(n, some penalties, m), for each row as predicted without it."""
    path, _, center, _ = ridges
    backend = source.backend
    source = source.widened()
    xp = backend.xp
    m = source.responses
    n = int(source.rows)
    if is_short(source, whole):
        is_heavy = to_numpy(source.gather(row_weights))[:, 0] > 0
    else:
        is_heavy = to_numpy(source.gather(_block_largest, path, whole, center))[:, 0] > HEAVY
    if not is_heavy.any():
        # Any row may be treated so, and one saves a special case.
        is_heavy[np.argmax(to_numpy(source.gather(row_weights)))] = True
    places = backend.from_numpy(np.maximum(np.cumsum(is_heavy) - 1, 0), backend.arange(0).dtype)
    mask = backend.from_numpy(is_heavy[:, None, None])
    start = 0
    for part in _heavy_residuals(*complete_path(source, is_heavy, whole, ridges)):
        width = part.shape[-2]
        some = path._replace(filters=path.filters[:, start : start + width])
        start = start + width
        light: Any = 0.0
        if not is_short(source, whole):
            light = xp.reshape(source.gather(_block_residuals, some, whole, center), (n, width, m))
        yield xp.where(mask, xp.take(part, places, axis=0), light)


def leave_one_out(source: Source, whole: Training, ridges: Ridges) -> Curve:
    path, _, center, _ = ridges
    source = source.widened()
    unit = response_units(whole)
    if not is_short(source, whole):
        errors, heavy = source.in_blocks_of().reduce(
            _block_errors, add_all, path, whole, unit, center
        )
        if not source.backend.known_any(heavy > 0):
            return Curve.of(errors, unit)
    shares = (source.gather(row_weights) / whole.weight)[..., None]
    parts = held_out_residuals(source, whole, ridges)
    errors = _joined([FoldErrors.of((part / unit) ** 2, shares, shares, unit) for part in parts])
    return Curve.of(errors, unit)
