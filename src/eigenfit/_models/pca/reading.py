"""A PCA's samples and variables as labelled frames."""

from typing import Any, NamedTuple

import numpy as np

from eigenfit._core.summary.solve import summarise
from eigenfit._data import Problem, open_problem
from eigenfit._data.arrays import sample_labels
from eigenfit._data.coordinates import row_index
from eigenfit._data.diagnosis import FILL_REMEDY
from eigenfit._data.frames import as_frame, make_frame
from eigenfit._engine.backend import Native, to_numpy
from eigenfit._engine.primitives.blocks import Standardisation
from eigenfit._engine.primitives.projection import standardise


class NamedRows(NamedTuple):
    names: list[Any]
    values: np.ndarray
    library: str | None


def computed(array: Native) -> np.ndarray:
    """On the host, even if it was lazy."""
    return to_numpy(array.compute() if hasattr(array, "compute") else array)


def frame_of_samples(
    columns: dict[str, np.ndarray], x: Any, by_rows: bool, library: str | None
) -> Any:
    """With the samples' index if they have one, and otherwise their places."""
    if hasattr(index := row_index(sample_labels(x, by_rows)), "nlevels"):
        import pandas as pd

        return pd.DataFrame(columns, index=index)
    places = np.arange(len(next(iter(columns.values()))))
    frame = as_frame(x, "x")
    library = library if frame is None else frame.implementation.name.lower()
    return make_frame({"sample": places}, columns, library)


def correlations_with(scores: np.ndarray, variables: Problem) -> np.ndarray:
    """(variables, components), over the samples that have scores. A constant has NaN."""
    source = variables.source.sized().widened()
    has_scores = np.isfinite(scores).all(axis=1, keepdims=True)
    weights = None if has_scores.all() else has_scores.astype(float)
    with variables.solving(2, FILL_REMEDY):
        source = source.with_columns(y=np.where(has_scores, scores, 0))
        source = source if weights is None else source.with_columns(weights=weights)
        sums = summarise(source, center=True, gram=False, min_rows=2).sums
        products, squares = (to_numpy(part) for part in (sums.xy, sums.squares))
    lengths = np.sqrt(np.where(squares > 0, squares, np.nan))
    p = source.columns
    return np.asarray(np.clip(products / lengths[:, :p].T / lengths[:, p:], -1, 1), scores.dtype)


def pairwise_correlations(scores: np.ndarray, others: Problem) -> np.ndarray:
    """The same, where each variable leaves out its own gaps."""
    source = others.source.sized()
    if source.batch or source.rows != len(scores):
        raise ValueError(f"others must be one matrix with a row for each of {len(scores)} samples.")
    with source.backend.scope():
        values = to_numpy(source.widened().gather(standardise, Standardisation()))
    is_known = np.isfinite(values) & np.isfinite(scores).all(axis=1, keepdims=True)
    patterns, which = np.unique(np.packbits(is_known.T, axis=1), axis=0, return_inverse=True)
    found = np.full((source.columns, scores.shape[1]), np.nan, scores.dtype)
    for columns in (which.ravel() == i for i in range(len(patterns))):
        rows = is_known[:, columns.argmax()]
        if np.count_nonzero(rows) > 1:
            found[columns] = correlations_with(scores[rows], open_problem(values[rows][:, columns]))
    return found
