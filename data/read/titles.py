"""Finds a table's header under a title, as reports and spreadsheets write one."""

import re

from treadle.data.chat.forms import ALPACA, NAMES
from treadle.data.chat.pairs import PAIR
from treadle.data.read.records import Table
from treadle.data.read.unnamed import is_named_as_text

_MOST_ROWS = 10  # Of a title.
USUAL = {
    *NAMES,
    *ALPACA,
    *PAIR,
    "text",
    "completion",
    "response",
    "question",
    "answer",
    "id",
    "label",
    "context",
}


def find_table(head: bytes, *, tabs: bool) -> tuple[Table, bool]:
    """The table that starts with `head`, and whether a title stands above it.

    A row is taken for a title only if it cannot be a header, and a later row plainly is one.
    Raises ValueError with a reason for a person.
    """
    above: list[list[str]] = []
    start = 0
    while start < len(head) and len(above) <= _MOST_ROWS:
        try:
            table = Table(head, tabs, start)
        except ValueError:  # A title need not keep the rules for quotes.
            line = re.compile(rb"\s*[^\r\n]*").match(head, start)
            assert line
            above.append([line[0].decode(errors="replace")])
            start = line.end()
            continue
        if above and _is_header_under(table.names, above) and _has_a_row(table, head):
            return table, True
        if USUAL.intersection(map(str.lower, table.names)):
            break
        above.append(table.names)
        start = table.header_end
    return Table(head, tabs), False


def title_line(head: bytes, wanted: str | None) -> int | None:
    """The number of an early line, after the first, that has the `wanted` or a usual name as a cell."""
    lines = head.decode(errors="replace").splitlines()[1 : 3 * _MOST_ROWS]
    for number, line in enumerate(lines, 2):
        cells = [cell.strip(' "').lower() for cell in re.split(r"[,;\t|]", line)]
        if (wanted.split(",")[0].lower() in cells) if wanted else _has_usual_name(cells):
            return number
    return None


def _is_header_under(names: list[str], above: list[list[str]]) -> bool:
    filled = [name for name in names if name]
    if not all(map(_is_name, filled)) or not above[0][0]:  # pandas leaves its index unnamed.
        return False
    if any(_width(row) >= len(filled) for row in above):  # They may be a header and rows of data.
        is_phrase = " " in above[0][0] and not _has_usual_name(above[0])
        return is_phrase and any(name.lower() in ("text", PAIR[0], *NAMES) for name in filled)
    if _has_usual_name(filled):
        return True
    return not _has_usual_name(above[0]) and (len(above[0]) < len(names) or not _is_name(above[0][0]))


def _has_a_row(table: Table, head: bytes) -> bool:
    """Whether the first row under the header has as many cells as it, as far as `head` shows."""
    rest = head[table.header_end :].lstrip(b"\r\n")
    try:
        return not (stop := table.find(rest, 0, False)) or bool(table.parse(rest[:stop]))
    except ValueError:
        return False


def _width(row: list[str]) -> int:
    return sum(map(bool, row))


def _is_name(cell: str) -> bool:
    return bool(re.fullmatch(r"[^\W\d][\w.:()/-]*( [\w.:()/-]+)?", cell))


def _has_usual_name(cells: list[str]) -> bool:
    return any(cell.lower() in USUAL or (" " not in cell and is_named_as_text(cell)) for cell in cells)
