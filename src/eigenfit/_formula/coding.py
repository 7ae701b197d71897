"""A frame's rows as the columns of a design: learning that design, and applying it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from .._backend import HOST, spans
from .._input.arrays import Argument
from .._input.coordinates import row_named
from .._input.diagnosis import DROP_REMEDY, RESPONSES_REMEDY
from .._input.frames import listing
from .._input.levels import Factor, crossed
from .._input.options import check_fits
from .design import Design, Term, Variable
from .expression import Interpreter, columns_in
from .functions import Basis
from .rounding import rounding_of, sample_of
from .table import Categories, Table
from .terms import Formula, blocks_of, label_of

# The design is filled this many values at a time, which stay in the cache.
TILE_VALUES = 2**19
# A larger design than this is never held whole: each pass makes it again, a slab at a time.
MAX_HELD_VALUES = 2**26
# Matrices of the design's width squared that coding and solving hold at once.
SQUARE_COPIES = 5

Value = np.ndarray | Basis | Categories


def _gaps(value: Value) -> np.ndarray:
    if isinstance(value, Categories):
        return value.factor.codes < 0
    return np.isnan(value.values).any(axis=0) if isinstance(value, Basis) else np.isnan(value)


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
        infinite = np.isinf(value.values).any(0) if isinstance(value, Basis) else np.isinf(value)
        remedy = "Remove or replace them; a logarithm of zero is a common cause."
        _refuse(table, label, infinite & kept, "infinite", remedy)
        names = list(value.names) if isinstance(value, Basis) else None
        return Variable(text, names, distinct=len(np.unique(_as_rows(value)[0, sample])))
    value.check_not_numbers()
    codes, levels = value.factor.codes, value.factor.levels
    levels, keys = type(levels)((label,), levels.columns), levels.keys()
    used = np.flatnonzero(np.bincount(codes if kept.all() else codes[kept])).tolist()
    if (order := value.order) is not None:
        if unlisted := [keys[level] for level in used if keys[level] not in order]:
            raise ValueError(f"{label} does not list {listing(unlisted)}. Add them to levels.")
        used.sort(key=lambda level: order.index(keys[level]))
    if len(used) < 2:
        raise ValueError(
            f"{label} is {keys[used[0]]!r} in every row that is used, so it explains nothing. "
            "Leave it out of the formula."
        )
    return Variable(text, None, levels, used, value.contrast, len(used))


def learn(
    text: str, formula: Formula, table: Table, kept: np.ndarray, missing: str, weights: str | None
) -> tuple[Design, list[Value], np.ndarray]:
    """The design, the values of its responses and variables, and a sample of the rows to fit.

    Levels, means and knots come from the rows that will be fitted: those `kept` that are complete.
    """
    texts = list(dict.fromkeys(text for term in formula.terms for text in term))
    everything = [*formula.responses, *texts]
    m, drop = len(formula.responses), missing != "raise"
    # With per_response, a gap in one of several responses leaves its row to the others.
    shared = texts if missing == "per_response" and m > 1 else everything
    for name in dict.fromkeys(name for text in shared for name in columns_in(text, table)):
        of_y = m > 1 and all(name not in columns_in(text, table) for text in texts)
        remedy = RESPONSES_REMEDY if of_y else DROP_REMEDY
        kept = _usable(table, f"Column {name!r}", table.column(name), kept, drop, remedy)
    hint = "Its columns have none there, so a logarithm or root of a negative number may be why. "
    for _ in range(2):
        if not kept.any():
            raise ValueError("data has no complete row of positive weight. Pass some.")
        interpreter, before = Interpreter(table, {}, kept), kept
        values = [*map(interpreter.variable, everything)]
        for expression, value in zip(everything, values, strict=True):
            if label_of(expression) not in table.read and expression in shared:
                kept = _usable(table, expression, value, kept, drop, hint + DROP_REMEDY)
        if kept is before or np.array_equal(kept, before):
            break

    values[:m] = map(_response, values[:m])
    sample = sample_of(kept)
    found = [_variable(table, *pair, kept, sample) for pair in zip(everything, values, strict=True)]
    terms = [[*map(texts.index, term)] for term in formula.terms]
    blocks = blocks_of(terms, [v.levels is not None for v in found[m:]], formula.intercept)
    widths = [len(v.used or v.names or [0]) for v in found[m:]]
    p = sum(math.prod(widths[i] - r for i, r in parts) for term in blocks for parts in term)
    remedy = 'Absorb a factor that has many levels, as in "y ~ x | factor".'
    check_fits(HOST, SQUARE_COPIES * 8.0 * p * p, f"A formula with {p:,} columns", remedy)
    fields = (formula.intercept, [*map(list, formula.absorbed)], interpreter.state, weights)
    return Design(text, found[:m], found[m:], [*map(Term, terms, blocks)], *fields), values, sample


def _response(value: Value) -> Value:
    return value.numbers() if isinstance(value, Categories) else value


def evaluate(design: Design, table: Table, variables: Sequence[Variable]) -> list[Value]:
    """For new rows."""
    interpreter, values = Interpreter(table, design.learnt), list[Value]()
    for variable in variables:
        text = variable.expression
        is_number = variable.levels is None
        values.append(
            _response(interpreter.variable(text)) if is_number else interpreter.labels(text)
        )
    return values


def absorbed_factors(terms: Sequence[Sequence[str]], interpreter: Interpreter) -> list[Factor]:
    def factor(text: str) -> Factor:
        found = interpreter.labels(text).factor
        levels = type(found.levels)((label_of(text),), found.levels.columns)
        return found._replace(argument=label_of(text), levels=levels)

    return [crossed([*map(factor, term)]) for term in terms]


@dataclass
class _Rows:
    """A design whose rows are made when they are asked for, as a stored array's are read."""

    products: list[list[tuple[np.ndarray, np.ndarray | None]]]
    """Each part is columns as rows; or, for categories, the same for each level and the codes."""
    shape: tuple[int, int]
    dtype: Any
    chunks = None

    def __getitem__(self, key: tuple[slice, slice]) -> np.ndarray:
        first, last, _ = key[0].indices(self.shape[0])
        out = np.empty((self.shape[1], last - first), self.dtype)

        def fill(span: tuple[int, int]) -> None:
            rows, start = slice(first + span[0], first + span[1]), 0
            for parts in self.products:
                own = (
                    v[:, rows] if codes is None else v.take(codes[rows], 1) for v, codes in parts
                )
                block = reduce(lambda a, b: (b[:, None] * a).reshape(len(a) * len(b), -1), own)
                out[start : start + len(block), slice(*span)] = block
                start += len(block)

        tiles = spans(last - first, max(TILE_VALUES // max(self.shape[1], 1), 1))
        with HOST.scope():
            list(HOST.each(fill, tiles if last > first else []))
        return out.T[:, key[1]]


def _as_rows(value: Any) -> np.ndarray:
    return value.values if isinstance(value, Basis) else np.asarray(value[None, :])


def float_type(design: Design, table: Table) -> Any:
    """float32 if every number that the formula reads is."""
    numeric = (v.expression for v in (*design.responses, *design.variables) if v.levels is None)
    names = (name for text in numeric for name in columns_in(text, table))
    single = [table.is_single[name] for name in names if name in table.is_single]
    return np.float32 if single and all(single) else np.float64


def column_rounding(design: Design, table: Table, sample: np.ndarray) -> np.ndarray | None:
    """For `Argument.eps`. A product is as coarse as its coarsest part."""
    own = [rounding_of(variable, design, table, sample) for variable in design.variables]
    widths = [math.prod(len(design.codings[part][1]) for part in p) for p in design.products]
    return (
        np.repeat([max(own[i] for i, _ in p) for p in design.products], widths)
        if any(own)
        else None
    )


def predictors(design: Design, table: Table, values: Sequence[Value], dtype: Any) -> Argument:
    codes = {
        i: variable.levels.find(value.factor)
        for i, (variable, value) in enumerate(zip(design.variables, values, strict=True))
        if variable.levels is not None and isinstance(value, Categories)
    }

    def part_of(part: tuple[int, bool]) -> tuple[np.ndarray, np.ndarray | None]:
        variable, coding = design.variables[part[0]], design.codings[part][0]
        if coding is None or variable.levels is None:
            return _as_rows(values[part[0]]), None
        # A missing level takes the last column, and is NaN like one that was in no fitted row.
        by_level = np.full((coding.shape[1], len(variable.levels) + 1), np.nan)
        by_level[:, variable.used] = coding.T
        return by_level, codes[part[0]]

    products = [[*map(part_of, parts)] for parts in design.products]
    rows = _Rows(products, (table.rows, len(design.names)), np.dtype(dtype))
    labels = (design.names, table.index, table.library)
    if math.prod(rows.shape) > MAX_HELD_VALUES:
        return Argument("x", rows, "disk", HOST, *labels)
    return Argument("x", rows[:, :], "memory", HOST, *labels)


def responses(design: Design, table: Table, values: Sequence[Value], dtype: Any) -> Argument:
    names = tuple(name for variable in design.responses for name in variable.column_names())
    rows = [*map(_as_rows, values)]
    columns = rows[0][0] if len(names) == 1 else np.concatenate(rows).T
    labels = (names, table.index, table.library)
    return Argument("y", columns.astype(dtype, copy=False), "memory", HOST, *labels)
