"""The columns of a frame, each as numbers or as categories."""

import datetime
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import is_array_api_obj

from eigenfit._data.arrays import as_dict, is_dask, is_labelled
from eigenfit._data.coordinates import check_indexes, is_xarray
from eigenfit._data.decimals import as_decimals
from eigenfit._data.frames import (
    as_frame,
    index_of,
    is_real,
    is_text,
    listing,
    numbers_in,
    plain_pandas,
    reads_as_number,
    shifted_columns,
)
from eigenfit._data.levels import Factor, Levels, read_factor, spelt_once
from eigenfit._engine.backend import (
    HOST,
    LIBRARIES,
    Backend,
    accepted,
    backend_of,
    imported,
    refuse_tracked,
    to_numpy,
)

from .large import Shifted

# Of a column's distinct texts, only the most frequent this many are looked at as numbers.
TEXTS_EXAMINED = 1000
CONSTANTS = {"pi": np.pi, "np.pi": np.pi, "TRUE": True, "FALSE": False}
CONSTANTS |= dict.fromkeys(("Inf", "inf", "np.inf"), np.inf)


class Categories(NamedTuple):
    factor: Factor
    contrast: tuple[Any, ...] = ("treatment", (), {})
    """The name of a coding in `functions.CONTRASTS`, and its arguments."""
    order: list[Any] | None = None
    """The levels as the formula lists them."""
    is_declared: bool = True
    """Whether the user made them categories, as plain text and dates are not."""
    are_dates: bool = False

    @classmethod
    def of_flags(cls, flags: np.ndarray, missing: np.ndarray) -> "Categories":
        levels = Levels((None,), (np.array([False, True]),))
        return cls(Factor("data", np.where(missing, -1, flags), levels))

    @property
    def values(self) -> np.ndarray:
        return self.factor.levels.columns[0]

    def at(self, rows: np.ndarray) -> "Categories":
        return self._replace(factor=self.factor._replace(codes=self.factor.codes[rows]))

    def numbers(self) -> np.ndarray:
        """True and false as one and zero. Other categories are refused."""
        if self.values.dtype != bool:
            self.check_not_numbers()
            raise TypeError(
                f"{self._name} holds categories such as {listing(self.factor.levels.keys()[:1])}, "
                "where the formula needs numbers. Convert it, or use it as a term of its own."
            )
        return np.append(self.values, np.nan).take(self.factor.codes)

    @property
    def _name(self) -> str:
        return f"Column {self.factor.levels.names[0]!r}"

    def check_not_numbers(self) -> None:
        """Refuse text or dates that are more likely a measurement than a set of categories."""
        if self.is_declared:
            return
        wrap = "If each value is a category, wrap it in C()."
        if self.are_dates:
            raise TypeError(
                f"{self._name} holds dates or durations. Convert it to a number, such as days "
                f"since a start date. {wrap}"
            )
        counts = np.bincount(self.factor.codes + 1, minlength=len(self.values) + 1)[1:]
        common = np.argsort(-counts, kind="stable")[:TEXTS_EXAMINED]
        # Frequent marks for missing values must not hide the many rare numbers beside them.
        rare = np.arange(0, len(counts), max(1, len(counts) // TEXTS_EXAMINED))
        numeric = [_looks_numeric(value) for value in self.values[common]]
        share = np.mean([_looks_numeric(value) for value in self.values[rare]] or [False])
        if 2 * counts[common] @ numeric > counts[common].sum() or share > 0.5:
            odd = [value for value in self.values if not reads_as_number(value)]
            cause = f"mostly numbers, but is text because of {listing(odd)}" if odd else ""
            raise TypeError(
                f"{self._name} is {cause or 'numbers stored as text'}. Read it as numbers "
                f'(decimal="," for a decimal comma, na_values for marks of missing values). {wrap}'
            )


def _looks_numeric(value: Any) -> bool:
    return reads_as_number(str(value).replace(",", "")) and any(map(str.isdigit, str(value)))


def _is_date(value: Any) -> bool:
    """pandas' periods have no common type with the rest, and are known by their frequency."""
    kinds = datetime.date | datetime.time | datetime.timedelta | np.datetime64 | np.timedelta64
    return isinstance(value, kinds) or hasattr(value, "freqstr")


def home_of(data: Any) -> Backend:
    """Where the columns of a table are, since a formula reads them on the host."""
    columns = data.values() if isinstance(data, Mapping) else ()
    homes = map(backend_of, filter(_is_foreign, columns))
    return next((home for home in homes if home.name in LIBRARIES), HOST)


def _is_foreign(column: Any) -> bool:
    is_array = is_array_api_obj(column) and not is_dask(column)
    return is_array and accepted(column, "data")[1] is not HOST


def _as_pandas(data: Mapping[Any, Any], name: str) -> Any:
    try:
        import pandas as pd
    except ImportError as error:
        raise ImportError("Formulas need formulaic and pandas: pip install formulaic.") from error

    def column(values: Any) -> Any:
        refuse_tracked(values, name, "formulas")
        if is_xarray(values):
            return values.to_series() if values.ndim else values.item()
        lent = values if is_array_api_obj(values) else imported(values)
        if lent is not None and (lent is not values or _is_foreign(lent)):
            return to_numpy(lent)
        return pd.Series(values) if isinstance(values, Mapping) else values

    columns = {key: np.nan if values is None else column(values) for key, values in data.items()}
    # pandas would sort the rows to align them, and leave weights and clusters behind.
    series = {key: values for key, values in columns.items() if isinstance(values, pd.Series)}
    check_indexes({f"{name}[{key!r}]": values.index for key, values in series.items()})
    is_one_row = all(np.ndim(values) == 0 for values in columns.values())
    return pd.DataFrame([columns] if is_one_row else columns)


class Table:
    """Remembers each column that is read, and whether it was float32."""

    def __init__(
        self,
        data: Any,
        name: str,
        needs: Collection[Any] = (),
        constants: Collection[str] | None = None,
        reads_decimals: bool = True,
    ) -> None:
        """A pandas series is a column if it has a name among `needs`, and otherwise a row.

        By default the `constants` are those names that no column has.
        """
        if is_labelled(data) and data.ndim == 1:
            data = data.to_series() if is_xarray(data) else data
            data = data.to_frame() if data.name in needs else as_dict(data)
        if isinstance(data, Mapping):
            data = _as_pandas(data, name)
        self.frame = as_frame(data, name)
        if self.frame is None or len(self.frame.shape) < 2:
            raise TypeError(
                f"{name} is a {type(data).__name__}, and a formula needs named columns. Pass a "
                "pandas, polars or Arrow frame, or a dict."
            )
        self.name = name
        self.rows = len(self.frame)
        self.index = index_of(self.frame)
        self.library: str = self.frame.implementation.name.lower()
        self.names = {str(column): column for column in self.frame.columns}
        self.constants = CONSTANTS.keys() - self.names if constants is None else set(constants)
        self.reads_decimals = reads_decimals
        self.read: dict[str, np.ndarray | Shifted | Categories] = {}
        self.is_single: dict[str, bool] = {}
        self._series: dict[str, Any] = {}

    def series(self, name: str) -> Any:
        if name not in self.names:
            raise ValueError(
                f"{self.name} has no column {name!r}; it has {listing([*self.names])}. In a "
                "formula, put backticks around a name with spaces or signs in it."
            )
        if name not in self._series:
            self._series[name] = self.frame.get_column(self.names[name])
        return self._series[name]

    def factor(self, name: str) -> Factor:
        """The column's exact values as labels, whatever their type."""
        if isinstance(known := self.read.get(name), Categories):
            return known.factor
        return read_factor(self.series(name).to_native(), self.name, name)

    def check_spelling(self, name: str) -> None:
        if is_text(series := self.series(name)) or str(series.dtype) == "Object":
            spelt_once(self.factor(name), series.to_native())

    def column(self, name: str) -> np.ndarray | Categories:
        column = self.exact(name)
        return column.rounded(False) if isinstance(column, Shifted) else column

    def exact(self, name: str) -> np.ndarray | Shifted | Categories:
        """The same, but with large integers not yet rounded."""
        if name not in self.read:
            self.read[name] = self._numbers_or_categories(name)
        return self.read[name]

    def _numbers(self, name: str) -> np.ndarray | Shifted:
        column = self.series(name).to_frame()
        values, origin = shifted_columns(column, numbers_in(column, self.name)[0])
        if origin is None:
            return self._widened(name, values[:, 0])
        self.is_single[name] = False
        return Shifted(float(origin[0]), values[:, 0])

    def _plain_numbers(self, name: str, series: Any) -> np.ndarray | None:
        if (plain := plain_pandas(series)) is None or series.dtype == bool:
            return None
        return self._widened(name, plain.values)

    def _widened(self, name: str, values: np.ndarray) -> np.ndarray:
        self.is_single[name] = values.dtype == np.float32
        if self.is_single[name] and self.reads_decimals:
            return as_decimals(values)
        return values.astype(np.float64, copy=False)

    def _numbers_or_categories(self, name: str) -> np.ndarray | Shifted | Categories:
        import narwhals as nw

        series = self.series(name)
        if (plain := self._plain_numbers(name, series.to_native())) is not None:
            return plain
        dtype = series.dtype
        is_empty = not self.rows or series.null_count() == self.rows
        if is_empty:
            return np.full(self.rows, np.nan)
        is_number = dtype.is_numeric()
        are_dates = dtype.is_temporal()
        if not (is_number or is_text(series) or dtype == nw.Boolean or are_dates):
            present = series.drop_nulls().to_list()
            is_number = all(map(is_real, present)) and not isinstance(present[0], bool | np.bool_)
            are_dates = _is_date(present[0])
        if is_number:
            return self._numbers(name)
        factor = self.factor(name)
        is_flag = factor.levels.columns[0].dtype == bool
        is_declared = is_flag or dtype in (nw.Categorical, nw.Enum)
        return Categories(factor, is_declared=is_declared, are_dates=are_dates)
