"""Groups of rows of any sizes as a few batches, each padded to one length."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from eigenfit._engine.backend import Backend, tree_map

from .base import Source, rows_at

# A batch's longest group is at most this many times its shortest, which bounds the padding.
# Where each new shape costs a compilation, fewer batches are worth more of it.
GROWTH = 2
COMPILED_GROWTH = 16


class Bucket(NamedTuple):
    groups: np.ndarray
    rows: np.ndarray
    """The places of each group's rows in order, and then its last one again, (groups, length)."""
    is_real: np.ndarray

    def of(self, source: Source) -> Source:
        """These rows of a source in memory, with no weight in the padding."""
        first, last = self.rows[0, [0, -1]].tolist()
        if self.rows.size == last - first + 1 == self.is_real.sum() and len(self.rows) == 1:
            # Consecutive rows need no copy.
            return replace(
                source, data=tree_map(lambda a: a[None, first : last + 1, :], source.data)
            )
        return self.gathered(source)

    def gathered(self, source: Source) -> Source:
        """The same as a copy. The rows may then be any."""
        backend = source.device
        data = rows_at(source.data, self.rows, backend)
        if self.is_real.all():
            return replace(source, data=data)
        mask = backend.from_numpy(self.is_real[..., None], backend.widest_float)
        weights = mask if data.weights is None else backend.xp.where(mask > 0, data.weights, 0.0)
        return replace(source, data=data._replace(weights=weights))


def in_order_of(codes: np.ndarray, size: int) -> np.ndarray:
    """The stable order of codes from zero to `size` - 1, in linear time."""
    import scipy.sparse

    # Transposing a sparse matrix is a counting sort.
    parts = (np.ones(len(codes), bool), codes, np.arange(len(codes) + 1))
    return np.asarray(scipy.sparse.csr_array(parts, (len(codes), size)).tocsc().indices)


def buckets(
    codes: np.ndarray,
    kinds: np.ndarray,
    backend: Backend,
    min_rows: int = 1,
    max_rows: float = math.inf,
    max_groups: float = math.inf,
    growth: int = GROWTH,
) -> Iterator[Bucket]:
    """For the rows whose code is not negative. `kinds` has a number for each group.

    Only groups of one kind share a bucket, and those of a negative kind are left out. A bucket
    of several groups has at most `max_groups`, and `max_rows` in all.
    """
    order = in_order_of(codes + 1, len(kinds) + 1)
    sizes = np.bincount(codes + 1, None, len(kinds) + 1)
    starts = np.cumsum(sizes)[:-1]
    sizes = sizes[1:]
    growth = COMPILED_GROWTH if backend.compiles else growth
    waiting = (kinds >= 0) & (sizes > 0)
    while waiting.any():
        longest = np.argmax(sizes * waiting)
        length = max(sizes[longest], min_rows)
        fits = (np.maximum(sizes, min_rows) * growth >= length) & (kinds == kinds[longest])
        groups = np.flatnonzero(waiting & fits)
        steps = np.arange(length)
        groups = groups[: max(1, int(min(max_rows / length, max_groups, len(groups))))]
        own = sizes[groups, None]
        yield Bucket(groups, order[starts[groups, None] + np.minimum(steps, own - 1)], steps < own)
        waiting[groups] = False
