"""Cross-validation: the PCA of all rows but each fold's, as batches of weighted problems."""

import math
import numbers
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from .._backend import Array, spans, to_numpy
from .._input import Problem
from .._input.groups import read_groups
from .._input.options import check_count
from .._kernels.blocks import Block
from .._sources import Source

# Folds are solved together while their copies of the data hold no more values than this.
FOLD_BATCH_VALUES = 2**22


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


def fold_codes(folds: Any, problem: Problem) -> np.ndarray:
    """The fold of each row, from labels, or from a count of consecutive runs of rows."""
    rows = int(problem.source.rows)
    if isinstance(folds, numbers.Number):
        count = check_count("folds", folds, 2, rows, f"x has {rows} rows")
        return np.repeat(np.arange(count), rows // count + (np.arange(count) < rows % count))
    groups = read_groups(folds, "folds")
    problem.check_index(groups.codes)
    codes = to_numpy(groups.codes.values)
    if codes.shape != (rows,) or groups.missing or groups.size < 2:
        raise ValueError(
            f"folds must be a count, or {rows} labels of at least two groups with none missing. It "
            f"has shape {codes.shape}, {groups.size} groups and {groups.missing} missing labels."
        )
    return codes


def training_sets(problem: Problem, codes: np.ndarray) -> Iterator[tuple[Problem, Array]]:
    """Batches of problems that each leave out a fold, and masks (folds, n, 1) of those rows."""
    source = problem.source
    backend = source.backend
    step = max(1, FOLD_BATCH_VALUES // math.prod(source.data.x.shape))
    for start, stop in spans(int(codes.max()) + 1, step):
        held_out = backend.from_numpy(codes[:, None] == np.arange(start, stop)[:, None, None])
        x, y = (
            None if a is None else backend.xp.broadcast_to(a, (stop - start, *a.shape))
            for a in (source.data.x, source.data.y)
        )
        data = Block(x, y, backend.cast(~held_out, backend.wide))
        yield replace(problem, source=replace(source, data=data), by_rows=False), held_out
