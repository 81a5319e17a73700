"""The command that starts each rank, on this machine, over ssh, or as a step of a Slurm job."""

import os
import random
import re
import shlex
import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from treadle.errors import InputError
from treadle.parallel.cluster import tls
from treadle.parallel.cluster.environment import LOOPBACK, Launch
from treadle.parallel.cluster.rollcall import is_loopback

# Settings that follow a command to other hosts. Each host has access tokens of its own.
_FORWARDED = re.compile(
    r"(TREADLE|JAX|XLA|NCCL|DALI)_\w+|HF_(HOME|HUB_CACHE|HUB_OFFLINE)|PYTHONPATH|LD_LIBRARY_PATH|WANDB_MODE"
    r"|AWS_(ENDPOINT_URL(_S3)?|(DEFAULT_)?REGION|PROFILE|EC2_METADATA_DISABLED)|AZURE_STORAGE_ACCOUNT_NAME"
)
_SSH_OPTIONS = ("BatchMode=yes", "ConnectTimeout=30", "ServerAliveInterval=15")
# Steps overlap, as a node's ranks share its GPUs, and as Slurm is slow to give up those on a dead node.
_STEP_OPTIONS = ("--nodes=1", "--ntasks=1", "--ntasks-per-node=1", "--overlap", "--whole")
# A command line is public, so the remote shell reads its variables from its input, up to an empty line.
# ssh passes on no signals, and leaves its command running when it dies. So the shell then takes the names
# of signals from that input, and at its end kills all that it started.
_REMOTE = (
    'nl=$(printf "\\n."); nl=${nl%.}; '
    'while IFS= read -r line || exit 1; [ "$line" ]; do eval "export $line"; done; '
    'cd "$1" || exit 2; shift; exec 3<&0; "$@" </dev/null & rank=$!; '
    '(while read -r name; do kill -s "$name" $rank; done; kill -s KILL 0) <&3 >/dev/null 2>&1 & wait $rank'
)


@dataclass(frozen=True)
class Rank:
    number: int
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    """Added to the launcher's own, or to that of the remote shell."""
    host: str | None = None
    via: Literal["ssh", "srun"] | None = None
    """What `command` is, on another host. ssh takes `preamble` and the names of signals on its input."""

    def __str__(self) -> str:
        shown = {name: value for name, value in self.environment.items() if name != tls.KEY}
        settings = [f"{name}={shlex.quote(value)}" for name, value in shown.items()]
        return " ".join([*settings, shlex.join(self.command)])

    def preamble(self) -> bytes:
        """The environment, as the remote shell reads it: a line for each variable."""
        settings = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        lines = [setting.replace("\n", "'\"$nl\"'") + "\n" for setting in settings]
        return os.fsencode("".join(lines) + "\n")


def here(command: list[str], environment: dict[str, str], processes: int) -> list[Rank]:
    """Ranks on this machine, which listen on loopback only."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        coordinator = f"{LOOPBACK}:{probe.getsockname()[1]}"
    environment = environment | tls.new_key()
    return [
        Rank(rank, command, environment | Launch(rank, processes, rank, processes, coordinator).variables())
        for rank in range(processes)
    ]


def over_ssh(
    command: list[str],
    environment: dict[str, str],
    processes: int,
    hosts: list[str],
    ssh: list[str],
    coordinator: str | None,
) -> list[Rank]:
    """`processes` ranks on each host, in this folder and with this Python, which the hosts must share."""
    first, *others = (host.rpartition("@")[2] for host in hosts)
    if is_loopback(first) and not all(map(is_loopback, others)):
        first = socket.gethostname()
    forwarded = {name: value for name, value in os.environ.items() if _FORWARDED.fullmatch(name)}
    remote = shlex.join(["sh", "-c", _REMOTE, "treadle", str(Path.cwd()), *command])
    return [
        Rank(rank, [*shell_on(host, ssh), f"exec {remote}"], forwarded | environment | place, host, "ssh")
        for rank, host, place in _places(hosts, processes, coordinator or _some_port(first))
    ]


def as_steps(
    command: list[str], environment: dict[str, str], processes: int, hosts: list[str], srun: list[str]
) -> list[Rank]:
    """Ranks on nodes of the Slurm job that this process is in.

    Each is a step of its own. One step for all would give one exit status, and wait for a node that is dead.
    """
    return [
        Rank(rank, [*step_on(host, srun), *command], environment | place, host, "srun")
        for rank, host, place in _places(hosts, processes, _some_port(hosts[0]))
    ]


def shell_on(host: str, ssh: list[str]) -> list[str]:
    return [*ssh, "-T", *(word for option in _SSH_OPTIONS for word in ("-o", option)), host]


def step_on(host: str, srun: list[str]) -> list[str]:
    return [*srun, *_STEP_OPTIONS, f"--nodelist={host}"]


def _places(hosts: list[str], processes: int, coordinator: str) -> list[tuple[int, str, dict[str, str]]]:
    """Each rank's number, its host, and the variables by which it joins the others."""
    size, key = len(hosts) * processes, tls.new_key()
    places = (Launch(rank, size, rank % processes, processes, coordinator) for rank in range(size))
    return [(place.rank, hosts[place.rank // processes], key | place.variables()) for place in places]


def _some_port(host: str) -> str:
    return f"{host}:{random.randrange(20000, 30000)}"


def read_hosts(given: str) -> list[str]:
    """The hosts in a list with commas, or in a file with one a line. An MPI host file will do."""
    text = given
    if os.path.isfile(given):  # noqa: PTH113 (Path's raises on a list too long to be a file name.)
        content = Path(given).read_bytes()
        text = content.decode(
            "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace"
        )
    elif "/" in given:
        raise InputError(f"There is no host file {given}. Give a file, or names like node1,node2.")
    hosts = re.sub(r"#.*|\b(max[_-])?slots\s*=\s*\d+", "", text).replace(",", " ").split()
    seen = set()
    for host in hosts:
        if not re.fullmatch(r"(\w[\w.-]*@)?\w[\w.-]*", host):
            raise InputError(f"{host!r} in --hosts is not a host. Spell each one out, as NAME or USER@NAME.")
        if host in seen:
            raise InputError(f"--hosts names {host} twice. Name it once, and use --processes for more ranks.")
        seen.add(host)
    if not hosts:
        raise InputError("--hosts names no host. Give a file, or names like node1,node2.")
    return hosts
