"""Fine-tuning records that were prepared before a manifest named the version of its masks."""

import contextlib
import shlex
from typing import Any

from treadle.data.chat.forms import ALPACA, NAMES
from treadle.data.store.dataset import MANIFEST, Dataset, open_prepared
from treadle.errors import InputError
from treadle.storage import cache_folder
from treadle.terminal import warn

MASKS = 2  # Raise it when the same records would get other tokens or another mask.


def is_outdated(manifest: dict[str, Any]) -> bool:
    """Whether its records might be read or masked otherwise today. Plain text never is."""
    if manifest.get("masks") == MASKS:
        return False
    fields = {one["fields"][0].lower() for one in manifest.get("sources", []) if one.get("fields")}
    return bool(
        manifest.get("chats") or fields & {*NAMES} or (manifest.get("masked") and ALPACA[0] in fields)
    )


def warn_if_outdated(manifest: dict[str, Any], name: str) -> None:
    if manifest and is_outdated(manifest):
        warn(
            f"An earlier Treadle prepared {name}, and its loss masks for chats could be wrong. "
            "Check them with `treadle inspect --loss`, or prepare the records again with another --out."
        )


def masks_of(dataset: Dataset) -> dict[str, int]:
    """For a run's record of its data: the version of the masks, if `dataset` has masks and names it."""
    named = dataset.mask is not None and "masks" in dataset.manifest
    return {"masks": dataset.manifest["masks"]} if named else {}


def advice(stored: dict[str, Any], now: dict[str, Any]) -> str:
    """Lines for a run whose data had the identity `stored` and now has another: how to go on."""
    changed = {
        (part, name): str(content).rpartition(" ")[2]  # A held-out set is "FRACTION of IDENTITY".
        for part in ("train", "validation")
        if isinstance(stored.get(part), dict)  # The run's records may be damaged.
        for name, content in stored[part].items()
        if now[part].get(name) != content
    }
    if not changed:
        return ""
    cached = _cached()
    keys = {}
    for (part, name), content in changed.items():
        if content == stored[part][name]:
            key = ".".join(filter(None, ["data", part, name, "path" if name and part == "train" else ""]))
            keys[key] = cached.get(content)
    how = (
        f"give {' '.join(shlex.quote(f'{key}={folder}') for key, folder in keys.items())}"
        if keys and all(keys.values())
        else "run `treadle prepare` on the same files with the Treadle that began the run, "
        "and give that dataset"
    )
    if stored.get("masks") == now.get("masks") or "masks" not in now:
        kept = keys and all(keys.values())
        return (
            f"The cache still holds the tokens that the run began with. To use them, {how}.\n" if kept else ""
        )
    return (
        "The run began with an earlier Treadle, whose loss masks for chats could be wrong. Raw chats are now "
        f"read and masked otherwise. To go on with the earlier masks, {how} in place of the raw files.\n"
    )


def _cached() -> dict[str, str]:
    """The cache's datasets, by identity."""
    found = {}
    for manifest in cache_folder("datasets").glob(f"*/{MANIFEST}"):
        with contextlib.suppress(InputError):  # A damaged entry is of no use.
            found[open_prepared(manifest.parent).identity] = str(manifest.parent)
    return found
