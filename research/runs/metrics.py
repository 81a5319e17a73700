"""A run's metrics: metrics.jsonl, which is the record, and the same numbers for TensorBoard."""

import contextlib
import json
import math
import os
import socket
import time
from pathlib import Path
from typing import Any, BinaryIO

from treadle.errors import InputError
from treadle.parallel.cluster import group
from treadle.research.runs import lock
from treadle.research.runs.folder import writing
from treadle.storage import Location, locate
from treadle.terminal import warn

NAME = "metrics.jsonl"
TASKS = "tasks"
"""A run's folder of benchmarks' results. A job that follows the run keeps metrics of its own there."""


def read_all_metrics(run_path: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """The run's own rows, and among them those of a job that followed it."""
    own, folder = read_metrics(run_path), locate(run_path) / TASKS
    # A run that goes back to an earlier checkpoint removes the later steps' results.
    followed = [row for row in read_metrics(folder) if (folder / str(row["step"])).is_dir()]
    return sorted(own + followed, key=lambda row: row["step"]) if followed else own


def read_metrics(run_path: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """The rows of a run's metrics.jsonl, which a job may be writing. An unfinished line is left out."""
    path = locate(run_path) / NAME
    try:
        content = lock.freshest(path).read_bytes()
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    lines = content.decode(json.detect_encoding(content) if content[:1].strip(b"\0") else "utf-8", "replace")
    rows, damaged = [], []
    numbered = [(number, line) for number, line in enumerate(lines.splitlines(), 1) if line.strip()]
    for number, line in numbered:
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        if isinstance(row, dict) and isinstance(row.get("step"), int | float):
            rows.append(row)
        elif number != numbered[-1][0]:
            damaged.append(number)
    if damaged:
        warn(f"Leaving out {len(damaged)} damaged line(s) of {path}, the first at line {damaged[0]}.")
    return rows


def read_last_metrics(run_path: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """Those of `read_all_metrics` that are of the last step. On a disk, it reads only the file's end."""
    path, rows = locate(run_path), []
    if isinstance(path, Path) and not (path / TASKS / NAME).exists():
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError), (path / NAME).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 2**16))
            for line in file.read().splitlines()[:0:-1]:  # The first may not be whole.
                rows.append(json.loads(line))
                if rows[-1]["step"] < rows[0]["step"]:
                    return rows[-2::-1]
    rows = read_all_metrics(path)  # It knows what to make of a line that is damaged or unfinished.
    return [row for row in rows if row["step"] == rows[-1]["step"]]


def last_loss(run_path: str | os.PathLike[str], step: int) -> list[float] | None:
    """The last step up to `step` that logged a loss, and that loss. They tell one run from another."""
    marks = [[row["step"], row["loss"]] for row in read_metrics(run_path) if row.get("loss") is not None]
    return max((mark for mark in marks if mark[0] <= step), default=None)


def copy_metrics(source: Location, target: Location, step: int) -> None:
    """Gives the run `target` the rows of `source` up to `step`."""
    lines = "".join(_line(row) for row in read_metrics(source) if row["step"] <= step)
    lock.write(target / NAME, lines.encode())


class MetricsWriter:
    """Appends rows after `resume_step`, having dropped any that an earlier attempt wrote past it.

    Only rank 0 writes. Each row is in the file when `write` returns, and in a bucket after `lock.flush`.
    """

    def __init__(self, run_path: str | os.PathLike[str], resume_step: int) -> None:
        self._path = locate(run_path) / NAME
        self._file = self._board = None
        if group.rank() == 0:
            rows = read_metrics(run_path)
            kept = [row for row in rows if row["step"] <= resume_step]
            if rows and not resume_step:
                warn(f"The run reached step {rows[-1]['step']:,} with no checkpoint, so it starts again.")
            with writing(self._path):
                file = lock.on_disk(self._path)
                lock.write(file, "".join(map(_line, kept)).encode())  # An earlier job appends to the old one.
                self._file = file.open("ab", buffering=0)
                try:
                    self._board = _TensorBoard(file.with_name("tensorboard"), resume_step)
                except ModuleNotFoundError:
                    warn(f"Metrics go to {NAME} only. For TensorBoard too, run: pip install tensorboardX")
            lock.flush(self._path)

    def write(self, row: dict[str, Any]) -> None:
        """Adds a row that holds "step". A number that is not finite is stored as null."""
        if self._file:
            line = _line(row).encode()
            with writing(self._path):
                _append(self._file, line)
                if self._board:
                    self._board.write(json.loads(line))

    def write_text(self, step: int, name: str, text: str) -> None:
        """For TensorBoard only."""
        if self._board:
            with writing(self._path):
                self._board.write_text(step, name, text)

    def close(self) -> None:
        if self._file:
            self._file.close()
        if self._board:
            self._board.file.close()
        self._file = self._board = None


class _TensorBoard:
    """An event file. tensorboardX's own writer would hide a failed write in its thread, and then block."""

    def __init__(self, folder: Path, resume_step: int) -> None:
        from tensorboardX.proto import event_pb2, summary_pb2
        from tensorboardX.record_writer import masked_crc32c

        self._events, self._summary, self._checksum = event_pb2, summary_pb2.Summary, masked_crc32c
        folder.mkdir(exist_ok=True)
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        self.file = (folder / name).open("ab", buffering=0)
        self._add(file_version="brain.Event:2")
        # On reading this, TensorBoard forgets what it holds from this step on.
        self._add(step=resume_step + 1, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))

    def write(self, row: dict[str, Any]) -> None:
        values = [
            self._summary.Value(tag=name, simple_value=value)
            for name, value in row.items()
            if name != "step" and isinstance(value, int | float)
        ]
        self._add(step=row["step"], summary=self._summary(value=values))

    def write_text(self, step: int, name: str, text: str) -> None:
        from tensorboardX import summary

        # TensorBoard reads Markdown, and shows an indented block as it is.
        self._add(
            step=step, summary=summary.text(name, "".join(f"    {line}\n" for line in text.splitlines()))
        )

    def _add(self, **fields: Any) -> None:
        event = self._events.Event(wall_time=time.time(), **fields).SerializeToString()
        parts = len(event).to_bytes(8, "little"), event
        _append(self.file, b"".join(part + int(self._checksum(part)).to_bytes(4, "little") for part in parts))


def _append(file: BinaryIO, content: bytes) -> None:
    while content:  # A disk that fills takes part of a write, and refuses only the next.
        content = content[file.write(content) :]


def _line(row: dict[str, Any]) -> str:
    def plain(value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, dict):
            return {key: plain(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [plain(inner) for inner in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(plain(row)) + "\n"
