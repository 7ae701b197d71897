"""Each sample's prediction by a model that was fitted without it."""

from collections.abc import Iterator

import numpy as np

from eigenfit._engine.backend import to_numpy
from eigenfit._engine.primitives.blocks import Standardisation, row_weights
from eigenfit._engine.primitives.projection import standardise
from eigenfit._engine.sources import Source
from eigenfit._engine.sources.buckets import in_order_of

from .folds import Splits
from .summaries import FoldSummaries
from .validate import WIDE, Method, in_row_space


def _folds(splits: Splits, has_weight: np.ndarray) -> Iterator[np.ndarray]:
    """The rows of each that has any weight, in the order of `FoldSummaries.batches`."""
    for codes, count in splits.rounds():
        sizes = np.bincount(codes, minlength=count)
        places = np.split(in_order_of(codes, len(sizes)), np.cumsum(sizes)[:-1])
        yield from (rows for rows in places[:count] if has_weight[rows].any())


def held_out_predictions(
    source: Source, splits: Splits, method: Method, center: bool, scale: bool
) -> np.ndarray:
    """(n, m): their mean for a row that is held out several times, and NaN if it never is.

    `method` gives a path with one candidate, or with one for each response.
    """
    if source.columns >= WIDE * source.rows and not scale:
        source = in_row_space(source, center)
    p = source.columns
    sums = np.zeros((int(source.rows), source.responses))
    times = np.zeros((len(sums), 1))
    folds = _folds(splits, to_numpy(source.widened().gather(row_weights))[:, 0] > 0)
    for training, _, counts in FoldSummaries(source, splits, True, center).batches():
        path = method(training)
        coef = path.directions @ (path.filters * path.effects)
        for i, places in zip(range(len(counts)), folds, strict=False):
            high, low = (part[i, ...] for part in training.mean)
            how = Standardisation(high[:, :p], low[:, :p])
            rows = source.in_memory(places).widened().gather(standardise, how)
            sums[places] += to_numpy(rows @ coef[i, ...] + low[:, p:] + high[:, p:])
            times[places] += 1
    return np.asarray(sums / np.where(times > 0, times, np.nan))
