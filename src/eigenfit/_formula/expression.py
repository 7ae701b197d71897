"""The expressions within a formula's terms. They are checked and interpreted, never executed."""

import ast
import operator
import re
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from .._input.levels import read_factor
from . import functions
from .functions import Basis, State
from .table import Categories, Table

QUOTED = r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|`[^`]*`)"""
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
LOGIC: dict[type, Callable[..., Any]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.BitAnd: np.logical_and,
    ast.BitOr: np.logical_or,
    ast.Invert: np.logical_not,
}
CONSTANTS = {"pi": np.pi, "np.pi": np.pi, "TRUE": True, "FALSE": False}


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
        case ast.Call(_, args, keywords) if _function(node) in set(functions.NAMES) - {"Q"}:
            named = all(keyword.arg and not keyword.arg.startswith("_") for keyword in keywords)
            return [*args, *(keyword.value for keyword in keywords)] if named else None
    return None


def _names_in(node: ast.expr, text: str) -> list[str]:
    if (operands := _operands(node)) is None:
        raise ValueError(
            f"{ast.unparse(node)} is not allowed in the formula's term {text}. A formula holds "
            "column names, numbers, arithmetic, comparisons and these functions: "
            f"{', '.join(functions.NAMES)}. Compute anything else as a column first."
        )
    own = [] if (name := _column_name(node)) is None else [name]
    return own + [name for operand in operands for name in _names_in(operand, text)]


@lru_cache(maxsize=1024)
def parsed(text: str) -> tuple[ast.expr, tuple[str, ...]]:
    """The checked expression, and the names in it that may be columns."""

    def unquoted(match: re.Match[str]) -> str:
        return f"Q({match[0][1:-1]!r})" if match[0][0] == "`" else match[0]

    try:
        tree = ast.parse(re.sub(QUOTED, unquoted, text).strip(), mode="eval").body
    except SyntaxError as error:
        raise ValueError(f"The formula's term {text} cannot be read: {error.msg}.") from None
    return tree, tuple(dict.fromkeys(_names_in(tree, text)))


def bare_factor(text: str) -> str:
    """The expression for a factor, without any `C` around it."""
    node = parsed(text)[0]
    is_wrapped = isinstance(node, ast.Call) and _function(node) in ("C", "factor") and node.args
    return ast.unparse(node.args[0] if isinstance(node, ast.Call) and is_wrapped else node)


def is_linear(text: str) -> bool:
    """Whether the expression calls nothing that could bend it."""
    calls = (_function(node) for node in ast.walk(parsed(text)[0]) if isinstance(node, ast.Call))
    return set(calls) <= {"I", "Q", "center", "scale", "standardize", *functions.STATISTICS}


def columns_in(text: str, table: Table) -> list[str]:
    """Those that the expression reads."""
    others = CONSTANTS | functions.CODINGS
    return [name for name in parsed(text)[1] if name in table.names or name not in others]


def _numbers(value: Any) -> Any:
    if isinstance(value, Categories):
        return value.numbers()
    if isinstance(value, Basis):
        raise TypeError("a basis of several columns cannot be part of another expression")
    if not isinstance(value, np.ndarray | float | int):
        raise TypeError(f"{value!r} is not a number")
    return value if isinstance(value, np.ndarray) else np.float64(value)


def _is_text_test(op: type, operands: list[Any]) -> bool:
    kinds = [isinstance(value, Categories) for value in operands]
    constant = not any(isinstance(value, np.ndarray) for value in operands)
    return op in (ast.Eq, ast.NotEq) and constant and sum(kinds) == 1


