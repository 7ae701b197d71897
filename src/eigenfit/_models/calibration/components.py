"""What `pcr` and `pls` share: a number of components, given or cross-validated."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import numpy as np

from eigenfit._data import Problem
from eigenfit._data.caller import warn
from eigenfit._data.options import check_choice, check_count
from eigenfit._engine.backend import Native
from eigenfit._engine.sources import Source
from eigenfit._models.hints import A, Count
from eigenfit._models.result import static

from .folds import Splits, read_folds
from .held_out import HeldOut, held_out_errors
from .paths import Path
from .result import Calibration
from .training import Training
from .validate import Validated

DEFAULT_MAX_K = 200


class ComponentOptions(TypedDict, total=False):
    scale: bool
    folds: Any
    max_k: Count | None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ComponentCalibration(Calibration[A]):
    """Row i of each curve is for i + 1 components."""

    k: int = static()
    """The number of components in use."""
    is_scaled: bool = static()
    """Whether each variable was divided by its standard deviation."""
    is_chosen: bool = static()
    """Whether cross-validation set k."""

    def _candidates(self) -> tuple[str, np.ndarray, Any]:
        count = 0 if self.cv_mse is None else self.cv_mse.shape[0]
        return "components", np.arange(1, count + 1), self.k - 1

    def _path_for(self, training: Training) -> Path:
        """Up to k components."""
        raise NotImplementedError

    def _held_out_errors(self, source: Source, splits: Splits) -> HeldOut:
        fewest = splits.fewest_training_rows
        check_count("k", self.k, 1, fewest - 1, f"the smallest training set has {fewest} rows")
        return self._errors_of_refits(source, splits)

    def _errors_of_refits(self, source: Source, splits: Splits) -> HeldOut:
        def at_k(training: Training) -> Path:
            path = self._path_for(training)
            return path._replace(filters=path.filters[..., -1:])

        return held_out_errors(source, splits, at_k, True, self.is_scaled)

    def _choice_notes(self, mean: np.ndarray | None) -> list[str]:
        why = " is the smallest within one standard error of the best"
        why += " for every response" * (self._n_responses > 1)
        notes = [f"k = {self.k}{why * self.is_chosen}"]
        if mean is not None and np.argmin(mean) == len(mean) - 1:
            more = ", so more components may do better" * (len(mean) < self._n_predictors)
            notes.append(f"The best is the last tried, k = {len(mean)}{more}")
        return notes

    def _repr(self) -> str:
        shape = f"k={self.k}, predictors={self._n_predictors}"
        return self._described(shape, lambda: f"n_samples={int(self.n_samples)}")


class Choice(NamedTuple):
    k: int
    max_k: int
    taken: int
    """Which of the curves."""
    validated: Validated
    fields: dict[str, Native]


def is_validated(k: Any, folds: Any) -> bool:
    """Whether there is a curve to find. With a whole k, that is if folds are given."""
    return check_choice("k", k, ("cv",)) == "cv" if isinstance(k, str) else folds is not None


def choose_components(
    problem: Problem,
    k: Any,
    folds: Any,
    max_k: Count | None,
    validate: Callable[[Splits, int], Validated],
) -> Choice:
    """`validate` gives one or more curves, up to some number of components.

    The last decides k, and gives way to the first if that does as well there.
    """
    source = problem.source
    folds = read_folds(folds, problem)
    splits = folds.splits
    fewest = splits.fewest_training_rows
    p = source.columns
    is_chosen = isinstance(k, str)
    limit = min(fewest - 1, p)
    why = f"the smallest training set has {fewest} rows of {p} variables"
    least = 1 if is_chosen else check_count("k", k, 1, limit, why)
    is_capped = is_chosen and max_k is None and limit > DEFAULT_MAX_K
    default = min(DEFAULT_MAX_K, max(limit, 1)) if is_chosen else least
    most = check_count("max_k", default if max_k is None else max_k, least, limit, why)

    validated = validate(splits, most)
    usual = validated.curves[0]
    judge = validated.curves[-1].by_skill()
    if is_capped and judge.mean[:, 0].argmin() == most - 1:
        advice = f"More may do better: raise max_k, up to {limit}."
        warn(f"The best of {most} components is the last. {advice}")
    k = 1 + judge.within_one_error() if is_chosen else least
    taken = len(validated.curves) - 1 if usual.neglects_any(judge, k - 1) else 0
    fields = validated.curves[taken].fields(problem, folds, validated.whole.n, judge)
    return Choice(k, most, taken, validated, fields | {"is_chosen": is_chosen})
