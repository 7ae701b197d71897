"""Tables for people: aligned text in a terminal, HTML in a notebook, Markdown and LaTeX."""

import re
from collections.abc import Sequence
from html import escape
from typing import Any, Self

# Longer tables are cut here; the frames from `table()` and `loadings()` are whole.
MAX_ROWS = 60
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


class Report(str):
    """Text that shows itself without quotes, and as a table in a notebook."""

    _title: str
    _rows: list[list[str]]
    """The first is the header."""
    _notes: list[str]

    @classmethod
    def of(
        cls,
        title: str,
        notes: Sequence[str],
        header: Sequence[str],
        columns: Sequence[Sequence[Any]],
        whole: bool = False,
    ) -> Self:
        length = len(columns[0])
        shown = length if whole else min(length, MAX_ROWS)
        rows = [[*map(_cell, header)], *([_cell(c[i]) for c in columns] for i in range(shown))]
        notes = [*notes, *[f"The first {shown} of {length} rows are shown."] * (shown < length)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
            for row in rows
        ]
        report = cls("\n".join([title, "", *lines, "", *notes]))
        report._title = title
        report._rows = rows
        report._notes = [*map(_cell, notes)]
        return report

    def __repr__(self) -> str:
        return str(self)

    def to_html(self) -> str:
        def tagged(tag: str, cells: Sequence[str]) -> str:
            return "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells)

        header, *rows = self._rows
        body = "".join(f"<tr>{tagged('td', row)}</tr>" for row in rows)
        # The classes keep a notebook from typesetting a name that contains dollar signs.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><table>{tagged("caption", [self._title])}'
            f"<thead><tr>{tagged('th', header)}</tr></thead><tbody>{body}</tbody></table>"
            f"{tagged('div', self._notes)}</div>"
        )

    _repr_html_ = to_html

    def to_markdown(self) -> str:
        def plain(text: str) -> str:
            return MARKDOWN_SIGNS.sub(r"\\\g<0>", escape(text, quote=False))

        header, *rows = (f"| {' | '.join(map(plain, row))} |" for row in self._rows)
        rule = "|:--|" + "--:|" * (len(self._rows[0]) - 1)
        return "\n\n".join(["\n".join([header, rule, *rows]), *map(plain, self._notes)])

    def to_latex(self) -> str:
        """A `tabular`, which needs no package."""
        width = len(self._rows[0])
        header, *rows = (" & ".join(c.translate(LATEX) for c in row) + r" \\" for row in self._rows)
        notes = (rf"\multicolumn{{{width}}}{{l}}{{{n.translate(LATEX)}}} \\" for n in self._notes)
        lines = [r"\hline", header, r"\hline", *rows, r"\hline", *notes]
        return "\n".join([rf"\begin{{tabular}}{{l{'r' * (width - 1)}}}", *lines, r"\end{tabular}"])
