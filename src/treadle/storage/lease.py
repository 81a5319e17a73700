"""A lease: one file, on a disk or in a bucket, that names its holder and that only conditional writes change.

The holder rewrites it ten times a term. Another process takes it over once it has watched it stand still for
a whole term, so no two clocks are ever compared. A holder that stalled for so long is fenced: it can change
nothing more through the lease.
"""

import contextlib
import json
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from treadle.errors import Conflict, Held, InputError, Lost, TreadleError
from treadle.storage import Location, storage_of
from treadle.storage.interface import Fence, LeaseFile
from treadle.terminal import say

_watched: dict[Location, tuple[str, float]] = {}
"""For a lease that another holds: its version, and when this process first saw that."""


class Lease:
    def __init__(self, path: Location, *, wait: bool = True) -> None:
        """Takes the lease, or raises Held. With `wait`, it first finds out whether the holder is alive."""
        self.path, storage = path.absolute(), storage_of(path)
        self._file, self._term = storage.lease_file(self.path), _term(storage.lease_seconds)
        self._token = uuid.uuid4().hex
        self._record = {
            "holder": f"process {os.getpid()} on {socket.gethostname()}",
            "token": self._token,
            "seconds": self._term,
            "pid": os.getpid(),
            "system": this_system(),
        }
        self._pulses, self._writing, self._ended = 0, threading.RLock(), threading.Event()
        self._version: str | None = None
        self._fence: Fence | None = None
        try:
            self._take(wait)
        except BaseException:
            if self._fence:
                self.release()
            self._close(ours=False)
            raise
        threading.Thread(target=self._pulse, name="treadle-lease", daemon=True).start()

    def check(self) -> None:
        """Raises Lost if another may hold it. Within a term of the last renewal, it reads nothing."""
        if self._ended.is_set() or time.monotonic() >= self._sure_until:
            self._renew()

    def confirm(self) -> None:
        """As `check`, but it asks the storage: whatever was read before this call is no successor's work."""
        if self._ended.is_set() or not self._is_ours():
            raise self._lose()

    def write(self, path: Location, content: bytes | Callable[[], bytes]) -> None:
        """Replaces a file, unless a successor has taken over. A function may read it to make the content."""
        assert self._fence
        for _ in _turns(path):
            version = self._fence.version(path)
            data = content() if callable(content) else content
            self.confirm()
            with contextlib.suppress(Conflict):  # A predecessor's last write, or else the lease is lost.
                self._fence.write(path, data, version)
                return

    def fenced(self, path: Path) -> Path:
        """A name for a path on a disk, in the lease's folder, that leads nowhere once the lease is lost."""
        assert self._fence
        self.confirm()
        return self._fence.path(path)

    def release(self) -> None:
        """It is harmless to repeat. If the storage cannot be reached, the lease runs out by itself."""
        with self._writing:
            ours = False
            with contextlib.suppress(TreadleError, OSError):
                self._renew(released=True)
                ours = True
            self._close(ours=ours)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    def _take(self, wait: bool) -> None:
        for _ in _turns(self.path):
            self._version = self._await_turn(wait)
            with contextlib.suppress(Conflict):
                replaced = self._version
                self._sign()
                break
        self._fence = storage_of(self.path).fence(self.path, self._token)
        # Listed before the renewal below, so that a holder that stalls here cuts off no later one.
        earlier = [] if replaced is None else self._fence.earlier()
        try:
            self._check_conditions()
        except Lost:  # Without flock, two processes can both write the first record.
            raise Held(f"Another job has just taken {self.path.parent}. Choose another --out.") from None
        self._fence.cut_off(earlier)

    def _await_turn(self, wait: bool) -> str | None:
        """The version to replace, once the lease is free."""
        path, first, said = self.path, None, False
        while True:
            asked = time.monotonic()
            record, version = _read(self._file)
            if version is None or record.get("released") or record.get("token") == self._token:
                break
            if (lives := self._file.holder_lives(record)) is False:
                break
            if _watched.get(path, [None])[0] != version:
                _watched[path] = version, time.monotonic()
            term, name = record.get("seconds", self._term), record.get("holder", "an unknown process")
            if (still := asked - _watched[path][1]) >= term and not lives:
                break
            first = version if first is None else first
            if lives or not wait or version != first:
                raise Held(
                    f"Another job is writing {path.parent} ({name}). Stop it, or choose another --out."
                )
            if still > term / 4 and not said:
                say(f"Waiting {term - still:.0f} s for the lease of {name} to run out.")
                said = True
            time.sleep(term / 20)
        _watched.pop(path, None)
        return version

    def _is_ours(self) -> bool:
        with self._writing:  # A renewal may be half written.
            return _read(self._file)[0].get("token") == self._token

    def _content(self, **more: Any) -> bytes:
        self._pulses += 1
        return json.dumps(self._record | {"pulse": self._pulses} | more).encode()

    def _sign(self, **more: Any) -> None:
        began = time.monotonic()
        self._version = self._file.write_if(self._content(**more), self._version)
        self._sure_until = began + self._term

    def _renew(self, *, released: bool = False) -> None:
        with self._writing:
            for _ in _turns(self.path):
                if self._ended.is_set():
                    break
                try:
                    return self._sign(released=released)
                except Conflict:  # It may be with a renewal of ours, whose reply never came.
                    record, self._version = _read(self._file)
                    if record.get("token") != self._token:
                        break
            raise self._lose()

    def _lose(self) -> Lost:
        self._ended.set()
        return Lost(
            f"This job has lost its lease, {self.path}: it stalled or was cut off, and another took over. "
            "It stops, and commits nothing more."
        )

    def _close(self, *, ours: bool) -> None:
        self._ended.set()
        if self._fence:
            self._fence.close()
        with contextlib.suppress(OSError):
            self._file.close(ours=ours)

    def _pulse(self) -> None:
        while not self._ended.wait(self._term / 10):
            # A failure is for `check`, or the next save, to report.
            with contextlib.suppress(TreadleError, OSError):
                self._renew()

    def _check_conditions(self) -> None:
        """Both kinds of write must fail, now that the file exists and has moved on from a version."""
        stale = self._version
        self._renew()
        for version in (None, stale):
            with contextlib.suppress(Conflict):
                self._file.write_if(self._content(released=True), version)
                raise InputError(
                    f"The store of {self.path.parent} ignores conditional writes, so two jobs could "
                    "overwrite each other there. It needs If-Match and If-None-Match. Choose another --out."
                )


