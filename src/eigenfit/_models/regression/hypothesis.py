"""A linear hypothesis, from text or a matrix, as rows for the slopes and last the intercept."""

import ast
import re
from collections.abc import Mapping
from itertools import islice, pairwise, permutations
from typing import Any, NamedTuple

import numpy as np

from eigenfit._data.frames import as_frame, index_of, listing
from eigenfit._engine.backend import refuse_tracked, to_numpy
from eigenfit._engine.linalg.precision import DOUBLE, FACTORISATION_ROUNDINGS

from .solution import Regression

# An interaction of up to four variables can be named in any order.
MAX_ORDERS = 24
NUMERAL = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"


class Hypothesis(NamedTuple):
    """`matrix @ terms = values`."""

    matrix: np.ndarray
    values: np.ndarray
    names: tuple[str, ...]


def _unit(length: int, place: int, value: float = 1.0) -> np.ndarray:
    return np.where(np.arange(length) == place, float(value), 0.0)


def _linear(node: ast.expr, width: int) -> np.ndarray:
    """An expression's multiple of each term, and last its constant."""
    match node:
        case ast.Name(name):
            return _unit(width + 1, int(name[1:]))
        case ast.Constant(int() | float() as value):
            return _unit(width + 1, width, value)
        case ast.UnaryOp(ast.USub() | ast.UAdd() as op, operand):
            return -_linear(operand, width) if isinstance(op, ast.USub) else _linear(operand, width)
        case ast.BinOp(left, op, right):
            a = _linear(left, width)
            b = _linear(right, width)
            if isinstance(op, ast.Add | ast.Sub):
                return np.asarray(a + b if isinstance(op, ast.Add) else a - b)
            if isinstance(op, ast.Mult) and not (a[:-1].any() and b[:-1].any()):
                return np.asarray(a * b[-1] if a[:-1].any() else b * a[-1])
            if isinstance(op, ast.Div) and b[-1] and not b[:-1].any():
                return np.asarray(a / b[-1])
    raise SyntaxError("it is not linear")


def columns_by_name(solution: Regression) -> dict[str, list[int]]:
    """The places of each coefficient and of each term of the formula, under all its names."""
    p = solution._n_predictors
    known: dict[str, list[int]] = {}
    if (design := solution.about.design) is not None:
        named = [*design.term_parts(), *design.name_parts]
        for parts, columns in zip(
            named, [*design.term_columns(), *([j] for j in range(p))], strict=True
        ):
            known |= {":".join(order): columns for order in islice(permutations(parts), MAX_ORDERS)}
    known |= {name: [p] for name in ("intercept", "Intercept") if solution.about.intercept}
    return known | {str(name): [j] for j, name in enumerate(solution._variable_names)}


def _from_text(solution: Regression, text: str) -> Hypothesis:
    p = solution._n_predictors
    labels = [*map(str, solution._variable_names), "intercept"]
    known = columns_by_name(solution)
    # Names may hold any sign, so they are found whole, the longest first, with any spacing.
    bare = sorted(
        (name for name in known if not re.fullmatch(NUMERAL, name)), key=len, reverse=True
    )
    spaced = (re.escape(name).replace(r"\ ", r"\s*") for name in bare)
    names = "|".join(rf"({pattern})(?![\w.\[:])" for pattern in spaced)
    token = re.compile(rf"\s*(?:{names}{'|' * bool(names)}`([^`]*)`|({NUMERAL}|==?|[-+*/(),]))\s*")

    equations: list[list[tuple[str, list[int] | None]]] = [[]]
    place = 0
    while place < len(text):
        found = token.match(text, place)
        group = found.lastindex or 0 if found else 0
        word = bare[group - 1] if 0 < group <= len(bare) else found[group] if found else ""
        if found is None or (group == len(bare) + 1 and word not in known):
            raise ValueError(
                f"The hypothesis names no coefficient at {text[place:]!r}. The fit has "
                f"{listing(labels[-1:] * solution.about.intercept + labels[:-1])}."
            )
        place = found.end()
        is_sign = group == len(bare) + 2
        if is_sign and word == ",":
            equations.append([])
        else:
            equations[-1].append((word, None if is_sign else known[word]))

    rows = []
    titles = []
    for words in equations:
        title = " ".join(word for word, _ in words)
        terms = [c for _, c in words if c is not None]
        is_zero = [word for word, _ in words[1:]] in ([], ["=", "0"], ["==", "0"])
        if terms and is_zero and len(terms[0]) > 1:
            rows += [_unit(p + 2, j) for j in terms[0]]
            titles += [labels[j] for j in terms[0]]
            continue
        try:
            if any(len(columns) > 1 for columns in terms):
                raise SyntaxError("a term of several columns can only be tested against zero")
            code = " ".join(word if c is None else f"b{c[0]}" for word, c in words)
            trees = (ast.parse(side.strip(), mode="eval").body for side in re.split("==?", code))
            sides = [_linear(tree, p + 1) for tree in trees]
        except SyntaxError as error:
            raise ValueError(
                f"The hypothesis {title!r} cannot be read: {error.msg}. Write sums of multiples of "
                'coefficients, as in "a = b, 2 * c + d = 1".'
            ) from None
        rows += [a - b for a, b in pairwise(sides)] or sides
        titles += [title] * max(len(sides) - 1, 1)
    return Hypothesis(np.array(rows)[:, :-1], 0 - np.array(rows)[:, -1], tuple(titles))


