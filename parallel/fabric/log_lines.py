"""Streams a log as clean ASCII lines in constant memory, however a launcher or a terminal has treated it."""

import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from treadle.errors import InputError
from treadle.terminal import warn

BLOCK = 1 << 20
_COLOUR = re.compile(rb"(?:\x1b|\\u001b|\\033|#033)\[[0-9;?]*[A-Za-z]")
# NCCL writes plain ASCII. Dropping every other byte also reads UTF-16 and byte-order marks.
_STRAY = bytes(byte for byte in range(256) if not (32 <= byte < 127 or byte in b"\t\n\r\x1b"))
_OTHER_ARCHIVES = (b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")


def line_batches(path: Path) -> Iterator[list[bytes]]:
    """Lines with their endings, about a megabyte at a time. A line that was cut short has no ending."""
    rest = b""
    for block in _blocks(path):
        text = rest + block.translate(None, _STRAY)
        # A final \r waits for the \n that may follow it.
        end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
        if len(text) - end > BLOCK:  # A line without end is passed on in pieces, split between records.
            last = text.rfind(b"NCCL ", -1000)
            end = last - 100 if last >= 0 else len(text) - 200
        text, rest = text[:end], text[end:]
        yield _COLOUR.sub(b"", text).splitlines(keepends=True)
    yield _COLOUR.sub(b"", rest).splitlines(keepends=True)


def _blocks(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as raw:
            head = raw.peek(8)
            if head.startswith(_OTHER_ARCHIVES):
                raise InputError(f"{path} is an archive other than gzip. Unpack it first.")
            file = gzip.GzipFile(fileobj=raw) if head.startswith(b"\x1f\x8b") else raw
            while block := file.read1(BLOCK):  # Unlike read, it loses nothing ahead of a damaged end.
                yield block
    except (EOFError, zlib.error, gzip.BadGzipFile):
        warn(f"{path} is a damaged gzip file. Only the part before the damage was read.")
    except OSError as error:
        raise InputError(f"Cannot read the log {path}: {error.strerror}. Check the path.") from None
