"""A reader for each format. It divides a file into pieces, and turns a piece into documents."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from treadle.data.chat.forms import BESIDE
from treadle.data.read import records
from treadle.data.read.fields import Chat, Completion, Fields, choose_fields, document
from treadle.data.read.raw import BLOCK, Blocks, Damaged, Fault, Piece
from treadle.data.read.text import Part, find_byte_cut, parts, read_text
from treadle.errors import InputError
from treadle.terminal import say

Item = Part | Completion | Chat | Fault
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")
_SAMPLE = 100  # Records from which the fields are chosen.


class Reader:
    """Plain text, and what all formats share."""

    format = "text"
    unit = "line"
    """What a Fault counts."""
    fields: Fields = ()
    line = 0
    """Where the latest record was."""

    def __init__(self, piece: Piece, head: bytes, splittable: bool) -> None:
        self.piece, self._head, self._splittable = piece, head, splittable
        self._blocks = Blocks(piece)

    @property
    def done(self) -> int:
        """Bytes on disk that have been read."""
        return self._blocks.done

    def divide(self, size: int) -> list[Piece]:
        """The whole file as pieces of about `size` bytes, where it allows that."""
        path, total = self.piece.path, self.piece.size
        edges = [0, *sorted({cut for cut in self._cuts(size) if cut < total})] if self._splittable else [0]
        return [Piece(path, (b or total) - a, a, b) for a, b in zip(edges, [*edges[1:], None], strict=True)]

    def read(self, text_field: str | None) -> Iterator[Item]:
        return read_text(self._blocks, self.piece)

    def _cuts(self, size: int) -> Iterator[int]:
        with self.piece.path.open("rb") as file:
            for near in range(size, self.piece.size - size // 2, size):
                file.seek(near)
                if cut := self._cut(file.read(4096)) or self._cut(file.read(BLOCK), 4096):
                    yield near + cut

    def _cut(self, window: bytes, skipped: int = 0) -> int | None:
        cut = find_byte_cut(window)
        return cut and skipped + cut


class _Records(Reader):
    """What the formats with records share."""

    typed = True

    def read(self, text_field: str | None) -> Iterator[Item]:
        self.fields = self._choose_fields(text_field)
        for item in self._records(self._blocks, self.fields):
            if isinstance(item, Fault):
                yield item
                continue
            self.line, record = item
            try:
                found = document(record, self.fields, columnar=self.unit == "row")
            except ValueError as error:
                yield Fault(self.line, str(error))
            else:
                yield from parts(found) if isinstance(found, str) else [found]

    def _choose_fields(self, wanted: str | None) -> Fields:
        """Goes by the start of the file, so that all its pieces choose alike."""
        blocks, sample = Blocks(Piece(self.piece.path, 0), 2**16), []
        items = itertools.islice(self._records(blocks, None), 100 * _SAMPLE)
        for _, record in (item for item in items if not isinstance(item, Fault)):
            sample.append(record)
            settled = isinstance(record, dict) and (wanted or "text") in record
            if settled or len(sample) >= _SAMPLE or blocks.done > 4 * BLOCK:
                break
        return choose_fields(sample, wanted, str(self.piece.path), typed=self.typed)

    def _records(self, blocks: Blocks, fields: Fields | None) -> Iterator[tuple[int, Any] | Fault]:
        """The line and value of each record in `blocks`. Other fields than `fields` may be left out."""
        for item in self._split(blocks):
            try:
                yield item if isinstance(item, Fault) else (item[0], self._parse(item[1]))
            except ValueError as error:
                yield Fault(item[0], str(error))  # type: ignore[index]

    def _split(self, blocks: Blocks) -> Iterator[tuple[int, bytes] | Fault]:
        raise NotImplementedError

    def _parse(self, raw: bytes) -> Any:
        return records.parse_json(raw)

    def _scan(self, find: records.Find, size: int) -> Iterator[int]:
        """Cuts for a format in which only reading from the start tells where a record begins."""
        if self.piece.size > 2**30:
            say(f"Finding where to divide {self.piece.path}. JSON Lines and Parquet need no such pass.")
        position = last = 0
        for item in records.split(self._blocks, find):
            if isinstance(item, Fault):
                return
            if position - last >= size:
                yield (last := position) + self._blocks.skipped
            position += len(item[1])


class _JsonLines(_Records):
    format = "JSON Lines"

    def _split(self, blocks: Blocks) -> Iterator[tuple[int, bytes] | Fault]:
        old_mac = b"\n" not in self._head and b"}\r{" in self._head
        data = (block.replace(b"\r", b"\n") for block in blocks) if old_mac else blocks
        lines = records.split(data, records.find_line, by_lines=True)
        return (item for item in lines if isinstance(item, Fault) or not item[1].isspace())

    def _cut(self, window: bytes, skipped: int = 0) -> int | None:
        return skipped + window.index(b"\n") + 1 if b"\n" in window else None


class _Json(_Records):
    """An array of records, or records one after another over many lines."""

    format = "JSON"

    def _split(self, blocks: Blocks) -> Iterator[tuple[int, bytes] | Fault]:
        last: tuple[int, bytes] | Fault = (1, b"")
        for last in records.split(blocks, records.find_value):
            if isinstance(last, Fault) or not records.is_between_values(last[1]):
                yield last
        if self._head.lstrip().startswith(b"[") and blocks.piece.stop is None and not isinstance(last, Fault):
            line, raw = last
            if raw.rstrip()[-1:] in b',}"[':
                yield Fault(line, "the array is not closed, so the file is truncated", hides=True)

    def _cuts(self, size: int) -> Iterator[int]:
        return (cut for cut in self._scan(records.find_value, size) if cut < self.piece.size - 4096)


class _Table(_Records):
    format = "CSV"
    typed = False

    def __init__(self, piece: Piece, head: bytes, splittable: bool) -> None:
        super().__init__(piece, head, splittable)
        try:
            self._table = records.Table(head, tabs=_suffix(piece.path) == ".tsv")
        except ValueError as error:
            raise InputError(f"{piece.path}, line 1: {error}. Mend the header.") from None
        names = [name for name in self._table.names if name]
        if len(set(names)) < len(names):
            raise InputError(f"{piece.path}, line 1: two columns have one name. Rename one.")

    def _split(self, blocks: Blocks) -> Iterator[tuple[int, bytes] | Fault]:
        header_left = 0 if blocks.piece.start else self._table.header_end
        for item in records.split(blocks, self._table.find):
            if not isinstance(item, Fault) and header_left > 0:
                header_left -= len(item[1])
            elif isinstance(item, Fault) or not item[1].isspace():
                yield item

    def _parse(self, raw: bytes) -> Any:
        return self._table.parse(raw)

    def _cuts(self, size: int) -> Iterator[int]:
        return self._scan(self._table.find, size)


class _Parquet(_Records):
    format = "Parquet"
    unit = "row"
    done = 0

    def divide(self, size: int) -> list[Piece]:
        try:
            metadata = self._open().metadata
        except (ValueError, OSError):
            return [self.piece]  # Reading it will tell what is wrong.
        groups = max(1, metadata.num_row_groups)
        step = max(1, groups * size // self.piece.size)
        edges = [*range(0, groups, step), groups]
        share = [self.piece.size * edge // groups for edge in edges]
        return [
            Piece(self.piece.path, share[i + 1] - share[i], *edges[i : i + 2]) for i in range(len(edges) - 1)
        ]

    def _open(self) -> Any:
        import pyarrow.parquet

        # These options make it stream a row group, which may be the whole file.
        return pyarrow.parquet.ParquetFile(self.piece.path, buffer_size=BLOCK, pre_buffer=False)

    def _records(self, blocks: Blocks, fields: Fields | None) -> Iterator[tuple[int, Any] | Fault]:
        import pyarrow

        try:
            file = self._open()
        except (pyarrow.ArrowException, OSError) as error:
            yield Fault(1, f"the file is truncated or damaged ({error})", hides=True)
            return
        groups = [file.metadata.row_group(group) for group in range(file.num_row_groups)]
        firsts = list(itertools.accumulate((group.num_rows for group in groups), initial=1))
        chosen = range(len(groups))[blocks.piece.start : blocks.piece.stop]
        columns = fields and [name for name in file.schema_arrow.names if name in (*fields, *BESIDE)]
        rows, done = sum(groups[group].num_rows for group in chosen), 0
        for group in chosen:
            row = firsts[group]
            at_once = min(
                1024, max(1, BLOCK * groups[group].num_rows // max(1, groups[group].total_byte_size))
            )
            try:
                for batch in file.iter_batches(at_once, [group], columns, use_threads=False):
                    yield from enumerate(batch.to_pylist(), row)
                    row, done = row + len(batch), done + len(batch)
                    self.done = blocks.piece.size * done // rows
            except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
                yield Fault(row, f"the row group is damaged ({error})", hides=True)


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def open_reader(piece: Piece) -> Reader | None:
    """The reader for a piece, by the file's name and first bytes. A binary file has none."""
    blocks, head = Blocks(Piece(piece.path, 0), 2**16), b""
    try:
        for block in blocks:
            if len(head := head + block) >= 2**16:
                break
    except Damaged:
        pass  # Reading it will tell at which line.
    suffix, kind = _suffix(piece.path), Reader
    is_lines = re.match(rb"\s*\{.*\}[ \t]*(\r|\n|\Z)|\s*\{.{60000}", head)
    if suffix in (".parquet", ".pq") or (head.startswith(b"PAR1") and b"\0" in head):
        kind = _Parquet
    elif suffix in (".jsonl", ".ndjson", ".json"):
        over_lines = re.match(rb"\s*(\[|\{\s*\n)", head) if suffix != ".json" else not is_lines
        kind = _Json if over_lines else _JsonLines
    elif suffix in (".csv", ".tsv"):
        kind = _Table
    elif _is_binary(head[:8192]):
        return None
    elif is_lines and re.match(rb'\s*\{\s*"', head) and not re.fullmatch(r"\.[a-z]+", suffix):
        kind = _JsonLines  # Such as the output of `split`.
    return kind(piece, head, blocks.splittable)


def _is_binary(head: bytes) -> bool:
    controls = len(head) - len(head.translate(None, bytes([*range(1, 8), *range(14, 27), *range(28, 32)])))
    return b"\0" in head or head.startswith(b"%PDF-") or controls > 2 + len(head) // 32
