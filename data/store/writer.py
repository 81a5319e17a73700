"""Writes the files of one shard, which get their names only when they are whole."""

import hashlib
from collections import Counter
from contextlib import ExitStack
from typing import Any

import numpy as np

from treadle.data.store.hashes import BLOCK, DocumentHashes, block_checksums
from treadle.storage import Location, storage_of


class PartialFile:
    """A file that appears only when it is finished, and that `cleanup` removes if it never is."""

    def __init__(self, scratch: Location, cleanup: ExitStack) -> None:
        self._file = storage_of(scratch).open_partial(scratch, cleanup)
        self._digest = hashlib.sha256()
        self.size = 0

    def write(self, data: bytes | memoryview) -> None:
        self.size += self._file.write(data)
        self._digest.update(data)

    def finish(self, path: Location) -> str:
        """Moves it to `path`, and returns its SHA-256."""
        storage_of(path).finish_partial(self._file, path)
        return self._digest.hexdigest()


class ShardWriter:
    """Takes a shard a chunk at a time. The checksums of its blocks stay in `scratch`, to be joined later."""

    def __init__(self, scratch: Location, cleanup: ExitStack, eos_id: int) -> None:
        self._scratch, self._cleanup, self._eos_id = scratch, cleanup, eos_id
        self.counts: Counter[str] = Counter()
        self._files: dict[str, PartialFile] = {}
        self._hashes = DocumentHashes()
        self._checksums: dict[str, bytearray] = {}
        self._unchecked: dict[str, bytes] = {}

    def write(self, tokens: np.ndarray, mask: np.ndarray | None, ends: np.ndarray, lines: np.ndarray) -> None:
        """`ends` are positions in `tokens`, and `lines` say where in its source each such document began."""
        self.write_checked("tokens", tokens)
        self.write_checked("ends", (self.counts["tokens"] + ends).astype("<u8"))
        if mask is not None:
            self.write_checked("mask", mask.astype(np.uint8))
            self.counts["loss_tokens"] += int(mask.sum())
        self.append("lines", lines.astype("<u8"))
        self.append("hashes", self._hashes.add(tokens, ends))
        separators = int(np.count_nonzero(tokens == self._eos_id))
        self.counts.update(tokens=len(tokens), documents=len(ends), separators=separators)

    def append(self, kind: str, numbers: np.ndarray) -> None:
        if kind not in self._files:
            self._files[kind] = PartialFile(self._scratch, self._cleanup)
        self._files[kind].write(numbers.view(np.uint8).data)

    def finish(self, folder: Location, name: str) -> dict[str, Any]:
        """Moves the files to `folder`. Returns each kind's `sha256`, and where its `blocks` are listed."""
        checksums, blocks = PartialFile(self._scratch, self._cleanup), {}
        for kind, rest in self._unchecked.items():
            blocks[kind] = checksums.size
            checksums.write(bytes(self._checksums[kind]) + block_checksums(rest))
        checksums.finish(self._scratch / f"{name}.checksums")
        sha256 = {kind: file.finish(folder / f"{name}.{kind}") for kind, file in self._files.items()}
        return {"sha256": sha256, "blocks": blocks}

    def write_checked(self, kind: str, numbers: np.ndarray) -> None:
        self.append(kind, numbers)
        data = memoryview(self._unchecked.get(kind, b"") + numbers.view(np.uint8).data)
        whole = len(data) - len(data) % BLOCK
        self._checksums.setdefault(kind, bytearray()).extend(block_checksums(data[:whole]))
        self._unchecked[kind] = bytes(data[whole:])
