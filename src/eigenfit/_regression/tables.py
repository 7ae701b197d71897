"""A regression as a table and as a summary. These take a single `OLSResult` of NumPy arrays."""

from itertools import compress
from typing import Any

import numpy as np

from .._input.frames import listing
from .._report import Report
from .._result import variable_names


def table_columns(fit: Any, level: float) -> tuple[dict[str, list[Any]], dict[str, np.ndarray]]:
    """The labels of the rows, and the columns of numbers."""
    p, m = fit._plane.coef.shape
    order = [p] * fit.has_intercept + list(range(p))
    names = [*variable_names(fit.labels, p), "intercept"]
    keys = {"term": [names[j] for j in order] * m}
    if not fit._one_response:
        responses = fit.labels.responses or [f"y{i}" for i in range(m)]
        keys = {"response": [name for name in responses for _ in order], **keys}
    columns = {"coef": fit._terms}
    if fit.cov_type is not None:
        with fit._backend.scope():
            inference = fit._inference
            columns |= {"stderr": inference.stderr, "tvalue": inference.t, "pvalue": inference.p}
            columns["ci_low"], columns["ci_high"] = inference.bounds(level)
    return keys, {name: values[order].T.ravel() for name, values in columns.items()}


def _missing_errors(fit: Any) -> list[str]:
    """Which terms have no standard error, and why."""
    names = [*variable_names(fit.labels, len(fit.x_mean)), *["intercept"] * fit.has_intercept]
    reasons = {"constant or a combination of other columns": ~fit.identified}
    if fit.decided is not None:
        unit, decided = "row" if fit.n_clusters is None else "cluster", fit.decided & fit.identified
        reasons[f"cannot be estimated once a single {unit} is left out"] = decided
    terms = {why: list(compress(names, flags)) for why, flags in reasons.items()}
    return [f"No standard error for {listing(t)}: {why}" for why, t in terms.items() if t]


def _notes(fit: Any, level: float) -> list[str]:
    r2 = f"{'' if fit.has_constant else 'Uncentred '}R²"
    size = f"{fit.n_samples} rows, {fit.n_dropped} dropped; rank {fit.rank} of {len(fit.x_mean)}"
    notes = [f"{size}; condition number {fit.condition:.3g}; solver {fit.solver}"]
    if fit.cov_type is None:
        return [f"{r2} {fit.r2:.4f}", *notes] if fit._one_response else notes
    clusters = "" if fit.n_clusters is None else f" ({fit.n_clusters} clusters)"
    model_df, df = (f"{value[0, 0]:.0f}" for value in fit._inference.df[-2:])
    notes.append(f"Standard errors: {fit.cov_type}{clusters}; {100 * level:g}% limits from t({df})")
    notes += _missing_errors(fit)
    if not fit._one_response:
        return notes
    return [
        f"{r2} {fit.r2:.4f}, adjusted {fit.adjusted_r2:.4f}; sigma {fit.sigma:.6g}",
        f"F({model_df}, {df}) = {fit.fvalue:.6g}, p = {fit.f_pvalue:.3g}; "
        f"AIC {fit.aic:.6g}, BIC {fit.bic:.6g}",
        *notes,
    ]


def regression_report(fit: Any, level: float) -> Report:
    keys, columns = table_columns(fit, level)
    title = "Ridge regression" if fit.cov_type is None else "Least squares"
    if fit._one_response and fit.labels.responses:
        title += f" for {fit.labels.responses[0]}"
    cells: list[Any] = [*(list(map(str, labels)) for labels in keys.values()), *columns.values()]
    return Report.of(title, _notes(fit, level), [*keys, *columns], cells)
