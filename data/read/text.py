"""Plain text. A file is one document of any size, which goes to the tokenizer in parts."""

import codecs
import io
import re
from collections.abc import Generator, Iterator
from typing import NamedTuple

from treadle.data.read.raw import BLOCK, Blocks, Damaged, Fault, Piece

# Places where tokenizers end a token anyway, so that the parts give the tokens of the whole: between a word
# and the space before the next, and after a lone newline. Each matches what comes before the cut.
_CUTS = (r"[^\W\d_](?= [A-Za-z])", r"\S\n(?=[^\s/])", r"\S(?= \S)", r"\w(?=[。，、！？])")
_SEARCH = 2**16
_NOT_UTF8 = re.compile("[\udc80-\udcff]")


class Part(NamedTuple):
    """Some of a document."""

    text: str
    first: bool = True
    last: bool = True


def find_cut(text: str, near: int) -> int:
    """The best place to cut `text` shortly after `near`."""
    matches = (re.compile(pattern).search(text, near, near + _SEARCH) for pattern in _CUTS)
    return next((match.end() for match in matches if match), near)


def find_byte_cut(window: bytes) -> int | None:
    """A safe place to cut some bytes of UTF-8, if there is one."""
    match = re.search(rb"[A-Za-z](?= [A-Za-z])", window) or re.search(rb"\S\r?\n(?=[^\s/])", window)
    return match.end() if match else None


def parts(text: str) -> list[Part]:
    """A document in parts that are small enough for the tokenizer's memory."""
    start, pieces = 0, []
    while len(text) - start > BLOCK + _SEARCH:
        stop = find_cut(text, start + BLOCK)
        pieces.append(Part(text[start:stop], not start, last=False))
        start = stop
    pieces.append(Part(text[start:], not start))
    return pieces


def read_text(blocks: Blocks, piece: Piece) -> Generator[Part | Fault, None, int]:
    """The parts of a piece, with every line ending as \\n. A line that is not UTF-8 is a Fault instead.

    Returns the number of lines that ended.
    """
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")("surrogateescape"), True)
    text, line, first = "", 1, not piece.start
    try:
        for block in blocks:
            text += decoder.decode(block)
            while len(text) > BLOCK + _SEARCH:
                cut = find_cut(text, BLOCK)
                if not _is_sound(text):  # A bad line goes whole, wherever the cut would have fallen.
                    cut = text.rfind("\n") + 1 or cut
                yield from _sift(Part(text[:cut], first, last=False), line)
                text, line, first = text[cut:], line + text.count("\n", 0, cut), False
        text += decoder.decode(b"", final=True)
    except Damaged as error:
        yield Fault(line + text.count("\n"), str(error), hides=True)
    yield from _sift(Part(text, first, last=piece.stop is None), line)
    return line - 1 + text.count("\n")


def _is_sound(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())  # Several times faster than a search.
    except UnicodeEncodeError:
        return False


def _sift(part: Part, first_line: int) -> Iterator[Part | Fault]:
    if not _is_sound(part.text):
        kept = []
        for line, text in enumerate(io.StringIO(part.text), first_line):
            if bad := _NOT_UTF8.search(text):
                yield Fault(
                    line, f"byte 0x{ord(bad[0]) - 0xDC00:02x} is not UTF-8 (iconv converts other encodings)"
                )
            else:
                kept.append(text)
        part = part._replace(text="".join(kept))
    yield part
