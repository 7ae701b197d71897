"""xarray's labels: the names of dimensions, and the coordinates along them."""

import sys
from itertools import combinations, repeat
from typing import Any, NamedTuple, Self

from .frames import Names, as_names, positions


def is_xarray(data: Any) -> bool:
    return "xarray" in sys.modules and isinstance(data, sys.modules["xarray"].DataArray)


class Coordinates(NamedTuple):
    """What labels the samples of an xarray: its batch dimensions, and last that of its rows."""

    dims: tuple[Any, ...]
    indexes: tuple[Any, ...]
    """A pandas index for each, or `None` for a dimension without coordinates."""
    others: dict[Any, Any]
    """The coordinates along those dimensions that are not indexes, by name."""

    @classmethod
    def of(cls, array: Any, variables: Any = None) -> Self:
        """For every dimension but that of the `variables`."""
        dims = tuple(dim for dim in array.dims if dim != variables)
        others = {
            name: coordinate.variable.to_base_variable()
            for name, coordinate in array.coords.items()
            if name not in dims and coordinate.dims and variables not in coordinate.dims
        }
        return cls(dims, tuple(array.indexes.get(dim) for dim in dims), others)


class Listed(NamedTuple):
    """The labels of a batch that was given as a list."""

    rows: tuple[Any, ...]
    """The index or coordinates of each member's rows."""
    members: Any
    """A pandas index of the members, if they were selected by a coordinate."""


def selected_by(pieces: Any) -> Any:
    """As an index: the scalar coordinate that tells a list's xarrays apart, if there is one."""
    if not all(map(is_xarray, pieces)):
        return None
    for name, coordinate in pieces[0].coords.items():
        if not coordinate.dims and all(name in piece.coords for piece in pieces):
            labels = type(coordinate.variable).concat([p[name].variable for p in pieces], "label")
            if (index := labels.to_index()).nunique() > 1:
                return index
    return None


def row_index(labels: Any) -> Any:
    """The pandas index of the rows, from that index itself or from `Coordinates`."""
    if isinstance(labels, Listed):
        return None
    return labels.indexes[-1] if isinstance(labels, Coordinates) else labels


def _members(labels: Any) -> Any:
    if isinstance(labels, Coordinates):
        return labels.indexes[0] if len(labels.dims) > 1 else None
    return labels.members if isinstance(labels, Listed) else None


def _disagreement(a: Any, b: Any) -> str | None:
    """What differs between two arguments' labels for their samples, if anything."""
    if isinstance(a, Listed) or isinstance(b, Listed):
        rows = [x.rows if isinstance(x, Listed) else repeat(x) for x in (a, b)]
        found = [*map(_disagreement, *rows), _disagreement(_members(a), _members(b))]
        return next(filter(None, found), None)
    if isinstance(a, Coordinates) and isinstance(b, Coordinates):
        shared = min(len(a.dims), len(b.dims))
        # Dimensions that were never named are called dim_0, dim_1 and so on, whatever they mean.
        names = zip(a.dims[-shared:], b.dims[-shared:], strict=True)
        if any(x != y and not f"{x}{y}".count("dim_") for x, y in names):
            return "dimensions"
        if any(not a.others[n].broadcast_equals(b.others[n]) for n in a.others.keys() & b.others):
            return "coordinates"
        pairs = list(zip(a.indexes[-shared:], b.indexes[-shared:], strict=True))
    else:
        pairs = [(row_index(a), row_index(b))]
    differ = any(x is not None and y is not None and not x.equals(y) for x, y in pairs)
    return "indexes" if differ else None


def check_indexes(labels: dict[str, Any]) -> None:
    """Refuse arguments that label their samples differently."""
    indexed = [(name, index) for name, index in labels.items() if index is not None]
    for (first, a), (second, b) in combinations(indexed, 2):
        if what := _disagreement(a, b):
            remedy = f"{second}.loc[{first}.index]"
            if isinstance(b, Coordinates):
                remedy = f"{second}.reindex_like({first}), with the same dimensions in each"
            raise ValueError(
                f"The {what} of {first} and {second} differ, so their rows may not correspond. "
                f"Align them with {remedy}, or pass arrays to pair by position."
            )


def _name_of_one(array: Any, wanted: Names | None) -> Names | None:
    """What a lone variable is called: its name, or the label by which it was selected."""
    scalars = (c.variable for c in array.coords.values() if not c.dims)
    selected = [scalar.set_dims("label").to_index()[0] for scalar in scalars]
    selected.sort(key=lambda label: not isinstance(label, str))
    names = as_names(selected if array.name is None else [array.name, *selected])
    return wanted if wanted and len(wanted) == 1 and wanted[0] in names else names[:1] or None


def _names_along(array: Any, dim: Any, wanted: Names | None) -> Names | None:
    """The index of `dim`, or failing that a coordinate that tells its entries apart."""
    if dim in array.indexes:
        return as_names(array.indexes[dim])
    along = (as_names(c.to_index()) for c in array.coords.values() if c.dims == (dim,))
    choices = [names for names in along if len(set(names)) == len(names)]
    matching = (names for names in choices if set(wanted or ()) <= set(names))
    return next(matching, choices[0] if choices else None)


def read_xarray(
    array: Any, name: str, wanted: Names | None, axis: int | None
) -> tuple[Any, Names | None, Coordinates]:
    """The values, the names of the variables along `axis`, and the labels of the samples.

    With `wanted`, those variables in that order. Without an `axis`, the array is one variable.
    """
    if axis is None:
        names = _name_of_one(array, wanted)
        if wanted is not None and names is not None and len(wanted) == 1:
            positions(wanted, names, name)
        return array.data, names, Coordinates.of(array)
    dim = array.dims[axis]
    names = _names_along(array, dim, wanted)
    if wanted is not None and names is not None and names != wanted:
        array = array.isel({dim: positions(wanted, names, name)})
        names = wanted
    return array.data, names, Coordinates.of(array, dim)


def row_named(labels: Any, position: int, noun: str = "row") -> str:
    """For a message. A position alone would point a user with an index at the wrong row."""
    index = row_index(labels)
    label = position if index is None else index[position : position + 1].tolist()[0]
    return f"{noun} {position}" if label == position else f"{noun} {label!r} (position {position})"
