"""Fine-tuning records that were prepared before a manifest named the version of its masks."""

import contextlib
import shlex
from pathlib import Path
from typing import Any

from treadle.data.chat.forms import NAMES
from treadle.data.store.dataset import MANIFEST, Dataset, open_prepared
from treadle.errors import InputError
from treadle.files import cache_folder, read_json

MASKS = 2  # Raise it when the same records would get other tokens or another mask.


def is_outdated(manifest: dict[str, Any]) -> bool:
    """Whether its records might be read or masked otherwise today. Plain text never is."""
    fields = {source["fields"][0].lower() for source in manifest["sources"] if source.get("fields")}
    instructions = manifest["masked"] and "instruction" in fields
    return manifest.get("masks") != MASKS and bool(manifest["chats"] or instructions or fields & {*NAMES})


def masks_of(dataset: Dataset) -> dict[str, int]:
    """For a run's record of its data: the version of the masks, if `dataset` has masks and names it."""
    named = dataset.mask is not None and "masks" in dataset.manifest
    return {"masks": dataset.manifest["masks"]} if named else {}


def current_entry(folder: Path) -> Path:
    """The cache's `folder`, or one beside it if that is outdated. A run may still go on with the old one."""
    outdated = (folder / MANIFEST).exists() and is_outdated(read_json(folder / MANIFEST))
    return folder.with_name(f"{folder.name}-{MASKS}") if outdated else folder


def advice(stored: dict[str, Any], now: dict[str, Any]) -> str:
    """Lines for a run whose data had the identity `stored`, if the masks may be why it differs from `now`."""
    changed = {
        (part, name): content.rpartition(" ")[2]  # A held-out set is "FRACTION of IDENTITY".
        for part in ("train", "validation")
        for name, content in stored[part].items()
        if now[part].get(name) != content
    }
    if not changed or stored.get("masks") == now.get("masks") or "masks" not in now:
        return ""
    cached = _cached()
    keys = {}
    for (part, name), content in changed.items():
        if content == stored[part][name]:
            key = ".".join(filter(None, ["data", part, name, "path" if name and part == "train" else ""]))
            keys[key] = cached.get(content)
    how = (
        "add " + " ".join(shlex.quote(f"{key}={folder}") for key, folder in keys.items())
        if keys and all(keys.values())
        else "run `treadle prepare` on the same files with the Treadle that began the run, and give that "
        f"dataset as {' and '.join(keys) or 'data.train'}"
    )
    return (
        "The run began with an earlier Treadle, whose loss masks for chats could be wrong. Raw chats are now "
        f"read and masked otherwise. To go on with the earlier masks, {how}. For the new masks, start afresh "
        "or branch.\n"
    )


def _cached() -> dict[str, str]:
    """The cache's outdated datasets, by identity."""
    found = {}
    for manifest in cache_folder("datasets").glob(f"*/{MANIFEST}"):
        with contextlib.suppress(InputError):  # A damaged entry is of no use.
            if is_outdated(read_json(manifest)):
                found[open_prepared(manifest.parent).identity] = str(manifest.parent)
    return found
