"""One argument, whatever holds it, as an array of real numbers that nothing has copied."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, cast

import array_api_compat
import numpy as np
from array_api_compat import is_array_api_obj as is_array

from eigenfit._engine.backend import (
    HOST,
    Array,
    Backend,
    accepted,
    backend_of,
    imported,
    is_bfloat16,
    results_on,
    to_numpy,
)
from eigenfit._engine.linalg.precision import SINGLE
from eigenfit._engine.sources import DiskArray

from .annotated import in_dense_slabs, is_anndata, is_backed_sparse, with_columns
from .coordinates import Coordinates, Listed, check_indexes, is_xarray, read_xarray, selected_by
from .frames import (
    Names,
    as_frame,
    as_names,
    index_of,
    is_real,
    plain_pandas,
    positions,
    read_frame,
)
from .integers import StoredIntegers, less_origin, origin_at

Kind = Literal["memory", "mapped", "disk", "dask", "sparse"]


class Argument(NamedTuple):
    name: str
    values: Any
    kind: Kind
    backend: Backend
    columns: Names | None = None
    row_labels: Any = None
    library: str | None = None
    eps: np.ndarray | None = None
    """The relative rounding of each column, if any has more than its type shows."""
    origin: np.ndarray | None = None
    """What has been subtracted from each variable, if any holds large integers."""
    is_typed: bool = True
    """Python's own numbers are not, and may become float32 where there is nothing wider."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @property
    def float_bits(self) -> int | None:
        """32 or 64, or `None` for integers and booleans."""
        xp = self.backend.xp
        dtype = self.values.dtype
        if self.backend is HOST:
            is_float = dtype.kind == "f" or is_bfloat16(dtype)
            return None if not is_float else 32 if dtype.itemsize <= 4 else 64
        return max(xp.finfo(dtype).bits, 32) if xp.isdtype(dtype, "real floating") else None


def _from_objects(array: np.ndarray, name: str) -> np.ndarray:
    for place, value in np.ndenumerate(array):
        if not is_real(value):
            raise TypeError(
                f"{name}{list(place)} is {value!r}, not a real number. Convert text to numbers, "
                "and for categories use a formula with eigenfit.lm."
            )
    return array.astype(np.float64)


def _unmasked(array: Any) -> np.ndarray:
    """Masked entries as NaN."""
    if not np.ma.is_masked(array) or array.dtype.kind not in "biuf":
        return np.asarray(array)
    floats = array if array.dtype.kind == "f" else array.astype(np.float64)
    return np.asarray(floats.filled(np.nan))


def _check_stackable(pieces: Sequence[Any], name: str) -> None:
    if len({getattr(piece, "shape", None) for piece in pieces}) > 1:
        raise ValueError(
            f"The arrays in {name} differ in shape. If they are chunks of one data set, "
            "concatenate them, or add up the eigenfit.moments of each."
        )


def _from_host(data: Any, name: str) -> np.ndarray:
    # NumPy would drop the masks of rows given in a list.
    has_masks = isinstance(data, list | tuple) and any(map(np.ma.isMaskedArray, data))
    try:
        array = _unmasked(np.ma.stack(data) if has_masks else data)
    except ValueError as error:
        if isinstance(data, list | tuple) and isinstance(data[0], np.ndarray):
            _check_stackable(data, name)
        raise ValueError(f"The rows of {name} differ in length. Make it rectangular.") from error
    if array.ndim == 0 and array.dtype.kind in "OSU":
        raise TypeError(
            f"{name} is a {type(data).__name__}. Pass an array, nested lists or a data frame; "
            "pandas and polars can read files."
        )
    return _from_objects(array, name) if array.dtype == object else array


def _holds_arrays(data: Any) -> bool:
    """Or NumPy's numbers, judging by the first."""
    while isinstance(data, list | tuple | range) and data:
        data = data[0]
    return isinstance(data, np.ndarray | np.generic)


def _from_dask(data: Any, name: str) -> Argument:
    if isinstance(data._meta, np.ma.MaskedArray):
        dtype = data.dtype if data.dtype.kind not in "biu" else np.float64
        data = data.astype(dtype).map_blocks(_unmasked, meta=np.empty((0,) * data.ndim, dtype))
    if is_sparse(data._meta):
        data = in_dense_slabs(data)
    backend = backend_of(data._meta)
    # A device that is more than a number cannot be sent to a worker, which then uses its default.
    backend = backend if isinstance(backend.device, int | None) else replace(backend, device=None)
    return Argument(name, data, "dask", backend)


def is_dask(data: Any) -> bool:
    return bool(array_api_compat.is_dask_array(data))


def _is_foreign(data: Any) -> bool:
    """Whether `data` is an array in the memory of a library other than NumPy."""
    return is_array(data) and not isinstance(data, np.ndarray | np.generic) and not is_dask(data)


