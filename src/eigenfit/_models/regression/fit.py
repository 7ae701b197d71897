"""`ols`: its options, and the way from them to each solver."""

import math
import numbers
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypedDict, Unpack, cast, get_args, overload

import numpy as np

from eigenfit._core.lstsq.solve import iterates, least_squares, needs_gram
from eigenfit._data import Labels, Origin, Problem, open_problem
from eigenfit._data.diagnosis import DROP_REMEDY, RESPONSES_REMEDY
from eigenfit._data.integers import would_blur
from eigenfit._data.levels import Factor, Levels, crossed, read_factors, read_times
from eigenfit._data.options import check_choice, check_count, check_flag, required
from eigenfit._data.problem import check_gradients
from eigenfit._engine.backend import (
    Array,
    Backend,
    backend_of,
    check_fits,
    entry,
    is_tracked,
    move,
    or_on_host,
    refuse_tracked,
    results_on,
    to_numpy,
    transfer,
)
from eigenfit._engine.backend.trees import is_array_leaf
from eigenfit._engine.linalg.aliasing import Aliasing
from eigenfit._engine.sources import Source, UnusableDataError
from eigenfit._models.hints import Count, HostData, Kept, NumPy, OnHost
from eigenfit._models.result import unwrapped
from eigenfit._models.windows import Window, Windows, read_windows, refuse_with_window

from .absorbed import Absorbed
from .batches.groups import fit_groups
from .batches.patterns import fit_responses
from .batches.windows import fit_windows
from .contrasts import with_intercept_measured
from .deficiency import warn_if_deficient
from .per_response import PerResponseResult
from .result import OLSResult
from .sandwich.solve import COV_TYPES, LEVERAGE_POWERS, CovType, Robust, Sandwich, robust_errors
from .solution import About, Regression

# Arrays of size p × min(n, p) that a solve holds at once, at the least.
SOLVE_COPIES = 5

CovName = CovType | Literal["HC0", "HC1", "HC2", "HC3", "HAC"]
Missing = Literal["raise", "drop", "per_response"]
MISSING: tuple[Missing, ...] = get_args(Missing)


class OLSOptions(TypedDict, total=False):
    intercept: bool
    weights: Any
    ridge: Any
    cov_type: CovName | None
    clusters: Any
    lags: Count | None
    time: Any
    absorb: Any
    by: Any
    window: Count | Literal["expanding"] | None
    min_rows: Count | None
    missing: Missing
    progress: bool


