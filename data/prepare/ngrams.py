"""Finds the documents that share a run of words with an evaluation set.

Case, punctuation and the kind of white space do not count. Each Chinese or Japanese character is a word.
"""

import functools
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

from treadle.data.prepare import engine
from treadle.data.read.raw import BLOCK, Fault, Piece
from treadle.data.read.readers import open_reader
from treadle.data.read.sources import Sources
from treadle.data.read.text import Part
from treadle.data.store.writer import PartialFile
from treadle.errors import InputError
from treadle.files import Location

_IGNORED, _LETTER, _SPACE, _IDEOGRAPH = range(4)
_BASE = 0x9E3779B97F4A7C15  # Odd, so that it has an inverse modulo 2**64.
_OVERLAP = 2**14  # Characters of a long document's part that are read again with the next.


@functools.cache
def _classes() -> np.ndarray:
    """uint8: the class of each code point."""
    characters = np.arange(sys.maxunicode + 1, dtype=np.uint32).view("U1")
    classes = np.strings.isalnum(characters) * np.uint8(_LETTER)
    for first, stop in ((0x3040, 0x3100), (0x3400, 0xA000), (0x20000, 0x40000)):
        classes[first:stop] *= _IDEOGRAPH
    classes[np.strings.isspace(characters)] = _SPACE
    return classes


@functools.lru_cache(maxsize=2)
def _powers(base: int, bits: int) -> np.ndarray:
    return np.cumprod(np.full(2**bits, base, np.uint64))


def _hash(texts: list[str], words: int) -> tuple[np.ndarray, np.ndarray]:
    """A uint64 for each run of `words` words within a text, and the index of that text."""
    plain = [unicodedata.normalize("NFKC", text).casefold() + " " for text in texts]
    codes = np.frombuffer("".join(plain).encode("utf-32-le", "surrogatepass"), "<u4")
    classes = _classes().take(codes)
    places = np.flatnonzero(classes)
    classes = classes.take(places)
    letters = classes != _SPACE
    begins = letters.copy()
    begins[1:] &= (classes[:-1] != _LETTER) | (classes[1:] == _IDEOGRAPH)
    places, starts = places[letters], np.flatnonzero(begins[letters])
    if len(starts) < words:
        return np.zeros(0, np.uint64), np.zeros(0, np.int64)
    # A polynomial in the letters, of which any stretch is the difference of two running sums.
    bits = max(16, len(places).bit_length())
    terms = codes.take(places) * _powers(_BASE, bits)[: len(places)]
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(np.add.reduceat(terms, starts))])
    count = len(starts) - words + 1
    hashes = (sums[words:] - sums[:count]) * _powers(pow(_BASE, -1, 2**64), bits).take(starts[:count])
    owners = np.searchsorted(np.cumsum(list(map(len, plain))), places.take(starts), "right")
    within = owners[:count] == owners[words - 1 :]
    return hashes[within], owners[:count][within]


class _Runs:
    """Hashes documents that come in parts, with the runs that cross from one part into the next."""

    def __init__(self, words: int) -> None:
        self._words, self._tail = words, ""

    def of(self, parts: list[Part]) -> tuple[np.ndarray, np.ndarray]:
        texts = []
        for part in parts:
            texts.append(self._tail + part.text)
            self._tail = "" if part.last else texts[-1][-_OVERLAP:]
        return _hash(texts, self._words)


class Index(_Runs):
    """The hashes that `write_index` wrote. They stay on disk."""

    def __init__(self, path: Location, words: int) -> None:
        super().__init__(words)
        self._known = engine.mapped(path)

    def matches(self, parts: list[Part]) -> np.ndarray:
        """bool[len(parts)]: which share a run with the evaluation sets."""
        hashes, owners = self.of(parts)
        ordered = np.sort(hashes)  # In order, the searches stay in the processor's cache.
        found = ordered[self._known.take(np.searchsorted(self._known, ordered), mode="clip") == ordered]
        return np.bincount(owners[np.isin(hashes, found)], minlength=len(parts)) > 0


def write_index(path: Location, sources: Sources, words: int) -> dict[str, int]:
    """Writes the sorted hashes of the runs in `sources`. Counts the `records` and those `too_short`."""
    counts, runs = Counter(records=0, too_short=0), _Runs(words)

    def chunks() -> Iterator[np.ndarray]:
        for parts in _batches(sources, words):
            hashes, owners = runs.of(parts)
            whole = np.array([part.first and part.last for part in parts], bool)
            counts["too_short"] += int(np.sum(whole & (np.bincount(owners, minlength=len(parts)) == 0)))
            counts["records"] += sum(part.last for part in parts)
            yield hashes[:, None]

    with ExitStack() as cleanup:
        file = PartialFile(path.parent, cleanup)
        for hashes in engine.query("SELECT run FROM numbers ORDER BY run", ["run"], chunks(), path.parent):
            file.write(hashes.data)
        if not file.size:
            raise InputError(
                f"{sources.name} has no text of {words} words, so --exclude could match nothing. "
                "Check the path, or lower --exclude-words."
            )
        file.finish(path)
    return dict(counts)


def _batches(sources: Sources, words: int) -> Iterator[list[Part]]:
    parts: list[Part] = []
    size = 0
    for file in (file for file in sources.files if not file.left_out):
        if (reader := open_reader(piece := Piece(file.path, file.size))) is None:
            raise InputError(f"{file.path} is a binary file. Give --exclude files of text or records only.")
        if reader.header and len(_hash([reader.header], words)[0]):  # MMLU's tables start with a question.
            parts.append(Part(reader.header))
        for item in reader.read_everything():
            if isinstance(item, Fault):
                raise InputError(f"{item.describe(piece, reader.unit)}. Fix it: --exclude skips nothing.")
            parts.append(item)
            if (size := size + len(item.text) + 100) >= BLOCK:
                yield parts
                parts, size = [], 0
        file.check_unchanged()
    yield parts
