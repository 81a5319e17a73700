"""Which NVIDIA GPUs this process was given, as the driver sees them, and how ranks share a host's."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from treadle.errors import InputError

AMPERE, HOPPER, BLACKWELL = 8, 9, 10
"""The first number of a compute capability. Blackwell is the B200 and its kin: an RTX 50 has 12."""
CUBLAS_FIX = 'In a new environment, in Treadle\'s folder, run: pip install ".[cuda13]"'

_COUNT, _LIST = r"(.*:)?[1-9]\d*$", r"\d|GPU-|MIG-"
_GRANTS = {
    "SLURM_GPUS_ON_NODE": _COUNT,
    "SLURM_GPUS_PER_NODE": _COUNT,
    "SLURM_GPUS_PER_TASK": _COUNT,
    "SLURM_GPUS": _COUNT,
    "SLURM_JOB_GPUS": _LIST,
    "SLURM_STEP_GPUS": _LIST,
    "CUDA_VISIBLE_DEVICES": _LIST,
    "NVIDIA_VISIBLE_DEVICES": _LIST,  # Not "all", which CUDA's images set wherever they run.
}


def allocated() -> list[str]:
    """The UUIDs of the GPUs that this process may use, in the order in which CUDA numbers them."""
    if not shutil.which("nvidia-smi"):
        return []
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    # The listing obeys containers and Slurm's cgroups, but not CUDA_VISIBLE_DEVICES.
    present = re.findall(r"UUID: (GPU-[\w-]+)", listing)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return present
    chosen = []
    for name in map(str.strip, visible.split(",")):
        if name.isdecimal() and int(name) < len(present):
            chosen.append(present[int(name)])
        elif name.startswith(("GPU-", "MIG-")):
            chosen.append(next((uuid for uuid in present if uuid.startswith(name)), name))
        else:
            break  # As CUDA does: it ignores everything from the first entry that names no GPU.
    return chosen


def granted(env: Mapping[str, str] = os.environ) -> str | None:
    """The setting, as NAME=VALUE, by which a scheduler or the user gave this job GPUs, seen or not."""
    grants = (f"{name}={env[name]}" for name, form in _GRANTS.items() if re.match(form, env.get(name, "")))
    return next(grants, None)


def generation_of(capability: str) -> int:
    """9 for a compute capability of "9.0"."""
    return int(capability.partition(".")[0])


def cublas_corrupts(version: tuple[int, ...], generation: int) -> bool:
    """Whether this cuBLAS frees tensor memory twice on this GPU, under any kernel that runs beside it."""
    return generation in (BLACKWELL, 11) and (12, 8) <= version < (13, 2)


def driverless(pci: Path = Path("/sys/bus/pci/devices")) -> int:
    """How many NVIDIA GPUs on the PCI bus are not bound to NVIDIA's driver."""
    return sum(
        vendor.read_text().strip() == "0x10de"
        and vendor.with_name("class").read_text().startswith("0x03")
        and vendor.with_name("driver").resolve().name != "nvidia"
        for vendor in pci.glob("*/vendor")
    )


def idle_in_slurm_job(hosts: int, visible: int, env: Mapping[str, str] = os.environ) -> str | None:
    """What to say if the Slurm job holds more than the `hosts` and `visible` GPUs that its ranks can see."""

    def count(name: str) -> int:
        # 8, or h100:8
        return int(match[1]) if (match := re.search(r"(?:^|:)(\d+)$", env.get(name, ""))) else 0

    nodes = count("SLURM_JOB_NUM_NODES")
    held = count("SLURM_GPUS") or hosts * (count("SLURM_GPUS_PER_NODE") or count("SLURM_GPUS_ON_NODE"))
    if nodes > hosts:
        return f"This Slurm job holds {nodes} nodes and runs on {hosts}. Start it with srun, on every node."
    if 0 < visible < held:
        return f"This Slurm job holds {held} GPUs and its ranks see {visible}. Check srun's options."
    return None


def share(allocations: list[list[str]], rank: int) -> list[int]:
    """Which of its GPUs `rank` takes, given every rank's. Ranks that were given the same ones split them.

    This one rule covers a process per node, a process per GPU, and a scheduler that binds GPUs to tasks.
    """
    mine = allocations[rank]
    sharers = [other for other, theirs in enumerate(allocations) if set(theirs) & set(mine)]
    if any(allocations[other] != mine for other in sharers):
        raise InputError(
            f"Ranks {sharers} were given GPUs that overlap. Give them all the same GPUs, or each its own."
        )
    if not mine:
        return []
    per_rank, left_over = divmod(len(mine), len(sharers))
    if left_over:
        raise InputError(
            f"{len(sharers)} ranks cannot share {len(mine)} GPUs evenly. Start a process per node or per "
            "GPU, or simulate CPU devices with --devices."
        )
    first = sharers.index(rank) * per_rank
    return list(range(first, first + per_rank))
