"""The residuals of `_engine/primitives/residuals.py`. They are in double words at every depth."""

from typing import Any

from eigenfit._engine.backend import Array, backend_of
from eigenfit._engine.linalg.double_word import DoubleWord, two_sum
from eigenfit._engine.linalg.matrices import beside
from eigenfit._engine.primitives import residuals as standard
from eigenfit._engine.primitives.blocks import Block, Standardisation
from eigenfit._engine.primitives.residuals import DOUBLE_WORD_DEPTH, Residuals

from .launch import MAX_TILE_COLUMNS, Tiling, added_parts, in_type, is_in_doubles, is_thin_matrix
from .trials import Trial, example_standardisation, replaces, whole_numbers

# Each response is a reading of the rows. Beyond this many, cuBLAS takes them all at once sooner.
MAX_RESPONSES = 8
# In the trial the low words are this small, so that no plain sum would keep them.
EXAMPLE_LOW = 2.0**-60


def _suits(block: Block, *model: Any) -> bool:
    *arrays, depth = model
    if not is_thin_matrix(block, *arrays) or not is_in_doubles(block):
        return False
    fits = block.x.shape[-1] + 2 <= MAX_TILE_COLUMNS and block.y.shape[-1] <= MAX_RESPONSES
    return bool(fits and depth <= DOUBLE_WORD_DEPTH)


def _example(block: Block) -> tuple[Any, ...]:
    p, m = (part.shape[-1] for part in block.values)
    high, low = whole_numbers(2, p + 1, m)
    words = DoubleWord(high, EXAMPLE_LOW * low)
    coef, level = (DoubleWord(*(word[rows] for word in words)) for rows in (slice(p), [p]))
    return block, *map(example_standardisation, (p, m)), coef, level, DOUBLE_WORD_DEPTH


def _in_both_words(sums: Residuals) -> Residuals:
    return Residuals(two_sum(*sums.gradient), two_sum(*sums.total), sums.squares)


@replaces(standard.residual_products, _suits, Trial(_example, comparable=_in_both_words))
def _residual_products(
    block: Block,
    x: Standardisation,
    y: Standardisation,
    coef: DoubleWord,
    level: DoubleWord,
    depth: int,
) -> Residuals:
    backend = backend_of(block.x)
    p = block.x.shape[-1]

    def of_response(j: int) -> Array:
        """Rows for x, y and the constant, with a column for each word."""
        own = slice(j, j + 1)
        tiling = Tiling.of(block._replace(y=block.y[:, own]), p + 2)
        parts = backend.empty((tiling.slices, 2, p + 2), block.dtype)
        shifts = (x.shift, x.multiplier, *y.columns(own)[::2])
        model = (*(word.mT for word in coef.columns(own)), *level.columns(own))
        tiling.launch("residuals", *in_type((*shifts, *model), block.dtype), parts)
        return added_parts(backend.xp.reshape(parts, (-1, p + 2)), words=2)[0, ...].mT

    first, *others = map(of_response, range(block.y.shape[-1]))
    both = beside(first, *others) if others else first
    high = both[:, 0::2]
    low = both[:, 1::2]
    gradient = DoubleWord(high[:p, :], low[:p, :])
    return Residuals(gradient, DoubleWord(high[p + 1 :, :], low[p + 1 :, :]), high[p : p + 1, :])
