"""This process's place in its job, read from environment variables alone. Nothing is probed."""

import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from treadle.errors import InputError

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    """This process's place among those on its host, where the launcher says."""
    local_size: int = 1
    coordinator: str | None = None
    """HOST:PORT, at which rank 0 listens. None if nothing says; `prepare` does without."""
    launcher: str | None = None
    """One of treadle, explicit, mpirun and slurm; None if no launcher started this process."""

    def variables(self) -> dict[str, str]:
        """The environment in which `detect` finds this job."""
        return {
            "TREADLE_RANK": str(self.rank),
            "TREADLE_WORLD_SIZE": str(self.size),
            "TREADLE_LOCAL_RANK": str(self.local_rank),
            "TREADLE_LOCAL_SIZE": str(self.local_size),
            "TREADLE_COORDINATOR": self.coordinator or "",
        }


# The variables that hold rank, size, local rank and local size. Launchers nest (mpirun inside a Slurm job),
# so the first row present wins, and the innermost launchers come first.
_LAUNCHERS = [
    ("treadle", "TREADLE_RANK", "TREADLE_WORLD_SIZE", "TREADLE_LOCAL_RANK", "TREADLE_LOCAL_SIZE"),
    ("explicit", "JAX_PROCESS_ID", "JAX_NUM_PROCESSES", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("explicit", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("mpirun", *(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))),
    # Only srun sets SLURM_STEP_*: a batch script's own process has a rank, yet is alone.
    ("slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
]


def detect(env: Mapping[str, str] = os.environ) -> Launch:
    """The job that `treadle launch`, explicit variables, Open MPI or Slurm describes, else a job of one."""
    for launcher, rank_name, size_name, local_rank_name, local_size_name in _LAUNCHERS:
        if not (env.get(rank_name) and env.get(size_name)):
            continue
        rank, size = _number(env, rank_name), _number(env, size_name)
        if rank >= size:
            raise InputError(f"{rank_name}={rank} must be below {size_name}={size}: ranks count from 0.")
        if size == 1:
            return Launch(launcher=launcher)
        if launcher == "slurm":
            local_size = _tasks_on_node(env.get(local_size_name, "1"), _number(env, "SLURM_NODEID"))
        else:
            local_size = _number(env, local_size_name, 1)
        coordinator = _named_coordinator(env) or _implied_coordinator(env, launcher, local_size == size)
        return Launch(rank, size, _number(env, local_rank_name), local_size, coordinator, launcher)
    for _, rank_name, size_name, *_ in _LAUNCHERS:
        if _number(env, size_name) > 1 and _named_coordinator(env):
            raise InputError(
                f"{size_name}={env[size_name]} is set and {rank_name} is not. Set both or neither."
            )
    return Launch()


def split_address(address: str) -> tuple[str, int]:
    """The host and port of HOST:PORT or [IPV6]:PORT."""
    match = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]+)):([0-9]{1,5})", address)
    if not match or not 0 < int(match[3]) < 65536:
        raise InputError(f"The coordinator {address!r} is not HOST:PORT. Give one like node1:29500.")
    return match[1] or match[2], int(match[3])


def port_for(job_name: str) -> int:
    """A port that a job's ranks can each work out. It lies below those that the kernel hands out itself."""
    return 20000 + zlib.crc32(job_name.encode()) % 10000


def _number(env: Mapping[str, str], name: str, default: int = 0) -> int:
    text = env.get(name, "").strip()
    if text and not text.isdecimal():
        raise InputError(f"{name}={text} is not a whole number from 0 up. Fix or unset the variable.")
    return int(text) if text else default


def _named_coordinator(env: Mapping[str, str]) -> str | None:
    address = env.get("TREADLE_COORDINATOR") or env.get("JAX_COORDINATOR_ADDRESS")
    if not address and env.get("MASTER_ADDR"):
        # torchrun's own store already listens on MASTER_PORT.
        port = _number(env, "MASTER_PORT", 29500) + ("TORCHELASTIC_RUN_ID" in env)
        address = _address(env["MASTER_ADDR"], port)
    return _address(*split_address(address.strip())) if address else None


def _implied_coordinator(env: Mapping[str, str], launcher: str, one_host: bool) -> str | None:
    if launcher == "slurm" and env.get("SLURM_STEP_NODELIST"):
        first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", env["SLURM_STEP_NODELIST"]).split(",")[0]
        step = f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
        return _address(LOOPBACK if one_host else first, port_for(step))
    if launcher == "mpirun":
        port = port_for(env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid", ""))
        if one_host:
            return _address(LOOPBACK, port)
        # Open MPI 4 lists the addresses of mpirun's host, where rank 0 usually runs. Open MPI 5 does not.
        for host in re.findall(r"\d+\.\d+\.\d+\.\d+", env.get("OMPI_MCA_orte_hnp_uri", "")):
            if not host.startswith("127."):
                return _address(host, port)
    return None


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _tasks_on_node(counts: str, node: int) -> int:
    """Reads Slurm's spelling, in which 8(x3),4 is three nodes of 8 tasks and one of 4."""
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts):
        node -= int(repeats or 1)
        if node < 0:
            return int(tasks)
    return 1
