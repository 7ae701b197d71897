"""How far rows lie within a model's components (Hotelling's T²), and off them (Q)."""

from typing import Literal, NamedTuple

from eigenfit._engine.backend import Array, backend_of, tree_map
from eigenfit._engine.linalg.matrices import count, total
from eigenfit._engine.linalg.row_products import rows_times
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


def _back_to_origin(rows: Array, space: Space) -> Array:
    """Minus their projections. Adding it saves a backward pass a negated copy of the gradient."""
    return rows_times(rows_times(rows, space.to_scores), -space.from_scores)


def _off_the_model(block: Block, space: Space) -> tuple[Array, Array]:
    """What the components leave of each row, and one unless that can only be rounding."""
    left = standardise(block, space.how)
    backend = backend_of(left)
    left = left + _back_to_origin(left, space)
    # A second projection takes out the rounding of the first, and so has no derivative.
    left = left + _back_to_origin(*tree_map(backend.constant, (left, space)))
    is_incomplete = count(total(abs(space.from_scores), -1) > 0) < left.shape[-1]
    return left, backend.cast(is_incomplete, left.dtype)


def block_contributions(block: Block, space: Space, statistic: Statistic) -> Array:
    """Each variable's part in each row's statistic."""
    if statistic == "t2":
        scores = project(block, Projection(space.how, space.to_scores))
        return rows_times(scores, space.from_scores) ** 2
    left, is_real = _off_the_model(block, space)
    return left**2 * is_real


def block_t2(block: Block, whitening: Projection) -> Array:
    return total(project(block, whitening) ** 2, -1)


def block_distances(block: Block, space: Space, statistic: Statistic) -> Array:
    """Their sum, as a column."""
    if statistic == "t2":
        return block_t2(block, Projection(space.how, space.to_scores))
    left, is_real = _off_the_model(block, space)
    return backend_of(left).row_squares(left) * is_real
