"""A frame's rows as the columns of a design."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from eigenfit._data.arrays import Argument
from eigenfit._data.levels import Factor, crossed
from eigenfit._engine.backend import HOST, spans

from .design import Design, Variable
from .expression import Interpreter, Value
from .functions import Basis
from .large import Shifted
from .syntax import label_of
from .table import Categories, Table

# The design is filled this many values at a time, which stay in the cache.
CODED_AT_ONCE = 2**19
# A larger design than this is never held whole: each pass makes it again, a slab at a time.
MAX_HELD_VALUES = 2**26
# About this many rows stand for all, where only a rough figure is needed.
TRIED_ROWS = 1000


def as_numbers(value: Value) -> Value:
    return value.numbers() if isinstance(value, Categories) else value


def evaluate(design: Design, table: Table, variables: Sequence[Variable]) -> list[Value]:
    """For new rows."""
    interpreter = Interpreter(table, design.learnt)
    values = list[Value]()
    for variable in variables:
        text = variable.expression
        is_number = variable.levels is None
        values.append(
            as_numbers(interpreter.variable(text)) if is_number else interpreter.labels(text)
        )
    return values


def absorbed_factors(terms: Sequence[Sequence[str]], interpreter: Interpreter) -> list[Factor]:
    def factor(text: str) -> Factor:
        found = interpreter.labels(text).factor
        levels = type(found.levels)((label_of(text),), found.levels.columns)
        return found._replace(argument=label_of(text), levels=levels)

    return [crossed([*map(factor, term)]) for term in terms]


@dataclass
class _Rows:
    """A design whose rows are made when they are asked for, as a stored array's are read."""

    products: list[list[tuple[np.ndarray, np.ndarray | None]]]
    """Each part is columns as rows; or, for categories, the same for each level and the codes."""
    shape: tuple[int, int]
    dtype: Any
    chunks = None

    def __getitem__(self, key: tuple[slice, slice]) -> np.ndarray:
        first, last, _ = key[0].indices(self.shape[0])
        out = np.empty((self.shape[1], last - first), self.dtype)

        def fill(span: tuple[int, int]) -> None:
            rows = slice(first + span[0], first + span[1])
            start = 0
            for parts in self.products:
                own = (
                    v[:, rows] if codes is None else v.take(codes[rows], 1) for v, codes in parts
                )
                block = reduce(lambda a, b: (b[:, None] * a).reshape(len(a) * len(b), -1), own)
                out[start : start + len(block), slice(*span)] = block
                start += len(block)

        tiles = spans(last - first, max(CODED_AT_ONCE // max(self.shape[1], 1), 1))
        with HOST.scope():
            list(HOST.each(fill, tiles if last > first else []))
        return out.T[:, key[1]]


def as_rows(value: Any) -> np.ndarray:
    value = value.rounded(False) if isinstance(value, Shifted) else value
    return value.values if isinstance(value, Basis) else np.asarray(value[None, :])


def sample_of(kept: np.ndarray) -> np.ndarray:
    """Evenly spaced places among the rows that are `kept`."""
    rows = np.flatnonzero(kept)
    return rows[:: max(1, len(rows) // TRIED_ROWS)]


def design_rows(
    design: Design, values: Sequence[Value | None], count: int, dtype: Any, shifts: bool
) -> tuple[_Rows, np.ndarray | None]:
    """If it `shifts`, a term that is just large integers is less an origin, which comes too.

    A factor that has no value is averaged over its levels.
    """
    codes = {
        i: variable.levels.find(value.factor)
        for i, (variable, value) in enumerate(zip(design.variables, values, strict=True))
        if variable.levels is not None and isinstance(value, Categories)
    }

    def part_of(part: tuple[int, bool]) -> tuple[np.ndarray, np.ndarray | None]:
        variable = design.variables[part[0]]
        coding = design.codings[part][0]
        if coding is None or variable.levels is None:
            return as_rows(values[part[0]]), None
        if values[part[0]] is None:
            return coding.mean(axis=0)[:, None], np.zeros(count, int)
        # A missing level takes the last column, and is NaN like one that was in no fitted row.
        by_level = np.full((coding.shape[1], len(variable.levels) + 1), np.nan)
        by_level[:, variable.used] = coding.T
        return by_level, codes[part[0]]

    products: list[list[tuple[np.ndarray, np.ndarray | None]]] = []
    origins: list[float] = []
    for parts in design.products:
        if shifts and len(parts) == 1 and isinstance(large := values[parts[0][0]], Shifted):
            products.append([(as_rows(large.offsets), None)])
            origins.append(large.origin)
        else:
            products.append([*map(part_of, parts)])
            origins += [0.0] * math.prod(len(columns) for columns, _ in products[-1])
    rows = _Rows(products, (count, len(design.names)), np.dtype(dtype))
    return rows, np.array(origins) if any(origins) else None


def predictors(design: Design, table: Table, values: Sequence[Value], dtype: Any) -> Argument:
    rows, origin = design_rows(design, values, table.rows, dtype, design.intercept)
    labels = (design.names, table.index, table.library)
    if math.prod(rows.shape) > MAX_HELD_VALUES:
        return Argument("x", rows, "disk", HOST, *labels, origin=origin)
    return Argument("x", rows[:, :], "memory", HOST, *labels, origin=origin)


def responses(design: Design, table: Table, values: Sequence[Value], dtype: Any) -> Argument:
    names = tuple(name for variable in design.responses for name in variable.column_names())
    parts = [value if isinstance(value, Shifted) else Shifted(0.0, value) for value in values]
    rows = [as_rows(part.offsets) for part in parts]
    origin = np.repeat([part.origin for part in parts], [*map(len, rows)])
    columns = rows[0][0] if len(names) == 1 else np.concatenate(rows).T
    labels = (names, table.index, table.library)
    found = Argument("y", columns.astype(dtype, copy=False), "memory", HOST, *labels)
    return found._replace(origin=origin) if origin.any() else found
