"""A checksum of each file in a checkpoint. Orbax would restore a flipped bit in an array without a word."""

import json
import zlib
from pathlib import Path

from treadle.errors import InputError
from treadle.files import write_json
from treadle.parallel.cluster import group
from treadle.parallel.cluster.sharing import appears
from treadle.research.records import FORMAT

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


def damage(folder: Path, prefix: Prefix = "", *, together: bool = True) -> str | None:
    """What is wrong with the files whose names start with `prefix`, or None.

    With `together`, every rank calls this, reads a share, and gets the same answer.
    """
    if not together:
        return _damage(folder, prefix, slice(None))
    if group.rank():
        appears(folder)
    found = group.gather(_damage(folder, prefix, slice(group.rank(), None, group.size())))
    return next(filter(None, found), None)


def _damage(folder: Path, prefix: Prefix, share: slice) -> str | None:
    name = NAME
    try:
        listing = json.loads((folder / NAME).read_bytes())
        version = int(listing["format"])
        if version <= FORMAT:
            files = [(name, entry) for name, entry in listing["files"].items() if name.startswith(prefix)]
            for name, entry in files[share]:
                if (folder / name).stat().st_size != entry["bytes"]:
                    return f"{name} has {(folder / name).stat().st_size} bytes of {entry['bytes']}"
                if _measure(folder / name) != entry:
                    return f"{name} fails its checksum"
            return None
    except (FileNotFoundError, NotADirectoryError):
        return f"{name} is missing"
    except OSError as error:  # A refusal or a lost mount says nothing about the checkpoint.
        raise InputError(f"Cannot read {folder / name}: {error.strerror}. Fix that and try again.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        return f"{NAME} is unreadable"
    raise InputError(
        f"{folder} has format {version}, and this Treadle reads up to {FORMAT}. Upgrade Treadle."
    )


def _measure(path: Path) -> dict[str, int]:
    size = checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return {"bytes": size, "crc32": checksum}
