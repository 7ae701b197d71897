"""The folds used when none are given: they spread sorted rows, and keep replicates together."""

import sys

import numpy as np

from eigenfit._engine.sources.buckets import in_order_of
from eigenfit._models.replicates import classes_of

DEFAULT_FOLDS = 10
# Pairs of (runs for each fold, most rows in a run); the one that allows the longest runs is used.
# Long runs keep neighbours together, and many runs spread sorted rows over the folds.
RUN_LENGTHS = ((1, 3), (2, 6), (5, sys.maxsize))
# A run is not drawn out so far that there would be fewer runs than this.
FEWEST_RUNS = 4


def _stratified(classes: np.ndarray) -> np.ndarray:
    """Each class cut into consecutive pieces, one for each fold."""
    sizes = np.bincount(classes)
    order = in_order_of(classes, len(sizes))
    places = np.empty_like(classes)
    places[order] = np.arange(len(order)) - (np.cumsum(sizes) - sizes)[classes[order]]
    return np.asarray((places * DEFAULT_FOLDS // sizes[classes] + classes) % DEFAULT_FOLDS)


def _dealt_runs(y: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Short runs of rows, dealt to the folds in turn, which spreads sorted rows over them all.

    A run goes on while the next row is of the same sample, or has the same y.
    """
    rows = len(y)
    length = max(1, *(min(rows // (DEFAULT_FOLDS * turns), most) for turns, most in RUN_LENGTHS))
    is_boundary = (samples != np.roll(samples, -1)) & np.any(y != np.roll(y, -1, axis=0), axis=-1)
    ends = [-1]
    while (first := ends[-1] + length) < rows - 1:
        ahead = is_boundary[first : ends[-1] + rows // FEWEST_RUNS + 1]
        ends.append(first + (int(ahead.argmax()) if len(ahead) else 0))
    return np.searchsorted(ends[1:], np.arange(rows)) % DEFAULT_FOLDS


def default_folds(y: np.ndarray, samples: np.ndarray) -> tuple[np.ndarray, str]:
    """A fold for each row, given the code of its sample; and how they were made, in words."""
    sizes = np.bincount(samples)
    order = in_order_of(samples, len(sizes))
    classes = classes_of(y)
    if classes is None:
        folds = _dealt_runs(y[order], samples[order])
        how = "of short runs of rows"
    else:
        folds = _stratified(classes[order])
        how = "that share out each class"
    # Each sample goes where its first row does.
    distinct, folds = np.unique(folds[np.cumsum(sizes) - sizes], return_inverse=True)
    return folds[samples], f"{len(distinct)} folds {how}"
