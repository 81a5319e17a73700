"""Reads ranges of objects in buckets, through one cache of blocks whose size has a bound."""

import os
import threading
from collections import OrderedDict

from treadle.errors import InputError
from treadle.storage.url import Url

_MOST_AHEAD = 2**22  # Bytes that are fetched beyond a read, while one thread goes through an object in order.
_OVERHEAD = 320  # Bytes that Python spends on a cached block.


class BlockCache:
    """The blocks that were used last, in memory. Any number of threads may read at once."""

    def __init__(self) -> None:
        given = os.environ.get("TREADLE_STREAM_CACHE_MB") or "256"
        if not given.isdecimal():
            raise InputError(f"TREADLE_STREAM_CACHE_MB is {given!r}. Give a whole number, such as 1024.")
        self.bound, self.held = int(given) * 10**6, 0
        self.requests = self.fetched = 0
        self._blocks: OrderedDict[tuple, bytes] = OrderedDict()
        self._lock, self._thread = threading.Lock(), threading.local()

    def clear(self) -> None:
        with self._lock:
            self._blocks.clear()
            self.held = self.requests = self.fetched = 0

    def read(self, path: str, version: str | int, size: int, at: int, block: int) -> bytes:
        """As `os.pread`, with one request at most. A `version` that is a number only keeps readers apart."""
        name, numbers = (path, version, block), range(at // block, -(-(at + size) // block))
        with self._lock:
            cached = [self._blocks.get((name, number)) for number in numbers]
            for number, known in zip(numbers, cached, strict=True):
                if known is not None:
                    self._blocks.move_to_end((name, number))
        if missing := [place for place, known in enumerate(cached) if known is None]:
            first, stop = missing[0], missing[-1] + 1
            cached[first:stop] = self._fetch(name, numbers[first], stop - first)[: stop - first]
        return b"".join(filter(None, cached))[at % block :][:size]

    def _fetch(self, name: tuple[str, str | int, int], first: int, count: int) -> list[bytes]:
        path, version, block = name
        runs = vars(self._thread).setdefault("runs", {})  # Where this thread's latest runs began and ended.
        began, ended = runs.pop(name, (first, first))
        began = began if ended == first else first
        count = max(count, min(first - began, _MOST_AHEAD // block, self.bound // 8 // block))
        runs[name] = began, first + count
        if len(runs) > 8:
            del runs[next(iter(runs))]
        try:
            pinned = version if isinstance(version, str) else None
            data = Url.parse(path).read_range(first * block, count * block, pinned)
        except FileNotFoundError:
            raise InputError(f"Cannot read {path}: there is no such object. Restore it.") from None
        blocks = [data[start : start + block] for start in range(0, len(data), block)]
        with self._lock:
            self.requests, self.fetched = self.requests + 1, self.fetched + len(data)
            for number, content in enumerate(blocks, first):
                if (name, number) not in self._blocks:
                    self._blocks[name, number] = content
                    self.held += len(content) + _OVERHEAD
            while self.held > self.bound:
                self.held -= len(self._blocks.popitem(last=False)[1]) + _OVERHEAD
        return blocks


blocks = BlockCache()
