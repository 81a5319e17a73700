"""`prepare`: plans the shards, has them made, and writes the manifest that makes them a dataset."""

import hashlib
import importlib.metadata
import json
import os
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

from treadle.data.chat.earlier import MASKS
from treadle.data.chat.options import decisive
from treadle.data.prepare import finetuning
from treadle.data.prepare.shard import EXAMPLES, MIXED, Job, Task
from treadle.data.prepare.share import cores, make_shards, read_receipt
from treadle.data.read.raw import Fault, Piece
from treadle.data.read.readers import open_reader
from treadle.data.read.sources import File, Sources
from treadle.data.store.dataset import FORMAT, MANIFEST, UNFINISHED, is_dataset, shard_file
from treadle.data.tokenizer import ByteTokenizer, Tokenizer
from treadle.errors import InputError, TreadleError
from treadle.files import read_json, write_json
from treadle.parallel.cluster.environment import Job as Place

SMALLEST_SHARD = 2**23  # Bytes of input.
_COUNTS = ("documents", "tokens", "empty", "skipped", "damaged_files", "unknown", "separators", "chats")


def fingerprint(files: list[File], tokenizer: Tokenizer, text_field: str | None, skip_bad: bool) -> str:
    """A hash that changes when a source, the tokenizer or an option does."""
    stamps = [(str(file.path.absolute()), file.size, file.stamp) for file in files]
    options = [text_field, skip_bad, *decisive(tokenizer)]
    return _hash([FORMAT, stamps, tokenizer.identity, tokenizer.chat_template, *options])


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def prepare(
    sources: Sources,
    out: Path,
    tokenizer: Tokenizer,
    *,
    text_field: str | None = None,
    skip_bad: bool = False,
    workers: int | None = None,
    place: Place | None = None,
) -> dict[str, Any]:
    """Makes `out` a dataset and returns its manifest. Any number of processes may call it at once."""
    job = Job(out.absolute(), tokenizer, text_field, skip_bad)
    wanted = fingerprint(sources.files, tokenizer, text_field, skip_bad)
    if not (out / MANIFEST).exists():
        try:
            _build(job, sources, wanted, workers, place or Place())
        except (OSError, InputError) as error:
            if (out / MANIFEST).exists():
                pass  # Another process finished, and cleared away what this one was using.
            elif isinstance(error, OSError):
                kind = TreadleError if (out / UNFINISHED).is_dir() else InputError
                raise kind(
                    f"Cannot write {out}: {error.strerror}. It is not a dataset yet. "
                    "Mend that and repeat the command, which goes on where it stopped."
                ) from None
            else:
                raise
    manifest = read_json(out / MANIFEST, newest_format=FORMAT)
    if manifest.get("fingerprint") != wanted:
        raise InputError(
            f"{out} already holds a dataset, made from other files, another tokenizer or other options. "
            "Choose another --out, or delete it."
        )
    shutil.rmtree(out / UNFINISHED, ignore_errors=True)
    return manifest


