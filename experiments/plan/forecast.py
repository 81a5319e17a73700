"""One layout, compiled for a cluster: whether it fits, what it sends, and how long a step should take."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.experiments.plan import report
from treadle.experiments.plan.figures import Figures
from treadle.experiments.plan.layouts import advise
from treadle.experiments.plan.replay import replay
from treadle.experiments.plan.stand_in import planned_kernels
from treadle.parallel.compiled.audit import audit, peak_bytes
from treadle.parallel.compiled.buffers import at_the_peak
from treadle.parallel.compiled.clusters import Cluster
from treadle.parallel.compiled.collectives import Wiring, collectives
from treadle.parallel.compiled.hlo import Module
from treadle.parallel.mesh import network_axes
from treadle.research.config.declared import DeclaredModel
from treadle.research.config.run import Config
from treadle.research.inference.origin import open_frozen
from treadle.research.inference.writer import bytes_to_write
from treadle.research.loop.experiment import Experiment
from treadle.research.objectives.config import source_of
from treadle.research.training import evaluation
from treadle.research.training.diloco.program import program_for
from treadle.research.training.program import Program


class Plan(Figures):
    """Figures that show themselves as a short report."""

    @property
    def details(self) -> report.Report:
        """The report with its tables of memory, collectives and time."""
        return report.Report(self, details=True)

    def __repr__(self) -> str:
        return repr(report.Report(self))

    def _repr_html_(self) -> str:
        return report.Report(self)._repr_html_()


def forecast(config: Config, cluster: Cluster, devices: Sequence[Any], *, advised: bool = False) -> Plan:
    """Compiles the trainer's step for the cluster's compile-only `devices`."""
    kernels = planned_kernels(devices[0], config.deterministic)
    frozen = {name: source.config.model for name, source in open_frozen(config).items()}
    nodes = len(devices) // cluster.gpus_per_node
    hosts = [node // cluster.joined_nodes(nodes) for node in range(nodes)]
    program = program_for(
        config, devices, hosts=hosts, kernels=kernels, frozen=frozen, arrays=Experiment(config).own_arrays()
    )
    batch = program.abstract_batch(held_out=True)
    byte_lengths = np.zeros(DeclaredModel(config.model).vocab_size or 0, np.int32)
    arguments = (program.network.abstract, program.frozen, batch, byte_lengths)
    lowered = [
        program.lower(diagnosed=bool(config.diagnostics_every)),
        evaluation.lower(program, program.objective, *arguments),
    ]
    occasional = program.occasional()
    with ThreadPoolExecutor() as pool:
        stages = [*lowered, *(stage for stage, _ in occasional)]
        step, evaluate, *others = pool.map(lambda stage: stage.compile(program.options), stages)
    module, wiring = Module(step.as_text() or ""), Wiring.of(program.mesh, hosts)
    audited, estimate = audit(step, program.mesh, hosts, module), replay(module, wiring, cluster)
    held = {
        name: sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in part.values())
        for name, part in program.abstract_state.items()
    }
    weights, optimizer = held["weights"], sum(held.values()) - held["weights"]
    for other, (_, every) in zip(others, occasional, strict=True):
        own = Module(other.as_text() or "")
        sent = [replace(one, count=one.count / every) for one in collectives(own, program.mesh, hosts)]
        # Each takes only a part of the state, and the rest lies beside it.
        peak = max(_peak_beside(one, weights + optimizer) for one in (step, other))
        audited = replace(
            audited, collectives=audited.collectives + sent, peak_bytes=max(audited.peak_bytes, peak)
        )
        estimate = estimate.plus(replay(own, wiring, cluster), 1 / every, "outer step")
    gathered = weights if "average" in held and config.mesh.shard_optimizer else 0  # To evaluate the average.
    evaluation_bytes, notes = peak_bytes(evaluate) + optimizer + gathered, _notes(program, hosts)
    if cache_tokens := source_of(config.objective).cache_tokens:
        writing = bytes_to_write(program, cache_tokens)
        kept = evaluate.memory_analysis().argument_size_in_bytes + optimizer + gathered  # type: ignore[union-attr]
        evaluation_bytes = max(evaluation_bytes, kept + writing)
        notes.append(
            f"The times leave out rollouts and rewards. Rollouts add an estimated {writing / 2**30:.1f} GiB "
            "to the weights and the optimizer, which counts toward evaluation's peak."
        )
    plan = Plan(
        config=program.config,
        cluster=cluster,
        nodes=nodes,
        parameters=program.network.parameters,
        flops_per_token=program.flops_per_token,
        weight_bytes=weights,
        optimizer_bytes=optimizer,
        evaluation_bytes=evaluation_bytes,
        audit=audited,
        estimate=estimate,
        buffers=at_the_peak(module),
        stand_in=audited.work.attention_flops > 0,
        notes=notes,
    )
    return replace(plan, advice=advise(plan, program.network.weights)) if advised else plan


def _peak_beside(compiled: Any, state_bytes: int) -> int:
    """The peak of a function that is given only the state that it replaces."""
    return peak_bytes(compiled) + state_bytes - compiled.memory_analysis().alias_size_in_bytes


def _notes(program: Program, hosts: list[int]) -> list[str]:
    config, notes = program.config, []
    if len(config.batch_sizes) > 1:
        notes.append(
            "This is the ramp's largest batch. The GPU-hours take smaller ones at the same tokens/s."
        )
    if "tensor" in network_axes(program.mesh, hosts):
        notes.append("mesh.tensor crosses nodes, so every layer waits for the network.")
    if config.mesh.stage > 1:
        notes.append(program.schedule.describe())
    if DeclaredModel(config.model).remat == "offload":
        notes.append("The estimate leaves out the copies to and from host memory that `offload` makes.")
    if config.diagnostics_every > 1:
        notes.append("The figures are those of a step with diagnostics. The steps between cost less.")
    return [*notes, *sorted(program.kernels.warnings)]
