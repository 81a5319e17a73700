"""Makes one shard from its pieces of raw files."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.data.prepare import drafts
from treadle.data.prepare.account import some
from treadle.data.prepare.curation import Curation, text_of
from treadle.data.prepare.exclusion import Index
from treadle.data.prepare.finetuning import AS_TOKENS, encode_record
from treadle.data.read.base import Item, Reader
from treadle.data.read.fields import Chat, Completion, Pair
from treadle.data.read.raw import BLOCK, Fault, Piece
from treadle.data.read.readers import open_reader
from treadle.data.read.sources import File
from treadle.data.read.text import Part, parts
from treadle.data.rules import OR_LENIENT, RECORD_LIMIT, Rules
from treadle.data.store.dataset import UNFINISHED, ShardWriter
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.storage import Location, is_url

if TYPE_CHECKING:
    from treadle.data.images.records import Images

EXAMPLES = 5  # Skipped records that are named. All are counted.
MIXED = "holds both plain text and fine-tuning records. Prepare them apart; a mixture can train on both."


@dataclass(frozen=True)
class Job:
    """What all shards of a dataset share."""

    out: Location
    tokenizer: Tokenizer
    text_field: str | None
    skip_bad: bool
    curation: Curation = Curation()
    images: "Images | None" = None
    rules: Rules = Rules()

    def __post_init__(self) -> None:
        if self.images and self.curation.drafts:
            raise InputError("--dedup and --exclude compare text, and cannot take images. Drop them.")

    @property
    def scratch(self) -> Location:
        return self.out / UNFINISHED

    @property
    def remote(self) -> bool:
        return is_url(self.out)


@dataclass(frozen=True)
class Task:
    """The work for one shard, or a step that reads no pieces."""

    name: str
    pieces: list[Piece]
    key: str
    """A hash of all that decides the shard, by which a later attempt knows that it can keep it."""
    files: tuple[File, ...] = ()
    """The file of each piece."""


def make_shard(job: Job, task: Task, advance: Callable[[int], None]) -> dict[str, Any]:
    """Writes the shard and returns its receipt. `advance` is told of each further number of bytes read."""
    with ExitStack() as cleanup:
        encoder = _Encoder(job, cleanup)
        receipt: dict[str, Any] = {"counts": encoder.counts, "files": [], "documents": [], "faults": []}
        for number, (piece, file) in enumerate(zip(task.pieces, task.files, strict=True)):
            before = encoder.documents
            try:
                reader = None if file.left_out else open_reader(piece, job.rules)
                for fault in _read(job, reader, encoder, advance) if reader else ():
                    if len(receipt["faults"]) < EXAMPLES:
                        receipt["faults"].append([number, fault.line, fault.reason])
            except InputError:
                file.check_unchanged()  # A file that is being rewritten only looks broken.
                raise
            if reader:
                file.check_unchanged()
            else:
                advance(piece.size)
            receipt["files"].append(
                reader.summary() if reader else {"left_out": file.left_out or "binary files"}
            )
            receipt["documents"].append(encoder.documents - before)
        encoder.check(task)
        return receipt | encoder.finish(job.scratch if job.curation.drafts else job.out / "shards", task.name)


def _read(job: Job, reader: Reader, encoder: "_Encoder", advance: Callable[[int], None]) -> Iterator[Fault]:
    """Gives the reader's documents to `encoder`, and yields the faults that are skipped."""
    items = encoder.images.read(reader, job.text_field) if encoder.images else reader.read(job.text_field)
    told = 0
    for item in _filtered(job, reader, items, encoder) if job.curation.filter else items:
        if fault := item if isinstance(item, Fault) else encoder.add(item, reader):
            fault.refuse(reader.piece, reader.unit, skip_bad=job.skip_bad)
            encoder.counts.update(skipped=1, damaged_files=fault.hides)
            yield fault
        if reader.done - told >= BLOCK:
            advance(reader.done - told)
            told = reader.done
    advance(reader.piece.size - told)


def _filtered(job: Job, reader: Reader, items: Iterator[Item], encoder: "_Encoder") -> Iterator[Item]:
    """`items`, after the user's filter has seen each whole document that is not empty."""
    assert job.curation.filter
    function, texts = job.curation.filter.load(), list[str]()
    for item in items:
        if isinstance(item, Fault) or _is_empty(item):
            yield item
            continue
        if isinstance(item, Part):
            texts.append(item.text)
            if not item.first and sum(map(len, texts)) > RECORD_LIMIT:
                raise InputError(
                    f"{reader.piece.path} is one document of over {RECORD_LIMIT >> 20} MiB, and --filter "
                    "needs each in memory. Divide the file, or prepare it without the filter."
                )
            if not item.last:
                continue
        document, texts = "".join(texts) if isinstance(item, Part) else item, []
        try:
            kept = job.curation.filter.apply(function, document)
        except ValueError as error:
            place = Fault(reader.line, str(error)).describe(reader.piece, reader.unit)
            raise InputError(f"{place}. Fix the filter.") from None
        results: list = [] if kept is None else parts(kept) if isinstance(kept, str) else [kept]
        if not results or _is_empty(results[0]):
            encoder.counts["filtered"] += 1
        else:
            encoder.counts["rewritten"] += kept != document
            yield from results


