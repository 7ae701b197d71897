"""Centred sums and products of a sparse matrix, without making it dense.

Implicit centring subtracts two products that are large where a mean is. So a column whose mean
exceeds its spread, which must be over half full, is "crowded": held dense and centred outright.
"""

from functools import partial
from typing import Any

from eigenfit._engine.backend import Array, Native, leaves, tree_map
from eigenfit._engine.linalg.double_word import as_double_word
from eigenfit._engine.linalg.matrices import above, beside, nonzero
from eigenfit._engine.linalg.products import column_sums, cross
from eigenfit._engine.primitives.blocks import Block
from eigenfit._engine.primitives.sums import Sums, shifted_sums

from .stored import HostSparse, Stored


class SparseMatrix:
    """All the arrays are where the stored values are, and in float64."""

    def __init__(self, stored: Stored, weights: Native) -> None:
        backend = stored.backend
        xp = backend.xp
        self.stored = stored
        ones = backend.full((stored.shape[0], 1), 1.0)
        self.weights: Native = ones if weights is None else weights
        lengths = stored.transposed_times(ones, power=0)[:, 0]
        filled = lengths if weights is None else stored.transposed_times(weights, power=0)[:, 0]
        is_crowded = filled > xp.sum(self.weights) / 2
        self.crowded: Native = xp.nonzero(is_crowded)[0]
        self.longest = float(xp.max(xp.where(is_crowded, 0.0, lengths)))
        self.dense = stored.dense_columns(self.crowded)

    def sums(self, y: Native, gram: bool) -> Sums:
        stored = self.stored
        xp = stored.backend.xp
        crowded = self.crowded
        weights = self.weights
        width = self.dense.shape[1]
        transposed_times = partial(stored.transposed_times, longest=self.longest)

        # The crowded columns and y are an ordinary dense block; the last column keeps it non-empty.
        dense = xp.where(weights == 0, 0.0, beside(*leaves((self.dense, y, weights))))
        known: Any = shifted_sums(Block(dense, None, weights), False)
        dense = dense - known.mean.high - known.mean.low

        mean = transposed_times(weights).T / nonzero(known.weight)
        squares = transposed_times(weights, power=2).T - known.weight * mean * mean

        def with_dense(sparse: Native, of_dense: Native) -> Array:
            """A value for each column of x and y."""
            sparse[:, crowded] = of_dense[:, :width]
            return beside(sparse, of_dense[:, width:-1])

        def products(columns: slice) -> Any:
            """Of the centred x with some columns of the dense block."""
            weighted = weights * dense[:, columns]
            result = transposed_times(weighted) - mean.T * column_sums(weighted)
            result[crowded] = cross(dense[:, :width], weighted)
            return result

        own = (as_double_word(mean.copy()), squares)
        means, squares = tree_map(with_dense, own, (known.mean, known.squares))
        xy = None if y is None else products(slice(width, -1))
        sums: Sums = known._replace(mean=means, squares=squares, xy=xy)
        if not gram:
            return sums
        assert isinstance(stored, HostSparse)
        # Both of these are symmetric to the last bit.
        xx = stored.gram(weights, self.longest)
        excess = mean * known.weight**0.5
        xx -= excess.T * excess
        with_crowded = products(slice(width))
        with_crowded[crowded] = (with_crowded[crowded] + with_crowded[crowded].T) / 2
        xx[:, crowded] = with_crowded
        xx[crowded] = with_crowded.T
        return sums._replace(xx=xx)


class StandardisedSparse:
    """The standardised matrix Z, which is never formed."""

    def __init__(self, sparse: SparseMatrix, how: Any) -> None:
        self.stored = sparse.stored
        self.crowded = sparse.crowded
        backend = self.stored.backend
        rows, columns = self.stored.shape
        self.weights = sparse.weights
        zeros: Native = backend.full((1, columns), 0.0)
        self.mean = sum(leaves((how.shift, how.low)), zeros)
        self.mean[:, self.crowded] = 0
        self.multiplier = 1.0 if how.multiplier is None else how.multiplier.T
        # The dense part ends in a column of ones, which carries the others' means.
        dense = how._replace(multiplier=None).columns(self.crowded).apply(sparse.dense)
        self.dense: Native = beside(dense, backend.full((rows, 1), 1.0))

    def _split(self, matrix: Native) -> tuple[Native, Native]:
        """For Z times `matrix`: the dense part's product, and what to multiply the rest by."""
        matrix = matrix * self.multiplier
        known = self.dense @ above(matrix[self.crowded], -(self.mean @ matrix))
        matrix[self.crowded] = 0
        return known, matrix

    def _joined(self, scores: Native, image: Native) -> Any:
        """Zᵀ times `scores`, given the stored values' `image` of them."""
        known = self.dense.T @ scores
        image -= self.mean.T * known[-1]
        image[self.crowded] = known[:-1]
        image *= self.multiplier
        return image

    def times(self, matrix: Native) -> Any:
        known, rest = self._split(matrix)
        return self.stored.products(known, rest, None, False)[0]

    def transposed_times(self, matrix: Native) -> Any:
        return self._joined(*self.stored.products(matrix, None, None, True))

    def gram_times(self, matrix: Native) -> Any:
        known, rest = self._split(matrix)
        return self._joined(*self.stored.products(known, rest, self.weights, True))
