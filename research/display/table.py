"""A table that shows in a terminal and a notebook, and saves as Markdown and CSV. Its text stays text."""

import csv
import html
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len

from treadle.terminal import printable


@dataclass(frozen=True)
class DisplayTable:
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    """A cell of None is empty. A cell with `_repr_html_` draws itself in HTML."""

    def __repr__(self) -> str:
        lines = [[_line(cell) for cell in row] for row in (self.columns, *self.rows)]
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
        padded = (
            (cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
            for line in lines
        )
        return "\n".join("  ".join(line).rstrip() for line in padded)

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Sequence[Any]) -> str:
            parts = (f'<{tag} style="text-align:left">{_html(cell)}</{tag}>' for cell in cells)
            return f"<tr>{''.join(parts)}</tr>\n"

        body = "".join(row("td", cells) for cells in self.rows)
        return f"<table><thead>{row('th', self.columns)}</thead><tbody>{body}</tbody></table>"

    def markdown(self) -> str:
        lines = [[escape_markdown(cell) for cell in row] for row in (self.columns, *self.rows)]
        lines.insert(1, ["---"] * len(self.columns))
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def csv(self) -> str:
        def guard(cell: Any) -> Any:
            if not isinstance(cell, str):
                return cell
            # A spreadsheet runs text that begins with one of these as a formula.
            return "'" * cell.lstrip().startswith(tuple("=+-@")) + _line(cell)

        text = io.StringIO()
        csv.writer(text).writerows(map(guard, row) for row in (self.columns, *self.rows))
        return text.getvalue()


def escape_html(text: str) -> str:
    # Jupyter would typeset what lies between two dollar signs, unless they are in different elements.
    return html.escape(printable(text)).replace("$", "<span>$</span>")


def escape_markdown(cell: Any) -> str:
    return html.escape(re.sub(r"([\\`*_\[\]|~$])", r"\\\1", _line(cell)), quote=False)


def _line(cell: Any) -> str:
    return "" if cell is None else re.sub(r"[\n\t]", " ", printable(str(cell)))


def _html(cell: Any) -> str:
    return cell._repr_html_() if hasattr(cell, "_repr_html_") else escape_html(_line(cell))
