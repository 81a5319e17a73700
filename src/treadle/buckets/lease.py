"""A lease: one object in a bucket that names its holder, and that only conditional writes change.

The holder rewrites it ten times a term. Another process takes it over once it has watched it stand still for
a whole term, so no two clocks are ever compared. A release rewrites it too: a delete cannot be conditional,
and a late one would remove the next holder's lease.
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

import psutil

from treadle.buckets.url import Url
from treadle.errors import Conflict, Held, InputError, Lost, TreadleError
from treadle.terminal import say

_watched: dict[Url, tuple[str, float]] = {}
"""For a lease that another holds: its version, and when this process first saw that."""


class Lease:
    def __init__(self, url: Url, *, wait: bool = True) -> None:
        """Takes the lease, or raises Held. With `wait`, it first finds out whether the holder is alive."""
        self.url, self._term = url, _term()
        self._record = {
            "holder": f"process {os.getpid()} on {socket.gethostname()}",
            "token": uuid.uuid4().hex,
            "seconds": self._term,
            "pid": os.getpid(),
            "system": _system(),
        }
        self._pulses, self._writing, self._ended = 0, threading.Lock(), threading.Event()
        self._version: str | None
        for _ in _turns(url):
            self._version = _await_turn(url, self._record["token"], wait)
            with contextlib.suppress(Conflict):
                self._sign()
                break
        self._check_conditions()
        threading.Thread(target=self._pulse, name="treadle-lease", daemon=True).start()

    def check(self) -> None:
        """Raises Lost if another may hold it. Within a term of the last renewal, it makes no request."""
        if self._ended.is_set() or time.monotonic() >= self._sure_until:
            self._renew()

    def confirm(self) -> None:
        """As `check`, but it asks the store: whatever was read before this call is no successor's work."""
        if self._ended.is_set() or _read(self.url)[0].get("token") != self._record["token"]:
            raise self._lose()

    def write(self, url: Url, content: bytes | Callable[[], bytes]) -> None:
        """Writes `url`, unless a successor has changed it. A function may read `url` to make the content.

        A holder may stall at any point, with its request on the way. So the write is conditional on a version
        that was read before the lease was confirmed.
        """
        for _ in _turns(url):
            version = None
            with contextlib.suppress(FileNotFoundError):
                version = url.stat().version
            data = content() if callable(content) else content
            self.confirm()
            with contextlib.suppress(Conflict):  # A predecessor's last write, or else the lease is lost.
                url.write_if(data, version)
                return

    def release(self) -> None:
        """It is harmless to repeat. If the store cannot be reached, the lease runs out by itself."""
        with contextlib.suppress(TreadleError):
            self._renew(released=True)
        self._ended.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    def _content(self, **more: Any) -> bytes:
        self._pulses += 1
        return json.dumps(self._record | {"pulse": self._pulses} | more).encode()

    def _sign(self, **more: Any) -> None:
        began = time.monotonic()
        self._version = self.url.write_if(self._content(**more), self._version)
        self._sure_until = began + self._term

    def _renew(self, *, released: bool = False) -> None:
        with self._writing:
            for _ in _turns(self.url):
                if self._ended.is_set():
                    break
                try:
                    self._sign(released=released)
                except Conflict:  # It may be with a renewal of ours, whose reply never came.
                    record, self._version = _read(self.url)
                    if record.get("token") != self._record["token"]:
                        break
                else:
                    return self._ended.set() if released else None
            raise self._lose()

    def _lose(self) -> Lost:
        self._ended.set()
        return Lost(
            f"This job has lost its lease, {self.url}: it stalled or was cut off, and another took over. "
            "It stops, and commits nothing more."
        )

    def _pulse(self) -> None:
        while not self._ended.wait(self._term / 10):
            with contextlib.suppress(TreadleError):  # It is for `check` to report.
                self._renew()

    def _check_conditions(self) -> None:
        """Both kinds of write must fail, now that the object exists and has moved on from a version."""
        stale = self._version
        self._renew()
        for version in (None, stale):
            with contextlib.suppress(Conflict):
                self.url.write_if(self._content(released=True), version)
                raise InputError(
                    f"The store of {self.url.parent} ignores conditional writes, so two jobs could overwrite "
                    "each other there. It needs If-Match and If-None-Match. Choose another --out."
                )


def holder(url: Url) -> str | None:
    """Who took the lease and has not released it. They may have died since."""
    record = _read(url)[0]
    return None if record.get("released") else record.get("holder")


def _turns(url: Url) -> Iterator[int]:
    """For a conditional write that is repeated after each conflict."""
    yield from range(20)
    raise TreadleError(f"The store refuses every conditional write of {url}. Choose another --out.")


def _await_turn(url: Url, token: Any, wait: bool) -> str | None:
    """The version to replace, once the lease is free."""
    first, said = None, False
    while True:
        asked = time.monotonic()
        record, version = _read(url)
        if version is None or record.get("released") or record.get("token") == token or _has_died(record):
            break
        if _watched.get(url, [None])[0] != version:
            _watched[url] = version, time.monotonic()
        term, name = record.get("seconds", _term()), record.get("holder", "an unknown process")
        if (still := asked - _watched[url][1]) >= term:
            break
        if not wait or version != (first := first or version):
            raise Held(f"Another job is writing {url.parent} ({name}). Stop it, or choose another --out.")
        if still > term / 4 and not said:
            say(f"Waiting {term - still:.0f} s for the lease of {name} to run out.")
            said = True
        time.sleep(term / 20)
    _watched.pop(url, None)
    return version


def _read(url: Url) -> tuple[dict[str, Any], str | None]:
    """A lock that came with a copy of a local folder has no record, and runs out as any other does."""
    try:
        content, version = url.read_versioned()
    except FileNotFoundError:
        return {}, None
    with contextlib.suppress(ValueError, KeyError, TypeError):
        record = json.loads(content)
        return record | {"seconds": float(record["seconds"]), "pid": int(record["pid"])}, version
    return {}, version


def _has_died(record: dict[str, Any]) -> bool:
    return (
        bool(record.get("system")) and record["system"] == _system() and not psutil.pid_exists(record["pid"])
    )


def _system() -> str | None:
    """On Linux, it names the processes whose ids mean the same as ours. A host's name would not."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return None


def _term() -> float:
    given = os.environ.get("TREADLE_LEASE_SECONDS") or "30"
    if not re.fullmatch(r"\d*\.?\d+", given) or not float(given):
        raise InputError(f"TREADLE_LEASE_SECONDS is {given!r}. Give a number of seconds, such as 120.")
    return float(given)
