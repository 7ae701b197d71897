"""A regression of NumPy arrays as a summary: its table, its statistics, and why any is missing."""

from collections.abc import Iterator
from itertools import compress
from typing import Any

import numpy as np

from eigenfit._core.lstsq.precondition import SOLVER_NAMES
from eigenfit._data.frames import listing
from eigenfit._data.levels import Levels
from eigenfit._engine.backend import Array
from eigenfit._models.report import Report, p_statement

from . import inference
from .solution import Regression
from .tables import table_columns


def regression_report(solution: Regression, level: float) -> Report:
    about = solution.about
    title = "Ridge regression" if about.cov_type is None else "Least squares"
    if about.design is not None:
        title += f": {about.design.formula}"
    elif about.one_response and about.labels.responses:
        title += f" for {about.labels.responses[0]}"

    keys, columns = table_columns(solution, level)
    cells: list[Any] = [*(list(map(str, labels)) for labels in keys.values()), *columns.values()]
    if about.grouping is None and not solution.ok:
        note = f"No fit: its {solution.fit.n_samples} rows are too few, or give no accurate answer"
        return Report.of(title, [note], [*keys, *columns], cells)
    with solution._backend.scope():
        if about.grouping is None:
            notes = [*_notes(solution, level)]
        else:
            notes = [*_group_notes(solution, about.grouping, level)]
        notes += [*_other_gaps(solution), *_prior_notes(solution)]
    return Report.of(title, notes, [*keys, *columns], cells)


def number(matrix: Array) -> Any:
    """The only entry."""
    return np.asarray(matrix).flat[0]


def _clusters(solution: Regression) -> Array | None:
    return None if solution.robust is None else solution.robust.n_clusters


def errors_name(solution: Regression) -> str:
    """The kind of standard errors of one problem, with its counts."""
    cov_type = str(solution.about.cov_type)
    if (robust := solution.robust) is None:
        return cov_type
    clusters = None if robust.n_clusters is None else number(robust.n_clusters)
    if cov_type == "cluster":
        ways = solution.about.cluster_ways
        return f"cluster ({f'{ways} ways, at least ' * (ways > 1)}{clusters} clusters)"
    if robust.lags is None:
        return cov_type
    if clusters is not None and clusters < solution.fit.n_samples:
        return f"hac (Driscoll–Kraay, {number(robust.lags)} lags, {clusters} times)"
    return f"hac ({number(robust.lags)} lags)"


def _notes(solution: Regression, level: float) -> Iterator[str]:
    """For one problem."""
    fit = solution.fit
    about = solution.about
    r2 = f"{'' if number(fit.has_constant) else 'Uncentred '}R² {number(fit.r2):.4f}"
    if about.cov_type is None:
        yield from [r2] * about.one_response
        yield _size_note(solution)
        return

    df = inference.freedom(solution)
    digits = 0 if solution.prior is None else 1
    model_df, test_df = (f"{number(value):.{digits}f}" for value in (df.model, df.test))
    if about.one_response:
        adjusted = number(inference.adjusted_r2(solution))
        yield f"{r2}, adjusted {adjusted:.4f}; sigma {number(inference.sigma(solution)):.6g}"
        f = number(inference.f_values(solution))
        p = number(inference.f_p_values(solution))
        aic = number(inference.deviance(solution, 2.0))
        bic = number(inference.deviance(solution, np.log(number(solution.n))))
        yield f"F({model_df}, {test_df}) = {f:.6g}, {p_statement(p)}; AIC {aic:.6g}, BIC {bic:.6g}"
    yield _size_note(solution)
    yield from _absorbed_notes(solution)
    yield f"Standard errors: {errors_name(solution)}; {100 * level:g}% limits from t({test_df})"
    yield from _missing_errors(solution)


def _size_note(solution: Regression) -> str:
    fit = solution.fit
    rows = f"{fit.n_samples} rows, {fit.n_dropped} dropped"
    rank = f"rank {number(fit.rank)} of {solution._n_predictors}"
    condition = f"condition number {number(inference.condition(solution)):.3g}"
    return f"{rows}; {rank}; {condition}; solver {SOLVER_NAMES[number(fit.solver)]}"


def _absorbed_notes(solution: Regression) -> Iterator[str]:
    if (absorbed := solution.absorbed) is None:
        return
    within = f"; within R² {number(absorbed.r2):.4f}" if solution.about.one_response else ""
    counts = f"{absorbed.n_parameters} parameters, {absorbed.n_singletons} singletons dropped"
    yield f"Absorbed {', '.join(absorbed.titles)}: {counts}{within}"
    if absorbed.is_bound:
        yield "That count is an upper bound: some levels may be redundant, and the tests cautious"


def _unit(solution: Regression) -> str:
    """What has a score of its own in the fit's robust errors."""
    if _clusters(solution) is None:
        return "row"
    return "time" if solution.about.cov_type == "hac" else "cluster"


