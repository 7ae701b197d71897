"""A sparse positive definite system from a badly connected graph.

Chains and leaves are what slow an iteration down, and are also what Gaussian elimination removes
without fill. So they go first, many at a time. The core that remains is iterated on, and is
factored if a bound on that work shows it to be cheaper.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import splu

from eigenfit._engine.backend import cached_property
from eigenfit._engine.linalg.matrices import quotient

from .conjugate_gradients import Solver, conjugate_gradients, step_cost

# No matrix here may have more entries than this, which is about a gigabyte.
MAX_ENTRIES = 2**26
# Eliminating a node with up to this many neighbours adds at most two more edges than it removes.
MAX_DEGREE = 4
# A round costs as much as some steps, so it must remove at least this share of the nodes.
MIN_ELIMINATED = 0.02
# A node with this many times √n neighbours is a hub, as in minimum degree codes. Hubs go last.
HUB_DEGREE = 10
# The time of a multiplication in a factorisation, over that of an entry in a step.
FACTORING_COST = 0.1


class _Round(NamedTuple):
    gone: np.ndarray
    kept: np.ndarray
    inverse: np.ndarray
    """Of the diagonal block of the nodes that are gone."""
    multipliers: Any
    """That times their rows among the kept nodes."""


def _hubs(matrix: Any) -> np.ndarray:
    return np.asarray(np.diff(matrix.indptr) > HUB_DEGREE * matrix.shape[0] ** 0.5)


def _removable(matrix: Any, is_hub: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Nodes of low degree, no two of them neighbours: those that draw the lowest lot around."""
    starts = matrix.indptr[:-1]
    neighbours = matrix.indices
    degrees = np.add.reduceat((~is_hub)[neighbours], starts, dtype=np.int32) - 1
    lots = np.where((degrees <= MAX_DEGREE) & ~is_hub, degrees + rng.random(len(degrees)), np.inf)
    return np.asarray(np.isfinite(lots) & (lots == np.minimum.reduceat(lots[neighbours], starts)))


def _with_diagonal(matrix: Any) -> Any:
    """SciPy drops an entry that cancels exactly, and every row here must have one."""
    empty = (matrix.diagonal() == 0).astype(float)
    return (matrix + scipy.sparse.diags_array(empty) if empty.any() else matrix).tocsr()


class Elimination:
    def __init__(self, matrix: Any) -> None:
        self.rounds: list[_Round] = []
        is_hub = _hubs(matrix)
        matrix = _with_diagonal(matrix)
        rng = np.random.default_rng(0)
        while True:
            is_gone = _removable(matrix, is_hub, rng)
            gone = np.flatnonzero(is_gone)
            kept = np.flatnonzero(~is_gone)
            if len(gone) < MIN_ELIMINATED * len(is_gone) or not len(kept):
                break
            inverse = quotient(1.0, matrix.diagonal()[gone])
            rows = matrix[gone][:, kept]
            multipliers = scipy.sparse.diags_array(inverse) @ rows
            matrix = _with_diagonal(matrix[kept][:, kept] - rows.T.tocsr() @ multipliers)
            self.rounds.append(_Round(gone, kept, inverse[:, None], multipliers))
            is_hub = is_hub[kept]
        self.core = matrix
        self.is_hub = is_hub
        self.diagonal = abs(matrix.diagonal())[:, None]
        self.factored: Solver | None = None

    def solve(self, right: np.ndarray, goal: np.ndarray) -> np.ndarray:
        parts = []
        for gone, kept, inverse, multipliers in self.rounds:
            parts.append(inverse * right[gone])
            right = right[kept] - multipliers.T @ right[gone]
        solution = (self.factored or self._iterate)(right, goal)
        for (gone, kept, _, multipliers), part in zip(self.rounds[::-1], parts[::-1], strict=True):
            whole = np.empty((len(gone) + len(kept), solution.shape[1]))
            whole[kept] = solution
            whole[gone] = part - multipliers @ solution
            solution = whole
        return solution

    def _iterate(self, right: np.ndarray, goal: np.ndarray) -> np.ndarray:
        return conjugate_gradients(
            self.core.dot, lambda r: r / self.diagonal, right, goal, self._factor
        )

    @cached_property
    def _envelope(self) -> tuple[np.ndarray, np.ndarray]:
        """An order that keeps the entries near the diagonal, and how far each row then reaches."""
        core = self.core
        ordinary = np.flatnonzero(~self.is_hub)
        if len(ordinary):
            ordinary = ordinary[reverse_cuthill_mckee(core[ordinary][:, ordinary], True)]
        order = np.concatenate([ordinary, np.flatnonzero(self.is_hub)])
        places = np.argsort(order)
        return order, (places - np.minimum.reduceat(places[core.indices], core.indptr[:-1]))[order]

    def _factor(self, steps: float) -> Solver | None:
        order, reach = self._envelope
        size = self.core.shape[0]
        # A row fills no further than it reaches, and a column as far as the rows that reach it.
        heights = np.cumsum(np.bincount(np.arange(size) - reach, minlength=size) - 1)
        is_dear = FACTORING_COST * np.sum(heights**2.0) > steps * step_cost(self.core.nnz, size)
        if is_dear or reach.sum() > MAX_ENTRIES:
            return None
        permuted = self.core[order][:, order].tocsc()
        places = np.argsort(order)
        try:
            factor = splu(permuted, "NATURAL", 0.0, options={"SymmetricMode": True})
        except RuntimeError:
            # The last pivot of a connected set can round to zero.
            return None
        self.factored = lambda right, _: np.asarray(factor.solve(right[order]))[places]
        return self.factored
