"""Tells a person what became of every document and file."""

import re
from collections import Counter
from typing import Any

from treadle.data.chat.pairs import is_pair
from treadle.data.prepare.finetuning import COUNTS, warn_of_chats
from treadle.data.read.readers import RECORD_SUFFIXES, suffix_of
from treadle.data.read.sources import Sources
from treadle.data.read.webdataset import IMAGES
from treadle.data.rules import OR_LENIENT
from treadle.data.store import foreign
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.storage import Location
from treadle.terminal import plural, warn

CURATED = ("filtered", "rewritten", "excluded", "duplicates")
_HELD = re.compile(r"(?<![a-z])(val|valid|validation|dev|test|testing|eval|heldout|holdout)(?![a-z])")
_TRAIN = re.compile(r"(?<![a-z])train(?![a-z])")
_OF_DATA = (*RECORD_SUFFIXES, *foreign.SUFFIXES, ".txt", ".raw", ".tokens")


def totals(manifest: dict[str, Any]) -> dict[str, Any]:
    """The same, for a script."""
    counts = ("documents", "tokens", "loss_tokens", "empty", "skipped", "unknown", "left_out", "dtype")
    return {key: manifest[key] for key in counts} | {
        **{
            key: manifest[key]
            for key in (*COUNTS, "tied_pairs", "images", "images_converted")
            if key in manifest
        },
        **{key: manifest.get(key, 0) for key in CURATED},
        **({"exclude": exclude} if (exclude := manifest.get("curation", {}).get("exclude")) else {}),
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
    if "images" in manifest:
        converted = manifest["images_converted"]
        loss += f", and {plural(manifest['images'], 'image')}"
        if converted:
            loss += f" ({converted:,} converted to PNG)"
    asked, rewritten, dropped = manifest.get("curation", {}), "", ""
    if asked.get("filter"):
        rewritten, dropped = (
            f" ({manifest['rewritten']:,} rewritten)",
            f" {manifest['filtered']:,} filtered out,",
        )
    dropped += f" {manifest['excluded']:,} excluded," if asked.get("exclude") else ""
    dropped += f" {plural(manifest['duplicates'], 'duplicate')}," if asked.get("dedup") else ""
    if tied := manifest.get("tied_pairs"):
        dropped += f" {tied:,} left out for having the same reply on both sides,"
    noun = "preference pair" if any(is_pair(fields) for _, *fields in kinds) else "document"
    return (
        f"{plural(manifest['documents'], noun)} kept{rewritten}, {manifest['empty']:,} empty, "
        f"{manifest['skipped']:,} skipped,{dropped} from {read}: {plural(manifest['tokens'], 'token')}{loss}."
    )


def warn_of_losses(manifest: dict[str, Any], tokenizer: Tokenizer) -> None:
    """Warns of all that is in the sources and not in the tokens, or in the tokens and perhaps not meant."""
    for reason, paths in manifest["left_out"].items():
        if manifest.get("images"):  # Records name those.
            paths = [path for path in paths if path.lower().rpartition(".")[2] not in IMAGES]
        if paths:
            warn(f"Left out as {reason}: {some(paths)}.")
    if manifest["skipped"]:
        examples = "".join(f"\n  {example}" for example in manifest["skipped_examples"])
        warn(f"Skipped {plural(manifest['skipped'], 'broken record')}. The first:{examples}")
    if manifest["damaged_files"]:
        warn(f"In {plural(manifest['damaged_files'], 'place')}, damage hides records, uncounted.")
    if manifest["unknown"]:
        warn(f"The tokenizer dropped or replaced {plural(manifest['unknown'], 'character')} that it lacks.")
    warn_of_chats(manifest, tokenizer)
    if (exclude := manifest.get("curation", {}).get("exclude")) and exclude["too_short"]:
        warn(
            f"{exclude['too_short']:,} of the {plural(exclude['records'], 'record')} in "
            f"{exclude['sources']} have too few words of their own to be known by, and so exclude nothing."
        )
    for doubt in dict.fromkeys(source["doubt"] for source in manifest["sources"] if "doubt" in source):
        warn(f"{doubt}: {some([one['path'] for one in manifest['sources'] if one.get('doubt') == doubt])}.")
    plain = [source["path"] for source in manifest["sources"] if source["format"] == "text"]
    if 0 < len(plain) < len(manifest["sources"]):
        warn(f"Read as plain text, beside files of records: {some(plain)}. A glob can leave them out.")


def warn_of_splits(sources: Sources, *, strict: bool = True) -> None:
    """Refuses a folder or glob that holds both train.bin and val.bin, or a whole saved DatasetDict.

    It only warns where the user named each file, or without `strict`.
    """
    files = [file for file in sources.files if not file.left_out and suffix_of(file.path) in _OF_DATA]
    names = [_unnumbered(file.path) for file in files]
    # A split may be a folder or a file, so each folder on the way to a file is compared too.
    places = {name[: end.start()] for name in set(names) for end in re.finditer("/|$", name)}
    before_train = {place[: word.start()] for place in places for word in _TRAIN.finditer(place)}
    has_others = any(not _HELD.fullmatch(name.rpartition("/")[2]) for name in names)
    held = []
    for file, name in zip(files, names, strict=True):
        around = [(name[: word.start()], name[word.end() :]) for word in _HELD.finditer(name)]
        is_held = any(f"{before}train{after.partition('/')[0]}" in places for before, after in around)
        if suffix_of(file.path) in RECORD_SUFFIXES:  # The name of a plain text may be its title.
            is_held |= any(before in before_train for before, _ in around)
            is_held |= has_others and bool(_HELD.fullmatch(name.rpartition("/")[2]))
        if is_held:
            held.append(file)
    if not held:
        return
    problem = f"The training data includes {some([str(file.path) for file in held])}."
    if strict and not all(file.named for file in held):
        raise InputError(
            f"{problem} Name the files to train on, as with a glob, and give those for validation to "
            f"--val-data. {OR_LENIENT}"
        )
    warn(f"{problem} For validation, give it to --val-data instead.")


def _unnumbered(path: Location) -> str:
    """Without its suffix, and the numbers and hashes by which the files of two splits differ."""
    stem = str(path).lower().rpartition(suffix_of(path))[0]
    return re.sub(r"[-_.]?(?:[0-9a-f]{8,}|\d+)(?:-of-\d+)?", "", stem).replace("training", "train")


def some(paths: list[str]) -> str:
    return ", ".join(paths[:3]) + (f" and {len(paths) - 3:,} more" if len(paths) > 3 else "")
