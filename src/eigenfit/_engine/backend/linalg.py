"""The linear algebra that libraries do differently, or faster than the standard can say."""

import math
from typing import ClassVar

import numpy as np

from .devices import Devices
from .types import Array


class LinearAlgebra(Devices):
    symmetric_gram: ClassVar[bool] = False
    """Whether `a.mT @ a` is symmetric to the last bit."""
    max_eigh_order: ClassVar[float] = math.inf

    def matmul(self, a: Array, b: Array) -> Array:
        return a @ b

    def at_least(self, array: Array, floor: float) -> Array:
        return self.xp.where(array < floor, floor, array)

    def at_most(self, array: Array, ceiling: float) -> Array:
        return self.xp.where(array > ceiling, ceiling, array)

    def pad_rows(self, matrix: Array, rows: int) -> Array:
        """`matrix` with zeros below it, up to `rows` rows."""
        *batch, length, width = matrix.shape
        zeros = self.full((*batch, rows - length, width), 0.0, matrix.dtype)
        return self.xp.concat([matrix, zeros], axis=-2)

    def subtract_row(self, values: Array, row: Array) -> Array:
        return values - row

    def column_squares(self, values: Array) -> Array:
        """The sum of squares of each column, as a row."""
        return self.xp.sum(values * values, axis=-2, keepdims=True)

    def positive_tally(self, values: Array) -> tuple[Array, Array]:
        """For each matrix: how many values are above zero, and the sum of their logarithms."""
        xp, whole = self.xp, {"axis": (-2, -1), "keepdims": True}
        logarithms = xp.log(xp.where(values == 0, 1.0, values))
        return xp.sum(xp.astype(values > 0, xp.int32), **whole), xp.sum(logarithms, **whole)

    def cholesky(self, matrix: Array) -> Array:
        """The lower factor. Never raises: failure gives arbitrary values, so check them."""
        try:
            return self.xp.linalg.cholesky(matrix)
        except np.linalg.LinAlgError:
            if math.prod(matrix.shape[:-2]) == 1:
                return self.xp.zeros_like(matrix)
        # One bad member fails the whole call, so halve the batch until it is alone.
        stack = self.xp.reshape(matrix, (-1, *matrix.shape[-2:]))
        half = stack.shape[0] // 2
        factors = [self.cholesky(stack[:half, ...]), self.cholesky(stack[half:, ...])]
        return self.xp.reshape(self.xp.concat(factors, axis=0), matrix.shape)

    def invert_upper(self, upper: Array) -> Array:
        """The inverse of an upper triangular matrix with no zero on its diagonal."""
        return self.xp.linalg.inv(upper)

    def invert_factor(self, upper: Array) -> Array:
        """The same for any matrix's upper triangle; meaningless, but no error, if it has none."""
        xp, index = self.xp, self.arange(upper.shape[-1])
        upper = xp.where(xp.isfinite(upper) & (index[:, None] <= index), upper, 0.0)
        return self.invert_upper(xp.where((upper == 0) & (index[:, None] == index), 1.0, upper))

    def inverse_cholesky(self, matrix: Array) -> Array:
        """R⁻¹, where `matrix` = Rᵀ R. It must be checked unless `matrix` is surely definite."""
        return self.invert_factor(self.cholesky(matrix).mT)

    def qr(self, matrix: Array) -> tuple[Array, Array]:
        return self.xp.linalg.qr(matrix)

    def qr_factor(self, matrix: Array) -> Array:
        """R of the reduced QR decomposition."""
        return self.qr(matrix)[1]

    def gram_schmidt_factor(self, matrix: Array) -> Array:
        """The same for a whole batch of tall matrices at once.

        Modified Gram-Schmidt gives an R as accurate as Householder's (Björck and Paige 1992).
        """
        xp, order = self.xp, matrix.shape[-1]
        rows, index = [], self.arange(order)
        for j in range(order):
            column = matrix[..., j : j + 1]
            # Dividing by the largest entry keeps the squares in range.
            size = xp.max(xp.abs(column), axis=-2, keepdims=True)
            column = column / xp.where(size == 0, 1.0, size)
            unit = column / xp.sqrt(self.at_least(self.column_squares(column), 1.0))
            rows.append(xp.where(index >= j, self.matmul(unit.mT, matrix), 0.0))
            matrix = matrix - unit * rows[-1]
        return xp.concat(rows, axis=-2)

    def svd(self, matrix: Array) -> tuple[Array, Array, Array]:
        return self.xp.linalg.svd(matrix, full_matrices=False)

    def eigh(self, matrix: Array) -> tuple[Array, Array]:
        return self.xp.linalg.eigh(matrix)
