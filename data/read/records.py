"""Files of records: JSON Lines, JSON arrays, CSV and TSV.

Each format has a function that finds where the next record ends, and one that parses it. So a broken
record does not hide those after it, and a file can be divided among workers without parsing it.
"""

import codecs
import json
import re
from collections.abc import Callable, Generator, Iterable
from typing import Any

import orjson

from treadle.data.read.raw import Damaged, Fault, undecodable
from treadle.data.rules import RECORD_LIMIT

Find = Callable[[bytes, int, bool], int | None]
"""From data, a record's start and whether the data is all there is: the next one's start, if in sight."""
_TOO_LONG = f"the record is over the limit of {RECORD_LIMIT >> 20} MiB, or a quote or bracket is not closed"


def split(
    blocks: Iterable[bytes], find: Find, *, by_lines: bool = False
) -> Generator[tuple[int, bytes] | Fault, None, int]:
    """Each record's line and bytes. With `by_lines`, reading goes on after a record that is too long.

    Returns the number of lines that ended.
    """
    data, line, final, blocks = b"", 1, False, iter(blocks)
    while not final:
        # At least doubling the data keeps the work linear when one record spans many blocks.
        more, wanted, damage = [data], min(max(1, len(data)), RECORD_LIMIT + 1 - len(data)), None
        try:
            while wanted > 0:
                more.append(next(blocks))
                wanted -= len(more[-1])
        except StopIteration:
            final = True
        except Damaged as error:
            damage = str(error)
        data, start = b"".join(more), 0
        del more
        while start < len(data) and (stop := find(data, start, final)):
            yield (line, data[start:stop]) if stop - start <= RECORD_LIMIT else Fault(line, _TOO_LONG)
            line += 1 if by_lines else data.count(b"\n", start, stop)
            start = stop
        data = data[start:]
        if damage or (len(data) > RECORD_LIMIT and not by_lines):
            yield Fault(line, damage or _TOO_LONG, hides=True)
            break
        if len(data) > RECORD_LIMIT:
            yield Fault(line, _TOO_LONG)
            try:
                data = next((block.partition(b"\n")[2] for block in blocks if b"\n" in block), b"")
            except Damaged as error:
                yield Fault(line, str(error), hides=True)
                break
            line += 1
    return line - 1


def find_line(data: bytes, start: int, final: bool) -> int | None:
    return data.find(b"\n", start) + 1 or (len(data) if final else None)


_STRING = rb'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+'
_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|' + _STRING + rb'["\n])*+([\[\]{}])')
_BETWEEN = re.compile(rb"[\s,\[\]]*+")
_SCALAR = re.compile(_STRING + rb'["\n]|[^,\]\n"]++(?=[,\]\n"])')


def find_value(data: bytes, start: int, final: bool) -> int | None:
    """The end of a value in a JSON array, or of a run of the commas, brackets and space between values."""
    if (stop := _BETWEEN.match(data, start).end()) > start:  # type: ignore[union-attr]
        return stop if stop < len(data) or final else None
    depth = 0
    if data[start] == ord("{"):
        while match := _TO_BRACKET.match(data, stop):
            depth, stop = depth + (1 if match[1] in b"[{" else -1), match.end()
            if not depth:
                return stop
    elif match := _SCALAR.match(data, start):
        return match.end()
    return len(data) if final else None


def is_between_values(raw: bytes) -> bool:
    return bool(_BETWEEN.fullmatch(raw))


def parse_json(raw: bytes) -> Any:
    """Raises ValueError with a reason for a person."""
    try:
        return orjson.loads(raw)
    except orjson.JSONDecodeError:
        pass
    _refuse_notes(raw)
    try:  # Python writes NaN, and `cat` leaves byte-order marks inside a file. orjson takes neither.
        return json.loads(raw.removeprefix(codecs.BOM_UTF8).decode())
    except UnicodeDecodeError as error:
        raise ValueError(undecodable(error)) from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
        ) from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def _refuse_notes(raw: bytes) -> None:
    """Names what a broken record is, if it is no record at all."""
    if raw.lstrip().startswith(b"```"):
        raise ValueError("the line is a Markdown fence, not a record")
    if raw.lstrip().startswith((b"#", b"//")):
        raise ValueError("the line is a comment, not a record")


