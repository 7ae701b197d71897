"""A formula's text as terms, each a tuple of the expressions that it multiplies.

The operators are R's, from the loosest: `~`, `|`, `+` and `-`, `*` and `/`, `%in%`, `:`, `^`.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, product
from typing import Any, NamedTuple

from .expression import parsed
from .syntax import QUOTED, as_expression, label_of, standard_form

Term = tuple[str, ...]
# In order, by their variables, since `b:a` is `a:b`.
Terms = dict[frozenset[str], Term]

# Every term has a column or more, and a solve holds several matrices of that number squared.
MAX_TERMS = 10_000
# Brackets nest no deeper than this, which keeps well within Python's limit on recursion.
MAX_NESTING = 50
OPERATORS = ("~", "|", "+", "-", "*", "/", "%in%", ":", "^", "(", ")")
TOKEN = re.compile(r"""\s*(\*\*|%in%|`[^`]*`|[^\s~|+\-*/:^(){}\[\]`%,=<>!&"']+(?:\s*\()?|\S)""")
# The start of a call, or a quoted name. A numeral keeps its quotes, or it would be a number.
SPELT_FREELY = re.compile(r"[\w.]+\s*\(|\{|`[^`]*[^`\d.][^`]*`")
NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)([eE]\d+)?")


class Formula(NamedTuple):
    responses: list[str]
    terms: list[Term]
    intercept: bool
    absorbed: list[Term]


def _unreadable(text: str, reason: str) -> ValueError:
    return ValueError(f"The formula {_short(text)} cannot be read: {reason}.")


def _short(text: str) -> str:
    return repr(text if len(text) <= 200 else text[:200] + "...")


def _closing(text: str, start: int) -> int:
    """Where the bracket that opens at `start` has closed."""
    depth = 0
    for found in re.compile(rf"{QUOTED}|[(){{}}]").finditer(text, start):
        depth += (found[0] in "({") - (found[0] in ")}")
        if depth == 0:
            return found.end()
    raise _unreadable(text, "a bracket is not closed")


def _tokens(text: str) -> Iterator[str]:
    """Its operators, numbers and dots, and its variables as expressions."""
    place = 0
    while found := TOKEN.match(text, place):
        word = found[1]
        place = found.end()
        if word in (*OPERATORS, "**", ".") or NUMBER.fullmatch(word):
            yield "^" if word == "**" else word
        elif word[-1] in "({":
            place = _closing(text, place - 1)
            call = text[found.start(1) : place]
            yield standard_form(call[1:-1] if word == "{" else call)
        elif len(word) == 1 and word in "[]}`%,=<>!&\"'":
            raise _unreadable(text, f"{word} is out of place. Arithmetic goes within I()")
        else:
            yield as_expression(word.strip("`"))


def _is_expression(word: str) -> bool:
    return not (word in OPERATORS or word == "." or NUMBER.fullmatch(word))


def expressions_in(text: str) -> list[str]:
    return [*filter(_is_expression, _tokens(text))]


def respelt(text: str, known: Collection[str]) -> str:
    """With each call or quoted name that is one of the `known` expressions under its label."""
    place = 0
    while found := SPELT_FREELY.search(text, place):
        start, place = found.span()
        with suppress(ValueError):
            end = place if found[0][0] == "`" else _closing(text, place - 1)
            (expression,) = _tokens(text[start:end])
            if expression in known:
                text = text[:start] + label_of(expression) + text[end:]
                place = start + len(label_of(expression))
    return text


