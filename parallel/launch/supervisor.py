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
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from treadle.errors import Diverged, InputError, Preempted
from treadle.parallel.cluster import notes
from treadle.parallel.cluster.group import name_ranks
from treadle.parallel.launch.job import Job
from treadle.parallel.launch.ranks import Rank
from treadle.parallel.launch.roster import STRIKES, Roster
from treadle.terminal import plural, say, warn

_FINAL = (0, InputError.exit_status, Diverged.exit_status, Preempted.exit_status)
"""Exit statuses that a restart would not change, or that someone asked for."""
_GRACE = 5  # Seconds that the other ranks get to end by themselves, once one has failed.
_LAST_WORDS = 0.5  # The same, once the job is known to be beyond saving.
_STALE_LOCK = 180  # Seconds for which a dead host may seem to hold the run. NFS frees its locks after 90.
_SSH_FAILED = 255
# From such a line on, JAX is aborting because it lost another rank: pages of symptoms, kept for the log.
_LOST_A_PEER = re.compile(rb"[EFW]\d{4} [^\]]*(coordination_service\w*\.cc|client\.h):")


@dataclass(frozen=True)
class _Outcome:
    """How one start of the job ended."""

    status: int
    suspects: set[str] = field(default_factory=set)
    """The hosts that a failure is held against. If it points to all of several, none."""
    unfit: set[str] = field(default_factory=set)
    fits: list[int] | None = None
    held: bool = False


def supervise(job: Job, logs: Path) -> int:
    """Runs the job, and again after each crash up to `job.restarts` times. Returns its exit status."""
    hosts = _Hosts(job)
    restart, crashed = 0, -float("inf")
    with caught_signals() as signals:
        while True:
            chosen = hosts.choose()
            began = time.monotonic()
            if signals or (chosen is None and job.srun and restart):  # Slurm has other nodes for a requeue.
                return Preempted.exit_status
            outcome = _Outcome(1) if chosen is None else _attempt(job.ranks(chosen), logs, signals)
            chose_badly = hosts.learn(chosen or [], outcome)
            if signals:
                return outcome.status
            if chose_badly:
                continue
            if outcome.held and began < crashed + _STALE_LOCK:
                say("That may be the lock of the rank that was lost. Trying again.", "yellow")
                _pause(began + _GRACE, signals)
                continue
            if outcome.status in _FINAL or restart == job.restarts:
                return outcome.status
            crashed = time.monotonic()
            say(f"Restart {restart + 1} of {job.restarts}.", "yellow")
            # Only a job that fails at once waits, so that a host or a link may come back.
            _pause(began + min(2**restart - 1, 30), signals)
            restart += 1


@contextlib.contextmanager
def caught_signals() -> Iterator[list[int]]:
    """Gives the list of the requests to stop that have come so far."""
    signals: list[int] = []
    kinds = [kind for kind in (signal.SIGHUP,) if signal.getsignal(kind) != signal.SIG_IGN]  # Respects nohup.
    previous = {
        kind: signal.signal(kind, lambda kind, frame: signals.append(kind))
        for kind in (signal.SIGINT, signal.SIGTERM, *kinds)
    }
    try:
        yield signals
    finally:
        for kind, handler in previous.items():
            signal.signal(kind, handler)


def _pause(until: float, signals: list[int]) -> None:
    while time.monotonic() < until and not signals:
        time.sleep(0.1)


