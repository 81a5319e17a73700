"""What the readers of all formats share. A reader divides a file into pieces, and a piece into documents."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from treadle.data.read import records
from treadle.data.read.documents import DocumentReader
from treadle.data.read.fields import Chat, Completion, Document, Fields, Pair, choose_fields, choose_prompt
from treadle.data.read.nested import dig, split_at_list, wording
from treadle.data.read.raw import BLOCK, Blocks, Damaged, Fault, Piece
from treadle.data.read.text import Part, find_byte_cut, parts, read_text
from treadle.data.rules import STRICT, Rules
from treadle.terminal import say

Item = Part | Completion | Chat | Pair | Fault
SAMPLE = 100  # Records from which the fields are chosen.


class Reader:
    """Plain text, and what all formats share."""

    format = "text"
    unit = "line"
    """What a Fault counts."""
    fields: Fields = ()
    documents: DocumentReader | None = None
    """What makes its records documents, once reading has begun."""
    note: str | None = None
    """What a person should know of how the file was read."""
    header = ""
    """The names of a table's columns, which are data if the table has no header."""
    line = 1
    """Where the latest record began."""
    lines = 0
    """Lines that ended in the piece, once it is read. It is 0 where `line` counts from the file's start."""

    def __init__(self, piece: Piece, head: bytes, splittable: bool, rules: Rules = STRICT) -> None:
        self.piece, self._head, self._splittable, self.rules = piece, head, splittable, rules
        self._blocks = Blocks(piece)

    @property
    def done(self) -> int:
        """Bytes on disk that have been read."""
        return self._blocks.done

    def summary(self) -> dict[str, Any]:
        """What a receipt keeps of the piece, once it is read."""
        summary = {"format": self.format, "fields": list(self.fields), "unit": self.unit, "lines": self.lines}
        doubt = (self.documents and (self.documents.doubt or self.documents.note)) or self.note
        return summary | ({"doubt": doubt} if doubt else {})

    def sizes(self) -> Iterator[int]:
        """The bytes that each stretch of the piece takes once it is decompressed."""
        with suppress(Damaged):  # Reading it will tell at which line.
            yield from map(len, Blocks(self.piece))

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
    _list = ""
    """The path of the list that holds the records, where the file's own values only wrap them."""

    def read(self, text_field: str | None) -> Iterator[Item]:
        documents = self._begin(text_field, prompts=False)
        for item in self._unwrapped(self._blocks, self.fields):
            if isinstance(item, Fault):
                yield item
                continue
            self.line, record = item
            try:
                document = documents.read(record)
            except ValueError as error:
                yield Fault.of(self.line, error)
            else:
                yield from parts(document) if isinstance(document, str) else [document]

    def read_prompts(
        self, text_field: str | None, *, as_chats: bool = False
    ) -> Iterator[tuple[Document, dict[str, Any]] | Fault]:
        """Each record's prompt, which is text or a chat, and the whole record."""
        documents = self._begin(text_field, prompts=True)
        documents.as_chats = as_chats
        for item in self._unwrapped(self._blocks, None):
            if isinstance(item, Fault):
                yield item
                continue
            self.line, record = item
            try:
                if not isinstance(record, dict):
                    raise ValueError("the record is not an object")
                if self.typed or any(record.values()):  # Or it is a spreadsheet's blank row.
                    yield documents.read(record), record
            except ValueError as error:
                yield Fault.of(self.line, error)

    def read_everything(self) -> Iterator[Part | Fault]:
        for item in self._records(self._blocks, None):
            yield from [item] if isinstance(item, Fault) else parts("\n".join(wording(item[1])))

    def values(self) -> Iterator[tuple[int, Any] | Fault]:
        """Each record's line and whole value."""
        return self._records(self._blocks, None)

    def _choose_fields(self, sample: list[Any], wanted: str | None) -> Fields:
        return choose_fields(sample, wanted, str(self.piece.path), typed=self.typed)

    def _begin(self, wanted: str | None, *, prompts: bool) -> DocumentReader:
        """Chooses the fields."""
        if self.unit == "line":
            self._list, wanted = split_at_list(wanted)
        sample = self._sample(wanted or ("prompt" if prompts else None))
        if prompts:
            self.fields = choose_prompt(sample, wanted, str(self.piece.path))
        else:
            self.fields = self._choose_fields(sample, wanted)
        self.documents = DocumentReader(
            self.fields,
            sample,
            self.rules,
            named=bool(wanted),
            columnar=self.unit == "row",
            prompts=prompts,
            within=self._list,
        )
        return self.documents

    def _sample(self, wanted: str | None) -> list[Any]:
        """Goes by the start of the file, so that all its pieces choose alike."""
        blocks, sample, settled = Blocks(Piece(self.piece.path, 0), 2**16), [], False
        items = itertools.islice(self._unwrapped(blocks, None), 100 * SAMPLE)
        for _, record in (item for item in items if not isinstance(item, Fault)):
            sample.append(record)
            settled |= isinstance(record, dict) and (wanted or "text") in record
            # A second record shows that the first does not wrap the others.
            if (settled and sample[1:]) or len(sample) >= SAMPLE or blocks.done > 4 * BLOCK:
                break
        return sample

    def _unwrapped(self, blocks: Blocks, fields: Fields | None) -> Iterator[tuple[int, Any] | Fault]:
        items = self._records(blocks, fields)
        return self._items_of_lists(items) if self._list else items

    def _items_of_lists(self, items: Iterable[tuple[int, Any] | Fault]) -> Iterator[tuple[int, Any] | Fault]:
        for item in items:
            if isinstance(item, Fault):
                yield item
            elif isinstance(inner := dig(item[1], self._list), list):
                yield from ((item[0], record) for record in inner)
            else:
                yield Fault(item[0], f"the record has no list {self._list!r}")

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
