"""Finds the validation documents that the training data holds too: token for token, and image for image."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64

from treadle.data.store.dataset import Dataset
from treadle.data.store.documents import LONGEST, Documents, Found, joined
from treadle.errors import InputError
from treadle.parallel.cluster import group
from treadle.storage import cache_folder, read_json, write_json
from treadle.terminal import say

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
    everything = joined([found for found, _ in sets])
    longest = min(LONGEST, int((everything.stops - everything.starts).max(initial=1)))
    sieve = np.zeros(_SIEVE, bool)
    sieve[everything.hashes % _SIEVE] = True
    wanted = np.unique(everything.hashes)
    rank, ranks = (group.rank(), group.size()) if shared else (0, 1)
    copies: set[int] = set()
    for part in train if len(wanted) else []:
        documents, images = Documents(part.dataset), _Images(part.dataset)
        own = documents.parts()[rank::ranks]
        for found in part.dataset.tokens.map(lambda span, of=documents: of.ending_in(*span, longest), own):
            found = images.sized(found)
            found = found.where(sieve[found.hashes % _SIEVE])
            known = wanted.take(np.searchsorted(wanted, found.hashes), mode="clip") == found.hashes
            copies.update(images.exact(found.where(known & _end_in(part, found))).tolist())
    if shared:
        copies = copies.union(*group.gather(sorted(copies)))
    leaks = []
    for found, exact in sets:
        leaked = found.where(np.isin(exact, np.array(list(copies), np.uint64)))
        leaks.append(Leaks(len(exact), np.stack([leaked.starts, leaked.stops], axis=1)))
    return leaks


def _end_in(part: Selection, found: Found) -> np.ndarray:
    """Which documents have their last token in `part`. So one whose end is held out is no copy of itself."""
    return _meet(part.ranges, found.stops - 1, found.stops)


def _scored(part: Selection) -> tuple[Found, np.ndarray]:
    """The documents that end in `part`, as `_Images.sized` gives them, and their exact hashes."""
    documents, images = Documents(part.dataset), _Images(part.dataset)
    spans = documents.parts()
    if part.dataset.mask is None and (part.ranges[:, 1] - part.ranges[:, 0]).sum() < len(part.dataset.tokens):
        spans = part.ranges.tolist()  # The few places at which text is held out.
    found = joined([*part.dataset.tokens.map(lambda span: documents.ending_in(*span), spans)])
    tokenizer = part.dataset.tokenizer
    empty = 1 + (tokenizer.bos_id is not None)
    has_text = (found.stops - found.starts > empty) | (part.dataset.mask is not None)
    found = images.sized(found.where(has_text & _end_in(part, found)))
    return found, images.exact(found)


class _Images:
    """Equal captions are no leak, so a record's hash takes in its images. One with none keeps its hash."""

    def __init__(self, dataset: Dataset) -> None:
        self._index = None
        if dataset.images:
            from treadle.data.images.rows import ImageIndex

            self._index, self._stops = ImageIndex(dataset), np.concatenate([*dataset.document_ends()])
            self._sizes = self._index.sizes()

    def sized(self, found: Found) -> Found:
        """With the images' sizes in the hashes, which rules out nearly all records without reading any."""
        if self._index is None:
            return found
        return found._replace(hashes=found.hashes + self._sizes[np.searchsorted(self._stops, found.stops)])

    def exact(self, found: Found) -> np.ndarray:
        """The hashes that `sized` gave, with the images' bytes in them."""
        hashes = found.hashes.copy()
        if self._index is None:
            return hashes
        for at, record in enumerate(np.searchsorted(self._stops, found.stops).tolist()):
            if numbers := range(*self._index.firsts[record : record + 2]):
                images = b"".join(map(self._index.encoded, numbers))
                hashes[at] = xxh3_64(images, seed=int(hashes[at])).intdigest()
        return hashes