class _Hosts:
    """The hosts of each start. They are always the same, unless the job may leave some out."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._roster = Roster(job.hosts, *job.sizes) if job.sizes else None
        self._in_doubt: set[str] = set()

    def choose(self) -> list[str] | None:
        """None if too few answer."""
        job, roster = self._job, self._roster
        if not roster:
            return job.hosts
        silent = job.silent(self._in_doubt)
        self._in_doubt = set(silent)
        for host, reason in silent.items():
            warn(f"Leaving out {host}: {reason}.")
        answering = [host for host in job.hosts if host not in silent]
        if not (chosen := roster.choose(answering)):
            needed = min(roster.counts)
            say(f"Error: The job needs {plural(needed, 'host')}, and can reach {len(answering)}.", "red")
            return None
        for host in answering:
            if roster.strikes[host] >= STRIKES and host not in chosen:
                warn(f"Leaving out {host}: it keeps failing.")
        say(f"Starting on {plural(len(chosen), 'host')} of {len(job.hosts)}: {', '.join(chosen)}.")
        return chosen

    def learn(self, chosen: list[str], outcome: _Outcome) -> bool:
        """Whether the start was refused for its hosts alone, and others are to be had. That is no crash."""
        if not (roster := self._roster) or not outcome.status:
            return False
        if outcome.fits is not None:
            roster.counts &= set(outcome.fits)
        if outcome.status == InputError.exit_status and len(chosen) not in roster.counts:
            return bool(roster.counts)
        newly_unfit = [host for host in outcome.unfit if roster.strikes[host] < STRIKES]
        roster.blame(outcome.unfit, STRIKES)
        if outcome.status not in _FINAL:
            roster.blame(outcome.suspects)
            self._in_doubt |= outcome.suspects
        return bool(newly_unfit) and outcome.unfit.isdisjoint(roster.choose(self._job.hosts))


class _Process:
    """A running rank. Its output goes to its log, and rank 0's to the terminal as well."""

    def __init__(self, rank: Rank, logs: Path) -> None:
        self.rank = rank
        self.log = logs / f"rank-{rank.number}.log"
        self.name = f"Rank {rank.number}" + (f" on {rank.host}" if rank.host else "")
        self.notes: dict[str, Any] = {}
        self.lost_a_peer = self._node_failed = False
        self._file = self.log.open("ab", buffering=0)
        self._log_start = self._file.tell()
        self._popen = subprocess.Popen(
            rank.command,
            env=None if rank.via == "ssh" else os.environ | rank.environment,
            stdin=subprocess.PIPE if rank.via == "ssh" else subprocess.DEVNULL,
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
        if status == 0 and self.rank.via == "srun":  # It is 0 also when Slurm gives up on the node.
            if any(copier.is_alive() for copier in self._copiers):
                return None
            return 1 if self._node_failed else 0
        return 128 - status if self.rank.host and status and 128 < status < 160 else status

    @property
    def is_lost(self) -> bool:
        """Whether it was killed, or its connection broke. JAX's own abort is only a symptom."""
        status = self.status or 0
        is_cut_off = self._node_failed or (self.rank.via, status) == ("ssh", _SSH_FAILED)
        return is_cut_off or (status < 0 and status != -signal.SIGABRT)

    def ask_to_stop(self) -> None:
        with contextlib.suppress(OSError):
            if self._popen.stdin:
                os.write(self._popen.stdin.fileno(), b"TERM\n")
            elif not self.rank.via:  # Slurm signals its steps itself, and srun would kill this one.
                self._popen.terminate()

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if self.rank.via == "srun":  # Its child then has Slurm kill the step.
                self._popen.kill()
            else:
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
                if facts := notes.read(line):
                    self.notes |= facts
                    continue
                self._node_failed |= line.startswith(b"srun: error: Node failure on")
                if _LOST_A_PEER.match(line):
                    self.lost_a_peer, aloud = True, False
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


def _attempt(ranks: list[Rank], logs: Path, signals: list[int]) -> _Outcome:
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
    if not failed:
        return _Outcome(128 + signal.SIGINT if unended else 0)

    def hosts_of(numbers: list[int]) -> set[str]:
        hosts = {rank.host for rank in ranks if rank.host and rank.number in numbers}
        return set() if len(hosts) > 1 and hosts == {rank.host for rank in ranks} else hosts

    suspects = _suspects(failed, unended, processes)
    return _Outcome(
        _explain(failed, suspects, processes[0]),
        hosts_of(suspects),
        hosts_of([number for process in processes for number in process.notes.get("unfit", [])]),
        processes[0].notes.get("fits"),
        processes[0].notes.get("held", False),
    )


def _wait(processes: list[_Process], signals: list[int]) -> list[_Process]:
    """Waits for the job to end, or to be beyond saving. Returns the ranks that failed, earliest first."""
    failed: list[_Process] = []
    deadline, stopping = float("inf"), False
    while True:
        statuses = {process: process.status for process in processes}
        for process, status in statuses.items():
            if status and process not in failed:
                failed.append(process)
                deadline = min(deadline, time.monotonic() + _time_left(process))
        if None not in statuses.values() or time.monotonic() >= deadline or signals.count(signal.SIGINT) > 1:
            return failed
        if signals and not stopping:
            stopping = True
            with contextlib.suppress(OSError):
                say("Asking the ranks to save and stop. A second Ctrl-C kills them.", "yellow")
            for process in processes:
                process.ask_to_stop()
        time.sleep(0.05)


def _time_left(failed: _Process) -> float:
    """Seconds for the other ranks to end by themselves."""
    if failed.is_lost:  # Nothing more can be saved, and the others have only symptoms to report.
        return 0
    has_explained = failed.rank.number == 0 and "suspects" in failed.notes
    return _LAST_WORDS if failed.lost_a_peer or has_explained else _GRACE


def _suspects(failed: list[_Process], unended: list[int], processes: list[_Process]) -> list[int]:
    """The ranks that a failure points to, by the best evidence that there is. The first to exit is none."""
    if lost := [process.rank.number for process in failed if process.is_lost]:
        return lost
    speaker = processes[0]
    if listed := re.search(r"stopped sending heartbeats\):([\d\s]+)", speaker.output()):
        named = sorted(map(int, listed[1].split()))
    else:
        named = next((process.notes["suspects"] for process in processes if "suspects" in process.notes), [])
    others = {process.rank.host for process in processes} - {speaker.rank.host}
    if len(others) > 1 and others == {
        process.rank.host for process in processes if process.rank.number in named
    }:
        return [0]  # If it hears from none of several hosts, it is the one that is cut off.
    causes = [process.rank.number for process in failed if not process.lost_a_peer]
    # A coordinator that lists no silent rank is the one that was lost.
    return named or causes or ([0] if 0 in unended else unended) or [0]


def _explain(failed: list[_Process], suspects: list[int], speaker: _Process) -> int:
    """Shows the failure that caused the others, unless rank 0 has, and returns the job's exit status."""
    causes = [process for process in failed if not process.lost_a_peer]
    cause = (causes or failed)[0]
    status = cause.status or 1
    if not causes:
        say(f"Error: No heartbeat from {name_ranks(suspects)}: frozen or cut off.", "red")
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
