"""The system (λᵢ - P C P) dvᵢ = P dC vᵢ, by which kept axes turn towards the discarded ones.

P projects out the kept axes. A higher derivative differentiates this system, and not the discarded
eigenvectors that solve it. Those may turn wildly among themselves, to no effect but rounding.
"""

from typing import NamedTuple

from eigenfit._engine.backend import Array, Call, namespace
from eigenfit._engine.linalg.factorisations import deflate
from eigenfit._engine.linalg.matrices import ratio


class ShiftedCovariance(NamedTuple):
    """λᵢ - P C P, which multiplies row i."""

    covariance: Call[Array]
    axes: Array
    variances: Array

    def times(self, vectors: Array) -> Array:
        images = self.covariance(deflate(vectors, self.axes))
        return self.variances * vectors - deflate(images, self.axes)


class Resolvent(NamedTuple):
    """Its inverse, from 1 / (λᵢ - λⱼ) = (1 + λⱼ / (λᵢ - λⱼ)) / λᵢ, which needs no null axes.

    The `basis` includes the kept axes. At a tie it may have others for them than the fit has.
    """

    axes: Array
    variances: Array
    basis: Array
    others: Array
    """The variances of the basis, as a row."""
    gaps: Array
    """λᵢ - λⱼ, or zero where the axes are not to mix."""

    def times(self, vectors: Array) -> Array:
        gains = namespace(self.gaps).where(self.gaps == 0, -1.0, ratio(self.others, self.gaps))
        along = deflate(vectors, self.axes) @ self.basis.mT
        gained = deflate((along * gains) @ self.basis, self.axes)
        return ratio(vectors + gained, self.variances)
