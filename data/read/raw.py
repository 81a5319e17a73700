"""A file as blocks of UTF-8, whatever its compression and encoding, and the faults found in it."""

import codecs
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle.data.read import compression
from treadle.data.rules import Doubt
from treadle.errors import InputError
from treadle.storage import Location

BLOCK = 2**20


class Piece(NamedTuple):
    """A stretch of a file that one worker reads: bytes, or Parquet row groups. No `stop` means to the end."""

    path: Location
    size: int
    """Its share of the bytes on disk."""
    start: int = 0
    stop: int | None = None


@dataclass
class Fault:
    """Something wrong at a line, which is counted from the start of the piece."""

    line: int
    reason: str
    hides: bool = False
    """Whether an unknown number of records after it cannot be read."""
    doubt: Doubt | None = None

    @classmethod
    def of(cls, line: int, error: ValueError) -> "Fault":
        return cls(line, str(error), doubt=error if isinstance(error, Doubt) else None)

    def refuse(self, piece: Piece, unit: str, *, skip_bad: bool) -> None:
        """Raises an InputError, unless `skip_bad` lets the record be left out."""
        skippable = self.doubt is None or self.doubt.skippable
        if skip_bad and skippable:
            return
        fix = self.doubt.fix if self.doubt else "Fix it."
        if skippable:
            fix += " To skip and count such records, add --skip-bad (data.skip_bad=true in a config)."
        raise InputError(f"{self.describe(piece, unit)}. {fix}")

    def describe(self, piece: Piece, unit: str = "line") -> str:
        line = self.line
        if piece.start and unit == "line":
            line += sum(block.count(b"\n") for block in Blocks(Piece(piece.path, 0, 0, piece.start)))
        return f"{piece.path}, {unit} {line}: {self.reason}"


class Damaged(Exception):
    """The rest of a file cannot be read."""


@contextmanager
def reading(path: Location) -> Iterator[Any]:
    """The open file. What its content makes a decoder raise becomes Damaged."""
    try:
        with path.open("rb") as file:
            yield file
    except compression.errors() as error:
        if isinstance(error, OSError) and error.errno:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the file.") from None
        raise Damaged(f"the file is truncated or damaged ({error})") from None


class Blocks:
    """Iterates over a piece as blocks of UTF-8, without a byte-order mark. They may end mid-character."""

    def __init__(self, piece: Piece, size: int = BLOCK) -> None:
        self.piece, self._size = piece, size
        self.done = 0
        """Bytes on disk that have been read."""
        self.splittable = False
        """Whether the blocks are the bytes on disk, so that a piece can start anywhere. Set by the first."""
        self.skipped = 0
        """The length of the byte-order mark, where the file is splittable."""
        self.head = b""
        """The first bytes of the file, decompressed and not decoded."""

    def __iter__(self) -> Iterator[bytes]:
        with reading(self.piece.path) as file:
            yield from self._decode(file)

    def _decode(self, file: Any) -> Iterator[bytes]:
        _, _, start, stop = self.piece
        stream = file if start else compression.decompress(file)
        self.head = b"" if start else stream.peek(4096)[:4096]
        encoding = json.detect_encoding(self.head)  # One of Unicode's. It guesses at no code page.
        is_utf8 = encoding in ("utf-8", "utf-8-sig")
        self.splittable = stream is file and is_utf8
        self.skipped = len(codecs.BOM_UTF8) if encoding == "utf-8-sig" else 0
        file.seek(start + self.skipped) if stream is file else stream.read(self.skipped)
        # Lone surrogates pass into the UTF-8, where a reader refuses them and knows the line.
        decoder = None if is_utf8 else codecs.getincrementaldecoder(encoding)("surrogatepass")
        while block := stream.read1(self._size if stop is None else min(self._size, stop - file.tell())):
            self.done = file.tell() - start
            yield decoder.decode(block).encode(errors="surrogatepass") if decoder else block
        if decoder:
            decoder.decode(b"", final=True)


def undecodable(error: UnicodeDecodeError) -> str:
    return f"byte 0x{error.object[error.start]:02x} is not UTF-8 (iconv converts other encodings)"
