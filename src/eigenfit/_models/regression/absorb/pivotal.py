"""Terms that one row or cluster decides, once the absorbed effects are counted.

One treated firm among firm and year effects is the common case. The year effects spread its
regressor over the other firms, so its leverage among the demeaned columns falls short of one, and
only a fit without that firm shows that nothing else identifies the term.
"""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from eigenfit._core.lstsq.fit import Fit
from eigenfit._core.lstsq.model import block_coordinates, model_of
from eigenfit._engine.backend import HOST, leaves, to_numpy
from eigenfit._engine.primitives.blocks import row_weights
from eigenfit._engine.sources import Source
from eigenfit._engine.sources.buckets import buckets
from eigenfit._models.regression.sandwich.solve import Robust, Sandwich

# Such a direction has leverage 1 - h, where h is the unit's leverage for the effects that cross
# it. That is at least a half in a balanced design, and above this unless the unit is most of them.
SUSPECT_LEVERAGE = 0.2
# Over 1 - h that leverage is one, and a unit beyond this is left out of a trial fit.
NEARLY_ALL = 0.9
# The effects explain a contrast of a unit's rows if they leave less than this share of its square.
ABSORBED = 1e-6

# From columns to what the effects leave of them.
Demeaned: TypeAlias = Callable[[np.ndarray], np.ndarray]


def _suspects(
    coordinates: np.ndarray, roots: np.ndarray, labels: np.ndarray, demeaned: Demeaned
) -> Iterator[np.ndarray]:
    """The rows of each unit that holds nearly all that the effects leave it of some direction."""
    labels = np.where(roots > 0, labels, -1)
    leverage = np.bincount(labels + 1, np.vecdot(coordinates, coordinates))[1:]
    sizes = np.where(leverage > SUSPECT_LEVERAGE, np.bincount(labels + 1)[1:], -1)
    width = coordinates.shape[1]
    for bucket in buckets(labels, sizes, HOST, max_rows=width):
        rows = bucket.rows[_largest_square(coordinates[bucket.rows]) > SUSPECT_LEVERAGE]
        # A unit with more rows than x has columns is sooner refitted than measured.
        if 0 < rows.size <= width:
            own = _whiteners(rows, roots, demeaned) @ coordinates[rows]
            rows = rows[_largest_square(own) > NEARLY_ALL]
        yield from rows


def _largest_square(blocks: np.ndarray) -> np.ndarray:
    """Of each one's singular values."""
    short = blocks if blocks.shape[-2] <= blocks.shape[-1] else blocks.mT
    return np.linalg.eigvalsh(short @ short.mT)[:, -1]


def _whiteners(rows: np.ndarray, roots: np.ndarray, demeaned: Demeaned) -> np.ndarray:
    """For each unit, the inverse root of its block of the projector that takes out the effects."""
    places = np.arange(rows.size).reshape(rows.shape)
    indicators = np.zeros((len(roots), rows.size))
    indicators[rows, places] = 1
    blocks = demeaned(indicators)[rows[:, :, None], places[:, None, :]]
    values, vectors = np.linalg.eigh(blocks * roots[rows][:, :, None] / roots[rows][:, None, :])
    return np.asarray(vectors.mT / np.sqrt(np.where(values > ABSORBED, values, np.inf))[..., None])


def _unseen(fit: Fit, without: Fit) -> np.ndarray:
    """The projector, in the fit's whitened coordinates, off all that is known `without` a unit."""
    arrays = (without.span.basis, without.span.size, fit.spread, fit.whitener)
    span, size, spread, whitener = (to_numpy(array).astype(np.float64) for array in arrays)
    known = np.linalg.svd((span.T * (size / spread)) @ whitener, full_matrices=False)[2]
    known = known[: int(without.rank[0, 0])]
    return np.pad(np.diag(whitener.any(axis=0)) - known.T @ known, (0, 1))


def with_decided_terms(
    robust: Robust,
    rows: Source,
    fit: Fit,
    kind: Sandwich,
    demeaned: Demeaned,
    refit: Callable[[np.ndarray], Fit],
) -> Robust:
    """`rows` are the demeaned ones, and `refit` makes the whole fit again with other weights."""
    backend = rows.backend
    xp = rows.backend.xp
    if not backend.known_any(robust.leverage > SUSPECT_LEVERAGE):
        return robust
    weights = to_numpy(rows.gather(row_weights))[:, 0].astype(np.float64)
    coordinates = to_numpy(rows.gather(block_coordinates, model_of(fit, False)))
    roots = np.sqrt(weights) / float(fit.root_weight[0, 0])
    coordinates = coordinates * roots[:, None]
    labels = to_numpy(rows.data.codes) if kind.clusters else np.arange(len(weights))[:, None]
    for bit in range(labels.shape[1].bit_length()):
        for own in _suspects(coordinates, roots, labels[:, 2**bit - 1], demeaned):
            others = weights.copy()
            others[own] = 0
            if np.count_nonzero(others) < 2:
                continue
            without = refit(others)
            if not backend.known_any(without.rank < fit.rank):
                continue
            lost = (fit.identified & ~without.identified).mT
            unseen = backend.from_numpy(_unseen(fit, without), rows.dtype)
            robust = robust._replace(
                stderr=xp.where(lost, xp.nan, robust.stderr),
                wald=xp.full_like(robust.wald, xp.nan),
                decided=robust.decided | lost,
                pivotal=xp.concat([*leaves(robust.pivotal), unseen], axis=-1),
            )
    return robust
