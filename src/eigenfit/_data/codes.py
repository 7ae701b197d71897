"""Labels of any type, as integer codes: from zero, and -1 where a label is missing."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
from array_api_compat import is_array_api_obj

from eigenfit._engine.backend import backend_of, imported, merge_in_order, spans, to_numpy

from .arrays import is_labelled
from .coordinates import Coordinates, Listed, is_xarray, selected_by
from .frames import as_frame, index_of, is_text, series_values

# With this many rows for each possible code, sums for the unused ones are too small to matter.
ROWS_PER_CODE = 16
# Labels are sorted this many at a time, which stay in the cache.
STRETCH = 2**15
CODE_TYPES = (np.int32, np.int64)

Encoded = tuple[np.ndarray, np.ndarray]


def _is_missing(label: object) -> bool:
    try:
        return label is None or bool(label != label)
    except TypeError:
        # pandas.NA will not say whether it equals itself.
        return True


def _missing(labels: np.ndarray) -> np.ndarray:
    by_value = np.vectorize(_is_missing, otypes=[bool])
    return np.asarray(by_value(labels) if labels.dtype == object else labels != labels)


def _encode_by_table(labels: np.ndarray, lowest: int, extent: int) -> Encoded:
    """Integers within a short range need no sorting."""
    # In 64 bits, a difference that wraps around is still right.
    places = (
        np.subtract(labels, labels.dtype.type(lowest), dtype=np.intp, casting="unsafe")
        if lowest
        else labels
    )
    present = np.zeros(extent, bool)
    present[places] = True
    distinct = np.flatnonzero(present).astype(labels.dtype) + labels.dtype.type(lowest)
    if len(distinct) == extent and places is labels and labels.dtype in CODE_TYPES:
        return labels, distinct
    return (np.cumsum(present, dtype=np.int32) - 1).take(places), distinct


def _encode_by_search(labels: np.ndarray, missing: np.ndarray) -> Encoded:
    """A stretch at a time, since sorting them all at once takes six times the labels' memory."""
    flat = labels.reshape(-1)
    present = ~missing.reshape(-1)
    stretches = [slice(*span) for span in spans(flat.size, STRETCH)]
    distinct = merge_in_order(np.union1d, (np.unique(flat[s][present[s]]) for s in stretches))
    codes = np.full(flat.shape, -1, dtype=np.int32)
    for s in stretches:
        own, places = np.unique(flat[s][present[s]], return_inverse=True)
        codes[s][present[s]] = distinct.searchsorted(own)[places]
    return codes.reshape(labels.shape), distinct


def encode(labels: np.ndarray, missing: np.ndarray) -> Encoded:
    """Codes for host labels, and the label of each code."""
    if labels.dtype == object:
        # Mixed types cannot be sorted.
        codes = np.full(labels.shape, -1, dtype=np.int32)
        seen: dict[Any, int] = {}
        codes[~missing] = [seen.setdefault(label, len(seen)) for label in labels[~missing]]
        return codes, np.fromiter(seen, dtype=object)
    if labels.dtype.kind in "iu" and labels.size and not missing.any():
        lowest = int(labels.min())
        if (extent := int(labels.max()) - lowest + 1) <= labels.size:
            return _encode_by_table(labels, lowest, extent)
    return _encode_by_search(labels, missing)


