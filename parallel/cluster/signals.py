"""Turns something that happens to one rank at any moment, such as a signal, into one step on every rank."""

import contextlib
import itertools
import signal
import sys
import threading
from types import FrameType
from typing import Any

from treadle.parallel.cluster import group

_numbers = itertools.count()
_caught: list[int] = []
"""The signals that the StopRequest which is entered has caught on this rank."""


class Abandoned(Exception):
    """A signal came while the ranks waited between two steps, so what they waited for is given up."""


def any_waits(is_waiting: bool) -> bool:
    """Whether any rank is. If so, and any has been asked to stop, every rank raises Abandoned."""
    waiting, asked = map(any, zip(*group.gather([is_waiting, bool(_caught)]), strict=True))
    if waiting and asked:
        raise Abandoned
    return waiting


class Appointment:
    """A step at which all ranks act, once any rank has asked for one. It costs nothing until then.

    Every rank makes its appointments in the same order, and calls `reached` with the same steps. On a
    request, a thread on each rank holds its loop and reports the next step it would check; the latest of
    those is chosen.
    """

    def __init__(self) -> None:
        self.reason: Any = None
        self._wish: Any = None
        self._next = 0
        self._step: int | None = None
        self._lock = threading.Lock()
        self._thread = None
        if group.size() > 1:
            self._topic = f"appointment/{next(_numbers)}"
            self._thread = threading.Thread(target=self._settle, name="treadle-appointment", daemon=True)
            self._thread.start()

    def request(self, reason: Any) -> None:
        """Asks for a step. `reason` is any true JSON value. Safe in a signal handler, and to repeat."""
        if self._wish:
            return
        self._wish = reason
        if self._thread:
            group.announce(f"{self._topic}-wanted", True)
        else:
            self.reason, self._step = reason, 0

    def reached(self, step: int) -> bool:
        with self._lock:
            self._next = step + 1
            return self._step is not None and step >= self._step

    def close(self) -> None:
        if self._thread:
            with contextlib.suppress(RuntimeError):  # The coordinator is lost, and the job is ending.
                group.announce(f"{self._topic}-wanted", True)
            self._thread.join(1 if sys.exception() else None)  # After an error, a rank may be gone.

    def _settle(self) -> None:
        with contextlib.suppress(RuntimeError):
            group.hear(f"{self._topic}-wanted")
            with self._lock:
                steps, wishes = zip(*group.gather([self._next, self._wish], self._topic), strict=True)
                self.reason = next(filter(None, wishes), None)
                self._step = max(steps) if self.reason else None


class StopRequest:
    """While entered, SIGTERM or Ctrl-C on any rank makes `reached` true at one step on every rank.

    A second Ctrl-C raises KeyboardInterrupt. Python hands signals to the main thread only, so in any other
    thread this catches none, though it still follows the other ranks.
    """

    def __enter__(self) -> "StopRequest":
        self._appointment = Appointment()
        self._interrupted = False
        self._previous = {}
        if threading.current_thread() is threading.main_thread():
            self._previous = {
                kind: signal.signal(kind, self._catch) for kind in (signal.SIGTERM, signal.SIGINT)
            }
        return self

    def __exit__(self, *error: object) -> None:
        self._appointment.close()
        for kind, handler in self._previous.items():
            signal.signal(kind, signal.SIG_DFL if handler is None else handler)
        _caught.clear()

    def reached(self, step: int) -> bool:
        """Whether to stop after `step`. It does not wait for a device."""
        return self._appointment.reached(step)

    @property
    def signal(self) -> signal.Signals | None:
        """The signal that some rank caught. After the exit, it is the same on every rank."""
        return signal.Signals(self._appointment.reason) if self._appointment.reason else None

    def _catch(self, kind: int, frame: FrameType | None) -> None:
        if kind == signal.SIGINT:
            if self._interrupted:
                raise KeyboardInterrupt
            self._interrupted = True
        self._appointment.request(kind)
        _caught.append(kind)
