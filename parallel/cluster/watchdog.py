"""Notices a job whose processes are all alive and yet make no progress, as in a stuck collective."""

import contextlib
import threading
from collections.abc import Iterator

from treadle.errors import TreadleError
from treadle.parallel.cluster import failure, group
from treadle.parallel.cluster.config import ClusterConfig
from treadle.terminal import warn

_TICK = 0.5


class Watchdog:
    """While entered, `hang_timeout` seconds without a `beat` end the job, with every rank's stacks.

    A process alone holds up nobody and may be in a debugger, so it gets the stacks and a warning, and goes
    on.
    """

    def __init__(self, config: ClusterConfig | None = None) -> None:
        self._timeout = (config or ClusterConfig()).hang_timeout
        self._patience = 0

    def __enter__(self) -> "Watchdog":
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="treadle-watchdog", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._closed.set()
        self._thread.join()

    def beat(self) -> None:
        """Marks progress. Every rank beats at the same places."""
        failure.beats += 1

    @contextlib.contextmanager
    def patient(self, activity: str) -> Iterator[None]:
        """Lets `activity` take any time. Every rank must enter, and none leaves before the slowest."""
        self._patience += 1
        try:
            yield
            group.barrier(f"patient/{activity}")
        finally:
            self.beat()
            self._patience -= 1

    def _watch(self) -> None:
        seen, idle = failure.beats, 0.0
        while not self._closed.wait(_TICK):  # Counting ticks leaves out the time that the job was suspended.
            idle = 0 if self._patience or failure.beats != seen else idle + _TICK
            seen = failure.beats
            if idle == self._timeout:
                message = f"No progress for {self._timeout} s (cluster.hang_timeout). The stacks show where."
                if group.size() > 1:
                    failure.leave(TreadleError(message), hung=True)
                failure.dump_stacks()
                warn(message)
