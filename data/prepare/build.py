"""`prepare`: plans the shards, has them made, and writes the manifest that makes them a dataset."""

import hashlib
import importlib.metadata
import itertools
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from treadle.data.chat.options import decisive
from treadle.data.prepare import drafts, engine, finetuning
from treadle.data.prepare.account import CURATED
from treadle.data.prepare.curation import Curation
from treadle.data.prepare.exclusion import most_matched, write_index
from treadle.data.prepare.shard import EXAMPLES, MIXED, Job, Task
from treadle.data.prepare.share import conclude, cores, share
from treadle.data.read.documents import UNREAD_IMAGES
from treadle.data.read.raw import Fault, Piece
from treadle.data.read.readers import open_reader
from treadle.data.read.sources import File, Sources
from treadle.data.rules import OR_LENIENT, STRICT, Rules
from treadle.data.store.dataset import (
    CHECKSUMS,
    FORMAT,
    MANIFEST,
    MASKS,
    UNFINISHED,
    WITH_IMAGES,
    PartialFile,
    is_dataset,
    shard_file,
)
from treadle.data.tokenizer import ByteTokenizer, Tokenizer
from treadle.errors import Conflict, InputError, Lost, TreadleError
from treadle.parallel.cluster.environment import Launch
from treadle.storage import Location, is_url, overlapped, read_json, remove_tree, write_json
from treadle.storage.outputs import check_outside_checkpoints

if TYPE_CHECKING:
    from treadle.data.images.records import Images


SMALLEST_SHARD = 2**23  # Bytes of input.
_READERS = 3  # Raise it when the same files would give other documents, or a receipt other keys.


def fingerprint(files: Iterable[File], job: Job) -> str:
    """A hash that changes when a source, the tokenizer or an option does."""
    tokenizer, stamps = job.tokenizer, [file.state() for file in files]
    options = [job.text_field, job.skip_bad, *decisive(tokenizer), *job.curation.key()]
    options += [job.images.field, job.images.stamp] if job.images else []
    options += [["ignore", *job.rules.ignore_fields]] if job.rules.ignore_fields else []
    return _hash([FORMAT, stamps, tokenizer.identity, tokenizer.chat_template, *options])


def work_key(files: Iterable[File], job: Job, *more: Any) -> str:
    """As `fingerprint`, for what is reused unasked: that must be what today's code would make."""
    strict = ["strict"] if job.rules.strict else []  # A run that is not keeps the entries that it began on.
    return _hash([_READERS, MASKS, fingerprint(files, job), *more, *strict])


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def prepare(
    sources: Sources,
    out: Location,
    tokenizer: Tokenizer,
    *,
    text_field: str | None = None,
    skip_bad: bool = False,
    curation: Curation | None = None,
    workers: int | None = None,
    place: Launch | None = None,
    images: "Images | None" = None,
    rules: Rules = STRICT,
) -> dict[str, Any]:
    """Makes `out` a dataset and returns its manifest. Any number of processes may call it at once.

    `images` is what `survey` found, if images are to be read.
    """
    check_outside_checkpoints(out)
    job = Job(out.absolute(), tokenizer, text_field, skip_bad, curation or Curation(), images, rules)
    wanted = fingerprint(sources.files, job)
    if not (out / MANIFEST).is_file():
        try:
            _build(job, sources, wanted, workers, place or Launch())
        except (OSError, InputError, Conflict, Lost) as error:
            if (out / MANIFEST).is_file():
                pass  # Another process finished, and cleared away what this one was using.
            elif isinstance(error, OSError):
                kind = TreadleError if (out / UNFINISHED).is_dir() else InputError
                where = f"a temporary file for {out} (TMPDIR says where)" if job.remote else out
                raise kind(
                    f"Cannot write {where}: {error.strerror}. It is not a dataset yet. "
                    "Fix that and repeat the command, which goes on where it stopped."
                ) from None
            else:
                raise
    manifest = read_json(out / MANIFEST, newest_format=WITH_IMAGES)
    if manifest.get("fingerprint") != wanted:
        raise InputError(
            f"{out} already holds a dataset, made from other files, another tokenizer or other options. "
            "An edited filter counts too. Choose another --out, or delete it."
        )
    if rules.strict and not manifest.get("strict"):
        _refuse_doubts(manifest, out)
    remove_tree(job.scratch)
    return manifest


def _refuse_doubts(manifest: dict[str, Any], out: Location) -> None:
    """A dataset that was made in spite of a doubt is not what a strict reading of its files gives."""
    for doubt in (source["doubt"] for source in manifest["sources"] if "doubt" in source):
        if manifest["masked"] or doubt != UNREAD_IMAGES:
            raise InputError(
                f"{out} already holds a dataset of these files, which was made with a warning ({doubt}). "
                f"Choose another --out, or delete it. {OR_LENIENT}"
            )


