"""Which factors of a term have contrasts and which have every indicator, so that none is redundant.

A term spans a piece for each subset of its factors: their contrasts times its numbers. It gets the
pieces that nothing before it has. Where it has a piece both with a factor and without, the two are
that factor's indicators.
"""

from collections.abc import Callable, Sequence
from itertools import count, product

# The variables of a product, each with whether it has contrasts and not every indicator.
Product = list[tuple[int, bool]]


def products_of(
    terms: Sequence[Sequence[int]],
    is_factor: Sequence[bool],
    intercept: bool,
    is_absorbed: Callable[[frozenset[int]], bool],
) -> tuple[list[list[Product]], list[list[int]]]:
    """For terms of numbered variables: the products that code each, and the absorbed margins.

    Those are the pieces that are left out since the absorbed effects hold them. A term that they
    hold altogether keeps its own piece, to be reported as aliased.
    """
    spanned = {frozenset[int]()} if intercept else set()
    coded = []
    margins = []
    for term in terms:
        choices = ([(v,), ()] if is_factor[v] else [(v,)] for v in term)
        pieces = []
        for picks in product(*choices):
            piece = [variable for pick in picks for variable in pick]
            if frozenset(piece) in spanned:
                continue
            spanned.add(frozenset(piece))
            if len(piece) < len(term) and is_absorbed(frozenset(piece)):
                margins.append(piece)
            else:
                pieces.append([(variable, is_factor[variable]) for variable in piece])
        coded.append(_joined(pieces))
    return coded, margins


def _joined(pieces: list[Product]) -> list[Product]:
    found: dict[frozenset[tuple[int, bool]], tuple[int, Product]] = {}
    turns = count()
    for piece in sorted(pieces, key=len):
        # The earliest product that lacks just one of its contrasts takes the place of a constant.
        while matches := [
            (found[rest][0], part)
            for part in piece
            if part[1] and (rest := frozenset(piece) - {part}) in found
        ]:
            factor = min(matches)[1]
            del found[frozenset(piece) - {factor}]
            piece = [(part[0], False) if part == factor else part for part in piece]
        found[frozenset(piece)] = next(turns), piece
    return [piece for _, piece in found.values()]
