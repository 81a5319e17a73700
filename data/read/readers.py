"""Chooses a file's reader. Those of JSON and of tables are here."""

import codecs
import re
from collections.abc import Iterator
from typing import Any

from treadle.data.chat.forms import ALPACA, NAMES
from treadle.data.chat.pairs import PAIR
from treadle.data.read import compression, records
from treadle.data.read.base import Item, Reader, Records
from treadle.data.read.columnar import Arrow, Parquet
from treadle.data.read.fields import Fields, has_usual_fields, is_named_as_text
from treadle.data.read.raw import Blocks, Damaged, Fault, Piece
from treadle.data.read.records import Table
from treadle.data.read.text import Part
from treadle.data.rules import OR_LENIENT, STRICT, Doubt, Rules
from treadle.errors import InputError
from treadle.storage import Location

_LINES = (".jsonl", ".ndjson", ".jsonlines", ".ldjson")
_ARROW = (".arrow", ".arrows", ".feather", ".ipc")
RECORD_SUFFIXES = (*_LINES, *_ARROW, ".jl", ".json", ".csv", ".tsv", ".parquet", ".pq", ".tar", ".tgz")


class _LikeJsonLines(Reader):
    """Plain text by its name, in which the user may have meant records."""

    note = "Read as one document each, though they look like JSON Lines (name them .jsonl if they are)"

    def read(self, text_field: str | None) -> Iterator[Item]:
        """It is refused if its first line has what would be trained on. Other JSON may be source code."""
        values = _JsonLines(Piece(self.piece.path, 0), self._head, False).values()
        first = next(values, None) if self.rules.strict else None
        if isinstance(first, tuple) and has_usual_fields(first[1], text_field):
            raise InputError(
                f"{self.piece.path} holds JSON Lines, and its name says plain text. To read its records, "
                f"name it .jsonl. {OR_LENIENT}"
            )
        return super().read(text_field)


class _JsonLines(Records):
    format = "JSON Lines"

    def _split(self, blocks: Blocks) -> Iterator[tuple[int, bytes] | Fault]:
        old_mac = b"\n" not in self._head and b"}\r{" in self._head
        data = (block.replace(b"\r", b"\n") for block in blocks) if old_mac else blocks
        return self._count_lines(data, records.find_line, by_lines=True)

    def _cut(self, window: bytes, skipped: int = 0) -> int | None:
        return skipped + window.index(b"\n") + 1 if b"\n" in window else None


class _Json(Records):
    """An array of records, or records one after another over many lines."""

    format = "JSON"

    def _split(self, blocks: Blocks) -> Iterator[tuple[int, bytes] | Fault]:
        last: tuple[int, bytes] | Fault = (1, b"")
        arrays = int(bool(blocks.piece.start))
        for last in self._count_lines(blocks, records.find_value):
            if isinstance(last, Fault):
                yield last
            elif records.is_between_values(last[1]):
                arrays += last[1].count(b"[")
            elif arrays > 1 and not last[1].startswith(b"{"):
                reason = "the values lie in several lists, which may pair a text with a label"
                raise InputError(
                    f'{Fault(last[0], reason).describe(blocks.piece)}. Save each record as {{"text": ...}}, '
                    "or each list on a line of its own."
                )
            else:
                yield last
        if self._head.lstrip().startswith(b"[") and blocks.piece.stop is None and not isinstance(last, Fault):
            line, raw = last
            if raw.rstrip()[-1:] in b',}"[':
                yield Fault(line, "the array is not closed, so the file is truncated", hides=True)

    def _cuts(self, size: int) -> Iterator[int]:
        return (cut for cut in self._scan(records.find_value, size) if cut < self.piece.size - 4096)


