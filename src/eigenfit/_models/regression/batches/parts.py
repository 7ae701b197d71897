"""Joining the fits of several batches into one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from eigenfit._core.lstsq.fit import Fit
from eigenfit._engine.backend import Array, Backend, T, backend_of, namespace, tree_map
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


def _blank(member: Array) -> Array:
    xp = namespace(member)
    is_float = xp.isdtype(member.dtype, "real floating")
    return xp.full_like(member, xp.nan) if is_float else xp.zeros_like(member)


def assembled(parts: Sequence[tuple[np.ndarray, T]], groups: int, backend: Backend) -> T:
    """One batch from parts that each say which group their members are. Any other is blank."""
    members = np.concatenate([members for members, _ in parts])
    places = np.full(groups + 1, len(members))
    places[members] = np.arange(len(members))
    xp = backend.xp
    index = backend.from_numpy(places[:-1], backend.arange(0).dtype)

    def join(first: Array, *others: Array) -> Array:
        pieces = [first, *(backend.cast(a, first.dtype) for a in others), _blank(first[:1, ...])]
        return xp.take(xp.concat(pieces, axis=0), index, axis=0)

    return tree_map(join, *(part for _, part in parts))


def with_counts(fit: Fit, samples: np.ndarray, dropped: np.ndarray) -> Fit:
    """With the rows of every member, also of those that could not be fitted."""
    backend = backend_of(fit.ok)
    return fit._replace(
        n_samples=backend.from_numpy(samples, fit.rank.dtype),
        n_dropped=backend.from_numpy(dropped, fit.rank.dtype),
    )
