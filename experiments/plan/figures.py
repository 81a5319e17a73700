"""What is known of one layout on a cluster."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from treadle.experiments.plan.rates import Estimate, memory_seconds
from treadle.parallel.compiled.audit import Audit
from treadle.parallel.compiled.buffers import Buffers
from treadle.parallel.compiled.clusters import Cluster
from treadle.parallel.compiled.collectives import Collective
from treadle.research.config.declared import DeclaredModel, DeclaredObjective
from treadle.research.config.run import Config

SLOW_NETWORK = 0.2
"""The share of a step from which DiLoCo is suggested."""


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
    buffers: list[Buffers]
    """What the step holds at its peak, largest first."""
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
    def memory_traffic_bytes(self) -> int:
        """What the kernels other than matmuls and attention read and write in a step."""
        return round(self.estimate.memory / memory_seconds(1, self.cluster))

    @property
    def tokens_per_second_per_gpu(self) -> float:
        rows = self.config.largest_batch * DeclaredObjective(self.config.objective).sides
        return rows * self.config.seq_len / self.step_seconds / self.gpus

    @property
    def mfu(self) -> float:
        return self.tokens_per_second_per_gpu * self.flops_per_token / (self.cluster.peak_tflops * 1e12)

    @property
    def gpu_hours(self) -> float:
        """For all steps, without evaluation or saving. A ramp goes at its largest batch's rate."""
        whole_steps = self.config.tokens(self.config.steps) / self.config.largest_batch / self.config.seq_len
        return whole_steps * self.step_seconds * self.gpus / 3600

    @property
    def network_share(self) -> float:
        """Of the step's time: what it would save if the network took none."""
        time, free = self.estimate, {"network": 0.0}
        without = dataclasses.replace(time, overlapped=time.overlapped | free, exposed=time.exposed | free)
        return 1 - without.seconds / time.seconds

    @property
    def diloco_suggestion(self) -> dict[str, Any] | None:
        """Overrides, where the network is the limit and most of what crosses it is the replicas' sum."""
        crossing = [collective for collective in self.collectives if collective.network_bytes]
        summed = sum(collective.network_bytes for collective in crossing if "data" in collective.axes)
        workers = math.gcd(self.config.mesh.data or 1, self.nodes // self.cluster.joined_nodes(self.nodes))
        is_most = 2 * summed > sum(collective.network_bytes for collective in crossing)
        if self.config.diloco or workers == 1 or not is_most or self.network_share < SLOW_NETWORK:
            return None
        return {"diloco.workers": workers}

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
            "limit_bytes weight_bytes optimizer_bytes temporary_bytes memory_traffic_bytes step_seconds "
            "tokens_per_second_per_gpu mfu gpu_hours nodes gpus parameters layout stand_in notes "
            "network_share diloco_suggestion"
        )
        values = self.audit.as_json() | {name: getattr(self, name) for name in names.split()}
        values |= {
            "tokens_per_second": self.tokens_per_second_per_gpu * self.gpus,
            "advice": [dataclasses.asdict(advice) for advice in self.advice],
            "buffers": [dataclasses.asdict(buffers) for buffers in self.buffers],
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
