"""What the readers of all formats share. A reader divides a file into pieces, and a piece into documents."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from treadle.data.read import records
from treadle.data.read.fields import Chat, Completion, Fields, Pair, choose_fields, document, doubt_about
from treadle.data.read.nested import lift, wording
from treadle.data.read.raw import BLOCK, Blocks, Fault, Piece
from treadle.data.read.text import Part, find_byte_cut, parts, read_text
from treadle.terminal import say

Item = Part | Completion | Chat | Pair | Fault
SAMPLE = 100  # Records from which the fields are chosen.


class Reader:
    """Plain text, and what all formats share."""

    format = "text"
    unit = "line"
    """What a Fault counts."""
    fields: Fields = ()
    doubt: str | None = None
    """A warning, for files that may not be read as they were meant."""
    header = ""
    """The names of a table's columns, which are data if the table has no header."""
    line = 1
    """Where the latest record began."""
    lines = 0
    """Lines that ended in the piece, once it is read. It is 0 where `line` counts from the file's start."""

    def __init__(self, piece: Piece, head: bytes, splittable: bool) -> None:
        self.piece, self._head, self._splittable = piece, head, splittable
        self._blocks = Blocks(piece)

    @property
    def done(self) -> int:
        """Bytes on disk that have been read."""
        return self._blocks.done

    def summary(self) -> dict[str, Any]:
        """What a receipt keeps of the piece, once it is read."""
        found = {"format": self.format, "fields": list(self.fields), "unit": self.unit, "lines": self.lines}
        return found | ({"doubt": self.doubt} if self.doubt else {})

    def divide(self, size: int) -> list[Piece]:
        """The whole file as pieces of about `size` bytes, where it allows that."""
        path, total = self.piece.path, self.piece.size
        edges = [0, *sorted({cut for cut in self._cuts(size) if cut < total})] if self._splittable else [0]
        return [Piece(path, (b or total) - a, a, b) for a, b in zip(edges, [*edges[1:], None], strict=True)]

    def read(self, text_field: str | None) -> Iterator[Item]:
        self.lines = yield from read_text(self._blocks, self.piece)

    def read_everything(self) -> Iterator[Part | Fault]:
        """As `read`, but a record's document is all of its strings, whatever their names."""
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


class Records(Reader):
    """What the formats with records share."""

    typed = True
    _parse: Callable[[bytes], Any] = staticmethod(records.parse_json)

    def read(self, text_field: str | None) -> Iterator[Item]:
        sample = self._sample(text_field)
        self.fields = self._choose_fields(sample, text_field)
        self.doubt = doubt_about(sample, self.fields, named=bool(text_field))
        columnar = self.unit == "row"
        inner = any("." in name or name.isdecimal() for name in self.fields)
        for item in self._records(self._blocks, self.fields):
            if isinstance(item, Fault):
                yield item
                continue
            self.line, record = item
            try:
                record = lift(record, self.fields) if inner else record
                found = document(record, self.fields, columnar=columnar)
            except ValueError as error:
                yield Fault(self.line, str(error))
            else:
                yield from parts(found) if isinstance(found, str) else [found]

    def read_everything(self) -> Iterator[Part | Fault]:
        for item in self._records(self._blocks, None):
            yield from [item] if isinstance(item, Fault) else parts("\n".join(wording(item[1])))

    def values(self) -> Iterator[tuple[int, Any] | Fault]:
        """Each record's line and whole value."""
        return self._records(self._blocks, None)

    def _choose_fields(self, sample: list[Any], wanted: str | None) -> Fields:
        return choose_fields(sample, wanted, str(self.piece.path), typed=self.typed)

    def _sample(self, wanted: str | None) -> list[Any]:
        """Goes by the start of the file, so that all its pieces choose alike."""
        blocks, sample = Blocks(Piece(self.piece.path, 0), 2**16), []
        items = itertools.islice(self._records(blocks, None), 100 * SAMPLE)
        for _, record in (item for item in items if not isinstance(item, Fault)):
            sample.append(record)
            settled = isinstance(record, dict) and (wanted or "text") in record
            if settled or len(sample) >= SAMPLE or blocks.done > 4 * BLOCK:
                break
        return sample

    def _records(self, blocks: Blocks, fields: Fields | None) -> Iterator[tuple[int, Any] | Fault]:
        """The line and value of each record in `blocks`. Other fields than `fields` may be left out."""
        for item in self._split(blocks):
            if isinstance(item, Fault):
                yield item
            elif not item[1].isspace():
                try:
                    yield item[0], self._parse(item[1])
                except ValueError as error:
                    yield Fault(item[0], str(error))

    def _split(self, blocks: Blocks) -> Iterator[tuple[int, bytes] | Fault]:
        raise NotImplementedError

    def _count_lines(
        self, blocks: Iterable[bytes], find: records.Find, *, by_lines: bool = False
    ) -> Iterator[tuple[int, bytes] | Fault]:
        self.lines = yield from records.split(blocks, find, by_lines=by_lines)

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
