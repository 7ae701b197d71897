"""`ols`, and the steps from a solution to a result."""

import math
import numbers
import warnings
from typing import Any, Literal

import numpy as np

from .._backend import Array, compiled, move, namespace, to_numpy
from .._input import Problem, open_problem
from .._input.diagnosis import DROP_REMEDY
from .._input.frames import listing
from .._input.options import check_choice, check_fits, check_flag
from .._kernels.fit import Fit
from .._result import unwrapped
from .._solvers.least_squares import least_squares
from .._solvers.robust import COV_TYPES, CovType, Robust, robust_errors
from .._solvers.summary import UnusableDataError
from .._sources import Source
from .result import OLSResult

# Arrays of size p × min(n, p) that a solve holds at once, at the least.
SOLVE_COPIES = 5


class RankWarning(UserWarning):
    """Some columns of x are linear combinations of others."""


def ols(
    x: Any,
    y: Any,
    *,
    intercept: bool = True,
    weights: Any = None,
    ridge: float = 0.0,
    cov_type: CovType | None = None,
    clusters: Any = None,
    missing: Literal["raise", "drop"] = "raise",
    backend: str | None = None,
    progress: bool = False,
) -> OLSResult:
    """Fit `y ≈ intercept + x @ coef` by least squares.

    Parameters
    ----------
    x : array or frame, (..., n, p) or (n,)
        Predictors, a row for each sample. Leading axes are independent problems.
    y : array or frame, (..., n) or (..., n, m)
        One response, or m of them.
    intercept : bool
        Whether to fit a constant term.
    weights : array, (..., n), optional
        Relative precision of each row. A row of zero weight is left out.
    ridge : float
        Adds `ridge * sum(coef**2)` to the weighted sum of squares; it rules out inference.
    cov_type : {"classical", "hc0", "hc1", "hc2", "hc3", "cluster"}, optional
        The kind of standard errors: classical by default, clustered if `clusters` is given.
    clusters : labels, (..., n), optional
        Rows with the same label may have correlated errors.
    missing : {"raise", "drop"}
        What to do with rows that hold NaN or nulls.
    backend : {"numpy", "cupy", "jax", "torch"}, optional
        Where to work. By default, where the data is.
    progress : bool
        Show a bar for each pass over the data.

    Examples
    --------
    >>> fit = ols([0, 1, 2, 3], [1, 3, 5, 7])
    >>> print(fit.coef, fit.intercept)
    [2.] 1.0
    """
    if y is None:
        raise TypeError("y is None. Pass the response, with one value for each row of x.")
    check_choice("cov_type", cov_type, (None, *COV_TYPES))
    kind: CovType = cov_type or ("classical" if clusters is None else "cluster")
    if (kind == "cluster") != (clusters is not None):
        raise ValueError(
            f"cov_type={kind!r} and clusters do not go together. "
            "For clustered standard errors pass clusters alone; otherwise leave it out."
        )
    problem = open_problem(
        x,
        y,
        weights=weights,
        clusters=clusters,
        missing=missing,
        backend=backend,
        progress=progress,
    )
    return fit_problem(problem, check_flag("intercept", intercept), ridge, kind)


def _penalty(ridge: Any, source: Source) -> Array | None:
    backend, shape = source.backend, (*source.batch, 1, 1)
    if not isinstance(ridge, numbers.Real):
        if getattr(ridge, "shape", None) != ():
            raise TypeError(f"ridge must be a single number, not {ridge!r}.")
        if not backend.is_concrete(ridge):
            return backend.xp.broadcast_to(move(ridge, backend, backend.wide), shape)
    if not 0 <= float(ridge) < math.inf:
        raise ValueError(f"ridge={ridge} is impossible. Pass zero or a finite positive number.")
    return backend.full(shape, float(ridge), backend.wide) if float(ridge) else None


