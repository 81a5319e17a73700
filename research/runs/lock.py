"""The lock that keeps two jobs out of one run folder, and that a dead job cannot leave behind.

The kernel drops a flock when its process dies. But Lustre and NFS are often mounted so that a flock holds on
one host only, or not at all. So the holder also rewrites the file every few seconds, and a newcomer from
another host watches whether it changes.
"""

import contextlib
import fcntl
import itertools
import os
import socket
import threading
import time
from pathlib import Path

from treadle.errors import InputError

NAME = ".lock"
PULSE = 2.0
"""Seconds between the holder's signs of life. It counts as dead after five are missed."""


class Lock:
    def __init__(self, folder: Path) -> None:
        """Takes the lock on `folder`, or raises an InputError that names its holder."""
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

    def _refusal(self) -> InputError:
        holder = self._signature().partition("\n")[0] or "it has just started"
        return InputError(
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
