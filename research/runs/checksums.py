"""A checksum of each file in a checkpoint. Orbax would restore a flipped bit in an array without a word."""

import contextlib
import json
import zlib
from collections.abc import Iterator
from pathlib import Path

from treadle.errors import InputError
from treadle.parallel.cluster import group
from treadle.parallel.cluster.group import appears
from treadle.research.config.records import FORMAT
from treadle.research.runs.stored import DamagedCheckpoint
from treadle.storage import Location, write_json

NAME = "checksums.json"
Prefix = str | tuple[str, ...]


def record(folder: Path, channel: str) -> None:
    """Lists the size and CRC-32 of every file under `folder`. The ranks share the reading."""
    names = group.once(
        lambda: sorted(str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file()), channel
    )
    mine = {}
    for name in names[group.rank() :: group.size()]:
        appears(folder / name)  # Orbax had every rank look for `folder`, before rank 0 gave it that name.
        mine[name] = _measure(folder / name)
    files = {name: entry for share in group.gather(mine, channel) for name, entry in share.items()}
    if group.rank() == 0:
        write_json(folder / NAME, {"format": FORMAT, "files": dict(sorted(files.items()))})


def damage(folder: Location, prefix: Prefix = "", *, together: bool = True) -> str | None:
    """What is wrong with the files whose names start with `prefix`, or None.

    With `together`, every rank calls this, reads a share, and gets the same answer.
    """
    if not together:
        return _damage(folder, prefix, slice(None))
    if group.rank():
        appears(folder)
    faults = group.gather(_damage(folder, prefix, slice(group.rank(), None, group.size())))
    return next(filter(None, faults), None)


def layout(folder: Location) -> str | None:
    """It is None for Orbax's, and where the list cannot be read: `damage` then says why."""
    try:
        return json.loads((folder / NAME).read_bytes()).get("layout")
    except InputError:
        raise
    except (OSError, ValueError, AttributeError):
        return None


def listing(folder: Location) -> dict[str, dict[str, int]]:
    """Each file's size and checksum, as they were saved."""
    with _reading(folder, NAME):
        stored = json.loads((folder / NAME).read_bytes())
        if (version := int(stored["format"])) <= FORMAT:
            return {name: {key: x[key] for key in ("bytes", "crc32")} for name, x in stored["files"].items()}
    raise InputError(
        f"{folder} has format {version}, and this Treadle reads up to {FORMAT}. Upgrade Treadle."
    )


def _damage(folder: Location, prefix: Prefix, share: slice) -> str | None:
    try:
        for name, entry in [entry for entry in listing(folder).items() if entry[0].startswith(prefix)][share]:
            with _reading(folder, name):
                if (size := (folder / name).stat().st_size) != entry["bytes"]:
                    return f"{name} has {size} bytes of {entry['bytes']}"
                if _measure(folder / name) != entry:
                    return f"{name} fails its checksum"
    except DamagedCheckpoint as fault:
        return str(fault)
    return None


@contextlib.contextmanager
def _reading(folder: Location, name: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedCheckpoint(f"{name} is missing") from None
    except OSError as error:  # A refusal or a lost mount says nothing about the checkpoint.
        raise InputError(f"Cannot read {folder / name}: {error.strerror}. Fix that and try again.") from None
    except InputError:  # Nor does a store's.
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedCheckpoint(f"{NAME} is unreadable") from None


def _measure(path: Location) -> dict[str, int]:
    size = checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return {"bytes": size, "crc32": checksum}
