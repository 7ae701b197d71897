"""Labels of any type, for clusters or folds, as integer codes."""

from typing import Any, NamedTuple

import array_api_compat
import numpy as np

from .._backend import HOST, backend_of
from .arrays import Argument, is_dask
from .frames import as_frame, index_of


class Groups(NamedTuple):
    codes: Argument
    """From zero, and -1 where the label is missing."""
    size: int
    """At least the number of distinct labels."""
    missing: int


def _is_missing(label: object) -> bool:
    try:
        return label is None or bool(label != label)
    except TypeError:
        # pandas.NA will not say whether it equals itself.
        return True


def encode(labels: np.ndarray, missing: np.ndarray | None = None) -> tuple[np.ndarray, list[Any]]:
    """Codes for host labels, and the label of each code."""
    if missing is None:
        by_value = np.vectorize(_is_missing, otypes=[bool])
        missing = by_value(labels) if labels.dtype == object else labels != labels
    codes = np.full(labels.shape, -1, dtype=np.int32)
    if labels.dtype == object:
        # Mixed types cannot be sorted.
        seen: dict[Any, int] = {}
        codes[~missing] = [seen.setdefault(label, len(seen)) for label in labels[~missing]]
        return codes, list(seen)
    distinct, codes[~missing] = np.unique(labels[~missing], return_inverse=True)
    return codes, distinct.tolist()


def host_labels(labels: Any, name: str) -> tuple[np.ndarray, np.ndarray | None, Any]:
    """Labels as a NumPy array, with their nulls if only the container knows, and their index."""
    if isinstance(labels, np.ma.MaskedArray):
        return np.asarray(labels), np.ma.getmaskarray(labels) | (labels.data != labels.data), None
    if (frame := as_frame(labels, name)) is not None:
        if len(frame.shape) > 1:
            raise ValueError(f"{name} is a frame. Pass one column, with a label for each row.")
        values = frame.to_numpy()
        is_nan = np.isnan(values) if values.dtype.kind == "f" else False
        return values, frame.is_null().to_numpy() | is_nan, index_of(frame)
    if isinstance(labels, list | tuple):
        # NumPy would turn 1 and "1" into the same text, and tuples into an axis.
        if not any(isinstance(label, list | np.ndarray) for label in labels):
            return np.fromiter(labels, dtype=object, count=len(labels)), None, None
    elif array_api_compat.is_array_api_obj(labels):
        return backend_of(labels).to_numpy(labels), None, None
    return np.asarray(labels), None, None


def _device_groups(labels: Any, name: str) -> Groups:
    backend = backend_of(labels)
    xp = backend.xp
    with backend.scope():
        missing = labels != labels
        flat = xp.reshape(xp.where(missing, xp.zeros_like(labels), labels), (-1,))
        if xp.isdtype(flat.dtype, "bool"):
            flat = xp.astype(flat, xp.int8)
        # Under tracing the number of labels is unknown, so every row may be a group.
        concrete = backend.is_concrete(labels)
        distinct = xp.sort(xp.unique_values(flat) if concrete else flat)
        codes = xp.where(missing, -1, xp.reshape(xp.searchsorted(distinct, flat), labels.shape))
        lost = int(xp.count_nonzero(missing)) if concrete else 0
    return Groups(Argument(name, codes, "memory", backend), distinct.shape[0], lost)


def read_groups(labels: Any, name: str) -> Groups:
    if is_dask(labels):
        from .._sources.dask import encode_lazily

        lazy, size, lost = encode_lazily(labels)
        return Groups(Argument(name, lazy, "dask", HOST), size, lost)
    if array_api_compat.is_array_api_obj(labels) and backend_of(labels) is not HOST:
        return _device_groups(labels, name)
    values, missing, index = host_labels(labels, name)
    codes, distinct = encode(values, missing)
    argument = Argument(name, codes, "memory", HOST, row_labels=index)
    return Groups(argument, len(distinct), int(np.sum(codes < 0)))
