"""One layout, compiled for a cluster: whether it fits, what it sends, and how long a step should take."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from treadle.experiments.plan import report
from treadle.experiments.plan.estimate import Estimate, estimate
from treadle.experiments.plan.stand_in import stand_in_attention
from treadle.parallel.compiled.audit import Audit, audit
from treadle.parallel.compiled.clusters import Cluster
from treadle.parallel.compiled.collectives import Collective
from treadle.parallel.mesh import network_axes
from treadle.parallel.regions.pipeline import bubble
from treadle.research.config import Config
from treadle.research.training.program import Program


@dataclass(frozen=True, repr=False)
class Plan:
    """Memory and collectives are the compiler's, for one GPU. Times and rates are estimates."""

    config: Config
    """With its mesh, microbatches and precision filled in."""
    cluster: Cluster
    nodes: int
    parameters: int
    flops_per_token: int
    weight_bytes: int
    optimizer_bytes: int
    audit: Audit
    estimate: Estimate
    stand_in: bool
    """Whether an opaque call took the place of cuDNN's attention."""
    notes: list[str]
    tried: list["Plan"] = field(default_factory=list)
    """Every layout that a search compiled, best first."""

    @property
    def gpus(self) -> int:
        return self.nodes * self.cluster.gpus_per_node

    @property
    def peak_bytes(self) -> int:
        return self.audit.peak_bytes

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
        return self.config.batch_size * self.config.seq_len / self.step_seconds / self.gpus

    @property
    def mfu(self) -> float:
        return self.tokens_per_second_per_gpu * self.flops_per_token / (self.cluster.peak_tflops * 1e12)

    @property
    def gpu_hours(self) -> float:
        """For all of the config's steps, without evaluation or saving."""
        return self.config.steps * self.step_seconds * self.gpus / 3600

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
            "fits peak_bytes limit_bytes weight_bytes optimizer_bytes temporary_bytes step_seconds "
            "tokens_per_second_per_gpu mfu gpu_hours nodes gpus parameters layout stand_in notes"
        )
        values = {name: getattr(self, name) for name in names.split()} | self.audit.as_json()
        values |= {
            "tokens_per_second": self.tokens_per_second_per_gpu * self.gpus,
            "bound": self.estimate.bound,
            "estimate": dataclasses.asdict(self.estimate),
            "cluster": dataclasses.asdict(self.cluster),
        }
        if self.tried:
            brief = ("layout", "fits", "peak_bytes", "step_seconds", "tokens_per_second_per_gpu")
            values["best"] = self.best
            values["tried"] = [{name: getattr(each, name) for name in brief} for each in self.tried]
        return values

    def __repr__(self) -> str:
        return report.as_text(self)

    def _repr_html_(self) -> str:
        return report.as_html(self)


def forecast(config: Config, cluster: Cluster, devices: Sequence[Any]) -> Plan:
    """Compiles the trainer's step for the cluster's compile-only `devices`."""
    program = Program(config, devices, fused_kernel=stand_in_attention)
    found = audit(program.lower().compile(program.options), program.mesh)
    weights, optimizer = (
        sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in part.values())
        for part in (program.abstract_state["weights"], program.abstract_state["optimizer"])
    )
    return Plan(
        config=program.config,
        cluster=cluster,
        nodes=len(devices) // cluster.gpus_per_node,
        parameters=program.network.parameters,
        flops_per_token=program.flops_per_token,
        weight_bytes=weights,
        optimizer_bytes=optimizer,
        audit=found,
        estimate=estimate(found.work, found.collectives, weights + optimizer, cluster),
        stand_in=found.work.attention_flops > 0,
        notes=_notes(program),
    )


def memory_limit(config: Config, cluster: Cluster) -> int:
    return int(config.cluster.memory_fraction * cluster.memory_bytes)


def layout_of(config: Config) -> dict[str, Any]:
    """The keys that a search chooses. None of them changes the experiment."""
    keys = {f"mesh.{name}": value for name, value in dataclasses.asdict(config.mesh).items()}
    keys["microbatches"] = config.microbatches
    return keys | ({"model.remat": config.model.remat} if hasattr(config.model, "remat") else {})


def _notes(program: Program) -> list[str]:
    config, notes = program.config, []
    if "tensor" in network_axes(program.mesh):
        notes.append("mesh.tensor crosses nodes, so every layer waits for the network.")
    if config.mesh.stage > 1:
        idle = bubble(config.mesh.stage, program.microbatches)
        notes.append(f"The pipeline's bubble is {idle:.0%} of a step, and is in the estimate.")
    if getattr(config.model, "remat", "") == "offload":
        notes.append("The estimate leaves out the copies to and from host memory that `offload` makes.")
    return notes
