"""Covariates that hold categories, as numbers: an indicator for each level but the first."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from eigenfit._engine.backend import HOST

from .arrays import Argument
from .formula.table import Categories, Table
from .frames import Names, as_frame
from .levels import Levels

# What a column is called that came without a name.
UNNAMED = "covariate"


def _as_table(data: Any, name: str) -> Table | None:
    """Unless it is an array, or a list, of numbers."""
    if (frame := as_frame(data, "covariates")) is not None:
        is_column = len(frame.shape) == 1
        return Table(frame.alias(name).to_frame().to_native() if is_column else data, "covariates")
    if isinstance(data, Mapping):
        return Table(data, "covariates")
    is_listed = isinstance(data, list | tuple) and any(isinstance(item, str) for item in data[:1])
    is_labels = hasattr(data, "categories") or (
        isinstance(data, np.ndarray) and data.dtype.kind in "OSUT"
    )
    return (
        Table({name: data}, "covariates")
        if (is_listed or is_labels) and np.ndim(data) == 1
        else None
    )


def _indicator_names(levels: Levels) -> list[str]:
    return [f"{levels.names[0]}[T.{key}]" for key in levels.keys()[1:]]


def _coded(table: Table, numeric: Sequence[str], factors: Sequence[Levels]) -> Argument:
    def numbers(name: str) -> np.ndarray:
        column = table.column(name)
        return column.numbers() if isinstance(column, Categories) else column

    columns = [*map(numbers, numeric)]
    for levels in factors:
        codes = levels.find(table.factor(str(levels.names[0])))[:, None]
        columns += [*np.where(codes < 0, np.nan, codes == np.arange(1, len(levels))).T]
    if not columns:
        raise ValueError("covariates has one category, and so explains nothing. Leave it out.")
    names = (*numeric, *(name for levels in factors for name in _indicator_names(levels)))
    values = np.stack(columns, axis=1)
    return Argument("covariates", values, "memory", HOST, names, table.index, is_typed=False)


def with_indicators(covariates: Any) -> tuple[Any, tuple[Levels, ...]]:
    """The covariates as numbers, and the levels of those that were categories."""
    if (table := _as_table(covariates, str(getattr(covariates, "name", None) or UNNAMED))) is None:
        return covariates, ()
    factors = {}
    for name in table.names:
        if isinstance(column := table.exact(name), Categories) and column.values.dtype != bool:
            column.check_not_numbers()
            table.check_spelling(name)
            factors[name] = Levels((name,), column.factor.levels.columns)
    if not factors:
        return covariates, ()
    numeric = [name for name in table.names if name not in factors]
    return _coded(table, numeric, [*factors.values()]), tuple(factors.values())


def coded_like(covariates: Any, names: Names, factors: Sequence[Levels]) -> Argument:
    """Those of new rows, given the `names` of all the fitted columns."""
    name = str(factors[0].names[0])
    is_table = isinstance(covariates, Mapping) or as_frame(covariates, "covariates") is not None
    if not is_table and np.shape(covariates)[1:] not in ((), (1,)):
        raise TypeError(
            "The covariates have categories, so pass them as a frame, with their names."
        )
    table = _as_table(covariates if is_table else {name: np.ravel(covariates)}, name)
    assert table is not None
    indicators = sum(len(levels) - 1 for levels in factors)
    return _coded(table, [*map(str, names[: len(names) - indicators])], factors)