def fit_problem(
    problem: Problem, intercept: bool, ridge: Any, cov_type: CovType, stacklevel: int = 3
) -> OLSResult:
    source = problem.source
    backend, p = source.backend, source.columns
    check_fits(
        backend,
        SOLVE_COPIES * 8 * math.prod(source.batch) * p * min(p, source.rows),
        f"A regression on {p:,} columns",
        "Use fewer columns, or regress on a few principal components with pcr.",
    )
    with problem.solving(1 if source.origin else 1 + intercept, DROP_REMEDY):
        penalty = _penalty(ridge, source)
        if penalty is not None and cov_type != "classical":
            raise ValueError(
                "A ridge fit is biased, so it has no standard errors to make robust. "
                "Leave out ridge, or cov_type and clusters."
            )
        fit = least_squares(source, intercept=intercept, ridge=penalty)
        if backend.surely(~fit.ok):
            raise UnusableDataError
        robust = None
        if cov_type != "classical":
            robust = robust_errors(source, fit, intercept, cov_type, problem.clusters)
        deficient = backend.maybe(fit.rank < p)
        arrays = _in_user_shapes(fit, robust, intercept, problem.one_response, deficient)
        is_wide_ridge = penalty is not None and fit.whitener.shape[-1] < p
        result = OLSResult(
            **{name: unwrapped(array) for name, array in arrays.items()},
            ridge=unwrapped(backend.cast(penalty, source.dtype)[..., 0, 0])
            if is_wide_ridge
            else None,
            labels=problem.labels,
            has_intercept=intercept,
            is_weighted=source.data.weights is not None,
            cov_type=None if penalty is not None else cov_type,
        )
        if deficient and backend.surely(result.rank < p):
            warnings.warn(_deficiency(result), RankWarning, stacklevel=stacklevel)
    return result


@compiled
def _in_user_shapes(
    fit: Fit, robust: Robust | None, intercept: bool, one_response: bool, deficient: bool
) -> dict[str, Array]:
    xp = namespace(fit.coef)

    def per_response(row: Array) -> Array:
        return row[..., 0, 0] if one_response else row[..., 0, :]

    n_samples, rank = fit.tally[..., 0, 1], fit.rank[..., 0, 0]
    clusters = None if robust is None else robust.n_clusters
    return {
        "coef": fit.coef[..., 0] if one_response else fit.coef,
        "intercept": per_response(fit.intercept),
        "residual_rms": per_response(fit.residual_rms),
        "r2": per_response(fit.r2),
        "has_constant": fit.has_constant[..., 0, 0],
        "y_rms": per_response(fit.y_rms),
        "y_mean": per_response(fit.y_mean.high),
        "y_mean_error": per_response(fit.y_mean.low),
        "x_mean": fit.x_mean.high[..., 0, :],
        "x_mean_error": fit.x_mean.low[..., 0, :],
        "x_spread": fit.spread[..., 0, :],
        "whitener": fit.whitener,
        "identified": fit.identified[..., 0, :],
        "root_weight": fit.root_weight[..., 0, 0],
        "log_weight": fit.log_weight[..., 0, 0],
        "rank": rank,
        "n_samples": n_samples,
        "n_dropped": fit.tally[..., 0, 2],
        "df_resid": xp.maximum(n_samples - rank - int(intercept), xp.zeros_like(rank)),
        "span": fit.span if deficient else None,
        "x_size": fit.size[..., 0, :] if deficient else None,
        "rank_threshold": fit.threshold[..., 0, 0] if deficient else None,
        "robust_stderr": robust and robust.stderr,
        "wald": robust and robust.wald,
        "score_factor": robust and robust.factor,
        "decided": robust and robust.decided[..., 0],
        "pivotal": robust and robust.pivotal,
        "n_clusters": None if clusters is None else clusters[..., 0, 0],
        "solver_code": fit.solver,
        "ok": fit.ok,
    }


def _deficiency(result: OLSResult) -> str:
    unidentified = ~to_numpy(result.identified)[..., :-1]
    ranks, p = to_numpy(result.rank), unidentified.shape[-1]
    members = np.argwhere(ranks < p)
    first = tuple(map(int, members[0]))
    names = result.labels.variables or range(p)
    columns = listing([names[j] for j in np.flatnonzero(unidentified[first])])
    where = f" in batch member {first}, one of {len(members)} like it" if first else ""
    return (
        f"x has rank {ranks[first]} but {p} columns{where}. Columns {columns} are constant or "
        "combinations of others: their coefficients are those of minimum norm, and have no "
        "standard errors. Drop the redundant columns, or use ridge."
    )
