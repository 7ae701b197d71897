"""The folds used when none are given: they spread sorted rows, and keep replicates together."""

import sys

import numpy as np

from .._backend import Array, compiled, namespace, to_numpy
from .._linalg.entries import largest, ratio
from .._sources import Source
from .._sources.buckets import in_order_of

DEFAULT_FOLDS = 10
# Pairs of (runs for each fold, most rows in a run); the one that allows the longest runs is used.
# Long runs keep replicates together, and many runs spread sorted rows over the folds.
RUN_LENGTHS = ((1, 3), (2, 6), (5, sys.maxsize))
# Neighbours are replicates if their squared distance is under this share of that between others...
REPLICATE_DISTANCE = 0.1
# ...unless so many are alike that there would be fewer runs than this.
FEWEST_RUNS = 4
# Up to this many values, or if it is wide, data is read into memory once and for all.
SMALL_DATA = 2**22


def is_small(source: Source) -> bool:
    return source.rows * source.columns <= SMALL_DATA or source.rows <= source.columns


@compiled
def _distances(x: Array, lag: int) -> Array:
    """The squared distance from each row to a later one, with every variable in its own units."""
    xp = namespace(x)
    z = ratio(x - x[:1, :], largest(abs(x - x[:1, :]), -2))
    z = ratio(z, xp.std(z, axis=0, keepdims=True))
    return xp.sum((z - xp.roll(z, -lag, axis=0)) ** 2, axis=-1)


def _differs_from_next(source: Source) -> np.ndarray:
    """Whether each row's x is too far from the next to be a replicate. Large data is not read."""
    rows = int(source.rows)
    if not is_small(source):
        return np.ones(rows, bool)
    x = source.backend.cast(source.data.x, source.dtype)
    steps, typical = (to_numpy(_distances(x, lag)) for lag in (1, rows // 2))
    return np.asarray(steps > REPLICATE_DISTANCE * np.median(typical))


def _classes(y: np.ndarray) -> np.ndarray | None:
    """Each row's class, if the responses are indicators of which at most one is on."""
    is_on = y != y.min(axis=0)
    if np.any(is_on & (y != y.max(axis=0))) or is_on.sum(axis=1).max() > 1:
        return None
    return np.asarray(is_on @ np.arange(1, y.shape[1] + 1))


def _stratified(classes: np.ndarray, is_boundary: np.ndarray) -> np.ndarray:
    """Each class cut into consecutive pieces, one for each fold, that keep replicates together."""
    sizes = np.bincount(classes)
    order = in_order_of(classes, len(sizes))
    places = np.empty_like(classes)
    places[order] = np.arange(len(order)) - (np.cumsum(sizes) - sizes)[classes[order]]
    is_first = np.r_[True, is_boundary[:-1] | (classes[1:] != classes[:-1])]
    runs = np.cumsum(is_first) - 1
    # Rows so alike that they make up most of their class are the class, and not replicates.
    is_class = 2 * np.bincount(runs)[runs] > sizes[classes]
    places = np.where(is_class, places, places[is_first][runs])
    folds = (places * DEFAULT_FOLDS // sizes[classes] + classes) % DEFAULT_FOLDS
    return np.asarray(np.unique(folds, return_inverse=True)[1])


def _dealt_runs(y: np.ndarray, is_boundary: np.ndarray) -> np.ndarray:
    """Short runs of rows, dealt to the folds in turn.

    Dealing spreads sorted rows over all the folds. A run goes on while the next row looks like a
    replicate, with the same y or nearly the same x, so that replicates are held out together.
    Large data has runs so long that few replicates are parted.
    """
    rows = len(y)
    length = max(1, *(min(rows // (DEFAULT_FOLDS * turns), most) for turns, most in RUN_LENGTHS))
    is_boundary = is_boundary & np.any(y != np.roll(y, -1, axis=0), axis=-1)
    ends = [-1]
    while (first := ends[-1] + length) < rows - 1:
        ahead = is_boundary[first : ends[-1] + rows // FEWEST_RUNS + 1]
        ends.append(first + (int(ahead.argmax()) if len(ahead) else 0))
    return np.searchsorted(ends[1:], np.arange(rows)) % DEFAULT_FOLDS


def default_folds(source: Source) -> np.ndarray:
    """A fold for each row."""
    y, is_boundary = source.host_responses(), _differs_from_next(source)
    classes = _classes(y)
    return _dealt_runs(y, is_boundary) if classes is None else _stratified(classes, is_boundary)
