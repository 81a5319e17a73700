"""A step's time, from playing its compiled schedule through with one clock for compute and one for NCCL."""

from collections import defaultdict
from dataclasses import dataclass, field

from treadle.experiments.plan import rates
from treadle.experiments.plan.rates import Estimate
from treadle.parallel.compiled.audit import attention_flops, dtype_of, flops_of
from treadle.parallel.compiled.clusters import Cluster
from treadle.parallel.compiled.collectives import Wiring, communicates
from treadle.parallel.compiled.hlo import CONTROL, Module, Site
from treadle.parallel.compiled.traffic import touched_bytes

LINKS = ("nvlink", "network")


@dataclass
class _Times:
    spent: dict[tuple[str, str], float] = field(default_factory=lambda: defaultdict(float))
    """Seconds on the compute clock, by part and kind of work. A wait's kind is the link that it is for."""
    sending: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Seconds on NCCL's clock, by link."""
    now: float = 0

    def spend(self, part: str, kind: str, seconds: float) -> None:
        self.spent[part, kind] += seconds
        self.now += seconds

    def add(self, other: "_Times", times: float) -> None:
        for (part, kind), seconds in other.spent.items():
            self.spend(part, kind, times * seconds)
        for link, seconds in other.sending.items():
            self.sending[link] += times * seconds


def replay(module: Module, wiring: Wiring, cluster: Cluster) -> Estimate:
    """A conditional counts as the mean of its branches."""

    def play(name: str, caller: Site | None) -> _Times:
        computation, times, link_free = module.computations[name], _Times(), 0.0
        arrivals: dict[str, tuple[float, str, str]] = {}  # By the instruction that started each transfer.
        for instruction in computation.values():
            site, part = Site(instruction, computation, 1, caller), module.part_of(instruction)
            if instruction.opcode in CONTROL:
                for callee in instruction.calls:
                    times.add(play(callee, site), module.trips(site) / len(instruction.calls))
            elif instruction.opcode.endswith(("-update", "-done")):
                if instruction.operands[0] in arrivals:
                    arrivals[instruction.name] = arrivals.pop(instruction.operands[0])
            elif sends := list(module.within(site, communicates)):
                for collective in (wiring.read(module, inner) for inner in sends):
                    seconds = rates.collective_seconds(collective, cluster)
                    link_free = max(link_free, times.now) + seconds
                    times.sending[collective.link] += seconds
                    arrivals[instruction.name] = (link_free, part, collective.link)
            else:
                times.spend(part, *_kernel(module, site, cluster))
            if instruction.name in arrivals and not instruction.leaves_running:
                arrival, part, link = arrivals.pop(instruction.name)
                times.spend(part, link, max(0, arrival - times.now))
        return times

    times, parts = play(module.entry, None), defaultdict[str, dict[str, float]](dict)
    for (part, kind), seconds in sorted(times.spent.items()):
        if seconds:
            parts[part][kind] = seconds

    def total(kind: str) -> float:
        return sum(kinds.get(kind, 0) for kinds in parts.values())

    return Estimate(
        matmuls=total("matmuls"),
        attention=total("attention"),
        memory=total("memory"),
        overlapped={link: max(0, times.sending[link] - total(link)) for link in LINKS},
        exposed={link: total(link) for link in LINKS},
        parts=dict(parts),
    )


def _kernel(module: Module, site: Site, cluster: Cluster) -> tuple[str, float]:
    """Its kind of work, and its seconds."""
    kind = module.kind_of(site.instruction)
    if kind == "attention":
        calls = module.within(site, lambda inner: inner.is_attention)
        return kind, rates.attention_seconds(sum(map(attention_flops, calls)), cluster)
    if kind == "matmuls":
        matmuls = module.within(site, lambda inner: inner.is_matmul)
        return kind, sum(rates.matmul_seconds(flops_of(one), dtype_of(one), 1, cluster) for one in matmuls)
    return kind, rates.memory_seconds(touched_bytes(module, site.instruction, site.computation), cluster)
