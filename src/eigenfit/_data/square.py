"""A covariance matrix that the user supplies."""

import numpy as np

from eigenfit._engine.backend import Array, Backend, Native, move, to_numpy
from eigenfit._engine.linalg.matrices import asymmetric_entries

from .arrays import as_columns, in_memory, read
from .coordinates import row_index
from .frames import Labels, as_names
from .problem import check_gradients, choose_backend, choose_dtype


def open_matrix(
    c: object, mean: object, backend: str | None
) -> tuple[Array, Array | None, Labels, Backend]:
    """The matrix and the mean, as a row, on the backend that will do the work."""
    matrix = read(c, "c")
    shape = matrix.shape
    if len(shape) < 2 or shape[-1] != shape[-2] or 0 in shape:
        raise ValueError(
            f"c has shape {shape}, which is not square. Pass a (p, p) covariance matrix, or pass "
            "the data itself to pca."
        )
    index = row_index(matrix.row_labels)
    rows = None if index is None else as_names(index)
    if rows and matrix.columns and rows != matrix.columns and set(rows) == set(matrix.columns):
        raise ValueError("c's rows and columns are in different orders. Pass c.loc[c.columns].")
    arguments = [in_memory(as_columns(matrix, False))]
    if mean is not None:
        centre = read(mean, "mean", axes=len(shape) - 1)
        if centre.shape != shape[:-1]:
            raise ValueError(f"mean has shape {centre.shape}. For this c it must be {shape[:-1]}.")
        index = row_index(centre.row_labels)
        names = None if index is None else as_names(index)
        if names and matrix.columns and names != matrix.columns:
            raise ValueError("mean's index differs from c's columns. Pass mean[c.columns].")
        arguments.append(in_memory(as_columns(centre, True)))
    target = choose_backend(arguments, backend)
    check_gradients([(a.name, a.values) for a in arguments], "memory", target)
    dtype = choose_dtype(arguments[:1], target)
    with target.scope():
        values, *given = (move(argument.values, target, dtype) for argument in arguments)
        if given and target.known_any(~target.xp.isfinite(given[0])):
            raise ValueError("mean has NaN or infinite values. Pass the mean of each variable.")
        row = given[0].mT if given else None
    return values, row, Labels(matrix.columns, None, matrix.library), target


@np.errstate(all="ignore")
def explain_matrix(matrix: Array) -> ValueError:
    """Why a matrix was refused."""
    values: Native = to_numpy(matrix)

    def first(mask: np.ndarray) -> list[int]:
        return [int(i) for i in np.unravel_index(np.argmax(mask), mask.shape)]

    if (bad := ~np.isfinite(values)).any():
        return ValueError(
            f"c has {bad.sum()} NaN or infinite values, the first at {first(bad)}. "
            "Compute it from complete rows, or fill the gaps with eigenfit.impute."
        )
    if np.isinf(np.linalg.trace(values)).any():
        return ValueError(f"The total variance of c is too large for {values.dtype}. Rescale it.")
    if (bad := to_numpy(asymmetric_entries(values))).any():
        *member, i, j = first(bad)
        return ValueError(
            f"c is not symmetric: it has {values[(*member, i, j)]} at {[*member, i, j]} but "
            f"{values[(*member, j, i)]} at {[*member, j, i]}. If that is only rounding, pass "
            "(c + c.T) / 2; if c is data, pass it to pca."
        )
    return ValueError(
        "c is indefinite: it has a negative eigenvalue beyond rounding, so it is not positive "
        "semidefinite and not a covariance matrix. Pairwise deletion of missing values is a "
        "common cause; compute it from complete rows, or fill the gaps with eigenfit.impute."
    )