def swapped(matrix: Any) -> Array:
    """The last two axes swapped. Dask's arrays have no `mT`."""
    return cast(Array, matrix.swapaxes(-1, -2) if is_dask(matrix) else matrix.mT)


def is_sparse(data: Any) -> bool:
    """Whether it is one of SciPy's sparse matrices, or their like on a GPU."""
    is_scipys = "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(data)
    return is_scipys or _is_sparse_on_device(data)


def _is_sparse_on_device(data: Any) -> bool:
    return hasattr(type(data), "tocsr") and _is_foreign(getattr(data, "data", None))


def _stacked(pieces: Sequence[Any], name: str) -> Argument:
    """A list of another library's arrays, joined along a new first axis in that library."""
    backend = accepted(pieces[0], name)[1]
    if len({backend_of(piece) if _is_foreign(piece) else None for piece in pieces}) > 1:
        raise TypeError(
            f"{name} is a list that mixes array libraries or devices. Join it into one array."
        )
    _check_stackable(pieces, name)
    pieces = [backend.accepted(piece, name) for piece in pieces]
    with backend.scope():
        return Argument(name, backend.xp.stack(pieces), "memory", backend)


def _stacked_frames(frames: Any, name: str, wanted: Names | None, by_rows: bool) -> Argument:
    """A batch given as a list of frames, with the variables of each in the order of the first."""
    first = read(frames[0], name, wanted, by_rows)
    parts = [first, *(read(frame, name, first.columns, by_rows) for frame in frames[1:])]
    return _joined(parts, Listed(tuple(part.row_labels for part in parts), selected_by(frames)))


def _joined(parts: list[Argument], row_labels: Any) -> Argument:
    values = _from_host([part.values for part in parts], parts[0].name)
    return parts[0]._replace(values=values, kind="memory", backend=HOST, row_labels=row_labels)


def is_labelled(data: Any) -> bool:
    """Whether `data` is an xarray or a pandas series."""
    return is_xarray(data) or (hasattr(data, "to_xarray") and data.ndim == 1)


def _titles(pieces: Any) -> Any:
    """As an index: what the series in a list are called, if they can be told apart."""
    import pandas as pd

    if (selected := selected_by(pieces)) is not None:
        return selected
    names = [getattr(piece, "name", None) for piece in pieces]
    return None if None in names or len(set(names)) < len(names) else pd.Index(names)


def _as_row(piece: Any) -> Any:
    if is_xarray(piece):
        return piece.expand_dims("one row")
    return piece.to_frame().T if is_labelled(piece) else [piece]


def _stacked_series(
    pieces: Any, name: str, wanted: Names | None, by_rows: bool, axes: int
) -> Argument:
    """A list of series or xarrays, joined along a new first axis with their labels matched."""
    ndim = pieces[0].ndim + 1
    if ndim > max(axes, 2):
        return _stacked_frames(pieces, name, wanted, by_rows)
    if ndim > axes and not by_rows:
        # Each is a sample, labelled by its variables.
        stacked = _stacked_frames(list(map(_as_row, pieces)), name, wanted, False)
        return stacked._replace(values=stacked.values[:, 0], row_labels=_titles(pieces))
    parts = [read(piece, name, axes=ndim) for piece in pieces]
    if ndim <= axes:
        # Each is a member of a batch, or a single number.
        members = selected_by(pieces)
        rows = tuple(part.row_labels for part in parts)
        return _joined(parts, Listed(rows, members) if ndim > 1 else members)._replace(columns=None)
    # Each is a variable, labelled by its samples.
    for i, part in enumerate(parts[1:], start=1):
        check_indexes({f"{name}[0]": parts[0].row_labels, f"{name}[{i}]": part.row_labels})
    names = None if (titles := _titles(pieces)) is None else as_names(titles)
    if wanted is not None and names is not None:
        parts = [parts[i] for i in positions(wanted, names, name)]
        names = wanted
    return _joined(parts, parts[0].row_labels)._replace(columns=names)


def _is_one_sample(data: Any, wanted: Names | None) -> bool:
    """Whether `data` is a vector that is indexed by these variables, as a row of a frame is."""
    if not (wanted and is_labelled(data) and data.ndim == 1):
        return False
    index = data.indexes.get(data.dims[0], ()) if is_xarray(data) else data.index
    is_column = len(wanted) == 1 and (data.name == wanted[0] or not isinstance(wanted[0], str))
    return not is_column and set(wanted) <= set(as_names(index))


def as_dict(row: Any) -> dict[Any, Any]:
    """A row of a pandas frame, with `None` for any kind of missing value."""
    if not row.index.is_unique:
        raise ValueError("This row has repeated names, so they cannot be matched. Pass an array.")
    return dict(row.astype(object).where(row.notna(), None).items())


