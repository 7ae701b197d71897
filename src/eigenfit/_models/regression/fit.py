"""`ols`: its options, and the way from them to each solver."""

import math
import numbers
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeVar, cast, get_args

from eigenfit._core.lstsq.fit import degrees_of_freedom
from eigenfit._core.lstsq.solve import least_squares, needs_gram
from eigenfit._data import Origin, Problem, open_problem
from eigenfit._data.diagnosis import DROP_REMEDY, RESPONSES_REMEDY
from eigenfit._data.integers import would_blur
from eigenfit._data.levels import Factor, crossed, read_factors, read_times
from eigenfit._data.options import check_choice, check_count, check_fits, check_flag
from eigenfit._data.placement import check_gradients
from eigenfit._engine.backend import (
    Array,
    Backend,
    backend_of,
    eager,
    is_tracked,
    move,
    refuse_tracked,
    to_numpy,
)
from eigenfit._engine.linalg.aliasing import Aliasing
from eigenfit._engine.sources import Source, UnusableDataError
from eigenfit._models.result import unwrapped

from .absorbed import Absorbed
from .assemble import About, regression_result, warn_if_deficient
from .batches.groups import fit_groups
from .batches.patterns import fit_responses
from .contrasts import with_intercept_measured
from .model import required
from .per_response import PerResponseResult
from .result import OLSResult
from .sandwich.solve import COV_TYPES, LEVERAGE_POWERS, CovType, Robust, Sandwich, robust_errors

# Arrays of size p × min(n, p) that a solve holds at once, at the least.
SOLVE_COPIES = 5

Missing = Literal["raise", "drop", "per_response"]
MISSING: tuple[Missing, ...] = get_args(Missing)
R = TypeVar("R", bound=OLSResult | PerResponseResult)


