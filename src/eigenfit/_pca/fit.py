"""`pca`, `covariance` and `pca_from_covariance`."""

import math
from dataclasses import replace
from typing import Any, Literal

from .._backend import Array, to_numpy
from .._input import Problem, open_problem
from .._input.diagnosis import FILL_REMEDY, GAPS_REMEDY
from .._input.options import check_count, check_fits, check_flag
from .._input.square import explain_matrix, open_matrix
from .._kernels.axes import Axes
from .._solvers.eigenpairs import Solver
from .._solvers.given_matrix import axes_of_matrix, plan_for_matrix
from .._solvers.principal_axes import (
    covariance_matrix,
    plan_for_source,
    principal_axes,
)
from .._solvers.summary import UnusableDataError
from .request import VARIANCE_NEEDS_VALUES, Request, leading
from .result import PCAResult, as_result

# Up to this many columns, data of unknown length is treated as tall rather than counted first.
ASSUME_TALL_COLUMNS = 2000
# Copies of the covariance matrix that exist while blocks merge.
COVARIANCE_COPIES = 2


def pca(
    x: Any,
    k: int | None = None,
    *,
    variance: float | None = None,
    center: bool = True,
    scale: bool = False,
    variables: Literal["columns", "rows"] = "columns",
    weights: Any = None,
    missing: Literal["raise", "drop"] = "raise",
    solver: Solver = "auto",
    backend: str | None = None,
    progress: bool = False,
) -> PCAResult:
    """Find the principal components of `x`.

    Parameters
    ----------
    x : array or frame, (..., n, p) or (n,)
        A row for each sample. Leading axes are independent problems.
    k : int, optional
        How many components. By default all: `min(n - 1, p)`, or `min(n, p)` uncentred.
    variance : float, optional
        Instead of `k`, keep the fewest components that explain this share of the variance.
    center, scale : bool
        Whether to subtract each variable's mean, and divide by its standard deviation.
    variables : {"columns", "rows"}
        With "rows", data is (p, n) both here and in the result's methods.
    weights : array, (..., n), optional
        Relative precision of each sample. One of zero weight is left out.
    missing : {"raise", "drop"}
        What to do with samples that hold NaN or nulls.
    solver : {"auto", "eigh", "krylov"}
        A full decomposition or block Lanczos; by default the cheaper. Both are as accurate.
    backend : {"numpy", "cupy", "jax", "torch"}, optional
        Where to work. By default, where the data is.
    progress : bool
        Show a bar for each pass over the data.

    Examples
    --------
    >>> model = pca([[2, 0], [-2, 0], [0, 1], [0, -1]])
    >>> print(model.explained_variance_ratio)
    [0.8 0.2]
    """
    problem = open_problem(
        x, weights=weights, missing=missing, variables=variables, backend=backend, progress=progress
    )
    return pca_of_problem(problem, k, variance, center=center, scale=scale, solver=solver)


def pca_of_problem(
    problem: Problem,
    k: int | None,
    variance: float | None = None,
    *,
    center: bool = True,
    scale: bool = False,
    solver: Solver = "auto",
    samples: int | None = None,
    on_nan: str = GAPS_REMEDY,
) -> PCAResult:
    """`samples` is the number of rows behind a stand-in source."""
    center, scale = check_flag("center", center), check_flag("scale", scale)
    if problem.source.columns > ASSUME_TALL_COLUMNS:
        problem = replace(problem, source=problem.source.sized())
    source = problem.source
    backend, p = source.backend, source.columns

    def most(n: float) -> tuple[int, str]:
        centred = ", and centring takes one from the samples" if center else ""
        return int(min(n - center, p)), f"x has {n} samples of {p} variables{centred}"

    def solve(k: int, share: float | None) -> Axes:
        return principal_axes(source, k, center=center, scale=scale, solver=solver, share=share)

    with problem.solving(2, on_nan):
        request = Request(
            backend, source.batch, int(min(source.rows, p)), *most(samples or source.rows)
        )
        if variance is not None and not source.is_concrete:
            raise TypeError(VARIANCE_NEEDS_VALUES)
        axes = request.run(k, variance, solver, solve, lambda k: plan_for_source(source, k, solver))
        if source.rows == math.inf:
            limit, why = most(int(to_numpy(axes.tally)[..., 0].min()))
            axes = leading(axes, limit if k is None else check_count("k", k, 1, limit, why))
        return as_result(axes, problem.labels, problem.by_rows)


def covariance(
    x: Any, *, weights: Any = None, backend: str | None = None, progress: bool = False
) -> Array:
    """The (..., p, p) covariance matrix of the columns of `x`, dividing by n - 1.

    With `weights`, it is the weighted mean square times n / (n - 1), where n counts the rows of
    positive weight.

    Examples
    --------
    >>> print(covariance([[0, 0], [1, 2], [2, 4]]))
    [[1. 2.]
     [2. 4.]]
    """
    return covariance_of_problem(
        open_problem(x, weights=weights, backend=backend, progress=progress)
    )


def covariance_of_problem(problem: Problem) -> Array:
    source = problem.source
    check_fits(
        source.backend,
        COVARIANCE_COPIES * 8 * math.prod(source.batch) * source.columns**2,
        f"The {source.columns:,} × {source.columns:,} covariance matrix",
        "pca(x, k) finds its leading components without forming it.",
    )
    with problem.solving(2, FILL_REMEDY):
        return covariance_matrix(source)


def pca_from_covariance(
    c: Any,
    k: int | None = None,
    *,
    variance: float | None = None,
    mean: Any = None,
    solver: Solver = "auto",
    backend: str | None = None,
) -> PCAResult:
    """Find the principal components of a (..., p, p) covariance or correlation matrix.

    The model can `transform` data only if `mean`, of shape (..., p), is given. The other
    parameters are those of `pca`.
    """
    matrix, mean, labels, target = open_matrix(c, mean, backend)
    order = matrix.shape[-1]
    if variance is not None and not target.is_concrete(matrix):
        raise TypeError(VARIANCE_NEEDS_VALUES)

    def solve(k: int, share: float | None) -> Axes:
        return axes_of_matrix(matrix, k, mean, solver, share)

    request = Request(target, tuple(matrix.shape[:-2]), order, order, f"c has {order} variables")
    with target.scope():
        try:
            axes = request.run(
                k, variance, solver, solve, lambda k: plan_for_matrix(matrix, k, solver)
            )
        except UnusableDataError:
            raise explain_matrix(matrix) from None
        return as_result(axes, labels, False)