class Table:
    """CSV or TSV with a header row, quoted as in RFC 4180."""

    def __init__(self, head: bytes, tabs: bool, start: int = 0) -> None:
        """`head` starts the file. Its first row from `start` on gives the delimiter and the names."""
        hint = re.match(rb"sep=([^\r\n])\r?\n", head)  # Excel's.
        first_line = re.sub(rb'"[^"]*"', b"", re.split(rb"[\r\n]", head[start:].lstrip(b"\r\n"))[0])
        usual = [b"\t", b",", b";", b"|"] if tabs else [b",", b";", b"\t", b"|"]
        self._delimiter = hint[1] if hint else max(usual, key=first_line.count)
        delimiter = re.escape(self._delimiter)
        quoted = rb'"[^"]*+(?:""[^"]*+)*+'
        # Many TSV files are not quoted at all, so a field that only starts with a quote is plain text.
        bare_start = b"" if self._delimiter == b"\t" else rb' *+(?!")'
        padding = b" ?" if self._delimiter + b" " in first_line else b""  # As in `id, text`.
        bare = rb"%b(%b[^%b\r\n]*+)" % (padding, bare_start, delimiter)
        self._field = re.compile(rb' *+(%b)"(?=[%b\r\n]|\Z)|%b' % (quoted, delimiter, bare))
        self._unclosed = re.compile(rb" *+" + quoted + rb"\Z")
        # What quotes its fields would have doubled a quote in the middle of a line.
        self._unquoted = bool(re.search(rb'[^"\r\n]"[^"\r\n]', head))
        self.names: list[str] = []
        start = self.header_end = max(start, hint.end() if hint else 0)
        while not any(self.names) and self.header_end < len(head):
            start, self.header_end = self.header_end, self.find(head, self.header_end, True) or len(head)
            names = self._fields(head[start : self.header_end])
            self.names = [(n if isinstance(n, str) else n.decode(errors="replace")).strip() for n in names]
        self._header = head[start : self.header_end].rstrip(b"\r\n") if len(self.names) > 1 else None

    def is_header(self, raw: bytes) -> bool:
        """Whether a row is the header again, as `cat` leaves it. With one column, such a row may be data."""
        return raw.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n") == self._header

    def header_like(self, others: Iterable[str]) -> Callable[[bytes], list[str] | None]:
        """A function that gives a row's cells, if they are distinct names, from the header or `others`."""
        own = {name.lower() for name in self.names if re.search(r"[^\W\d]", name)}
        known = sorted(own.union(others), key=len, reverse=True)
        words = b"|".join(re.escape(name.encode()) for name in known)
        likely = re.compile(rb'(?i)(?:%b|[\s"%b\x80-\xff])++' % (words, re.escape(self._delimiter)))

        def cells_of(raw: bytes) -> list[str] | None:
            if len(self.names) < 2 or not likely.fullmatch(raw):  # So few rows are parsed twice.
                return None
            try:
                fields = self._fields(raw.removeprefix(codecs.BOM_UTF8))
            except ValueError:
                return None
            cells = [cell.strip().lower() if isinstance(cell, str) else "?" for cell in fields]
            filled = [cell for cell in cells if cell]
            is_distinct = len(filled) == len(set(filled)) >= max(2, len(own))
            return cells if is_distinct and own.intersection(filled) and set(filled) <= set(known) else None

        return cells_of

    def find(self, data: bytes, start: int, final: bool) -> int | None:
        while True:
            match = self._field.match(data, start)
            if not (final or (match and match[1])) and self._unclosed.match(data, start):
                return None
            if not match:
                return find_line(data, start, final)
            start = match.end() + 1
            if (after := data[start - 1 : start]) != self._delimiter:
                stop = start + (after == b"\r" and data[start : start + 1] == b"\n")
                return stop if stop < len(data) else len(data) if final else None

    def parse(self, raw: bytes) -> dict[str, str | bytes]:
        """A cell that is not UTF-8 stays bytes. Raises ValueError with a reason for a person."""
        return dict(zip(self.names, self._row(raw), strict=False))

    def texts(self, raw: bytes) -> list[str]:
        """Every cell, even of columns that share a name. Raises ValueError with a reason for a person."""
        try:
            return [cell if isinstance(cell, str) else cell.decode() for cell in self._row(raw)]
        except UnicodeDecodeError as error:
            raise ValueError(undecodable(error)) from None

    def _row(self, raw: bytes) -> list[str | bytes]:
        fields = self._fields(raw)
        if len(fields) < len(self.names) or any(fields[len(self.names) :]):
            _refuse_notes(raw)
            title = (
                " (if that is a title above the header, delete it)" if len(fields) > len(self.names) else ""
            )
            raise ValueError(f"the row has {len(fields)} fields and the header has {len(self.names)}{title}")
        if self._delimiter == b"\t" and b'"' in raw and (rows := self._rows_in(raw)):
            raise ValueError(
                f"a quote opens here and closes {rows - 1} lines on, yet the lines also read as {rows} "
                'rows. If they are, put each field that has a quote between quotes, and write its own as ""'
            )
        return fields

    def _rows_in(self, raw: bytes) -> int:
        """How many rows the record would be if its quotes were text, or 0 if it plainly is one."""
        rows = [line.decode(errors="replace").split("\t") for line in raw.splitlines() if line]
        if b'""' in raw or any(len(row) != len(self.names) for row in rows):
            return 0
        if len(self.names) == 1:
            return len(rows) if len(rows) > 1 and self._unquoted else 0
        # Rows begin alike: with a number, with a word, or with nothing. Indented text does not.
        first, *later = ((not row[0], row[0].isdecimal()) for row in rows)
        return len(rows) if first in later else 0

    def _fields(self, raw: bytes) -> list[str | bytes]:
        fields: list[str | bytes] = []
        start = 0
        while match := self._field.match(raw, start):
            field = match[1][1:].replace(b'""', b'"').replace(b"\r\n", b"\n") if match[1] else match[2]
            try:
                fields.append(field.decode())
            except UnicodeDecodeError:
                fields.append(field)
            start = match.end() + 1
            if raw[start - 1 : start] != self._delimiter:
                return fields
        raise ValueError("a quoted field is not closed, or text follows its closing quote")
