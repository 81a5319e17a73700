"""A sweep's workers over ssh: a job for each, on hosts of its own, which fails and restarts by itself."""

import contextlib
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import IO

from treadle.errors import InputError, Preempted
from treadle.parallel.launch.job import Job
from treadle.parallel.launch.supervisor import caught_signals, die_with_parent, supervise
from treadle.terminal import plural, say, warn


def share_hosts(job: Job, workers: int) -> list[Job]:
    """A job for each group of hosts. With more workers than hosts, each host's sweep splits its GPUs."""
    hosts = len(job.hosts)
    if hosts % workers and workers % hosts:
        raise InputError(
            f"{plural(workers, 'worker')} cannot share {plural(hosts, 'host')} evenly. Make --workers a "
            "divisor or a multiple of the number of hosts."
        )
    if workers > hosts:
        if job.processes > 1:
            raise InputError("Workers that share a host are one process each. Leave out --processes.")
        job = replace(job, program=[*job.program, f"--workers={workers // hosts}"])
    size = max(1, hosts // workers)
    return [replace(job, hosts=job.hosts[first : first + size]) for first in range(0, hosts, size)]


def supervise_workers(jobs: list[Job], logs: Path) -> int:
    """Runs the jobs side by side, and returns the sweep's exit status.

    Then one that ended well runs again, alone. It takes over any trial that a lost worker left, and gives the
    one result that covers every trial.
    """
    with caught_signals() as signals:
        workers = [
            subprocess.Popen(
                job.command(str(logs / f"worker-{number}")),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                start_new_session=True,
                preexec_fn=die_with_parent(),
            )
            for number, job in enumerate(jobs)
        ]
        copiers = [
            threading.Thread(target=_copy, args=[worker.stderr, job.hosts[0]])
            for worker, job in zip(workers, jobs, strict=True)
        ]
        for copier in copiers:
            copier.start()
        passed_on = 0
        while None in [worker.poll() for worker in workers]:
            for kind in signals[passed_on:]:
                passed_on += 1
                for worker in workers:
                    worker.send_signal(kind)
            time.sleep(0.05)
        for copier in copiers:
            copier.join()
    statuses = [worker.returncode for worker in workers]
    if signals:
        return Preempted.exit_status
    if 0 not in statuses:
        return max(statuses[0], 1)
    for job, status in zip(jobs, statuses, strict=True):
        if status:
            warn(f"The worker on {', '.join(job.hosts)} ended with status {status}.")
    say("Finishing whatever is left.")
    (logs / "last").mkdir(exist_ok=True)
    last = jobs[statuses.index(0)]
    program = [word for word in last.program if word != "--retry"]  # Failed trials have had their second try.
    return supervise(replace(last, program=program), logs / "last")


def _copy(source: IO[bytes], host: str) -> None:
    with source:
        for line in source:
            with contextlib.suppress(OSError, ValueError):  # A closed terminal must not block the worker.
                print(f"{host}: {line.decode(errors='replace')}", end="", file=sys.stderr, flush=True)