def _build(job: Job, sources: Sources, wanted: str, workers: int | None, place: Launch) -> None:
    out = job.out
    if out.exists() and not is_dataset(out):
        others = not out.is_dir() or any(path.name != UNFINISHED for path in out.iterdir())
        if others and not is_dataset(out):  # Another rank may have begun meanwhile.
            raise InputError(
                f"{out} is neither an empty folder nor an unfinished dataset. Choose another --out."
            )
    if job.curation.drafts:
        engine.duckdb()  # Its absence is told before the work, not after.
    tasks = _plan(job, sources.files)
    (out / UNFINISHED).mkdir(parents=True, exist_ok=True)
    (out / "shards").mkdir(exist_ok=True)
    size = sum(file.size for file in sources.files) + (job.images.size if job.images else 0)
    if workers is None:  # A small job is over before a worker would have started.
        # Ranks on one host divide its cores, unless the launcher has bound each to fewer.
        quick = size <= SMALLEST_SHARD * (8 if isinstance(job.tokenizer, ByteTokenizer) else 1)
        workers = 1 if quick else max(1, min(cores(), (os.cpu_count() or 1) // place.local_size))
    run = partial(share, job, workers=workers, rank=place.rank, ranks=place.size)
    asked = job.curation
    made: dict[str, Any] = {"dedup": asked.dedup, "filter": None, "exclude": None}
    if asked.filter:
        made["filter"] = f"{asked.filter.file.name}:{asked.filter.function}"
    if asked.exclude:
        index = partial(write_index, job.scratch / drafts.INDEX, asked.exclude, asked.exclude_words)
        [receipt] = run([Task(drafts.INDEX, [], work_key([], job))], lambda _: {"counts": index()})
        made["exclude"] = {"sources": asked.exclude.name, "words": asked.exclude_words, **receipt["counts"]}
    receipts = _through_drafts(job, tasks, run) if asked.drafts else run(tasks)
    if asked.exclude:
        made["exclude"]["phrases"] = most_matched(receipt.get("phrases", {}) for receipt in receipts)
    manifest = gather(job, sources, tasks, receipts) | {"curation": made, "fingerprint": wanted}
    conclude(job, partial(_finish, job, manifest))


def _finish(job: Job, manifest: dict[str, Any], check: Callable[[], None]) -> None:
    out = job.out
    join_checksums(job, manifest)
    kept = {shard_file(out, one["name"], kind) for one in manifest["shards"] for kind in one["sha256"]}
    paths: list[Location] = [*(out / "shards").iterdir()]
    check()
    for path in paths:  # An earlier attempt, with other input, may have left more.
        if str(path) not in kept and path != out / CHECKSUMS:
            path.unlink(missing_ok=True)
    job.tokenizer.save(out / "tokenizer")
    check()
    write_json(out / MANIFEST, manifest)


def _plan(job: Job, files: list[File]) -> list[Task]:
    """The shards. They depend on the files alone, never on the number of workers."""
    # Aim at a thousand shards. A power of two stays put when a fixed file changes size a little.
    listed, named = sum(file.size for file in files), job.images.size if job.images else 0
    size = min(2**30, max(SMALLEST_SHARD, 1 << ((listed + named) // 2048).bit_length()))
    if named:  # A short line may name a large image.
        size = max(2**14, size >> (named // max(1, listed)).bit_length())
    groups: list[list[tuple[Piece, File]]] = [[]]
    filled = 0
    divided = overlapped(partial(_divide, job, size), files, any(is_url(file.path) for file in files))
    for file, pieces in zip(files, divided, strict=True):
        for piece in pieces:
            if filled and filled + piece.size > size * 3 // 2:
                groups.append([])
                filled = 0
            groups[-1].append((piece, file))
            filled += piece.size
    tasks = []
    for number, group in enumerate(groups):
        pieces, own = [piece for piece, _ in group], tuple(file for _, file in group)
        key = work_key(own, job, [(piece.start, piece.stop, file.left_out) for piece, file in group])
        tasks.append(Task(f"{number:05}", pieces, key, own))
    return tasks


def _divide(job: Job, size: int, file: File) -> list[Piece]:
    whole, large = Piece(file.path, file.size), file.size > size * 3 // 2 and not file.left_out
    reader = open_reader(whole) if large or file.named else None
    if file.named and reader is None:
        raise InputError(
            f"{file.path} is a binary file. Give text, JSON, CSV, Parquet, Arrow or WebDataset; unpack a "
            "zip archive first. Token files need no preparing: give them to --data."
        )
    if reader and reader.format == "text" and job.curation.key():
        large = False  # One worker must see the whole document to judge it.
    return reader.divide(size) if reader and large else [whole]


def _through_drafts(job: Job, tasks: list[Task], run: Callable[..., list[dict]]) -> list[dict[str, Any]]:
    """The shards' receipts. `run` shares out each step in turn."""
    receipts = run([replace(task, name=task.name + drafts.SUFFIX) for task in tasks])
    firsts = itertools.accumulate((sum(receipt["documents"]) for receipt in receipts), initial=0)
    made = {
        task.name: drafts.Draft(job.scratch, task.name, receipt, first)
        for task, receipt, first in zip(tasks, receipts, firsts, strict=False)
    }
    key = _hash([task.key for task in tasks])  # What one shard keeps depends on all the others.
    copies = job.scratch / drafts.COPIES if job.curation.dedup else None
    if copies:
        run([Task(drafts.COPIES, [], key)], lambda _: drafts.write_copies(copies, [*made.values()]))
    return run(
        [Task(task.name, [], key) for task in tasks],
        lambda task: drafts.finish_draft(made[task.name], copies, job.out / "shards", job.tokenizer),
    )


_COUNTS = (
    "documents",
    "tokens",
    "empty",
    "skipped",
    "damaged_files",
    "unknown",
    "separators",
    "chats",
    "tied_pairs",
)
_IMAGES = ("images", "image_bytes", "images_converted")


def join_checksums(job: Job, manifest: dict[str, Any]) -> None:
    """Puts the shards' block checksums in one file, so that reading a row opens no second file for them."""
    with ExitStack() as cleanup:
        joined = PartialFile(job.scratch, cleanup)
        paths = [job.scratch / f"{shard['name']}.checksums" for shard in manifest["shards"]]
        contents = overlapped(lambda path: path.read_bytes(), paths, job.remote)  # A 512th of a shard each.
        for shard, content in zip(manifest["shards"], contents, strict=True):
            shard["blocks"] = {kind: joined.size + offset for kind, offset in shard["blocks"].items()}
            joined.write(content)
        manifest["checksums"] = {"bytes": joined.size, "sha256": joined.finish(job.out / CHECKSUMS)}


def gather(job: Job, sources: Sources, tasks: list[Task], receipts: list[dict[str, Any]]) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    shards, left_out = [], {reason: list(paths) for reason, paths in sources.left_out.items()}
    faults: list[str] = []
    files: dict[Location, dict[str, Any]] = {}
    lines = 0
    for task, receipt in zip(tasks, receipts, strict=True):
        counts.update(receipt["counts"])
        pieces: dict[str, list[int]] = {"source": [], "documents": [], "lines_before": []}
        for piece, summary, documents in zip(
            task.pieces, receipt["files"], receipt["documents"], strict=True
        ):
            if "left_out" in summary:
                left_out.setdefault(summary["left_out"], []).append(str(piece.path))
                continue
            if piece.path not in files:  # A file's pieces follow one another.
                entry = {key: value for key, value in summary.items() if key != "lines"}
                files[piece.path], lines = {"path": str(piece.path), "bytes": 0, **entry}, 0
            files[piece.path]["bytes"] += piece.size
            if "doubt" in summary:
                files[piece.path].setdefault("doubt", summary["doubt"])
            for column, value in zip(pieces.values(), (len(files) - 1, documents, lines), strict=True):
                column.append(value)
            lines += summary["lines"]
        if receipt["sha256"]:
            sizes = {key: receipt["counts"][key] for key in ("tokens", "documents")}
            sizes |= {key: receipt["counts"][key] for key in _IMAGES[:2] if key in receipt["counts"]}
            checks = {key: receipt[key] for key in ("sha256", "blocks")}
            shards.append({"name": task.name, **sizes, **checks, "pieces": pieces})
        for number, line, reason in receipt["faults"][: EXAMPLES - len(faults)]:
            faults.append(Fault(line, reason).describe(task.pieces[number], receipt["files"][number]["unit"]))
    if not counts["documents"]:
        summary = [f"{counts['empty']} empty", f"{counts['skipped']} skipped"]
        summary += [f"{counts[key]} {key}" for key in ("filtered", "excluded", "tied_pairs") if counts[key]]
        summary += [f"{len(paths)} left out as {reason}" for reason, paths in left_out.items()]
        cause = "--exclude" if counts["excluded"] else "--filter" if counts["filtered"] else "the path"
        raise InputError(f"{sources.name} holds no text ({', '.join(summary + faults[:1])}). Check {cause}.")
    masked = {"mask" in shard["sha256"] for shard in shards}
    if len(masked) > 1:
        raise InputError(f"{sources.name} {MIXED}")
    tokenizer = job.tokenizer
    return {
        "format": WITH_IMAGES if counts["images"] else FORMAT,
        **{key: counts[key] for key in _IMAGES if counts["images"]},
        "dtype": tokenizer.dtype.name,
        "masked": masked.pop(),
        **{key: counts[key] for key in (*_COUNTS, *CURATED, *finetuning.COUNTS)},
        "masks": MASKS,
        "strict": job.rules.strict,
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
