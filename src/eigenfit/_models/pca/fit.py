"""`pca`, `covariance` and `pca_from_covariance`."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypedDict, Unpack, overload

from eigenfit._core.eigen.covariance import covariance_matrix
from eigenfit._core.eigen.given import axes_of_matrix
from eigenfit._core.eigen.solve import principal_axes
from eigenfit._data import Problem, open_problem
from eigenfit._data.categories import with_indicators
from eigenfit._data.diagnosis import DROP_REMEDY, GAPS_REMEDY
from eigenfit._data.levels import Levels
from eigenfit._data.options import check_choice, check_count, check_flag
from eigenfit._data.square import explain_matrix, open_matrix
from eigenfit._engine.backend import Backend, Native, check_fits, entry, or_on_host, to_numpy
from eigenfit._engine.operators.plan import Costs, Solver
from eigenfit._engine.sources import UnusableDataError
from eigenfit._models.hints import Count, HostData, Kept, NumPy, OnHost
from eigenfit._models.windows import read_windows, refuse_with_window

from .covariates import regress_out
from .gaps import filled_rows
from .request import VARIANCE_NEEDS_VALUES, leading, most_components, requested_axes
from .result import PCAResult, pca_result
from .windows import axes_of_windows, covariances_of_windows

# Up to this many columns, data of unknown length is treated as tall rather than counted first.
ASSUME_TALL_COLUMNS = 2000
# Copies of the covariance matrix that exist while blocks merge.
COVARIANCE_COPIES = 2


class PCAOptions(TypedDict, total=False):
    variance: float | None
    center: bool
    scale: bool
    covariates: Any
    variables: Literal["columns", "rows"]
    weights: Any
    missing: Literal["raise", "drop", "impute"]
    window: Count | Literal["expanding"] | None
    min_rows: Count | None
    solver: Solver
    progress: bool


@overload
def pca(
    x: HostData, k: Count | None = ..., *, backend: OnHost = ..., **options: Unpack[PCAOptions]
) -> PCAResult[NumPy]: ...
@overload
def pca(
    x: Kept, k: Count | None = ..., *, backend: None = ..., **options: Unpack[PCAOptions]
) -> PCAResult[Kept]: ...
@overload
def pca(
    x: Any, k: Count | None = ..., *, backend: str | None = ..., **options: Unpack[PCAOptions]
) -> PCAResult: ...
@entry
@or_on_host
def pca(
    x: Any,
    k: Count | None = None,
    *,
    variance: float | None = None,
    center: bool = True,
    scale: bool = False,
    covariates: Any = None,
    variables: Literal["columns", "rows"] = "columns",
    weights: Any = None,
    missing: Literal["raise", "drop", "impute"] = "raise",
    window: Count | Literal["expanding"] | None = None,
    min_rows: Count | None = None,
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
    center : bool
        Whether to subtract each variable's mean.
    scale : bool
        Whether to divide each variable by its standard deviation, or without centring by its root
        mean square.
    covariates : array or frame, (n, c) or (n,), optional
        Each variable is replaced by its residuals on these, before any scaling. Text and categories
        are factors. Sparse x stays sparse. The model's methods then need the covariates of their
        rows too.
    variables : {"columns", "rows"}
        With "rows", data is (p, n) both here and in the result's methods.
    weights : array, (..., n), optional
        Relative precision of each sample. One of zero weight is left out.
    missing : {"raise", "drop", "impute"}
        What to do with samples that hold NaN or nulls. The last fills their gaps as `impute` does,
        and gives a model whose methods also take new rows with gaps.
    window : int or "expanding", optional
        Gives a batch with a member for each row, from so many rows up to it, or from all up to it.
    min_rows : int, optional
        A window with fewer usable rows is NaN. By default, the fewest that can be fitted.
    solver : {"auto", "eigh", "krylov"}
        A full decomposition or block Lanczos; by default the cheaper. Both are as accurate.
    backend : {"numpy", "cupy", "jax", "torch"}, optional
        Where to work. By default, where the data is.
    progress : bool
        Show a bar for each pass over the data.

    Returns
    -------
    PCAResult
        The components and their variances. Its `transform` gives the scores.

    Notes
    -----
    The smaller of XᵀX and XXᵀ is decomposed, or for a few components of a large matrix block
    Lanczos finds only those. Variances far below the first are found again from the data, so that
    they keep their digits.

    References
    ----------
    Tipping and Bishop (1999). Probabilistic principal component analysis. Journal of the Royal
    Statistical Society B 61, 611–622.

    Examples
    --------
    >>> model = pca([[2, 0], [-2, 0], [0, 1], [0, -1]])
    >>> print(model.explained_variance_ratio)
    [0.8 0.2]
    """
    imputes = check_choice("missing", missing, ("raise", "drop", "impute")) == "impute"
    options: dict[str, Any] = {
        "missing": "raise" if imputes else missing,
        "variables": variables,
        "backend": backend,
        "progress": progress,
        "centred": check_flag("center", center),
    }
    unsuited = {"variance": variance is not None, "covariates": covariates is not None}
    refuse_with_window(window, min_rows, **unsuited, solver=solver == "krylov")
    if imputes:
        unsuited |= {"window": window is not None, "weights": weights is not None}
        _check_can_impute(k, unsuited | {"center=False": not center})
    covariates, factors = (None, ()) if covariates is None else with_indicators(covariates)
    problem = open_problem(x, covariates, weights=weights, y_name="covariates", **options)
    if window is not None:
        windows = read_windows(problem, window, min_rows)
        with problem.solving(2, GAPS_REMEDY):
            axes = axes_of_windows(problem.source, windows, k, center, check_flag("scale", scale))
            return pca_result(axes, windows.labels, problem.by_rows)._translated(problem.origin)
    fit = partial(pca_of_problem, k=k, variance=variance, center=center, scale=scale, solver=solver)
    if covariates is not None and not center:
        raise ValueError("Regressing out covariates also centres. Leave out center=False.")
    if imputes:
        problem = problem.whole_matrix('pca with missing="impute"')
        filled = filled_rows(problem, k, check_flag("scale", scale))
        model = fit(replace(problem, source=problem.source.with_data(x=filled)))
        return replace(model, _imputes=True)._translated(problem.origin)
    model = fit(problem) if covariates is None else _adjusted(problem, fit, factors)
    return model._translated(problem.origin)


