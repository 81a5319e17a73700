"""Whether an entry of the cache could be prepared again, or is the last copy of its tokens.

Runs are moved and copied, so nothing can tell that no run needs an entry. Its sources can be looked at.
"""

import hashlib
import importlib.metadata
import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.data.prepare.build import work_key
from treadle.data.prepare.shard import Job
from treadle.data.read.sources import Sources, find_sources, standard_library
from treadle.data.store.dataset import MANIFEST, open_prepared
from treadle.data.tokenizer import load_tokenizer
from treadle.errors import InputError
from treadle.storage import is_url, locate, read_json, write_json

if TYPE_CHECKING:
    from treadle.data.images.records import Images

NOTE = "made-from.json"


def note_sources(entry: Path, sources: Sources, text_field: str | None, images: "Images | None") -> None:
    """Keeps in a finished entry what `last_copies` needs. `sources` are those of one path."""
    if (entry / NOTE).exists():
        return
    note = {
        "name": sources.name,
        "path": str(locate(sources.name).absolute()),
        "files": _hash_of(sources),
        "readers": _readers(),
        "text_field": text_field,
        "images": images and {"field": images.field, "stamp": images.stamp},
    }
    with suppress(OSError):  # An entry without it is kept.
        write_json(entry / NOTE, note)


def last_copies(entries: list[Path]) -> dict[str, str]:
    """By name, the entries whose tokens could not be made again, each with the reason."""
    reasons = {entry: _obstacle(entry) for entry in entries if (entry / MANIFEST).exists()}
    identities = {entry: _identity(entry) for entry in reasons}
    # Files that were only touched or moved have made a second entry, with the same tokens.
    safe = {identities[entry] for entry, reason in reasons.items() if not reason}
    return {
        entry.name: reason for entry, reason in reasons.items() if reason and identities[entry] not in safe
    }


def _obstacle(entry: Path) -> str | None:
    try:
        note, tokenizer = read_json(entry / NOTE), read_json(entry / MANIFEST)["tokenizer"]
    except InputError:
        return "it does not record what it was made from"
    library = f"tokenizers {importlib.metadata.version('tokenizers')}"
    if note["readers"] != _readers():
        return "another release of Treadle made it"
    if tokenizer["name"] != "byte" and tokenizer["library"] != library:
        return f"{tokenizer['library']} made it"
    if is_url(note["path"]):
        return "its files are in a bucket, where prune does not look"
    try:
        built_in = standard_library()
        sources = built_in if note["name"] == built_in.name else find_sources([note["path"]])
        if _hash_of(sources) != note["files"]:
            return "its files have changed"
        if note["images"]:
            from treadle.data.images.records import survey

            images = survey(sources, note["text_field"], note["images"]["field"])
            if not images or images.stamp != note["images"]["stamp"]:
                return "its images have changed or gone"
    except InputError:
        return "its files have gone, or cannot be read"
    return None


def _identity(entry: Path) -> str:
    try:
        return open_prepared(entry).identity
    except InputError:
        return entry.name


def _hash_of(sources: Sources) -> str:
    return hashlib.sha256(json.dumps([file.state() for file in sources.files]).encode()).hexdigest()


def _readers() -> str:
    """It changes when the same files would give other tokens."""
    return work_key([], Job(Path(), load_tokenizer("byte"), None, False))
