"""Runs a job's ranks to the end: logs each, passes on signals, finds the first real error, and restarts."""

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from treadle.errors import Diverged, InputError, Preempted
from treadle.parallel.cluster.group import name_ranks
from treadle.parallel.launch.ranks import Rank
from treadle.terminal import say

_FINAL = (0, InputError.exit_status, Diverged.exit_status, Preempted.exit_status)
"""Exit statuses that a restart would not change, or that someone asked for."""
_GRACE = 5  # Seconds that the other ranks get to end by themselves, once one has failed.
# From such a line on, JAX is aborting because it lost another rank: pages of symptoms, kept for the log.
_LOST_A_PEER = re.compile(rb"[EFW]\d{4} [^\]]*(coordination_service\w*\.cc|client\.h):")


def supervise(make_ranks: Callable[[], list[Rank]], logs: Path, restarts: int = 0) -> int:
    """Runs the job, and again after each crash up to `restarts` times. Returns its exit status."""
    signals: list[int] = []
    kinds = [kind for kind in (signal.SIGHUP,) if signal.getsignal(kind) != signal.SIG_IGN]  # Respects nohup.
    previous = {
        kind: signal.signal(kind, lambda kind, frame: signals.append(kind))
        for kind in (signal.SIGINT, signal.SIGTERM, *kinds)
    }
    try:
        for restart in range(restarts + 1):
            status = _attempt(make_ranks(), logs, signals)
            if status in _FINAL or signals or restart == restarts:
                break
            say(f"Restart {restart + 1} of {restarts}.", "yellow")
            pause = time.monotonic() + min(2**restart - 1, 30)  # Lets a host or a link come back.
            while time.monotonic() < pause and not signals:
                time.sleep(0.1)
            if signals:
                break
        return status
    finally:
        for kind, handler in previous.items():
            signal.signal(kind, handler)


class _Process:
    """A running rank. Its output goes to its log, and rank 0's to the terminal as well."""

    def __init__(self, rank: Rank, logs: Path) -> None:
        self.rank = rank
        self.log = logs / f"rank-{rank.number}.log"
        self.name = f"Rank {rank.number}" + (f" on {rank.host}" if rank.host else "")
        self._file = self.log.open("ab", buffering=0)
        self._log_start = self._file.tell()
        self._popen = subprocess.Popen(
            rank.command,
            env=None if rank.host else os.environ | rank.environment,
            stdin=subprocess.PIPE if rank.host else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C reaches only the launcher, and a rank's children die with it.
            preexec_fn=die_with_parent(),
        )
        if self._popen.stdin:
            with contextlib.suppress(BrokenPipeError):  # ssh has failed, and its status will say so.
                os.write(self._popen.stdin.fileno(), rank.preamble())
        self._copiers = [
            threading.Thread(target=self._copy, args=streams, daemon=True)
            for streams in ((self._popen.stdout, sys.stdout), (self._popen.stderr, sys.stderr))
        ]

    def copy_output(self) -> None:
        for copier in self._copiers:
            copier.start()

    @property
    def status(self) -> int | None:
        """None while it runs; minus the signal's number if one killed it."""
        status = self._popen.poll()
        return 128 - status if self.rank.host and status and 128 < status < 160 else status

    def ask_to_stop(self) -> None:
        with contextlib.suppress(OSError):
            if self._popen.stdin:
                os.write(self._popen.stdin.fileno(), b"TERM\n")
            else:
                self._popen.terminate()

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._popen.pid, signal.SIGKILL)

    def close(self) -> None:
        self._popen.wait()
        if self._popen.stdin:
            self._popen.stdin.close()
        for copier in filter(threading.Thread.is_alive, self._copiers):
            copier.join(_GRACE)
        self._file.close()

    def output(self) -> str:
        """The end of what this attempt wrote."""
        with self.log.open("rb") as file:
            file.seek(max(self._log_start, self.log.stat().st_size - 200_000))
            return file.read().decode(errors="replace")

    def _copy(self, source: IO[bytes], terminal: IO[str]) -> None:
        aloud = self.rank.number == 0
        with source:
            for line in source:
                aloud = aloud and not _LOST_A_PEER.match(line)
                # Neither a full disk nor a closed terminal may block the rank.
                with contextlib.suppress(OSError, ValueError):
                    self._file.write(line)
                with contextlib.suppress(OSError, ValueError):
                    if aloud:
                        print(line.decode(errors="replace"), end="", file=terminal, flush=True)


