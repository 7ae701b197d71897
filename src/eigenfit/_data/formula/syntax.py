"""R's way of writing an expression, as the Python that means the same."""

import ast
import keyword
import re
from functools import reduce
from unicodedata import is_normalized

QUOTED = r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|`[^`]*`)"""
# Stands for a name that Python could not read.
PLACEHOLDER = "quoted_name_{}_"
# The words of Python that a formula uses. Any other is the name of a column.
RESERVED = ("in", "True", "False", "None", "and", "or", "not", "if", "else", "for")
# Python's own ^, & and | bind in another order than R's. These bind as R's do.
SIGNS = {"^": "**", "&": " and ", "|": " or ", "!": " not ", "%in%": " @ "}


def _is_plain(name: str) -> bool:
    # Python would turn a name such as the micro sign into its look-alike.
    return name.isidentifier() and not keyword.iskeyword(name) and is_normalized("NFKC", name)


def as_expression(name: str) -> str:
    return name if _is_plain(name) else f"Q({name!r})" if "`" in name else f"`{name}`"


def label_of(expression: str) -> str:
    """A lone column goes by its own name."""
    return expression[1:-1] if re.fullmatch("`[^`]*`", expression) else expression


def tree_of(source: str, text: str) -> ast.expr:
    """`source` is Python for the term that the user wrote as `text`."""
    try:
        return ast.parse(source.strip(), mode="eval").body
    except SyntaxError as error:
        remedy = " Write R's %% as %, and %/% as //."
        remedy = " List the values, as in x in [1, 2]." if "%in%" in text else remedy
        raise ValueError(
            f"The formula's term {text} cannot be read: {error.msg}.{remedy * ('%' in text)}"
        ) from None


class _ElementWise(ast.NodeTransformer):
    """Logical words as the signs that work on columns, which are then written with brackets."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        sign = ast.BitAnd() if isinstance(node.op, ast.And) else ast.BitOr()
        operands: list[ast.expr] = [*map(self.visit, node.values)]
        return reduce(lambda left, right: ast.BinOp(left, sign, right), operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        sign = ast.Invert() if isinstance(node.op, ast.Not) else node.op
        return ast.UnaryOp(sign, self.visit(node.operand))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_list = ast.unparse(node.func) == "c" and not node.keywords
        return self.generic_visit(ast.List(node.args) if is_list else node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        """`%in%` was read as `@`, though it binds tighter than a product outside brackets."""
        left = node.left
        if not isinstance(node.op, ast.MatMult):
            return self.generic_visit(node)
        is_product = isinstance(left, ast.BinOp) and isinstance(left.op, ast.Mult | ast.Div)
        if isinstance(left, ast.BinOp) and is_product and left.col_offset == node.col_offset:
            test = ast.Compare(left.right, [ast.In()], [node.right])
            return self.generic_visit(ast.BinOp(left.left, left.op, test))
        return self.generic_visit(ast.Compare(left, [ast.In()], [node.right]))


def standard_form(text: str) -> str:
    """An expression with standard spacing, and brackets wherever R and Python would differ."""
    names: dict[str, str] = {}

    def rewritten(match: re.Match[str]) -> str:
        word = match[0]
        if word[0] != "`" and not (word.isidentifier() and word not in RESERVED):
            return SIGNS.get(word, word)
        name = word.strip("`")
        return name if _is_plain(name) else names.setdefault(name, PLACEHOLDER.format(len(names)))

    # R's as.factor and is.na start with words of Python. So spelt, they are unknown functions.
    source = re.sub(r"\b(as|is)\.(?=\w+\()", r"\1_", text)
    source = re.sub(r"\binclude\.lowest(?=\s*=[^=])", "include_lowest", source)
    source = re.sub(rf"{QUOTED}|%in%|[\^&|]|!(?!=)|(?<![.\w])\w+(?![.\w])", rewritten, source)
    found = ast.unparse(_ElementWise().visit(tree_of(source, text)))
    for name, placeholder in names.items():
        found = found.replace(placeholder, as_expression(name))
    return found
