"""All the rows of a source at once, centred, for the functions that give implicit derivatives.

Nothing is differentiated through a solver. Instead a `linearised_` function moves a known solution
to slightly different data. It is only ever differentiated, at the point where the data has not
moved, so it need be right only to first order and its values are never used.
"""

from typing import Any, NamedTuple

from eigenfit._engine.backend import Array, T, backend_of, tree_map
from eigenfit._engine.linalg.matrices import nonzero, total
from eigenfit._engine.primitives.blocks import row_weights
from eigenfit._engine.sources import Source


class Rows(NamedTuple):
    """A whole source at once, centred, with each row's share of the weight."""

    x: Array
    y: Any
    x_mean: Array
    y_mean: Any
    shares: Array
    weight: Array
    log_weight: Array
    unbias: Array
    """n / (n - 1)."""


def in_types_of(solution: T, moved: T) -> T:
    """`moved`, with each array in the type that it has in `solution`."""
    return tree_map(lambda old, new: backend_of(old).cast(new, old.dtype), solution, moved)


def all_rows(source: Source, center: bool) -> Rows:
    """In the widest float, since a derivative's error grows with the condition number."""
    block = source.data._replace(reading=source.widened().reading).read()
    xp = source.backend.xp
    # A row of zero weight is not read, so nothing is known of what a little weight would do.
    weights = xp.where(row_weights(block) == 0, 0.0, row_weights(block))
    shares = weights / total(weights)
    count = total(xp.astype(weights > 0, weights.dtype))

    def centred(values: Array) -> tuple[Array, Array]:
        if not center:
            return values, xp.zeros_like(values[..., :1, :])
        rough = shares.mT @ values
        rest = shares.mT @ (values - rough)
        return values - rough - rest, rough + rest

    x, x_mean = centred(block.x)
    y, y_mean = (None, None) if block.y is None else centred(block.y)
    weight = total(weights)
    log_weight = total(xp.log(nonzero(weights)))
    return Rows(x, y, x_mean, y_mean, shares, weight, log_weight, count / (count - 1))