def _check_can_impute(k: Count | None, options: dict[str, bool]) -> None:
    """`options` are each true if they were given."""
    if given := [name for name, is_given in options.items() if is_given]:
        raise ValueError(
            f'missing="impute" does not combine with {given[0]}. Fill the gaps first, with '
            "eigenfit.impute."
        )
    if k is None:
        raise ValueError('missing="impute" fills the gaps from a few components. Pass k too.')


def _adjusted(
    problem: Problem, fit: Callable[[Problem], PCAResult], factors: tuple[Levels, ...]
) -> PCAResult:
    """`fit` of the residuals, for a problem whose y holds the covariates."""
    with problem.one_matrix("pca with covariates").solving(2, GAPS_REMEDY):
        residuals, adjustment, (mean, error) = regress_out(problem.source, problem.labels)
        mean = mean[0, :]
        error = error[0, :]
    model = fit(replace(problem, source=residuals, labels=replace(problem.labels, responses=None)))
    return replace(
        model, mean=mean, _mean_error=error, adjustment=replace(adjustment, _factors=factors)
    )


def pca_of_problem(
    problem: Problem,
    k: Count | None,
    variance: float | None = None,
    *,
    center: bool = True,
    scale: bool = False,
    solver: Solver = "auto",
    on_nan: str = GAPS_REMEDY,
) -> PCAResult:
    center = check_flag("center", center)
    scale = check_flag("scale", scale)
    if problem.source.columns > ASSUME_TALL_COLUMNS:
        problem = replace(problem, source=problem.source.sized())
    source = problem.source
    p = problem.source.columns
    order = min(source.rows, p)
    kept = min(k, order) if isinstance(k, int) else order
    if variance is None:
        size = source.value_bytes * math.prod(source.batch) * p * kept
        remedy = "Ask for fewer with k=."
        check_fits(source.backend, size, f"A PCA with {kept:,} components", remedy)
    source = source.relayed(max(order**2, p * kept))
    with problem.solving(2, on_nan):
        if variance is not None and not source.is_concrete:
            raise TypeError(VARIANCE_NEEDS_VALUES)
        solve = partial(principal_axes, source, center=center, scale=scale)
        most = most_components(source.rows, p, center)
        axes = requested_axes(solve, Costs.of_rows(source), most, k, variance, solver)
        if source.rows == math.inf:
            limit, why = most_components(int(to_numpy(axes.tally)[..., 0].min()), p, center)
            axes = leading(axes, limit if k is None else check_count("k", k, 1, limit, why))
        return pca_result(axes, problem.labels, problem.by_rows)._on(problem.source.backend)


class CovarianceOptions(TypedDict, total=False):
    weights: Any
    missing: Literal["raise", "drop"]
    window: Count | Literal["expanding"] | None
    min_rows: Count | None
    progress: bool


