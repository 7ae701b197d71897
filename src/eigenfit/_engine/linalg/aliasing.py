"""The rounding of a design's columns, by which one is judged to be a combination of others."""

from typing import NamedTuple

import numpy as np

from .precision import DOUBLE


class Aliasing(NamedTuple):
    """How the columns were rounded, relative to their root mean squares."""

    own: np.ndarray
    """A row: the rounding that each column has to itself."""
    shared: np.ndarray
    """Rows N for which ‖N c‖ is the rounding that a combination c inherits from its variables.

    It can be far less than its columns' own would be: that of t cancels in t² - 2·t·t₀ near t₀.
    """

    @property
    def of_each_column(self) -> np.ndarray | None:
        """Its rounding from both causes, or `None` if none has more than float64 leaves."""
        eps = np.hypot(self.own[0], np.linalg.norm(self.shared, axis=0))
        return np.minimum(eps, 1.0) if np.any(eps > DOUBLE.eps) else None

    def scaled(self, factors: np.ndarray, least: float) -> "Aliasing":
        """For columns that are smaller by these `factors`, and have at `least` this rounding."""
        return Aliasing(np.maximum(self.own * factors, least), self.shared * factors)
