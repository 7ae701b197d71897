"""Tables for people: aligned text in a terminal, and HTML in a notebook."""

from collections.abc import Sequence
from html import escape
from typing import Any, Self

# Longer tables are cut here; the frames from `table()` and `loadings()` are whole.
MAX_ROWS = 60


def _cell(value: Any) -> str:
    return value if isinstance(value, str) else f"{value:.6g}"


class Report(str):
    """Text that shows itself without quotes, and as a table in a notebook."""

    _html: str

    @classmethod
    def of(
        cls,
        title: str,
        notes: Sequence[str],
        header: Sequence[str],
        columns: Sequence[Sequence[Any]],
    ) -> Self:
        length = len(columns[0])
        rows = [[_cell(column[i]) for column in columns] for i in range(min(length, MAX_ROWS))]
        if length > MAX_ROWS:
            notes = [*notes, f"The first {MAX_ROWS} of {length} rows are shown."]
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in (header, *rows)
        ]
        report = cls("\n".join([title, "", *lines, "", *notes]))

        def tagged(tag: str, cells: Sequence[str]) -> str:
            return "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells)

        body = "".join(f"<tr>{tagged('td', row)}</tr>" for row in rows)
        # The classes keep a notebook from typesetting a name that contains dollar signs.
        report._html = (
            f'<div class="tex2jax_ignore mathjax_ignore"><table>{tagged("caption", [title])}'
            f"<thead><tr>{tagged('th', header)}</tr></thead><tbody>{body}</tbody></table>"
            f"{tagged('div', notes)}</div>"
        )
        return report

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html
