"""Training sets as masks on one copy of the rows, for a method that only multiplies by them.

All the folds then share each product, and nothing is summarised or merged. The rows are shifted to
a point within the range of every training set, so that centring the products cancels little.
"""

from collections.abc import Iterator

import numpy as np

from eigenfit._core.summary.solve import Summary
from eigenfit._engine.backend import Array, namespace, spans
from eigenfit._engine.linalg.double_word import two_sum
from eigenfit._engine.linalg.matrices import beside, root
from eigenfit._engine.primitives.blocks import Standardisation
from eigenfit._engine.primitives.projection import standardise
from eigenfit._engine.sources import Source

from .summaries import BATCH_VALUES
from .training import Mask, Training

# A mean within this many deviations of zero is left in the rows. It costs their products four bits.
NEAR_ZERO = 16


def _training(
    source: Source, x: Array, y: Array, shift: Array, mask: Mask, y_offset: Array, n: Array
) -> Training:
    """From rows less `shift`."""
    mean = two_sum(shift, beside(mask.offset, y_offset))
    of_source = source.rounding, source.is_coarse, source.dtype
    return Training(x, (y - y_offset) * mask.roots.mT, mean, n, n, *of_source, mask)


def unmasked(source: Source, summary: Summary) -> Training:
    """All the rows of an unweighted source in memory, whose `summary` is in plain units."""
    backend = source.backend
    xp = backend.xp
    p = source.columns
    high, low = summary.sums.mean
    spread = summary.given_spread
    shift = high
    if backend.known_any(abs(high[..., :p]) > NEAR_ZERO * spread[..., :p]):
        x = source.widened().gather(standardise, Standardisation(high[..., :p]))
    else:
        x = backend.cast(source.loaded_x(), high.dtype)
        shift = beside(xp.zeros_like(high[..., :p]), high[..., p:])
    offset = (high - shift) + low
    y = backend.cast(source.data.y, high.dtype) - shift[..., p:]
    roots = xp.broadcast_to(summary.n**-0.5, (*source.batch, 1, int(source.rows)))
    mask = Mask(roots, offset[..., :p], spread[..., :p])
    return _training(source, x, y, shift, mask, offset[..., p:], summary.n)


def masked(
    source: Source, folds: np.ndarray, count: int, is_used: np.ndarray, values: int
) -> Iterator[tuple[np.ndarray, Training]]:
    """The used rows outside each of `count` folds: a few folds at a time, and their training sets.

    A fold's model holds so many `values` for each row or column. A fold may be empty.
    """
    used = np.flatnonzero(is_used)
    anchors = used[np.unique(folds[used], return_index=True)[1]][:3]
    if len(anchors) == 3:
        # Every training set has two of these rows, and so their median is within its range.
        step = max(1, BATCH_VALUES // int(values * (source.rows + source.columns)))
        rows = _ShiftedRows(source, anchors)
        for start, stop in spans(count, step):
            some = np.arange(start, stop)
            yield some, rows.training(is_used & (folds != some[:, None]))
        return
    for fold in range(count):
        is_in = is_used & (folds != fold)
        yield (
            np.array([fold]),
            _ShiftedRows(source, np.full(3, is_in.argmax())).training(is_in[None]),
        )


class _ShiftedRows:
    """x and y less the median of three rows. Their squares must be within the float's range."""

    def __init__(self, source: Source, anchors: np.ndarray) -> None:
        backend = source.backend
        xp = backend.xp
        p = source.columns
        x = source.loaded_x()
        y = source.data.y
        a, b, c = (beside(x[i : i + 1, :], y[i : i + 1, :]) for i in anchors.tolist())
        median = xp.maximum(xp.minimum(a, b), xp.minimum(xp.maximum(a, b), c))
        self.source = source
        self.shift = backend.cast(median, backend.widest_float)
        self.x = source.widened().gather(standardise, Standardisation(self.shift[:, :p]))
        self.y = backend.cast(y, backend.widest_float) - self.shift[:, p:]

    def training(self, is_in: np.ndarray) -> Training:
        """For each row of `is_in`."""
        source = self.source
        backend = source.backend
        xp = namespace(self.x)
        counts = is_in.sum(axis=1, keepdims=True)
        shares = backend.from_numpy(is_in / counts, self.x.dtype)
        n = backend.from_numpy(counts[..., None].astype(float), self.x.dtype)
        offset = (shares @ self.x)[:, None, :]
        spread = root((shares @ (self.x * self.x))[:, None, :] - offset * offset)
        mask = Mask(xp.sqrt(shares)[:, None, :], offset, spread)
        return _training(source, self.x, self.y, self.shift, mask, (shares @ self.y)[:, None, :], n)
