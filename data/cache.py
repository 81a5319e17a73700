"""The cache of prepared text: what it holds, who uses it, and pruning that spares what is in use.

A process that uses an entry keeps a file of its own beside it, under a flock that ends with the process.
Lustre and NFS are often mounted so that a flock holds on one host only. So the process also touches the
file, and another host goes by when that last happened.
"""

import contextlib
import fcntl
import hashlib
import importlib.metadata
import json
import os
import shlex
import shutil
import socket
import threading
import time
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from treadle.data.prepare.build import work_key
from treadle.data.prepare.shard import Job
from treadle.data.read.sources import Sources, find_sources, standard_library
from treadle.data.store.dataset import MANIFEST, open_prepared
from treadle.data.tokenizer import load_tokenizer
from treadle.errors import InputError, TreadleError
from treadle.storage import cache_folder, is_url, locate, read_json, write_json

if TYPE_CHECKING:
    from treadle.data.images.records import Images


PULSE = 30.0
"""Seconds between a holder's signs of life. After ten are missed, another host counts it as dead."""
_HOLDS, _TRASH = ".holds", ".trash"


def folder() -> Path:
    return cache_folder("datasets")


class Hold:
    """Keeps an entry, which need not exist yet, from being pruned for as long as this object lives."""

    def __init__(self, entry: Path) -> None:
        # A cache that we cannot write to still serves.
        with suppress(OSError), _turn(entry.parent, fcntl.LOCK_SH) as holds:
            path = holds / f"{entry.name}@{socket.gethostname()}@{uuid.uuid4().hex}"
            file, released = path.open("wb"), threading.Event()
            weakref.finalize(self, _release, file, path, entry, released, os.getpid())
            threading.Thread(target=_pulse, args=(path, released), name="treadle-cache", daemon=True).start()
            fcntl.flock(file, fcntl.LOCK_EX)  # Where there are no locks, the pulse must do.


def hold_if_cached(dataset: Path) -> Hold | None:
    """A hold on a dataset that the user named by its path, if that is an entry of the cache."""
    real = dataset.resolve()
    return Hold(real) if real.parent == folder().resolve() else None


def _pulse(path: Path, released: threading.Event) -> None:
    while not released.wait(PULSE):
        with suppress(OSError):
            os.utime(path)


def _release(file: IO, path: Path, entry: Path, released: threading.Event, owner: int) -> None:
    released.set()
    if os.getpid() == owner:  # A forked child ends without ending its parent's hold.
        with suppress(OSError):
            path.unlink()
            os.utime(entry)
    file.close()


@contextmanager
def _turn(cache: Path, mode: int) -> Iterator[Path]:
    """The folder of holds. None begins between a prune's look at them and its removal of an entry."""
    (holds := cache / _HOLDS).mkdir(parents=True, exist_ok=True)
    with (holds / "turn").open("a+b") as file:
        with suppress(OSError):  # This file system has no locks.
            fcntl.flock(file, mode)
        yield holds


def _is_live(hold: Path) -> bool:
    try:
        with hold.open("rb") as file:
            recent = time.time() - os.fstat(file.fileno()).st_mtime < 10 * PULSE
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError as error:
                return recent or isinstance(error, BlockingIOError)
            return recent and _host(hold) != socket.gethostname()
    except OSError as error:
        return not isinstance(error, FileNotFoundError)


def _host(hold: Path) -> str:
    return hold.name.split("@")[1]


def _holds(entry: Path) -> list[Path]:
    return [path for path in (entry.parent / _HOLDS).glob("*@*@*") if path.name.split("@")[0] == entry.name]


def entries() -> list[dict[str, Any]]:
    """What the cache holds, the most recently used first. `last_used` is in seconds since 1970."""
    listing = []
    for entry in folder().glob("[!.]*/"):
        with suppress(FileNotFoundError):  # Another process has just pruned or finished it.
            listing.append(_describe(entry))
    return sorted(listing, key=lambda entry: -entry["last_used"])


def _describe(entry: Path) -> dict[str, Any]:
    try:
        manifest = read_json(entry / MANIFEST)
    except InputError:
        manifest = {}  # It is unfinished, or damaged.
    holds, size = _holds(entry), 0
    for path in entry.rglob("*"):
        with suppress(FileNotFoundError):
            size += path.stat().st_size if path.is_file() else 0
    return {
        "name": entry.name,
        "path": str(entry),
        "bytes": size,
        "last_used": max(path.stat().st_mtime for path in (entry, *holds)),
        "used_on": sorted({_host(hold) for hold in holds if _is_live(hold)}),
        "tokens": manifest.get("tokens"),
        "tokenizer": manifest.get("tokenizer", {}).get("name"),
        "sources": [source["path"] for source in manifest.get("sources", [])],
    }


def remove(name: str) -> bool:
    """Removes an entry unless it is in use, and returns whether it did."""
    entry, trash = folder() / name, folder() / _TRASH
    try:
        with _turn(folder(), fcntl.LOCK_EX):
            if any(map(_is_live, holds := _holds(entry))):
                return False
            trash.mkdir(exist_ok=True)
            with suppress(FileNotFoundError):
                entry.rename(trash / uuid.uuid4().hex)  # In one move, so that no part of an entry is left.
            for hold in holds:
                hold.unlink(missing_ok=True)
    except OSError as error:
        raise TreadleError(f"Cannot remove {entry}: {error.strerror}. Check its permissions.") from None
    for removed in trash.iterdir():  # With whatever an interrupted prune left.
        shutil.rmtree(removed, ignore_errors=True)
    return True


def earlier_tokens(stored: dict[str, Any], now: dict[str, Any]) -> str:
    """A line that names the entries with a run's `stored` data, if the cache holds all that has changed."""
    wanted = {}
    for part in ("train", "validation"):
        sources = stored.get(part)
        for name, identity in sources.items() if isinstance(sources, dict) else ():  # It may be damaged.
            is_held_out = " of " in str(identity)  # As in "FRACTION of IDENTITY".
            if now[part].get(name) != identity and not is_held_out:
                key = f"data.{part}.{name}" if name else f"data.{part}"
                wanted[f"{key}.path" if name and part == "train" else key] = str(identity)
    if not wanted:
        return ""
    cached = {}
    for manifest in cache_folder("datasets").glob(f"*/{MANIFEST}"):
        with contextlib.suppress(InputError):  # A damaged entry is of no use.
            cached[open_prepared(manifest.parent).identity] = manifest.parent
    if not cached.keys() >= set(wanted.values()):
        return ""
    keys = shlex.join(f"{key}={cached[identity]}" for key, identity in wanted.items())
    return f"The cache still holds the tokens that the run began with. To use them, give {keys}.\n"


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
