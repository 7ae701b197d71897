"""From a formula and the rows to be fitted to a design."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain

import numpy as np

from eigenfit._data.codes import is_categorical
from eigenfit._data.coordinates import row_named
from eigenfit._data.diagnosis import DROP_REMEDY, RESPONSES_REMEDY
from eigenfit._data.frames import listing
from eigenfit._data.levels import Factor
from eigenfit._engine.backend import HOST, check_fits
from eigenfit._engine.sources.nesting import is_nested

from .coding import as_numbers, as_rows, sample_of
from .design import Design, Term, Variable
from .expression import (
    Interpreter,
    Value,
    bare_column,
    columns_in,
    columns_needed,
    is_declared_factor,
)
from .functions import MAX_COLUMNS, Basis
from .margins import products_of
from .syntax import label_of
from .table import Categories, Table
from .terms import Formula

# Matrices of the design's width squared that coding and solving hold at once.
SQUARE_COPIES = 5
GAP_CAUSES = (
    "A logarithm or root of a negative number may be why, a value outside the breaks of cut, or "
    "a gap that ifelse chose. "
)


def _gaps(value: Value) -> np.ndarray:
    if isinstance(value, Categories):
        return value.factor.codes < 0
    return np.asarray(np.isnan(as_rows(value)).any(axis=0))


def _refuse(table: Table, label: str, rows: np.ndarray, what: str, remedy: str) -> None:
    if count := np.count_nonzero(rows):
        raise ValueError(
            f"{label} has {count} {what} value{'s' * int(count > 1)}, the first in "
            f"{row_named(table.index, int(rows.argmax()))}. {remedy}"
        )


def _usable(
    table: Table, label: str, value: Value, kept: np.ndarray, drop: bool, remedy: str
) -> np.ndarray:
    """The `kept` rows that have this value."""
    gaps = _gaps(value) & kept
    if not drop:
        _refuse(table, label, gaps, "missing (NaN)", remedy)
    return np.asarray(kept & ~gaps)


def _variable(
    table: Table, text: str, value: Value, kept: np.ndarray, sample: np.ndarray
) -> Variable:
    label = label_of(text)
    if not isinstance(value, Categories):
        infinite = np.isinf(as_rows(value)).any(axis=0)
        remedy = "Remove or replace them; a logarithm of zero is a common cause."
        _refuse(table, label, infinite & kept, "infinite", remedy)
        names = list(value.names) if isinstance(value, Basis) else None
        return Variable(text, names, distinct=len(np.unique(as_rows(value)[0, sample])))
    value.check_not_numbers()
    codes = value.factor.codes
    levels = value.factor.levels
    keys = levels.keys()
    levels = type(levels)((label,), levels.columns)
    used = np.flatnonzero(np.bincount(codes if kept.all() else codes[kept])).tolist()
    if (order := value.order) is not None:
        order = [levels.places.get(key) for key in order]
        if unlisted := [keys[level] for level in used if level not in order]:
            raise ValueError(f"{label} does not list {listing(unlisted)}. Add them to levels.")
        used.sort(key=order.index)
    if len(used) < 2:
        raise ValueError(
            f"{label} is {keys[used[0]]!r} in every row that is used, so it explains nothing. "
            "Leave it out of the formula."
        )
    return Variable(text, None, levels, used, value.contrast, len(used))


def _complete_rows(
    formula: Formula, texts: list[str], table: Table, kept: np.ndarray, missing: str
) -> tuple[Interpreter, list[Value], np.ndarray]:
    """What the responses and the variables learn from the `kept` rows that have them all."""
    everything = [*formula.responses, *texts]
    m = len(formula.responses)
    drop = missing != "raise"
    # With per_response, a gap in one of several responses leaves its row to the others.
    shared = dict.fromkeys(texts if missing == "per_response" and m > 1 else everything)
    of_x = {name for text in texts for name in columns_in(text, table)}
    for name in dict.fromkeys(name for text in shared for name in columns_needed(text, table)):
        remedy = RESPONSES_REMEDY if m > 1 and name not in of_x else DROP_REMEDY
        kept = _usable(table, f"Column {name!r}", table.exact(name), kept, drop, remedy)
    for _ in range(2):
        if not kept.any():
            raise ValueError("data has no complete row of positive weight. Pass some.")
        interpreter = Interpreter(table, {}, kept)
        before = kept
        values = [*map(interpreter.variable, everything)]
        for expression, value in zip(everything, values, strict=True):
            if label_of(expression) not in table.read and expression in shared:
                kept = _usable(table, expression, value, kept, drop, GAP_CAUSES + DROP_REMEDY)
        if kept is before or np.array_equal(kept, before):
            break
    values[:m] = map(as_numbers, values[:m])
    return interpreter, values, kept


def _check_columns(columns: int, variables: list[Variable], rows: int) -> None:
    factors = [variable for variable in variables if variable.used]
    remedy = "Use fewer terms or smaller bases."
    if factors:
        largest = max(factors, key=lambda factor: factor.distinct)
        remedy = (
            f"{label_of(largest.expression)} has {largest.distinct:,} levels. Leave out a factor "
            'that only names the rows, and absorb one that has many levels, as in "y ~ x | factor".'
        )
    if columns > max(MAX_COLUMNS, rows // 2):
        raise ValueError(
            f"The formula makes at least {columns:,} columns, and the limit is {MAX_COLUMNS:,}, or "
            f"half the number of rows if that is more. {remedy}"
        )
    check_fits(
        HOST, SQUARE_COPIES * 8.0 * columns**2, f"A formula with {columns:,} columns", remedy
    )


def _absorber(
    effects: Sequence[Factor], values: Sequence[Value], kept: np.ndarray
) -> Callable[[frozenset[int]], bool]:
    """Says whether some variables are all constant within the levels of one absorbed factor."""

    @cache
    def is_within(variable: int, factor: int) -> bool:
        value = values[variable]
        _, codes, levels, _, _ = effects[factor]
        columns = [value.factor.codes] if isinstance(value, Categories) else as_rows(value)
        return all(is_nested(codes[kept], len(levels), column[kept]) for column in columns)

    return lambda variables: any(
        all(is_within(variable, factor) for variable in variables) for factor in range(len(effects))
    )


def _column_means(variables: list[Variable], table: Table, kept: np.ndarray) -> dict[str, float]:
    """Of the numbers that the variables read, other than as labels."""
    texts = (v.expression for v in variables if v.levels is None or not bare_column(v.expression))
    rows = slice(None) if kept.all() else kept
    means = {}
    for name in dict.fromkeys(name for text in texts for name in columns_in(text, table)):
        if isinstance(column := table.column(name), np.ndarray):
            values = column[rows]
            with np.errstate(all="ignore"):
                mean = float(values.sum() / len(values))
            if not math.isfinite(mean):
                values = values[np.isfinite(values)]
                mean = float(np.sum(values / len(values)))
            means[name] = mean
    return means


def learn(
    text: str,
    formula: Formula,
    table: Table,
    effects: Sequence[Factor],
    kept: np.ndarray,
    missing: str,
    weights: str | None,
) -> tuple[Design, list[Value], np.ndarray]:
    """The design, the values of its responses and variables, and the rows to fit.

    Levels, means and knots come from those rows: the ones that are `kept` and complete.
    """
    places = {text: i for i, text in enumerate(dict.fromkeys(chain(*formula.terms)))}
    interpreter, values, kept = _complete_rows(formula, [*places], table, kept, missing)
    m = len(formula.responses)
    sample = sample_of(kept)
    described = zip([*formula.responses, *places], values, strict=True)
    found = [_variable(table, *pair, kept, sample) for pair in described]
    responses = found[:m]
    variables = found[m:]
    terms = [[places[text] for text in term] for term in formula.terms]
    # Only an intercept can take the origin of large integers, and only in a term of their own.
    is_uncentred = not (formula.intercept or effects) and len(terms) > 1
    for variable in {i for term in terms if len(term) > 1 or is_uncentred for i in term}:
        interpreter.check_unrounded(variables[variable].expression, values[m + variable])

    # A design spans all the cells of each term, so the largest shows if it is worth coding.
    widths = [len(variable.used or variable.names or [0]) for variable in variables]
    cells = max((math.prod(widths[i] for i in term) for term in terms), default=1)
    _check_columns(cells - 1, variables, table.rows)
    is_factor = [variable.levels is not None for variable in variables]
    is_absorbed = _absorber(effects, values[m:], kept)
    coded, margins = products_of(terms, is_factor, formula.intercept, is_absorbed)
    columns = sum(math.prod(widths[i] - r for i, r in parts) for parts in chain(*coded))
    _check_columns(columns, variables, table.rows)

    design = Design(
        formula=text,
        responses=responses,
        variables=variables,
        terms=[*map(Term, terms, coded)],
        intercept=formula.intercept,
        absorbed=[*map(list, formula.absorbed)],
        learnt=interpreter.state,
        weights=weights,
        margins=margins,
        constants=sorted(table.constants),
        reads_decimals=table.reads_decimals,
        column_means=_column_means(variables, table, kept),
    )
    return design, values, kept


def check_absorbed(formula: Formula, effects: Sequence[Factor], table: Table) -> None:
    """A measurement after the bar would get an effect for each of its values."""
    for term, factor in zip(formula.absorbed, effects, strict=True):
        for text, labels in zip(term, factor.levels.columns, strict=True):
            if labels.dtype.kind != "f" or is_declared_factor(text) or not np.any(labels % 1):
                continue
            label = label_of(text)
            if label in table.names and is_categorical(table.series(label).to_native()):
                continue
            slopes = ":".join([*(f"C({other})" for other in term if other != text), text])
            raise ValueError(
                f"{label} comes after the bar, where each value is a level, but it has fractions "
                f"such as {labels[labels % 1 != 0][0]:g}. For its slope, write {slopes} before the "
                f"bar. If each value is a category, write C({text})."
            )
