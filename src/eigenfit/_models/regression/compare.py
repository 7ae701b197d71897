"""`compare`: several fits side by side."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from eigenfit._data.options import check_count
from eigenfit._models.report import Report

from .result import OLSResult
from .solution import Regression
from .summary import errors_name, number
from .tables import column_keys, table_columns

# More digits than a float holds would be noise.
MAX_DIGITS = 17


def compare(fits: Mapping[Any, OLSResult] | Sequence[OLSResult], *, digits: int = 4) -> Report:
    """A table with a column for each fit: its coefficients, their standard errors, n and R².

    Parameters
    ----------
    fits : dict or list of results from `ols` or `lm`
        The keys head the columns. Terms are matched by name.
    digits : int
        Significant digits.

    Returns
    -------
    text
        A notebook shows it as HTML, and it has `to_html`, `to_markdown` and `to_latex`.

    Notes
    -----
    It sets the fits side by side and tests nothing. For a test between them, see `anova`.

    Examples
    --------
    >>> import eigenfit as ef
    >>> data = {"x": [0, 1, 2, 3], "y": [0.1, 0.9, 4.2, 8.8]}
    >>> table = compare({"line": ef.lm("y ~ x", data), "curve": ef.lm("y ~ x + I(x^2)", data)})
    >>> print(table.to_markdown().splitlines()[0])
    |  | line | curve |
    """
    digits = check_count("digits", digits, 1, MAX_DIGITS)
    if isinstance(fits, Sequence):
        fits = {f"({i})": fit for i, fit in enumerate(fits, start=1)}
    if not (
        isinstance(fits, Mapping) and fits and all(isinstance(f, OLSResult) for f in fits.values())
    ):
        raise TypeError(
            'compare takes fits of one response from ols or lm, as in compare({"a": a, "b": b}).'
        )
    models = [fit._single("compare")._solution for fit in fits.values()]
    if any(model._n_responses > 1 for model in models):
        raise ValueError("compare shows one response of each fit. Fit the one to show on its own.")

    def shown(value: float) -> str:
        return f"{value:#.{digits}g}".rstrip(".")

    cells = [_terms(model, shown) for model in models]
    rows: list[list[str]] = []
    for term in dict.fromkeys(term for column in cells for term in column):
        names, coef, stderr = zip(*(column.get(term, ("",) * 3) for column in cells), strict=True)
        rows += [[next(filter(None, names), ""), *coef], ["", *stderr]]
    statistics = [_statistics(model, shown) for model in models]
    footer = ([name, *(own[name] for own in statistics)] for name in statistics[0])
    rows += [row for row in footer if any(row[1:])]
    header = ["", *map(str, fits)]
    notes = ["Standard errors are in parentheses."]
    return Report.of("Models", notes, header, [*zip(*rows, strict=True)], whole=True)


def _terms(model: Regression, shown: Callable[[float], str]) -> dict[Any, tuple[str, str, str]]:
    """Each term's name, coefficient and error, by what identifies it across fits."""
    keys, columns = table_columns(model, 0.95)
    has_intercept = model.about.intercept
    names = [*map(str, keys["term"])]
    own = column_keys(model) or [frozenset([name]) for name in names[has_intercept:]]
    errors = [f"({shown(error)})" for error in columns.get("stderr", ())] or [""] * len(names)
    cells = zip(names, map(shown, columns["coef"]), errors, strict=True)
    return dict(zip([None] * has_intercept + own, cells, strict=True))


def _statistics(model: Regression, shown: Callable[[float], str]) -> dict[str, str]:
    absorbed = model.absorbed
    fit = model.fit
    return {
        "response": str(model._response_names[0]) if model.labels.responses else "",
        "absorbed": "" if absorbed is None else ", ".join(absorbed.titles),
        "errors": "" if model.about.cov_type is None else errors_name(model),
        "n": str(fit.n_samples),
        "R²": shown(number(fit.r2)) + " (uncentred)" * (not number(fit.has_constant)),
        "within R²": "" if absorbed is None else shown(number(absorbed.r2)),
    }
