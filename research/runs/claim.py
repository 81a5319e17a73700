"""A job's hold on a folder in a bucket: the lease, and a local mirror for files that cannot be written whole.

Metrics and logs grow by a line, and NCCL and the profiler write only to a disk. They write in the mirror, and
a thread sends what has changed.
"""

import contextlib
import tempfile
import threading
import time
from functools import cached_property
from pathlib import Path

from treadle.buckets.lease import Lease
from treadle.buckets.url import Url
from treadle.errors import Lost, TreadleError
from treadle.terminal import warn

EVERY = 10.0
"""Seconds between two looks at the mirror."""
RATE = 1e5
"""Bytes a second. A file is sent whole, so one that has grown large is sent less often."""


class Claim:
    def __init__(self, folder: Url, lease: Lease | None, held: dict[Url, "Claim"]) -> None:
        """Only rank 0 has a `lease`. The claim is in `held` until it is released."""
        self.lease, self._folder, self._held = lease, folder, held
        self._sending, self._released = threading.Lock(), threading.Event()
        self._sent: dict[Path, tuple[tuple[int, int], float]] = {}
        held[folder] = self

    def mirrored(self, url: Url) -> Path:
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
            if self._held.get(self._folder) is self:
                del self._held[self._folder]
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
