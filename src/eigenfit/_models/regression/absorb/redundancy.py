"""The rank of three or more factors' indicators, which connected sets alone can only bound.

Effects that add up to zero in every row are redundant. Solving for some random effects from their
own sums shows whether there are any beyond the connected sets, and in most designs there are not.

If there are, subtracting from each row one that shares its level of the largest factor leaves
equations among the other factors' effects. Each is an edge between two levels of the second factor,
so a spanning tree gives that factor's effects in terms of the rest. The edges outside the tree then
leave a small matrix of integers, for the rest alone.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse.csgraph import breadth_first_order

from eigenfit._core.refinement import Step, refined
from eigenfit._engine.linalg.precision import DOUBLE, FACTORISATION_ROUNDINGS
from eigenfit._engine.sources.nesting import partners_of

from .effects import EffectEquations
from .graph import Graph, sets_of

# All the smaller factors' levels times those beyond the second factor. Up to this, as with two
# factors of 4000 levels, the count takes a few seconds. Beyond it the bound is kept.
MAX_COUNTED_ENTRIES = 2**25
# Of random effects of size one, a redundant part is far larger than this, and a solve's error less.
VANISHED = 1e-7


class Parameters(NamedTuple):
    number: int
    is_exact: bool
    """If not, it is an upper bound."""
    redundancy: np.ndarray | None = None
    """If the connected sets miss some: random effects of the levels that cancel in each row."""


def count_parameters(equations: EffectEquations) -> Parameters:
    """The rank of the factors' indicators and a constant."""
    graph = equations.graph
    bound = graph.most_parameters(graph.order)
    if len(graph.order) < 3 or (redundancy := _redundancy(equations)) is None:
        return Parameters(bound, True)
    first, second, *rest = graph.order
    beyond = sum(graph.sizes[f] for f in rest)
    if (graph.sizes[second] + beyond) * beyond > MAX_COUNTED_ENTRIES:
        return Parameters(bound, False, redundancy)
    number = graph.most_parameters([first, second]) + _rank(_remaining_gram(graph))
    return Parameters(number, True, redundancy if number < bound else None)


def _redundancy(equations: EffectEquations) -> np.ndarray | None:
    """What is left of random effects once all that their sums can show is taken away."""
    graph = equations.graph
    places = [graph.rows_of(f) for f in range(len(graph.sizes))]
    is_used = np.concatenate(graph.totals) > 0

    def measured(effects: np.ndarray) -> Step[tuple[np.ndarray, np.ndarray]]:
        rows: Any = sum(effects[at, 0].take(c) for at, c in zip(places, graph.codes, strict=True))
        size = abs(effects[is_used]).max()
        in_rows: Any = abs(rows).max().reshape(1, 1)
        return Step((effects, rows), in_rows, (in_rows >= VANISHED * size) & (size >= VANISHED))

    def sweep(old: Step[tuple[np.ndarray, np.ndarray]]) -> Step[tuple[np.ndarray, np.ndarray]]:
        effects, rows = old.value
        weighted = rows if graph.weights is None else rows * graph.weights
        sums = [np.bincount(c, weighted, n) for c, n in zip(graph.codes, graph.sizes, strict=True)]
        negligible = DOUBLE.gram_noise * np.sqrt([rows @ weighted])
        return measured(effects - equations.solve(np.concatenate(sums)[:, None], negligible))

    effects = (np.random.default_rng(0).standard_normal(len(is_used)) * is_used)[:, None]
    graph.normalise(effects)
    effects, _ = refined(sweep, measured(effects)).value
    size = abs(effects[is_used]).max()
    return None if size < VANISHED else np.asarray(effects[:, 0] / size)


def _remaining_gram(graph: Graph) -> np.ndarray:
    """Of the equations that the two largest factors leave for the others' effects."""
    first, *others = graph.order
    *starts, size = accumulate((graph.sizes[f] for f in others), initial=0)
    plus = np.column_stack([graph.codes[f] + s for f, s in zip(others, starts, strict=True)])
    examples = partners_of(graph.codes[first], graph.sizes[first], np.arange(len(plus)))
    minus = plus[examples[graph.codes[first]]]

    columns = np.hstack([plus, minus])
    signs = np.tile(np.repeat([1.0, -1.0], len(others)), len(columns))
    ends = np.arange(len(columns) + 1) * columns.shape[1]
    equations = scipy.sparse.csr_array((signs, columns.ravel(), ends), (len(columns), size))
    nodes = starts[1]
    along_tree = _tree_effects(plus[:, 0], minus[:, 0], equations[:, nodes:], nodes)
    images = (equations.T @ equations) @ np.vstack([along_tree, np.eye(size - nodes)])
    return np.asarray(along_tree.T @ images[:nodes] + images[nodes:])


def _tree_effects(plus: np.ndarray, minus: np.ndarray, rest: Any, nodes: int) -> np.ndarray:
    """P, for which the nodes' effects P v satisfy the edges of a spanning tree, whatever v is.

    An edge says that the effect of `plus`, less that of `minus`, plus its row of `rest` v, is zero.
    """
    # One more node is the root, and leads to a node of each connected set.
    entries = np.unique(sets_of(plus, minus, nodes), return_index=True)[1]
    ends = np.r_[plus, entries], np.r_[minus, np.full(len(entries), nodes)]
    edges = scipy.sparse.csr_array((np.ones(len(ends[0]), bool), ends), (nodes + 1, nodes + 1))
    above = breadth_first_order(edges, nodes, directed=False)[1]
    above[nodes] = nodes

    effects = np.zeros((nodes + 1, rest.shape[1]))
    for child, parent, sign in ((plus, minus, -1), (minus, plus, 1)):
        links = np.flatnonzero(above[child] == parent)
        children, first = np.unique(child[links], return_index=True)
        effects[children] = sign * rest[links[first]].toarray()
    # Each node adds up its path to the root, twice as much of it at every step.
    while np.any(above != nodes):
        effects += effects[above]
        above = above[above]
    return effects[:nodes]


def _rank(gram: np.ndarray) -> int:
    lengths = np.sqrt(np.maximum(gram.diagonal(), 1))
    # With a unit diagonal, a null pivot is at most a few roundings for each level.
    least = max(FACTORISATION_ROUNDINGS, 4 * len(gram)) * DOUBLE.eps
    return int(scipy.linalg.lapack.dpstrf(gram / lengths / lengths[:, None], least)[2])
