"""What a formula learnt from the fitted rows: enough to code new rows in the same way."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import accumulate, chain, pairwise, product
from typing import Any, NamedTuple, Self

import numpy as np

from eigenfit._data.levels import Levels
from eigenfit._engine.backend import cached_property

from . import functions
from .expression import bare_factor, parsed
from .margins import Product
from .syntax import label_of
from .table import Table
from .terms import expressions_in, respelt


class Variable(NamedTuple):
    expression: str
    names: list[str] | None = None
    """Of the columns of a basis."""
    levels: Levels | None = None
    """Of categories: all that were seen."""
    used: list[int] | None = None
    """Those that were in a row that was fitted, in the order of their columns."""
    contrast: Any = None
    distinct: int = 0
    """At least this many of its values differ."""

    def coding(self, reduced: bool) -> tuple[np.ndarray, list[str]]:
        """The columns for each level that is used, and their names."""
        assert self.levels is not None and self.used is not None
        kind, args, options = self.contrast
        label = label_of(self.expression)
        every_key = self.levels.keys()
        places = self.levels.places

        def as_key(given: Any) -> Any:
            """A float32 level may be given as its decimal or in full."""
            return every_key[places[given]] if type(given) is float and given in places else given

        keys = [every_key[level] for level in self.used]
        if not reduced:
            return np.eye(len(keys)), [f"{label}[{key}]" for key in keys]
        try:
            contrast = getattr(functions.formulaic().ContrastsRegistry, kind)(
                *map(as_key, args), **{name: as_key(value) for name, value in options.items()}
            )
            matrix = contrast.get_coding_matrix(keys)
        except (TypeError, ValueError) as error:
            reason = re.sub(r"\w+\.__init__\(\)", "the coding", str(error))
            raise ValueError(f"In the formula's term {label}: {reason}") from None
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
    # A design from a file of format 2 has the defaults of these four.
    margins: list[list[int]] = field(default_factory=list)
    """The variables of each margin of a term that was left to the absorbed effects."""
    constants: list[str] | None = None
    """The names that stood for constants, and not for columns."""
    reads_decimals: bool = False
    """Whether float32 values are read as the decimals that they stand for."""
    column_means: dict[str, float] = field(default_factory=dict)
    """Over the fitted rows, unweighted: where a variable is held while others change."""

    def table(self, rows: Any, needs: Collection[str] = ()) -> Table:
        """New rows, to be read as the fitted ones were."""
        return Table(rows, "x", needs, self.constants, self.reads_decimals)

    def as_shown(self, text: str) -> str:
        """With the variables in it spelt as in the fit's tables, however they were written."""
        return respelt(text, {variable.expression for variable in self.variables})

    def of_response(self, place: int, count: int) -> Self:
        """For one of so many. If that is only a part of an expression, it is no longer read."""
        return replace(
            self, responses=self.responses[place : place + (len(self.responses) == count)]
        )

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

        for expression in chain(expressions_in(state["formula"]), *state["absorbed"]):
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
    def inputs(self) -> set[str]:
        """The names in its predictors that may be columns."""
        return {name for variable in self.variables for name in parsed(variable.expression)[1]}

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

    def _parts(self, parts: Product) -> Iterator[tuple[str, ...]]:
        """As in R, the first variable's columns change fastest."""
        choices = product(*(self.codings[part][1] for part in reversed(parts)))
        return (names[::-1] for names in choices)

    @cached_property
    def name_parts(self) -> list[tuple[str, ...]]:
        """For each column: the names of those that it multiplies, whose order means nothing."""
        return [names for parts in self.products for names in self._parts(parts)]

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(map(":".join, self.name_parts))

    def term_parts(self) -> list[tuple[str, ...]]:
        return [
            tuple(label_of(self.variables[i].expression) for i in t.variables) for t in self.terms
        ]

    def term_columns(self) -> list[list[int]]:
        """The places of each term's columns."""
        widths = (sum(1 for p in term.products for _ in self._parts(p)) for term in self.terms)
        return [[*range(*span)] for span in pairwise(accumulate(widths, initial=0))]

    def _identity(self, variable: int) -> str:
        """A factor is the same one however it is coded, but not the same as its numbers."""
        expression, _, levels, *_ = self.variables[variable]
        return expression if levels is None else f"C({bare_factor(expression)})"

    def term_variables(self) -> list[set[str]]:
        return [{*map(self._identity, term.variables)} for term in self.terms]

    def to_sum_coding(self) -> tuple[np.ndarray, list[set[int]]]:
        """The matrix from the coefficients to those under contrasts that sum to zero.

        Also the rows of it that each term would span on its own. A variable's columns are written
        in a basis of a constant and such contrasts, and a product's in the Kronecker product of
        the bases. So a margin that two terms share belongs to both, whichever was coded with it.
        """
        rows: dict[frozenset[Any], int] = {frozenset(): -1} if self.intercept else {}
        matrix = np.zeros((len(self.names) + 1, len(self.names)))
        start = 0

        absorbed = [{*map(self._identity, margin)} for margin in self.margins]

        def place(key: frozenset[Any]) -> int:
            is_absorbed = {name for name, _ in key} in absorbed
            return -1 if is_absorbed else rows.setdefault(key, len(rows) - self.intercept)

        def places(bases: list[Any]) -> list[int]:
            return [place(frozenset().union(*picks)) for picks in product(*(k for k, _ in bases))]

        for parts in self.products:
            bases = [self._in_sum_basis(part) for part in reversed(parts)]
            block = reduce(np.kron, (coordinates for _, coordinates in bases))
            np.add.at(matrix[:, start : start + block.shape[1]], places(bases), block)
            start += block.shape[1]
        coded = {variable: (variable, reduced) for variable, reduced in self.codings}
        whole = ([self._in_sum_basis(coded[i]) for i in term.variables] for term in self.terms)
        spans = [{*places(bases)} - {-1} for bases in whole]
        return matrix[: len(rows) - self.intercept], spans

    def _in_sum_basis(self, part: tuple[int, bool]) -> tuple[list[set[Any]], np.ndarray]:
        coding, names = self.codings[part]
        name = self._identity(part[0])
        if coding is None:
            return [{(name, j)} for j in range(len(names))], np.eye(len(names))
        coding = coding[np.argsort(self.variables[part[0]].used or [])]
        mean = coding.mean(axis=0, keepdims=True)
        keys = [set(), *({(name, j)} for j in range(len(coding) - 1))]
        return keys, np.concatenate([mean, (coding - mean)[:-1]])
