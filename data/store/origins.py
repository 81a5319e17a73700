"""From positions in a dataset to its documents, and to the files and lines that they came from."""

import bisect
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from treadle.data.store.dataset import Dataset, chunks, shard_file
from treadle.data.store.stream import Extent, Stream

_MOST_COUNTED = 2**24  # Tokens of a plain text in which lines are counted, for one answer.


class Origins:
    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._index = dataset, dataset.index or []
        self._ends = [Stream([extent]) for _, extent in self._index]
        self._before = [0, *itertools.accumulate(map(len, self._ends))]
        self._shards = dataset.manifest.get("shards", [])

    def of(self, start: int, stop: int) -> Iterator[dict[str, Any]]:
        """An entry for each stretch of these tokens that lies in one document.

        It has the stretch's `position` and its number of `tokens`. The `document`, counted from 0, and the
        `file`, `unit` and `line` are None where the dataset does not keep them.
        """
        while start < stop:
            entry: dict[str, Any] = dict.fromkeys(["document", "file", "unit", "line"])
            end = stop
            if self._index:
                entry["document"] = number = bisect.bisect_right(
                    range(self._before[-1]), start, key=self._end
                )
                end = min(stop, self._end(number))
            if self._shards and "pieces" in self._shards[0]:
                entry |= self._source(entry["document"], start)
            elif self._dataset.folder is None:
                extent, skip = self._dataset.tokens.place(start)
                end = min(end, start + extent.length - skip)
                entry |= {"file": extent.path, "unit": "token", "line": skip}
            yield {"position": start, "tokens": end - start, **entry}
            start = end

    def _place(self, document: int) -> tuple[int, int]:
        """The shard in which a document ends, and its number among those that do."""
        shard = bisect.bisect_right(self._before, document) - 1
        return shard, document - self._before[shard]

    def _end(self, document: int) -> int:
        shard, number = self._place(document)
        return self._index[shard][0] + int(self._ends[shard].read(number, 1)[0])

    def _source(self, document: int, position: int) -> dict[str, Any]:
        shard, number = self._place(document)
        pieces, folder = self._shards[shard]["pieces"], self._dataset.folder
        piece = bisect.bisect_right(list(itertools.accumulate(pieces["documents"])), number)
        source = self._dataset.manifest["sources"][pieces["source"][piece]]
        if source["format"] == "text":
            line = self._line_in_text(self._end(document - 1) if document else 0, position)
        else:
            assert folder
            path = shard_file(folder, self._shards[shard]["name"], "lines")
            lines = Stream([Extent(path, np.dtype("<u8"), len(self._ends[shard]))])
            line = pieces["lines_before"][piece] + int(lines.read(number, 1)[0])
        return {"file": source["path"], "unit": source["unit"], "line": line}

    def _line_in_text(self, start: int, position: int) -> int | None:
        """The line of `position` in a plain text that begins at `start`, if its tokens can tell."""
        manifest, tokenizer, line = self._dataset.manifest, self._dataset.tokenizer, 1
        shard = bisect.bisect_right(self._index, position, key=lambda entry: entry[0]) - 1
        if start < self._index[shard][0]:
            start, line = self._index[shard][0], 1 + self._shards[shard]["pieces"]["lines_before"][0]
        altered = (
            manifest["skipped"]
            or manifest["rewritten"]
            or "\n" not in tokenizer.decode(tokenizer.encode("a\nb"))
        )
        if position > start and (altered or position - start > _MOST_COUNTED):
            return None
        for _, tokens in chunks(self._dataset.tokens.select([(start, position)])):
            counts = np.bincount(tokens)
            line += sum(
                self._newlines(token) * int(counts[token]) for token in np.flatnonzero(counts).tolist()
            )
        return line

    @functools.cached_property
    def _newlines(self) -> Any:
        decode = self._dataset.tokenizer.decode
        return functools.cache(lambda token: decode([token]).count("\n"))