def _from_mapping(data: Any, name: str, wanted: Names | None, by_rows: bool) -> Argument:
    """Variables by name. A single number serves every sample."""
    names = as_names(data.keys())
    columns = list(data.values())
    if wanted is not None:
        columns = [columns[i] for i in positions(wanted, names, name)]
        names = wanted
    parts = [
        read([column] if is_real(column) else column, f"{name}[{key!r}]", shifts=not by_rows)
        for key, column in zip(names, columns, strict=True)
    ]
    lengths = {part.shape for part, c in zip(parts, columns, strict=True) if not is_real(c)}
    if not parts or len(lengths) > 1 or any(len(p.shape) > 1 or p.kind != "memory" for p in parts):
        raise ValueError(f"{name} is a dict. Give each variable a vector in memory, of one length.")
    check_indexes({part.name: part.row_labels for part in parts})
    if any(part.backend is not HOST for part in parts):
        stacked = _stacked([part.values for part in parts], name)
    else:
        arrays = np.broadcast_arrays(*(part.values for part in parts))
        single = np.array([part.float_bits == 32 for part in parts])
        eps = single * SINGLE.eps if single.any() and not single.all() else None
        stacked = Argument(name, np.stack(arrays), "memory", HOST, eps=eps)
    index = next((part.row_labels for part in parts if part.row_labels is not None), None)
    values = stacked.values if by_rows else stacked.values.mT
    origin = np.concatenate([[0.0] if part.origin is None else part.origin for part in parts])
    origin_if_any = origin if origin.any() else None
    return stacked._replace(values=values, columns=names, row_labels=index, origin=origin_if_any)


def _from_anndata(data: Any, name: str, wanted: Names | None, by_rows: bool) -> Argument:
    """Its X, with the names of its variables and its observations."""
    if by_rows or data.X is None:
        raise ValueError(
            f"{name} is an AnnData, which is read through its X, with a row for each observation. "
            "Pass the matrix itself for a layer or another layout."
        )
    names = as_names(data.var_names)
    columns = None
    if wanted is not None and names != wanted:
        columns = np.array(positions(wanted, names, name))
        names = wanted
    inner = _recognise(with_columns(data.X, columns), name, None, False, 1)
    return inner._replace(columns=names, row_labels=data.obs_names, library="pandas")


def _recognise(data: Any, name: str, wanted: Names | None, by_rows: bool, axes: int) -> Argument:
    if type(data) is np.ndarray and data.dtype != object:
        return Argument(name, data, "memory", HOST)
    if isinstance(data, Argument):
        return data
    if is_anndata(data):
        return _from_anndata(data, name, wanted, by_rows)
    if _is_one_sample(data, wanted):
        data = as_dict(data.to_series() if is_xarray(data) else data)
    if not by_rows and (plain := plain_pandas(data, wanted)) is not None:
        return Argument(name, plain.values, "memory", HOST, *plain[1:])
    if isinstance(data, Mapping) and not is_sparse(data):
        return _from_mapping(data, name, wanted, by_rows)
    if is_backed_sparse(data):
        return _recognise(with_columns(data, None), name, None, by_rows, axes)
    if is_xarray(data):
        axis = None if data.ndim <= axes else -2 if by_rows else -1
        values, names, coordinates = read_xarray(data, name, wanted, axis)
        inner = _recognise(values, name, None, by_rows, axes)
        return inner._replace(columns=names, row_labels=coordinates)
    if isinstance(data, list | tuple) and data and _is_foreign(data[0]):
        return _stacked(data, name)
    if isinstance(data, list | tuple) and data and hasattr(data[0], "columns"):
        return _stacked_frames(data, name, wanted, by_rows)
    if isinstance(data, list | tuple) and data and is_labelled(data[0]):
        return _stacked_series(data, name, wanted, by_rows, axes)
    if isinstance(data, np.memmap):
        return Argument(name, np.asarray(data), "mapped", HOST)
    if isinstance(data, np.ndarray | np.generic | list | tuple | range):
        is_typed = _holds_arrays(data)
        return Argument(name, _from_host(data, name), "memory", HOST, is_typed=is_typed)
    if is_dask(data):
        return _from_dask(data, name)
    if is_sparse(data):
        return Argument(
            name, data, "sparse", backend_of(data.data) if _is_sparse_on_device(data) else HOST
        )
    if is_array(data):
        values, backend = accepted(data, name)
        return Argument(name, values, "memory", backend)
    if (frame := as_frame(data, name)) is not None:
        framed = read_frame(frame, name, wanted, by_rows)
        return Argument(name, framed.values, "memory", HOST, *framed[1:])
    if hasattr(data, "chunks") and hasattr(data, "shape"):
        return Argument(name, data, "disk", HOST)
    if (array := imported(data)) is not None:
        return Argument(name, array, "memory", backend_of(array))
    return Argument(name, _from_host(data, name), "memory", HOST)


