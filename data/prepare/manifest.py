"""From the shards' receipts to the manifest, and to the file of checksums that it points into."""

import importlib.metadata
from collections import Counter
from contextlib import ExitStack
from typing import Any

from treadle.data.prepare import finetuning
from treadle.data.prepare.account import CURATED
from treadle.data.prepare.shard import EXAMPLES, MIXED, Job, Task
from treadle.data.read.raw import Fault
from treadle.data.read.sources import Sources
from treadle.data.store.dataset import CHECKSUMS, FORMAT, MASKS, WITH_IMAGES
from treadle.data.store.writer import PartialFile
from treadle.errors import InputError
from treadle.storage import Location, overlapped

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
        for piece, found, documents in zip(task.pieces, receipt["files"], receipt["documents"], strict=True):
            if "left_out" in found:
                left_out.setdefault(found["left_out"], []).append(str(piece.path))
                continue
            if piece.path not in files:  # A file's pieces follow one another.
                entry = {key: value for key, value in found.items() if key != "lines"}
                files[piece.path], lines = {"path": str(piece.path), "bytes": 0, **entry}, 0
            files[piece.path]["bytes"] += piece.size
            if "doubt" in found:
                files[piece.path].setdefault("doubt", found["doubt"])
            for column, value in zip(pieces.values(), (len(files) - 1, documents, lines), strict=True):
                column.append(value)
            lines += found["lines"]
        if receipt["sha256"]:
            sizes = {key: receipt["counts"][key] for key in ("tokens", "documents")}
            sizes |= {key: receipt["counts"][key] for key in _IMAGES[:2] if key in receipt["counts"]}
            checks = {key: receipt[key] for key in ("sha256", "blocks")}
            shards.append({"name": task.name, **sizes, **checks, "pieces": pieces})
        for number, line, reason in receipt["faults"][: EXAMPLES - len(faults)]:
            faults.append(Fault(line, reason).describe(task.pieces[number], receipt["files"][number]["unit"]))
    if not counts["documents"]:
        found = [f"{counts['empty']} empty", f"{counts['skipped']} skipped"]
        found += [f"{counts[key]} {key}" for key in ("filtered", "excluded", "tied_pairs") if counts[key]]
        found += [f"{len(paths)} left out as {reason}" for reason, paths in left_out.items()]
        cause = "--exclude" if counts["excluded"] else "--filter" if counts["filtered"] else "the path"
        raise InputError(f"{sources.name} holds no text ({', '.join(found + faults[:1])}). Check {cause}.")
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
