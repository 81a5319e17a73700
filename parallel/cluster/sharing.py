"""Whether the ranks of a job see the same folder."""

import contextlib
import time
import uuid
from pathlib import Path

from treadle.errors import InputError
from treadle.parallel.cluster import group

TIMEOUT = 10.0
"""Seconds for a file that rank 0 wrote to show on the other hosts."""


def blind_ranks(folder: Path) -> list[int]:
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
    deadline = time.monotonic() + TIMEOUT
    while not mark.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
        for listed in (folder.parent, folder):  # Listing makes NFS forget that a name was missing.
            with contextlib.suppress(OSError):
                list(listed.iterdir())
    sees = group.gather(mark.exists())
    if group.rank() == 0:
        mark.unlink()
    return [rank for rank, seen in enumerate(sees) if not seen]