@eager
def ols(
    x: Any,
    y: Any,
    *,
    intercept: bool = True,
    weights: Any = None,
    ridge: float = 0.0,
    cov_type: CovType | None = None,
    clusters: Any = None,
    lags: int | None = None,
    time: Any = None,
    absorb: Any = None,
    by: Any = None,
    missing: Missing = "raise",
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
        Adds `ridge * sum(coef**2)` to the weighted sum of squares, as scikit-learn's `alpha` does.
        The fit then has no `sigma`, errors or tests, and its `rank` and `condition` are those of
        the penalised problem.
    cov_type : {"classical", "hc0", "hc1", "hc2", "hc3", "cluster", "hac"}, optional
        The kind of standard errors: classical by default, or as `clusters`, `lags` or `time` imply.
        "hc0" to "hc3" allow for uneven scatter; "hc3" is the safest with few rows.
    clusters : labels, (..., n), or a frame of several, optional
        Rows that share a label, in any of its columns, may have correlated errors.
    lags : int, optional
        For Newey-West errors, "hac": over how many consecutive rows or times they may be
        correlated. By default 4 (n / 100)^(2/9), rounded down, for n rows or distinct times.
    time : numbers or dates, (n,), optional
        Puts the rows in order for "hac". Rows that share a time, as in a panel, may have
        correlated errors too (Driscoll-Kraay).
    absorb : labels, (n,), or a frame of several, optional
        Gives each level of each column an effect of its own, in place of the intercept.
    by : labels, (n,), or a frame of several, optional
        Fits each group of rows on its own, as a batch.
    missing : {"raise", "drop", "per_response"}
        What to do with rows that hold NaN or nulls. The last fits each response on its own
        complete rows, and gives a `PerResponseResult` if y has a column for each.
    backend : {"numpy", "cupy", "jax", "torch"}, optional
        Where to work. By default, where the data is.
    progress : bool
        Show a bar for each pass over the data.

    Returns
    -------
    OLSResult
        The coefficients, with their errors, tests and diagnostics. If the columns of x are
        dependent, they are the smallest that fit, and a `RankWarning` names the columns.

    Notes
    -----
    One pass sums the products of the centred columns, and a Cholesky factor solves the normal
    equations. If the estimated error is too large, further passes refine the answer on its
    residuals.

    A ridge fit with more columns than rows and over 2²⁰ values keeps nothing as large as x, except
    on JAX or with a gradient. Its `condition` is NaN, and `leverage` needs all the fitted rows.

    With robust errors, each response has its own covariance matrix. Those are not kept if they
    would hold over half a million values and over 2.5 times the input's. The fit then has errors
    and p-values, but `cov`, `test`, `anova` and `predict_interval` ask for fewer responses.

    References
    ----------
    Björck (1987). Stability analysis of the method of seminormal equations for linear least squares
    problems. Linear Algebra and its Applications 88/89, 31–48.

    Examples
    --------
    >>> fit = ols([0, 1, 2, 3], [1, 3, 5, 7])
    >>> print(fit.coef, fit.intercept)
    [2.] 1.0
    """
    kind = read_errors(cov_type, clusters, lags, time)
    missing = check_choice("missing", missing, MISSING)
    intercept = check_flag("intercept", intercept)
    effects, groups = read_factors(absorb, "absorb"), read_factors(by, "by")
    opened = partial(
        open_problem,
        x,
        required(y),
        weights=weights,
        clusters=clusters if time is None else read_times(time),
        factors=effects + groups,
        missing=for_rows(missing),
        backend=backend,
        progress=progress,
    )
    problem = opened(centred=True)
    if problem.origin is not None and not (intercept or effects):
        _check_unshifted(problem, problem.origin)
        problem = opened(centred=False)
    result = regress(problem, intercept, ridge, kind, effects, groups, missing)
    return warn_if_deficient(finished(result, partial(at_origin, origin=problem.origin)))


def _check_unshifted(problem: Problem, origin: Origin) -> None:
    """Other columns may cancel what large integers share, and leave only their rounding."""
    source = problem.source
    with source.backend.scope():
        extents = to_numpy(source.magnitudes())[..., : source.columns]
    if source.columns > 1 and would_blur(origin.x, extents).any():
        raise ValueError(
            "x has integers too large for float64, and without an intercept they would be rounded. "
            "Subtract a start from them first, or fit an intercept."
        )


def finished(result: R, finish: Callable[[OLSResult], OLSResult]) -> R:
    """With `finish` applied to its fits."""
    if isinstance(result, PerResponseResult):
        return replace(result, fits=finish(result.fits))
    return cast(R, finish(result))


def at_origin(fit: OLSResult, origin: Origin | None) -> OLSResult:
    """For the rows as they were given, from a fit to them less `origin`."""
    if origin is None:
        return fit
    with fit._backend.scope():
        return with_intercept_measured(fit._translated(origin))


def for_rows(missing: Missing) -> str:
    """What it asks of a row that no response can use."""
    return "raise" if missing == "raise" else "drop"


def read_errors(cov_type: Any, clusters: Any, lags: Any, time: Any) -> Sandwich:
    serial = [name for name, value in (("lags", lags), ("time", time)) if value is not None]
    implied = "cluster" if clusters is not None else "hac" if serial else "classical"
    kind: Any = check_choice("cov_type", cov_type, (None, *COV_TYPES)) or implied
    if (kind == "cluster") != (clusters is not None):
        raise ValueError(
            f"cov_type={kind!r} and clusters do not go together. "
            "For clustered standard errors pass clusters alone; otherwise leave it out."
        )
    if kind != "hac" and serial:
        raise ValueError(f'{serial[0]} is for cov_type="hac", not for {kind} errors. Leave it out.')
    lags = None if lags is None else check_count("lags", lags, 0, math.inf)
    return Sandwich(kind, lags=lags if kind == "hac" else 0)


def regress(
    problem: Problem,
    intercept: bool,
    ridge: Any,
    kind: Sandwich,
    effects: list[Factor],
    groups: list[Factor],
    missing: Missing,
    aliasing: Aliasing | None = None,
) -> OLSResult | PerResponseResult:
    source, kind = problem.source, kind._replace(clusters=problem.clusters)
    p, m = source.columns, source.responses
    wanted = None if kind.cov_type == "classical" else kind
    if is_apart := missing == "per_response" and not problem.one_response:
        if effects or groups:
            raise ValueError(
                'missing="per_response" does not combine with absorb or by. Use "drop".'
            )
        source = problem.one_matrix('missing="per_response"').source.read_with(drop_missing=False)
    elif effects or groups:
        _check_labelled(problem, kind, bool(effects), bool(groups))
    elif needs_gram(source.rows, p) and not is_tracked(ridge):
        source = source.relayed(p * (p + m if wanted is None else m * (p + sum(kind.clusters))))
    if is_apart or effects or groups or type(source) is not Source:
        refuse_tracked(ridge, "ridge", "groups, effects, gaps, or data that is read in parts")
    if kind.lags:
        length = sum(kind.clusters) or source.rows
        why = f"x has {length} {'distinct times' if kind.clusters else 'rows'}"
        check_count("lags", kind.lags, 0, length - 1, why)
    is_weighted, ways = source.data.weights is not None, (len(kind.clusters) or 1).bit_length()
    about = About(problem.labels, problem.one_response, intercept, is_weighted, kind.cov_type)

    on_y = RESPONSES_REMEDY if m > 1 and not (effects or groups or source.batch) else None
    with problem.solving(1 + intercept, DROP_REMEDY, on_nan_y=on_y):
        penalty = read_ridge(ridge, source.backend, source.batch)
        # One wide ridge fit holds only n × n matrices.
        dual = penalty is not None and not source.batch and source.is_concrete
        columns = int(min(p, source.rows)) if dual else p
        check_regression_fits(source.backend, source.batch, source.rows, columns)
        if penalty is not None and wanted is not None:
            raise ValueError(
                "A ridge fit is biased, so it has no standard errors to make robust. "
                "Leave out ridge, or cov_type and clusters."
            )
        if effects and penalty is not None:
            raise ValueError("ridge does not combine with absorb. Leave out one of them.")
        if effects:
            about = about._replace(intercept=False)
            return _absorbing(problem, about, wanted, effects, ways, aliasing)
        if is_apart:
            check_regression_fits(source.backend, (m,), source.rows, p)
            fit, robust = fit_responses(source, intercept, penalty, wanted, aliasing)
            return PerResponseResult._of(fit, about, penalty, robust, ways)
        if groups:
            by = crossed(groups)
            check_regression_fits(source.backend, (len(by.levels),), p, p)
            model = (intercept, penalty, wanted, aliasing)
            fit, robust = fit_groups(source, by.codes, len(by.levels), *model)
            fields = {"grouping": by.levels, "n_unlabelled": by.groups().missing}
            return regression_result(fit, about, penalty, robust, cluster_ways=ways, **fields)

        fit = least_squares(source, intercept=intercept, ridge=penalty, aliasing=aliasing)
        if source.backend.known_any(~fit.ok):
            raise UnusableDataError
        robust = None if wanted is None else _checked(robust_errors(source, fit, intercept, wanted))
        result = regression_result(fit, about, penalty, robust, cluster_ways=ways)
        return result._on(problem.source.backend)


def _check_labelled(problem: Problem, kind: Sandwich, absorbs: bool, is_grouped: bool) -> None:
    if absorbs and is_grouped:
        raise ValueError(
            "by does not combine with absorbed effects. Fit each group in a loop, or put the "
            "factors among the predictors."
        )
    problem.one_matrix("absorb" if absorbs else "by")
    if absorbs and kind.cov_type in LEVERAGE_POWERS:
        raise ValueError(
            f"cov_type={kind.cov_type!r} does not combine with absorbed effects, whose leverages "
            'are never computed. Use "hc1" or clusters, or put the factors among the predictors.'
        )
    if absorbs and kind.cov_type == "hac" and not kind.clusters:
        raise ValueError(
            "With absorbed effects, serial errors need time=, since the order of a panel's rows "
            'does not say which are neighbours in time. Pass each row\'s, as in time=data["year"].'
        )


def _checked(robust: Robust) -> Robust:
    clusters = robust.n_clusters
    if clusters is not None and backend_of(clusters).known_any(clusters < 2):
        if robust.lags is not None:
            raise ValueError(
                "time has only one value among the rows used. Serial errors need many."
            )
        raise ValueError(
            "clusters has only one label among the rows used. Clustered standard errors need "
            "at least two clusters, and many more to be reliable."
        )
    return robust


def _absorbing(
    problem: Problem,
    about: About,
    kind: Sandwich | None,
    effects: list[Factor],
    ways: int,
    aliasing: Aliasing | None,
) -> OLSResult:
    from .absorb.solve import absorb

    backend, factors = problem.source.backend, tuple(factor.levels for factor in effects)
    codes = [factor.codes for factor in effects]
    found = absorb(problem.source, codes, [*map(len, factors)], kind, aliasing)
    fit, responses = found.fit, 0 if about.one_response else slice(None)
    if backend.known_any(~fit.ok):
        raise UnusableDataError
    constraints = {
        f"constraint_{name}": backend.from_numpy(part, fit.coef.dtype)
        for name, part in (found.constraints._asdict() if found.constraints else {}).items()
    }
    absorbed = Absorbed(
        **constraints,
        table=found.effects,
        links=None if found.links is None else backend.from_numpy(found.links),
        r2=unwrapped(found.within_r2[0, responses]),
        y_rms=unwrapped(found.within_rms[0, responses]),
        factors=factors,
        n_parameters=found.parameters.number,
        is_bound=not found.parameters.is_exact,
        n_singletons=found.singletons,
        ok=unwrapped(fit.ok),
        labels=about.labels,
    )
    df = degrees_of_freedom(fit.tally[0, 1], fit.rank[0, 0], False, absorbed=absorbed.n_parameters)
    fields = {"absorbed": absorbed, "df_resid": df.residual, "cluster_ways": ways}
    return regression_result(fit, about, None, found.robust and _checked(found.robust), **fields)


def check_regression_fits(backend: Backend, batch: tuple[int, ...], rows: float, p: int) -> None:
    size = SOLVE_COPIES * 8 * math.prod(batch) * p * min(p, rows)
    remedy = "Use fewer columns, or regress on a few principal components with pcr."
    check_fits(backend, size, f"A regression on {p:,} columns", remedy)


def read_ridge(ridge: Any, backend: Backend, batch: tuple[int, ...]) -> Array | None:
    shape, dtype = (*batch, 1, 1), backend.widest_float
    if not isinstance(ridge, numbers.Real):
        if getattr(ridge, "shape", None) != ():
            raise TypeError(f"ridge must be a single number, not {ridge!r}.")
        check_gradients([("ridge", ridge)], "memory", backend)
    if isinstance(ridge, numbers.Real) or backend.is_concrete(ridge):
        if not 0 <= (value := float(to_numpy(ridge))) < math.inf:
            raise ValueError(f"ridge={value} is impossible. Pass zero or a finite positive number.")
        if not is_tracked(ridge):
            return backend.full(shape, value, dtype) if value else None
    return backend.xp.broadcast_to(move(ridge, backend, dtype), shape)
