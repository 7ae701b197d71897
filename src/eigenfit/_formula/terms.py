"""A formula's text as terms, each a tuple of the expressions that it multiplies."""

import keyword
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple
from unicodedata import is_normalized

from .expression import QUOTED, parsed

Term = tuple[str, ...]
# Stands for a name in backticks, which formulaic would garble within a call.
PLACEHOLDER = "quoted_name_{}_"
# The words of Python that a formula uses. Any other is the name of a column.
RESERVED = ("in", "True", "False", "None", "and", "or", "not", "if", "else", "for")
# formulaic expands a power by listing every product, which beyond this would not finish.
MAX_POWER = 6


class Formula(NamedTuple):
    responses: list[str]
    terms: list[Term]
    intercept: bool
    absorbed: list[Term]


def _formulaic() -> Any:
    try:
        import formulaic
    except ImportError as error:
        raise ImportError("Formulas need formulaic: pip install formulaic.") from error
    return formulaic


def _is_plain(name: str) -> bool:
    # Python would turn a name such as the micro sign into its look-alike.
    return name.isidentifier() and not keyword.iskeyword(name) and is_normalized("NFKC", name)


def as_expression(name: str) -> str:
    return name if _is_plain(name) else f"Q({name!r})" if "`" in name else f"`{name}`"


def label_of(expression: str) -> str:
    """A lone column goes by its own name."""
    return expression[1:-1] if re.fullmatch("`[^`]*`", expression) else expression


def _nodes(node: Any) -> Iterator[Any]:
    if hasattr(node, "operator"):
        yield node
        for argument in node.args:
            yield from _nodes(argument)


def _check_operators(tree: Any, text: str) -> None:
    for node in _nodes(tree):
        is_two_sided = node.operator.symbol == "~" and len(node.args) == 2
        if is_two_sided and any(part.operator.symbol != "+" for part in _nodes(node.args[0])):
            raise ValueError(
                f"The formula {text!r} has arithmetic on its left. Wrap it in I(), as in "
                '"I(after - before) ~ x".'
            )
        if node.operator.symbol != "**":
            continue
        base, power = node.args
        if not hasattr(base, "operator") or not str(power).isdigit():
            raise ValueError(
                f"In the formula {text!r}, a power of one variable would mean that variable "
                "itself. For its square write I(x^2) or poly(x, 2); to cross two factors, a:b."
            )
        if int(str(power)) > MAX_POWER:
            raise ValueError(f"The formula {text!r} has a power above {MAX_POWER}. Use * instead.")


def parse(text: Any, columns: Sequence[str] = (), reserved: Collection[str] = ()) -> Formula:
    """A dot stands for the `columns` that are neither `reserved`, responses nor absorbed."""
    if not isinstance(text, str):
        raise TypeError(
            f'formula is a {type(text).__name__}. Pass text first, as in lm("y ~ x", data).'
        )
    formulaic, quoted = _formulaic(), dict[str, str]()

    def rewritten(match: re.Match[str]) -> str:
        word = match[0]
        if word[0] == "`" or (word.isidentifier() and word not in RESERVED):
            return safe(word.strip("`"))
        # R's power would be Python's exclusive or, which binds less tightly than a sum.
        return "**" if word == "^" else word

    def safe(name: str) -> str:
        return name if _is_plain(name) else quoted.setdefault(name, PLACEHOLDER.format(len(quoted)))

    def expression(factor: Any) -> str:
        if factor.eval_method.value == "literal":
            raise ValueError(f"The formula {text!r} multiplies a term by a number. Use I().")
        found = factor.expr if factor.eval_method.value == "python" else as_expression(factor.expr)
        for name, placeholder in quoted.items():
            found = found.replace(placeholder, as_expression(name))
        parsed(found)
        return str(found)

    def terms_of(part: Any) -> list[Term]:
        return [tuple(map(expression, term.factors)) for term in part if str(term) != "1"]

    def read(available: Sequence[str]) -> Formula:
        # A name with dots may also stand bare in the formula, and must then be the same there.
        names = [
            c if "." in c and c[0].isalpha() and c not in quoted else safe(c) for c in available
        ]
        context = {"__formulaic_variables_available__": names}
        try:
            _check_operators(formulaic.parser.DefaultFormulaParser().get_ast(source), text)
            whole = formulaic.Formula(source, _context=context)
        except (formulaic.errors.FormulaicError, SyntaxError) as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            raise ValueError(f"The formula {text!r} cannot be read: {reason}.") from None
        left, right = getattr(whole, "lhs", ()), getattr(whole, "rhs", None)
        right, *absorbed = right if isinstance(right, tuple) else (right,)
        responses = [] if isinstance(left, tuple) else terms_of(left)
        if len(absorbed) > 1 or {*map(len, responses)} != {1}:
            raise ValueError(
                f'The formula {text!r} must have the form "y ~ x + z", or "y ~ x + z | a + b" to '
                'absorb the effects of a and b. For several responses write "y1 + y2 ~ x".'
            )
        factors = terms_of(absorbed[0]) if absorbed else []
        intercept = bool(factors) or any(str(term) == "1" for term in right)
        return Formula([response for (response,) in responses], terms_of(right), intercept, factors)

    source = re.sub(rf"{QUOTED}|\^|(?<![.\w])\w+(?![.\w])", rewritten, text)
    formula = read(())
    others = [*formula.responses, *(factor for term in formula.absorbed for factor in term)]
    taken = {*reserved, *(name for other in others for name in parsed(other)[1])}
    return read([c for c in columns if c not in taken]) if "." in source else formula


def blocks_of(
    terms: Sequence[Sequence[int]], is_categorical: Sequence[bool], intercept: bool
) -> list[list[list[tuple[int, bool]]]]:
    """For terms of numbered variables: the products that code each, so that none is redundant.

    A product lists its variables, each with whether it has contrasts and not every indicator.
    formulaic decides that by the variables' kinds alone, so two made-up rows show it.
    """
    if not any(is_categorical):
        return [[[(variable, False) for variable in term]] for term in terms]
    import pandas as pd

    pairs = (pd.Categorical(["a", "b"]) if kind else [0.0, 1.0] for kind in is_categorical)
    frame = pd.DataFrame({f"v{i}": pair for i, pair in enumerate(pairs)})
    texts = ["1"] * intercept + [":".join(f"v{i}" for i in term) for term in terms]
    spec = _formulaic().Formula(texts, _ordering="none").get_model_matrix(frame).model_spec
    return [
        [
            [(int(f.factor.expr[1:]), f.reduced) for f in block.factors]
            for block in term.scoped_terms
        ]
        for term in spec.structure[intercept:]
    ]
