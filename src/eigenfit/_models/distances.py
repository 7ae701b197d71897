"""How far rows lie within a model's components (Hotelling's T²), and off them (Q)."""

from typing import Literal, NamedTuple

from eigenfit._engine.backend import Array, backend_of
from eigenfit._engine.linalg.matrices import count, total
from eigenfit._engine.primitives.blocks import Block, Projection, Standardisation
from eigenfit._engine.primitives.projection import project, standardise

Statistic = Literal["t2", "q"]


class Space(NamedTuple):
    """The components as one statistic needs them. Null ones are zero."""

    how: Standardisation
    to_scores: Array
    """(..., p, k), from standardised rows. For T², the scores have unit variance."""
    from_scores: Array
    """(..., k, p), back to the variables. For T², it has orthonormal rows, and so keeps lengths."""


def block_contributions(block: Block, space: Space, statistic: Statistic) -> Array:
    """Each variable's part in each row's statistic."""
    how, to_scores, from_scores = space
    if statistic == "t2":
        return (project(block, Projection(how, to_scores)) @ from_scores) ** 2
    left = standardise(block, how)
    # The second projection takes out the rounding of the first.
    for _ in range(2):
        left = left - left @ to_scores @ from_scores
    # With as many real components as variables, what is left is only rounding.
    is_incomplete = count(total(abs(from_scores), -1) > 0) < left.shape[-1]
    return left**2 * backend_of(left).cast(is_incomplete, left.dtype)


def block_t2(block: Block, whitening: Projection) -> Array:
    return total(project(block, whitening) ** 2, -1)


def block_distances(block: Block, space: Space, statistic: Statistic) -> Array:
    """Their sum, as a column."""
    if statistic == "t2":
        return block_t2(block, Projection(space.how, space.to_scores))
    return total(block_contributions(block, space, statistic), -1)
