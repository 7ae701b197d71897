"""`lm`: a regression from a formula and a frame."""

from collections.abc import Mapping
from itertools import chain
from typing import Any, Literal, TypedDict, Unpack, overload

import numpy as np

from eigenfit._data import open_problem
from eigenfit._data.arrays import as_columns, in_memory, read
from eigenfit._data.formula import coding
from eigenfit._data.formula.design import Design
from eigenfit._data.formula.expression import Interpreter, Value, columns_in
from eigenfit._data.formula.functions import Basis
from eigenfit._data.formula.learning import check_absorbed, learn
from eigenfit._data.formula.rounding import aliasing_of, in_float32
from eigenfit._data.formula.table import Categories, Table, home_of
from eigenfit._data.formula.terms import parse
from eigenfit._data.levels import Factor, crossed, read_factors, read_times
from eigenfit._data.options import check_choice, float_bits
from eigenfit._data.problem import require_float64
from eigenfit._engine.backend import (
    HOST,
    Array,
    Backend,
    backend_named,
    entry,
    or_on_host,
    refuse_tracked,
    results_on,
    to_numpy,
    transfer,
)
from eigenfit._engine.linalg.matrices import norm
from eigenfit._engine.linalg.precision import SINGLE
from eigenfit._models.hints import Count, HostData, NumPy, OnHost
from eigenfit._models.windows import read_windows

from .batches.bases import in_curves, shared_bases, without_unresolved
from .contrasts import with_terms_judged
from .fit import (
    MISSING,
    CovName,
    Missing,
    at_origin,
    check_window_options,
    fits_apart,
    for_rows,
    read_errors,
    regress,
    regress_in_windows,
    result_of,
)
from .result import OLSResult
from .solution import Regression


class LMOptions(TypedDict, total=False):
    y: Any
    weights: Any
    clusters: Any
    by: Any
    cov_type: CovName | None
    lags: Count | None
    time: Any
    window: Count | Literal["expanding"] | None
    min_rows: Count | None
    missing: Missing


