"""What a formula learnt from the fitted rows: enough to code new rows in the same way."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np

from .._input.levels import Levels
from . import functions
from .expression import parsed
from .terms import label_of, parse

# The variables of a product, each with whether it has contrasts and not every indicator.
Product = list[tuple[int, bool]]


class Variable(NamedTuple):
    expression: str
    names: list[str] | None = None
    """Of the columns of a basis."""
    levels: Levels | None = None
    """Of categories: all that were seen."""
    used: list[int] | None = None
    """Those that were in a row that was fitted, in the order of their columns."""
    contrast: Any = None

    def coding(self, reduced: bool) -> tuple[np.ndarray, list[str]]:
        """The columns for each level that is used, and their names."""
        from formulaic.transforms import ContrastsRegistry

        assert self.levels is not None and self.used is not None
        (kind, args, options), label = self.contrast, label_of(self.expression)
        keys = self.levels.keys()
        keys = [keys[level] for level in self.used]
        if not reduced:
            return np.eye(len(keys)), [f"{label}[{key}]" for key in keys]
        try:
            contrast = getattr(ContrastsRegistry, kind)(*args, **options)
            matrix = contrast.get_coding_matrix(keys)
        except (TypeError, ValueError) as error:
            raise ValueError(f"In the formula's term {label}: {error}") from None
        template = contrast.get_factor_format(keys, reduced_rank=True)
        return matrix.to_numpy(float), [template.format(name=label, field=f) for f in matrix]

    def column_names(self) -> list[str]:
        label = label_of(self.expression)
        return [label] if self.names is None else [f"{label}[{name}]" for name in self.names]


class Term(NamedTuple):
    variables: list[int]
    products: list[Product]


@dataclass(frozen=True, eq=False)
class Design:
    formula: str
    responses: list[Variable]
    variables: list[Variable]
    terms: list[Term]
    intercept: bool
    absorbed: list[list[str]]
    learnt: dict[str, functions.State]
    weights: str | None
    """The column that held them."""

    def state(self) -> dict[str, Any]:
        """As plain values, for JSON."""

        def plain(variable: Variable) -> dict[str, Any]:
            levels = None if variable.levels is None else variable.levels.state()
            return variable._asdict() | {"levels": levels}

        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return fields | {name: [*map(plain, fields[name])] for name in ("responses", "variables")}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Checks every expression again, since a file may have come from anywhere."""

        def variable(saved: Mapping[str, Any]) -> Variable:
            parsed(saved["expression"])
            if saved["contrast"] and saved["contrast"][0] not in functions.CONTRASTS:
                raise ValueError(f"the formula has the unknown coding {saved['contrast'][0]!r}")
            levels = saved["levels"] and Levels.from_state(saved["levels"])
            return Variable(**{**saved, "levels": levels})

        parse(state["formula"])
        for expression in (text for factor in state["absorbed"] for text in factor):
            parsed(expression)
        lists = {name: [*map(variable, state[name])] for name in ("responses", "variables")}
        terms = [Term(v, [[(i, r) for i, r in p] for p in ps]) for v, ps in state["terms"]]
        return cls(**{**state, **lists, "terms": terms})

    # A result's static fields are hashed and compared whenever JAX traces it.
    def __hash__(self) -> int:
        return hash(self.formula)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Design) and json.dumps(self.state()) == json.dumps(other.state())

    @property
    def products(self) -> list[Product]:
        return [product for term in self.terms for product in term.products]

    @cached_property
    def codings(self) -> dict[tuple[int, bool], tuple[np.ndarray | None, list[str]]]:
        """For each part of a product: its matrix if it is categorical, and its columns' names."""
        parts = {part: self.variables[part[0]] for product in self.products for part in product}
        return {
            part: (None, v.column_names()) if v.levels is None else v.coding(part[1])
            for part, v in parts.items()
        }

    def _names(self, parts: Product) -> Iterator[str]:
        """As in R, the first variable's columns change fastest."""
        choices = product(*(self.codings[part][1] for part in reversed(parts)))
        return (":".join(reversed(names)) for names in choices)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(name for parts in self.products for name in self._names(parts))

    def term_columns(self) -> dict[str, list[int]]:
        """The places of each term's columns, by its label."""
        columns, start = {}, 0
        for term in self.terms:
            label = ":".join(label_of(self.variables[i].expression) for i in term.variables)
            width = sum(1 for parts in term.products for _ in self._names(parts))
            columns[label], start = [*range(start, start + width)], start + width
        return columns

    def to_sum_coding(self) -> tuple[np.ndarray, list[list[int]]]:
        """The matrix from the coefficients to those under contrasts that sum to zero.

        Also which of its rows belong to each term. A variable's columns are written in a basis
        of a constant and such contrasts, and a product's in the Kronecker product of the bases.
        """
        rows: dict[frozenset[tuple[int, int]], int] = {}
        owned: list[list[int]] = []
        matrix, start = np.zeros((len(self.names) + 1, len(self.names))), 0
        if self.intercept:
            rows[frozenset()] = 0
        for term in self.terms:
            before = len(rows)
            for parts in term.products:
                bases = [self._in_sum_basis(part) for part in reversed(parts)]
                block = reduce(np.kron, (coordinates for _, coordinates in bases))
                keys = (frozenset().union(*picks) for picks in product(*(k for k, _ in bases)))
                places = [rows.setdefault(key, len(rows)) for key in keys]
                matrix[places, start : start + block.shape[1]] = block
                start += block.shape[1]
            owned.append([row - self.intercept for row in range(before, len(rows))])
        return matrix[int(self.intercept) : len(rows)], owned

    def _in_sum_basis(self, part: tuple[int, bool]) -> tuple[list[set[Any]], np.ndarray]:
        coding, names = self.codings[part]
        if coding is None:
            return [{(part[0], j)} for j in range(len(names))], np.eye(len(names))
        mean = coding.mean(axis=0, keepdims=True)
        keys = [set(), *({(part[0], j)} for j in range(len(coding) - 1))]
        return keys, np.concatenate([mean, (coding - mean)[:-1]])
