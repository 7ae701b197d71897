"""A factor of the centred data, read as many times as its conditioning demands."""

from .._backend import Array
from .._kernels.blocks import View
from .._kernels.factor import Root, first_root, next_root, principal_turn, turned_sums
from .._kernels.matrices import nonzero
from .._kernels.scaling import Summary
from .._kernels.sums import centred_rows, merge_sums
from .._kernels.triangles import Triangle, as_triangle, block_factor, merge_factors, unit_gram
from .._sources import Source
from .summary import reread, summarise

# Up to this many rows per column, a QR decomposition of the rows is the cheaper way to a factor.
SHORT_ROWS_PER_COLUMN = 4


def accurate_root(
    source: Source,
    gram: Array,
    view: View,
    *,
    center: bool,
    penalty: Array | None = None,
    must_turn: bool = False,
) -> Array:
    """F with `F.mT @ F == gram`, but as accurate as R from a QR decomposition of the rows.

    The view has units that give `gram`, which is per unit of weight, a diagonal near one.
    """

    def turn_once(root: Root) -> Root:
        turn = principal_turn(root)
        sums = source.reduce(turned_sums, merge_sums, view, turn, center, min_rows=source.gram_rows)
        return next_root(root, turn, sums, penalty)

    return source.backend.loop(turn_once, first_root(gram, must_turn)).factor


def triangle_of(source: Source) -> tuple[Triangle, Summary]:
    """The triangular factor of the centred columns of x and y together."""
    p, m = source.columns, 0 if source.data.y is None else source.data.y.shape[-1]
    source, gram_rows = source.widened().joined(), source.gram_rows
    short = source.rows <= SHORT_ROWS_PER_COLUMN * (p + min(m, 1))
    # A joint Gram matrix grows with the square of the number of responses.
    summary = summarise(source, center=True, gram=m <= p and not short, min_rows=0)
    unit, gram = unit_gram(summary)
    units = summary.units._replace(x=summary.units.x * unit)
    mean = summary.sums.x.mean.scaled(unit)
    source, view = reread(source, summary, units, mean.high)
    if gram is not None:
        return as_triangle(
            accurate_root(source, gram, view, center=True), summary, units.x, p
        ), summary
    if short:
        rows = source.gather(centred_rows, view, mean.low)
    else:
        rows = source.reduce(block_factor, merge_factors, view, mean.low, p, min_rows=gram_rows)
    rows = rows / source.backend.xp.sqrt(nonzero(summary.sums.weight))
    return as_triangle(rows, summary, units.x, p), summary