@dataclass
class _Side:
    """Reads the tokens on one side of a tilde or a bar."""

    text: str
    words: list[str]
    """In reverse, so that the next is the last."""
    dot: Sequence[str]
    intercept: bool = True
    constants: int = 0
    """How many zeros and ones it has read."""
    is_negated: bool = False
    depth: int = 0

    def whole(self) -> list[Term]:
        """Main effects first, then pairs, and so on."""
        terms = self._sum()
        if self.words:
            raise _unreadable(self.text, f"an operator is missing before {self.words[-1]}")
        return sorted(terms.values(), key=len)

    def _takes(self, *operators: str) -> str | None:
        return self.words.pop() if self.words and self.words[-1] in operators else None

    def _set(self, terms: Iterable[Term], into: Terms | None = None) -> Terms:
        found = {} if into is None else into
        for term in terms:
            found.setdefault(frozenset(term), tuple(dict.fromkeys(term)))
            if len(found) > MAX_TERMS:
                raise ValueError(
                    f"The formula {_short(self.text)} has more than {MAX_TERMS:,} terms, which is "
                    "the limit. Cross fewer variables, or fewer at a time, as in (a + b + c)^2."
                )
        return found

    def _crossed(self, left: Terms, right: Terms) -> Iterator[Term]:
        return (a + b for a, b in product(left.values(), right.values()))

    def _sum(self) -> Terms:
        terms: Terms = {}
        sign = self._takes("+", "-") or "+"
        while sign:
            is_minus = sign == "-"
            while further := self._takes("+", "-"):
                is_minus ^= further == "-"
            self.is_negated ^= is_minus
            own = self._product()
            self.is_negated ^= is_minus
            if is_minus:
                terms = {key: term for key, term in terms.items() if key not in own}
            else:
                self._set(own.values(), terms)
            sign = self._takes("+", "-") or ""
        return terms

    def _product(self, level: int = 0) -> Terms:
        """The operators of each level bind tighter than those of the one before."""
        levels = (("*", "/"), ("%in%",), (":",))
        if level == len(levels):
            return self._power()
        constants = self.constants
        left = self._product(level + 1)
        while operator := self._takes(*levels[level]):
            right = self._product(level + 1)
            if self.constants > constants:
                raise ValueError(
                    f"The formula {_short(self.text)} multiplies a term by a number. Use I(), and "
                    "put a 0 or 1 for the intercept outside any product."
                )
            left = self._set(self._combined(operator, left, right))
        return left

    def _combined(self, operator: str, left: Terms, right: Terms) -> Iterable[Term]:
        if operator == "*":
            return chain(left.values(), right.values(), self._crossed(left, right))
        if operator == "/":
            together = self._set([tuple(chain(*left.values()))])
            return chain(left.values(), self._crossed(together, right))
        if operator == "%in%":
            return self._crossed(left, self._set([tuple(chain(*right.values()))]))
        return self._crossed(left, right)

    def _power(self) -> Terms:
        base = terms = self._operand()
        if not self._takes("^"):
            return base
        power = self.words.pop() if self.words else ""
        if len(base) == 1 or not (power.isdecimal() and int(power)):
            raise ValueError(
                f"In the formula {_short(self.text)}, a power of one variable would mean that "
                "variable itself. For its square write I(x^2) or poly(x, 2); to cross two "
                "factors, a:b."
            )
        for _ in range(min(int(power), len(base)) - 1):
            terms = self._set(self._crossed(terms, base))
        return terms

    def _operand(self) -> Terms:
        word = self.words.pop() if self.words else "its end"
        if word == "(":
            self.depth += 1
            if self.depth > MAX_NESTING:
                raise _unreadable(self.text, f"its brackets nest over {MAX_NESTING} deep")
            terms = self._sum()
            if not self._takes(")"):
                raise _unreadable(self.text, "a bracket is not closed")
            self.depth -= 1
            return terms
        if word in (*OPERATORS, "its end"):
            raise _unreadable(self.text, f"a term is missing before {word}")
        if word in ("0", "1"):
            self.constants += 1
            self.intercept = (word == "1") != self.is_negated
            return {}
        if NUMBER.fullmatch(word):
            raise ValueError(
                f"The formula {_short(self.text)} multiplies a term by a number. Use I()."
            )
        return (
            self._set((as_expression(c),) for c in self.dot)
            if word == "."
            else self._set([(word,)])
        )


def _split(words: list[str], operator: str) -> list[list[str]]:
    """At each place where the operator stands outside any brackets."""
    parts: list[list[str]] = [[]]
    depth = 0
    for word in words:
        depth += (word == "(") - (word == ")")
        if word == operator and depth == 0:
            parts.append([])
        else:
            parts[-1].append(word)
    return parts


def parse(
    text: Any, columns: Sequence[str] = (), reserved: Collection[str] = (), has_y: bool = False
) -> Formula:
    """A dot stands for the `columns` that are neither `reserved`, responses nor absorbed."""
    if not isinstance(text, str):
        raise TypeError(
            f'formula is a {type(text).__name__}. Pass text first, as in lm("y ~ x", data).'
        )
    words = [*_tokens(text)]
    for expression in filter(_is_expression, words):
        parsed(expression)
    left, *rights = _split(words, "~")
    right, *bars = _split(rights[0] if rights else [], "|")
    if len(rights) == 1 and bool(left) == has_y:
        raise ValueError(
            f'The formula {_short(text)} needs responses in one place: on its left, as in "y ~ x", '
            'or beside it, as in lm("~ x", data, y=matrix).'
        )
    if len(rights) != 1 or "|" in left or words.count("|") != len(bars) or bars[1:]:
        raise ValueError(
            f'The formula {_short(text)} must have the form "y ~ x + z", or "y ~ x + z | a + b" to '
            'absorb the effects of a and b. For several responses write "y1 + y2 ~ x".'
        )
    if not all(map(_is_expression, {*left} - {*"+()"})):
        raise ValueError(
            f"The formula {_short(text)} has arithmetic on its left. Wrap it in I(), as in "
            '"I(after - before) ~ x".'
        )
    responses = [response for (response,) in _Side(text, left[::-1], ()).whole()] if left else []
    absorbed = _Side(text, bars[0][::-1], ()).whole() if bars else []
    taken = {*reserved, *(name for e in chain(responses, *absorbed) for name in parsed(e)[1])}
    side = _Side(text, right[::-1], [column for column in columns if column not in taken])
    terms = side.whole()
    if both := [response for response in responses if (response,) in terms]:
        raise ValueError(f"The formula has {both[0]} on both sides. Take it off the right.")
    return Formula(responses, terms, side.intercept or bool(absorbed), absorbed)
