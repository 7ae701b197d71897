"""Joining the fits of several batches into one."""

from typing import Any

import numpy as np

from eigenfit._core.lstsq.fit import Fit
from eigenfit._engine.backend import backend_of
from eigenfit._engine.linalg.matrices import with_zero_rows
from eigenfit._models.regression.sandwich.solve import Robust

# The place of each member of a batch, or -1 to discard it, and the batch's fit or errors.
Part = tuple[np.ndarray, Any]


def alike(parts: list[Part]) -> list[Part]:
    """With the same fields in the same shapes, so that they can be joined."""
    keep = all(robust.factor is not None for _, robust in parts)
    width = max(0 if r.pivotal is None else r.pivotal.shape[-1] for _, r in parts)

    def padded(robust: Robust) -> Robust:
        none = robust.stderr[..., :0]
        pivotal = with_zero_rows((none if robust.pivotal is None else robust.pivotal).mT, width).mT
        robust = robust._replace(pivotal=pivotal if width else None)
        return robust if keep else robust._replace(factor=None, shared=None)

    return [(members, padded(robust)) for members, robust in parts]


def with_counts(fit: Fit, samples: np.ndarray, dropped: np.ndarray) -> Fit:
    """With the rows of every member, also of those that could not be fitted."""
    backend = backend_of(fit.ok)
    return fit._replace(
        n_samples=backend.from_numpy(samples, fit.rank.dtype),
        n_dropped=backend.from_numpy(dropped, fit.rank.dtype),
    )