def holder(path: Location) -> str | None:
    """Who took the lease and has not released it. They may have died since."""
    record = _read(storage_of(path).lease_file(path))[0]
    return None if record.get("released") else record.get("holder")


def seems_held(path: Location) -> bool:
    """For display only: unlike a takeover, it trusts this host's clock to tell a lease that has run out."""
    file = storage_of(path).lease_file(path)
    record, version = _read(file)
    if version is None or record.get("released"):
        return False
    if (lives := file.holder_lives(record)) is not None:
        return lives
    if not isinstance(path, Path):
        return True
    try:
        return time.time() - path.stat().st_mtime < record.get("seconds", 0) + 60
    except FileNotFoundError:
        return False


def this_system() -> str | None:
    """On Linux, it names the processes whose ids mean the same as ours. A host's name would not."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return None


def _turns(path: Location) -> Iterator[int]:
    """For a conditional write that is repeated after each conflict."""
    for turn in range(20):
        yield turn
        time.sleep(0.02 * turn)  # On a disk, a holder keeps its flock until its release has been synced.
    raise TreadleError(f"Every conditional write of {path} is refused. Choose another --out.")


def _read(file: LeaseFile) -> tuple[dict[str, Any], str | None]:
    """A file that holds no record runs out as any other does."""
    try:
        content, version = file.read_versioned()
    except FileNotFoundError:
        return {}, None
    with contextlib.suppress(ValueError, KeyError, TypeError):
        record = json.loads(content)
        return record | {"seconds": float(record["seconds"]), "pid": int(record["pid"])}, version
    return {}, version


def _term(default: float) -> float:
    given = os.environ.get("TREADLE_LEASE_SECONDS") or str(default)
    if not re.fullmatch(r"\d*\.?\d+", given) or not float(given):
        raise InputError(f"TREADLE_LEASE_SECONDS is {given!r}. Give a number of seconds, such as 120.")
    return float(given)
