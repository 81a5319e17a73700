"""Where a dataset's documents lie, and a hash of each that is the same however the tokens are stored."""

import bisect
import itertools
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from treadle.data.store.dataset import CHUNK, Dataset, shard_file
from treadle.data.store.hashes import DocumentHashes
from treadle.data.store.stream import Extent, Stream

LONGEST = 2**18
"""A document of more tokens is known by this many of its last, so that no hash reads without bound."""
_USUAL = 2**14  # Tokens that few documents exceed.
_AT_ONCE = 2**18  # Documents in a part, where their hashes are stored.


class Found(NamedTuple):
    """Documents, in order."""

    starts: np.ndarray
    stops: np.ndarray
    hashes: np.ndarray

    def where(self, chosen: np.ndarray) -> "Found":
        return Found(self.starts[chosen], self.stops[chosen], self.hashes[chosen])


def joined(parts: list[Found]) -> Found:
    nothing = Found(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.uint64))
    return Found(*map(np.concatenate, zip(nothing, *parts, strict=True)))


class Documents:
    """Reads a dataset's documents a range at a time, in any order and on any thread."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._tokenizer = dataset, dataset.tokenizer
        shards, framed = dataset.manifest.get("shards", []), self._tokenizer.bos_id == self._tokenizer.eos_id
        self._count = sum(shard["documents"] for shard in shards)
        # A text that spells the separator, and was read with --special-tokens, holds many documents.
        divided = dataset.mask is None and dataset.manifest.get("separators", 0) > self._count * (1 + framed)
        self._index = [] if divided else dataset.index or []
        self._firsts = [*(first for first, _ in self._index), len(dataset.tokens)]
        self._ends = [Stream([extent]) for _, extent in self._index]
        self._stored = bool(self._index and shards) and all("hashes" in shard["sha256"] for shard in shards)

    @property
    def cost(self) -> int:
        """About how many bytes it takes to read them all."""
        tokens, width = len(self._dataset.tokens), self._tokenizer.dtype.itemsize
        if not self._stored:
            return width * tokens
        return 16 * self._count + width * min(tokens, LONGEST * len(self._index))

    def parts(self) -> list[tuple[int, int]]:
        """Ranges that cover the dataset, each small enough to be read at once."""
        total = len(self._dataset.tokens)
        if not self._stored:
            return list(itertools.pairwise([*range(0, total, CHUNK), total]))
        edges = []
        for (first, stop), ends in zip(itertools.pairwise(self._firsts), self._ends, strict=True):
            count = -(-len(ends) // _AT_ONCE)
            edges += [first + (stop - first) * part // count for part in range(count)]
        return list(itertools.pairwise([*edges, total]))

    def ending_in(self, start: int, stop: int, longest: int = LONGEST) -> Found:
        """Those whose last token is in the range. One of more than `longest` tokens may get a wrong hash."""
        if not self._index:
            return self._by_separators(start, stop, longest)
        shards = range(bisect.bisect_right(self._firsts, start) - 1, bisect.bisect_left(self._firsts, stop))
        return joined([self._in_shard(shard, start, stop, longest) for shard in shards])

    def _in_shard(self, shard: int, start: int, stop: int, longest: int) -> Found:
        first, ends = self._firsts[shard], self._ends[shard]
        low, high = self._ended_by(shard, start), self._ended_by(shard, stop)
        if low == high:
            return joined([])
        stops = first + ends.read(low, high - low).astype(np.int64)
        starts = np.append(self._end_before(shard, low), stops[:-1])
        if not self._stored:
            begin = max(int(starts[0]), int(stops[0]) - longest)
            return _hashed(self._read(begin, int(stops[-1])), begin, starts, stops)
        assert self._dataset.folder
        path = shard_file(self._dataset.folder, self._dataset.manifest["shards"][shard]["name"], "hashes")
        hashes = Stream([Extent(path, np.dtype("<u8"), len(ends))]).read(low, high - low).copy()
        # What is stored covers only the part of a document that lies in its last shard.
        known_by = np.minimum(stops - starts, LONGEST)
        for at in np.flatnonzero((np.maximum(starts, first) != stops - known_by) & (known_by <= longest)):
            hashes[at] = xxh3_64_intdigest(self._read(int(stops[at] - known_by[at]), int(stops[at])).data)
        return Found(starts, stops, hashes)

    def _ended_by(self, shard: int, position: int) -> int:
        """How many of a shard's documents have ended by `position`."""
        first, ends = self._firsts[shard], self._ends[shard]
        if position <= first:
            return 0
        if position >= self._firsts[shard + 1]:
            return len(ends)
        return bisect.bisect_right(
            range(len(ends)), position - first, key=lambda at: int(ends.read(at, 1)[0])
        )

    def _end_before(self, shard: int, document: int) -> int:
        while shard and not document:
            shard, document = shard - 1, len(self._ends[shard - 1])
        return self._firsts[shard] + int(self._ends[shard].read(document - 1, 1)[0]) if document else 0

    def _by_separators(self, start: int, stop: int, longest: int) -> Found:
        for reach in (min(longest, _USUAL), longest):  # The first document may begin before the range.
            begin = max(0, start - reach - 1)
            tokens = self._read(begin, stop)
            last = tokens == self._tokenizer.eos_id
            if self._dataset.manifest and self._tokenizer.bos_id == self._tokenizer.eos_id:
                last &= np.append(False, ~last[:-1])  # One that follows another begins a document.
            if not begin or last[: start - begin].any():
                break
        last[-1] |= stop == len(self._dataset.tokens)
        edges = np.append(begin, begin + 1 + np.flatnonzero(last))
        inside = edges[1:] > start
        return _hashed(tokens, begin, edges[:-1][inside], edges[1:][inside])

    def _read(self, start: int, stop: int) -> np.ndarray:
        return self._dataset.tokens.read(start, stop - start).astype(self._tokenizer.dtype, copy=False)


def _hashed(tokens: np.ndarray, begin: int, starts: np.ndarray, stops: np.ndarray) -> Found:
    """`tokens` are the dataset's from `begin` on, and the documents lie end to end."""
    if not len(stops):
        return joined([])
    first = max(begin, int(starts[0]))
    hashes = DocumentHashes().add(tokens[first - begin : stops[-1] - begin], stops - first)
    for at in np.flatnonzero(stops - starts > LONGEST):
        hashes[at] = xxh3_64_intdigest(tokens[: stops[at] - begin][-LONGEST:].data)
    return Found(starts, stops, hashes)
