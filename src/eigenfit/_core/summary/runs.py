"""The triangle of any run of consecutive rows, from a few that a binary tree holds.

A run is at most two nodes from each level, so its cost grows with the logarithm of its length.
"""

from typing import NamedTuple, Self

import numpy as np

from eigenfit._engine.backend import Array, backend_of, namespace, tree_map
from eigenfit._engine.linalg.double_word import DoubleWord, as_double_word, two_sum
from eigenfit._engine.linalg.matrices import above, beside, nonzero, take_sorted, total
from eigenfit._engine.primitives.blocks import Block, row_weights

from .triangle import Triangle, compress, merge_triangles


class RunTree(NamedTuple):
    nodes: Triangle
    """A batch: each row, then each pair of rows, and so on, and last one with no rows."""
    log_weights: Array
    rows: int
    p: int

    @classmethod
    def of(cls, block: Block, p: int) -> Self:
        values = beside(*block.values)[:, None, :]
        backend = backend_of(values)
        xp = backend.xp
        rows, _, columns = values.shape
        weights = row_weights(block)[:, None, :]
        zeros = backend.full((rows, min(columns, p + 1), columns), 0.0, values.dtype)
        levels = [(Triangle(zeros, as_double_word(values), weights), xp.log(nonzero(weights)))]
        while pairs := levels[-1][1].shape[0] // 2:
            halves = (slice(start, 2 * pairs, 2) for start in (0, 1))
            a, b = (tree_map(lambda array, i=i: array[i, ...], levels[-1]) for i in halves)
            levels.append((merge_triangles(a[0], b[0], p), a[1] + b[1]))
        empty = tree_map(lambda array: xp.zeros_like(array[:1, ...]), levels[0])
        return cls(*tree_map(lambda *parts: xp.concat(parts, axis=0), *levels, empty), rows, p)

    def _covering(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """A row of nodes for each run."""
        columns = []
        first = 0
        for level in range(self.rows.bit_length()):
            takes_start = (starts % 2 == 1) & (starts < stops)
            takes_stop = (stops % 2 == 1) & (starts < stops)
            for takes, place in ((takes_start, starts), (takes_stop, stops - 1)):
                if takes.any():
                    columns.append(np.where(takes, first + place, self.log_weights.shape[0] - 1))
            starts = (starts + 1) // 2
            stops = stops // 2
            first += self.rows >> level
        return np.stack(columns, axis=1)

    def of_runs(self, starts: np.ndarray, stops: np.ndarray) -> tuple[Triangle, Array]:
        """A batch of their triangles, and the sums of their weights' logarithms."""
        backend = backend_of(self.log_weights)
        xp = backend.xp
        places = backend.from_numpy(self._covering(starts, stops).ravel(), backend.arange(0).dtype)

        def stacked(array: Array) -> Array:
            return xp.reshape(xp.take(array, places, axis=0), (len(starts), -1, array.shape[-1]))

        nodes, log_weights = tree_map(stacked, (self.nodes, self.log_weights))
        return _merged(nodes, self.p), total(log_weights)


def _merged(parts: Triangle, p: int) -> Triangle:
    """Of several whose factors, means and weights are stacked as rows."""
    xp = namespace(parts.weight)
    weight = total(parts.weight)
    # Stepping from the heaviest keeps a light part with a far mean from costing digits.
    heaviest = xp.argmax(parts.weight, axis=-2, keepdims=True)
    origin = DoubleWord(*(take_sorted(word, heaviest, -2) for word in parts.mean))
    gaps = (parts.mean.high - origin.high) + (parts.mean.low - origin.low)
    step = (parts.weight / weight).mT @ gaps
    factor = compress(above(parts.factor, (gaps - step) * xp.sqrt(parts.weight)), p)
    return Triangle(factor, two_sum(origin.high, origin.low + step), weight)
