"""Tables for a terminal, a notebook, Markdown and CSV, whose text stays text, and output that is redrawn."""

import csv
import html
import io
import re
import sys
import time
from collections.abc import Callable, Sequence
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
            return f"'{_line(cell)}" if cell.lstrip().startswith(tuple("=+-@")) else _line(cell)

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


def in_notebook() -> bool:
    """Whether a person is watching this kernel. The engines of ipyparallel have no display of their own."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    kernel = getattr(shell, "kernel", None)
    return kernel is not None and not hasattr(kernel, "engine_id")


class LiveDisplay:
    """Shows what `draw` returns, and spends at most a tenth of the time on redrawing it."""

    def __init__(self, draw: Callable[[], Any]):
        self._draw, self._due = draw, 0.0
        self._handle: Any = None

    def update(self, *, now: bool = False) -> None:
        from IPython.display import display

        began = time.monotonic()
        if not now and began < self._due:
            return
        if self._handle is None:
            self._handle = display(self._draw(), display_id=True)
        else:
            self._handle.update(self._draw())
        self._due = began + max(1, 10 * (time.monotonic() - began))
