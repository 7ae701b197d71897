"""Tables for people: aligned text in a terminal, HTML in a notebook, Markdown and LaTeX."""

import re
from collections.abc import Sequence
from html import escape
from typing import Any, Self, TypeAlias

Columns: TypeAlias = Sequence[Sequence[Any]]

# Longer tables are cut here on a screen. Exports and frames are whole.
MAX_ROWS = 60
# A smaller p-value may have lost its digits or rounded to zero, and is shown as below this.
LEAST_PVALUE = 1e-300
# Brackets and stars are braced because, after the end of a row, LaTeX would take them as options.
LATEX = str.maketrans(
    {sign: "\\" + sign for sign in "&%$#_{}"}
    | {sign: f"{{{sign}}}" for sign in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
    | {"²": r"\textsuperscript{2}"}
)
MARKDOWN_SIGNS = re.compile(r"[\\`*_\[\]|$~^]")


def _cell(value: Any) -> str:
    return re.sub(r"[\r\n]+", " ", value) if isinstance(value, str) else f"{value:.6g}"


def _p_cell(value: Any) -> str:
    is_tiny = not isinstance(value, str) and value < LEAST_PVALUE
    return f"<{LEAST_PVALUE:g}" if is_tiny else _cell(value)


def p_statement(value: float) -> str:
    return f"p < {LEAST_PVALUE:g}" if value < LEAST_PVALUE else f"p = {value:.3g}"


def _rows(header: Sequence[str], columns: Columns, count: int | None = None) -> list[list[str]]:
    """The header, and so many rows."""
    forms = [_p_cell if title.endswith("pvalue") else _cell for title in header]
    cells = (map(form, column[:count]) for form, column in zip(forms, columns, strict=True))
    return [[*map(_cell, header)], *map(list, zip(*cells, strict=True))]


class Report(str):
    """Text that shows itself without quotes, and as a table in a notebook. Exports are whole."""

    _title: str
    _header: Sequence[str]
    _columns: Columns
    _notes: list[str]
    _shown: tuple[list[list[str]], list[str]]
    """The rows and the notes that the text has."""

    @classmethod
    def of(
        cls,
        title: str,
        notes: Sequence[str],
        header: Sequence[str],
        columns: Columns,
        whole: bool = False,
    ) -> Self:
        length = len(columns[0])
        shown = length if whole else min(length, MAX_ROWS)
        rows = _rows(header, columns, shown)
        cut = [f"The first {shown} of {length} rows are shown."] * (shown < length)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
            for row in rows
        ]
        report = cls("\n".join([title, "", *lines, "", *notes, *cut]))
        report._title = title
        report._header = header
        report._columns = columns
        report._notes = [*map(_cell, notes)]
        report._shown = rows, report._notes + cut
        return report

    def __repr__(self) -> str:
        return str(self)

    @property
    def _rows(self) -> list[list[str]]:
        return _rows(self._header, self._columns)

    def _html(self, table: list[list[str]], notes: list[str]) -> str:
        def tagged(tag: str, cells: Sequence[str]) -> str:
            return "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells)

        header, *rows = table
        body = "".join(f"<tr>{tagged('td', row)}</tr>" for row in rows)
        # The classes keep a notebook from typesetting a name that contains dollar signs.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><table>{tagged("caption", [self._title])}'
            f"<thead><tr>{tagged('th', header)}</tr></thead><tbody>{body}</tbody></table>"
            f"{tagged('div', notes)}</div>"
        )

    def _repr_html_(self) -> str:
        return self._html(*self._shown)

    def to_html(self) -> str:
        return self._html(self._rows, self._notes)

    def to_markdown(self) -> str:
        def plain(text: str) -> str:
            return MARKDOWN_SIGNS.sub(r"\\\g<0>", escape(text, quote=False))

        header, *rows = (f"| {' | '.join(map(plain, row))} |" for row in self._rows)
        rule = "|:--|" + "--:|" * (len(self._header) - 1)
        return "\n\n".join(["\n".join([header, rule, *rows]), *map(plain, self._notes)])

    def to_latex(self) -> str:
        """A `tabular`, which needs no package."""
        width = len(self._header)
        header, *rows = (" & ".join(c.translate(LATEX) for c in row) + r" \\" for row in self._rows)
        notes = (rf"\multicolumn{{{width}}}{{l}}{{{n.translate(LATEX)}}} \\" for n in self._notes)
        lines = [r"\hline", header, r"\hline", *rows, r"\hline", *notes]
        return "\n".join([rf"\begin{{tabular}}{{l{'r' * (width - 1)}}}", *lines, r"\end{tabular}"])
