"""Factors: labels as codes, with the levels that a result keeps to recognise them again."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, Self, cast

import numpy as np
from array_api_compat import is_array_api_obj

from eigenfit._engine.backend import HOST, Array, backend_of, cached_property, check_fits

from .arrays import Argument, is_dask
from .codes import device_codes, encode, host_codes, host_labels, is_categorical, is_ordered
from .coordinates import check_indexes
from .decimals import as_decimals
from .frames import Names, as_frame, as_names, listing
from .spelling import check_spelling

# Errors clustered in k ways take a pass for each of the 2ᵏ - 1 crossings.
MAX_CLUSTER_VARIABLES = 8
# Each crossing's codes are held twice, and its levels may take several times as much.
CODE_COPIES = 4


def _keys(column: np.ndarray) -> list[Any]:
    """Values that are equal wherever the labels are, whichever type held them."""
    column = as_decimals(column) if column.dtype == np.float32 else column
    is_date = column.dtype.kind == "M"
    keys: list[Any] = (np.datetime_as_string(column, "auto") if is_date else column).tolist()
    return keys


@dataclass(frozen=True, eq=False)
class Levels:
    """The distinct labels of one column, or the combinations of several that occur."""

    names: Names
    """Of the columns; `None` for one that had no name."""
    columns: tuple[np.ndarray, ...]

    def __len__(self) -> int:
        return len(self.columns[0])

    # A result's static fields are hashed and compared whenever JAX traces it.
    def __hash__(self) -> int:
        return hash((self.names, len(self)))

    def __eq__(self, other: object) -> bool:
        alike = isinstance(other, Levels) and self.names == other.names
        return alike and all(map(np.array_equal, self.columns, vars(other)["columns"]))

    def titles(self, default: str) -> list[str]:
        numbered = len(self.names) > 1
        return [
            default + str(i) * numbered if name is None else str(name)
            for i, name in enumerate(self.names)
        ]

    def keys(self) -> list[Any]:
        """A plain value for each level, or a tuple of them."""
        keys = [*map(_keys, self.columns)]
        return keys[0] if len(keys) == 1 else [*zip(*keys, strict=True)]

    def _widened_keys(self) -> list[Any]:
        """The same with float32 labels as converting them to float64 would leave them."""
        columns = (c.astype(np.float64) if c.dtype == np.float32 else c for c in self.columns)
        return Levels(self.names, tuple(columns)).keys()

    @cached_property
    def places(self) -> dict[Any, int]:
        """Of each key, in either form."""
        is_single = any(column.dtype == np.float32 for column in self.columns)
        forms = [self._widened_keys(), self.keys()] if is_single else [self.keys()]
        return {key: place for keys in forms for place, key in enumerate(keys)}

    def _keys_of(self, factor: "Factor") -> list[Any]:
        """Those of new labels, in the form in which these levels have them."""
        keys = factor.levels.keys()
        if all(map(self.places.__contains__, keys)):
            return keys
        forms = zip(keys, factor.levels._widened_keys(), strict=True)
        return [
            wide if key not in self.places and wide in self.places else key for key, wide in forms
        ]

    def _places_of(self, factor: "Factor") -> np.ndarray:
        """For each of its levels, and last for a missing label."""
        return np.array(
            [*(self.places.get(key, -1) for key in self._keys_of(factor)), -1], np.int32
        )

    def unseen(self, factor: "Factor") -> list[Any]:
        return [key for key in self._keys_of(factor) if key not in self.places]

    def codes_of(self, factor: "Factor") -> np.ndarray:
        """The codes of new labels among these levels, and -1 where they are missing or unseen."""
        return self._places_of(factor).take(factor.codes)

    def find(self, factor: "Factor") -> np.ndarray:
        """The same, where an unseen label is an error."""
        places = self._places_of(factor)
        if np.any(places[:-1] < 0):
            unseen = self.unseen(factor)
            raise ValueError(
                f"{':'.join(self.titles(factor.argument))} has the level{'s' * (len(unseen) > 1)} "
                f"{listing(unseen)}, which the fit has not seen; it knows {listing(self.keys())}. "
                "Correct or remove those rows, or fit again with them."
            )
        return places.take(factor.codes)

    def state(self) -> dict[str, Any]:
        """As plain values, for JSON."""
        saved = (c.view(np.int64) if c.dtype.kind in "mM" else c for c in self.columns)
        types = [column.dtype.str for column in self.columns]
        return {"names": self.names, "types": types, "columns": [c.tolist() for c in saved]}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        columns = zip(state["columns"], state["types"], strict=True)
        return cls(tuple(state["names"]), tuple(np.array(*column) for column in columns))


class Factor(NamedTuple):
    argument: str
    """What the user knows it as."""
    codes: np.ndarray
    """From zero, and -1 where the label is missing. Those of clusters may be in any library."""
    levels: Levels
    row_labels: Any = None
    is_complete: bool = False
    """Whether it is known, without a look at the codes, that none is missing."""

    @property
    def as_argument(self) -> Argument:
        if is_dask(self.codes):
            return Argument(self.argument, self.codes, "dask", HOST)
        backend = backend_of(cast(Array, self.codes))
        return Argument(self.argument, self.codes, "memory", backend, row_labels=self.row_labels)

    @property
    def n_missing(self) -> int:
        """As far as can be read."""
        _, codes, kind, backend, *_ = self.as_argument
        if self.is_complete:
            return 0
        if kind == "dask":
            return int((codes < 0).sum())
        if not backend.is_concrete(codes):
            return 0
        with backend.scope():
            return int(backend.xp.count_nonzero(codes < 0))


def _plain(distinct: np.ndarray) -> np.ndarray:
    """Labels that can be saved: numbers and dates as they are, and anything else as text."""
    if distinct.dtype.kind in "biufmM":
        return distinct
    plain = np.array(as_names(distinct), dtype=object)
    return plain.astype(bool) if {*map(type, plain)} == {bool} else plain


def _in_order(codes: np.ndarray, distinct: np.ndarray, sort: bool) -> tuple[np.ndarray, np.ndarray]:
    """Without the labels that no row has, and sorted if that is wanted and possible."""
    present = np.zeros(len(distinct) + 1, bool)
    present[codes] = True
    order = np.flatnonzero(present[:-1])
    with suppress(TypeError):
        order = order[np.argsort(distinct[order], kind="stable")] if sort else order
    places = np.full(len(distinct) + 1, -1, np.int32)
    places[order] = np.arange(len(order))
    return places[codes], distinct[order]


def read_factor(labels: Any, argument: str, name: Any = None) -> Factor:
    """One column of labels. A frame's categories keep their order, and other labels are sorted."""
    if isinstance(labels, Factor):
        return labels
    labels = labels.compute() if is_dask(labels) else labels
    codes, distinct, index = host_codes(labels, argument)
    if codes.ndim != 1:
        raise ValueError(f"{argument} has shape {codes.shape}. Pass a label for each row.")
    is_declared = is_categorical(labels) and as_frame(labels, argument) is not None
    if distinct.dtype == object or is_declared:
        codes, distinct = _in_order(codes, distinct, sort=not is_declared)
    if name is None and not is_array_api_obj(labels):
        name = getattr(labels, "name", None)
    names = (None,) if name in (None, "") else as_names([name])
    return Factor(argument, codes, Levels(names, (_plain(distinct),)), index)


