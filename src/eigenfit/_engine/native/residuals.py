"""The residuals of `_engine/primitives/residuals.py`. They are in double words at every depth."""

from typing import Any

import numpy as np

from eigenfit._engine.backend import Native, tree_map
from eigenfit._engine.linalg.double_word import DoubleWord, add
from eigenfit._engine.primitives.blocks import Standardisation
from eigenfit._engine.primitives.residuals import DOUBLE_WORD_DEPTH, Residuals

from .launch import column_panels, rows_of

# The multiply-adds that one value of x costs for each response, in double words.
EXACT_WORK = 32
# Beyond this many responses, BLAS finds plain residuals faster than the kernel finds exact ones.
MAX_PLAIN_RESPONSES = 2
RESPONSES_PER_TASK = 8


def _added_exactly(parts: DoubleWord) -> DoubleWord:
    """Over the third axis from the end, whose length is a power of two."""
    while parts.high.shape[-3] > 1:
        parts = add(*(DoubleWord(*(word[..., i::2, :, :] for word in parts)) for i in (0, 1)))
    return DoubleWord(*(word[..., 0, :, :] for word in parts))


def residual_products(
    block: Any, x: Standardisation, y: Standardisation, coef: Native, level: Native, depth: int
) -> Any:
    p, m = coef.high.shape[-2:]
    if depth > DOUBLE_WORD_DEPTH or (depth == 0 and m > MAX_PLAIN_RESPONSES):
        return NotImplemented
    job = rows_of(block, coef.high, with_y=True)
    if job is None or job.drop_missing or block.dtype != np.float64:
        return NotImplemented

    multiplier = 1.0 if x.multiplier is None else x.multiplier
    shift = np.zeros((*job.batch, 1, p + m))
    model = np.zeros((*job.batch, m, 2, p + 2))
    shift[..., :p], shift[..., p:] = (0.0 if how.shift is None else how.shift for how in (x, y))
    for word in (0, 1):
        model[..., word, :p] = -coef[word].mT * multiplier
        model[..., word, p : p + 1] = -level[word].mT
    model[..., 0, p + 1 :] = 1.0 if y.multiplier is None else y.multiplier.mT
    job = job.given(shift=shift, operand=model.reshape(*job.batch, m, -1))
    panels = column_panels(m, RESPONSES_PER_TASK)
    work = EXACT_WORK * m * p / (p + m)
    parts = job.sums_of_parts("residual_products", panels, work, (m, 2 * (p + 2)))[0]

    sums = _added_exactly(DoubleWord(parts[..., : p + 2], parts[..., p + 2 :]))
    gradient = sums.columns(slice(p)).scaled(multiplier)
    total = sums.columns(slice(p, p + 1))
    squares = sums.high[..., p + 1 :]
    return tree_map(lambda array: array.mT, Residuals(gradient, total, squares))
