"""A fit's predicted means for the levels of a factor, and their differences."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from eigenfit._data.formula.design import Design
from eigenfit._data.formula.grid import Settings, rows_at, setting_named, usual_values
from eigenfit._data.levels import Levels
from eigenfit._engine.backend import HOST, check_fits, to_numpy
from eigenfit._models.hints import A
from eigenfit._models.result import scoped, static

from .contrasts import test_contrast
from .hypothesis import Hypothesis
from .solution import Regression
from .tested import Contrast

# A test holds its matrix, and an estimate for each response, about this many times over.
TEST_COPIES = 8

Items = tuple[tuple[str, tuple[Any, ...]], ...]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Means(Contrast[A]):
    """Predicted means, on the scale of the formula's response."""

    _solution: Regression
    _shown: Items = static()
    """The values of the variables of `by`, and then of those that are compared."""
    _n_by: int = static()
    _held: Items = static()

    @scoped
    def pairwise(self) -> Contrast[A]:
        """The differences 1-2, 1-3, 2-3 and so on, within each combination of `by`.

        Their joint test is that the means are equal.
        """
        solution = self._solution
        by = dict(self._shown[: self._n_by])
        names = _names(dict(self._shown[self._n_by :]))
        if len(names) < 2:
            raise ValueError(
                "There is one mean, and so no pair. For a number, give the values to compare, as "
                'in at={"x": [1, 2]}.'
            )
        rows = rows_at(_design(solution), dict(self._shown), dict(self._held))
        count = len(rows) * (len(names) - 1) // 2
        size = 8.0 * TEST_COPIES * count * math.prod(solution.ok.shape)
        size *= rows.shape[1] + solution._n_responses
        check_fits(HOST, size, f"A table of {count:,} pairs", "Choose some levels with at=.")

        first, second = np.triu_indices(len(names), 1)
        rows = rows.reshape(-1, len(names), rows.shape[1])
        differences = (rows[:, first] - rows[:, second]).reshape(count, -1)
        if not differences.any():
            raise ValueError("The formula makes these means equal. Choose other values for at=.")
        pairs = [f"{names[i]} - {names[j]}" for i, j in zip(first, second, strict=True)]
        test = _tested(solution, differences, {**by, "contrast" + "_" * ("contrast" in by): pairs})
        test = replace(test, _compared=len(names))
        return test._across_responses(self.labels) if test.ok.ndim > self.ok.ndim else test

    @property
    def _title(self) -> str:
        return "Predicted means"

    @property
    def _is_family(self) -> bool:
        return False

    def _notes(self) -> list[str]:
        notes = ["Numbers that are not set are at their means; other factors are averaged equally"]
        return notes + [note for note in super()._notes() if note.startswith("NaN")]


def _names(settings: Settings) -> list[str]:
    return [", ".join(map(str, values)) for values in product(*settings.values())]


def _tested(solution: Regression, rows: np.ndarray, labels: Settings) -> Contrast:
    names = tuple(_names(labels))
    if len(gaps := np.flatnonzero(~np.isfinite(rows).all(axis=1))):
        raise ValueError(
            f"The formula has no value for the mean of {names[gaps[0]]}. With at=, choose levels "
            "that were fitted, and numbers at which its functions are defined."
        )
    columns = zip(*product(*labels.values()), strict=True)
    keys = Levels(tuple(labels), tuple(np.array(column, object) for column in columns))
    hypothesis = Hypothesis(rows, np.zeros(len(rows)), names)
    return replace(test_contrast(solution, hypothesis, of_predictions=True), _keys=keys)


def _design(solution: Regression) -> Design:
    if solution.about.design is None:
        raise ValueError("means needs a formula, to know the factors. Fit with lm, or use test.")
    if solution.absorbed is not None:
        raise ValueError(
            "means does not combine with absorbed effects, which have no standard errors. Put the "
            "factors among the predictors, as in y ~ x + C(group), or use test for a difference."
        )
    return solution.about.design


def _listed(values: Any) -> list[Any]:
    """One value or several, as plain ones that can be saved."""
    if isinstance(values, list | tuple | range):
        return [value for item in values for value in _listed(item)]
    values = values.to_datetime64() if hasattr(values, "to_datetime64") else values
    array = to_numpy(values) if hasattr(values, "__array_namespace__") else np.asarray(values)
    return Levels((None,), (np.ravel(array),)).keys()


def held_values(design: Design, at: Any) -> dict[str, tuple[Any, ...]]:
    """From the argument `at`."""
    if not isinstance(at, Mapping | None):
        raise TypeError(f'at is a {type(at).__name__}. Pass a dict, as in at={{"x": 2}}.')
    held = {setting_named(design, name, "at"): tuple(_listed(v)) for name, v in (at or {}).items()}
    if not all(held.values()):
        raise ValueError("at has an empty list. Give each variable a value or more.")
    return held


def predicted_means(solution: Regression, factor: Any, at: Any, by: Any) -> Means:
    design = _design(solution)
    held = held_values(design, at)
    by = [] if by is None else _listed(by)
    shown: dict[str, tuple[Any, ...]] = {}
    for argument, names in (("by", by), ("factor", _listed(factor))):
        for given in names:
            name = setting_named(design, given, argument)
            name, values = (name, held[name]) if name in held else usual_values(design, name)
            if name in shown:
                raise ValueError(f"{given!r} is named twice. Leave it out of one place.")
            shown[name] = tuple(values)
    if len(shown) == len(by):
        raise ValueError('means needs a factor, as in means("group").')
    held = {name: values for name, values in held.items() if name not in shown}
    test = _tested(solution, rows_at(design, shown, held), shown)
    return Means(
        **vars(test),
        _solution=solution,
        _shown=tuple(shown.items()),
        _held=tuple(held.items()),
        _n_by=len(by),
    )
