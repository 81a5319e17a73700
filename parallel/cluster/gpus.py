"""Which NVIDIA GPUs this process was given, as the driver sees them, and how ranks share a host's."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from treadle.errors import InputError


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


def driverless(pci: Path = Path("/sys/bus/pci/devices")) -> int:
    """How many NVIDIA GPUs on the PCI bus are not bound to NVIDIA's driver."""
    return sum(
        vendor.read_text().strip() == "0x10de"
        and vendor.with_name("class").read_text().startswith("0x03")
        and vendor.with_name("driver").resolve().name != "nvidia"
        for vendor in pci.glob("*/vendor")
    )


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
    each, left_over = divmod(len(mine), len(sharers))
    if left_over:
        raise InputError(
            f"{len(sharers)} ranks cannot share {len(mine)} GPUs evenly. Start a process per node or per "
            "GPU, or simulate CPU devices with --devices."
        )
    first = sharers.index(rank) * each
    return list(range(first, first + each))
