"""What is known of one layout on a cluster, and its step time. docs/guides/plan.md explains the constants."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from treadle.parallel.compiled.audit import Audit, Work
from treadle.parallel.compiled.clusters import Cluster
from treadle.parallel.compiled.collectives import Collective
from treadle.research.config.declared import DeclaredModel
from treadle.research.config.run import Config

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
    flops = sum(amount / _speed(dtype, cluster) for dtype, amount in work.matmul_flops.items())
    moved = PASSES_OVER_RESULTS * work.matmul_bytes + PASSES_OVER_STATE * state_bytes
    moved += 2 * work.reordered_bytes  # Read, and written.
    overlapped, exposed = ({"nvlink": 0.0, "network": 0.0} for _ in range(2))
    for collective in collectives:
        latency = collective.count * (COLLECTIVE_SECONDS + HOP_SECONDS * collective.devices)
        (overlapped if collective.overlapped else exposed)[collective.link] += (
            collective.wire_seconds(cluster) + latency
        )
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


@dataclass(frozen=True)
class Change:
    """Another layout, as the formula sees it. It was not compiled."""

    overrides: dict[str, Any]
    speedup: float
    """Its rate over the plan's."""
    peak_bytes: int


@dataclass(frozen=True, repr=False)
class Figures:
    """Memory and collectives are the compiler's, for one GPU. Times and rates are estimates."""

    config: Config
    """With its mesh, microbatches and precision filled in."""
    cluster: Cluster
    nodes: int
    parameters: int
    flops_per_token: int
    weight_bytes: int
    optimizer_bytes: int
    evaluation_bytes: int
    """The peak while it evaluates, with the optimizer's state at rest beside it."""
    audit: Audit
    estimate: Estimate
    stand_in: bool
    """Whether an opaque call took the place of cuDNN's attention."""
    notes: list[str]
    tried: list["Figures"] = field(default_factory=list)
    """Every layout that a search compiled, best first."""
    advice: list[Change] = field(default_factory=list)
    """The one or two changes that would help most, best first. A search gives none."""

    @property
    def gpus(self) -> int:
        return self.nodes * self.cluster.gpus_per_node

    @property
    def peak_bytes(self) -> int:
        """In the step or in evaluation."""
        return max(self.audit.peak_bytes, self.evaluation_bytes)

    @property
    def temporary_bytes(self) -> int:
        """Activations, gradients, gathered weights and the batch."""
        return self.peak_bytes - self.weight_bytes - self.optimizer_bytes

    @property
    def limit_bytes(self) -> int:
        return memory_limit(self.config, self.cluster)

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.limit_bytes

    @property
    def collectives(self) -> list[Collective]:
        return self.audit.collectives

    @property
    def step_seconds(self) -> float:
        return self.estimate.seconds

    @property
    def tokens_per_second_per_gpu(self) -> float:
        return self.config.largest_batch * self.config.seq_len / self.step_seconds / self.gpus

    @property
    def mfu(self) -> float:
        return self.tokens_per_second_per_gpu * self.flops_per_token / (self.cluster.peak_tflops * 1e12)

    @property
    def gpu_hours(self) -> float:
        """For all steps, without evaluation or saving. A ramp goes at its largest batch's rate."""
        return self.config.tokens(self.config.steps) / self.tokens_per_second_per_gpu / 3600

    @property
    def layout(self) -> dict[str, Any]:
        return layout_of(self.config)

    @property
    def best(self) -> dict[str, Any] | None:
        """After a search, the overrides of the fastest layout that was seen to fit, if any was."""
        return self.layout if self.tried and self.fits else None

    def to_dict(self) -> dict[str, Any]:
        """What `treadle plan --json` prints."""
        names = (
            "fits peak_bytes evaluation_bytes "
            "limit_bytes weight_bytes optimizer_bytes temporary_bytes step_seconds "
            "tokens_per_second_per_gpu mfu gpu_hours nodes gpus parameters layout stand_in notes"
        )
        values = self.audit.as_json() | {name: getattr(self, name) for name in names.split()}
        values |= {
            "tokens_per_second": self.tokens_per_second_per_gpu * self.gpus,
            "advice": [dataclasses.asdict(advice) for advice in self.advice],
            "bound": self.estimate.bound,
            "estimate": dataclasses.asdict(self.estimate),
            "cluster": dataclasses.asdict(self.cluster),
        }
        if self.tried:
            brief = ("layout", "fits", "peak_bytes", "step_seconds", "tokens_per_second_per_gpu")
            values["best"] = self.best
            values["tried"] = [{name: getattr(plan, name) for name in brief} for plan in self.tried]
        return values


def memory_limit(config: Config, cluster: Cluster) -> int:
    return int(config.cluster.memory_fraction * cluster.memory_bytes)


def layout_of(config: Config) -> dict[str, Any]:
    """The keys that a search chooses. None of them changes the experiment."""
    keys = {f"mesh.{name}": value for name, value in dataclasses.asdict(config.mesh).items()}
    keys["microbatches"] = config.microbatches
    remat = DeclaredModel(config.model).remat
    return keys | {"model.remat": remat} if remat else keys
