"""Many files read in place as one long array."""

import bisect
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from treadle.errors import InputError


class Extent(NamedTuple):
    """`length` numbers of type `dtype`, from byte `offset` of a file."""

    path: str
    dtype: np.dtype
    length: int
    offset: int = 0


class _OpenFile:
    """A descriptor that stays open until the cache and every reading thread have let go of it."""

    descriptor = -1

    def __init__(self, path: str) -> None:
        try:
            self.descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Restore the file.") from None

    def __del__(self, close=os.close) -> None:  # type: ignore[no-untyped-def]  # noqa: ANN001
        if self.descriptor >= 0:
            close(self.descriptor)


@functools.lru_cache(maxsize=128)  # One limit for all streams, well under the usual 256 or 1,024 open files.
def _open(path: str, stream: int) -> _OpenFile:
    return _OpenFile(path)


class Stream:
    """Extents end to end. It uses pread, since a memory map reads far more than a window from a cold disk."""

    _serials = itertools.count()

    def __init__(self, extents: Iterable[Extent], limit: int | None = None) -> None:
        """With `limit`, reading a number that is negative or not below it is an error."""
        self.extents = [extent for extent in extents if extent.length]
        self.limit = limit
        self._starts = [0, *itertools.accumulate(extent.length for extent in self.extents)]
        self._serial = next(self._serials)  # A later stream must not be given a file that was since replaced.

    def __len__(self) -> int:
        return self._starts[-1]

    def select(self, ranges: Iterable[tuple[int, int]]) -> "Stream":
        """The stream of these (start, stop) ranges alone."""
        return Stream(
            (part for start, stop in ranges for part in self._parts(start, stop - start)), self.limit
        )

    def read(self, start: int, length: int) -> np.ndarray:
        """`length` numbers from `start`. After the last comes the first again."""
        parts = [self._read(part) for part in self._parts(start, length)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts or [np.zeros(0, np.uint8)])

    def gather(self, starts: Sequence[int], length: int, dtype: np.dtype) -> np.ndarray:
        """dtype[len(starts), length], with `read(start, length)` in each row."""
        rows = np.empty((len(starts), length), dtype)
        size = length * dtype.itemsize
        for row, start in zip(rows, starts, strict=True):
            # Nearly every row lies in one file that has the right type, and is read straight into place.
            index = bisect.bisect_right(self._starts, start) - 1
            path, stored, available, offset = self.extents[index]
            skip = start - self._starts[index]
            if stored == dtype and skip + length <= available:
                file = _open(path, self._serial)
                if os.preadv(file.descriptor, [row], offset + skip * dtype.itemsize) == size:
                    continue
            row[:] = self.read(start, length)
        if self.limit is not None and rows.size and rows.max() >= self.limit:
            self.read(starts[int(rows.max(axis=1).argmax())], length)  # Raises, and names the file.
        return rows

    def _parts(self, start: int, length: int) -> Iterator[Extent]:
        while length > 0:
            start %= len(self)
            index = bisect.bisect_right(self._starts, start) - 1
            path, dtype, available, offset = self.extents[index]
            skip = start - self._starts[index]
            taken = min(length, available - skip)
            yield Extent(path, dtype, taken, offset + skip * dtype.itemsize)
            start, length = start + taken, length - taken

    def _read(self, part: Extent) -> np.ndarray:
        numbers = np.empty(part.length, part.dtype)
        file, rest = _open(part.path, self._serial), numbers.view(np.uint8)
        while len(rest):
            done = os.preadv(file.descriptor, [rest.data], part.offset + numbers.nbytes - len(rest))
            if not done:
                raise InputError(f"{part.path} has become shorter since it was opened. Restore the file.")
            rest = rest[done:]
        if self.limit is not None and not 0 <= numbers.min() <= numbers.max() < self.limit:
            wrong = numbers.min() if numbers.min() < 0 else numbers.max()
            raise InputError(
                f"{part.path} holds token id {wrong}, and the tokenizer has only {self.limit} ids. "
                "Name the tokenizer that made the file (data.tokenizer, or --tokenizer), or restore it."
            )
        return numbers