@overload
def ols(
    x: HostData, y: HostData, *, backend: OnHost = ..., **options: Unpack[OLSOptions]
) -> OLSResult[NumPy]: ...
@overload
def ols(
    x: HostData, y: Kept, *, backend: None = ..., **options: Unpack[OLSOptions]
) -> OLSResult[Kept]: ...
@overload
def ols(
    x: Kept, y: Any, *, backend: None = ..., **options: Unpack[OLSOptions]
) -> OLSResult[Kept]: ...
@overload
def ols(
    x: Any, y: Any, *, backend: str | None = ..., **options: Unpack[OLSOptions]
) -> OLSResult: ...
@entry
@or_on_host
def ols(
    x: Any,
    y: Any,
    *,
    intercept: bool = True,
    weights: Any = None,
    ridge: Any = 0.0,
    cov_type: CovName | None = None,
    clusters: Any = None,
    lags: Count | None = None,
    time: Any = None,
    absorb: Any = None,
    by: Any = None,
    window: Count | Literal["expanding"] | None = None,
    min_rows: Count | None = None,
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
    window : int or "expanding", optional
        Gives a batch with a member for each row, from so many rows up to it, or from all up to it.
        `time` then puts the rows in order, and with `by` a window stays within its group.
    min_rows : int, optional
        A window with fewer usable rows is NaN. By default, the fewest that can be fitted.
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

    A ridge fit with more columns than rows keeps nothing as large as x, and nor does one to sparse
    rows of thousands of columns. Its `condition` is NaN, and `leverage` needs all the fitted rows.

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
    missing = check_choice("missing", missing, MISSING)
    kind = read_errors(cov_type, clusters, lags, time if window is None else None)
    if window is not None or min_rows is not None:
        check_window_options(window, min_rows, kind, absorb is not None, missing)
    intercept = check_flag("intercept", intercept)
    effects = [] if absorb is None else read_factors(absorb, "absorb")
    groups = [] if by is None else read_factors(by, "by")
    times = None if time is None else read_times(time)
    opened = partial(
        open_problem,
        x,
        required(y),
        weights=weights,
        clusters=clusters if times is None or window is not None else times,
        factors=effects + groups + ([] if window is None or times is None else [times]),
        missing=for_rows(missing),
        backend=_library_of_tuned(ridge) if backend is None else backend,
        progress=progress,
    )
    problem = opened(centred=True)
    if problem.origin is not None and not (intercept or effects):
        _check_unshifted(problem, problem.origin)
        problem = opened(centred=False)
    if window is None:
        solution = regress(problem, intercept, ridge, kind, effects, groups, missing)
    else:
        windows = read_windows(problem, window, min_rows, time, groups)
        solution = regress_in_windows(problem, windows, intercept, ridge)
    if problem.origin is not None:
        solution = at_origin(solution, problem.origin)
    return result_of(solution, problem.labels, fits_apart(missing, problem))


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


def at_origin(solution: Regression, origin: Origin) -> Regression:
    """For the rows as they were given, from a fit to them less `origin`."""
    with solution._backend.scope():
        return with_intercept_measured(solution._translated(origin))


def result_of(solution: Regression, labels: Labels, is_apart: bool = False) -> OLSResult:
    """What users get. The responses of a fit that `is_apart` are its batch."""
    if solution.fit.span is not None or solution.wide_ridge is not None:
        warn_if_deficient(solution)
    if is_apart:
        return cast(OLSResult, PerResponseResult(_solution=solution, _responses=labels.responses))
    return OLSResult(_solution=solution)


def fits_apart(missing: Missing, problem: Problem) -> bool:
    return missing == "per_response" and not problem.one_response


def for_rows(missing: Missing) -> str:
    """What it asks of a row that no response can use."""
    return "raise" if missing == "raise" else "drop"


def read_errors(cov_type: Any, clusters: Any, lags: Any, time: Any) -> Sandwich:
    serial = "lags" if lags is not None else "time" if time is not None else None
    implied = "cluster" if clusters is not None else "hac" if serial else "classical"
    kind: Any = check_choice("cov_type", cov_type, (None, *COV_TYPES)) or implied
    if (kind == "cluster") != (clusters is not None):
        raise ValueError(
            f"cov_type={kind!r} and clusters do not go together. "
            "For clustered standard errors pass clusters alone; otherwise leave it out."
        )
    if kind != "hac" and serial:
        raise ValueError(f'{serial} is for cov_type="hac", not for {kind} errors. Leave it out.')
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
) -> Regression:
    kind = Sandwich(kind.cov_type, problem.clusters, kind.lags)
    wanted = None if kind.cov_type == "classical" else kind
    is_apart = fits_apart(missing, problem)
    source = _source_for(problem, kind, ridge, bool(effects), bool(groups), is_apart)
    backend = source.backend
    rows = source.rows
    p = source.columns
    batch = source.batch
    about = About(
        labels=problem.labels,
        one_response=problem.one_response,
        intercept=intercept and not effects,
        is_weighted=source.data.weights is not None,
        cov_type=kind.cov_type,
        cluster_ways=(len(kind.clusters) or 1).bit_length(),
    )

    on_y = None if source.responses == 1 or effects or groups or batch else RESPONSES_REMEDY
    with problem.solving(1 + intercept, DROP_REMEDY, on_nan_y=on_y):
        penalty = read_ridge(ridge, backend, batch)
        # One wide ridge fit holds only n × n matrices, and a sparse one can do without them.
        is_dual = penalty is not None and not (batch or needs_gram(rows, p)) and source.is_concrete
        holds_vectors = is_dual and source.stored_values < rows * p
        if not (holds_vectors or iterates(source, intercept, penalty)):
            check_regression_fits(backend, batch, rows, int(rows) if is_dual else p)
        if penalty is not None and wanted is not None:
            raise ValueError(
                "A ridge fit is biased, so it has no standard errors to make robust. "
                "Leave out ridge, or cov_type and clusters."
            )
        if effects and penalty is not None:
            raise ValueError("ridge does not combine with absorb. Leave out one of them.")
        if effects:
            return _absorbing(source, about, wanted, effects, aliasing)

        model = (intercept, penalty, wanted, aliasing)
        if is_apart:
            check_regression_fits(backend, (source.responses,), rows, p)
            fit, robust = fit_responses(source, *model)
            about = _by_response(about, source.responses)
        elif groups:
            by = crossed(groups)
            check_regression_fits(backend, (len(by.levels),), p, p)
            source = source.relayed(len(by.levels) * p * (p + source.responses))
            penalty = transfer(penalty, source.backend)
            model = (intercept, penalty, wanted, aliasing)
            fit, robust = fit_groups(source, by.codes, len(by.levels), *model)
            about = about._replace(grouping=by.levels, n_unlabelled=by.n_missing)
        else:
            fit = least_squares(
                source,
                intercept=intercept,
                ridge=penalty,
                aliasing=aliasing,
                for_sandwich=bool(wanted),
            )
            if backend.known_any(~fit.ok):
                raise UnusableDataError
            robust = _checked(robust_errors(source, fit, intercept, wanted)) if wanted else None
        solution = Regression.of(fit, about, robust, penalty, rows)
        return solution if source.remote is None else solution._on(source.remote)


def check_window_options(
    window: Window, min_rows: Any, kind: Sandwich, absorbs: bool, missing: Missing
) -> None:
    name = {"cluster": "clusters", "hac": 'cov_type="hac" or lags'}.get(kind.cov_type)
    unsuited = {
        name or f'cov_type="{kind.cov_type}"': kind.cov_type != "classical",
        "absorb": absorbs,
        'missing="per_response"': missing == "per_response",
    }
    refuse_with_window(window, min_rows, **unsuited)


