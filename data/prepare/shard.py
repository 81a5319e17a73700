"""Makes one shard from its pieces of raw files."""

import hashlib
import os
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from treadle.data.prepare.finetuning import encode_record
from treadle.data.read.fields import Chat, Completion
from treadle.data.read.raw import BLOCK, Fault, Piece
from treadle.data.read.readers import Reader, open_reader
from treadle.data.read.text import Part
from treadle.data.store.dataset import UNFINISHED, shard_file
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError

EXAMPLES = 5  # Skipped records that are named. All are counted.
MIXED = "holds both plain text and fine-tuning records. Prepare them apart; a mixture can train on both."


@dataclass(frozen=True)
class Job:
    """What all shards of a dataset share."""

    out: Path
    tokenizer: Tokenizer
    text_field: str | None
    skip_bad: bool


@dataclass(frozen=True)
class Task:
    """The work for one shard."""

    name: str
    pieces: list[Piece]
    key: str
    """A hash of all that decides the shard, by which a later attempt knows that it can keep it."""


def make_shard(job: Job, task: Task, advance: Callable[[int], None]) -> dict[str, Any]:
    """Writes the shard and returns its receipt. `advance` is told of each further number of bytes read."""
    with ExitStack() as cleanup:
        writer = _Writer(job, cleanup)
        files: list[dict[str, Any]] = []
        faults: list[list] = []
        for number, piece in enumerate(task.pieces):
            reader, told = open_reader(piece), 0
            if reader is None:
                files.append({"format": "binary"})
                advance(piece.size)
                continue
            for item in reader.read(job.text_field):
                fault = item if isinstance(item, Fault) else writer.add(item, reader)
                if fault and not job.skip_bad:
                    raise InputError(
                        f"{fault.describe(piece, reader.unit)}. Mend it, or skip and count such records "
                        "with --skip-bad (data.skip_bad=true in a config)."
                    )
                if fault:
                    writer.counts["skipped"] += 1
                    writer.counts["damaged_files"] += fault.hides
                    if len(faults) < EXAMPLES:
                        faults.append([number, reader.unit, fault.line, fault.reason])
                if reader.done - told >= BLOCK:
                    advance(reader.done - told)
                    told = reader.done
            advance(piece.size - told)
            files.append({"format": reader.format, "fields": list(reader.fields)})
        checksums = writer.finish(task.name)
    return {"key": task.key, "counts": writer.counts, "sha256": checksums, "files": files, "faults": faults}


class _Writer:
    """Encodes documents a batch at a time, into files that get their names only when they are whole."""

    def __init__(self, job: Job, cleanup: ExitStack) -> None:
        self._job, self._tokenizer, self._cleanup = job, job.tokenizer, cleanup
        self.counts: Counter[str] = Counter()
        self._files: dict[str, tuple[Path, Any, Any]] = {}
        self._masked: bool | None = None
        self._items: list[Any] = []
        self._size = 0

    def add(self, item: Part | Completion | Chat, reader: Reader) -> Fault | None:
        if isinstance(item, Part):
            size = len(item.text)
            empty = item.first and item.last and (not size or item.text.isspace())
        else:
            empty = not item.completion.strip() if isinstance(item, Completion) else not item.messages
        if empty:
            self.counts["empty"] += 1
            return None
        masked = not isinstance(item, Part)
        if self._masked not in (None, masked):
            raise InputError(f"The data, up to {reader.piece.path}, {MIXED}")
        self._masked = masked
        if isinstance(item, Part):
            self._items.append(item)
        else:
            try:
                self._items.append(encode_record(item, self._tokenizer, self.counts))
            except InputError:
                raise
            except ValueError as error:
                return Fault(reader.line, str(error))
            size = 4 * len(self._items[-1][0])
        self._size += size + 100  # A document costs memory even when it is short.
        if self._size >= BLOCK:
            self._flush()
        return None

    def finish(self, name: str) -> dict[str, str]:
        """Moves the files into place, and returns the checksum of each kind."""
        self._flush()
        for kind, (partial, file, _) in self._files.items():
            file.flush()
            os.fsync(file.fileno())
            partial.replace(shard_file(self._job.out, name, kind))
        return {kind: digest.hexdigest() for kind, (_, _, digest) in self._files.items()}

    def _flush(self) -> None:
        if not self._items:
            return
        if self._masked:
            arrays, masks = zip(*self._items, strict=True)
            tokens = np.concatenate(arrays).astype(self._tokenizer.dtype)
            ends, mask = np.cumsum([len(ids) for ids in arrays]), np.concatenate(masks)
            self._write("mask", mask.astype(np.uint8))
            self.counts["loss_tokens"] += int(mask.sum())
        else:
            tokens, ends = self._encode_parts(self._items)
        self._write("tokens", tokens)
        self._write("ends", (self.counts["tokens"] + ends).astype("<u8"))
        separators = int(np.count_nonzero(tokens == self._tokenizer.eos_id))
        self.counts.update(tokens=len(tokens), documents=len(ends), separators=separators)
        self._items, self._size = [], 0

    def _encode_parts(self, parts: list[Part]) -> tuple[np.ndarray, np.ndarray]:
        """The tokens, and the position after each document that ends among them."""
        tokenizer = self._tokenizer
        if special := tokenizer.reads_special:
            parts = [p._replace(text=tokenizer.unframed(p.text, start=p.first, end=p.last)) for p in parts]
        self.counts["special_as_text"] += tokenizer.count_special([part.text for part in parts])
        firsts = iter(tokenizer.encode_batch([part.text for part in parts if part.first], special=special))
        bos, eos = np.array([tokenizer.bos_id or 0]), np.array([tokenizer.eos_id])
        arrays, lasts = [], []
        for text, first, last in parts:
            if first and tokenizer.bos_id is not None:
                arrays.append(bos)
            arrays.append(next(firsts) if first else tokenizer.encode_rest(text, special=special))
            if last:
                lasts.append(len(arrays))
                arrays.append(eos)
        tokens = np.concatenate(arrays, dtype=tokenizer.dtype, casting="unsafe")
        ends = np.cumsum(list(map(len, arrays)))[lasts]
        self.counts["unknown"] += tokenizer.count_unknown([part.text for part in parts], tokens)
        return tokens, ends

    def _write(self, kind: str, numbers: np.ndarray) -> None:
        if kind not in self._files:
            partial = self._job.out / UNFINISHED / f"{uuid.uuid4().hex}.partial"
            self._cleanup.callback(partial.unlink, missing_ok=True)
            self._files[kind] = partial, self._cleanup.enter_context(partial.open("wb")), hashlib.sha256()
        _, file, digest = self._files[kind]
        file.write(numbers.data)
        digest.update(numbers.data)
