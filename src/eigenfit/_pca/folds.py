"""Cross-validation: the PCA of all rows but each fold's, as batches of weighted problems."""

import math
import numbers
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from .._backend import Array, compiled, namespace, spans, to_numpy
from .._input import Problem
from .._input.arrays import in_memory
from .._input.groups import read_groups
from .._input.options import check_count
from .._kernels.blocks import Block, prepare
from .._kernels.matrices import largest, ratio, total
from .._sources import Source

# Folds are solved together while their copies of the data hold no more values than this.
FOLD_BATCH_VALUES = 2**22
DEFAULT_FOLDS = 10
# A run has up to 3 rows if each fold then still gets one, up to 6 if each gets two, and any length
# that gives each five. Longer runs protect more replicates, and more turns suit sorted rows.
RUN_LENGTHS = ((1, 3), (2, 6), (5, sys.maxsize))


def whole_matrix(problem: Problem, function: str) -> Problem:
    """One problem, dense and in memory, for a function that goes over it many times."""
    source = problem.source
    if source.batch:
        raise ValueError(f"{function} takes one matrix, but x has batch axes {source.batch}.")
    if not source.is_concrete:
        raise TypeError(
            f"{function} decides by the values, so it cannot be traced. Call it eagerly."
        )
    if type(source) is not Source:
        raise TypeError(
            f"{function} needs x as a dense array in memory, not sparse, lazy or on disk. "
            "Load it, or a random sample of its rows."
        )
    return problem


@compiled
def _steps(x: Array) -> Array:
    """The squared distance from each row to the next, with every variable in its own units."""
    xp = namespace(x)
    changes = x[1:, :] - x[:-1, :]
    changes = ratio(changes, largest(xp.abs(changes), -2)) ** 2
    return xp.sum(ratio(changes, total(changes, -2)), axis=-1)


def _dealt_runs(source: Source) -> np.ndarray:
    """Short runs of rows, dealt to the folds in turn.

    Dealing spreads sorted rows over all the folds, and runs keep neighbouring replicates together.
    Each run ends where neighbours differ most, so it seldom ends among replicates.
    """
    rows = int(source.rows)
    length = max(1, *(min(rows // (DEFAULT_FOLDS * turns), most) for turns, most in RUN_LENGTHS))
    if length == 1:
        return np.arange(rows) % DEFAULT_FOLDS
    with source.backend.scope():
        steps = to_numpy(_steps(prepare(source.data, source.reading).x))
    windows = steps[: len(steps) // length * length].reshape(-1, length)
    ends = length * np.arange(len(windows)) + windows.argmax(axis=1)
    return np.searchsorted(ends, np.arange(rows)) % DEFAULT_FOLDS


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
    problem.check_index(groups.codes)
    codes = to_numpy(in_memory(groups.codes).values)
    if codes.shape != (rows,) or groups.missing or groups.size < 2:
        raise ValueError(
            f"{name} must be {rows} labels of at least two groups, with none missing. It has "
            f"shape {codes.shape}, {groups.size} groups and {groups.missing} missing labels."
        )
    return codes


def training_sets(problem: Problem, codes: np.ndarray) -> Iterator[tuple[Problem, np.ndarray]]:
    """Batches of problems that each leave out a fold, and masks (folds, n, 1) of those rows."""
    source = problem.source
    backend = source.backend
    step = max(1, FOLD_BATCH_VALUES // math.prod(source.data.x.shape))
    for start, stop in spans(int(codes.max()) + 1, step):
        held_out = codes[:, None] == np.arange(start, stop)[:, None, None]
        x, y = (
            None if a is None else backend.xp.broadcast_to(a, (stop - start, *a.shape))
            for a in (source.data.x, source.data.y)
        )
        data = Block(x, y, backend.from_numpy(1.0 - held_out, backend.wide))
        yield replace(problem, source=replace(source, data=data), by_rows=False), held_out