def _from_matrix(solution: Regression, given: Any, value: Any) -> Hypothesis:
    p = solution._n_predictors
    if isinstance(given, Mapping):
        given = _by_name(solution, list(given), np.array([*given.values()]).T)
    elif (frame := as_frame(given, "hypothesis")) is not None:
        labels = frame.columns if len(frame.shape) > 1 else index_of(frame)
        given = _by_name(solution, labels, frame.to_numpy())
    for name, array in (("hypothesis", given), ("value", value)):
        refuse_tracked(array, name, "a hypothesis")
    matrix = np.atleast_2d(np.asarray(to_numpy(given), np.float64))
    if (
        matrix.ndim > 2
        or not len(matrix)
        or matrix.shape[1] not in (p, p + solution.about.intercept)
    ):
        first = f", or {p + 1} with the intercept first" * solution.about.intercept
        raise ValueError(f"hypothesis has shape {matrix.shape}. Pass rows of {p} values{first}.")
    matrix = np.roll(np.pad(matrix, ((0, 0), (p + 1 - matrix.shape[1], 0))), -1, axis=1)
    values = np.asarray(to_numpy(0.0 if value is None else value), np.float64)
    if values.shape not in ((), (len(matrix),)):
        raise ValueError(f"value has shape {values.shape}. Pass one number, or {len(matrix)}.")
    names = tuple(f"c{i}" for i in range(len(matrix)))
    return Hypothesis(matrix, values * np.ones(len(matrix)), names)


def _by_name(solution: Regression, labels: Any, values: np.ndarray) -> np.ndarray:
    """From a dict, a frame or a series. The coefficients that it does not name get zero."""
    names = [*["intercept"] * solution.about.intercept, *solution._variable_names]
    values = np.atleast_2d(values)
    if labels is None or list(labels) == list(range(values.shape[1])):
        return np.asarray(values)
    labels = [*map(solution._as_shown, labels)]
    if unknown := [label for label in labels if label not in names]:
        raise ValueError(f"hypothesis names {listing(unknown)}, but the fit has {listing(names)}.")
    matrix = np.zeros((len(values), len(names)))
    matrix[:, [*map(names.index, labels)]] = values
    return matrix


def read_hypothesis(solution: Regression, given: Any, value: Any) -> Hypothesis:
    if isinstance(given, list | tuple) and given and all(isinstance(g, str) for g in given):
        given = ", ".join(given)
    if isinstance(given, str) and value is not None:
        raise ValueError('value goes with a matrix. In text, write it there, as in "a = 1".')
    found = (
        _from_text(solution, solution._as_shown(given))
        if isinstance(given, str)
        else _from_matrix(solution, given, value)
    )
    finite = np.isfinite(found.matrix).all() and np.isfinite(found.values).all()
    if not (finite and found.matrix.any(axis=1).all()):
        raise ValueError(
            "Each part of the hypothesis needs finite numbers, and at least one coefficient."
        )
    return found


def independent_rows(hypothesis: Hypothesis) -> np.ndarray:
    """As many of the equations as imply all the others."""
    import scipy.linalg

    def scaled(matrix: np.ndarray) -> np.ndarray:
        matrix = matrix / np.where(matrix.any(axis=0), abs(matrix).max(axis=0), 1.0)
        sizes = abs(matrix).max(axis=1, keepdims=True)
        return np.asarray(matrix / np.where(sizes > 0, sizes, 1.0))

    def rank_of(matrix: np.ndarray) -> int:
        return int(np.linalg.matrix_rank(matrix, rtol=FACTORISATION_ROUNDINGS * DOUBLE.eps))

    matrix = scaled(hypothesis.matrix)
    if (rank := rank_of(matrix)) == len(matrix):
        return np.arange(rank)
    if rank_of(scaled(np.c_[hypothesis.matrix, hypothesis.values])) > rank:
        raise ValueError("The parts of the hypothesis contradict each other. Remove one.")
    return np.sort(scipy.linalg.qr(matrix.T, mode="r", pivoting=True)[1][:rank])
