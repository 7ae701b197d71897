"""The rank of three or more factors' indicators, which connected sets alone can only bound.

Effects that add up to zero in every row are redundant. Subtracting from each row one that shares
its level of the largest factor leaves equations among the other factors' effects. An equation that
involves one factor alone says that two of its effects are equal, so those levels are merged.
Usually that settles every equation. What remains is a small matrix of integers.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse

from .graph import SAMPLED_EDGES, Graph, partners_of, sets_of

# A matrix of this order is factored in about a second. Beyond it the bound is kept.
MAX_UNSETTLED_LEVELS = 5000
# Merging only shortens that matrix, so it may stop early. Few designs need more than three rounds.
MAX_ROUNDS = 16
# With a unit diagonal, a null pivot is under a rounding for each level. The least real one is that
# of a long chain of levels that each hold many rows, which is still far above this.
NULL_PIVOT = 1e-11


class Parameters(NamedTuple):
    number: int
    is_exact: bool
    """If not, it is an upper bound."""
    redundancy: np.ndarray | None = None
    """If the connected sets miss some: random effects of the levels that cancel in each row."""


def count_parameters(graph: Graph, factors: Sequence[int]) -> Parameters:
    """The rank of these factors' indicators and a constant."""
    bound = graph.most_parameters(factors)
    if len(factors) < 3:
        return Parameters(bound, True)
    first, *others = (f for f in graph.order if f in factors)
    *starts, size = accumulate((graph.sizes[f] for f in others), initial=0)
    levels = np.stack([graph.codes[f] + np.int32(s) for f, s in zip(others, starts, strict=True)])
    examples = partners_of(graph.codes[first], graph.sizes[first], np.arange(levels.shape[1]))
    example_levels = levels[:, examples]

    classes, plus, minus = _merged(levels, example_levels.take(graph.codes[first], axis=1), size)
    unsettled, places = np.unique(np.stack([plus, minus]), return_inverse=True)
    if len(unsettled) > MAX_UNSETTLED_LEVELS:
        return Parameters(bound, False)
    effects = np.random.default_rng(0).standard_normal(classes.max() + 1)
    rank, effects[unsettled] = _solved(places[0], places[1], effects[unsettled])
    number = int(np.count_nonzero(graph.totals[first])) + size - len(effects) + rank
    if number == bound:
        return Parameters(number, True)

    redundancy, effects = np.zeros(sum(graph.sizes)), effects[classes]
    redundancy[np.r_[(*map(graph.rows_of, others),)]] = effects
    redundancy[graph.rows_of(first)] = -effects[example_levels].sum(axis=0)
    return Parameters(number, True, redundancy)


def _merged(
    plus: np.ndarray, minus: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The class of each level, and the equations that are left, in terms of those classes.

    Each column says that the effects of the levels in `plus` add up to those in `minus`.
    """
    classes = np.arange(size)
    for _ in range(MAX_ROUNDS):
        differences = np.sum(plus != minus, axis=0, dtype=np.int16)
        if not len(simple := np.flatnonzero(differences == 1)):
            break
        simple = simple[:: max(1, len(simple) // (SAMPLED_EDGES * size))]
        sets = sets_of(plus[:, simple].ravel(), minus[:, simple].ravel(), classes.max() + 1)
        classes = sets[classes]
        unsettled = np.flatnonzero(differences)
        plus, minus = (sets.take(side.take(unsettled, axis=1)) for side in (plus, minus))
    is_unsettled = np.any(plus != minus, axis=0)
    return classes, plus[:, is_unsettled], minus[:, is_unsettled]


def _solved(plus: np.ndarray, minus: np.ndarray, free: np.ndarray) -> tuple[int, np.ndarray]:
    """The rank of such equations, and a solution that takes what it can from `free`."""
    if not len(free):
        return 0, free
    columns = np.concatenate([plus, minus]).T
    signs = np.tile(np.repeat([1.0, -1.0], len(plus)), len(columns))
    starts = np.arange(len(columns) + 1) * columns.shape[1]
    equations = scipy.sparse.csr_array((signs, columns.ravel(), starts), (len(columns), len(free)))
    gram = (equations.T @ equations).toarray()
    lengths = np.sqrt(np.maximum(gram.diagonal(), 1))
    upper, order, rank, _ = scipy.linalg.lapack.dpstrf(
        gram / lengths / lengths[:, None], NULL_PIVOT
    )
    bound, others = order[:rank] - 1, order[rank:] - 1
    scaled = free * lengths
    known = upper[:rank, rank:] @ scaled[others]
    scaled[bound] = -scipy.linalg.solve_triangular(upper[:rank, :rank], known)
    return int(rank), scaled / lengths
