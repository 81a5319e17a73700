"""Finds the validation documents that the training data holds too: token for token, and image for image."""

import bisect
import hashlib
import itertools
import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from treadle.data.store.dataset import CHUNK, Dataset, shard_file
from treadle.data.store.stream import DocumentHashes, Extent, Stream
from treadle.errors import InputError
from treadle.parallel.cluster import group
from treadle.storage import cache_folder, read_json, write_json
from treadle.terminal import say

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


QUICK = 2**24
"""Bytes that each process searches for itself. The ranks share a longer search, and its result is cached."""
_SIEVE = 2**22  # Most hashes are ruled out by their low bits, which is faster than a binary search.


class Selection(NamedTuple):
    """Some of a dataset."""

    dataset: Dataset
    ranges: np.ndarray
    """int64[n, 2]: starts and stops, in order."""


class Leaks(NamedTuple):
    """What was found of one validation set."""

    documents: int
    """How many it has."""
    spans: np.ndarray
    """int64[n, 2]: the starts and stops of those that are trained on."""


def find_leaks(train: list[Selection], validation: list[Selection]) -> list[Leaks]:
    """Searches all of `train`. Every rank must call it, and gets the same."""
    if not validation:
        return []
    if sum(Documents(part.dataset).cost for part in (*train, *validation)) <= QUICK:
        return _search(train, validation, shared=False)
    described = json.dumps([[_described(part) for part in parts] for parts in (train, validation)])
    path = cache_folder("leaks") / f"{hashlib.sha256(described.encode()).hexdigest()[:24]}.json"
    if known := group.once(lambda: _recalled(path)):
        return [Leaks(documents, np.array(spans, np.int64).reshape(-1, 2)) for documents, spans in known]
    say("Searching the training data for copies of validation documents. The result will be cached.")
    leaks = _search(train, validation, shared=True)
    if group.rank() == 0:
        with suppress(OSError):  # Without a cache, the next start searches again.
            path.parent.mkdir(parents=True, exist_ok=True)
            write_json(path, {"leaks": [[one.documents, one.spans.tolist()] for one in leaks]})
    return leaks


def without(ranges: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """What is left of `ranges` outside `spans`. Each is int64[n, 2], in order and with no overlap."""
    edges = np.unique(np.concatenate([ranges.ravel(), spans.ravel()]))
    starts, stops = edges[:-1], edges[1:]
    return np.stack([starts, stops], axis=1)[_meet(ranges, starts, stops) & ~_meet(spans, starts, stops)]


def _meet(ranges: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Which spans overlap a range: more ranges begin before their stop than end by their start."""
    return np.searchsorted(ranges[:, 0], stops) > np.searchsorted(ranges[:, 1], starts, "right")


def _described(part: Selection) -> list[object]:
    """All that a search depends on. The identity of large token files covers only a sample of them."""
    dataset = part.dataset
    files = [] if dataset.manifest else dataset.tokens.extents
    stamps = [file.version or Path(file.path).stat().st_ctime_ns for file in files]
    ranges = hashlib.sha256(part.ranges.tobytes()).hexdigest()
    return [dataset.identity, dataset.tokenizer.identity, stamps, ranges]


def _recalled(path: Path) -> list | None:
    try:
        return read_json(path).get("leaks")
    except InputError:
        return None


def _search(train: list[Selection], validation: list[Selection], *, shared: bool) -> list[Leaks]:
    sets = [_scored(part) for part in validation]
    everything = joined([dataset for dataset, _ in sets])
    longest = min(LONGEST, int((everything.stops - everything.starts).max(initial=1)))
    sieve = np.zeros(_SIEVE, bool)
    sieve[everything.hashes % _SIEVE] = True
    wanted = np.unique(everything.hashes)
    rank, ranks = (group.rank(), group.size()) if shared else (0, 1)
    copies: set[int] = set()
    for part in train if len(wanted) else []:
        documents, images = Documents(part.dataset), _Images(part.dataset)
        own = documents.parts()[rank::ranks]
        for batch in part.dataset.tokens.map(lambda span, of=documents: of.ending_in(*span, longest), own):
            batch = images.sized(batch)
            batch = batch.where(sieve[batch.hashes % _SIEVE])
            known = wanted.take(np.searchsorted(wanted, batch.hashes), mode="clip") == batch.hashes
            copies.update(images.exact(batch.where(known & _end_in(part, batch))).tolist())
    if shared:
        copies = copies.union(*group.gather(sorted(copies)))
    leaks = []
    for batch, exact in sets:
        leaked = batch.where(np.isin(exact, np.array(list(copies), np.uint64)))
        leaks.append(Leaks(len(exact), np.stack([leaked.starts, leaked.stops], axis=1)))
    return leaks


def _end_in(part: Selection, documents: Found) -> np.ndarray:
    """Which documents have their last token in `part`. So one whose end is held out is no copy of itself."""
    return _meet(part.ranges, documents.stops - 1, documents.stops)


def _scored(part: Selection) -> tuple[Found, np.ndarray]:
    """The documents that end in `part`, as `_Images.sized` gives them, and their exact hashes."""
    documents, images = Documents(part.dataset), _Images(part.dataset)
    spans = documents.parts()
    if part.dataset.mask is None and (part.ranges[:, 1] - part.ranges[:, 0]).sum() < len(part.dataset.tokens):
        spans = part.ranges.tolist()  # The few places at which text is held out.
    candidates = joined([*part.dataset.tokens.map(lambda span: documents.ending_in(*span), spans)])
    tokenizer = part.dataset.tokenizer
    empty = 1 + (tokenizer.bos_id is not None)
    has_text = (candidates.stops - candidates.starts > empty) | (part.dataset.mask is not None)
    candidates = images.sized(candidates.where(has_text & _end_in(part, candidates)))
    return candidates, images.exact(candidates)


class _Images:
    """Equal captions are no leak, so a record's hash takes in its images. One with none keeps its hash."""

    def __init__(self, dataset: Dataset) -> None:
        self._index = None
        if dataset.images:
            from treadle.data.images.rows import ImageIndex

            self._index, self._stops = ImageIndex(dataset), np.concatenate([*dataset.document_ends()])
            self._sizes = self._index.sizes()

    def sized(self, some: Found) -> Found:
        """With the images' sizes in the hashes, which rules out nearly all records without reading any."""
        if self._index is None:
            return some
        return some._replace(hashes=some.hashes + self._sizes[np.searchsorted(self._stops, some.stops)])

    def exact(self, some: Found) -> np.ndarray:
        """The hashes that `sized` gave, with the images' bytes in them."""
        hashes = some.hashes.copy()
        if self._index is None:
            return hashes
        for at, record in enumerate(np.searchsorted(self._stops, some.stops).tolist()):
            if numbers := range(*self._index.firsts[record : record + 2]):
                images = b"".join(map(self._index.encoded, numbers))
                hashes[at] = xxh3_64(images, seed=int(hashes[at])).intdigest()
        return hashes
