"""The labels of a batch's members, and finding one by its label."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from .coordinates import row_index
from .frames import as_names, listing
from .levels import Levels


def _plain(labels: Any) -> tuple[np.ndarray, str | None]:
    """A pandas index or series in NumPy, and the name of its type if NumPy has none like it."""
    import pandas as pd

    index = pd.Index(labels)
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp().to_numpy(), str(index.dtype)
    if getattr(index, "tz", None) is not None:
        return index.tz_convert(None).to_numpy(), str(index.dtype)
    values = index.to_numpy()
    is_plain = values.dtype != object or index.inferred_type == "string"
    return (values if is_plain else np.array(as_names(values), object)), None


@dataclass(frozen=True, eq=False)
class Members(Levels):
    """Unlike levels, these may repeat."""

    kinds: tuple[str | None, ...] = ()
    """For each column of periods or of times in a zone: its type in pandas."""

    @classmethod
    def of_levels(cls, levels: Levels, codes: Any = slice(None)) -> Self:
        return cls(
            levels.names, tuple(c[codes] for c in levels.columns), (None,) * len(levels.names)
        )

    @classmethod
    def of_pandas(cls, parts: Sequence[Any]) -> Self:
        names = (None if part.name is None else as_names([part.name])[0] for part in parts)
        columns, kinds = zip(*map(_plain, parts), strict=True)
        return cls(tuple(names), columns, kinds)

    @classmethod
    def of_index(cls, labels: Any) -> Self | None:
        """From the labels of some rows, if those are a pandas index."""
        if not hasattr(index := row_index(labels), "nlevels"):
            return None
        return cls.of_pandas([*map(index.get_level_values, range(index.nlevels))])

    def after(self, others: "Members") -> "Members":
        """With their columns first, less any that it has too."""
        new = [i for i, name in enumerate(others.names) if name is None or name not in self.names]
        parts: Any = (others.names, others.columns, others.kinds)
        names, columns, kinds = ([part[i] for i in new] for part in parts)
        return Members((*names, *self.names), (*columns, *self.columns), (*kinds, *self.kinds))

    def shown(self, default: str, repeats: int, library: str | None) -> dict[str, Any]:
        """As the keys of a table that has so many rows for each member."""
        keys = {}
        for title, column, kind in zip(self.titles(default), self.columns, self.kinds, strict=True):
            keys[title] = column.repeat(repeats)
            if kind is not None and library in (None, "pandas"):
                import pandas as pd

                times = pd.DatetimeIndex(keys[title])
                is_period = kind.startswith("period")
                keys[title] = (times if is_period else times.tz_localize("UTC")).astype(kind)
        return keys

    def _matches(self, place: int, key: Any) -> np.ndarray:
        column = self.columns[place]
        if column.dtype.kind == "M" and not isinstance(key, int | float):
            import pandas as pd

            (labels,) = Members(("",), (column,), (self.kinds[place],)).shown("", 1, None).values()
            return np.asarray(pd.Index(labels) == (key if self.kinds[place] else pd.Timestamp(key)))
        return (
            np.broadcast_to(column == key, column.shape) if np.ndim(key) == 0 else column != column
        )

    def place_of(self, key: Any) -> int:
        parts = key if len(self.columns) > 1 else (key,)
        places = np.zeros(0, int)
        if isinstance(parts, tuple) and len(parts) == len(self.columns):
            places = np.flatnonzero(np.all([*map(self._matches, range(len(parts)), parts)], axis=0))
        if len(places) > 1:
            raise KeyError(
                f"{len(places)} members have the label {key!r}. Give the rows unique ones."
            )
        if not len(places):
            first = Levels(self.names, tuple(column[:3] for column in self.columns)).keys()
            raise KeyError(f"No member has the label {key!r}. The first are {listing(first)}.")
        return int(places[0])

    def state(self) -> dict[str, Any]:
        return super().state() | {"kinds": self.kinds}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        levels = Levels.from_state(state)
        return cls(levels.names, levels.columns, tuple(state["kinds"]))
