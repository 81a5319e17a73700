"""What each kind of work costs on a cluster, and how the costs add up. See docs/guides/plan.md."""

from dataclasses import dataclass, field

from treadle.parallel.compiled.clusters import Cluster
from treadle.parallel.compiled.collectives import Collective

MATMUL_SHARE = 0.85  # Of the best matmul's rate: a step's matmuls have other shapes.
ATTENTION_SHARE = 0.55  # Of the same rate, for fused attention.
MEMORY_SHARE = 0.8  # Of the memory's bandwidth.
MATMUL_SECONDS = 8e-6  # To start a matmul and the small kernels around it.
COLLECTIVE_SECONDS = 20e-6  # To start a collective.
HOP_SECONDS = 2e-6  # For each device on its ring.
INTERFERENCE = 0.15  # The share of an overlapped collective's time that compute loses to NCCL's kernels.


def matmul_seconds(flops: float, dtype: str, runs: float, cluster: Cluster) -> float:
    """`dtype` is XLA's name for the inputs' type. True fp32 has no tensor cores, and an A100 none for fp8."""
    rate = MATMUL_SHARE * cluster.matmul_tflops * 1e12
    if dtype.startswith("f8") and cluster.gpu != "a100":
        rate *= 2
    elif dtype in ("f32", "f64"):
        rate /= 16
    return flops / rate + runs * MATMUL_SECONDS


def attention_seconds(flops: float, cluster: Cluster) -> float:
    return flops / (ATTENTION_SHARE * cluster.matmul_tflops * 1e12)


def memory_seconds(touched_bytes: float, cluster: Cluster) -> float:
    return touched_bytes / (MEMORY_SHARE * cluster.memory_gb_per_s * 1e9)


def collective_seconds(collective: Collective, cluster: Cluster) -> float:
    """For all of its runs."""
    latency = COLLECTIVE_SECONDS + HOP_SECONDS * collective.devices
    return collective.wire_seconds(cluster) + collective.count * latency


@dataclass(frozen=True)
class Estimate:
    """Seconds in a step."""

    matmuls: float
    attention: float
    memory: float
    overlapped: dict[str, float]
    """The time for which collectives run behind compute, by link."""
    exposed: dict[str, float]
    """The time for which compute waits for them."""
    parts: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each part of the model, its share of the three kinds of work and of the waits for each link."""

    def plus(self, other: "Estimate", share: float, part: str) -> "Estimate":
        """With a `share` of other work, which comes between steps and counts as one `part`."""
        kinds = {
            "matmuls": other.matmuls,
            "attention": other.attention,
            "memory": other.memory,
        } | other.exposed
        earlier = self.parts.get(part, {})
        own = {kind: earlier.get(kind, 0) + share * seconds for kind, seconds in kinds.items()}
        return Estimate(
            self.matmuls + share * other.matmuls,
            self.attention + share * other.attention,
            self.memory + share * other.memory,
            {link: seconds + share * other.overlapped[link] for link, seconds in self.overlapped.items()},
            {link: seconds + share * other.exposed[link] for link, seconds in self.exposed.items()},
            self.parts | {part: {kind: seconds for kind, seconds in own.items() if seconds}},
        )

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
