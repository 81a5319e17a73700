"""Where a run's wall time went: a timesheet for each attempt, and their sum."""

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.errors import TreadleError
from treadle.storage import each_at_once, locate, read_json, write_json

NAME = "time.json"
EVERY = 5.0
"""Seconds between two writes. So much of a killed attempt's time may count as `stopped`."""
KINDS = {
    "training": "steps that count",
    "repeated": "steps that were lost, and done again",
    "starting": "joining the ranks, and opening the data",
    "loading": "reading or making the weights",
    "compiling": "tracing and compiling the step",
    "saving": "waiting for checkpoints",
    "evaluating": "validation, tasks and samples",
    "checking": "checks of the devices",
    "idle": "open, and not training",
    "stopped": "between attempts: queued, or starting Python",
}


class Timesheet:
    """Each moment of an attempt counts once, for the innermost thing that it is `doing`."""

    def __init__(self) -> None:
        self._began, self._since = time.time(), time.monotonic()
        self._doing, self._seconds = ["idle"], dict[str, float]()
        self._record: dict[str, Any] = {"saved": {}}
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._writer: threading.Thread | None = None

    @contextlib.contextmanager
    def doing(self, kind: str) -> Iterator[None]:
        with self._lock:
            self._book()
            self._doing.append(kind)
        try:
            yield
        finally:
            with self._lock:
                self._book()
                self._doing.pop()

    def mark_saved(self, step: int) -> None:
        """If a later attempt goes on from `step`, the training after this moment is lost."""
        with self._lock:
            self._book()
            self._record["saved"] = self._record["saved"] | {str(step): self._seconds.get("training", 0)}

    def keep_in(self, attempt: Path, first_step: int) -> None:
        """Writes itself there until it is closed. It is for rank 0."""
        self._record["first_step"] = first_step

        def keep() -> None:
            is_last = False
            while True:
                # A full disk is for the next save to report.
                with contextlib.suppress(OSError, TreadleError):
                    write_json(attempt / NAME, self._as_json())
                if is_last:
                    return
                is_last = self._closed.wait(EVERY)

        writer = threading.Thread(target=keep, name="treadle-timesheet", daemon=True)
        writer.start()
        self._writer = writer  # Only now, since Ctrl-C may land before it has started.

    def close(self) -> None:
        self._closed.set()
        if self._writer:
            self._writer.join()

    def _book(self) -> None:
        now, kind = time.monotonic(), self._doing[-1]
        self._seconds[kind], self._since = self._seconds.get(kind, 0) + now - self._since, now

    def _as_json(self) -> dict[str, Any]:
        with self._lock:
            self._book()
            return {"format": 1, "began": self._began, "seconds": dict(self._seconds)} | self._record


@dataclass(frozen=True)
class Goodput:
    seconds: dict[str, float]
    """By each of `KINDS`. They add up to the time from the first attempt's start to the last one's end."""
    attempts: int

    @property
    def wall_seconds(self) -> float:
        return sum(self.seconds.values())

    @property
    def share(self) -> float:
        """Of the wall time, in steps that count."""
        return self.seconds["training"] / self.wall_seconds


def read_goodput(run_path: str | os.PathLike[str]) -> Goodput | None:
    """None if no attempt kept a timesheet. A job may be writing the run."""
    files = [file for file in locate(run_path).glob(f"attempts/*/{NAME}") if file.parent.name.isdecimal()]
    sheets = each_at_once(read_json, sorted(files, key=lambda file: int(file.parent.name)))
    if not sheets:
        return None
    total: Counter[str] = Counter()
    kept_until, next_began = None, None
    for sheet in reversed(sheets):
        seconds = dict(sheet["seconds"])
        if kept_until is not None:
            trained = seconds.get("training", 0)
            # A checkpoint that the sheet does not know was saved after all the training that it does.
            kept = 0 if kept_until <= sheet["first_step"] else sheet["saved"].get(str(kept_until), trained)
            stopped = max(0, next_began - sheet["began"] - sum(seconds.values()))
            seconds |= {"training": kept, "repeated": trained - kept, "stopped": stopped}
        total.update(seconds)
        kept_until = sheet["first_step"] if kept_until is None else min(kept_until, sheet["first_step"])
        next_began = sheet["began"]
    return Goodput({kind: total[kind] for kind in KINDS}, len(files))