@dataclass
class Interpreter:
    table: Table
    state: dict[str, State]
    """What each call has learnt, by its text."""
    fitted: np.ndarray | None = None
    """While it learns: the rows to learn from. Others get NaN from a transform."""

    def variable(self, text: str) -> np.ndarray | Basis | Categories:
        for name in columns_in(text, self.table):
            self.table.series(name)
        try:
            with np.errstate(all="ignore"):
                value = self._value(parsed(text)[0])
        except (TypeError, ValueError, OverflowError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"In the formula's term {text}: {str(error).rstrip('.')}.") from None
        if not isinstance(value, Basis | Categories) and np.shape(value) != (self.table.rows,):
            raise ValueError(f"The formula's term {text} uses no column. Leave it out.")
        return value  # type: ignore[no-any-return]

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
        values = np.broadcast_to(_numbers(value), self.table.rows)
        return Categories(read_factor(values, self.table.name, ast.unparse(node)))

    def _value(self, node: ast.expr) -> Any:
        if (name := _column_name(node)) is not None:
            if name in self.table.names:
                return self.table.column(name)
            return CONSTANTS[name] if name in CONSTANTS else (functions.CODINGS[name], (), {})
        if isinstance(node, ast.Call):
            return self._call(node)
        operands = [*map(self._value, _operands(node) or [])]
        match node:
            case ast.UnaryOp(op=op) | ast.BinOp(op=op) | ast.Compare(ops=[op]):
                return self._operation(type(op), operands)
            case ast.Constant(value):
                return value
        return operands

    def _operation(self, op: type, operands: list[Any]) -> Any:
        if op in ARITHMETIC:
            return ARITHMETIC[op](*map(_numbers, operands))
        if _is_text_test(op, operands):
            column, level = sorted(operands, key=lambda value: not isinstance(value, Categories))
            codes, keys = column.factor.codes, column.factor.levels.keys()
            flags = np.array([*(LOGIC[op](key, level) for key in keys), False])
            return Categories.of_flags(flags[codes], codes < 0)
        values = [np.broadcast_to(_numbers(value), self.table.rows) for value in operands]
        return Categories.of_flags(LOGIC[op](*values), np.isnan(values).sum(axis=0) > 0)

    def _call(self, call: ast.Call) -> Any:
        name = _function(call)
        options = {str(keyword.arg): self._value(keyword.value) for keyword in call.keywords}
        if name in functions.CODINGS:
            options = {"base" if key == "reference" else key: v for key, v in options.items()}
            return functions.CODINGS[name], tuple(map(self._value, call.args)), options
        if not call.args:
            raise TypeError(f"{name} needs a column")
        others = [*map(self._value, call.args[1:])]
        if name in ("C", "factor"):
            return _coded(self._categories(call.args[0]), *others, **options)
        first = self._value(call.args[0])
        if name in functions.TRANSFORMS:
            return self._transform(call, _numbers(first), others, options)
        if options or len(others) != (name in functions.PAIRWISE):
            count = "two arguments" if name in functions.PAIRWISE else "one argument"
            raise TypeError(f"{name} takes {count}")
        if name in functions.STATISTICS:
            state, values = self._state(call), _numbers(first)
            if not state:
                state["value"] = float(functions.STATISTICS[name](values[self._usable(values)]))
            return state["value"]
        if name == "I":
            return first
        return (functions.ELEMENTWISE | functions.PAIRWISE)[name](*map(_numbers, (first, *others)))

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

    def _transform(self, call: ast.Call, x: np.ndarray, others: list[Any], options: Any) -> Any:
        usable, transform = self._usable(x), functions.TRANSFORMS[_function(call)]
        state = self._state(call)
        # New rows must leave what was learnt as it is.
        state = state if self.fitted is not None else deepcopy(state)
        result = transform(x[usable], state, *others, **options)
        values = result.values if isinstance(result, Basis) else result
        whole = np.empty((*values.shape[:-1], len(x)))
        whole[...], whole[..., usable] = np.where(np.isinf(x), x, np.nan), values
        return Basis(whole, result.names) if isinstance(result, Basis) else whole


def _coded(categories: Categories, contrasts: Any = None, levels: Any = None) -> Categories:
    if not isinstance(contrasts, tuple | None) or not isinstance(levels, list | None):
        raise TypeError(
            'C takes a coding and a list of levels, as in C(g, contr.treatment("a")), '
            'C(g, contr.sum) or C(g, levels=["b", "a"])'
        )
    return categories._replace(contrast=contrasts or categories.contrast, order=levels)
