"""A summary of each fold from one pass, and of each training set by merging the others'.

Subtracting a fold from the total would cancel. So the folds are merged in a tree, and on the way
back down each half is joined to all that lies outside the other: two merges for each fold.

The summaries are sums of products if those may be fine enough, which their user then checks.
Otherwise they are triangular factors, as accurate as a QR decomposition of the rows.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from eigenfit._core.summary.triangle import Triangle, merge_triangles, triangle_of, triangle_of_sums
from eigenfit._engine.backend import (
    backend_of,
    namespace,
    to_numpy,
    tree_map,
)
from eigenfit._engine.linalg.matrices import (
    with_zero_rows,
)
from eigenfit._engine.linalg.precision import widened
from eigenfit._engine.primitives.sums import Sums, merge_sums
from eigenfit._engine.sources import Source
from eigenfit._engine.sources.buckets import buckets

from .folds import Splits
from .training import Training

# Folds are handled together while they hold no more values than this.
BATCH_VALUES = 2**22


class TooCoarseError(Exception):
    """Sums of products will not do for this data."""


class Part(NamedTuple):
    """Some rows."""

    moments: Any
    """Their `Sums` or their `Triangle`."""
    n: int
    """Of those with a weight."""


def _merge(p: int, a: Part | None, b: Part | None) -> Part | None:
    if a is None or b is None:
        return a or b
    if isinstance(a.moments, Triangle):
        return Part(merge_triangles(a.moments, b.moments, p), a.n + b.n)
    return Part(backend_of(a.moments.weight).run(merge_sums, a.moments, b.moments), a.n + b.n)


def _merge_slabs(p: int, a: dict[Any, Any], b: dict[Any, Any]) -> dict[Any, Any]:
    return {key: _merge(p, a.get(key), b.get(key)) for key in a | b}


def _slab_parts(exact: bool, slab: Source) -> dict[tuple[int, int], Part]:
    """For each round and label."""
    labels = to_numpy(slab.data.codes)
    rows = slab.with_data(codes=None).widened()
    parts = {}
    most = max(BATCH_VALUES, slab.device.block_values) / (rows.columns + rows.responses)
    for column, codes in enumerate(labels.T):
        for bucket in buckets(codes, np.zeros(codes.max() + 1, int), slab.backend, max_rows=most):
            moments: Any
            if exact:
                moments, summary = triangle_of(bucket.of(rows))
                tally = summary.sums.tally
                if bucket.rows.shape[1] == 1:
                    moments = moments._replace(factor=moments.factor[:, :0, :])
            else:
                moments = bucket.of(rows).sums(gram=True)
                tally = moments.tally
            for i, count in enumerate(to_numpy(tally)[:, 0, 1].tolist()):
                if count:
                    own = tree_map(lambda array, i=i: array[i, ...], moments)
                    parts[column, int(bucket.groups[i])] = Part(own, count)
            if not exact and slab.backend.known_any(~slab.backend.xp.isfinite(moments.squares)):
                raise TooCoarseError
    return parts


def as_triangle(moments: Sums | Triangle, is_fitted: bool = True) -> Triangle:
    if isinstance(moments, Triangle):
        return moments
    triangle, doubtful = triangle_of_sums(moments, is_fitted)
    if backend_of(doubtful).known_any(doubtful):
        raise TooCoarseError
    return triangle


def _enough(part: Part | None, center: bool) -> Part:
    if part is None or part.n <= center:
        raise ValueError(
            f"A training set has {part.n if part else 0} rows once those of zero weight are "
            f"left out, and needs {1 + center}. Pass more rows, or use more folds."
        )
    return part


def all_rows(source: Source, exact: bool, center: bool = True) -> Training:
    """Without folds. Rows that are not in memory are read once, as one fold."""
    if type(source) is not Source:
        one_fold = Splits.of(np.zeros(int(source.rows), np.int32))
        return FoldSummaries(source, one_fold, exact, center).whole
    moments: Any
    if exact:
        moments, summary = triangle_of(source)
        sums = summary.sums
    else:
        moments = sums = source.widened().sums(gram=True)
    count = sums.tally[..., 1:2]
    part = _enough(Part(moments, int(to_numpy(count).min())), center)
    return Training.of(as_triangle(part.moments), widened(count), source, center)


class _Node(NamedTuple):
    part: Any
    halves: Sequence["_Node"] = ()


class FoldSummaries:
    def __init__(self, source: Source, splits: Splits, exact: bool, center: bool = True) -> None:
        self.source = source
        self.exact = exact
        self.center = center
        p = source.columns
        labelled = source.with_columns(codes=splits.labels)
        parts = labelled.reduce_slabs(partial(_slab_parts, exact), partial(_merge_slabs, p))
        self._merge = partial(_merge, p)
        self._rounds = [
            (
                self._tree([parts[i, j] for j in range(folds) if (i, j) in parts]),
                parts.get((i, folds)),
            )
            for i, folds in enumerate(splits.folds)
        ]
        tree, always = self._rounds[0]
        never = parts.get((0, splits.folds[0] + 1))
        self.first_fold = parts.get((0, 0))
        self.all = self._merge(self._merge(tree.part, always), never)

    def _tree(self, parts: list[Part]) -> _Node:
        if len(parts) < 2:
            return _Node(parts[0] if parts else None)
        halves = self._tree(parts[: len(parts) // 2]), self._tree(parts[len(parts) // 2 :])
        return _Node(self._merge(halves[0].part, halves[1].part), halves)

    def _held_out(self, node: _Node, outside: Part | None) -> Iterator[tuple[Part, Part]]:
        if node.part is not None and not node.halves:
            yield _enough(outside, self.center), node.part
        for own, other in zip(node.halves, reversed(node.halves), strict=True):
            yield from self._held_out(own, self._merge(outside, other.part))

    def _training(self, triangle: Triangle, counts: Any) -> Training:
        backend = self.source.backend
        count = backend.from_numpy(np.array(counts, float)[..., None, None], backend.widest_float)
        return Training.of(triangle, count, self.source, self.center)

    @property
    def whole(self) -> Training:
        part = _enough(self.all, self.center)
        return self._training(as_triangle(part.moments), part.n)

    def batches(self) -> Iterator[tuple[Training, Triangle, np.ndarray]]:
        """Training sets, the folds that they leave out, and those folds' numbers of rows."""
        pairs = (pair for tree, always in self._rounds for pair in self._held_out(tree, always))
        p = self.source.columns
        m = self.source.responses
        size = max(1, int(BATCH_VALUES // (min(self.source.rows, p + 1) * (p + m))))
        while batch := list(islice(pairs, size)):
            rest, folds = zip(*batch, strict=True)
            training = self._training(_stacked(rest, True), [part.n for part in rest])
            yield training, _stacked(folds, False), np.array([part.n for part in folds])


def _stacked(parts: Sequence[Part], is_fitted: bool) -> Triangle:
    moments = [part.moments for part in parts]
    xp = namespace(moments[0].weight)
    if isinstance(moments[0], Triangle):
        rows = max(t.factor.shape[-2] for t in moments)
        moments = [t._replace(factor=with_zero_rows(t.factor, rows)) for t in moments]
    return as_triangle(tree_map(lambda *arrays: xp.stack(arrays), *moments), is_fitted)
