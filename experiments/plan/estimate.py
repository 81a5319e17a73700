"""Step time from a step's work and traffic. docs/plan.md explains the method and these constants."""

from dataclasses import dataclass

from treadle.parallel.compiled.clusters import Cluster
from treadle.parallel.compiled.collectives import Collective
from treadle.parallel.compiled.work import Work

MATMUL_SHARE = 0.85  # Of the best matmul's rate: a step's matmuls have other shapes.
ATTENTION_SHARE = 0.55  # Of the same rate, for fused attention.
MEMORY_SHARE = 0.8  # Of the memory's bandwidth.
PASSES_OVER_RESULTS = 3  # Norms, activations and sums move about this many times what the matmuls write.
PASSES_OVER_STATE = 3  # The update reads weights and optimizer state, writes them, and reads gradients.
MATMUL_SECONDS = 8e-6  # To start a matmul and the small kernels around it.
COLLECTIVE_SECONDS = 20e-6  # To start a collective.
HOP_SECONDS = 2e-6  # For each device on its ring.
INTERFERENCE = 0.15  # The share of an overlapped collective's time that compute loses to NCCL's kernels.


@dataclass(frozen=True)
class Estimate:
    """Seconds in a step."""

    matmuls: float
    attention: float
    memory: float
    overlapped: dict[str, float]
    """Collectives that run behind compute, by link."""
    exposed: dict[str, float]

    @property
    def compute(self) -> float:
        return self.matmuls + self.attention + self.memory

    @property
    def seconds(self) -> float:
        hidden = sum(self.overlapped.values())
        return max(self.compute + INTERFERENCE * hidden, hidden) + sum(self.exposed.values())

    @property
    def bound(self) -> str:
        """What takes longest: compute, memory, nvlink or network."""
        links = {link: self.overlapped[link] + self.exposed[link] for link in self.exposed}
        if sum(links.values()) > self.compute:
            return max(links, key=links.__getitem__)
        return "memory" if self.memory > self.matmuls + self.attention else "compute"


def estimate(work: Work, collectives: list[Collective], state_bytes: float, cluster: Cluster) -> Estimate:
    rate = cluster.matmul_tflops * 1e12
    flops = sum(each / _speed(dtype, cluster) for dtype, each in work.matmul_flops.items())
    moved = PASSES_OVER_RESULTS * work.matmul_bytes + PASSES_OVER_STATE * state_bytes
    moved += 2 * work.reordered_bytes  # Read, and written.
    overlapped, exposed = ({"nvlink": 0.0, "network": 0.0} for _ in range(2))
    for each in collectives:
        latency = each.count * (COLLECTIVE_SECONDS + HOP_SECONDS * each.devices)
        (overlapped if each.overlapped else exposed)[each.link] += each.wire_seconds(cluster) + latency
    return Estimate(
        matmuls=flops / (MATMUL_SHARE * rate) + work.matmul_runs * MATMUL_SECONDS,
        attention=work.attention_flops / (ATTENTION_SHARE * rate),
        memory=moved / (MEMORY_SHARE * cluster.memory_gb_per_s * 1e9),
        overlapped=overlapped,
        exposed=exposed,
    )


def _speed(dtype: str, cluster: Cluster) -> float:
    """Against bf16. True fp32 does not use the tensor cores, and an A100 has none for fp8."""
    if dtype.startswith("f8") and cluster.gpu != "a100":
        return 2
    return 1 / 16 if dtype in ("f32", "f64") else 1
