"""xarray's labels: the names of dimensions, and the coordinates along them."""

import sys
from typing import Any, NamedTuple, Self

from .frames import Names, as_names, positions


def is_xarray(data: Any) -> bool:
    return "xarray" in sys.modules and isinstance(data, sys.modules["xarray"].DataArray)


class Coordinates(NamedTuple):
    """What labels the samples of an xarray: its batch dimensions, and last that of its rows."""

    dims: tuple[Any, ...]
    indexes: tuple[Any, ...]
    """A pandas index for each, or `None` for a dimension without coordinates."""

    @classmethod
    def of(cls, array: Any, variables: Any = None) -> Self:
        """For every dimension but that of the `variables`."""
        dims = tuple(dim for dim in array.dims if dim != variables)
        return cls(dims, tuple(array.indexes.get(dim) for dim in dims))


def row_index(labels: Any) -> Any:
    """The pandas index of the rows, from that index itself or from `Coordinates`."""
    return labels.indexes[-1] if isinstance(labels, Coordinates) else labels


def disagreement(a: Any, b: Any) -> str | None:
    """What differs between two arguments' labels for their samples, if anything."""
    if isinstance(a, Coordinates) and isinstance(b, Coordinates):
        shared = min(len(a.dims), len(b.dims))
        # Dimensions that were never named are called dim_0, dim_1 and so on, whatever they mean.
        names = zip(a.dims[-shared:], b.dims[-shared:], strict=True)
        if any(x != y and not f"{x}{y}".count("dim_") for x, y in names):
            return "dimensions"
        pairs = list(zip(a.indexes[-shared:], b.indexes[-shared:], strict=True))
    else:
        pairs = [(row_index(a), row_index(b))]
    differ = any(x is not None and y is not None and not x.equals(y) for x, y in pairs)
    return "indexes" if differ else None


def read_xarray(
    array: Any, name: str, wanted: Names | None, axis: int | None
) -> tuple[Any, Names | None, Coordinates]:
    """The values, the names of the variables along `axis`, and the labels of the samples.

    With `wanted`, those variables in that order. Without an `axis`, the array is one variable.
    """
    if axis is None:
        names = None if array.name is None else as_names([array.name])
        if wanted is not None and names is not None and len(wanted) == 1:
            positions(wanted, names, name)
        return array.data, names, Coordinates.of(array)
    dim = array.dims[axis]
    names = as_names(array.indexes[dim]) if dim in array.indexes else None
    if wanted is not None and names is not None and names != wanted:
        array, names = array.isel({dim: positions(wanted, names, name)}), wanted
    return array.data, names, Coordinates.of(array, dim)
