"""The expressions within a formula's terms. They are checked and interpreted, never executed."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeGuard

import numpy as np

from eigenfit._data.levels import read_factor

from . import choices, functions
from .functions import Basis, State
from .large import Shifted, exactly
from .syntax import QUOTED, tree_of
from .table import CONSTANTS, Categories, Table

ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
COMPARISONS: dict[type, Callable[..., Any]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
LOGIC: dict[type, Callable[..., Any]] = {
    **COMPARISONS,
    ast.BitAnd: np.logical_and,
    ast.BitOr: np.logical_or,
    ast.Invert: np.logical_not,
}
Value = np.ndarray | Shifted | Basis | Categories


def _dotted(node: ast.expr) -> str | None:
    """A name, which may have dots in it as `np.log` and `Sepal.Length` do."""
    if isinstance(node, ast.Attribute):
        return (owner := _dotted(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _function(call: ast.Call) -> str:
    return (_dotted(call.func) or "").removeprefix("np.")


def _column_name(node: ast.expr) -> str | None:
    if isinstance(node, ast.Call) and _function(node) == "Q":
        only = node.args[0] if len(node.args) == 1 and not node.keywords else None
        return str(only.value) if isinstance(only, ast.Constant) else None
    return _dotted(node)


def _is_factor(node: ast.expr) -> TypeGuard[ast.Call]:
    return isinstance(node, ast.Call) and _function(node) in ("C", "factor") and bool(node.args)


def _bare_codings(node: ast.expr) -> list[ast.expr]:
    """Where `C` takes a coding, the name of one is that coding, whatever the columns are called."""
    if not _is_factor(node):
        return []
    places = [*node.args[1:2], *(k.value for k in node.keywords if k.arg == "contrasts")]
    return [place for place in places if _dotted(place) in functions.CODINGS]


def _operands(node: ast.expr) -> list[ast.expr] | None:
    """`None` unless the node is of a kind that a formula may hold."""
    match node:
        case ast.Constant(value=None | str() | int() | float()):
            return []
        case _ if _column_name(node) is not None:
            return []
        case ast.List(items) | ast.Tuple(items):
            return items
        case ast.UnaryOp(op, operand) if type(op) in ARITHMETIC | LOGIC:
            return [operand]
        case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in ARITHMETIC | LOGIC:
            return [a, b]
        case ast.Compare(a, [ast.In() | ast.NotIn()], [ast.List() | ast.Tuple() as b]):
            return [a, b]
        case ast.Call(_, args, keywords) if _function(node) in set(functions.NAMES) - {"Q"}:
            named = all(keyword.arg and not keyword.arg.startswith("_") for keyword in keywords)
            return [*args, *(keyword.value for keyword in keywords)] if named else None
    return None


def _names_in(node: ast.expr, text: str) -> list[str]:
    if (operands := _operands(node)) is None:
        called = _function(node) if isinstance(node, ast.Call) else ""
        why = "A formula holds column names, numbers, arithmetic, comparisons and some functions"
        if called and called not in functions.NAMES:
            why = f"There is no function {called}; the nearest is {functions.nearest(called)}"
        raise ValueError(
            f"{ast.unparse(node)} is not allowed in the formula's term {text}. {why}. Compute "
            "anything else as a column first."
        )
    own = [] if (name := _column_name(node)) is None else [name]
    operands = [operand for operand in operands if operand not in _bare_codings(node)]
    return own + [name for operand in operands for name in _names_in(operand, text)]


@lru_cache(maxsize=2**14)
def parsed(text: str) -> tuple[ast.expr, tuple[str, ...]]:
    """The checked expression, and the names in it that may be columns."""

    def unquoted(match: re.Match[str]) -> str:
        return f"Q({match[0][1:-1]!r})" if match[0][0] == "`" else match[0]

    tree = tree_of(re.sub(QUOTED, unquoted, text), text)
    return tree, tuple(dict.fromkeys(_names_in(tree, text)))


def bare_factor(text: str) -> str:
    """The expression for a factor, without any `C` around it."""
    node = parsed(text)[0]
    return ast.unparse(node.args[0] if _is_factor(node) else node)


def is_declared_factor(text: str) -> bool:
    """Whether the expression is within `C`."""
    return _is_factor(parsed(text)[0])


def is_linear(text: str) -> bool:
    """Whether the expression calls nothing that could bend it."""
    calls = (_function(node) for node in ast.walk(parsed(text)[0]) if isinstance(node, ast.Call))
    return set(calls) <= {"I", "Q", "center", "scale", "standardize", *functions.STATISTICS}


def columns_in(text: str, table: Table) -> list[str]:
    """Those that the expression reads."""
    return [name for name in parsed(text)[1] if name not in table.constants]


def _always_read(node: ast.expr) -> Iterator[str | None]:
    yield _column_name(node)
    is_choice = isinstance(node, ast.Call) and _function(node) in functions.CHOICES
    for operand in (_operands(node) or [])[: 1 if is_choice else None]:
        yield from _always_read(operand)


def columns_needed(text: str, table: Table) -> list[str]:
    """Those that every row needs, as it does not the branch of an `ifelse` that it leaves."""
    names = columns_in(text, table)
    always = {*_always_read(parsed(text)[0])} if "(" in text else names
    return [name for name in names if name in always]


def bare_column(text: str) -> str | None:
    """The column that the expression is, within `C` or not."""
    node = parsed(text)[0]
    return _column_name(node.args[0] if _is_factor(node) else node)


def _is_category(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, Categories) and value.values.dtype != bool)


def _operand(value: Any) -> Any:
    """A number, or a column of them."""
    if isinstance(value, Categories):
        return value.numbers()
    if isinstance(value, Basis):
        raise TypeError("a basis of several columns cannot be part of another expression")
    if not isinstance(value, np.ndarray | Shifted | float | int):
        raise TypeError(f"{value!r} is not a number")
    return value


def _is_text_test(op: type, operands: list[Any]) -> bool:
    kinds = [isinstance(value, Categories) for value in operands]
    constant = not any(isinstance(value, np.ndarray | Shifted) for value in operands)
    return op in (ast.Eq, ast.NotEq) and constant and sum(kinds) == 1


@contextmanager
def _within_term(text: str) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):
            yield
    except (TypeError, ValueError, OverflowError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"In the formula's term {text}: {str(error).rstrip('.')}.") from None


@dataclass
class Interpreter:
    table: Table
    state: dict[str, State]
    """What each call has learnt, by its text."""
    fitted: np.ndarray | None = None
    """While it learns: the rows to learn from. Others get NaN from a transform."""
    centred: dict[str, np.ndarray] = field(default_factory=dict)
    """The argument of each call so far that has measured it from its mean."""

    def variable(self, text: str) -> Value:
        for name in columns_in(text, self.table):
            self.table.series(name)
        with _within_term(text):
            value = self._value(parsed(text)[0])
        if not isinstance(value, Basis | Categories | Shifted) and np.shape(value) != (
            self.table.rows,
        ):
            raise ValueError(f"The formula's term {text} uses no column. Leave it out.")
        return value  # type: ignore[no-any-return]

    def check_unrounded(self, text: str, value: Value) -> None:
        """For a variable that cannot be shifted, as one that is multiplied by another."""
        if isinstance(value, Shifted):
            with _within_term(text):
                self._numbers(value)

    def labels(self, text: str) -> Categories:
        """The same as categories, whatever it holds."""
        node = parsed(text)[0]
        return self._categories(node, None if _column_name(node) else self.variable(text))

    def _categories(self, node: ast.expr, value: Any = None) -> Categories:
        if (name := _column_name(node)) is not None:
            # Not by way of floats, which would merge large integers.
            return Categories(self.table.factor(name))
        value = self._value(node) if value is None else value
        if isinstance(value, Categories):
            return value._replace(is_declared=True)
        return Categories(read_factor(self._column(value), self.table.name, ast.unparse(node)))

    def _numbers(self, value: Any) -> Any:
        if isinstance(value := _operand(value), Shifted):
            return value.rounded(self.fitted is not None)
        return value if isinstance(value, np.ndarray) else np.float64(value)

    def _value(self, node: ast.expr) -> Any:
        if (name := _column_name(node)) is not None:
            return CONSTANTS[name] if name in self.table.constants else self.table.exact(name)
        if isinstance(node, ast.Call):
            return self._call(node)
        operands = [*map(self._value, _operands(node) or [])]
        match node:
            case ast.UnaryOp(op=op) | ast.BinOp(op=op) | ast.Compare(ops=[op]):
                return self._operation(type(op), operands)
            case ast.Constant(value):
                return value
        return operands

    def _column(self, value: Any) -> np.ndarray:
        return np.broadcast_to(self._numbers(value), self.table.rows)

    def _is_among(self, value: Any, listed: list[Any], wanted: bool) -> Categories:
        if not all(isinstance(item, str | int | float) for item in listed):
            raise TypeError('in takes a list of values, as in g in ["a", "b"]')
        if isinstance(value, Shifted):
            listed = [item - int(value.origin) for item in listed]
            value = value.offsets
        column = value if isinstance(value, Categories) else self._column(value)
        return choices.is_among(column, listed, wanted)

    def _either(self, test: Any, *branches: Any) -> Any:
        if any(map(_is_category, branches)):
            return choices.either_category(self._column(test), *branches)
        return choices.either_number(*map(self._column, (test, *branches)))

    def _operation(self, op: type, operands: list[Any]) -> Any:
        if op in (ast.In, ast.NotIn):
            return self._is_among(operands[0], operands[1], op is ast.In)
        if any(isinstance(value, Shifted) for value in operands):
            operands = [*map(_operand, operands)]
            if op in COMPARISONS:
                difference: Any = exactly(ast.Sub, operands)
                operands = [Shifted.of(difference).rounded(False), 0]
            elif (found := exactly(op, operands)) is not None:
                return found
        if op in ARITHMETIC:
            return ARITHMETIC[op](*map(self._numbers, operands))
        if _is_text_test(op, operands):
            column, level = sorted(operands, key=lambda value: not isinstance(value, Categories))
            return choices.is_among(column, [level], op is ast.Eq)
        values = [*map(self._column, operands)]
        return Categories.of_flags(LOGIC[op](*values), np.isnan(values).sum(axis=0) > 0)

    def _call(self, call: ast.Call) -> Any:
        name = _function(call)

        def argument(node: ast.expr) -> Any:
            is_coding = node in _bare_codings(call)
            return (
                (functions.CODINGS[str(_dotted(node))], (), {}) if is_coding else self._value(node)
            )

        options = {str(keyword.arg): argument(keyword.value) for keyword in call.keywords}
        if name in functions.CODINGS:
            options = {"base" if key == "reference" else key: v for key, v in options.items()}
            return functions.CODINGS[name], tuple(map(self._value, call.args)), options
        if not call.args:
            raise TypeError(f"{name} needs a column")
        others = [*map(argument, call.args[1:])]
        if name in ("C", "factor"):
            return _coded(self._categories(call.args[0]), *others, **options)
        first = self._value(call.args[0])
        if name in functions.TRANSFORMS:
            return self._transform(call, first, others, options)
        if name == "cut":
            x = self._column(first)
            is_learnt = not isinstance([*others, options.get("breaks")][0], list)
            state = self._state(call) if is_learnt else {}
            return choices.cut(x, self._usable(x), state, *others, **options)
        if name in functions.CHOICES:
            if options or len(others) != 2:
                raise TypeError(f"{name} takes a test, a value if it holds and a value if not")
            return self._either(first, *others)
        if options or len(others) != (name in functions.PAIRWISE):
            count = "two arguments" if name in functions.PAIRWISE else "one argument"
            raise TypeError(f"{name} takes {count}")
        if name in functions.STATISTICS:
            origin, values = first if isinstance(first, Shifted) else (0.0, self._numbers(first))
            if not (state := self._state(call)):
                statistic = functions.STATISTICS[name](values[self._usable(values)])
                state["value"] = float(statistic + origin * (name != "sd"))
            return state["value"]
        if name == "I":
            return first
        return (functions.ELEMENTWISE | functions.PAIRWISE)[name](
            *map(self._numbers, (first, *others))
        )

    def _state(self, call: ast.Call) -> State:
        text = ast.unparse(call)
        if self.fitted is None and not self.state.get(text):
            raise ValueError(f"what {text} learnt from the fitted rows is lost. Fit it again")
        return self.state.setdefault(text, {})

    def _usable(self, values: np.ndarray) -> np.ndarray:
        if not np.ndim(values):
            raise TypeError("it needs a column, not a number")
        usable = np.isfinite(values) & (True if self.fitted is None else self.fitted)
        if self.fitted is not None and not usable.any():
            raise ValueError("no row has a finite value")
        return np.asarray(usable)

    def _from_origin(self, call: ast.Call, value: Any, is_shift_free: bool) -> Any:
        """Large integers are measured from one origin, if that changes nothing of a transform."""
        key = f"origin of {ast.unparse(call)}"
        if self.fitted is not None and isinstance(value, Shifted) and is_shift_free:
            self.state[key] = {"value": value.origin}
        if key not in self.state:
            return self._numbers(value)
        difference = exactly(ast.Sub, [_operand(value), self.state[key]["value"]])
        return Shifted.of(difference).rounded(False)

    def _transform(self, call: ast.Call, value: Any, others: list[Any], options: Any) -> Any:
        transform = functions.TRANSFORMS[_function(call)]
        sizes = [*others, *(options[name] for name in options.keys() & {"df", "degree"})]
        has_only_sizes = len(sizes) == len(others) + len(options)
        x = self._from_origin(call, value, has_only_sizes and all(type(s) is int for s in sizes))
        usable = self._usable(x)
        state = self._state(call)
        # New rows must leave what was learnt as it is.
        state = state if self.fitted is not None else deepcopy(state)
        result = transform(x[usable], state, *others, **options)
        values = result.values if isinstance(result, Basis) else result
        if functions.is_centred(state):
            self.centred[ast.unparse(call)] = x
        whole = np.empty((*values.shape[:-1], len(x)))
        whole[...] = np.where(np.isinf(x), x, np.nan)
        whole[..., usable] = values
        return Basis(whole, result.names) if isinstance(result, Basis) else whole


def _coded(categories: Categories, contrasts: Any = None, levels: Any = None) -> Categories:
    if not isinstance(contrasts, tuple | None) or not isinstance(levels, list | None):
        raise TypeError(
            'C takes a coding and a list of levels, as in C(g, contr.treatment("a")), '
            'C(g, contr.sum) or C(g, levels=["b", "a"])'
        )
    return categories._replace(contrast=contrasts or categories.contrast, order=levels)
