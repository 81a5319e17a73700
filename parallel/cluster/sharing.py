"""Whether the ranks of a job see the same folder."""

import contextlib
import time
import uuid
from pathlib import Path

from treadle.errors import InputError
from treadle.parallel.cluster import group
from treadle.storage import Location

TIMEOUT = 10.0
"""Seconds for a file that rank 0 wrote to show on the other hosts."""


def appears(path: Location) -> bool:
    """Whether this host sees what another has just made. Call it before opening such a name.

    NFS remembers for up to a minute that a name was missing. Listing its folder makes it forget.
    """
    if not isinstance(path, Path):  # A bucket shows a write at once.
        return True
    deadline = time.monotonic() + TIMEOUT
    while True:
        for name in (*reversed(path.parents), path):
            if not name.exists():
                _list(name.parent)
        if path.exists() or time.monotonic() >= deadline:
            return path.exists()
        time.sleep(0.2)


def _list(folder: Location) -> None:
    with contextlib.suppress(OSError):
        list(folder.iterdir())


def blind_ranks(folder: Location) -> list[int]:
    """The ranks that do not see a file which rank 0 writes in `folder`. Every rank calls this."""
    if group.size() == 1:
        return []

    def leave_mark() -> str:
        name = f".shared-{uuid.uuid4().hex}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).touch()
        except OSError as error:
            raise InputError(f"Cannot write in {folder}: {error.strerror}. Choose another folder.") from None
        return name

    mark = folder / group.once(leave_mark)
    sees = group.gather(appears(mark) and mark.exists())
    _list(folder)  # An earlier job on this host may have looked for files that are there now.
    if group.rank() == 0:
        mark.unlink()
    return [rank for rank, seen in enumerate(sees) if not seen]
