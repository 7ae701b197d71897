"""Terms that one row or cluster decides, once the absorbed effects are counted.

One treated firm among firm and year effects is the common case. The year effects spread its
regressor over the other firms, so its leverage among the demeaned columns falls short of one, and
only a fit without that firm shows that nothing else identifies the term.
"""

from collections.abc import Callable, Iterator

import numpy as np

from eigenfit._core.lstsq.fit import Fit
from eigenfit._core.lstsq.model import block_coordinates, model_of
from eigenfit._engine.backend import leaves, to_numpy
from eigenfit._engine.primitives.blocks import row_weights
from eigenfit._engine.sources import Source
from eigenfit._models.regression.sandwich.solve import Robust, Sandwich

# Such a direction has leverage 1 - h, where h is the unit's leverage for the effects that cross
# it. That is at least a half in a balanced design, and above this unless the unit is most of them.
SUSPECT_LEVERAGE = 0.2


def _suspects(coordinates: np.ndarray, labels: np.ndarray) -> Iterator[np.ndarray]:
    """The rows of each unit that holds much of some direction."""
    leverage = np.bincount(np.maximum(labels, 0), np.vecdot(coordinates, coordinates))
    for unit in np.flatnonzero(leverage > SUSPECT_LEVERAGE):
        own = labels == unit
        if np.linalg.norm(coordinates[own], 2) ** 2 > SUSPECT_LEVERAGE:
            yield own


def _unseen(fit: Fit, without: Fit) -> np.ndarray:
    """The projector, in the fit's whitened coordinates, off all that is known `without` a unit."""
    arrays = (without.span.basis, without.span.size, fit.spread, fit.whitener)
    span, size, spread, whitener = (to_numpy(array).astype(np.float64) for array in arrays)
    known = np.linalg.svd((span.T * (size / spread)) @ whitener, full_matrices=False)[2]
    known = known[: int(without.rank[0, 0])]
    return np.pad(np.diag(whitener.any(axis=0)) - known.T @ known, (0, 1))


def with_decided_terms(
    robust: Robust, rows: Source, fit: Fit, kind: Sandwich, refit: Callable[[np.ndarray], Fit]
) -> Robust:
    """`rows` are the demeaned ones, and `refit` makes the whole fit again with other weights."""
    backend = rows.backend
    xp = rows.backend.xp
    if not backend.known_any(robust.leverage > SUSPECT_LEVERAGE):
        return robust
    weights = to_numpy(rows.gather(row_weights))[:, 0].astype(np.float64)
    coordinates = to_numpy(rows.gather(block_coordinates, model_of(fit, False)))
    coordinates = coordinates * (np.sqrt(weights) / float(fit.root_weight[0, 0]))[:, None]
    labels = to_numpy(rows.data.codes) if kind.clusters else np.arange(len(weights))[:, None]
    for bit in range(labels.shape[1].bit_length()):
        for own in _suspects(coordinates, labels[:, 2**bit - 1]):
            if np.count_nonzero(others := np.where(own, 0.0, weights)) < 2:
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
