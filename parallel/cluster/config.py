"""The `cluster` section of a config. It never changes the experiment, so it may differ on a resume."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field


@dataclass(frozen=True)
class ClusterConfig:
    join_timeout: Annotated[int, Field(gt=0)] = 300
    """Seconds that a rank waits for the others to start."""
    heartbeat_timeout: Annotated[int, Field(ge=2)] = 20
    """Seconds of silence after which a rank counts as dead, frozen or cut off, and the job ends."""
    hang_timeout: Annotated[int, Field(gt=0)] = 600
    """Seconds without a step after which the job ends. Compiling and preparing text do not count."""
    memory_fraction: Annotated[float, Field(gt=0, le=1)] = 0.9
    """The share of each GPU's memory that XLA takes. NCCL and DALI need the rest.
    `XLA_CLIENT_MEM_FRACTION` overrules it."""
    time_devices: bool = True
    """Time each device and link early on, and when the steps slow down, and name any that is slow."""
    require_gdr: bool = False
    """Stop a job on several nodes unless NCCL uses GPUDirect RDMA between them."""
    compare_replicas: bool = True
    """Before each save, check that replicas hold the same bits."""
    replay_every: Annotated[int, Field(ge=0)] = 0
    """After each multiple of this many steps, and before each save, have every replica work out the gradient
    of the same rows, and compare those; 0 for never."""
