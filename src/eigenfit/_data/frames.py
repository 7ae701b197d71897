"""Data frames in and out, through narwhals."""

import decimal
import importlib.util
import numbers
import sys
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import filterfalse
from typing import Any, NamedTuple

import numpy as np

from eigenfit._engine.linalg.precision import SINGLE

from .integers import LARGE, less_origin, origin_at

FRAME_LIBRARIES = ("pandas", "polars", "pyarrow")
# Long lists of names are cut to this many in a message.
NAMES_SHOWN = 8
CATEGORY_REMEDY = (
    'To regress on categories use a formula, as in eigenfit.lm("y ~ x + group", data), or encode '
    "them with get_dummies (polars: to_dummies)"
)

WITHIN_FLOAT64 = {*map(np.dtype, ("f8", "i8", "i4", "i2", "i1", "u4", "u2", "u1", "bool"))}
Names = tuple[Hashable, ...]


@dataclass(frozen=True)
class Labels:
    """The names that came with the data, and the library of the frame that held them."""

    variables: Names | None = None
    responses: Names | None = None
    library: str | None = None
    members: Any = None
    """The `Members` of a batch of windows, if the rows had labels."""


class Framed(NamedTuple):
    values: np.ndarray
    columns: Names | None
    index: Any
    """The pandas index, if there is one."""
    library: str
    eps: np.ndarray | None = None
    """If only some columns are float32: their rounding, and zeros."""
    origin: np.ndarray | None = None
    """What has been subtracted from each column, if any holds large integers."""


def listing(names: Sequence[Any]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:NAMES_SHOWN])) + more


def as_names(labels: Any) -> Names:
    """Names as plain strings and numbers, which can be hashed, compared and saved."""
    names: Names = tuple(labels.tolist() if hasattr(labels, "tolist") else labels)
    if all(type(label) is str for label in names):
        return names
    plain = (label.item() if isinstance(label, np.number | np.str_) else label for label in names)
    return tuple(label if isinstance(label, str | int | float) else str(label) for label in plain)


def as_frame(data: Any, name: str) -> Any:
    """`data` as a narwhals frame or series, or `None` if it is neither."""
    if isinstance(data, list | tuple | np.ndarray):
        return None
    import narwhals as nw

    try:
        frame = nw.from_native(data, pass_through=True, allow_series=True)
    except nw.exceptions.DuplicateError as error:
        raise ValueError(
            f"{name} has repeated column names. Make them unique, or pass an array. {error}"
        ) from None
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(
            f"{name} is a lazy frame. Collect it first, or for Dask pass {name}.to_dask_array()."
        )
    return frame if isinstance(frame, nw.DataFrame | nw.Series) else None


def index_of(frame: Any) -> Any:
    import narwhals as nw

    return nw.maybe_get_index(frame)


def series_values(series: Any) -> np.ndarray:
    """The exact values of a series without nulls, of whatever type."""
    import narwhals as nw

    if series.dtype in (nw.Int128, nw.UInt128) or series.dtype.is_nested():
        # NumPy has no such types; the text of a value is as good a label as the value.
        return np.array([repr(value) for value in series.to_list()])
    return np.asarray(series.to_numpy())


def is_text(series: Any) -> bool:
    """Whether it holds strings or categories."""
    import narwhals as nw

    return series.dtype in (nw.String, nw.Categorical, nw.Enum)


def is_real(value: object) -> bool:
    """Whether a Python object is a real number, or `None` for a missing one."""
    return value is None or isinstance(value, numbers.Real | decimal.Decimal | np.bool_)


def reads_as_number(value: Any) -> bool:
    try:
        float(value)
    except (TypeError, ValueError):
        return False
    return True


def refuse_column(column: Any, name: str) -> TypeError:
    import narwhals as nw

    present = column.drop_nulls().to_list()
    sample = next(filterfalse(reads_as_number, present), present[0] if present else None)
    if column.dtype.is_temporal():
        remedy = "Convert it to a number, such as days since a start date, or leave it out."
    elif column.dtype in (nw.Categorical, nw.Enum):
        remedy = f"{CATEGORY_REMEDY}, or leave it out."
    else:
        remedy = (
            'If these are numbers, read them as such (decimal="," for a decimal comma, na_values '
            f"for marks of missing values). {CATEGORY_REMEDY}. If they are labels, leave them out "
            "or make them the index."
        )
    return TypeError(
        f"Column {column.name!r} of {name} holds {column.dtype} values such as {sample!r}, "
        f"not numbers. {remedy}"
    )


def _check_columns(frame: Any, name: str) -> None:
    import narwhals as nw

    for column, dtype in frame.schema.items():
        if dtype.is_numeric() or dtype == nw.Boolean:
            continue
        # pandas keeps booleans with gaps, and the columns of a transposed frame, as objects.
        series = frame.get_column(column)
        is_untyped = dtype in (nw.Object, nw.Unknown)
        if not (is_untyped and all(map(is_real, series.drop_nulls().to_list()))):
            raise refuse_column(series, name)


