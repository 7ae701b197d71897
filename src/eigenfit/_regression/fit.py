"""`ols`, and the steps from a solution to a result."""

import math
import numbers
import warnings
from typing import Any, Literal, NamedTuple

import numpy as np

from .._backend import Array, Backend, backend_of, compiled, move, to_numpy
from .._input import Labels, open_problem
from .._input.diagnosis import DROP_REMEDY
from .._input.frames import listing
from .._input.options import check_choice, check_fits, check_flag
from .._lstsq.fit import Fit, degrees_of_freedom
from .._lstsq.model import Hyperplane
from .._lstsq.solve import least_squares, needs_gram
from .._result import unwrapped
from .._sandwich.solve import COV_TYPES, CovType, Robust, robust_errors
from .._summary.solve import UnusableDataError
from .model import hyperplane_fields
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
    per_row = {"weights": weights, "clusters": clusters}
    problem = open_problem(x, y, **per_row, missing=missing, backend=backend, progress=progress)
    source, intercept = problem.source, check_flag("intercept", intercept)
    if needs_gram(source.rows, p := source.columns):
        m = source.responses
        source = source.relayed(p * (p + m if kind == "classical" else m * (p + problem.clusters)))
    with problem.solving(1 + intercept, DROP_REMEDY):
        penalty = read_ridge(ridge, source.backend, source.batch)
        # One wide ridge fit holds only n × n matrices.
        dual = penalty is not None and not source.batch and source.is_concrete
        columns = int(min(source.columns, source.rows)) if dual else source.columns
        check_regression_fits(source.backend, source.batch, source.rows, columns)
        if penalty is not None and kind != "classical":
            raise ValueError(
                "A ridge fit is biased, so it has no standard errors to make robust. "
                "Leave out ridge, or cov_type and clusters."
            )
        fit = least_squares(source, intercept=intercept, ridge=penalty)
        if source.backend.known_any(~fit.ok):
            raise UnusableDataError
        robust = None
        if kind != "classical":
            robust = robust_errors(source, fit, intercept, kind, problem.clusters)
        about = About(problem.labels, problem.one_response, intercept, weights is not None, kind)
        return regression_result(fit, about, penalty, robust)._on(problem.source.backend)


def check_regression_fits(backend: Backend, batch: tuple[int, ...], rows: float, p: int) -> None:
    size = SOLVE_COPIES * 8 * math.prod(batch) * p * min(p, rows)
    remedy = "Use fewer columns, or regress on a few principal components with pcr."
    check_fits(backend, size, f"A regression on {p:,} columns", remedy)


def read_ridge(ridge: Any, backend: Backend, batch: tuple[int, ...]) -> Array | None:
    shape, dtype = (*batch, 1, 1), backend.widest_float
    if not isinstance(ridge, numbers.Real):
        if getattr(ridge, "shape", None) != ():
            raise TypeError(f"ridge must be a single number, not {ridge!r}.")
        if not backend.is_concrete(ridge):
            return backend.xp.broadcast_to(move(ridge, backend, dtype), shape)
    if not 0 <= float(ridge) < math.inf:
        raise ValueError(f"ridge={ridge} is impossible. Pass zero or a finite positive number.")
    return backend.full(shape, float(ridge), dtype) if float(ridge) else None


class About(NamedTuple):
    """What a result says of the call that made it."""

    labels: Labels
    one_response: bool
    intercept: bool
    is_weighted: bool
    cov_type: CovType


def regression_result(
    fit: Fit, about: About, ridge: Array | None, robust: Robust | None = None, **counts: Any
) -> OLSResult:
    """`counts` are fields to use in place of those from the fit's tally."""
    backend, (p, spanned) = backend_of(fit.ok), fit.whitener.shape[-2:]
    deficient = backend.possibly_any(fit.rank < p)
    arrays = _in_user_shapes(fit, robust, about.intercept, about.one_response, deficient)
    arrays["ridge"] = None
    if ridge is not None and spanned < p:
        arrays["ridge"] = backend.cast(ridge, fit.coef.dtype)[..., 0, 0]
    result = OLSResult(
        **{name: unwrapped(array) for name, array in arrays.items()} | counts,
        labels=about.labels,
        has_intercept=about.intercept,
        is_weighted=about.is_weighted,
        cov_type=about.cov_type if ridge is None else None,
    )
    if deficient and backend.known_any(result.rank < p):
        warnings.warn(_deficiency(result), RankWarning, stacklevel=3)
    return result


@compiled
def _in_user_shapes(
    fit: Fit, robust: Robust | None, intercept: bool, one_response: bool, deficient: bool
) -> dict[str, Any]:
    n_samples, rank = fit.tally[..., 0, 1], fit.rank[..., 0, 0]
    plane = Hyperplane(fit.coef, fit.x_mean, fit.y_mean)
    responses = 0 if one_response else slice(None)
    clusters = None if robust is None else robust.n_clusters
    return hyperplane_fields(plane, fit.intercept, fit.r2, one_response) | {
        "has_constant": fit.has_constant[..., 0, 0],
        "rank": rank,
        "n_samples": n_samples,
        "n_dropped": fit.tally[..., 0, 2],
        "df_resid": degrees_of_freedom(n_samples, rank, intercept).residual,
        "n_clusters": None if clusters is None else clusters[..., 0, 0],
        "residual_rms": fit.residual_rms[..., 0, responses],
        "y_rms": fit.y_rms[..., 0, responses],
        "x_spread": fit.spread[..., 0, :],
        "whitener": fit.whitener,
        "identified": fit.identified[..., 0, :],
        "root_weight": fit.root_weight[..., 0, 0],
        "log_weight": fit.log_weight[..., 0, 0],
        "solver_code": fit.solver,
        "span": fit.span if deficient else None,
        "x_size": fit.size[..., 0, :] if deficient else None,
        "rank_threshold": fit.threshold[..., 0, 0] if deficient else None,
        "robust_stderr": robust and robust.stderr,
        "wald": robust and robust.wald,
        "score_factor": robust and robust.factor,
        "decided": robust and robust.decided[..., 0],
        "pivotal": robust and robust.pivotal,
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
