"""Exact errors of a whole ridge path when each small group of rows is left out, with no refitting.

The residuals e of a group become (I - H)⁻¹ e without it, where H is its block of the hat matrix.
As in leaving one out, that subtraction would cancel for heavy groups, which take I - H from a
complete set of left singular vectors.
"""

from collections.abc import Iterator

import numpy as np

from eigenfit._engine.backend import Array, backend_of, merge_in_order, namespace, spans, to_numpy
from eigenfit._engine.linalg.factorisations import invert_factor
from eigenfit._engine.linalg.matrices import above, beside, diagonal, largest, norm, ratio, total
from eigenfit._engine.linalg.precision import precision_of
from eigenfit._engine.primitives.blocks import (
    Block,
    Projection,
    Standardisation,
    add_all,
    row_weights,
)
from eigenfit._engine.primitives.projection import project
from eigenfit._engine.sources import Source
from eigenfit._engine.sources.buckets import in_order_of

from .curves import Curve, FoldErrors
from .leave_one_out import centred_y, complete_path, is_short
from .paths import Path, response_units
from .ridge_path import Ridges
from .summaries import BATCH_VALUES
from .training import Training

# A group is heavy if the subtraction would lose more than this share of the digits.
LOST_DIGITS = 1 / 3


def _batches(codes: np.ndarray, width: int) -> Iterator[np.ndarray]:
    """Places in `codes`, (groups, size), for a few groups of one size at a time."""
    sizes = np.bincount(codes)
    order = in_order_of(codes, len(sizes))
    starts = np.cumsum(sizes) - sizes
    for size in np.unique(sizes[sizes > 0]).tolist():
        own = starts[sizes == size]
        for start, stop in spans(len(own), max(1, BATCH_VALUES // (size * size * width))):
            yield order[own[start:stop, None] + np.arange(size)]


def _taken(rows: Array, places: np.ndarray) -> Array:
    backend = backend_of(rows)
    index = backend.from_numpy(places.ravel(), backend.arange(0).dtype)
    return backend.xp.reshape(backend.xp.take(rows, index, axis=0), (*places.shape, -1))


def _blocks(vectors: Array, filters: Array) -> Array:
    """V diag(f) Vᵀ for each group's rows V and each column f: (groups, penalties, size, size)."""
    xp = namespace(vectors)
    groups, size, k = vectors.shape
    pairs = xp.reshape(vectors[:, :, None, :] * vectors[:, None, :, :], (-1, k))
    return xp.moveaxis(xp.reshape(pairs @ filters, (groups, size, size, -1)), -1, 1)


def _fitted(path: Path, vectors: Array) -> Array:
    """(groups, penalties, size, m)."""
    xp = namespace(vectors)
    groups, size, k = vectors.shape
    flat = xp.concat([*path.fitted(xp.reshape(vectors, (-1, k)))], axis=1)
    return xp.moveaxis(xp.reshape(flat, (groups, size, *flat.shape[1:])), 1, 2)


def _errors(free: Array, residuals: Array, roots: Array, unit: Array) -> FoldErrors:
    """From I - H and e, for rows that were multiplied by the `roots` of their shares."""
    backend = backend_of(free)
    sizes = diagonal(free) ** 0.5
    root = invert_factor(backend.cholesky(free / sizes / sizes.mT).mT) / sizes.mT
    held_out = root @ (root.mT @ (residuals / unit))
    shares = total(roots * roots)
    squares = ratio(backend.xp.sum(held_out**2, axis=-2), shares)
    return FoldErrors.of(squares, shares / roots.shape[1], shares, unit)


def _light_rows(block: Block, path: Path, whole: Training) -> Array:
    """The scores, the constant and y, each times the root of the row's share."""
    how = Standardisation(*whole.mean.columns(slice(whole.x.shape[-1])))
    scores = project(block, Projection(how, path.directions))
    roots = (row_weights(block) / whole.weight) ** 0.5
    return beside(scores, block.ones(), centred_y(block, whole)) * roots


def _light_errors(
    source: Source, places: np.ndarray, path: Path, whole: Training, center: bool
) -> tuple[FoldErrors, np.ndarray]:
    """Also which groups are heavy, and so have no part in these errors."""
    backend = source.backend
    k = path.filters.shape[0]
    xp = backend.xp
    rows = source.in_memory(places.ravel()).gather(_light_rows, path, whole)
    rows = xp.reshape(rows, (*places.shape, -1))
    constant = xp.full_like(path.filters[:1, :], float(center))
    inverses = above(ratio(path.filters, path.lengths), constant)
    identity = backend.eye(places.shape[1], rows.dtype)
    least_penalised = _blocks(rows[..., : k + 1], largest(inverses, -1))
    least = backend.eigh(identity - least_penalised)[0][..., :1]
    is_heavy = least < precision_of(rows).eps ** LOST_DIGITS

    rows = xp.where(is_heavy, 0.0, rows)
    free = identity - _blocks(rows[..., : k + 1], inverses)
    residuals = rows[:, None, :, k + 1 :] - _fitted(path, rows[..., :k])
    errors = _errors(free, residuals, rows[..., k : k + 1], response_units(whole))
    return errors, to_numpy(is_heavy)[:, 0, 0]


def _heavy_errors(vectors: Array, roots: Array, complete: Path, unit: Array) -> FoldErrors:
    # I - H is far smaller along the mean of near copies than along their differences. A reflection
    # gives the mean a row of its own, where it keeps its digits, and changes no sum of squares.
    mirror = roots / norm(roots) + backend_of(roots).eye(roots.shape[1], roots.dtype)[:, :1]
    vectors = vectors - mirror * (mirror.mT @ vectors) / mirror[:, :1, :]
    return _errors(_blocks(vectors, complete.filters), _fitted(complete, vectors), roots, unit)


def leave_groups_out(source: Source, codes: np.ndarray, whole: Training, ridges: Ridges) -> Curve:
    """For a source in memory, and a code from zero for each row's group."""
    path, penalties, center, _ = ridges
    source = source.widened()
    unit = response_units(whole)
    is_heavy = to_numpy(source.gather(row_weights))[:, 0] > 0
    residual_width = penalties.shape[1] * unit.shape[1]
    parts = []
    if not is_short(source, whole):
        used = np.flatnonzero(is_heavy)
        for places in _batches(codes[used], max(source.columns, residual_width)):
            errors, left = _light_errors(source, used[places], path, whole, center)
            is_heavy[used[places]] = left[:, None]
            parts.append(errors)
    if is_heavy.any():
        complete, vectors, roots = complete_path(source, is_heavy, whole, ridges)
        parts += [
            _heavy_errors(_taken(vectors, places), _taken(roots, places), complete, unit)
            for places in _batches(codes[is_heavy], max(vectors.shape[1], residual_width))
        ]
    return Curve.of(merge_in_order(add_all, parts), unit)