@overload
def lm(
    formula: str,
    data: HostData | Mapping[str, HostData],
    *,
    backend: OnHost = ...,
    **options: Unpack[LMOptions],
) -> OLSResult[NumPy]: ...
@overload
def lm(
    formula: str, data: Any, *, backend: str | None = ..., **options: Unpack[LMOptions]
) -> OLSResult: ...
@entry
@or_on_host
def lm(
    formula: str,
    data: Any,
    *,
    y: Any = None,
    weights: Any = None,
    clusters: Any = None,
    by: Any = None,
    cov_type: CovName | None = None,
    lags: Count | None = None,
    time: Any = None,
    window: Count | Literal["expanding"] | None = None,
    min_rows: Count | None = None,
    missing: Missing = "raise",
    backend: str | None = None,
) -> OLSResult:
    """Fit a formula to the columns of a frame. The result's methods take frames too.

    Parameters
    ----------
    formula : str
        As in R: `"y ~ x * group + poly(z, 2)"`. After a bar come any factors to absorb, as in
        `"y ~ x | firm + year"`. It is never run as code, and can use only the frame's columns.
    data : pandas, polars or Arrow frame, or dict of columns
        Text, categories and booleans are factors.
    y : array or frame, (n, m) or (n,), optional
        The responses of a formula that has none, such as `"~ group + batch"`: a column for each.
    weights : str or array, optional
        Relative precision of each row, or the name of the column that holds it.
    clusters : str, list of str, or labels, optional
        Rows that share a label may have correlated errors. Text names columns of `data`.
    by : str, list of str, or labels, optional
        Fits each group of rows on its own. Text names columns of `data`.
    cov_type : {"classical", "hc0", "hc1", "hc2", "hc3", "cluster", "hac"}, optional
        The kind of standard errors: classical by default, or as `clusters`, `lags` or `time` imply.
        "hc0" to "hc3" allow for uneven scatter; "hc3" is the safest with few rows.
    lags : int, optional
        For Newey-West errors, "hac": over how many consecutive rows or times they may be
        correlated. By default 4 (n / 100)^(2/9), rounded down, for n rows or distinct times.
    time : str, numbers or dates, optional
        Puts the rows in order for "hac". Rows that share a time, as in a panel, may have
        correlated errors too (Driscoll-Kraay). Text names a column of `data`.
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

    Returns
    -------
    OLSResult
        As from `ols`, with the formula's names. It codes new rows as it did the fitted ones.
        A column that is a combination of earlier ones is omitted, as in R: its coefficient is NaN,
        and a `RankWarning` names it.

    Notes
    -----
    The formula is checked against a fixed list of functions. The columns that it makes go to the
    solver of `ols`.

    References
    ----------
    Wilkinson and Rogers (1973). Symbolic description of factorial models for analysis of variance.
    Applied Statistics 22, 392–399.

    Examples
    --------
    >>> data = {"y": [1, 3, 5, 12, 14], "x": [0, 1, 2, 0, 1], "g": ["a", "a", "a", "b", "b"]}
    >>> fit = lm("y ~ x + g", data)
    >>> print(fit.labels.variables, fit.predict({"x": 2, "g": "b"}).round(9))
    ('x', 'g[T.b]') [16.]
    """
    missing = check_choice("missing", missing, MISSING)
    kind = read_errors(cov_type, clusters, lags, time if window is None else None)
    table = Table(data, "data")
    home = home_of(data)
    home = home_of({"y": y}) if home is HOST else home
    if backend is None and home is not HOST:
        backend = home.name
    options = (weights, clusters, by, time)
    reserved = [name for option in options for name in _names(option, table)]
    terms = parse(formula, [*table.names], reserved, y is not None)
    if not (terms.terms or terms.intercept):
        raise ValueError(
            f"The formula {formula!r} has nothing to fit. Add a term or the intercept."
        )

    check_window_options(window, min_rows, kind, bool(terms.absorbed), missing)

    # 1. The columns that go with the formula's: weights and labels.
    weight_name = weights if isinstance(weights, str) else None
    weights = _column(weights, table)
    ways = (
        _factors(clusters, "clusters", table)
        if time is None
        else [read_times(_column(time, table))]
    )
    groups = _factors(by, "by", table)
    absorbing = Interpreter(table, {}, np.ones(table.rows, bool))
    effects = coding.absorbed_factors(terms.absorbed, absorbing)
    check_absorbed(terms, effects, table)

    # 2. Levels, means and knots are learnt from the rows that will be fitted.
    kept = _usable_rows(table, weights, [*ways, *groups, *effects] * (missing != "raise"))
    beside = [] if y is None or missing == "raise" else [_on_host(y, table)]
    for given in beside:
        if missing == "drop" or len(given.values) == 1:
            kept &= ~np.isnan(given.values).any(axis=0)
    design, values, kept = learn(formula, terms, table, effects, kept, missing, weight_name)
    design.learnt.update(absorbing.state)
    expressions = chain(*terms.terms, *terms.absorbed)
    for name in dict.fromkeys(name for text in expressions for name in columns_in(text, table)):
        table.check_spelling(name)
    responses = [*values[: len(design.responses)], *beside]
    variables = values[len(design.responses) :]

    # 3. The columns are made in float64 wherever there is one, so that they add no rounding.
    is_single = _reads_only_float32(design, table, y)
    dtype = np.float32 if is_single and not _has_float64(backend) else np.float64
    x = coding.predictors(design, table, variables, dtype)
    if not design.names:
        x = x._replace(values=np.zeros((table.rows, 1), dtype))
    has_members = bool(groups) or window is not None or missing == "per_response"
    bases = shared_bases(design, table) if has_members else []
    aliasing = aliasing_of(design, table, variables, kept, in_curves(bases))
    if dtype is np.float32:
        aliasing = in_float32(aliasing, design, variables, kept)
    x = x._replace(eps=aliasing.of_each_column)
    if home.name == backend and x.kind == "memory":
        x = x._replace(values=_beside_columns(x.values, home), backend=home)
    problem = open_problem(
        x,
        coding.responses(design, table, responses, dtype) if y is None else y,
        weights=weights,
        clusters=ways if ways and window is None else None,
        factors=effects + groups + ways * (window is not None),
        missing=for_rows(missing),
        backend=backend,
        centred=design.intercept,
    )
    members: Any = None
    if window is None:
        solution = regress(problem, design.intercept, 0.0, kind, effects, groups, missing, aliasing)
    else:
        members = read_windows(problem, window, min_rows, _column(time, table), groups)
        solution = regress_in_windows(problem, members, design.intercept, 0.0, aliasing)
    solution = solution.with_about(design=design)
    if problem.origin is not None:
        solution = at_origin(solution, problem.origin)

    # 4. Whatever cannot be estimated becomes NaN.
    with solution._backend.scope():
        if solution.fit.span is not None:
            solution = solution.with_about(omits=True)
        if (solution.about.omits or bases) and solution.about.grouping is not None:
            members = _rows_by_member(groups, responses, kept)
        for basis in bases if members is not None else ():
            solution = without_unresolved(solution, basis, members, kept, problem.source.precision)
        if solution.about.omits and members is not None:
            solution = _without_rebased_terms(solution, design, variables, members, kept)
        if is_single:
            solution = _narrowed(solution)
    return result_of(solution, problem.labels, fits_apart(missing, problem))


