"""A plan as people read it: the same sections in a terminal and in a notebook."""

from dataclasses import dataclass
from typing import Any

from treadle.experiments.plan.figures import Figures
from treadle.experiments.plan.sections import Section, Sectioned, in_bytes, in_gib, in_seconds, time_table
from treadle.parallel.compiled.collectives import overlapped_share
from treadle.terminal import count

_BOUNDS = {"compute": "compute", "memory": "memory bandwidth", "nvlink": "NVLink", "network": "the network"}


@dataclass(frozen=True, repr=False)
class Report(Sectioned):
    """The answer, what would improve it, and with `details` the tables behind it."""

    plan: Figures
    details: bool = False

    @property
    def sections(self) -> list[Section]:
        plan = self.plan
        tables = (
            [_memory(plan), _buffers(plan), _traffic(plan), _time(plan), _parts(plan)] if self.details else []
        )
        return [
            _answer(plan),
            _search(plan) if plan.tried else _advice(plan),
            *_fewer_meetings(plan),
            *tables,
            _notes(plan, self.details),
        ]


def brief(layout: dict[str, Any]) -> str:
    """A layout's overrides, less the axes that it does not use."""
    return _overrides(
        {
            key: value
            for key, value in layout.items()
            if key == "microbatches" or value is True or value not in (1, False, None)
        }
    )


def _answer(plan: Figures) -> Section:
    config, memory = plan.config, f"{in_gib(plan.peak_bytes)} of {in_gib(plan.limit_bytes)} on each GPU"
    rate = f"{plan.tokens_per_second_per_gpu:,.0f} tokens/s per GPU"
    title = f"It fits, in {memory}, at an estimated {rate}" if plan.fits else f"It does not fit: {memory}"
    lines = [
        f"{count(plan.parameters)} parameters on {plan.nodes} × {plan.cluster.name} ({plan.gpus:,} GPUs), "
        f"{config.largest_batch:,} × {config.seq_len:,} tokens a step in {config.precision}",
        brief(plan.layout),
        f"Estimate, not a measurement: {in_seconds(plan.step_seconds)} a step, {plan.mfu:.0%} MFU, "
        f"{count(plan.gpu_hours)} GPU-hours in all, bound by {_BOUNDS[plan.estimate.bound]}",
    ]
    for name, key in (("NVLink", "nvlink_bytes"), ("Network", "network_bytes")):
        if total := sum(getattr(collective, key) for collective in plan.collectives):
            share = overlapped_share(plan.collectives, key)
            lines.append(
                f"{name}: {in_bytes(total)} a step from each GPU, of which {share:.0%} overlaps compute"
            )
    return Section(title, lines=lines, colour="green" if plan.fits else "red")


def _advice(plan: Figures) -> Section:
    lines = []
    for change in plan.advice:
        speed = f"about {change.speedup:.2f}× the speed, in {in_gib(change.peak_bytes)}"
        lines += [_overrides(change.overrides), f"  {speed}"]
    if lines:
        check = "A formula gave these. Add the keys to compile one, or use --search."
        return Section(
            "What would help most" if plan.fits else "What should make it fit", lines=[*lines, check]
        )
    if plan.fits:
        return Section("A formula finds no layout that is clearly faster. --search compiles the likeliest.")
    advice = "Use more nodes or a shorter seq_len, or let --search compile the smallest."
    return Section("A formula finds no layout that fits", lines=[advice])


def _fewer_meetings(plan: Figures) -> list[Section]:
    if not (suggested := plan.diloco_suggestion):
        return []
    title = f"The network takes {plan.network_share:.0%} of the step, and DiLoCo would cut that"
    line = f"Add {_overrides(suggested)}. That changes the experiment: see docs/guides/diloco.md."
    return [Section(title, lines=[line])]


def _notes(plan: Figures, details: bool) -> Section:
    lines = ["Compiled by XLA for these GPUs, without autotuning. Nothing was run."]
    if plan.stand_in:
        lines.append("A stand-in with the same buffers replaced each fused kernel.")
    more = "--details (in Python, .details) adds the tables of memory, collectives and time."
    return Section("Notes", lines=[*lines, *plan.notes] if details else [*lines, *plan.notes, more])


