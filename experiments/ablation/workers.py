"""Runs a sweep in worker processes, each on GPUs of its own. A trial that kills its worker is recorded."""

import os
import signal
import subprocess
import time

from treadle.errors import InputError, Preempted
from treadle.experiments.ablation.folder import CONFIRMATION, MOST_DEATHS, SweepFolder
from treadle.parallel.cluster import gpus
from treadle.parallel.launch.supervisor import die_with_parent
from treadle.terminal import warn

WORKER = "TREADLE_SWEEP_WORKER"
"""Set in a worker's environment, to its number."""


def environments(count: int, given: list[str]) -> list[dict[str, str]]:
    """What each of `count` workers adds to its environment, to take its share of the `given` GPUs."""
    per_worker, left_over = divmod(len(given), count)
    if left_over:
        raise InputError(
            f"{count} workers cannot share {len(given)} GPU(s) evenly. "
            "Change --workers, or choose GPUs with CUDA_VISIBLE_DEVICES."
        )
    settings = [{WORKER: str(number)} for number in range(count)]
    for number, own in enumerate(settings if count > 1 else []):
        own |= {"TTY_COMPATIBLE": "0", "TERM": "dumb"}  # Their progress bars would overwrite each other.
        if given:
            own["CUDA_VISIBLE_DEVICES"] = ",".join(given[number * per_worker : (number + 1) * per_worker])
    return settings


def run_workers(command: list[str], count: int, folder: SweepFolder, *, cpu_only: bool) -> int:
    """Runs `command` in `count` processes until all have ended, and returns the sweep's exit status."""
    running: dict[subprocess.Popen[bytes], dict[str, str]] = {}
    statuses: list[int] = []
    idle_deaths = 0

    def start(settings: dict[str, str]) -> None:
        # In a session of its own, a worker hears of Ctrl-C once: from here.
        options = {"env": os.environ | settings, "start_new_session": True, "preexec_fn": die_with_parent()}
        running[subprocess.Popen(command, **options)] = settings  # type: ignore[call-overload]

    def stop(kind: int, status: int) -> None:
        statuses.append(status)
        for worker in list(running):
            worker.send_signal(kind)

    previous = {
        kind: signal.signal(kind, lambda kind, _: stop(kind, Preempted.exit_status))
        for kind in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        for settings in environments(count, [] if cpu_only else gpus.allocated()):
            start(settings)
        while running:
            time.sleep(0.1)
            for worker in [worker for worker in running if worker.poll() is not None]:
                settings, status = running.pop(worker), worker.returncode
                if not status or statuses:
                    continue
                if status in (-signal.SIGTERM, Preempted.exit_status):
                    stop(signal.SIGTERM, Preempted.exit_status)
                elif _record_death(folder, worker):
                    start(settings)
                elif status == -signal.SIGKILL and (idle_deaths := idle_deaths + 1) < MOST_DEATHS * count:
                    warn(f"A worker {_ending(status)}, outside any trial. Another takes its place.")
                    start(settings)
                else:
                    if status < 0:
                        warn(f"A worker {_ending(status)}, outside any trial.")
                    stop(signal.SIGTERM, max(status, 1))
    finally:
        for kind, handler in previous.items():
            signal.signal(kind, handler)
    return statuses[0] if statuses else 0


def _record_death(folder: SweepFolder, worker: subprocess.Popen[bytes]) -> bool:
    """Whether the worker died in a trial. SIGKILL may have come from outside; any other end is a crash."""
    trials = [*folder.trials(), *SweepFolder(folder.path / CONFIRMATION).trials()]
    lost = [trial for trial in trials if trial.started_by(worker.pid)]
    ending = _ending(worker.returncode)
    for trial in lost:
        if claim := trial.claim():  # Or else another worker has taken over already.
            try:
                if trial.started_by(worker.pid):
                    if worker.returncode == -signal.SIGKILL:
                        trial.record_death(f"Its process {ending}.")
                    else:
                        trial.record("crashed", f"Its process {ending}.", step=None)
                    outcome = "crashed" if trial.status == "crashed" else "will be tried again"
                    warn(f"{trial} {outcome}: its process {ending}.")
            finally:
                claim.release()
    return bool(lost) or any(trial.was_taken_from(worker.pid) for trial in trials)


def _ending(status: int) -> str:
    if status > 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"