def label_columns(labels: Any, argument: str, batched: bool = False) -> list[tuple[Any, Any]]:
    """Each column of labels, with any name: from a frame, a dict, a list of them, or a matrix.

    For a batch the last two hold the labels of each member instead, and are left whole.
    """
    if isinstance(labels, Factor):
        return [(None, labels)]
    if isinstance(labels, Mapping):
        return list(labels.items())
    if isinstance(labels, list | tuple):
        first = labels[0] if labels else None
        is_column = isinstance(first, list) or len(getattr(first, "shape", ())) == 1
        several = isinstance(first, Factor) or (is_column and not batched)
        return [(None, column) for column in labels] if several else [(None, labels)]
    if is_array_api_obj(labels) or is_dask(labels):
        if labels.ndim != 2 or batched:
            return [(None, labels)]
        return [(None, labels[:, j]) for j in range(labels.shape[1])]
    if (frame := as_frame(labels, argument)) is None or len(frame.shape) == 1:
        return [(None, labels)]
    return [(name, frame.get_column(name).to_native()) for name in frame.columns]


def read_factors(labels: Any, argument: str, batched: bool = False) -> list[Factor]:
    if labels is None:
        return []
    if not (columns := label_columns(labels, argument, batched)):
        raise ValueError(f"{argument} has no columns. Pass at least one, or leave it out.")
    return [spelt_once(read_factor(column, argument, name), column) for name, column in columns]


