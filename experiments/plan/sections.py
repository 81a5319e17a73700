"""Titled tables and lines, alike in a terminal and in a notebook, and the table of a step's time."""

import html
import io
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from rich.console import Console
from rich.table import Table

from treadle.terminal import printable

KINDS = ("matmuls", "attention", "memory")
Parts = Mapping[str, Mapping[str, float]]
"""Seconds in a step, by part and then by kind of work. Any kind but those of `KINDS` is a wait."""


@dataclass
class Section:
    title: str
    rows: list[list[str]] = field(default_factory=list)
    """A table, whose first row is its heading."""
    lines: list[str] = field(default_factory=list)
    colour: str = ""


class Sectioned(ABC):
    @property
    @abstractmethod
    def sections(self) -> list[Section]: ...

    def show(self, console: Console) -> None:
        for number, section in enumerate(self.sections):
            title = ("\n" if number else "") + printable(section.title)
            console.print(title, style=f"bold {section.colour}", soft_wrap=True)
            if section.rows:
                table = Table(box=None, header_style="dim", padding=(0, 0, 0, 2))
                for heading, right in zip(section.rows[0], _numeric(section), strict=True):
                    justify: Literal["left", "right"] = "right" if right else "left"
                    table.add_column(heading, justify=justify, overflow="fold", no_wrap=heading == "kind")
                for row in section.rows[1:]:
                    table.add_row(*map(printable, row))
                console.print(table)
            for line in section.lines:
                console.print(f"  {printable(line)}", soft_wrap=True)

    def __repr__(self) -> str:
        text = io.StringIO()
        self.show(
            Console(file=text, width=110, markup=False, emoji=False, color_system=None, force_jupyter=False)
        )
        return text.getvalue().rstrip()

    def _repr_html_(self) -> str:
        parts = []
        for section in self.sections:
            parts.append(
                f'<h4 style="color: {section.colour or "inherit"}">{html.escape(section.title)}</h4>'
            )
            rows = []
            for number, row in enumerate(section.rows):
                tag = "td" if number else "th"
                cells = (
                    f'<{tag} style="text-align: {"right" if right else "left"}">{html.escape(cell)}</{tag}>'
                    for cell, right in zip(row, _numeric(section), strict=True)
                )
                rows.append(f"<tr>{''.join(cells)}</tr>")
            parts += [f"<table>{''.join(rows)}</table>"] if rows else []
            parts += [f"<p>{html.escape(line)}</p>" for line in section.lines]
        return f"<div>{''.join(parts)}</div>"


def time_table(parts: Parts, planned: Parts | None = None) -> list[list[str]]:
    """A row for each part, longest first, and one for all. `planned` adds a column and a row to compare."""

    def row(name: str, spent: list[Mapping[str, float]]) -> list[str]:
        total = sum(sum(kinds.values()) for kinds in spent)
        working = [sum(kinds.get(kind, 0) for kinds in spent) for kind in KINDS]
        waiting = sum(seconds for kinds in spent for kind, seconds in kinds.items() if kind not in KINDS)
        return [name, *(in_seconds(seconds) if seconds else "" for seconds in (*working, waiting, total))]

    totals = {name: sum(kinds.values()) for name, kinds in parts.items()}
    names = sorted(totals, key=totals.__getitem__, reverse=True)
    rows = [["part", *KINDS, "waiting", "total", "share"]]
    rows += [[*row(name, [parts[name]]), f"{totals[name] / sum(totals.values()):.1%}"] for name in names]
    rows.append([*row("all", list(parts.values())), ""])
    if planned:
        expected = [row(name, [planned.get(name, {})])[-1] for name in names]
        whole = row("plan", list(planned.values()))
        rows = [[*cells, cell] for cells, cell in zip(rows, ["plan", *expected, whole[-1]], strict=True)]
        rows.append([*whole, "", ""])
    return rows


def _numeric(section: Section) -> list[bool]:
    columns = zip(*section.rows[1:], strict=True)
    return [any(cell.lstrip("≤ ")[:1].isdigit() for cell in column) for column in columns]


def in_gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**28 else f"{size / 2**20:,.1f} MiB"


def in_bytes(size: float) -> str:
    size = float(f"{size:.3g}")
    power = min(4, (len(str(int(size))) - 1) // 3)
    return f"{size / 1000**power:g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def in_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.2f} s"
    decimals = 0 if seconds >= 0.1 else 1 if seconds >= 0.01 else 2
    return f"{seconds * 1e3:.{decimals}f} ms"
