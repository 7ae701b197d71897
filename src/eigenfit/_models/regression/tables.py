"""A regression of NumPy arrays as the columns of a table."""

from typing import Any, TypeAlias

import numpy as np

from eigenfit._data.frames import listing
from eigenfit._engine.backend import to_numpy

from . import inference
from .moderation import adjusted_in_family, has_family
from .solution import Regression

Columns: TypeAlias = dict[str, np.ndarray]


def column_keys(solution: Regression) -> list[Any] | None:
    """What makes columns of two fits the same, if they have names: `a:b` is also `b:a`."""
    if (design := solution.about.design) is not None:
        return [*map(frozenset, design.name_parts)]
    names = solution.labels.variables
    return None if names is None else [frozenset([name]) for name in names]


def table_columns(solution: Regression, level: float) -> tuple[Columns, Columns]:
    """The labels of the rows, and the columns of numbers."""
    p = solution._n_predictors
    has_intercept = solution.about.intercept
    order = [p] * has_intercept + list(range(p))
    keys = solution._row_keys(solution._term_names[not has_intercept :])
    columns = {"coef": solution.estimates}
    if solution.about.cov_type is not None:
        with solution._backend.scope():
            columns["stderr"] = inference.stderr(solution)
            columns["tvalue"] = inference.t_values(solution)
            columns["pvalue"] = inference.p_values(solution)
            columns["ci_low"], columns["ci_high"] = inference.bounds(solution, level)
    return keys, {
        name: to_numpy(values[..., order, :].mT).ravel() for name, values in columns.items()
    }


def one_term(solution: Regression, level: float, term: Any) -> tuple[Columns, Columns]:
    """A table's rows for one term, by significance."""
    keys, columns = table_columns(solution, level)
    if not len(rows := np.flatnonzero(keys["term"] == solution._as_shown(term))):
        known = listing([*dict.fromkeys(keys["term"])])
        raise ValueError(f"term={term!r} is unknown. The fit has {known}.")
    keys = {key: labels[rows] for key, labels in keys.items() if key != "term" or len(keys) == 1}
    columns = {name: values[rows] for name, values in columns.items()}
    if "pvalue" not in columns:
        return keys, columns
    pvalues: Any = columns["pvalue"].reshape(solution.ok.size, -1)
    is_grouped = solution.about.grouping is not None
    if has_family(pvalues, is_grouped):
        columns["adjusted_pvalue"] = np.asarray(adjusted_in_family(pvalues, is_grouped)).ravel()
    return by_significance(keys, columns)


def by_significance(keys: Columns, columns: Columns) -> tuple[Columns, Columns]:
    # The least p-values may all round to zero.
    order = np.lexsort((-abs(columns["tvalue"]), columns["pvalue"]))
    return {k: v[order] for k, v in keys.items()}, {k: v[order] for k, v in columns.items()}


def statistic_columns(solution: Regression) -> tuple[Columns, Columns]:
    """The same for a row for each member and response."""
    fit = solution.fit
    keys = solution._row_keys(["all"])
    del keys["term"]
    columns: dict[str, Any] = {"n": fit.n_samples, "r2": fit.r2[..., 0, :]}
    if solution.about.cov_type is not None:
        with solution._backend.scope():
            matrices = {
                "adjusted_r2": inference.adjusted_r2(solution),
                "sigma": inference.sigma(solution),
                "fvalue": inference.f_values(solution),
                "f_pvalue": inference.f_p_values(solution),
                "aic": inference.deviance(solution, 2.0),
                "bic": inference.deviance(solution, solution._backend.xp.log(solution.n)),
            }
        columns |= {name: matrix[..., 0, :] for name, matrix in matrices.items()}
        columns |= {"rank": fit.rank[..., 0, 0], "df_resid": solution.df_resid}
    for name in columns.keys() & {"n", "rank", "df_resid"}:
        columns[name] = np.asarray(columns[name])[..., None]
    shape = columns["r2"].shape
    keys = keys or {"response": np.array(solution._response_names, object)}
    return keys, {name: np.broadcast_to(values, shape).ravel() for name, values in columns.items()}