def die_with_parent() -> Callable[[], None] | None:
    """Has Linux kill a rank when the launcher dies, even by SIGKILL."""
    if sys.platform != "linux":
        return None
    prctl, set_parent_death_signal = ctypes.CDLL(None).prctl, 1
    return lambda: prctl(set_parent_death_signal, int(signal.SIGKILL))


def _attempt(ranks: list[Rank], logs: Path, signals: list[int]) -> int:
    processes: list[_Process] = []
    try:
        for rank in ranks:
            processes.append(_Process(rank, logs))
        for process in processes:  # Only now, as forking beside threads is unsafe.
            process.copy_output()
        failed = _wait(processes, signals)
        unended = [process.rank.number for process in processes if process.status is None]
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.close()
    if failed:
        return _explain(failed, unended, processes[0])
    return 128 + signal.SIGINT if unended else 0


def _wait(processes: list[_Process], signals: list[int]) -> list[_Process]:
    """Waits for the job to end, or to be beyond saving. Returns the ranks that failed, earliest first."""
    failed: list[_Process] = []
    deadline, stopping = float("inf"), False
    while True:
        statuses = {process: process.status for process in processes}
        for process, status in statuses.items():
            if status and process not in failed:
                failed.append(process)
                # After a kill nothing more can be saved, and the others have only symptoms to report.
                killed = status < 0 and status != -signal.SIGABRT
                deadline = min(deadline, time.monotonic() + (0 if killed else _GRACE))
        if None not in statuses.values() or time.monotonic() >= deadline or signals.count(signal.SIGINT) > 1:
            return failed
        if signals and not stopping:
            stopping = True
            with contextlib.suppress(OSError):
                say("Asking the ranks to save and stop. A second Ctrl-C kills them.", "yellow")
            for process in processes:
                process.ask_to_stop()
        time.sleep(0.05)


def _explain(failed: list[_Process], unended: list[int], speaker: _Process) -> int:
    """Shows the failure that caused the others, unless rank 0 has, and returns the job's exit status."""
    symptoms = [process for process in failed if _LOST_A_PEER.search(process.output().encode())]
    causes = [process for process in failed if process not in symptoms]
    cause = (causes or failed)[0]
    status = cause.status or 1
    if not causes:
        # The coordinator lists the ranks that fell silent. If it lists none, it is the one that was lost.
        listed = re.search(r"stopped sending heartbeats\):([\d\s]+)", speaker.output())
        lost = sorted(map(int, listed[1].split())) if listed else unended or [0]
        say(f"Error: No heartbeat from {name_ranks(lost)}: frozen or cut off.", "red")
    elif status == -signal.SIGTERM:
        say(f"{cause.name} got SIGTERM outside training, so there was nothing to save.", "red")
        return Preempted.exit_status
    elif status < 0:
        hint = " The kernel does that when memory runs out." if status == -signal.SIGKILL else ""
        say(f"Error: {cause.name} was killed by signal {-status} ({signal.strsignal(-status)}).{hint}", "red")
    elif not (speaker in causes and speaker.status == status):
        say(f"Error: {cause.name} exited with status {status}. Its log ends:", "red")
        say("\n".join(cause.output().splitlines()[-30:]))
    if status in _FINAL:
        return status
    say(f"Each rank's log is in {speaker.log.parent}")
    return 1