def _without_errors(solution: Regression) -> tuple[np.ndarray, np.ndarray]:
    """For each term: whether it is not identified, and if it is, whether one unit decides it."""
    identified = np.asarray(solution.fit.identified)[..., 0, :]
    decided = False if solution.robust is None else np.asarray(solution.robust.decided)[..., 0]
    return ~identified, identified & decided


def _missing_errors(solution: Regression) -> Iterator[str]:
    """Which terms have no standard error, and why."""
    about = solution.about
    unidentified, decided = _without_errors(solution)
    reasons = {
        "constant or a combination of other columns": unidentified,
        f"cannot be estimated once a single {_unit(solution)} is left out": decided,
    }
    if solution.robust is not None and about.cluster_ways > 1 and about.one_response:
        is_nan = np.isnan(np.asarray(solution.robust.stderr)[:, 0])
        negative = is_nan & ~(unidentified | decided) & (solution.df_resid > 0)
        reasons["the multiway variance is negative, which few clusters can cause"] = negative
    names = [*solution._variable_names, *["intercept"] * about.intercept]
    for why, flags in reasons.items():
        if terms := list(compress(names, flags)):
            yield f"No standard error for {listing(terms)}: {why}"


def _group_notes(solution: Regression, grouping: Levels, level: float) -> Iterator[str]:
    about = solution.about
    ok = solution.ok
    rows = solution.fit.n_samples
    if grouping.names == ("response",):
        yield f"{ok.size} responses, each on {rows.min()} to {rows.max()} rows"
    else:
        dropped = solution.fit.n_dropped.sum() + about.n_unlabelled
        yield f"{ok.size} groups; {rows.sum()} rows, {dropped} dropped"
    if about.cov_type is not None:
        yield f"Standard errors: {about.cov_type}; {100 * level:g}% limits from t"
    is_short = solution.fit.n_samples < solution._n_predictors + about.intercept
    if failed := list(compress(grouping.keys(), ~ok & is_short)):
        yield f"Too few rows in {listing(failed)}"
    if failed := list(compress(grouping.keys(), ~ok & ~is_short)):
        yield f"No accurate fit in {listing(failed)}"

    used = slice(None if about.intercept else -1)
    reasons = ("is constant or a combination of others", "rests on a single row or cluster")
    for why, flags in zip(reasons, _without_errors(solution), strict=True):
        if members := list(compress(grouping.keys(), flags[:, used].any(axis=1) & ok)):
            yield f"No standard error where a term {why}: in {listing(members)}"


def _where(solution: Regression, reason: str, flags: Any, of_responses: bool = False) -> list[str]:
    """The note, with the groups or responses that it is about; or nothing if it is about none."""
    flags = np.asarray(flags)
    where = ""
    if (grouping := solution.about.grouping) is not None:
        flags = flags.reshape(solution.ok.size, -1).any(axis=1) & solution.ok
        where = f", in {listing([*compress(grouping.keys(), flags)])}"
    elif of_responses and not solution.about.one_response:
        where = f", for {listing([*compress(solution._response_names, flags.ravel())])}"
    return [reason + where] * bool(flags.any())


def _other_gaps(solution: Regression) -> list[str]:
    """Why any other number in the summary is NaN."""
    fit = solution.fit
    is_single = solution.about.grouping is None
    notes = _where(
        solution, "The response is constant, and so has no R² or F", fit.y_rms == 0, True
    )
    if solution.about.cov_type is None:
        is_wide = is_single and bool(fit.n_samples < solution._n_predictors)
        is_wide = is_wide or solution.wide_ridge is not None
        return notes + ["A wide or large sparse ridge fit has no condition number"] * is_wide

    is_own = solution.prior is None
    is_spent = np.asarray(solution.df_resid == 0)[..., None, None]
    reason = "No errors or tests where there are as many parameters as rows"
    notes += _where(solution, reason, is_spent & is_own)
    if (clusters := _clusters(solution)) is not None:
        reason = f"No errors or tests where there is only one {_unit(solution)}"
        notes += _where(solution, reason, clusters == 1)
    is_exact = (fit.residual_rms == 0) & ~is_spent & is_own
    notes += _where(solution, "The fit is exact, so a coefficient of zero has no t", is_exact, True)

    shows_f = is_single and solution.about.one_response
    if notes or not shows_f or not np.isnan(number(inference.f_values(solution))):
        return notes
    if number(inference.freedom(solution).model) == 0:
        return ["No F: there is no term to test"]
    return ["No F: a term has no robust error, or clusters are too few"]


def _prior_notes(solution: Regression) -> Iterator[str]:
    if solution.prior is not None and (solution.about.one_response or not solution.ok.ndim):
        df, sigma, _ = np.asarray(solution.prior).reshape(-1, 3)[0]
        yield f"Moderated towards a variance of {sigma * sigma:.6g}, on {df:.4g} degrees of freedom"
