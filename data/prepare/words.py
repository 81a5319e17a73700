"""Hashes the runs of words in texts.

Case, punctuation and the kind of white space do not count. Each Chinese or Japanese character is a word.
"""

import functools
import sys
import unicodedata

import numpy as np

_IGNORED, _LETTER, _SPACE, _IDEOGRAPH = range(4)
_BASE = 0x9E3779B97F4A7C15  # Odd, so that it has an inverse modulo 2**64.


@functools.cache
def _classes() -> np.ndarray:
    """uint8: the class of each code point."""
    characters = np.arange(sys.maxunicode + 1, dtype=np.uint32).view("U1")
    classes = np.strings.isalnum(characters) * np.uint8(_LETTER)
    for first, stop in ((0x3040, 0x3100), (0x3400, 0xA000), (0x20000, 0x40000)):
        classes[first:stop] *= _IDEOGRAPH
    classes[np.strings.isspace(characters)] = _SPACE
    return classes


@functools.lru_cache(maxsize=4)
def _powers(base: int, bits: int) -> np.ndarray:
    return np.cumprod(np.full(2**bits, base, np.uint64))


class Words:
    """The words of some texts, numbered from 0 through all of them."""

    def __init__(self, texts: list[str]) -> None:
        plain = [unicodedata.normalize("NFKC", text).casefold() + " " for text in texts]
        self._text, self._text_ends = "".join(plain), np.cumsum(list(map(len, plain)), dtype=np.int64)
        self._codes = np.frombuffer(self._text.encode("utf-32-le", "surrogatepass"), "<u4")
        classes = _classes().take(self._codes)
        places = np.flatnonzero(classes)
        classes = classes.take(places)
        letters = classes != _SPACE
        begins = letters.copy()
        begins[1:] &= (classes[:-1] != _LETTER) | (classes[1:] == _IDEOGRAPH)
        places, starts = places[letters], np.flatnonzero(begins[letters])
        # A polynomial in the letters, of which any stretch is the difference of two running sums.
        bits = max(16, len(places).bit_length())
        terms = self._codes.take(places) * _powers(_BASE, bits)[: len(places)]
        self._sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(np.add.reduceat(terms, starts))])
        self._scales = _powers(pow(_BASE, -1, 2**64), bits).take(starts)
        self._places = places.take(starts)
        self.owners = np.searchsorted(self._text_ends, self._places, "right")
        """For each word, the index of its text."""

    def runs(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """A uint64 for each run of `length` words within a text, and the number of its first word."""
        count = max(0, len(self.owners) - length + 1)
        hashes = (self._sums[length:] - self._sums[:count]) * self._scales[:count]
        within = self.owners[:count] == self.owners[length - 1 :]
        return hashes[within], np.flatnonzero(within)

    def hash_of(self, first: int, length: int) -> int:
        """What `runs` gives for one run."""
        return (int(self._sums[first + length]) - int(self._sums[first])) * int(self._scales[first]) % 2**64

    def lines(self) -> np.ndarray:
        """For each word, a number that grows from line to line of its text."""
        return np.searchsorted(np.flatnonzero(self._codes == ord("\n")), self._places)

    def phrase(self, first: int, length: int) -> str:
        """A run, for a person to read."""
        stop = self._text_ends[self.owners[first]]
        if first + length < len(self._places):
            stop = min(stop, self._places[first + length])
        return " ".join(self._text[self._places[first] : stop].split())
