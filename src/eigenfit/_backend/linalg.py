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

    def subtract_row(self, values: Array, row: Array) -> Array:
        return values - row

    def column_squares(self, values: Array) -> Array:
        """The sum of squares of each column, as a row."""
        return self.xp.sum(values * values, axis=-2, keepdims=True)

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

    def qr_factor(self, matrix: Array) -> Array:
        """R of the reduced QR decomposition."""
        return self.xp.linalg.qr(matrix)[1]

    def eigh(self, matrix: Array) -> tuple[Array, Array]:
        return self.xp.linalg.eigh(matrix)