def _build(job: Job, sources: Sources, wanted: str, workers: int | None, place: Place) -> None:
    out = job.out
    if out.exists() and not is_dataset(out):
        others = not out.is_dir() or any(path.name != UNFINISHED for path in out.iterdir())
        if others and not is_dataset(out):  # Another rank may have begun meanwhile.
            raise InputError(
                f"{out} is neither an empty folder nor an unfinished dataset. Choose another --out."
            )
    tasks = _plan(job, sources.files)
    (out / UNFINISHED).mkdir(parents=True, exist_ok=True)
    (out / "shards").mkdir(exist_ok=True)
    size = sum(file.size for file in sources.files)
    if workers is None:  # A small job is over before a worker would have started.
        # Ranks on one host divide its cores, unless the launcher has bound each to fewer.
        quick = size <= SMALLEST_SHARD * (8 if isinstance(job.tokenizer, ByteTokenizer) else 1)
        workers = 1 if quick else max(1, min(cores(), (os.cpu_count() or 1) // place.local_size))
    make_shards(job, tasks, workers=workers, rank=place.rank, ranks=place.size)
    receipts = [receipt for task in tasks if (receipt := read_receipt(job, task))]
    if len(receipts) < len(tasks):
        raise InputError(f"Another `prepare`, with other input, is writing to {out}. Choose another --out.")
    manifest = _manifest(job, sources, tasks, receipts)
    kept = {shard_file(out, shard["name"], kind) for shard in manifest["shards"] for kind in shard["sha256"]}
    for path in (out / "shards").iterdir():  # An earlier attempt, with other input, may have left more.
        if str(path) not in kept:
            path.unlink(missing_ok=True)
    job.tokenizer.save(out / "tokenizer")
    write_json(out / MANIFEST, manifest | {"fingerprint": wanted})


def _plan(job: Job, files: list[File]) -> list[Task]:
    """The shards. They depend on the files alone, never on the number of workers."""
    # Aim at a thousand shards. A power of two stays put when a mended file changes size a little.
    size = min(2**30, max(SMALLEST_SHARD, 1 << (sum(file.size for file in files) // 2048).bit_length()))
    groups: list[list[tuple[Piece, File]]] = [[]]
    filled = 0
    for file in files:
        whole, large = Piece(file.path, file.size), file.size > size * 3 // 2
        reader = open_reader(whole) if large or file.named else None
        if file.named and reader is None:
            raise InputError(
                f"{file.path} is a binary file. Give text, JSON, CSV or Parquet; unpack a zip or tar archive "
                "first. Token files need no preparing: give them to --data."
            )
        for piece in reader.divide(size) if reader and large else [whole]:
            if filled and filled + piece.size > size * 3 // 2:
                groups.append([])
                filled = 0
            groups[-1].append((piece, file))
            filled += piece.size
    tasks = []
    for number, group in enumerate(groups):
        inputs = fingerprint([file for _, file in group], job.tokenizer, job.text_field, job.skip_bad)
        key = _hash([MASKS, inputs, [(piece.start, piece.stop) for piece, _ in group]])
        tasks.append(Task(f"{number:05}", [piece for piece, _ in group], key))
    return tasks


def _manifest(
    job: Job, sources: Sources, tasks: list[Task], receipts: list[dict[str, Any]]
) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    shards, left_out = [], {reason: list(paths) for reason, paths in sources.left_out.items()}
    faults: list[str] = []
    files: dict[Path, dict[str, Any]] = {}
    for task, receipt in zip(tasks, receipts, strict=True):
        counts.update(receipt["counts"])
        if receipt["sha256"]:
            sizes = {key: receipt["counts"][key] for key in ("tokens", "documents")}
            shards.append({"name": task.name, **sizes, "sha256": receipt["sha256"]})
        for piece, found in zip(task.pieces, receipt["files"], strict=True):
            if found["format"] == "binary":
                left_out.setdefault("binary files", []).append(str(piece.path))
            else:
                files.setdefault(piece.path, {"path": str(piece.path), "bytes": 0, **found})["bytes"] += (
                    piece.size
                )
        for number, unit, line, reason in receipt["faults"][: EXAMPLES - len(faults)]:
            faults.append(Fault(line, reason).describe(task.pieces[number], unit))
    if not counts["documents"]:
        found = [f"{counts['empty']} empty", f"{counts['skipped']} skipped"]
        found += [f"{len(paths)} left out as {reason}" for reason, paths in left_out.items()]
        raise InputError(f"{sources.name} holds no text ({', '.join(found + faults[:1])}). Check the path.")
    masked = {"mask" in shard["sha256"] for shard in shards}
    if len(masked) > 1:
        raise InputError(f"{sources.name} {MIXED}")
    tokenizer = job.tokenizer
    return {
        "format": FORMAT,
        "dtype": tokenizer.dtype.name,
        "masked": masked.pop(),
        **{key: counts[key] for key in (*_COUNTS, *finetuning.COUNTS)},
        "masks": MASKS,
        "loss_tokens": counts["loss_tokens"] or counts["tokens"],
        "tokenizer": {
            **{
                key: getattr(tokenizer, key) for key in ("name", "identity", "vocab_size", "eos_id", "bos_id")
            },
            "library": f"tokenizers {importlib.metadata.version('tokenizers')}",
        },
        "skipped_examples": faults,
        "left_out": left_out,
        "sources": list(files.values()),
        "shards": shards,
    }
