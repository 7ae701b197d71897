"""The `folds` argument, in each of its forms, as labels for the rows."""

import numbers
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._backend import Array, compiled, namespace, to_numpy
from .._input import Problem
from .._input.coordinates import check_indexes
from .._input.levels import read_factor
from .._input.options import check_choice, check_count
from .._linalg.entries import largest, ratio
from .._sources import Source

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


class Splits(NamedTuple):
    """Rounds of cross-validation. In each, every fold is held out in turn."""

    labels: np.ndarray
    """(n, rounds). After a round's folds come two labels more: for the rows that are always in its
    training sets, and for those that never are."""
    folds: tuple[int, ...]

    @classmethod
    def of(cls, codes: np.ndarray) -> "Splits":
        return cls(codes[:, None], (int(codes.max()) + 1,))

    @property
    def fewest_training_rows(self) -> int:
        sizes = [np.bincount(column, minlength=f + 1) for column, f in self.rounds()]
        return min(
            int(n[: f + 1].sum() - n[:f].max()) for n, f in zip(sizes, self.folds, strict=True)
        )

    def rounds(self) -> Iterator[tuple[np.ndarray, int]]:
        return zip(self.labels.T, self.folds, strict=True)


def is_small(source: Source) -> bool:
    return source.rows * source.columns <= SMALL_DATA or source.rows <= source.columns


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
    Large data has runs so long that few replicates are parted, and is not read for this.
    """
    rows, y = int(source.rows), source.host_responses()
    length = max(1, *(min(rows // (DEFAULT_FOLDS * turns), most) for turns, most in RUN_LENGTHS))
    is_boundary = np.any(y != np.roll(y, -1, axis=0), axis=-1)
    # Responses of two values mark classes, whose rows share them without being replicates.
    is_boundary |= np.all((y == y.min(axis=0)) | (y == y.max(axis=0)))
    if is_small(source):
        x = source.backend.cast(source.data.x, source.dtype)
        steps, typical = (to_numpy(_distances(x, lag)) for lag in (1, rows // 2))
        is_boundary &= steps > REPLICATE_DISTANCE * np.median(typical)
    ends = [-1]
    while (first := ends[-1] + length) < rows - 1:
        ahead = is_boundary[first : ends[-1] + rows // FEWEST_RUNS + 1]
        ends.append(first + (int(ahead.argmax()) if len(ahead) else 0))
    return np.searchsorted(ends[1:], np.arange(rows)) % DEFAULT_FOLDS


def _from_pairs(pairs: Iterable[Any], rows: int) -> Splits:
    """Splits that are each other's complements share a round, and so share their summaries."""
    rounds: list[np.ndarray] = []
    folds: list[int] = []
    free, unused = -2, -1
    for pair in pairs:
        train, test = (np.arange(rows)[np.asarray(part)] for part in pair)
        times = np.bincount(np.concatenate([train, test]), minlength=rows)
        if times.max(initial=0) > 1 or not (len(train) and len(test)):
            raise ValueError(
                "Each split of folds needs training rows and test rows, with no row twice."
            )
        fits = rounds and np.array_equal(rounds[-1] == unused, times == 0)
        if not (fits and np.all(rounds[-1][test] == free)):
            rounds.append(np.where(times > 0, free, unused).astype(np.int32))
            folds.append(0)
        rounds[-1][test] = folds[-1]
        folds[-1] += 1
    if not rounds:
        raise ValueError("folds gave no splits. If it is a generator, make a new one.")
    labels = np.stack(rounds, axis=1)
    return Splits(np.where(labels < 0, labels - free + np.array(folds), labels), tuple(folds))


def _is_pair(item: Any) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2 and np.ndim(item[0]) == 1


def is_leave_one_out(folds: Any) -> bool:
    return isinstance(folds, str) and check_choice("folds", folds, ("loo",)) == "loo"


def read_splits(folds: Any, problem: Problem) -> Splits:
    """By default, from "loo", a count of consecutive runs, a splitter, its splits, or labels."""
    source, rows = problem.source, int(problem.source.rows)
    if folds is None:
        return Splits.of(_dealt_runs(source))
    if is_leave_one_out(folds):
        return Splits.of(np.arange(rows))
    if isinstance(folds, numbers.Number):
        count = check_count("folds", folds, 2, rows, f"x has {rows} rows")
        return Splits.of(
            np.repeat(np.arange(count), rows // count + (np.arange(count) < rows % count))
        )
    if hasattr(folds, "get_n_splits"):
        y = source.host_responses()
        try:
            folds = list(folds.split(np.empty((rows, 1)), y[:, 0] if problem.one_response else y))
        except ValueError as error:
            raise ValueError(
                f"folds could not split the rows: {error} For a splitter that needs groups or "
                "classes, pass folds=splitter.split(x, classes, groups), or the groups themselves."
            ) from None
    folds = list(folds) if isinstance(folds, Iterator) else folds
    if isinstance(folds, list | tuple) and (not folds or _is_pair(folds[0])):
        return _from_pairs(folds, rows)
    return Splits.of(group_codes(folds, "folds", problem))


def group_codes(labels: Any, name: str, problem: Problem) -> np.ndarray:
    """A code from zero for each row, from labels of at least two groups."""
    rows, (_, codes, levels, index) = int(problem.source.rows), read_factor(labels, name)
    check_indexes({"x": problem.index, name: index})
    if (missing := np.count_nonzero(codes < 0)) or len(codes) != rows or len(levels) < 2:
        raise ValueError(
            f"{name} must be {rows} labels of at least two groups, with none missing. It has "
            f"shape {codes.shape}, {len(levels)} groups and {missing} missing labels."
        )
    return codes
