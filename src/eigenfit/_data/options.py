"""Checks of the arguments that are not data."""

import numbers
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from eigenfit._engine.backend import T


def check_choice(name: str, value: Any, choices: Sequence[T]) -> T:
    """The choice that `value` spells, in either case."""
    spelled = value.lower() if isinstance(value, str) else value
    if not isinstance(value, str | None) or spelled not in choices:
        raise ValueError(
            f"{name}={value!r} is unknown. Choose from {', '.join(map(repr, choices))}."
        )
    return choices[choices.index(spelled)]


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def check_count(name: str, value: Any, low: int, high: float, why: str = "") -> int:
    """`value` as an integer from `low` to `high`; `why` explains the upper limit."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        hint = " For a share of the variance, pca has variance=." if name == "k" else ""
        raise TypeError(f"{name} must be a whole number, not {value!r}.{hint}")
    if not low <= int(value) <= high:
        allowed = f"at least {low}" if high == np.inf else f"from {low} to {high:.0f}"
        raise ValueError(f"{name}={value} is impossible{why and ': ' + why}. It must be {allowed}.")
    return int(value)


def check_share(name: str, value: Any, *, may_be_one: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number between 0 and 1, not {value!r}.")
    if not (0 < float(value) < 1 or (may_be_one and value == 1)):
        raise ValueError(f"{name}={value} is impossible. It is a share between 0 and 1, like 0.95.")
    return float(value)


def float_bits(dtype: Any) -> int | None:
    """The size of any library's float type, or of its name; `None` for anything else."""
    found = re.search(r"float(\d+)", str(np.float64 if dtype is float else dtype).lower())
    return None if found is None else int(found[1])


def required(y: Any) -> Any:
    if y is None:
        raise TypeError("y is None. Pass the response, with one value for each row of x.")
    return y