def _with_nulls(present: np.ndarray, null: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Labels and their nulls, from the labels that are present.

    Converting a column whole would turn integers beside a null into floats, and round them.
    """
    if present.size == null.size:
        return present.reshape(null.shape), _missing(present).reshape(null.shape)
    values = np.zeros(null.shape, present.dtype)
    missing = null.copy()
    values[~null] = present
    missing[~null] = _missing(present)
    return values, missing


def _downloaded(labels: Any, name: str) -> np.ndarray:
    try:
        return backend_of(labels).to_numpy(labels)
    except TypeError as error:
        if backend_of(labels).is_concrete(labels):
            raise
        raise TypeError(
            f"{name} is sorted by its values here, so it cannot be traced. Let the function close "
            "over it, instead of taking it as an argument."
        ) from error


def host_labels(labels: Any, name: str) -> tuple[np.ndarray, np.ndarray, Any]:
    """Labels as a NumPy array, which of them are missing, and their index."""
    if isinstance(labels, np.ma.MaskedArray):
        return *_with_nulls(labels.compressed(), np.ma.getmaskarray(labels)), None
    if is_xarray(labels):
        return *host_labels(labels.values, name)[:2], Coordinates.of(labels)
    if isinstance(labels, list | tuple) and labels and is_labelled(labels[0]) and labels[0].ndim:
        parts, missing, rows = zip(*(host_labels(piece, name) for piece in labels), strict=True)
        joined = np.stack([np.asarray(part, dtype=object) for part in parts])
        return joined, np.stack(missing), Listed(rows, selected_by(labels))
    if (frame := as_frame(labels, name)) is not None:
        if len(frame.shape) > 1:
            raise ValueError(f"{name} is a frame. Pass one column, with a label for each row.")
        null = frame.is_null().to_numpy()
        present = frame.drop_nulls() if null.any() else frame
        return *_with_nulls(series_values(present), null), index_of(frame)
    if isinstance(labels, np.ndarray):
        # NumPy's strings may have a missing value, which equals itself.
        values = labels.astype(object) if hasattr(labels.dtype, "na_object") else labels
    elif is_array_api_obj(labels):
        values = _downloaded(labels, name)
    elif hasattr(labels, "to_pylist"):
        return host_labels(labels.to_pylist(), name)
    elif (array := imported(labels)) is not None:
        values = to_numpy(array)
    elif not isinstance(labels, Iterable) or isinstance(labels, str | Set | Mapping):
        raise TypeError(f"{name} is a {type(labels).__name__}. Pass a label for each row.")
    else:
        # As objects, since NumPy would turn 1 and "1" into the same text, and tuples into an axis.
        values = np.fromiter(labels, dtype=object)
        if any(isinstance(label, list | np.ndarray) for label in values):
            values = np.array(list(values), dtype=object)
        elif len(values) and not np.isscalar(values[0]) and is_array_api_obj(values[0]):
            values = np.stack([to_numpy(label) for label in values])
    return values, _missing(values), None


def device_codes(labels: Any) -> tuple[Any, int]:
    """Codes that stay with their labels, and at least the number of distinct ones."""
    backend = backend_of(labels)
    xp = backend.xp
    with backend.scope():
        is_signed = xp.isdtype(labels.dtype, "signed integer")
        if is_signed and backend.is_concrete(labels) and 0 not in labels.shape:
            # Whole numbers in a short range are nearly codes already, and need no sorting.
            lowest, highest = to_numpy(xp.stack([xp.min(labels), xp.max(labels)])).tolist()
            is_short = highest - lowest < labels.shape[-1] // ROWS_PER_CODE
            if is_short and max(-lowest, highest) < 2**31:
                codes = xp.astype(labels, xp.int32, copy=False)
                return codes - lowest if lowest else codes, highest - lowest + 1
        is_whole = not xp.isdtype(labels.dtype, "real floating")
        missing = None if is_whole else labels != labels
        flat = labels if missing is None else xp.where(missing, xp.zeros_like(labels), labels)
        flat = xp.reshape(flat, (-1,))
        if xp.isdtype(flat.dtype, "bool"):
            flat = xp.astype(flat, xp.int8)
        # Under tracing the number of labels is unknown, so every row may be a group.
        distinct = xp.sort(xp.unique_values(flat) if backend.is_concrete(labels) else flat)
        codes = xp.reshape(xp.searchsorted(distinct, flat), labels.shape)
        codes = codes if missing is None else xp.where(missing, -1, codes)
    return codes, distinct.shape[0]


def _text_codes(labels: Any, name: str) -> tuple[np.ndarray, np.ndarray, Any] | None:
    """For a frame's column of text or categories: codes, their labels, and the index.

    Its own library finds them many times faster than a loop over Python strings. Categories keep
    their order, and some may be unused.
    """
    series = None if is_array_api_obj(labels) else as_frame(labels, name)
    if series is None or len(series.shape) > 1 or not is_text(series):
        return None
    import narwhals as nw

    native = series.to_native()
    if series.implementation.is_pandas_like():
        codes, distinct = native.factorize(sort=series.dtype != nw.String)
    elif series.implementation.is_polars():
        distinct = series.drop_nulls().unique().sort().to_list()
        numbered = series.cast(nw.String).cast(nw.Enum(distinct)).to_native().to_physical()
        codes = numbered.cast(int).fill_null(-1).to_numpy()
    else:
        encoded = native.dictionary_encode().combine_chunks()
        codes = encoded.indices.cast("int32").fill_null(-1).to_numpy()
        distinct = encoded.dictionary.to_numpy(zero_copy_only=False)
    distinct = np.array(distinct, object) if isinstance(distinct, list) else np.asarray(distinct)
    return codes, distinct, index_of(series)


def is_categorical(labels: Any) -> bool:
    """Whether the user has declared the labels' levels."""
    dtype = getattr(labels, "dtype", getattr(labels, "type", ""))
    return str(dtype).startswith(("category", "Categorical", "Enum", "dictionary"))


def is_ordered(labels: Any) -> bool:
    """For categorical labels: whether the user has declared their order too."""
    dtype = getattr(labels, "dtype", getattr(labels, "type", ""))
    return bool(getattr(dtype, "ordered", False)) or str(dtype).startswith("Enum")


def host_codes(
    labels: Any, name: str, may_skip: bool = False
) -> tuple[np.ndarray, np.ndarray, Any]:
    """Codes, the label of each, and the index. If it `may_skip`, some codes may have no row."""
    if (coded := _text_codes(labels, name)) is not None:
        return coded
    values, missing, index = host_labels(labels, name)
    if may_skip and values.dtype in CODE_TYPES and values.size > 1 and not missing.any():
        # Small whole numbers are codes already. Using them saves a copy.
        size = int(values.max()) + 1
        if values.min() >= 0 and size <= values.shape[-1] // ROWS_PER_CODE:
            return values, np.arange(size), index
    return *encode(values, missing), index