@overload
def covariance(
    x: HostData, *, backend: OnHost = ..., **options: Unpack[CovarianceOptions]
) -> NumPy: ...
@overload
def covariance(x: Kept, *, backend: None = ..., **options: Unpack[CovarianceOptions]) -> Kept: ...
@overload
def covariance(
    x: Any, *, backend: str | None = ..., **options: Unpack[CovarianceOptions]
) -> Any: ...
@entry
def covariance(
    x: Any,
    *,
    weights: Any = None,
    missing: Literal["raise", "drop"] = "raise",
    window: Count | Literal["expanding"] | None = None,
    min_rows: Count | None = None,
    backend: str | None = None,
    progress: bool = False,
) -> Native:
    """The covariance matrix of the columns of `x`.

    Parameters
    ----------
    x : array or frame, (..., n, p)
        A row for each sample.
    weights : array, (..., n), optional
        Relative precision of each row. A row of zero weight is left out.
    missing : {"raise", "drop"}
        What to do with rows that hold NaN or nulls.
    window : int or "expanding", optional
        Gives a batch with a member for each row, from so many rows up to it, or from all up to it.
    min_rows : int, optional
        A window with fewer usable rows is NaN. By default, the fewest that can be fitted.
    backend : {"numpy", "cupy", "jax", "torch"}, optional
        Where to work. By default, where the data is.
    progress : bool
        Show a bar for each pass over the data.

    Returns
    -------
    array, (..., p, p)
        It divides by n - 1.

    Notes
    -----
    Blocks of rows are centred on their own means and merged, so a large offset costs no digits.

    With `weights`, it is the weighted mean square times n / (n - 1), where n counts the rows of
    positive weight. `numpy.cov(aweights=)` divides by another factor.

    References
    ----------
    Chan, Golub and LeVeque (1979). Updating formulae and a pairwise algorithm for computing sample
    variances. Stanford report STAN-CS-79-773.

    Examples
    --------
    >>> print(covariance([[0, 0], [1, 2], [2, 4]]))
    [[1. 2.]
     [2. 4.]]
    """
    problem = open_problem(
        x, weights=weights, missing=missing, backend=backend, progress=progress, centred=True
    )
    refuse_with_window(window, min_rows)
    if window is not None:
        windows = read_windows(problem, window, min_rows)
        with problem.solving(2, DROP_REMEDY):
            return covariances_of_windows(problem.source, windows)
    check_covariance_fits(problem.source.backend, problem.source.batch, problem.source.columns)
    with problem.solving(2, DROP_REMEDY, order=problem.source.columns):
        return covariance_matrix(problem.source)


def check_covariance_fits(backend: Backend, batch: tuple[int, ...], p: int) -> None:
    size = COVARIANCE_COPIES * 8 * math.prod(batch) * p**2
    remedy = "pca(x, k) finds its leading components without forming it."
    check_fits(backend, size, f"The {p:,} × {p:,} covariance matrix", remedy)


class MatrixOptions(TypedDict, total=False):
    variance: float | None
    mean: Any
    solver: Solver


@overload
def pca_from_covariance(
    c: HostData, k: Count | None = ..., *, backend: OnHost = ..., **options: Unpack[MatrixOptions]
) -> PCAResult[NumPy]: ...
@overload
def pca_from_covariance(
    c: Kept, k: Count | None = ..., *, backend: None = ..., **options: Unpack[MatrixOptions]
) -> PCAResult[Kept]: ...
@overload
def pca_from_covariance(
    c: Any, k: Count | None = ..., *, backend: str | None = ..., **options: Unpack[MatrixOptions]
) -> PCAResult: ...
@entry
def pca_from_covariance(
    c: Any,
    k: Count | None = None,
    *,
    variance: float | None = None,
    mean: Any = None,
    solver: Solver = "auto",
    backend: str | None = None,
) -> PCAResult:
    """Find the principal components of a covariance or correlation matrix.

    Parameters
    ----------
    c : array or frame, (..., p, p)
        Symmetric, and with no negative eigenvalue beyond rounding.
    k : int, optional
        How many components. By default all p.
    variance : float, optional
        Instead of `k`, keep the fewest components that explain this share of the variance.
    mean : array, (..., p), optional
        The mean of each variable. The model can `transform` data only if it is given.
    solver : {"auto", "eigh", "krylov"}
        A full decomposition or block Lanczos; by default the cheaper. Both are as accurate.
    backend : {"numpy", "cupy", "jax", "torch"}, optional
        Where to work. By default, where the data is.

    Returns
    -------
    PCAResult
        As from `pca`, without a count of samples.

    Notes
    -----
    A matrix of low rank, as from few samples, is factored by randomly pivoted Cholesky, and
    `solver` is then "low-rank". Any other is decomposed in full or by block Lanczos. Lanczos sees
    only part of the spectrum, so a small negative eigenvalue can go unnoticed; it does not affect
    the leading components.

    References
    ----------
    Chen, Epperly, Tropp and Webber (2022). Randomly pivoted Cholesky: practical approximation of a
    kernel matrix with few entry evaluations. arXiv:2207.06503.

    Examples
    --------
    >>> print(pca_from_covariance([[2, 1], [1, 2]]).explained_variance)
    [3. 1.]
    """
    matrix, mean, labels, target = open_matrix(c, mean, backend)
    order = matrix.shape[-1]
    if variance is not None and not target.is_concrete(matrix):
        raise TypeError(VARIANCE_NEEDS_VALUES)
    solve = partial(axes_of_matrix, matrix, mean)
    most = (order, f"c has {order} variables")
    with target.scope():
        try:
            axes = requested_axes(solve, Costs.of_matrix(matrix), most, k, variance, solver)
        except UnusableDataError:
            raise explain_matrix(matrix) from None
        return pca_result(axes, labels, False)._on(target)
