"""What the factors' codes alone decide: singletons, connected sets, and a bound on the parameters.

The levels of two factors are the nodes of a graph, and each row is an edge between them.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from eigenfit._engine.sources.nesting import partners_of

# This many edges for each node connect a random graph, so the rest need only be checked.
SAMPLED_EDGES = 8


def without_singletons(
    codes: Sequence[np.ndarray], sizes: Sequence[int], kept: np.ndarray
) -> np.ndarray:
    """`kept`, less each row that is alone in a level, and those that are alone once it has gone."""
    rows = None if kept.all() else np.flatnonzero(kept)
    own = [column if rows is None else column[rows] for column in codes]
    counts = [np.bincount(column, minlength=size) for column, size in zip(own, sizes, strict=True)]
    suspects = [np.flatnonzero(count == 1) for count in counts]
    if not any(map(len, suspects)):
        return kept
    # The numbers of a level's rows, combined by exclusive or, name the last one without a search.
    marks = [np.zeros(size, np.intp) for size in sizes]
    for mark, column in zip(marks, own, strict=True):
        np.bitwise_xor.at(mark, column, np.flatnonzero(kept))
    kept = kept.copy()
    while any(map(len, suspects)):
        lone = (m[s[c[s] == 1]] for m, s, c in zip(marks, suspects, counts, strict=True))
        gone = np.unique(np.concatenate([*lone]))
        kept[gone] = False
        suspects = [column[gone] for column in codes]
        for mark, levels, count in zip(marks, suspects, counts, strict=True):
            np.subtract.at(count, levels, 1)
            np.bitwise_xor.at(mark, levels, gone)
    return kept


def sets_of(start: np.ndarray, end: np.ndarray, nodes: int) -> np.ndarray:
    edges = scipy.sparse.coo_array((np.ones(len(start), bool), (start, end)), (nodes, nodes))
    return np.asarray(connected_components(edges, directed=False)[1])


def _connected_sets(
    a: np.ndarray, a_size: int, b: np.ndarray, b_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The set of each level of both. One of a's joins all the levels of b that it meets."""
    partners = partners_of(a, a_size, b)
    ends = partners.take(a)
    sample = np.random.default_rng(0).integers(len(a), size=min(SAMPLED_EDGES * b_size, len(a)))
    sets = sets_of(b[sample], ends[sample], b_size)
    if sets.any():
        start = sets.take(b)
        end = sets.take(ends)
        sets = sets_of(start[start != end], end[start != end], b_size)[sets]
    return sets[partners], sets


class Graph(NamedTuple):
    """The rows that are used. The levels of all the factors are stacked in one table."""

    codes: Sequence[np.ndarray]
    sizes: Sequence[int]
    weights: np.ndarray | None
    totals: list[np.ndarray]
    """Each level's weight."""
    sets: dict[tuple[int, int], np.ndarray]
    """For factors f and g: the connected set of each level of f, in the graph of the two."""

    @classmethod
    def of(
        cls, codes: Sequence[np.ndarray], sizes: Sequence[int], weights: np.ndarray | None
    ) -> Self:
        if weights is not None and not weights.all():
            used = np.flatnonzero(weights)
            codes = [column[used] for column in codes]
            weights = weights[used]
        both = zip(codes, sizes, strict=True)
        totals = [np.bincount(column, weights, size).astype(float) for column, size in both]
        graph = cls(codes, sizes, weights, totals, {})
        for f, g in combinations(graph.order, 2):
            found = _connected_sets(codes[f], sizes[f], codes[g], sizes[g])
            graph.sets[f, g], graph.sets[g, f] = found
        return graph

    @property
    def order(self) -> list[int]:
        """The factors from most levels to fewest."""
        return sorted(range(len(self.sizes)), key=lambda f: -self.sizes[f])

    def rows_of(self, factor: int) -> slice:
        """Its place in the table."""
        return slice(sum(self.sizes[:factor]), sum(self.sizes[: factor + 1]))

    def count_sets(self, f: int, g: int) -> int:
        return int(np.count_nonzero(np.bincount(self.sets[f, g][self.totals[f] > 0])))

    def most_parameters(self, factors: Sequence[int]) -> int:
        """At least the rank of these factors' indicators and a constant; exactly that for two.

        Each connected set makes one indicator redundant. A further factor is credited with the
        sets of its best pairing with a larger one (Correia 2016).
        """
        order = [f for f in self.order if f in factors]
        shared = (max(self.count_sets(f, g) for g in order[:i]) for i, f in enumerate(order) if i)
        return max(1, sum(int(np.count_nonzero(self.totals[f])) for f in order) - sum(shared))

    def normalise(self, table: np.ndarray) -> None:
        """Move the mean of each factor's effects, within each set, to that of its best pairing."""
        order = self.order
        for i in reversed(range(1, len(order))):
            f = order[i]
            g = max(order[:i], key=lambda g: self.count_sets(f, g))
            sets = self.sets[f, g]
            size = self.sizes[f]
            weights = np.bincount(sets, self.totals[f], size)
            shares = self.totals[f] / np.where(weights > 0, weights, 1.0)[sets]
            averaging = scipy.sparse.csc_array((shares, sets, np.arange(size + 1)), (size, size))
            means = averaging @ table[self.rows_of(f)]
            table[self.rows_of(f)] -= means[sets]
            table[self.rows_of(g)] += means.take(self.sets[g, f], axis=0)

    def links(self) -> np.ndarray | None:
        """`sets` as a table, with a column for each other factor; `None` if all is connected."""
        if all(self.count_sets(*pair) == 1 for pair in self.sets):
            return None
        table = np.zeros((sum(self.sizes), len(self.sizes)), np.int32)
        for (f, g), sets in self.sets.items():
            table[self.rows_of(f), g] = sets
        return table
