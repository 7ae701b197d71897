"""`impute`: filling the gaps of a table from its low-rank structure."""

from dataclasses import replace
from typing import Any, Literal, TypedDict, Unpack, overload

import array_api_compat
import numpy as np

from eigenfit._data import Problem, open_problem
from eigenfit._data.coordinates import is_xarray, row_index
from eigenfit._data.diagnosis import FILL_REMEDY
from eigenfit._data.frames import as_frame, as_names, listing, refill_frame
from eigenfit._data.options import check_count, check_flag, check_share
from eigenfit._engine.backend import Array, check_fits, entry, to_numpy
from eigenfit._engine.sources import UnusableDataError
from eigenfit._models.hints import Count, Kept, Numbers, NumPy, OnHost

from .imputation.solve import fill_gaps

# Arrays with a (k + 1) × (k + 1) matrix for every row and column that a step holds at once.
MATRIX_COPIES = 6
# And arrays as large as x, at the least.
IMPUTING_COPIES = 3
# The gaps are never known to this share of a deviation, and hard tables take hundreds of steps.
TOLERANCE = 1e-6
MAX_ITERATIONS = 10_000


class ImputeOptions(TypedDict, total=False):
    scale: bool
    variables: Literal["columns", "rows"]
    tolerance: float
    max_iterations: Count


@overload
def impute(
    x: NumPy | Numbers, k: Count, *, backend: OnHost = ..., **options: Unpack[ImputeOptions]
) -> NumPy: ...
@overload
def impute(x: Kept, k: Count, *, backend: None = ..., **options: Unpack[ImputeOptions]) -> Kept: ...
@overload
def impute(
    x: Any, k: Count, *, backend: str | None = ..., **options: Unpack[ImputeOptions]
) -> Any: ...
@entry
def impute(
    x: Any,
    k: Count,
    *,
    scale: bool = False,
    variables: Literal["columns", "rows"] = "columns",
    tolerance: float = TOLERANCE,
    max_iterations: Count = MAX_ITERATIONS,
    backend: str | None = None,
) -> Any:
    """`x` with its gaps (NaN, nulls or masked entries) filled from a rank-`k` fit to the rest.

    Parameters
    ----------
    x : array or frame, (n, p)
        One dense matrix in memory.
    k : int
        The most components to use. Too many do little harm.
    scale : bool
        Whether to divide each variable by its standard deviation first.
    variables : {"columns", "rows"}
        With "rows", x is (p, n).
    tolerance : float
        Stop when an iteration moves the filled cells by less than this, in root mean square,
        relative to the standard deviations of their variables.
    max_iterations : int
        Not converging within this many is an error.
    backend : {"numpy", "cupy", "jax", "torch"}, optional
        Where to work. By default, where the data is.

    Returns
    -------
    array or frame
        Observed cells are untouched, and a frame or an xarray has the same labels.

    Notes
    -----
    The fit is a variational Bayesian PCA of the observed cells. Rows and columns with few values
    are pulled towards the mean, and components that the data cannot support drop out. Each
    variable's filled values are then shrunk towards its mean as far as leaving out its observed
    cells calls for. A step costs about n·p·k² operations.

    References
    ----------
    Ilin and Raiko (2010). Practical approaches to principal component analysis in the presence of
    missing values. Journal of Machine Learning Research 11, 1957–2000.

    Examples
    --------
    >>> x = np.outer(np.arange(8.0), [1, 2, 3])
    >>> x[5, 1] = np.nan
    >>> print(impute(x, 1)[5].round(1))
    [ 5. 10. 15.]
    """
    tolerance = check_share("tolerance", tolerance)
    scale = check_flag("scale", scale)
    max_iterations = check_count("max_iterations", max_iterations, 1, np.inf)
    problem = open_problem(x, variables=variables, backend=backend).whole_matrix("impute")
    filled = filled_rows(problem, k, scale, tolerance, max_iterations)
    filled = filled.mT if problem.by_rows else filled
    if is_xarray(x):
        return x.copy(data=to_numpy(filled))
    frame = None if array_api_compat.is_array_api_obj(x) else as_frame(x, "x")
    return filled if frame is None else refill_frame(frame, to_numpy(filled))


def filled_rows(
    problem: Problem,
    k: Any,
    scale: bool,
    tolerance: float = TOLERANCE,
    max_iterations: int = MAX_ITERATIONS,
) -> Array:
    """For one dense matrix in memory."""
    source = problem.source
    xp = source.backend.xp
    n = int(source.rows)
    p = source.columns
    check_fits(
        source.backend,
        IMPUTING_COPIES * source.value_bytes * n * p,
        "Imputing",
        "Pass fewer variables.",
    )
    with source.backend.scope():
        filled = values = source.backend.cast(source.loaded_x(), source.dtype)
        gaps = xp.isnan(values)
        # With zeros in the gaps, an error can only be about the values that were given.
        given = source.with_data(x=xp.where(gaps, 0.0, values))
    with replace(problem, source=given).solving(3, FILL_REMEDY):
        why = f"x has {n} samples of {p} variables, and a fit of full rank says nothing about gaps"
        k = check_count("k", k, 1, min(n - 1, p) - 1, why)
        size = MATRIX_COPIES * 8 * (n + p) * (k + 1) ** 2
        check_fits(source.backend, size, f"Imputing with k={k}", "Lower k.")
        _check_observed(to_numpy(gaps), problem)
        if source.backend.known_any(xp.isinf(values)):
            raise UnusableDataError
        if source.backend.known_any(gaps):
            fitted, move = fill_gaps(values, k, scale, tolerance, max_iterations)
            if fitted is None:
                raise RuntimeError(
                    f"impute did not converge in {max_iterations} iterations: the last moved the "
                    f"gaps by {move:.2g} of the data's spread, against a tolerance of "
                    f"{tolerance:g}. Lower k, drop the rows and columns that are mostly gaps, or "
                    "raise max_iterations."
                )
            filled = xp.where(gaps, source.backend.cast(fitted, source.dtype), values)
    return filled


def _check_observed(gaps: np.ndarray, problem: Problem) -> None:
    sample, variable = ("column", "row") if problem.by_rows else ("row", "column")
    index = row_index(problem.index)
    samples = None if index is None else as_names(index)
    for axis, word, names in ((0, variable, problem.labels.variables), (1, sample, samples)):
        if len(empty := np.flatnonzero(gaps.all(axis=axis))):
            which = listing([int(i) if names is None else names[i] for i in empty])
            raise ValueError(
                f"x has no observed value in {len(empty)} {word}{'s' * (len(empty) > 1)} "
                f"({which}), so there is nothing to fill them from. Drop them first."
            )