def _is_empty(item: Part | Completion | Chat | Pair) -> bool:
    if isinstance(item, Pair):
        return not (item.chosen or item.rejected)
    if isinstance(item, Part):
        return item.first and item.last and (not item.text or item.text.isspace())
    return not item.completion.strip() if isinstance(item, Completion) else not item.messages


class _Encoder:
    """Encodes documents a batch at a time, and writes them."""

    def __init__(self, job: Job, cleanup: ExitStack) -> None:
        self._tokenizer, curation = job.tokenizer, job.curation
        self._strict = job.rules.strict
        self._formatted = 0
        """How often plain text spelled a special token as a template would."""
        self._writer = ShardWriter(job.scratch, cleanup, job.tokenizer.eos_id)
        self.counts = self._writer.counts
        index = Index(job.scratch / drafts.INDEX, curation.exclude_words) if curation.exclude else None
        self._index, self._marks = index, drafts.Marks(index) if curation.drafts else None
        self._masked: bool | None = None
        self._items: list[Any] = []
        self._encoded: list[tuple[np.ndarray, np.ndarray]] = []
        self._lines: list[int] = []
        self._size = 0
        self.images = None
        if job.images:
            from treadle.data.prepare.images import ImageWriter

            self.images = ImageWriter(job.images.field, job.tokenizer, self._writer, strict=self._strict)

    @property
    def documents(self) -> int:
        """Those that have ended so far."""
        return self.counts["documents"] + len(self._lines)

    def add(self, item: Part | Completion | Chat | Pair, reader: Reader) -> Fault | None:
        if _is_empty(item):
            self.counts["empty"] += 1
            return None
        if self._strict and isinstance(item, Pair) and item.chosen == item.rejected:
            self.counts["tied_pairs"] += 1
            return None
        masked = not isinstance(item, Part)
        if self._masked not in (None, masked):
            raise InputError(f"The data, up to {reader.piece.path}, {MIXED}")
        self._masked = masked
        if isinstance(item, Part):
            size, last = len(item.text), item.last
        else:
            try:
                self._encoded.append(
                    self.images.encode(item, self.documents)
                    if self.images
                    else encode_record(item, self._tokenizer, self.counts, strict=self._strict)
                )
            except InputError:
                raise
            except ValueError as error:
                return Fault.of(reader.line, error)
            size, last = 4 * len(self._encoded[-1][0]), True
        self._items.append(item)
        if last:
            self._lines.append(reader.line)
        self._size += size + 100  # A document costs memory even when it is short.
        if self._size >= BLOCK:
            self._flush()
        return None

    def check(self, task: Task) -> None:
        """Refuses a shard whose text the tokenizer mistakes throughout. Any large corpus has a few strays."""
        self._flush()
        if not self._strict or not task.pieces:
            return
        tokens, unknown = self.counts["tokens"], self.counts["unknown"]
        where = some(list(dict.fromkeys(str(piece.path) for piece in task.pieces)))
        if self._formatted > max(self.counts["documents"] / 10, tokens / 10_000):
            raise InputError(
                f"The text of {where} is formatted with special tokens, which would be spelled out. "
                f"{AS_TOKENS} {OR_LENIENT}"
            )
        if unknown > max(10, tokens / 100):
            raise InputError(
                f"The tokenizer lacks {unknown:,} characters of {where}, and would drop or replace them. "
                f"Give another to --tokenizer (data.tokenizer in a config). {OR_LENIENT}"
            )

    def finish(self, folder: Location, name: str) -> dict[str, Any]:
        self._flush()
        phrases = {"phrases": self._index.phrases()} if self._index else {}
        return self._writer.finish(folder, name) | phrases

    def _flush(self) -> None:
        if not self._items:
            return
        if self._masked:
            arrays, masks = zip(*self._encoded, strict=True)
            tokens = np.concatenate(arrays).astype(self._tokenizer.dtype)
            ends, mask = np.cumsum([len(ids) for ids in arrays]), np.concatenate(masks)
        else:
            (tokens, ends), mask = self._encode_parts(self._items), None
        self._writer.write(tokens, mask, ends, np.array(self._lines))
        if self._marks:
            self._writer.append("marks", self._mark(self._marks).ravel())
        self._items, self._encoded, self._lines, self._size = [], [], [], 0

    def _mark(self, marks: drafts.Marks) -> np.ndarray:
        """Texts are copies when they are equal, and records when their tokens and masks are."""
        items, chats = self._items, [isinstance(item[0], list) for item in self._items]  # Of messages.
        if not self._masked:
            return marks.of(items, [part.text.encode() for part in items], chats)
        contents = [(2 * ids.astype("<u8") + mask).tobytes() for ids, mask in self._encoded]
        return marks.of([Part(text_of(item)) for item in items], contents, chats)

    def _encode_parts(self, parts: list[Part]) -> tuple[np.ndarray, np.ndarray]:
        """The tokens, and the position after each document that ends among them."""
        tokenizer = self._tokenizer
        if special := tokenizer.reads_special:
            parts = [p._replace(text=tokenizer.unframed(p.text, start=p.first, end=p.last)) for p in parts]
        if spelled := tokenizer.count_special([part.text for part in parts]):
            self.counts["special_as_text"] += spelled
            self._formatted += tokenizer.count_formatted([part.text for part in parts])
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
