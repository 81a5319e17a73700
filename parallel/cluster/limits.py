"""The limits that a launcher hands down to its ranks: locked memory, and CPU cores."""

import contextlib
import os
import resource
import socket
from collections import Counter
from typing import NamedTuple

from treadle.terminal import plural

CORES_PER_DEVICE = 2
"""One thread launches a GPU's kernels, and another polls the network for NCCL."""
MORE_CORES = (
    f"Give each device {CORES_PER_DEVICE} cores or more: use srun --cpus-per-task=N --cpu-bind=none, "
    "or mpirun --bind-to none."
)


class CoreShare(NamedTuple):
    """What one rank has of its host."""

    host: str
    cores: int
    """A bit for each core that it may run on."""
    host_cores: int
    devices: int


def raise_memlock() -> None:
    """RDMA locks its buffers in memory, and Slurm passes the login node's low soft limit on to a job."""
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    with contextlib.suppress(ValueError, OSError):  # Some sandboxes refuse. `doctor` reports what is left.
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))


def own_share(devices: int) -> CoreShare:
    count = os.cpu_count() or 1
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(count)
    return CoreShare(socket.gethostname(), sum(1 << core for core in cores), count, devices)


def enough_cores(cores: int, host_cores: int, devices: int) -> bool:
    """All that a host has is enough, since there are no more to ask for."""
    return cores >= min(CORES_PER_DEVICE * devices, host_cores)


def too_few_cores(shares: list[CoreShare]) -> str | None:
    """What to say if ranks are bound to fewer cores than their devices need."""
    devices_on: Counter[tuple[str, int, int]] = Counter()  # Ranks that are bound alike compete for the cores.
    for host, cores, host_cores, devices in shares:
        devices_on[host, cores, host_cores] += devices
    for (host, cores, host_cores), devices in devices_on.items():
        if not enough_cores(cores.bit_count(), host_cores, devices):
            return (
                f"On {host}, this job drives {plural(devices, 'device')} with {cores.bit_count()} of the "
                f"{host_cores} CPU cores, which will slow it. {MORE_CORES}"
            )
    return None
