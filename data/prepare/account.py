"""Tells a person what became of every document and file."""

from collections import Counter
from typing import Any

from treadle.data.prepare.finetuning import COUNTS, warn_of_chats
from treadle.data.tokenizer import Tokenizer
from treadle.terminal import plural, warn


def totals(manifest: dict[str, Any]) -> dict[str, Any]:
    """The same, for a script."""
    counts = ("documents", "tokens", "loss_tokens", "empty", "skipped", "unknown", "left_out", "dtype")
    return {key: manifest[key] for key in counts} | {
        **{key: manifest[key] for key in COUNTS if key in manifest},
        "shards": len(manifest["shards"]),
        "tokenizer": manifest["tokenizer"]["name"],
        "vocab_size": manifest["tokenizer"]["vocab_size"],
    }


def account(manifest: dict[str, Any]) -> str:
    """A line that says what was read, and what came of it."""
    kinds = Counter((source["format"], *source["fields"]) for source in manifest["sources"])
    read = ", ".join(
        plural(count, f"{kind} file") + (f" ({' and '.join(map(repr, fields))})" if fields else "")
        for (kind, *fields), count in kinds.items()
    )
    loss = f", {manifest['loss_tokens']:,} of them under the loss" if manifest["masked"] else ""
    return (
        f"{plural(manifest['documents'], 'document')} kept, {manifest['empty']:,} empty, "
        f"{manifest['skipped']:,} skipped, from {read}: {plural(manifest['tokens'], 'token')}{loss}."
    )


def warn_of_losses(manifest: dict[str, Any], tokenizer: Tokenizer) -> None:
    """Warns of all that is in the sources and not in the tokens, or in the tokens and perhaps not meant."""
    for reason, paths in manifest["left_out"].items():
        warn(f"Left out as {reason}: {some(paths)}.")
    if manifest["skipped"]:
        examples = "".join(f"\n  {example}" for example in manifest["skipped_examples"])
        warn(f"Skipped {plural(manifest['skipped'], 'broken record')}. The first:{examples}")
    if manifest["damaged_files"]:
        warn(f"In {plural(manifest['damaged_files'], 'place')}, damage hides records, uncounted.")
    if manifest["unknown"]:
        warn(f"The tokenizer dropped or replaced {plural(manifest['unknown'], 'character')} that it lacks.")
    warn_of_chats(manifest, tokenizer)
    plain = [source["path"] for source in manifest["sources"] if source["format"] == "text"]
    if 0 < len(plain) < len(manifest["sources"]):
        warn(f"Read as plain text, beside files of records: {some(plain)}. A glob can leave them out.")


def some(paths: list[str]) -> str:
    return ", ".join(paths[:3]) + (f" and {len(paths) - 3:,} more" if len(paths) > 3 else "")