def regress_in_windows(
    problem: Problem,
    windows: Windows,
    intercept: bool,
    ridge: Any,
    aliasing: Aliasing | None = None,
) -> Regression:
    source = problem.source
    is_weighted = source.data.weights is not None
    about = About(windows.labels, problem.one_response, intercept, is_weighted, "classical")
    refuse_tracked(ridge, "ridge", "windows")
    with problem.solving(1 + intercept, DROP_REMEDY):
        penalty = read_ridge(ridge, source.backend, ())
        fit = fit_windows(source, windows, intercept, penalty, aliasing)
        return Regression.of(fit, about, None, penalty, math.inf)


def _source_for(
    problem: Problem, kind: Sandwich, ridge: Any, absorbs: bool, is_grouped: bool, is_apart: bool
) -> Source:
    """The rows as the solver will read them, once the options are known to go together."""
    source = problem.source
    p = source.columns
    is_plain = not (is_apart or absorbs or is_grouped)
    if is_apart:
        if absorbs or is_grouped:
            raise ValueError(
                'missing="per_response" does not combine with absorb or by. Use "drop".'
            )
        source = problem.one_matrix('missing="per_response"').source.read_with(drop_missing=False)
    elif not is_plain:
        _check_labelled(problem, kind, absorbs, is_grouped)
    elif source.backend.relays_passes and needs_gram(source.rows, p) and not is_tracked(ridge):
        m = source.responses
        width = p + m if kind.cov_type == "classical" else m * (p + sum(kind.clusters))
        source = source.relayed(p * width)
    if not is_plain or type(source) is not Source:
        refuse_tracked(ridge, "ridge", "groups, effects, gaps, or data that is read in parts")
    if kind.lags:
        length = sum(kind.clusters) or source.rows
        why = f"x has {length} {'distinct times' if kind.clusters else 'rows'}"
        check_count("lags", kind.lags, 0, length - 1, why)
    return source


def _by_response(about: About, responses: int) -> About:
    """For a batch with a member for each."""
    names = about.labels.responses or [f"y{i}" for i in range(responses)]
    return about._replace(
        labels=replace(about.labels, responses=None),
        one_response=True,
        grouping=Levels(("response",), (np.array(names, object),)),
    )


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
    source: Source,
    about: About,
    kind: Sandwich | None,
    effects: list[Factor],
    aliasing: Aliasing | None,
) -> Regression:
    from .absorb.solve import absorb

    factors = tuple(factor.levels for factor in effects)
    codes = [factor.codes for factor in effects]
    found = absorb(source, codes, [*map(len, factors)], kind, aliasing)
    fit = found.fit
    backend = backend_of(fit.coef)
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
        r2=found.within_r2,
        y_rms=found.within_rms,
        factors=factors,
        n_parameters=found.parameters.number,
        is_bound=not found.parameters.is_exact,
        n_singletons=found.singletons,
        ok=unwrapped(fit.ok),
        labels=about.labels,
    )
    robust = None if found.robust is None else _checked(found.robust)
    return Regression.of(fit, about, robust, absorbed=absorbed)._on(source.backend)


def check_regression_fits(backend: Backend, batch: tuple[int, ...], rows: float, p: int) -> None:
    size = SOLVE_COPIES * 8 * math.prod(batch) * p * min(p, rows)
    remedy = "Use fewer columns, or regress on a few principal components with pcr."
    check_fits(backend, size, f"A regression on {p:,} columns", remedy)


def _library_of_tuned(ridge: Any) -> str | None:
    """That of a ridge which is traced or differentiated. The data follows it there."""
    if not is_array_leaf(ridge):
        return None
    backend = backend_of(ridge)
    return backend.name if is_tracked(ridge) or not backend.is_concrete(ridge) else None


def read_ridge(ridge: Any, backend: Backend, batch: tuple[int, ...]) -> Array | None:
    if type(ridge) is float and ridge == 0:
        return None
    shape = (*batch, 1, 1)
    dtype = backend.widest_float
    if not isinstance(ridge, numbers.Real):
        if getattr(ridge, "shape", None) != ():
            raise TypeError(f"ridge must be a single number, not {ridge!r}.")
        check_gradients([("ridge", ridge)], "memory", backend)
    if isinstance(ridge, numbers.Real) or backend.is_concrete(ridge):
        if not 0 <= (value := float(to_numpy(ridge))) < math.inf:
            raise ValueError(f"ridge={value} is impossible. Pass zero or a finite positive number.")
        if not is_tracked(ridge):
            # As under tracing, the value of an array must not decide a result's tree.
            is_option = type(ridge) in (int, float) or not results_on(backend).compiles
            return None if is_option and not value else backend.full(shape, value, dtype)
    return backend.xp.broadcast_to(move(ridge, backend, dtype), shape)
