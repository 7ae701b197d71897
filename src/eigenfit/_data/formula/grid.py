"""Rows of a design at which some variables take chosen values, and the others are held fixed.

A number is held at the mean of its column, and a factor is averaged over its levels.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, TypeAlias

import numpy as np

from eigenfit._data.frames import listing
from eigenfit._data.levels import read_factor
from eigenfit._engine.backend import HOST, check_fits

from . import coding
from .design import Design, Variable
from .expression import Value, bare_column, parsed
from .syntax import label_of
from .table import CONSTANTS, Categories

# Values by the name of a column, or by the label of a factor that the formula computes.
Settings: TypeAlias = Mapping[str, Sequence[Any]]


def _columns(design: Design, variable: Variable) -> list[str]:
    constants = CONSTANTS if design.constants is None else design.constants
    return [name for name in parsed(variable.expression)[1] if name not in constants]


def _setting(variable: Variable) -> str:
    """The name by which a factor is set."""
    return bare_column(variable.expression) or label_of(variable.expression)


def _used_levels(variable: Variable) -> list[Any]:
    assert variable.levels is not None and variable.used is not None
    keys = variable.levels.keys()
    return [keys[level] for level in variable.used]


def factors_of(design: Design) -> dict[str, Variable]:
    return {_setting(v): v for v in design.variables if v.levels is not None}


def setting_named(design: Design, name: Any, argument: str) -> str:
    """A column, or a factor as the formula wrote it."""
    factors = factors_of(design)
    columns = [column for variable in design.variables for column in _columns(design, variable)]
    known = {label_of(v.expression): setting for setting, v in factors.items()}
    known |= {column: column for column in columns}
    if (found := known.get(str(name), known.get(design.as_shown(str(name))))) is None:
        raise ValueError(
            f"{argument} names {name!r}, which is no predictor of the formula. It has "
            f"{listing([*dict.fromkeys(known.values())])}."
        )
    return found


def usual_values(design: Design, name: str) -> tuple[str, list[Any]]:
    """A factor's levels or a number's mean. A column that is only cut up stands for the result."""
    factors = factors_of(design)
    readers = [v for v in design.variables if name in _columns(design, v)]
    if name not in factors and len(readers) == 1 and readers[0].levels is not None:
        name = _setting(readers[0])
    return name, _used_levels(factors[name]) if name in factors else [_mean(design, name)]


def _mean(design: Design, name: str) -> float:
    if name not in design.column_means:
        raise ValueError(
            f"The fit has no value at which to hold {name!r}. Give one, or several to average "
            f"over, as in at={{{name!r}: ...}}."
        )
    return design.column_means[name]


def _averaged(design: Design, settings: Settings) -> tuple[list[Variable], Settings]:
    """The factors that can be averaged alone, and all the levels of those that others read."""
    readers = Counter(name for v in design.variables for name in _columns(design, v))
    alone = []
    shared = {}
    for name, variable in factors_of(design).items():
        columns = _columns(design, variable)
        if {name, *columns} & settings.keys():
            continue
        if all(readers[column] == 1 for column in columns):
            alone.append(variable)
        elif name in columns:
            shared[name] = _used_levels(variable)
    return alone, shared


def rows_at(design: Design, shown: Settings, held: Settings) -> np.ndarray:
    """A row for each combination of the `shown`, the last changing fastest, averaged over `held`.

    It has a column for each slope, and last the intercept.
    """
    alone, shared = _averaged(design, {**shown, **held})
    settings = {**shown, **held, **shared}
    count = math.prod(map(len, settings.values()))
    size = 8.0 * count * (len(design.names) + len(design.inputs))
    check_fits(HOST, size, f"A grid of {count:,} rows", "Set fewer values.")
    columns = dict(
        zip(settings, map(list, zip(*product(*settings.values()), strict=True)), strict=True)
    )

    def value_of(variable: Variable) -> Value | None:
        if variable.levels is not None and (name := _setting(variable)) in columns:
            return Categories(read_factor(columns[name], "at", name))
        if any(variable is other for other in alone):
            return None
        names = _columns(design, variable)
        own = {name: columns.get(name) or [_mean(design, name)] * count for name in names}
        return coding.evaluate(design, design.table(own), [variable])[0]

    values = [*map(value_of, design.variables)]
    rows = coding.design_rows(design, values, count, np.float64, shifts=False)[0][:, :]
    rows = np.column_stack([rows, np.full(count, float(design.intercept))])
    return np.asarray(
        rows.reshape(math.prod(map(len, shown.values())), -1, rows.shape[1]).mean(axis=1)
    )
