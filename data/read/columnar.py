"""Parquet and Arrow. Only the columns in use become Python values, so no other can fail the read."""

import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from treadle.data.read.base import SAMPLE, Records
from treadle.data.read.fields import Fields
from treadle.data.read.nested import top_name
from treadle.data.read.raw import BLOCK, Blocks, Fault, Piece
from treadle.storage import is_url


class Unreadable:
    """Stands for a value that Python has no form for, such as a date in the year 300,000."""


def _values(array: Any) -> list[Any]:
    import pyarrow

    with suppress(Exception):  # Each type fails in a way of its own.
        return array.to_pylist()
    if pyarrow.types.is_struct(array.type):
        names, fields = [field.name for field in array.type], map(_values, array.flatten())
        return [dict(zip(names, row, strict=True)) for row in zip(*fields, strict=True)]
    if len(array) > 1:
        return _values(array[: len(array) // 2]) + _values(array[len(array) // 2 :])
    if array.type in (pyarrow.string(), pyarrow.large_string(), pyarrow.string_view()):
        return array.cast(pyarrow.large_binary()).to_pylist()  # It is not UTF-8, which its user will say.
    return [Unreadable()]


def _size(array: Any) -> int:
    """Its bytes, with a value that many rows share counted for each."""
    import pyarrow

    return (array.dictionary_decode() if pyarrow.types.is_dictionary(array.type) else array).nbytes


class _Columnar(Records):
    unit = "row"
    done = 0

    def _names(self) -> list[str]:
        raise NotImplementedError

    def _batches(self, piece: Piece, columns: list[str]) -> Iterator[tuple[int, Any] | Fault]:
        """Record batches of about a BLOCK, each with the number of its first row."""
        raise NotImplementedError

    def sizes(self) -> Iterator[int]:
        with suppress(*_errors()):  # Reading it will tell what is wrong.
            for item in self._batches(self.piece, self._names()):
                if not isinstance(item, Fault):
                    yield sum(map(_size, item[1].columns))

    def _sample(self, wanted: str | None) -> list[Any]:
        """A column at a time, and one that cannot be read counts as null."""
        try:
            names = self._names()
        except _errors():
            return []  # Reading it will tell what is wrong.
        sample: list[dict[str, Any]] = [dict.fromkeys(names) for _ in range(SAMPLE)]
        rows = 0
        for name in [wanted or "text"] if (wanted or "text") in names else names:
            items = (
                item for item in self._rows(Piece(self.piece.path, 0), [name]) if isinstance(item, tuple)
            )
            for row, (record, (_, cell)) in enumerate(zip(sample, items, strict=False), 1):
                record |= cell
                rows = max(rows, row)
        return sample[:rows]

    def _records(self, blocks: Blocks, fields: Fields | None) -> Iterator[tuple[int, Any] | Fault]:
        try:
            names = self._names()
        except _errors() as error:
            yield Fault(1, f"the file is truncated or damaged ({error})", hides=True)
            return
        if fields and self.documents:
            named = {top_name(path, names) for path in fields}
            names = [name for name in names if name in named or self.documents.needs(name)]
        yield from self._rows(blocks.piece, names)

    def _rows(self, piece: Piece, columns: list[str]) -> Iterator[tuple[int, Any] | Fault]:
        for item in self._batches(piece, columns):
            if isinstance(item, Fault):
                yield item
                continue
            first, batch = item
            names, values = batch.schema.names, [_values(column) for column in batch.columns]
            rows = zip(*values, strict=True) if values else [()] * len(batch)
            yield from enumerate((dict(zip(names, row, strict=True)) for row in rows), first)


def _errors() -> tuple[type[Exception], ...]:
    import pyarrow

    return pyarrow.ArrowException, OSError, UnicodeDecodeError


def _rows_at_once(rows: int, size: int) -> int:
    return min(1024, max(1, BLOCK * rows // max(1, size)))


class Parquet(_Columnar):
    format = "Parquet"

    def divide(self, size: int) -> list[Piece]:
        try:
            metadata = self._open().metadata
        except _errors():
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
        source = self.piece.path.open("rb") if is_url(self.piece.path) else self.piece.path
        return pyarrow.parquet.ParquetFile(source, buffer_size=BLOCK, pre_buffer=False)

    def _names(self) -> list[str]:
        return self._open().schema_arrow.names

    def _batches(self, piece: Piece, columns: list[str]) -> Iterator[tuple[int, Any] | Fault]:
        file = self._open()
        groups = [file.metadata.row_group(group) for group in range(file.num_row_groups)]
        firsts = list(itertools.accumulate((group.num_rows for group in groups), initial=1))
        chosen = range(len(groups))[piece.start : piece.stop]
        rows, done = max(1, sum(groups[group].num_rows for group in chosen)), 0
        for group in chosen:
            row, at_once = firsts[group], _rows_at_once(groups[group].num_rows, groups[group].total_byte_size)
            try:
                for batch in file.iter_batches(at_once, [group], columns, use_threads=False):
                    yield row, batch
                    row, done = row + len(batch), done + len(batch)
                    self.done = piece.size * done // rows
            except _errors() as error:
                yield Fault(row, f"the row group is damaged ({error})", hides=True)


class Arrow(_Columnar):
    """Arrow's file form, which Feather is, and its stream form, which the `datasets` library saves."""

    format = "Arrow"

    def divide(self, size: int) -> list[Piece]:
        return [self.piece]

    def _open(self, file: Any, columns: list[int] | None = None) -> Any:
        from pyarrow import ipc

        opener = ipc.open_file if self._head.startswith(b"ARROW1") else ipc.open_stream
        return opener(file, options=ipc.IpcReadOptions(included_fields=columns, use_threads=False))

    def _names(self) -> list[str]:
        with self.piece.path.open("rb") as file:
            return self._open(file).schema.names

    def _batches(self, piece: Piece, columns: list[str]) -> Iterator[tuple[int, Any] | Fault]:
        row, wanted = 1, [place for place, name in enumerate(self._names()) if name in columns]
        try:
            with piece.path.open("rb") as file:
                for batch in self._stored_batches(file, wanted):
                    batch.validate()
                    at_once = _rows_at_once(len(batch), batch.nbytes)
                    for first in range(0, len(batch), at_once):
                        yield row + first, batch.slice(first, at_once)
                    row, self.done = row + len(batch), min(piece.size, file.tell())
        except _errors() as error:
            yield Fault(row, f"the file is truncated or damaged ({error})", hides=True)

    def _stored_batches(self, file: Any, columns: list[int]) -> Iterator[Any]:
        reader = self._open(file, columns)
        if self._head.startswith(b"ARROW1"):
            yield from map(reader.get_batch, range(reader.num_record_batches))
            return
        yield from reader
        # The library also stops quietly at a cut between batches, and at zeros in place of one.
        file.seek(-8, os.SEEK_CUR)
        if file.read(9) != b"\xff\xff\xff\xff\0\0\0\0":
            raise OSError("the mark that ends the stream is not at its end")
