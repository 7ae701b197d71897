"""Cross-validation: the PCA of all rows but each fold's, as batches of weighted problems."""

import math
import numbers
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from .._backend import Array, compiled, namespace, spans, to_numpy, tree_map
from .._input import Problem
from .._input.arrays import in_memory
from .._input.coordinates import check_indexes
from .._input.groups import read_groups
from .._input.options import check_count
from .._linalg.entries import largest, ratio
from .._primitives.blocks import Block
from .._sources import Source

# Folds are solved together while their copies of the data hold no more values than this.
FOLD_BATCH_VALUES = 2**22
DEFAULT_FOLDS = 10
# Pairs of (runs for each fold, most rows in a run); the one that allows the longest runs is used.
# Long runs keep replicates together, and many runs spread sorted rows over the folds.
RUN_LENGTHS = ((1, 3), (2, 6), (5, sys.maxsize))
# Neighbours are replicates if their squared distance is under this share of that between others...
REPLICATE_DISTANCE = 0.1
# ...unless so many are alike that there would be fewer runs than this.
FEWEST_RUNS = 4


@compiled
def _distances(x: Array, lag: int) -> Array:
    """The squared distance from each row to a later one, with every variable in its own units."""
    xp = namespace(x)
    z = ratio(x - x[:1, :], largest(abs(x - x[:1, :]), -2))
    z = ratio(z, xp.std(z, axis=0, keepdims=True))
    return xp.sum((z - xp.roll(z, -lag, axis=0)) ** 2, axis=-1)


def _dealt_runs(source: Source) -> np.ndarray:
    """Short runs of rows, dealt to the folds in turn.

    Dealing spreads sorted rows over all the folds. A run goes on while the next row looks like a
    replicate, with the same y or nearly the same x, so that replicates are held out together.
    """
    rows, xp = int(source.rows), source.backend.xp
    length = max(1, *(min(rows // (DEFAULT_FOLDS * turns), most) for turns, most in RUN_LENGTHS))
    with source.backend.scope():
        x, y = source.backend.cast(source.data.x, source.dtype), source.data.y
        steps, typical = (to_numpy(_distances(x, lag)) for lag in (1, rows // 2))
        new_y = to_numpy(xp.any(y != xp.roll(y, -1, axis=0), axis=-1))
    is_boundary = new_y & (steps > REPLICATE_DISTANCE * np.median(typical))
    ends = [-1]
    while (first := ends[-1] + length) < rows - 1:
        ahead = is_boundary[first : ends[-1] + rows // FEWEST_RUNS + 1]
        ends.append(first + (int(ahead.argmax()) if len(ahead) else 0))
    return np.searchsorted(ends[1:], np.arange(rows)) % DEFAULT_FOLDS


def fold_codes(folds: Any, problem: Problem) -> np.ndarray:
    """The fold of each row: by default, from a count of consecutive runs, or from labels."""
    rows = int(problem.source.rows)
    if folds is None:
        return _dealt_runs(problem.source)
    if isinstance(folds, numbers.Number):
        count = check_count("folds", folds, 2, rows, f"x has {rows} rows")
        return np.repeat(np.arange(count), rows // count + (np.arange(count) < rows % count))
    return group_codes(folds, "folds", problem)


def group_codes(labels: Any, name: str, problem: Problem) -> np.ndarray:
    """A code from zero for each row, from labels of at least two groups."""
    rows, groups = int(problem.source.rows), read_groups(labels, name)
    check_indexes({"x": problem.index, name: groups.codes.row_labels})
    codes = to_numpy(in_memory(groups.codes).values)
    if codes.shape != (rows,) or groups.missing or groups.size < 2:
        raise ValueError(
            f"{name} must be {rows} labels of at least two groups, with none missing. It has "
            f"shape {codes.shape}, {groups.size} groups and {groups.missing} missing labels."
        )
    return codes


def _repeated(copies: int, array: Array) -> Array:
    return namespace(array).broadcast_to(array, (copies, *array.shape))


def training_sets(problem: Problem, codes: np.ndarray) -> Iterator[tuple[Problem, np.ndarray]]:
    """Batches of problems that each leave out a fold, and masks (folds, n, 1) of those rows."""
    source = problem.source
    backend = source.backend
    step = max(1, FOLD_BATCH_VALUES // math.prod(source.data.x.shape))
    for start, stop in spans(int(codes.max()) + 1, step):
        held_out = codes[:, None] == np.arange(start, stop)[:, None, None]
        x, y = tree_map(partial(_repeated, stop - start), source.data[:2])
        data = Block(x, y, backend.from_numpy(1.0 - held_out, backend.widest_float))
        yield replace(problem, source=replace(source, data=data), by_rows=False), held_out
