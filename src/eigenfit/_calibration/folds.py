"""The `folds` argument, in each of its forms, as labels for the rows."""

import numbers
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._input import Problem
from .._input.coordinates import check_indexes
from .._input.levels import read_factor
from .._input.options import check_choice, check_count
from .default_folds import default_folds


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
        return Splits.of(default_folds(source))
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
