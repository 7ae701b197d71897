"""A regression as a table and as a summary. These take an `OLSResult` of NumPy arrays."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from eigenfit._data.frames import listing
from eigenfit._models.report import Report
from eigenfit._models.result import member_keys, variable_names

from .moderation import adjusted_in_family, has_family


def response_names(fit: Any) -> Sequence[Any]:
    return fit.labels.responses or [f"y{i}" for i in range(fit._plane.coef.shape[-1])]


def term_names(fit: Any) -> list[Any]:
    """The intercept's, and then the variables'."""
    names = variable_names(fit.labels, fit.x_mean.shape[-1])
    return ["(intercept)" if "intercept" in names else "intercept", *names]


def column_keys(fit: Any) -> list[Any] | None:
    """What makes columns of two fits the same, if they have names: `a:b` is also `b:a`."""
    if fit.design is not None:
        return [*map(frozenset, fit.design.name_parts)]
    return fit.labels.variables and [frozenset([name]) for name in fit.labels.variables]


def row_keys(fit: Any, terms: Sequence[Any]) -> dict[str, np.ndarray]:
    """The labels for a row for each member of the batch, response and term, in that order."""
    members = member_keys(fit.ok.shape)
    if getattr(fit, "grouping", None) is not None:
        taken = ["term", *["response"] * (not fit._one_response)]
        titles = (title + "_" * (title in taken) for title in fit.grouping.titles("group"))
        members = dict(zip(titles, fit.grouping.columns, strict=True))
    responses = np.array(response_names(fit), object)
    keys = {title: labels.repeat(len(responses) * len(terms)) for title, labels in members.items()}
    if not fit._one_response:
        keys["response"] = np.tile(responses.repeat(len(terms)), fit.ok.size)
    return keys | {"term": np.tile(np.array(terms, object), fit.ok.size * len(responses))}


def table_columns(fit: Any, level: float) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The labels of the rows, and the columns of numbers."""
    p = fit.x_mean.shape[-1]
    order = [p] * fit.has_intercept + list(range(p))
    keys = row_keys(fit, term_names(fit)[not fit.has_intercept :])
    columns = {"coef": fit._estimates}
    if fit.cov_type is not None:
        with fit._backend.scope():
            inference = fit._inference
            columns |= {"stderr": inference.stderr, "tvalue": inference.t, "pvalue": inference.p}
            columns["ci_low"], columns["ci_high"] = inference.bounds(level)
    return keys, {name: values[..., order, :].mT.ravel() for name, values in columns.items()}


