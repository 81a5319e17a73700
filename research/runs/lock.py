"""A job's hold on a folder: the lease that keeps other jobs out, and the ways to write while it holds.

Metrics and logs grow by a line, and NCCL and the profiler write only to a disk. For a folder in a bucket they
write in a local mirror, and a thread sends what has changed.
"""

import contextlib
import tempfile
import threading
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from treadle.errors import Lost, TreadleError
from treadle.storage import Location, write_whole
from treadle.storage.lease import Lease, holder, seems_held
from treadle.terminal import warn

NAME = ".lock"
EVERY = 10.0
"""Seconds between two looks at the mirror."""
RATE = 1e5
"""Bytes a second. A file is sent whole, so one that has grown large is sent less often."""

_held: dict[Location, "Claim"] = {}


def take(folder: Location, *, wait: bool = True) -> "Claim":
    """For rank 0. Raises Held if a live job has the folder. `wait` is that of `Lease`."""
    return Claim(folder, Lease(folder / NAME, wait=wait))


def join(folder: Location) -> "Claim":
    """For the other ranks, once rank 0 has taken the folder."""
    return Claim(folder, None)


def is_taken(folder: Location) -> bool:
    """By a job that may have died since."""
    return bool(holder(folder / NAME))


def is_alive(folder: Location) -> bool:
    """Whether a job has the folder, and is not known to have died. It waits for nothing."""
    return seems_held(folder / NAME)


def check(path: Location) -> None:
    """Raises Lost if another job has taken over the folder that `path` is in."""
    if lease := _lease_on(path):
        lease.check()


def write(path: Location, content: bytes | Callable[[], bytes]) -> None:
    """Replaces a file in a folder that this process has taken, unless another job has taken over."""
    if lease := _lease_on(path):
        lease.write(path, content)
    else:
        write_whole(on_disk(path), content() if callable(content) else content)


def fenced(path: Path) -> Path:
    """The name by which to rename or remove `path`. It leads nowhere once another job has taken over."""
    lease = _lease_on(path)
    return lease.fenced(path) if lease else path


def on_disk(path: Location) -> Path:
    """Where to write `path` bit by bit. In a bucket, the folder must be held, and the file follows."""
    if isinstance(path, Path):
        return path
    if not (claim := _claim_on(path)):
        raise Lost(f"Cannot write {path}: this process does not hold its folder.")
    (mirrored := claim.mirrored(path)).parent.mkdir(parents=True, exist_ok=True)
    return mirrored


def freshest(path: Location) -> Location:
    """Where to read a file that this process may be writing `on_disk`."""
    return mirrored if _claim_on(path) and (mirrored := on_disk(path)).exists() else path


def flush(path: Location) -> None:
    """Returns when all that was written `on_disk` is in the folder that `path` is in."""
    if claim := _claim_on(path):
        claim.flush()


def _claim_on(path: Location) -> "Claim | None":
    path = path.absolute()
    return _held.get(path) or next(filter(None, map(_held.get, path.parents)), None)


def _lease_on(path: Location) -> Lease | None:
    claim = _claim_on(path)
    return claim.lease if claim else None


class Claim:
    def __init__(self, folder: Location, lease: Lease | None) -> None:
        """Only rank 0 has a `lease`."""
        self.lease, self._folder = lease, folder.absolute()
        self._sending, self._released = threading.Lock(), threading.Event()
        self._sent: dict[Path, tuple[tuple[int, int], float]] = {}
        _held[self._folder] = self

    def mirrored(self, url: Any) -> Path:
        return Path(self._mirror.name, url.relative_to(self._folder))

    def flush(self, below: str = "", *, eager: bool = True) -> None:
        """Sends the files that have changed. Hidden ones are unfinished."""
        if "_mirror" not in vars(self):
            return
        with self._sending:
            for file in sorted(self.mirrored(self._folder / below).rglob("[!.]*")):
                if file.is_file():
                    self._send(file, eager)

    def release(self) -> None:
        self._released.set()
        try:
            with contextlib.suppress(Lost):
                self.flush()
        except TreadleError as error:
            warn(f"The last lines of the metrics and the logs are not in {self._folder}. {error}")
        finally:
            if _held.get(self._folder) is self:
                del _held[self._folder]
            if self.lease:
                self.lease.release()

    @cached_property
    def _mirror(self) -> tempfile.TemporaryDirectory[str]:
        threading.Thread(target=self._follow, name="treadle-mirror", daemon=True).start()
        return tempfile.TemporaryDirectory(prefix="treadle-run-", ignore_cleanup_errors=True)

    def _send(self, file: Path, eager: bool) -> None:
        stat, url = file.stat(), self._folder / file.relative_to(self._mirror.name)
        state, (before, when) = (stat.st_size, stat.st_mtime_ns), self._sent.get(file, (None, -float("inf")))
        if state == before or not (eager or time.monotonic() - when >= stat.st_size / RATE):
            return
        # Every job writes the files at the top. Those further down have names of their attempt's own.
        if self.lease and url.parent == self._folder:
            self.lease.write(url, file.read_bytes())
        else:
            url.write_bytes(file.read_bytes())
        self._sent[file] = state, time.monotonic()

    def _follow(self) -> None:
        while not self._released.wait(EVERY):
            with contextlib.suppress(TreadleError, OSError):  # It is for the next save to report.
                self.flush(eager=False)
