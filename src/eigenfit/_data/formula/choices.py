"""The functions that choose for each row: an interval, one of two values, or yes and no."""

from itertools import pairwise
from typing import Any

import numpy as np

from eigenfit._data.levels import Factor, Levels, read_factor

from .functions import MAX_COLUMNS, State
from .table import Categories

# As in R, equal intervals reach this share of the range beyond its ends, so as to hold them.
OUTER_MARGIN = 0.001
# The digits of their labels: R's, or as many more as tell the breaks apart.
LABEL_DIGITS = range(3, 18)


def _equal_breaks(x: np.ndarray, count: Any) -> list[float]:
    if not (isinstance(count, int | float) and count in range(2, MAX_COLUMNS)):
        raise ValueError("cut takes a list of breaks, or a whole number of intervals from 2")
    breaks = np.linspace(x.min(), x.max(), int(count) + 1)
    breaks[[0, -1]] += np.array([-1, 1]) * OUTER_MARGIN * np.ptp(x)
    return [*map(float, breaks)]


def _interval_names(breaks: list[float], is_given: bool, right: bool, closed: bool) -> list[str]:
    choices = ([f"{value:.{digits}g}" for value in breaks] for digits in LABEL_DIGITS)
    ends = next(texts for texts in choices if len(set(texts)) == len(texts))
    if is_given:
        ends = [repr(value).removesuffix(".0") for value in breaks]
    names = [f"({a},{b}]" if right else f"[{a},{b})" for a, b in pairwise(ends)]
    if closed:
        place = 0 if right else -1
        names[place] = f"[{names[place][1:-1]}]"
    return names


def cut(
    x: np.ndarray,
    usable: np.ndarray,
    state: State,
    /,
    breaks: Any,
    labels: Any = None,
    right: bool = True,
    include_lowest: bool = False,
) -> Categories:
    """R's. A value outside the breaks is missing. Equal intervals span the `usable` rows."""
    if is_given := isinstance(breaks, list):
        breaks = sorted(map(float, breaks))
    else:
        if not state:
            state["breaks"] = _equal_breaks(x[usable], breaks)
        breaks = state["breaks"]
    if len(breaks) < 2 or not all(a < b for a, b in pairwise(breaks)):
        raise ValueError("cut needs two breaks or more, which all differ")
    count = len(breaks) - 1
    labels = _interval_names(breaks, is_given, right, include_lowest) if labels is None else labels
    if not (isinstance(labels, list) and len(labels) == len(set(labels)) == count):
        raise ValueError(f"labels must list a different name for each of the {count} intervals")
    codes = np.digitize(x, breaks, right) - 1
    if include_lowest:
        codes[x == breaks[0 if right else -1]] = 0 if right else count - 1
    levels = Levels((None,), (np.array(labels, object),))
    return Categories(Factor("data", np.where(codes < count, codes, -1), levels))


def is_among(value: Categories | np.ndarray, listed: list[Any], wanted: bool) -> Categories:
    """Whether that is as `wanted`. As with any comparison, a missing value stays missing."""
    if isinstance(value, Categories):
        codes = value.factor.codes
        flags = np.array([*(key in listed for key in value.factor.levels.keys()), False])  # noqa: SIM118
        return Categories.of_flags(flags[codes] == wanted, codes < 0)
    if any(isinstance(item, str) for item in listed):
        raise TypeError("the column holds numbers and the list holds text. Remove the quotes")
    return Categories.of_flags(np.isin(value, listed) == wanted, np.isnan(value))


def _as_labels(value: Any) -> Any:
    if isinstance(value, Categories):
        return np.array([*value.factor.levels.keys(), None], object)[value.factor.codes]
    if not isinstance(value, str):
        raise TypeError("ifelse chooses between two numbers or two categories, not one of each")
    return np.array(value, object)


def either_category(test: np.ndarray, yes: Any, no: Any) -> Categories:
    labels = np.where(np.isnan(test), None, np.where(test, *map(_as_labels, (yes, no))))
    return Categories(read_factor(labels, "data", "ifelse"))


def either_number(test: np.ndarray, yes: Any, no: Any) -> np.ndarray:
    return np.where(np.isnan(test), np.nan, np.where(test, yes, no))
