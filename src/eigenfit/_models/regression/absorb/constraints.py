"""What every fitted row satisfies, and so what a new row must if the fit is to predict it."""

from typing import NamedTuple, Self

import numpy as np

from eigenfit._core.lstsq.fit import Fit
from eigenfit._engine.backend import to_numpy

# The effects are found to the contract, and their sums are kept in a result's float type. A row
# must break a constraint by this share of its terms to count, which is far above either rounding.
BROKEN = 1e-5


class Constraints(NamedTuple):
    """Each column says that `(x - x_mean) @ slopes` is the sum of `effects` over a row's levels."""

    slopes: np.ndarray
    effects: np.ndarray
    slack: np.ndarray
    """A row: what the rounding of x leaves of each."""

    @classmethod
    def of_redundancy(cls, redundancy: np.ndarray, p: int) -> Self:
        return cls(np.zeros((p, 1)), redundancy[:, None], np.full((1, 1), BROKEN))

    @classmethod
    def of_omitted(cls, fit: Fit, x_effects: np.ndarray, x_slack: np.ndarray) -> Self:
        """For the columns that a fit within the effects omitted, from those effects on x."""
        span, size = (
            to_numpy(array).astype(np.float64) for array in (fit.span.basis, fit.span.size)
        )
        is_kept = to_numpy(fit.identified)[0, :-1]
        slopes = np.eye(len(is_kept))[:, ~is_kept]
        slopes[is_kept] = -np.linalg.lstsq(span[is_kept].T, span[~is_kept].T)[0]
        # A column that the effects absorb whole has no size, and needs no others.
        size = np.where(size > 0, size, 1.0)
        slopes = slopes / size.T * size[:, ~is_kept]
        return cls(slopes, x_effects @ slopes, x_slack @ abs(slopes))

    @classmethod
    def joined(cls, parts: list[Self]) -> Self | None:
        return cls(*map(np.hstack, zip(*parts, strict=True))) if parts else None
