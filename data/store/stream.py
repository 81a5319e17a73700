"""Many files read in place as one long array, with each block checked against its hash."""

import bisect
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from xxhash import xxh3_64, xxh3_64_digest

from treadle.errors import InputError
from treadle.storage import is_url, overlapped

BLOCK = 4096
"""Bytes under one checksum. It is a page, so reading whole blocks costs the disk nothing more."""
CHECKSUM = 8  # Bytes.
checksum = xxh3_64_digest


def block_checksums(data: bytes | memoryview) -> bytes:
    """The checksum of each block, of which the last may be short."""
    return b"".join([checksum(data[start : start + BLOCK]) for start in range(0, len(data), BLOCK)])


class DocumentHashes:
    """Hashes the documents of a stream of tokens that comes a chunk at a time."""

    def __init__(self) -> None:
        self._unfinished = xxh3_64()

    def add(self, tokens: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """uint64[len(ends)]: a hash for each document that ends at these positions of `tokens`."""
        data, edges, digests = tokens.view(np.uint8).data, (ends * tokens.itemsize).tolist(), []
        if edges:
            self._unfinished.update(data[: edges[0]])
            digests = [self._unfinished.digest()]
            digests += [xxh3_64_digest(data[a:b]) for a, b in itertools.pairwise(edges)]
            self._unfinished.reset()
        self._unfinished.update(data[edges[-1] if edges else 0 :])
        return np.frombuffer(b"".join(digests), ">u8").astype("<u8")


T = TypeVar("T")


class Extent(NamedTuple):
    """`length` numbers of type `dtype`, from byte `offset` of a file."""

    path: str
    dtype: np.dtype
    length: int
    offset: int = 0
    checksums: tuple[str, int] | None = None
    """The file that lists the checksums of this one's blocks, and the byte at which they start."""
    version: str | None = None
    """For an object in a bucket: reading any other version of it is an error."""


class _OpenFile:
    """A descriptor that stays open until the cache and every reading thread have let go of it."""

    descriptor = -1

    def __init__(self, path: str) -> None:
        try:
            self.descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Restore the file.") from None

    def read(self, size: int, at: int) -> bytes:
        return os.pread(self.descriptor, size, at)

    def __del__(self, close=os.close) -> None:  # type: ignore[no-untyped-def]  # noqa: ANN001
        if self.descriptor >= 0:
            close(self.descriptor)


@functools.lru_cache(maxsize=128)  # One limit for all streams, well under the usual 256 or 1,024 open files.
def _open(path: str, stream: int) -> _OpenFile:
    return _OpenFile(path)


@functools.lru_cache(maxsize=4096)  # 16 MB, which are the checksums of 8 GB.
def _page(path: str, stream: int, number: int) -> bytes:
    file = _open(path, stream)
    return os.pread(file.descriptor, BLOCK, number * BLOCK)


class Stream:
    """Extents end to end. It uses pread, since a memory map reads far more than a window from a cold disk."""

    _serials = itertools.count()

    def __init__(self, extents: Iterable[Extent], limit: int | None = None, hold: object = None) -> None:
        """With `limit`, reading a number that is negative or not below it is an error.

        `hold` is kept for as long as this stream, or a selection from it, can be read.
        """
        self.extents = [extent for extent in extents if extent.length]
        self.limit, self._hold = limit, hold
        self._starts = [0, *itertools.accumulate(extent.length for extent in self.extents)]
        self._origins = self._starts
        self.remote = bool(self.extents) and is_url(self.extents[0].path)
        """Whether each read may wait for a bucket."""
        self._serial = next(self._serials)  # A later stream must not be given a file that was since replaced.

    def __len__(self) -> int:
        return self._starts[-1]

    def select(self, ranges: Iterable[tuple[int, int]]) -> "Stream":
        """The stream of these (start, stop) ranges alone."""
        parts = [part for start, stop in ranges for part in self._parts(start, stop - start)]
        extents = []
        for index, skip, length in parts:
            extent = self.extents[index]
            extents.append(
                extent._replace(length=length, offset=extent.offset + skip * extent.dtype.itemsize)
            )
        selection = Stream(extents, self.limit, self._hold)
        selection._origins = [self._origins[index] + skip for index, skip, _ in parts]
        return selection

    def origins(self, start: int, length: int) -> list[tuple[int, int]]:
        """The (start, stop) ranges that `read(start, length)` covers in the stream before any `select`."""
        ranges: list[tuple[int, int]] = []
        for index, skip, taken in self._parts(start, length):
            first = self._origins[index] + skip
            ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == first else first, first + taken))
        return ranges

    def place(self, position: int) -> tuple[Extent, int]:
        """The extent that holds a position, and the numbers before it there."""
        index, skip, _ = next(self._parts(position, 1))
        return self.extents[index], skip

    def read(self, start: int, length: int) -> np.ndarray:
        """`length` numbers from `start`. After the last comes the first again."""
        parts = [self._read(self.extents[index], *part) for index, *part in self._parts(start, length)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts or [np.zeros(0, np.uint8)])

    def map(self, read: Callable[..., T], items: Iterable) -> Iterator[T]:
        """As the built-in, for a function that reads this stream. From a bucket, many calls wait at once."""
        return overlapped(read, items, self.remote)

    def gather(self, starts: Sequence[int], length: int, dtype: np.dtype) -> np.ndarray:
        """dtype[len(starts), length], with `read(start, length)` in each row."""
        rows, serial = np.empty((len(starts), length), dtype), self._serial
        if self.remote:
            fetched = overlapped(lambda start: self.read(start, length), starts, len(starts) > 1)
            for row, numbers in enumerate(fetched):
                rows[row] = numbers
            return rows
        width, size = dtype.itemsize, length * dtype.itemsize
        # A row meets the fewest blocks that could hold it, or one more if it begins past their `spare` bytes.
        spare = -size % BLOCK
        buffer = memoryview(bytearray(size + spare + BLOCK))
        spans = [
            ([view], [view[at : at + BLOCK] for at in range(0, len(view), BLOCK)])
            for view in (buffer[:-BLOCK], buffer)
        ]
        flat, last = rows.reshape(-1).view(np.uint8).data, -1
        for row, start in enumerate(starts):
            # Nearly every row lies in one file that has the right type. Python's cost for each call is then
            # most of a feed's, so this is `_bytes` laid out flat. Whatever is unusual goes to `read`.
            if (index := bisect.bisect_right(self._starts, start) - 1) != last:
                last, (path, stored, available, offset, checksums, _) = index, self.extents[index]
                room = available - length if stored == dtype else -1
                file = _open(path, serial)
            if (skip := start - self._starts[index]) <= room:
                at, place = offset + skip * width, row * size
                if checksums:
                    lead = at % BLOCK
                    view, blocks = spans[lead > spare]
                    page, first = divmod(checksums[1] + at // BLOCK * CHECKSUM, BLOCK)
                    done = os.preadv(file.descriptor, view, at - lead)
                    actual = b"".join(map(checksum, blocks))
                    if done >= lead + size and _page(checksums[0], serial, page).startswith(actual, first):
                        flat[place : place + size] = buffer[lead : lead + size]
                        continue
                elif os.preadv(file.descriptor, [flat[place : place + size]], at) == size:
                    continue
            rows[row] = self.read(start, length)
        if self.limit is not None and rows.size and rows.max() >= self.limit:
            self.read(starts[int(rows.max(axis=1).argmax())], length)  # Raises, and names the file.
        return rows

    def _parts(self, start: int, length: int) -> Iterator[tuple[int, int, int]]:
        """For each extent that the range meets: its index, the numbers to skip, and those to take."""
        while length > 0:
            start %= len(self)
            index = bisect.bisect_right(self._starts, start) - 1
            skip = start - self._starts[index]
            taken = min(length, self.extents[index].length - skip)
            yield index, skip, taken
            start, length = start + taken, length - taken

    def _read(self, extent: Extent, skip: int, length: int) -> np.ndarray:
        width = extent.dtype.itemsize
        numbers = np.frombuffer(
            self._bytes(extent, extent.offset + skip * width, length * width), extent.dtype
        )
        if self.limit is not None and not 0 <= numbers.min() <= numbers.max() < self.limit:
            wrong = numbers.min() if numbers.min() < 0 else numbers.max()
            raise InputError(
                f"{extent.path} holds token id {wrong}, and the tokenizer has only {self.limit} ids. "
                "Name the tokenizer that made the file (data.tokenizer, or --tokenizer), or restore it."
            )
        return numbers

    def _bytes(self, extent: Extent, offset: int, size: int) -> bytes:
        """Bytes of the extent's file. Where it has checksums, their whole blocks are read and checked."""
        lead, trail = (offset % BLOCK, -(offset + size) % BLOCK) if extent.checksums else (0, 0)
        first, read = offset - lead, self._reader(extent.path, extent.version, BLOCK)
        data = read(lead + size + trail, first)
        while len(data) < lead + size:  # One call reads 2 GB at most.
            if not (more := read(lead + size + trail - len(data), first + len(data))):
                raise InputError(f"{extent.path} has become shorter since it was opened. Restore the file.")
            data += more
        if extent.checksums:
            path, listed = extent.checksums
            actual, read = block_checksums(data), self._reader(path, None, BLOCK // 2)
            if actual != read(len(actual), listed + first // BLOCK * CHECKSUM):
                raise InputError(
                    f"{extent.path} is damaged: bytes {first:,} to {first + len(data):,} do not match "
                    f"{path}. Copy the dataset again, or delete it and prepare it anew."
                )
        return data[lead : lead + size]

    def _reader(self, path: str, version: str | None, block: int) -> Callable[[int, int], bytes]:
        """Takes a size and an offset. From a bucket, it fetches and keeps whole blocks of `block` bytes."""
        if not self.remote:
            return _open(path, self._serial).read
        from treadle.data.store.remote import blocks

        return functools.partial(blocks.read, path, version or self._serial, block=block)
