"""The normal equations of the effects alone, Dᵀ W D a = s, solved on the host.

The factor with most levels has a diagonal block, and is eliminated exactly. Conjugate gradients
solve the Schur complement S = C - Bᵀ A⁻¹ B of the others, where B and C cross-tabulate the levels.
A well-connected design needs about a dozen steps. A badly connected one has a sparse S, which is
formed and handed to `elimination.py` as soon as that looks cheaper than going on.
"""

from typing import Any

import numpy as np
import scipy.sparse

from eigenfit._engine.linalg.matrices import quotient
from eigenfit._engine.linalg.precision import DOUBLE, Precision
from eigenfit._engine.primitives.sparse import row_tiles, sparse_gram_times, sparse_products
from eigenfit._engine.sources.buckets import in_order_of

from .conjugate_gradients import Solver, conjugate_gradients, step_cost
from .elimination import MAX_ENTRIES, Elimination
from .graph import Graph

# S is singular, so each level's diagonal grows by a rounding for each of its rows, which bounds the
# error of its entries. It also grows by this share of the sums' own rounding, so that that cannot
# swell along the null space. Later sweeps undo the bias.
DAMPING = 1 / 16
# The time of a multiplication in forming and reducing S, over that of an entry in a step.
FORMING_COST = 2
# A design that needs fewer steps than this is well connected, and its S would be dense.
FEW_STEPS = 50


def _cross_table(rows: np.ndarray, size: int, columns: np.ndarray, width: int, weights: Any) -> Any:
    """The weight in each cell, where row i falls in `columns[i]`, which are several.

    A sparse table keeps an entry for each row, since merging them would cost more than it saves.
    """
    n, each = columns.shape
    if size * width <= n // 2:
        cells = (rows.astype(np.intp) * width + column for column in columns.T)
        dense: Any = sum(np.bincount(cell, weights, size * width) for cell in cells)
        return scipy.sparse.csr_array(dense.reshape(size, width), dtype=float)
    order = in_order_of(rows, size)
    values = np.ones(n * each) if weights is None else np.repeat(weights[order], each)
    starts = np.concatenate([[0], np.cumsum(np.bincount(rows, minlength=size))]) * each
    starts = starts.astype(np.int32 if n * each < 2**31 else np.int64)
    return scipy.sparse.csr_array((values, columns.take(order, 0).ravel(), starts), (size, width))


class EffectEquations:
    def __init__(self, graph: Graph, precision: Precision) -> None:
        self.graph = graph
        first, *others = graph.order
        self.first = graph.rows_of(first)
        self.inverse = quotient(1.0, graph.totals[first][:, None])
        self.rest = np.r_[(*map(graph.rows_of, others), slice(0))]
        if not others:
            return
        size = len(self.rest)
        starts = np.cumsum([0, *(graph.sizes[f] for f in others)])
        codes = np.empty((len(graph.codes[0]), len(others)), np.int32)
        for j, f in enumerate(others):
            np.add(graph.codes[f], starts[j], out=codes[:, j], casting="unsafe")
        self.b = _cross_table(graph.codes[first], graph.sizes[first], codes, size, graph.weights)
        totals = np.concatenate([graph.totals[f] for f in others])
        counts = np.bincount(codes.ravel(), minlength=size) + len(graph.sizes)
        damping = counts * DOUBLE.eps + DAMPING * precision.eps
        self.damping = damping.max()
        self.diagonal = np.where(totals > 0, totals * (1 + damping), 1.0)[:, None]
        # C's blocks above its diagonal.
        blocks = [
            _cross_table(graph.codes[f], graph.sizes[f], later, size - start, graph.weights)
            for j, f in enumerate(others[:-1])
            for start in [starts[j + 1]]
            for later in [codes[:, j + 1 :] - np.int32(start)]
        ]
        blocks.append(scipy.sparse.csr_array((graph.sizes[others[-1]], 0)))
        for j, block in enumerate(blocks):
            parts = (block.data, block.indices + np.int32(starts[j + 1]), block.indptr)
            blocks[j] = scipy.sparse.csr_array(parts, (block.shape[0], size))
        self.upper = scipy.sparse.vstack(blocks, format="csr")
        self.formed: Solver | None = None
        self.is_dense = False

    def solve(self, sums: np.ndarray, negligible: np.ndarray) -> np.ndarray:
        """Effects for each column of `sums`, leaving a residual of `negligible` norm in D a."""
        table = np.empty(sums.shape)
        means = np.multiply(sums[self.first], self.inverse, out=table[self.first])
        if len(self.rest):
            right = sums[self.rest] - sparse_products(means, self.b, None, None, True)[1]
            table[self.rest] = effects = (self.formed or self._iterate)(right, negligible**2)
            means[...] = sparse_products(sums[self.first], self.b, -effects, self.inverse, False)[0]
        self.graph.normalise(table)
        return table

    def _times(self, vectors: np.ndarray) -> np.ndarray:
        through = sparse_gram_times(vectors, self.b, self.inverse)
        crossed = self.upper @ vectors + self.upper.T @ vectors
        return np.asarray(self.diagonal * vectors + crossed - through)

    def _iterate(self, right: np.ndarray, goal: np.ndarray) -> np.ndarray:
        # Below the damping, steps would only chase the rounding of the longest sums.
        goal = np.maximum(goal, self.damping**2 * np.sum(right * right / self.diagonal, axis=0))
        return conjugate_gradients(
            self._times, lambda r: r / self.diagonal, right, goal, self._form
        )

    def _form(self, steps: float) -> Solver | None:
        """A solver that has S itself, if forming it costs less than so many steps."""
        size = len(self.rest)
        budget = steps * step_cost(self.b.nnz + self.upper.nnz, size)
        if steps < FEW_STEPS or self.is_dense:
            return None
        self.b.sum_duplicates()
        products = np.sum(np.minimum(np.diff(self.b.indptr), size) ** 2.0)
        if FORMING_COST * products > budget:
            return None
        complement = scipy.sparse.diags_array(self.diagonal[:, 0]) + self.upper + self.upper.T
        # Only forming S shows how many of the products share an entry, so it is done in parts.
        for rows, part in row_tiles(self.b, products / MAX_ENTRIES):
            scaled = scipy.sparse.diags_array(self.inverse[rows, 0]) @ part
            complement = complement - part.T.tocsr() @ scaled
            if complement.nnz > MAX_ENTRIES:
                self.is_dense = True
                return None
        self.formed = Elimination(complement.tocsr()).solve
        return self.formed