def _memory(plan: Figures) -> Section:
    sizes = (plan.weight_bytes, plan.optimizer_bytes, plan.temporary_bytes, plan.peak_bytes, plan.limit_bytes)
    limit = f"limit ({plan.config.cluster.memory_fraction:.0%} of the card)"
    rows = [["weights", "optimizer", "temporaries", "peak", limit], [in_gib(size) for size in sizes]]
    return Section("Memory per GPU", rows, [f"Evaluation peaks at {in_gib(plan.evaluation_bytes)}."])


def _buffers(plan: Figures) -> Section:
    rows = [["size", "of", "arrays"]]
    rows += [[in_gib(held.bytes), held.name, f"{held.count} × {held.array}"] for held in plan.buffers[:10]]
    return Section("Largest buffers at the step's peak", rows if plan.buffers else [])


def _parts(plan: Figures) -> Section:
    lines = [
        f"The kernels under memory read and write {in_bytes(plan.memory_traffic_bytes)} a step.",
        "The rates of links, and of GPUs other than the H100, are borrowed and unproven. The grouped matmul "
        "is given a dense one's rate, and measured about a fifth less.",
    ]
    return Section("Estimated time by part", time_table(plan.estimate.parts), lines)


def _traffic(plan: Figures) -> Section:
    collectives = plan.collectives
    if not collectives:
        return Section("Collectives: none")
    # Small ones are many. Those alike in all but size share a row.
    small = 0.002 * sum(collective.sent_bytes for collective in collectives)
    groups: dict[tuple[Any, ...], list[Any]] = {}
    for collective in collectives:
        apart = collective.bytes if collective.sent_bytes > small else None
        groups.setdefault(
            (collective.op, collective.axes, collective.link, collective.overlapped, apart), []
        ).append(collective)
    rows = [["kind", "axes", "size", "runs", "sent", "link", "overlaps"]]
    for (op, axes, link, overlapped, _), alike in groups.items():
        sizes = {collective.bytes for collective in alike}
        size = ("≤ " if len(sizes) > 1 else "") + in_bytes(max(sizes))
        runs, sent = (
            sum(collective.count for collective in alike),
            sum(collective.sent_bytes for collective in alike),
        )
        rows.append(
            [
                op,
                ", ".join(axes),
                size,
                f"{runs:,.0f}" if runs >= 1 else f"{runs:.2g}",
                in_bytes(sent),
                link,
                "yes" if overlapped else "no",
            ]
        )
    return Section("Collectives per GPU and step", rows)


def _time(plan: Figures) -> Section:
    time, rate = plan.estimate, plan.tokens_per_second_per_gpu
    rows = [
        ["step", "tokens/s", "per GPU", "MFU", f"GPU-hours for {plan.config.steps:,} steps"],
        [
            in_seconds(time.seconds),
            count(rate * plan.gpus),
            f"{rate:,.0f}",
            f"{plan.mfu:.0%}",
            count(plan.gpu_hours),
        ],
    ]
    lines = [
        f"Collectives run behind compute for {in_seconds(sum(time.overlapped.values()))}. "
        f"Compute waits for them for {in_seconds(sum(time.exposed.values()))}."
    ]
    return Section("Estimated time", rows, lines)


def _search(plan: Figures) -> Section:
    rows = [["peak", "fits", "tokens/s/GPU", "layout"]]
    for tried in plan.tried:
        fits, rate = "yes" if tried.fits else "no", f"{tried.tokens_per_second_per_gpu:,.0f}"
        rows.append(
            [
                in_gib(tried.peak_bytes),
                fits,
                rate,
                brief(tried.layout).replace("mesh.", "").replace("model.", ""),
            ]
        )
    if plan.best is None:
        lines = ["The smallest is shown above. Use more nodes, or a shorter seq_len."]
        return Section("Search: no layout that was compiled fits", rows, lines, "red")
    return Section("Search: the first is shown above", rows, ["To use it, add:", _overrides(plan.best)])


def _overrides(layout: dict[str, Any]) -> str:
    return " ".join(f"{key}={str(value).lower()}" for key, value in layout.items())
