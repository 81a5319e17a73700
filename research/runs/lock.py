"""The lock that keeps two jobs out of one run folder, and that a dead job cannot leave behind.

The kernel drops a flock when its process dies. But Lustre and NFS are often mounted so that a flock holds on
one host only, or not at all. So the holder also rewrites the file every few seconds, and a newcomer from
another host watches whether it changes.

In a bucket a `Claim` takes its place. The functions here serve both.
"""

import contextlib
import fcntl
import itertools
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.errors import Held, Lost
from treadle.files import Location, write_whole

if TYPE_CHECKING:
    from treadle.buckets.url import Url
    from treadle.research.runs.claim import Claim

NAME = ".lock"
PULSE = 2.0
"""Seconds between the holder's signs of life. It counts as dead after five are missed."""

_held: dict["Url", "Claim"] = {}


def take(folder: Location) -> "Lock | Claim":
    """Raises Held if a live job has the folder."""
    if isinstance(folder, Path):
        return Lock(folder)
    from treadle.buckets.lease import Lease
    from treadle.research.runs.claim import Claim

    return Claim(folder, Lease(folder / NAME), _held)


def join(folder: Location) -> "Claim | None":
    """For the other ranks, once rank 0 has taken the folder."""
    if isinstance(folder, Path):
        return None
    from treadle.research.runs.claim import Claim

    return Claim(folder, None, _held)


def is_taken(folder: Location) -> bool:
    """By a job that may have died since."""
    if isinstance(folder, Path):
        return (folder / NAME).exists()
    from treadle.buckets.lease import holder

    return bool(holder(folder / NAME))


def check(path: Location) -> None:
    """Raises Lost if another job has taken over the folder that `path` is in."""
    if (claim := _claim_on(path)) and claim.lease:
        claim.lease.check()


def write(path: Location, content: bytes | Callable[[], bytes]) -> None:
    """Replaces a file in a folder that this process has taken, unless another job has taken over."""
    if isinstance(path, Path):
        write_whole(path, content() if callable(content) else content)
    elif (claim := _claim_on(path)) and claim.lease:
        claim.lease.write(path, content)
    else:
        raise Lost(f"Cannot write {path}: this process does not hold its folder.")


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
    if isinstance(path, Path):
        return None
    return next(filter(None, map(_held.get, (path, *path.parents))), None)


class Lock:
    def __init__(self, folder: Path) -> None:
        """Takes the lock on `folder`, or raises Held, which names its holder."""
        self._path = folder / NAME
        while True:
            self._file = os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)
            try:
                self._wait_for_turn()
                with contextlib.suppress(FileNotFoundError):
                    if os.path.samestat(os.fstat(self._file.fileno()), self._path.stat()):
                        self._file.truncate(0)
                        self._sign(0)
                        break
            except BaseException:
                self._file.close()
                raise
            self._file.close()  # The holder removed this file on its way out.
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._pulse, name="treadle-lock", daemon=True)
        self._thread.start()

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        self._path.unlink(missing_ok=True)
        self._file.close()

    def _wait_for_turn(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = True
        except BlockingIOError:
            raise self._refusal() from None
        except OSError:  # This file system has no flock.
            locked = False
        signature = self._signature()
        if signature and not (locked and f" on {socket.gethostname()}\n" in signature):
            for _ in range(10):
                time.sleep(PULSE / 2)
                if self._signature() not in (signature, ""):
                    raise self._refusal()

    def _signature(self) -> str:
        try:
            return self._path.read_text(errors="replace")  # Opening anew makes NFS fetch it anew.
        except FileNotFoundError:
            return ""

    def _refusal(self) -> Held:
        holder = self._signature().partition("\n")[0] or "it has just started"
        return Held(
            f"Another job is writing {self._path.parent} ({holder}). Stop it, or choose another --out."
        )

    def _sign(self, pulse: int) -> None:
        os.pwrite(
            self._file.fileno(), f"process {os.getpid()} on {socket.gethostname()}\n{pulse}\n".encode(), 0
        )
        os.fsync(self._file.fileno())

    def _pulse(self) -> None:
        for pulse in itertools.count(1):
            if self._released.wait(PULSE):
                return
            with contextlib.suppress(OSError):  # A full disk is for the next save to report.
                self._sign(pulse)
