"""`lm`: a regression from a formula and a frame."""

from dataclasses import replace
from typing import Any

import numpy as np

from .._backend import eager, refuse_tracked, to_numpy
from .._formula import coding
from .._formula.expression import Interpreter
from .._formula.table import Table
from .._formula.terms import parse
from .._input import open_problem
from .._input.arrays import as_columns, in_memory, read
from .._input.levels import Factor, read_factors
from .._input.options import check_choice
from .._sandwich.solve import CovType
from .assemble import warn_if_deficient
from .fit import MISSING, Missing, for_rows, read_errors, regress
from .per_response import PerResponseResult
from .result import OLSResult


@eager
def lm(
    formula: str,
    data: Any,
    *,
    weights: Any = None,
    clusters: Any = None,
    by: Any = None,
    cov_type: CovType | None = None,
    lags: int | None = None,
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
    weights : str or array, optional
        Relative precision of each row, or the name of the column that holds it.
    clusters : str, list of str, or labels, optional
        Rows that share a label may have correlated errors. Text names columns of `data`.
    by : str, list of str, or labels, optional
        Fits each group of rows on its own. Text names columns of `data`.
    cov_type : {"classical", "hc0", "hc1", "hc2", "hc3", "cluster", "hac"}, optional
        The kind of standard errors: classical by default, or as `clusters` or `lags` imply.
        "hc0" to "hc3" allow for uneven scatter; "hc3" is the safest with few rows.
    lags : int, optional
        For Newey-West errors, "hac": over how many consecutive rows they may be correlated.
        By default 4 (n / 100)^(2/9), rounded down.
    missing : {"raise", "drop", "per_response"}
        What to do with rows that hold NaN or nulls. The last fits each response on its own
        complete rows, and gives a `PerResponseResult` if y has a column for each.
    backend : {"numpy", "cupy", "jax", "torch"}, optional
        Where to work. By default, where the data is.

    Returns
    -------
    OLSResult
        As from `ols`, with the formula's names. It codes new rows as it did the fitted ones.

    Notes
    -----
    formulaic parses the formula, which is checked against a fixed list of functions. The columns
    that it makes go to the solver of `ols`.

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
    kind, table = read_errors(cov_type, clusters, lags), Table(data, "data")
    reserved = [name for option in (weights, clusters, by) for name in _names(option, table)]
    terms = parse(formula, [*table.names], reserved)
    if not (terms.terms or terms.intercept):
        raise ValueError(
            f"The formula {formula!r} has nothing to fit. Add a term or the intercept."
        )
    weight_name = weights if isinstance(weights, str) else None
    weights = weights if weight_name is None else table.series(weight_name).to_native()
    ways, groups = _factors(clusters, "clusters", table), _factors(by, "by", table)

    # Levels, means and knots are learnt from the rows that will be fitted.
    absorbing = Interpreter(table, {}, np.ones(table.rows, bool))
    effects = coding.absorbed_factors(terms.absorbed, absorbing)
    kept = _usable_rows(table, weights, [*ways, *groups, *effects] * (missing != "raise"))
    design, values, sample = coding.learn(formula, terms, table, kept, missing, weight_name)
    design.learnt.update(absorbing.state)

    m, dtype = len(design.responses), coding.float_type(design, table)
    x = coding.predictors(design, table, values[m:], dtype)
    x = x._replace(eps=coding.column_rounding(design, table, sample))
    y = coding.responses(design, table, values[:m], dtype)
    if not design.names:
        x = x._replace(values=np.zeros((table.rows, 1), dtype))
    per_row = {"weights": weights, "clusters": ways or None, "factors": effects + groups}
    problem = open_problem(x, y, **per_row, missing=for_rows(missing), backend=backend)
    result = regress(problem, design.intercept, 0.0, kind, effects, groups, missing)
    if isinstance(result, PerResponseResult):
        return warn_if_deficient(replace(result, fits=replace(result.fits, design=design)))
    return warn_if_deficient(replace(result, design=design))


def _names(option: Any, table: Table) -> list[str]:
    """The columns that an option names. A list as long as the data is taken for labels."""
    if isinstance(option, str):
        return [option]
    is_text = isinstance(option, list | tuple) and all(isinstance(name, str) for name in option)
    is_names = is_text and (len(option) != table.rows or set(option) <= table.names.keys())
    return list(option) if is_names else []


def _factors(option: Any, argument: str, table: Table) -> list[Factor]:
    named = [table.factor(name)._replace(argument=argument) for name in _names(option, table)]
    return named or read_factors(option, argument)


def _usable_rows(table: Table, weights: Any, factors: list[Factor]) -> np.ndarray:
    """Those with a weight and all their labels. `open_problem` refuses any of the wrong length."""
    columns = [factor.codes >= 0 for factor in factors]
    if weights is not None:
        refuse_tracked(weights, "weights", "lm")
        values = to_numpy(in_memory(as_columns(read(weights, "weights"), True)).values)
        columns.append(abs(values[..., 0]) > 0)
    usable = [np.ones(table.rows, bool), *(c for c in columns if c.shape == (table.rows,))]
    return np.asarray(np.all(usable, axis=0))
