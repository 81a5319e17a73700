"""All that it takes to start a job's ranks, on any of its hosts."""

import dataclasses
import json
import subprocess
import sys
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from treadle.parallel.cluster import notes
from treadle.parallel.launch import ranks

_ASKED_AT_ONCE = 64
_PATIENCE = 30  # Seconds for a host to answer.
_PATIENCE_IN_DOUBT = 2  # For one that has just failed: seconds after the others have answered.


@dataclass(frozen=True)
class Job:
    program: list[str]
    environment: dict[str, str]
    processes: int = 1
    """On each host."""
    restarts: int = 0
    hosts: list[str] = field(default_factory=list)
    """With the spares last. Empty for this machine."""
    ssh: list[str] = field(default_factory=list)
    coordinator: str | None = None
    srun: list[str] = field(default_factory=list)
    """In place of `ssh`, inside a Slurm job."""
    sizes: tuple[int, int] | None = None
    """The fewest and the most hosts to run on, if a host may be left out."""

    def ranks(self, hosts: list[str]) -> list[ranks.Rank]:
        environment = self.environment | {notes.LISTENING: "1"}
        if self.sizes:
            environment[notes.HOSTS] = f"{self.sizes[0]},{len(hosts)},{self.sizes[1]}"
        if self.srun:
            return ranks.as_steps(self.program, environment, self.processes, hosts, self.srun)
        if not hosts:
            return ranks.here(self.program, environment, self.processes)
        coordinator = self.coordinator
        if coordinator and hosts[0] != self.hosts[0]:  # That name was the first host's. The port still holds.
            coordinator = f"{hosts[0].rpartition('@')[2]}:{coordinator.rpartition(':')[2]}"
        return ranks.over_ssh(self.program, environment, self.processes, hosts, self.ssh, coordinator)

    def silent(self, in_doubt: Collection[str]) -> dict[str, str]:
        """The hosts that do not run a command, and why not. Those `in_doubt` are hardly waited for."""
        reasons = {}
        hosts = sorted(self.hosts, key=lambda host: host in in_doubt)
        for first in range(0, len(hosts), _ASKED_AT_ONCE):
            began = answered = time.monotonic()
            asked = {host: self._ask(host) for host in hosts[first : first + _ASKED_AT_ONCE]}
            for host, process in asked.items():
                deadline = answered + _PATIENCE_IN_DOUBT if host in in_doubt else began + _PATIENCE
                with process:
                    try:
                        if status := process.wait(max(0, deadline - time.monotonic())):
                            reasons[host] = f"{(self.srun or self.ssh)[0]} exited with status {status}"
                        answered = time.monotonic()
                    except subprocess.TimeoutExpired:
                        process.kill()
                        reasons[host] = "it does not answer"
        return reasons

    def command(self, logs: str) -> list[str]:
        """The command that supervises this job in a process of its own. More hosts may follow it."""
        described = json.dumps(dataclasses.asdict(self))
        return [sys.executable, "-P", "-m", "treadle.parallel.launch", described, logs]

    def _ask(self, host: str) -> subprocess.Popen[bytes]:
        # A container would take its time to start, and is no part of the question.
        start = ranks.step_on(host, self.srun[:1]) if self.srun else ranks.shell_on(host, self.ssh)
        return subprocess.Popen([*start, "true"], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
