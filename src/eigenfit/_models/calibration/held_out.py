"""Each sample's prediction by a model that was fitted without it."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from eigenfit._engine.backend import to_numpy
from eigenfit._engine.primitives.blocks import Standardisation, row_weights
from eigenfit._engine.primitives.projection import standardise
from eigenfit._engine.sources import Source
from eigenfit._engine.sources.buckets import in_order_of

from .folds import Splits
from .summaries import FoldSummaries
from .validate import WIDE, Method, in_row_space


class HeldOut(NamedTuple):
    """For each row: sums over the times that it was held out. The responses are the columns."""

    errors: np.ndarray
    squares: np.ndarray
    times: np.ndarray

    @classmethod
    def once(cls, errors: np.ndarray) -> Self:
        return cls(errors, errors * errors, np.ones((len(errors), 1)))

    def predictions(self, y: np.ndarray) -> np.ndarray:
        """Their mean for a row that is held out several times, and NaN if it never is."""
        return np.asarray(y - self.errors / np.where(self.times > 0, self.times, np.nan))

    def rmse(self, weights: np.ndarray) -> np.ndarray:
        used = weights[:, 0] > 0
        squares, times = (weights[used].T @ part[used] for part in (self.squares, self.times))
        return np.asarray(np.sqrt(squares / times)[0])


def _folds(splits: Splits, has_weight: np.ndarray) -> Iterator[np.ndarray]:
    """The rows of each that has any weight, in the order of `FoldSummaries.batches`."""
    for codes, count in splits.rounds():
        sizes = np.bincount(codes, minlength=count)
        places = np.split(in_order_of(codes, len(sizes)), np.cumsum(sizes)[:-1])
        yield from (rows for rows in places[:count] if has_weight[rows].any())


def held_out_errors(
    source: Source, splits: Splits, method: Method, center: bool, scale: bool
) -> HeldOut:
    """`method` gives a path with one candidate, or with one for each response."""
    if source.columns >= WIDE * source.rows and not scale:
        source = in_row_space(source, center)
    p = source.columns
    y = source.host_responses()
    found = HeldOut(np.zeros(y.shape), np.zeros(y.shape), np.zeros((len(y), 1)))
    folds = _folds(splits, to_numpy(source.widened().gather(row_weights))[:, 0] > 0)
    for training, _, counts in FoldSummaries(source, splits, True, center).batches():
        path = method(training)
        coef = path.directions @ (path.filters * path.effects)
        for i, places in zip(range(len(counts)), folds, strict=False):
            high, low = (part[i, ...] for part in training.mean)
            how = Standardisation(high[:, :p], low[:, :p])
            rows = source.in_memory(places).widened().gather(standardise, how)
            errors = (y[places] - to_numpy(high[:, p:])) - to_numpy(
                rows @ coef[i, ...] + low[:, p:]
            )
            for sums, own in zip(found, HeldOut.once(errors), strict=True):
                sums[places] += own
    return found
