"""Makes the engines of an ipyparallel cluster the ranks of one job."""

import os
import socket
from typing import Any

from treadle.errors import InputError
from treadle.parallel.cluster import tls
from treadle.parallel.cluster.environment import LOOPBACK, Launch


def join_engines(client: Any, *, devices: int | None = None) -> None:
    """After this, a `Trainer` made on every engine of the `ipyparallel.Client` spans them all.

    Engines on one host split its GPUs. With `devices`, each simulates that many CPU devices instead.
    Call it before the engines compute anything with JAX. Calling it again changes nothing.
    """
    if not client.ids:
        raise InputError("The client has no engines yet. Call client.wait_for_engines(N) first.")
    engines = [client[number] for number in client.ids]
    hosts = [engine.apply_sync(socket.gethostname) for engine in engines]
    address = LOOPBACK if len(set(hosts)) == 1 else hosts[0]
    coordinator = f"{address}:{engines[0].apply_sync(_free_port, address)}"
    key = tls.new_key()
    for rank, (engine, host) in enumerate(zip(engines, hosts, strict=True)):
        job = Launch(rank, len(hosts), hosts[:rank].count(host), hosts.count(host), coordinator)
        engine.apply_sync(_become, job.variables() | key, devices)


def _free_port(address: str) -> int:
    with socket.create_server((address, 0)) as probe:
        return probe.getsockname()[1]


def _become(variables: dict[str, str], devices: int | None) -> None:
    from treadle.parallel.cluster import group
    from treadle.parallel.cluster.start import simulate_devices

    if group.client() is None:
        os.environ.update(variables)
    if devices:
        simulate_devices(devices)