class _Table(Records):
    format = "CSV"
    typed = False

    def __init__(self, piece: Piece, head: bytes, splittable: bool, rules: Rules = STRICT) -> None:
        super().__init__(piece, head, splittable, rules)
        try:
            self._table, title = find_table(head, tabs=suffix_of(piece.path) == ".tsv")
        except ValueError as error:
            raise InputError(f"{piece.path}, line 1: {error}. Fix the header.") from None
        self._parse, self.header = self._table.parse, "\n".join(self._table.names)
        self._header_cells = self._table.header_like(USUAL)
        self._goes_by_names = rules.strict
        """Whether it matters which column a cell is in."""
        if title:
            self.note = "What stands above the header was taken for a title, and is not read"

    def read_everything(self) -> Iterator[Part | Fault]:
        self._parse, self._goes_by_names = self._table.texts, False
        return super().read_everything()

    def _choose_fields(self, sample: list[Any], wanted: str | None) -> Fields:
        names = self._table.names
        if not sample and not wanted and any(" " in name or name.isdecimal() for name in names):
            raise InputError(
                f"{self.piece.path} has one row, which is not a header. Add one that names `text`."
            )
        try:
            fields = super()._choose_fields(sample, wanted)
        except InputError as error:
            if line := title_line(self._head, wanted):
                raise InputError(
                    f"{error} If line {line} is the header, delete the title above it."
                ) from None
            raise
        # Where the text's column is not named, the one that is hidden by its namesake could be it too.
        decisive = fields if wanted or "text" in map(str.lower, fields) else filter(None, names)
        if twice := next((name for name in decisive if names.count(name) > 1), None):
            raise InputError(f"{self.piece.path}, line 1: two columns have the name {twice!r}. Rename one.")
        return fields

    def _split(self, blocks: Blocks) -> Iterator[tuple[int, bytes] | Fault]:
        header_left = 0 if blocks.piece.start else self._table.header_end
        for item in self._count_lines(blocks, self._table.find):
            if not isinstance(item, Fault) and header_left > 0:
                header_left -= len(item[1])
            elif isinstance(item, Fault):
                yield item
            elif not self._table.is_header(item[1]):
                cells = self._header_cells(item[1]) if self._goes_by_names else None
                if cells is None:
                    yield item
                elif cells != [name.lower() for name in self._table.names]:
                    reason = "the row is a header with other columns, or with these in another order"
                    fix = f"Keep each table in a file of its own, and give them all. {OR_LENIENT}"
                    yield Fault.of(item[0], Doubt(reason, fix))

    def _cuts(self, size: int) -> Iterator[int]:
        return self._scan(self._table.find, size)


def suffix_of(path: Location) -> str:
    """The suffix that tells the format, which comes before that of any compression."""
    return (path.with_suffix("") if path.suffix.lower() in compression.SUFFIXES else path).suffix.lower()


def open_reader(piece: Piece, rules: Rules = STRICT) -> Reader | None:
    """The reader for a piece, by the file's name and first bytes. A binary file has none."""
    blocks, head = Blocks(Piece(piece.path, 0), 2**16), b""
    try:
        for block in blocks:
            if len(head := head + block) >= 2**16:
                break
    except Damaged:
        pass  # Reading it will tell at which line.
    suffix, kind = suffix_of(piece.path), Reader
    is_lines = re.match(rb"\s*\{.*\}[ \t]*(\r|\n|\Z)|\s*\{.{60000}", head)
    has_objects = is_lines and re.match(rb'\s*\{\s*"', head)
    has_lists = re.match(rb'\s*\[ *["\d-].*\]\s*\n\s*\[', head)
    raw = blocks.head
    if suffix in (".parquet", ".pq") or (head.startswith(b"PAR1") and b"\0" in head):
        kind = Parquet
    elif head.startswith(b"ARROW1\0\0") or (suffix in _ARROW and _is_binary(raw, head[:8192])):
        kind = Arrow
    elif raw[257:262] == b"ustar" and b"\0" in raw[:257]:
        from treadle.data.read.webdataset import WebDataset  # Each worker would pay for tarfile.

        kind = WebDataset
    elif suffix in (*_LINES, ".json"):
        over_lines = re.match(rb"\s*(\[|\{\s*\n)", head) if suffix != ".json" else not is_lines
        kind = _Json if over_lines and not has_lists else _JsonLines
    elif suffix in (".csv", ".tsv"):
        kind = _Table
    elif _is_binary(raw, head[:8192]):
        return None
    elif suffix == ".jl":  # Scrapy's JSON Lines, or Julia.
        kind = _JsonLines if has_objects else Reader
    elif has_objects:  # Without a name of its own, it is such as the output of `split`.
        kind = _LikeJsonLines if re.fullmatch(r"\.[a-z]+", suffix) else _JsonLines
    return kind(piece, head, blocks.splittable, rules)


def _is_binary(raw: bytes, head: bytes) -> bool:
    """From the start of a file, as it is stored and as UTF-8."""
    is_marked = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
    if b"\0" in raw and not is_marked and 2 * len(re.findall(rb"[\s -~]", head)) <= len(head):
        return True  # Any numbers, such as token ids, also spell characters.
    controls = len(head) - len(head.translate(None, bytes([*range(1, 8), *range(14, 27), *range(28, 32)])))
    return b"\0" in head or head.startswith(b"%PDF-") or controls > 2 + len(head) // 32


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
