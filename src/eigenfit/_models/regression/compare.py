"""`compare`: several fits side by side."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from eigenfit._data.frames import listing
from eigenfit._data.options import check_count
from eigenfit._models.report import Report

from .hypothesis import columns_by_name
from .result import OLSResult
from .solution import Regression
from .summary import errors_name, number
from .tables import column_keys, table_columns

# More digits than a float holds would be noise.
MAX_DIGITS = 17


def compare(
    fits: Mapping[Any, OLSResult] | Sequence[OLSResult],
    *,
    digits: int = 4,
    keep: Any = None,
    drop: Any = None,
    rename: Mapping[Any, Any] | None = None,
) -> Report:
    """A table with a column for each fit: its coefficients, their standard errors, n and R².

    Parameters
    ----------
    fits : dict or list of results from `ols` or `lm`
        The keys head the columns. Terms are matched by name.
    digits : int
        Significant digits.
    keep, drop : str or list of str, optional
        The coefficients to show, in that order, or to leave out. A formula's term stands for all
        its columns.
    rename : dict, optional
        What to call some coefficients. Those of different fits that get one name share a row.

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
        raise ValueError("compare shows one response of each fit. Pick it, as in fit[response].")

    def shown(value: float) -> str:
        return f"{value:#.{digits}g}".rstrip(".")

    cells = [_terms(model, shown) for model in models]
    rows: list[list[str]] = []
    terms = [term for column in cells for term in column]
    terms = terms if keep is None else _named(models, keep, "keep")
    dropped = set(_named(models, [] if drop is None else drop, "drop"))
    titles = _titles(models, rename or {})
    # Terms that are given one name share a row.
    merged = {term: frozenset([title]) for term, title in titles.items()}
    cells = [_merged(column, merged) for column in cells]
    titles = {merged[term]: title for term, title in titles.items()}
    for term in dict.fromkeys(merged.get(term, term) for term in terms if term not in dropped):
        names, coef, stderr = zip(*(column.get(term, ("",) * 3) for column in cells), strict=True)
        rows += [[titles.get(term, next(filter(None, names), "")), *coef], ["", *stderr]]
    statistics = [_statistics(model, shown) for model in models]
    footer = ([name, *(own[name] for own in statistics)] for name in statistics[0])
    rows += [row for row in footer if any(row[1:])]
    header = ["", *map(str, fits)]
    notes = ["Standard errors are in parentheses."]
    return Report.of("Models", notes, header, [*zip(*rows, strict=True)], whole=True)


def _identities(model: Regression) -> list[Any]:
    """What identifies each slope across fits, and last the intercept."""
    return [*(column_keys(model) or [frozenset([name]) for name in model._variable_names]), None]


def _named(models: list[Regression], names: Any, argument: str) -> list[Any]:
    """The coefficients of any of the fits that go by these names."""
    known = [(model, columns_by_name(model), _identities(model)) for model in models]
    found = []
    for name in names if isinstance(names, Iterable) and not isinstance(names, str) else [names]:
        own = [
            identities[j]
            for model, columns, identities in known
            for j in columns.get(model._as_shown(str(name)), ())
        ]
        if not own:
            every = dict.fromkeys(name for model in models for name in model._variable_names)
            raise ValueError(
                f"{argument} names {name!r}, which no fit has. They have {listing([*every])}."
            )
        found += own
    return found


def _titles(models: list[Regression], rename: Mapping[Any, Any]) -> dict[Any, str]:
    titles = {}
    for name, title in rename.items():
        term, *others = set(_named(models, [name], "rename"))
        if others:
            raise ValueError(f"rename names {name!r}, which has several columns. Name each one.")
        titles[term] = str(title)
    return titles


def _merged(cells: dict[Any, Any], keys: dict[Any, Any]) -> dict[Any, Any]:
    merged = {keys.get(term, term): cell for term, cell in cells.items()}
    if len(merged) < len(cells):
        raise ValueError("rename gives two terms of one fit the same name. Give each its own.")
    return merged


def _terms(model: Regression, shown: Callable[[float], str]) -> dict[Any, tuple[str, str, str]]:
    """Each term's name, coefficient and error, by what identifies it across fits."""
    keys, columns = table_columns(model, 0.95)
    has_intercept = model.about.intercept
    names = [*map(str, keys["term"])]
    own = _identities(model)[:-1]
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