def numbers_in(frame: Any, name: str) -> tuple[np.ndarray, np.ndarray | None]:
    """The frame's values as floats, with NaN for nulls, and the rounding of any that it widened."""
    import narwhals as nw

    is_pandas = frame.implementation.is_pandas()
    native = frame.to_native()
    typical = frame
    if is_pandas:
        # Looking at thousands of columns one by one would take far longer than their PCA.
        dtypes = native.dtypes
        telling = ~dtypes.duplicated() | dtypes.eq(np.dtype(object))
        typical = nw.from_native(native.loc[:, telling.to_numpy()])
    _check_columns(typical, name)

    def narrow(columns: Any) -> list[bool]:
        return [dtype in (nw.Float16, nw.Float32) for dtype in columns.schema.values()]

    single = all(kinds := narrow(typical))
    widened = np.array(narrow(frame)) * SINGLE.eps if any(kinds) and not single else None
    target = np.float32 if single else np.float64
    if is_pandas:
        return np.asarray(native.to_numpy(dtype=target, na_value=np.nan)), widened
    if frame.implementation.is_pyarrow():
        # Arrow refuses by default to round a large integer.
        columns = [column.cast(np.dtype(target).name, safe=False) for column in native.columns]
        frame = nw.from_native(native.from_arrays(columns, native.column_names))
    floats = frame.select(nw.all().cast(nw.Float32 if single else nw.Float64))
    return np.asarray(floats.to_numpy(), dtype=target), widened


def shifted_columns(frame: Any, values: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The frame's `values` less an origin in each column of large integers, and those origins."""
    import narwhals as nw

    origin = None
    for j in np.flatnonzero(~(abs(values[:1]) < LARGE).all(axis=0)).tolist():
        if (series := frame[:, j]).dtype not in (nw.Int64, nw.UInt64):
            continue
        present = series_values(series.drop_nulls())
        if (own := origin_at(present[:1])) is None:
            continue
        if origin is None:
            origin = np.zeros(values.shape[1])
            values = values.copy(order="K")
        values[~np.isnan(values[:, j]), j] = less_origin(present, own)
        origin[j] = own[0]
    return values, origin


def positions(wanted: Names, present: Names, name: str) -> list[int]:
    """Where each wanted name is among those present."""
    position = {label: i for i, label in enumerate(present)}
    absent = [label for label in wanted if label not in position]
    if absent:
        raise ValueError(
            f"{name} lacks {listing(absent)}, which the model was fitted on; it has "
            f"{listing(present)}. Add or rename them, or pass an array in the fitted order."
        )
    if len(position) < len(present):
        raise ValueError(f"{name} has repeated names, so they cannot be matched. Pass an array.")
    return [position[label] for label in wanted]


def plain_pandas(data: Any, wanted: Names | None = None) -> Framed | None:
    """A pandas frame or series of ordinary numbers, in the order wanted; or else `None`.

    It needs none of the care of `read_frame`, which takes longer than a small fit.
    """
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(data, pandas.DataFrame | pandas.Series):
        return None
    if data.ndim == 1:
        types = {data.dtype}
        names = None if data.name is None or data.name == "" else as_names([data.name])
    else:
        types = set(data.dtypes.tolist())
        names = as_names(data.columns)
    is_single = types == {np.dtype(np.float32)}
    is_ordered = names is None or (wanted in (None, names) and len({*names}) == len(names))
    if not (types and is_ordered and (is_single or types <= WITHIN_FLOAT64)):
        return None
    values = data.to_numpy(np.float32 if is_single else np.float64)
    if np.dtype(np.int64) in types and not (abs(values[:1]) < LARGE).all():
        return None
    return Framed(values, names, data.index, "pandas")


def read_frame(frame: Any, name: str, wanted: Names | None, by_rows: bool) -> Framed:
    """The numbers in a frame or series; with `wanted`, those variables in that order."""
    import narwhals as nw

    library = frame.implementation.name.lower()
    index = index_of(frame)
    if isinstance(frame, nw.Series):
        label = None if frame.name in (None, "") else as_names([frame.name])
        if wanted is not None and label is not None and len(wanted) == 1:
            positions(wanted, label, name)
        column = frame.alias(name if label is None else str(label[0])).to_frame()
        values, origin = shifted_columns(column, numbers_in(column, name)[0])
        return Framed(values[:, 0], label, index, library, None, origin)
    if by_rows:
        values = numbers_in(frame, name)[0]
        names = None if index is None else as_names(index)
        if wanted is not None and names is not None and names != wanted:
            values = values[positions(wanted, names, name)]
            names = wanted
        return Framed(values, names, None if index is None else frame.to_native().columns, library)
    names = as_names(frame.columns)
    if wanted is not None and names != wanted:
        frame = frame[:, positions(wanted, names, name)]
        names = wanted
    values, eps = numbers_in(frame, name)
    values, origin = shifted_columns(frame, values)
    return Framed(values, names, index, library, eps, origin)


def _in_one_type(labels: Any) -> Any:
    is_typed = isinstance(labels, np.ndarray) and labels.dtype != object
    return labels if is_typed else [str(label) for label in labels]


def make_frame(
    keys: Mapping[str, Any], columns: Mapping[str, np.ndarray], library: str | None
) -> Any:
    """A frame labelled by `keys`: its index in pandas, and its first columns elsewhere."""
    import narwhals as nw

    keys = {key + "_" * (key in columns): labels for key, labels in keys.items()}
    choices = (library, *FRAME_LIBRARIES)
    found = next((c for c in choices if c in FRAME_LIBRARIES and importlib.util.find_spec(c)), None)
    if found is None:
        raise ImportError("A table needs a frame library: pip install pandas (or polars).")
    if found == "pandas":
        import pandas as pd

        return pd.DataFrame({**keys, **columns}).set_index(list(keys))
    text = {key: _in_one_type(labels) for key, labels in keys.items()}
    return nw.from_dict({**text, **columns}, backend=found).to_native()  # type: ignore[arg-type]


def refill_frame(frame: Any, values: np.ndarray) -> Any:
    """A frame with the labels of `frame` and these values."""
    import narwhals as nw

    if frame.implementation.is_pandas():
        native = frame.to_native()
        return type(native)(values, index=native.index, columns=native.columns)
    return nw.from_numpy(values, frame.columns, backend=frame.implementation).to_native()