def spelt_once(factor: Factor, labels: Any) -> Factor:
    """The factor of these `labels`, unless two of its levels look like one written in two ways."""
    name = factor.levels.names[0]
    distinct = factor.levels.columns[0]
    if distinct.dtype.kind in "OUT" and not (isinstance(labels, Factor) or is_categorical(labels)):
        check_spelling(distinct.tolist(), factor.argument if name is None else f"Column {name!r}")
    return factor


def read_times(labels: Any) -> Factor:
    """Codes that count the distinct times in order."""
    if hasattr(labels, "categories"):
        import pandas as pd

        # Outside a series, pandas's categories would be read without their order.
        labels = pd.Series(labels)
    factor = read_factor(labels, "time")
    if is_categorical(labels):
        if is_ordered(labels):
            return factor
        # The order of other categories means nothing.
        codes, distinct = _in_order(factor.codes, factor.levels.columns[0], True)
        factor = factor._replace(codes=codes, levels=Levels(factor.levels.names, (distinct,)))
    if factor.levels.columns[0].dtype == object and len(factor.levels):
        first = host_labels(labels, "time")[0][np.argmax(factor.codes >= 0)]
        if isinstance(first, str | bytes):
            raise TypeError(
                f"time holds text such as {str(first)!r}, whose order may not be that of the "
                "times. Convert it to numbers or dates, or make it an ordered categorical."
            )
    return factor


def _cross(a: Factor, b: Factor) -> Factor:
    if len(a.codes) != len(b.codes):
        raise ValueError(
            f"The columns of {a.argument} have {len(a.codes)} and {len(b.codes)} rows. "
            "Each needs a label for every row."
        )
    check_indexes({a.argument: a.row_labels, "its next column": b.row_labels})
    size = max(len(b.levels), 1)
    codes, pairs = encode(a.codes * np.int64(size) + b.codes, (a.codes < 0) | (b.codes < 0))
    left, right = np.divmod(pairs, size)
    columns = (*(c[left] for c in a.levels.columns), *(c[right] for c in b.levels.columns))
    index = b.row_labels if a.row_labels is None else a.row_labels
    return Factor(a.argument, codes, Levels(a.levels.names + b.levels.names, columns), index)


def crossed(factors: Sequence[Factor]) -> Factor:
    """One level for each combination that occurs."""
    return reduce(_cross, factors)


def _one_way(labels: Any) -> Factor:
    """Clusters need only be told apart, so their labels stay where they are and in any order."""
    if isinstance(labels, Factor):
        return labels
    if is_dask(labels):
        from eigenfit._engine.sources.dask import encode_lazily

        codes, size = encode_lazily(labels)
    elif is_array_api_obj(labels) and backend_of(labels) is not HOST:
        codes, size = device_codes(labels)
    else:
        codes, distinct, index = host_codes(labels, "clusters", may_skip=True)
        return spelt_once(Factor("clusters", codes, Levels((None,), (distinct,)), index), labels)
    is_whole = "int" in str(labels.dtype) and not is_dask(labels)
    return Factor("clusters", codes, Levels((None,), (np.arange(size),)), is_complete=is_whole)


def read_clusters(labels: Any, batched: bool) -> tuple[Factor, tuple[int, ...]]:
    """The codes, and at least the number of clusters in each of their columns.

    With several variables, column i - 1 crosses those whose bits are set in i. A crossing in which
    every row is alone needs no sum for each cluster, and is given a number of zero.
    """
    columns = label_columns(labels, "clusters", batched)
    if len(columns) == 1:
        factor = _one_way(columns[0][1])
        return factor, (len(factor.levels),)
    if len(columns) > MAX_CLUSTER_VARIABLES:
        raise ValueError(
            f"clusters has {len(columns)} columns, and the limit is {MAX_CLUSTER_VARIABLES}, since "
            "each one doubles the work. Pass only the labels within which errors may be correlated."
        )
    factors = read_factors(labels, "clusters", batched)
    size = CODE_COPIES * 4.0 * 2 ** len(factors) * len(factors[0].codes)
    check_fits(HOST, size, f"Clustering in {len(factors)} ways", "Pass fewer columns.")
    subsets = range(1, 2 ** len(factors))
    ways = [crossed([f for bit, f in enumerate(factors) if i >> bit & 1]) for i in subsets]
    codes = np.stack([way.codes for way in ways], axis=-1, dtype=np.int32)
    codes[ways[-1].codes < 0] = -1

    def count(way: Factor) -> int:
        is_alone = len(way.levels.columns) > 1 and len(way.levels) == len(codes)
        return 0 if is_alone else len(way.levels)

    return ways[-1]._replace(codes=codes), tuple(map(count, ways))