def _shifted(argument: Argument, by_rows: bool, axes: int) -> Argument:
    """An array of large integers as floats, less one origin for each variable."""
    values = argument.values
    backend = argument.backend
    ndim = len(argument.shape)
    is_narrow = argument.kind == "memory" and not results_on(backend).has_float64
    types = ("int32", "int64") if is_narrow else ("int64",)
    is_wide = str(values.dtype).endswith(types) and argument.kind != "sparse"
    if not (is_wide and math.prod(argument.shape) > 0 and backend.is_concrete(values)):
        return argument
    first = [slice(1)] * ndim
    if ndim > axes:
        first[-2 if by_rows else -1] = slice(None)
    with backend.scope():
        row = values[tuple(first)]
        row = row.compute() if is_dask(row) else row
        if (origin := origin_at(to_numpy(row), np.float32 if is_narrow else np.float64)) is None:
            return argument
        if argument.kind in ("mapped", "disk"):
            argument = argument._replace(values=StoredIntegers(values, origin), kind="disk")
        elif argument.kind == "dask":
            argument = argument._replace(values=less_origin(values, origin))
        else:
            shifted = less_origin(values, backend.from_numpy(origin))
            shifted = backend.cast(shifted, backend.xp.float32) if is_narrow else shifted
            argument = argument._replace(values=shifted)
    return argument._replace(origin=origin.ravel())


def read(
    data: Any,
    name: str,
    wanted: Names | None = None,
    by_rows: bool = False,
    axes: int = 1,
    shifts: bool = False,
) -> Argument:
    """Recognise `data` and check its type. Named variables are matched to `wanted`.

    With no more than `axes` axes, the data is a single variable. A caller that `shifts` takes an
    `origin` off large integers, and so gets them without rounding.
    """
    argument = _recognise(data, name, wanted, by_rows, axes)
    dtype = argument.values.dtype
    if isinstance(dtype, np.dtype) and argument.backend is HOST:
        is_complex = dtype.kind == "c"
        is_number = dtype.kind in "biuf" or is_bfloat16(dtype)
    else:
        is_complex = argument.backend.xp.isdtype(dtype, "complex floating")
        is_number = not is_complex
    if is_complex:
        raise TypeError(
            f"{name} is complex ({dtype}). Pass its real and imaginary parts as separate columns."
        )
    if not is_number:
        kind = "text" if dtype.kind in "SUT" else "dates or other non-numbers"
        raise TypeError(
            f"{name} holds {kind} ({dtype}). Convert it to numbers, and for categories use a "
            "formula with eigenfit.lm."
        )
    if not argument.values.shape:
        raise ValueError(f"{name} is a single number. Pass an array with one row per sample.")
    if shifts and getattr(dtype, "kind", None) != "f":
        return _shifted(argument, by_rows, axes)
    if shifts or argument.origin is None:
        return argument
    origin = argument.backend.from_numpy(argument.origin)
    return argument._replace(values=argument.values + origin, origin=None)


def sample_labels(data: Any, by_rows: bool) -> Any:
    """The index or coordinates of the samples in a matrix, whatever its other columns hold."""
    if is_anndata(data):
        return data.obs_names
    if isinstance(data, Mapping) and not is_sparse(data):
        indexes = (sample_labels(column, False) for column in data.values() if is_labelled(column))
        return next(indexes, None)
    if is_xarray(data):
        return Coordinates.of(data, data.dims[-2 if by_rows else -1] if data.ndim > 1 else None)
    frame = None if is_array(data) else as_frame(data, "x")
    index = None if frame is None else index_of(frame)
    return data.columns if by_rows and index is not None else index


def as_columns(argument: Argument, is_vector: bool, transpose: bool = False) -> Argument:
    """Shape (..., rows, columns): a vector gains an axis, and `transpose` swaps the last two."""
    values: Any = argument.values
    if argument.kind == "disk":
        values = DiskArray(values, (-1, None) if is_vector else (-1, -2) if transpose else (-2, -1))
    elif argument.kind == "sparse":
        with argument.backend.scope():
            values = values.reshape((-1, 1)) if is_vector else values.T if transpose else values
    elif is_vector and argument.backend is HOST:
        values = values[..., None]
    elif is_vector:
        with argument.backend.scope():
            values = values[..., None]
    elif transpose:
        values = swapped(values)
    else:
        return argument
    return argument._replace(values=values)


def in_memory(argument: Argument) -> Argument:
    """An argument shaped by `as_columns`, read whole."""
    values = argument.values
    if argument.kind == "disk":
        values = values[..., :, :]
    elif argument.kind == "sparse":
        with argument.backend.scope():
            values = values.toarray()
    elif argument.kind == "dask":
        values = values.compute()
    return argument._replace(values=values, kind="memory", backend=backend_of(values))
