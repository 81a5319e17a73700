"""Drops copies and excluded documents from drafts: shards that were tokenized with every document in them.

So the sources are read once, and the user's filter runs once. Of equal documents, the first is kept.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
from xxhash import xxh3_128

from treadle.data.prepare import engine
from treadle.data.prepare.exclusion import Index
from treadle.data.read.text import Part
from treadle.data.store.dataset import PartialFile, ShardWriter
from treadle.data.store.stream import Extent, Stream
from treadle.data.tokenizer import Tokenizer
from treadle.storage import Location

SUFFIX = "-draft"
INDEX, COPIES = "ngrams", "copies"
_EXCLUDED, _CHAT = 1, 2
_DOCUMENTS, _TOKENS = 2**16, 2**20  # Read at a time.
_LATER_COPIES = """
    SELECT document FROM numbers
    QUALIFY row_number() OVER (PARTITION BY high, low ORDER BY document) > 1 ORDER BY document
"""


class Marks:
    """Makes a draft's `.marks`: for each document, the halves of a 128-bit hash, and flags."""

    def __init__(self, index: Index | None) -> None:
        self._index, self._digest, self._excluded = index, xxh3_128(), False

    def of(self, parts: list[Part], contents: list[bytes], chats: list[bool]) -> np.ndarray:
        """uint64[documents that end, 3]. Two documents are copies when their parts' `contents` are equal."""
        matches = self._index.matches(parts).tolist() if self._index else [False] * len(parts)
        digests, flags = [], []
        for part, content, chat, match in zip(parts, contents, chats, matches, strict=True):
            self._digest.update(content)
            self._excluded |= match
            if part.last:
                digests.append(self._digest.digest())
                flags.append(self._excluded * _EXCLUDED | chat * _CHAT)
                self._digest.reset()
                self._excluded = False
        return np.column_stack(
            [np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2), np.array(flags, "<u8")]
        )


class Draft:
    def __init__(self, scratch: Location, name: str, receipt: dict[str, Any], first: int) -> None:
        """`first` is the number of its first document among those of all drafts."""
        self.scratch, self.name, self.receipt, self.first = scratch, name, receipt, first
        self.counts = Counter(receipt["counts"])

    def stream(self, kind: str, dtype: Any, length: int) -> Stream:
        return Stream([Extent(f"{self.scratch / self.name}{SUFFIX}.{kind}", np.dtype(dtype), length)])

    def documents(self, kind: str, width: int = 1) -> Iterator[np.ndarray]:
        """A file that has `width` numbers for each document, in chunks of as many documents."""
        stream, step = self.stream(kind, "<u8", self.counts["documents"] * width), _DOCUMENTS * width
        for start in range(0, len(stream), step):
            yield stream.read(start, min(step, len(stream) - start))

    def marks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Chunks of the documents' numbers, and of their marks."""
        for chunk, marks in enumerate(self.documents("marks", 3)):
            first = self.first + chunk * _DOCUMENTS
            yield np.arange(first, first + len(marks) // 3, dtype="<u8"), marks.reshape(-1, 3)


def write_copies(path: Location, drafts: list[Draft]) -> dict[str, Any]:
    """Writes, in order, the numbers of the documents that repeat an earlier one. Returns a receipt."""
    chunks = (
        np.column_stack([marks[:, :2], numbers])[marks[:, 2] & _EXCLUDED == 0]
        for draft in drafts
        for numbers, marks in draft.marks()
    )
    with ExitStack() as cleanup:
        file = PartialFile(path.parent, cleanup)
        for numbers in engine.query(_LATER_COPIES, ["high", "low", "document"], chunks, path.parent):
            file.write(numbers.data)
        return {"sha256": file.finish(path)}


def finish_draft(
    draft: Draft, copies: Location | None, shards: Location, tokenizer: Tokenizer
) -> dict[str, Any]:
    """Writes the shard of the documents that stay, and returns its receipt."""
    tokens = draft.stream("tokens", tokenizer.dtype, draft.counts["tokens"])
    mask = draft.stream("mask", "u1", len(tokens)) if "mask" in draft.receipt["sha256"] else None
    known = engine.mapped(copies) if copies else np.zeros(0, "<u8")
    piece_ends = draft.first + np.cumsum(draft.receipt["documents"], dtype="<u8")
    in_pieces, last = np.zeros(len(piece_ends), np.int64), 0
    with ExitStack() as cleanup:
        writer = ShardWriter(draft.scratch, cleanup, tokenizer.eos_id)
        chunks = zip(draft.marks(), draft.documents("ends"), draft.documents("lines"), strict=True)
        for (numbers, marks), ends, lines in chunks:
            excluded = marks[:, 2] & _EXCLUDED > 0
            copied = known[np.searchsorted(known, numbers[0]) : np.searchsorted(known, numbers[-1], "right")]
            kept = ~excluded
            kept[copied - numbers[0]] = False
            edges = np.concatenate([[last], ends.astype(np.int64)])
            _copy(writer, tokens, mask, edges, kept, lines)
            last = int(edges[-1])
            in_pieces += np.bincount(
                np.searchsorted(piece_ends, numbers[kept], "right"), minlength=len(in_pieces)
            )
            chats = int(np.count_nonzero(marks[kept, 2] & _CHAT))
            writer.counts.update(excluded=int(excluded.sum()), duplicates=len(copied), chats=chats)
        files = writer.finish(shards, draft.name)
    stored = ("tokens", "documents", "separators", "loss_tokens", "excluded", "duplicates", "chats")
    counts = draft.receipt["counts"] | {key: writer.counts[key] for key in stored}
    return draft.receipt | files | {"counts": counts, "documents": in_pieces.tolist()}


def _copy(
    writer: ShardWriter,
    tokens: Stream,
    mask: Stream | None,
    edges: np.ndarray,
    kept: np.ndarray,
    lines: np.ndarray,
) -> None:
    """Copies the `kept` ones of the documents between `edges`. One may be longer than memory."""
    for start in range(edges[0], edges[-1], _TOKENS):
        stop = min(start + _TOKENS, int(edges[-1]))
        lengths = np.diff(edges.clip(start, stop))
        if (chosen := np.repeat(kept, lengths)).any():
            ending = kept & (edges[1:] > start) & (edges[1:] <= stop)
            own_mask = None if mask is None else mask.read(start, stop - start)[chosen]
            ends = np.cumsum(lengths * kept)[ending]
            writer.write(tokens.read(start, stop - start)[chosen], own_mask, ends, lines[ending])
