"""The `folds` argument, in each of its forms, as labels for the rows."""

import numbers
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from eigenfit._data import Problem
from eigenfit._data.coordinates import check_indexes
from eigenfit._data.levels import read_factor, spelt_once
from eigenfit._data.options import check_choice, check_count
from eigenfit._models.replicates import find_replicates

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
    def is_partition(self) -> bool:
        """Whether each row is held out once, and is otherwise fitted."""
        return len(self.folds) == 1 and bool(self.labels.max() < self.folds[0])

    @property
    def fewest_training_rows(self) -> int:
        sizes = [np.bincount(column, minlength=f + 1) for column, f in self.rounds()]
        return min(
            int(n[: f + 1].sum() - n[:f].max()) for n, f in zip(sizes, self.folds, strict=True)
        )

    def rounds(self) -> Iterator[tuple[np.ndarray, int]]:
        return zip(self.labels.T, self.folds, strict=True)


class Folds(NamedTuple):
    """The splits, and what a result keeps of them."""

    splits: Splits
    description: str
    groups: np.ndarray | None = None
    """A code for each row, where rows were labelled or searched for replicates."""
    is_labelled: bool = False
    rule: str | int | None = "default"
    """What would make the same splits of the same rows again, unless they were given."""

    @classmethod
    def of_rows(cls, rows: int) -> "Folds":
        return cls(Splits.of(np.arange(rows)), "one row at a time")

    @classmethod
    def of_samples(cls, samples: np.ndarray) -> "Folds":
        if not (replicates := _replicates_in_words(samples)):
            return cls.of_rows(len(samples))
        return cls(Splits.of(samples), f"one sample at a time{replicates}", samples)

    @classmethod
    def dealt(cls, y: np.ndarray, samples: np.ndarray) -> "Folds":
        codes, description = default_folds(y, samples)
        return cls(Splits.of(codes), description + _replicates_in_words(samples), samples)


def _replicates_in_words(samples: np.ndarray) -> str:
    sizes = np.bincount(samples)
    if not (sets := np.count_nonzero(sizes > 1)):
        return ""
    where = f"in {sets} sets" if sets > 1 else "in one set"
    return f", with replicates together ({sizes[sizes > 1].sum()} near copies in x, {where})"


def _from_pairs(pairs: Iterable[Any], rows: int) -> Splits:
    """Splits that are each other's complements share a round, and so share their summaries."""
    rounds: list[np.ndarray] = []
    folds: list[int] = []
    free = -2
    unused = -1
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


def read_folds(folds: Any, problem: Problem) -> Folds:
    """By default, from "loo", a count of consecutive runs, a splitter, its splits, or labels."""
    source = problem.source
    rows = int(problem.source.rows)
    if folds is None:
        return Folds.dealt(source.host_responses(), find_replicates(source))
    if isinstance(folds, str):
        check_choice("folds", folds, ("loo",))
        return Folds.of_rows(rows)._replace(rule="loo")
    if isinstance(folds, numbers.Number):
        count = check_count("folds", folds, 2, rows, f"x has {rows} rows")
        codes = np.repeat(np.arange(count), rows // count + (np.arange(count) < rows % count))
        return Folds(Splits.of(codes), f"{count} folds of consecutive rows", rule=count)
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
        description = f"the test rows of each split given ({len(folds)})"
        return Folds(_from_pairs(folds, rows), description, rule=None)
    codes = group_codes(folds, "folds", problem)
    description = f"the rows of one label at a time ({codes.max() + 1} labels)"
    return Folds(Splits.of(codes), description, codes, is_labelled=True, rule=None)


def independent_rows(values: np.ndarray, codes: np.ndarray) -> float:
    """How many independent rows `values` is worth in these groups: n over Kish's design effect."""
    n = len(codes)
    sizes = np.bincount(codes)
    centred = values - values.mean(axis=0, dtype=np.float64)
    squares = float(np.sum(centred**2))
    groups = np.count_nonzero(sizes)
    if groups == n or not squares > 0:
        return n
    divisors = np.maximum(sizes, 1)
    between = sum(np.sum(np.bincount(codes, column) ** 2 / divisors) for column in centred.T)
    correlation = max(0.0, 1 - (squares - between) / (n - groups) / (squares / (n - 1)))
    return max(2.0, float(n / (1 + (sizes @ sizes / n - 1) * correlation)))


def group_codes(labels: Any, name: str, problem: Problem) -> np.ndarray:
    """A code from zero for each row, from labels of at least two groups."""
    _, codes, levels, index, _ = spelt_once(read_factor(labels, name), labels)
    rows = int(problem.source.rows)
    check_indexes({"x": problem.index, name: index})
    if (missing := np.count_nonzero(codes < 0)) or len(codes) != rows or len(levels) < 2:
        raise ValueError(
            f"{name} must be {rows} labels of at least two groups, with none missing. It has "
            f"shape {codes.shape}, {len(levels)} groups and {missing} missing labels."
        )
    return codes