def one_term(
    fit: Any, level: float, term: Any
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """A table's rows for one term, by significance."""
    keys, columns = table_columns(fit, level)
    if not len(rows := np.flatnonzero(keys["term"] == term)):
        known = listing([*dict.fromkeys(keys["term"])])
        raise ValueError(f"term={term!r} is unknown. The fit has {known}.")
    keys = {key: labels[rows] for key, labels in keys.items() if key != "term" or len(keys) == 1}
    columns = {name: values[rows] for name, values in columns.items()}
    if "pvalue" not in columns:
        return keys, columns
    pvalues: Any = columns["pvalue"].reshape(fit.ok.size, -1)
    if has_family(pvalues, is_grouped := fit.grouping is not None):
        columns["adjusted_pvalue"] = np.asarray(adjusted_in_family(pvalues, is_grouped)).ravel()
    # The least p-values may all round to zero.
    order = np.lexsort((-abs(columns["tvalue"]), columns["pvalue"]))
    return {k: v[order] for k, v in keys.items()}, {k: v[order] for k, v in columns.items()}


def _prior_notes(fit: Any) -> list[str]:
    if fit.prior is None or (fit.ok.ndim and not fit._one_response):
        return []
    df, sigma, _ = fit.prior.reshape(-1, 3)[0]
    return [f"Moderated towards a variance of {sigma * sigma:.6g}, on {df:.4g} degrees of freedom"]


def _unit(fit: Any) -> str:
    """What has a score of its own in the fit's robust errors."""
    return "row" if fit.n_clusters is None else "time" if fit.cov_type == "hac" else "cluster"


def _missing_errors(fit: Any) -> list[str]:
    """Which terms have no standard error, and why."""
    names = [*variable_names(fit.labels, len(fit.x_mean)), *["intercept"] * fit.has_intercept]
    reasons = {"constant or a combination of other columns": ~fit.identified}
    if fit.decided is not None:
        decided = fit.decided & fit.identified
        reasons[f"cannot be estimated once a single {_unit(fit)} is left out"] = decided
    if fit.cluster_ways > 1 and fit._one_response:
        explained = np.any([*reasons.values()], axis=0)
        negative = np.isnan(fit.robust_stderr[:, 0]) & ~explained & (fit.df_resid > 0)
        reasons["the multiway variance is negative, which few clusters can cause"] = negative
    terms = {why: list(compress(names, flags)) for why, flags in reasons.items()}
    return [f"No standard error for {listing(t)}: {why}" for why, t in terms.items() if t]


def _other_gaps(fit: Any) -> list[str]:
    """Why any other number in the summary is NaN, and for which responses or groups."""

    def note(reason: str, flags: Any, of_responses: bool = False) -> list[str]:
        flags, where = np.asarray(flags), ""
        if fit.ok.ndim:
            members = flags.reshape(fit.ok.size, -1).any(axis=1) & fit.ok
            flags, where = members, f", in {listing([*compress(fit.grouping.keys(), members)])}"
        elif of_responses and not fit._one_response:
            where = f", for {listing([*compress(response_names(fit), flags)])}"
        return [reason + where] * bool(flags.any())

    notes = note("The response is constant, and so has no R² or F", fit.y_rms == 0, True)
    if fit.cov_type is None:
        is_large = not (fit.ok.ndim or fit.whitener.size)
        return notes + ["A large, wide ridge fit keeps no condition number"] * is_large
    spent = (fit.df_resid == 0) & (fit.prior is None)
    notes += note("No errors or tests where there are as many parameters as rows", spent)
    if fit.n_clusters is not None:
        notes += note(
            f"No errors or tests where there is only one {_unit(fit)}", fit.n_clusters == 1
        )
    exact = ((fit.residual_rms == 0).T & ~spent).T & (fit.prior is None)
    notes += note("The fit is exact, so a coefficient of zero has no t", exact, True)
    if notes or fit.ok.ndim or not fit._one_response or not np.isnan(fit.fvalue):
        return notes
    if fit._inference.df.model == 0:
        return ["No F: there is no term to test"]
    return ["No F: a term has no robust error, or clusters are too few"]


def errors_name(fit: Any) -> str:
    """The kind of standard errors of one problem, with its counts."""
    if fit.cov_type == "hac" and fit.n_clusters is not None and fit.n_clusters < fit.n_samples:
        return f"hac (Driscoll–Kraay, {fit.lags} lags, {fit.n_clusters} times)"
    if fit.cov_type == "cluster":
        ways = f"{fit.cluster_ways} ways, at least " * (fit.cluster_ways > 1)
        return f"cluster ({ways}{fit.n_clusters} clusters)"
    return str(fit.cov_type) + ("" if fit.lags is None else f" ({fit.lags} lags)")


def _absorbed_notes(fit: Any) -> list[str]:
    if (absorbed := fit.absorbed) is None:
        return []
    within = f"; within R² {absorbed.r2:.4f}" if fit._one_response else ""
    counts = f"{absorbed.n_parameters} parameters, {absorbed.n_singletons} singletons dropped"
    bound = "That count is an upper bound: some levels may be redundant, and the tests cautious"
    return [
        f"Absorbed {', '.join(absorbed.titles)}: {counts}{within}",
        *[bound] * absorbed.is_bound,
    ]


def _group_notes(fit: Any, level: float) -> list[str]:
    dropped = fit.n_dropped.sum() + fit.n_unlabelled
    size = f"{fit.ok.size} groups; {fit.n_samples.sum()} rows, {dropped} dropped"
    if fit.grouping.names == ("response",):
        size = (
            f"{fit.ok.size} responses, each on {fit.n_samples.min()} to {fit.n_samples.max()} rows"
        )
    errors = f"Standard errors: {fit.cov_type}; {100 * level:g}% limits from t"
    failed = list(compress(fit.grouping.keys(), ~fit.ok))
    notes = [size, errors if fit.cov_type else "", failed and f"Too few rows in {listing(failed)}"]
    used = slice(None if fit.has_intercept else -1)
    unknown = {"is constant or a combination of others": ~fit.identified}
    if fit.decided is not None:
        unknown["rests on a single row or cluster"] = fit.decided & fit.identified
    for why, flags in unknown.items():
        if members := list(compress(fit.grouping.keys(), flags[:, used].any(axis=1) & fit.ok)):
            notes.append(f"No standard error where a term {why}: in {listing(members)}")
    return [note for note in notes if note]


def _notes(fit: Any, level: float) -> list[str]:
    r2 = f"{'' if fit.has_constant else 'Uncentred '}R²"
    size = f"{fit.n_samples} rows, {fit.n_dropped} dropped; rank {fit.rank} of {len(fit.x_mean)}"
    notes = [f"{size}; condition number {fit.condition:.3g}; solver {fit.solver}"]
    notes += _absorbed_notes(fit)
    if fit.cov_type is None:
        return [f"{r2} {fit.r2:.4f}", *notes] if fit._one_response else notes
    model_df, df = (
        f"{value[0, 0]:.{0 if fit.prior is None else 1}f}" for value in fit._inference.df[-2:]
    )
    notes.append(f"Standard errors: {errors_name(fit)}; {100 * level:g}% limits from t({df})")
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
    if fit.formula is not None:
        title += f": {fit.formula}"
    elif fit._one_response and fit.labels.responses:
        title += f" for {fit.labels.responses[0]}"
    cells: list[Any] = [*(list(map(str, labels)) for labels in keys.values()), *columns.values()]
    notes = _notes(fit, level) if fit.grouping is None else _group_notes(fit, level)
    return Report.of(title, notes + _other_gaps(fit) + _prior_notes(fit), [*keys, *columns], cells)