def _beside_columns(values: np.ndarray, home: Backend) -> Array:
    if values.dtype == np.float64:
        require_float64(home, "x")
    with home.scope():
        return home.from_numpy(values)


def _on_host(y: Any, table: Table) -> Basis:
    """Responses that came beside the formula, to see where their gaps are."""
    given = read(y, "y")
    values = to_numpy(in_memory(as_columns(given, len(given.shape) == 1)).values)
    if values.shape[:-1] != (table.rows,):
        raise ValueError(
            f"y has shape {given.shape}, and data has {table.rows} rows. Pass a row for each of "
            "them, transposing y if its samples are its columns."
        )
    return Basis(values.T, ())


def _reads_only_float32(design: Design, table: Table, y: Any) -> bool:
    numeric = (v.expression for v in (*design.responses, *design.variables) if v.levels is None)
    names = (name for text in numeric for name in columns_in(text, table))
    single = [table.is_single[name] for name in names if name in table.is_single]
    if y is not None:
        single.append(float_bits(getattr(y, "dtype", None)) == 32)
    return bool(single) and all(single)


def _has_float64(name: str | None) -> bool:
    return results_on(backend_named(name or "numpy")).has_float64


def _narrowed(solution: Regression) -> Regression:
    """In float32, unless its predictions would then cancel too much to meet the contract."""
    fit = solution.fit
    spread, mean, whitener = transfer((fit.spread, fit.x_mean.high, fit.whitener), HOST)
    growth = norm(whitener * (HOST.xp.hypot(spread, mean) / spread).mT)
    if HOST.known_any(SINGLE.eps * growth > SINGLE.coef_error):
        return solution
    return solution._cast(32)


def _rows_by_member(groups: list[Factor], responses: list[Value], kept: np.ndarray) -> Any:
    """A sparse matrix of the groups, or else the responses, by the rows that each was fitted to."""
    import scipy.sparse

    if not groups:
        observed = ~np.isnan(np.concatenate([*map(coding.as_rows, responses)]))
        return scipy.sparse.csr_array(observed & kept, dtype=float)
    by = crossed(groups)
    places = by.codes[kept], np.flatnonzero(kept)
    return scipy.sparse.csr_array((np.ones(len(places[0])), places), (len(by.levels), len(kept)))


def _without_rebased_terms(
    solution: Regression, design: Design, values: list[Value], members: Any, kept: np.ndarray
) -> Regression:
    """Where a member lacks a base level, omitting a column would give others a new meaning."""
    lacks_base = np.zeros(members.shape[0], bool)
    for (i, has_contrasts), (matrix, _) in design.codings.items():
        value = values[i]
        used = design.variables[i].used
        if not has_contrasts or matrix is None or not isinstance(value, Categories):
            continue
        # A coding with no base level measures from all the levels together.
        is_base = ~matrix.any(axis=1)
        for level in np.array(used)[is_base if is_base.any() else slice(None)]:
            lacks_base |= members @ (kept & (value.factor.codes == level)) == 0
    return with_terms_judged(solution, np.ones(len(design.names) + 1, bool), lacks_base)


def _column(option: Any, table: Table) -> Any:
    return table.series(option).to_native() if isinstance(option, str) else option


def _names(option: Any, table: Table) -> list[str]:
    """The columns that an option names. A list as long as the data is taken for labels."""
    if isinstance(option, str):
        return [option]
    is_text = isinstance(option, list | tuple) and all(isinstance(name, str) for name in option)
    is_names = is_text and (len(option) != table.rows or set(option) <= table.names.keys())
    return list(option) if is_names else []


def _factors(option: Any, argument: str, table: Table) -> list[Factor]:
    named = {name: _column(name, table) for name in _names(option, table)}
    return read_factors(named or option, argument)


def _usable_rows(table: Table, weights: Any, factors: list[Factor]) -> np.ndarray:
    """Those with a weight and all their labels. `open_problem` refuses any of the wrong length."""
    columns = [factor.codes >= 0 for factor in factors]
    if weights is not None:
        refuse_tracked(weights, "weights", "lm")
        values = to_numpy(in_memory(as_columns(read(weights, "weights"), True)).values)
        columns.append(abs(values[..., 0]) > 0)
    usable = [np.ones(table.rows, bool), *(c for c in columns if c.shape == (table.rows,))]
    return np.asarray(np.all(usable, axis=0))
