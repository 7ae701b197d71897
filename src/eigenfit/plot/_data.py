"""What the plots draw, as NumPy arrays and text."""

from typing import Any

import numpy as np

from eigenfit._data import open_problem
from eigenfit._data.arrays import sample_labels
from eigenfit._data.codes import host_labels
from eigenfit._data.coordinates import check_indexes, row_index
from eigenfit._data.frames import Names
from eigenfit._engine.primitives.blocks import Standardisation
from eigenfit._engine.primitives.projection import standardise
from eigenfit._models.pca.reading import computed
from eigenfit._models.result import Result, variable_names


def host(array: Any) -> np.ndarray:
    return np.asarray(computed(array), float)


def host_columns(data: Any, names: Names | None = None, by: str = "columns") -> np.ndarray:
    """Any input that a fit accepts, as a NumPy matrix; with `names`, those variables of a frame."""
    source = open_problem(data, variables=by, wanted=names).source
    with source.backend.scope():
        return host(source.gather(standardise, Standardisation()))


def check_labels(x: Any, by: str, groups: Any) -> None:
    """Refuse `groups` whose index is not that of the samples in `x`."""
    if groups is not None:
        index = host_labels(groups, "groups")[2]
        check_indexes({"x": sample_labels(x, by == "rows"), "groups": index})


def names_of(result: Result, count: int) -> list[str]:
    return [str(name) for name in variable_names(result.labels, count)]


def row_names(x: Any, by: str, rows: np.ndarray, y: Any = None) -> list[str]:
    """What the user calls the samples at these positions: their labels, if they have any."""
    index = row_index(sample_labels(x, by == "rows"))
    if index is None and y is not None:
        index = row_index(sample_labels(y, False))
    labels = rows if index is None else index[rows]
    return [label if isinstance(label, str) else f"row {label}" for label in labels.tolist()]
