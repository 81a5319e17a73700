"""A plan as people read it: the same sections in a terminal and in a notebook."""

import html
import io
from dataclasses import dataclass, field
from typing import Any, Literal

from rich.console import Console
from rich.table import Table

from treadle.experiments.plan.figures import Figures
from treadle.parallel.compiled.collectives import overlapped_share
from treadle.terminal import count, printable

_BOUNDS = {"compute": "compute", "memory": "memory bandwidth", "nvlink": "NVLink", "network": "the network"}


@dataclass
class Section:
    title: str
    rows: list[list[str]] = field(default_factory=list)
    """A table, whose first row is its heading."""
    lines: list[str] = field(default_factory=list)
    colour: str = ""


@dataclass(frozen=True, repr=False)
class Report:
    """The answer, what would improve it, and with `details` the tables behind it."""

    plan: Figures
    details: bool = False

    @property
    def sections(self) -> list[Section]:
        plan = self.plan
        tables = [_memory(plan), _traffic(plan), _time(plan)] if self.details else []
        return [
            _answer(plan),
            _search(plan) if plan.tried else _advice(plan),
            *tables,
            _notes(plan, self.details),
        ]

    def show(self, console: Console) -> None:
        for number, section in enumerate(self.sections):
            title = ("\n" if number else "") + printable(section.title)
            console.print(title, style=f"bold {section.colour}", soft_wrap=True)
            if section.rows:
                table = Table(box=None, header_style="dim", padding=(0, 0, 0, 2))
                for heading, right in zip(section.rows[0], _numeric(section), strict=True):
                    justify: Literal["left", "right"] = "right" if right else "left"
                    table.add_column(heading, justify=justify, overflow="fold", no_wrap=heading == "kind")
                for row in section.rows[1:]:
                    table.add_row(*row)
                console.print(table)
            for line in section.lines:
                console.print(f"  {printable(line)}", soft_wrap=True)

    def __repr__(self) -> str:
        text = io.StringIO()
        self.show(
            Console(file=text, width=110, markup=False, emoji=False, color_system=None, force_jupyter=False)
        )
        return text.getvalue().rstrip()

    def _repr_html_(self) -> str:
        parts = []
        for section in self.sections:
            parts.append(
                f'<h4 style="color: {section.colour or "inherit"}">{html.escape(section.title)}</h4>'
            )
            rows = []
            for number, row in enumerate(section.rows):
                tag = "td" if number else "th"
                cells = (
                    f'<{tag} style="text-align: {"right" if right else "left"}">{html.escape(cell)}</{tag}>'
                    for cell, right in zip(row, _numeric(section), strict=True)
                )
                rows.append(f"<tr>{''.join(cells)}</tr>")
            parts += [f"<table>{''.join(rows)}</table>"] if rows else []
            parts += [f"<p>{html.escape(line)}</p>" for line in section.lines]
        return f"<div>{''.join(parts)}</div>"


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
    config, memory = plan.config, f"{_gib(plan.peak_bytes)} of {_gib(plan.limit_bytes)} on each GPU"
    rate = f"{plan.tokens_per_second_per_gpu:,.0f} tokens/s per GPU"
    title = f"It fits, in {memory}, at an estimated {rate}" if plan.fits else f"It does not fit: {memory}"
    lines = [
        f"{count(plan.parameters)} parameters on {plan.nodes} × {plan.cluster.name} ({plan.gpus:,} GPUs), "
        f"{config.largest_batch:,} × {config.seq_len:,} tokens a step in {config.precision}",
        brief(plan.layout),
        f"Estimate, not a measurement: {_seconds(plan.step_seconds)} a step, {plan.mfu:.0%} MFU, "
        f"{count(plan.gpu_hours)} GPU-hours in all, bound by {_BOUNDS[plan.estimate.bound]}",
    ]
    for name, key in (("NVLink", "nvlink_bytes"), ("Network", "network_bytes")):
        if total := sum(getattr(collective, key) for collective in plan.collectives):
            share = overlapped_share(plan.collectives, key)
            lines.append(
                f"{name}: {_bytes(total)} a step from each GPU, of which {share:.0%} overlaps compute"
            )
    return Section(title, lines=lines, colour="green" if plan.fits else "red")


def _advice(plan: Figures) -> Section:
    lines = []
    for change in plan.advice:
        speed = f"about {change.speedup:.2f}× the speed, in {_gib(change.peak_bytes)}"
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


def _notes(plan: Figures, details: bool) -> Section:
    lines = ["Compiled by XLA for these GPUs, without autotuning. Nothing was run."]
    if plan.stand_in:
        lines.append("A stand-in with the same buffers replaced each fused kernel.")
    more = "--details (in Python, .details) adds the tables of memory, collectives and time."
    return Section("Notes", lines=[*lines, *plan.notes] if details else [*lines, *plan.notes, more])


def _memory(plan: Figures) -> Section:
    sizes = (plan.weight_bytes, plan.optimizer_bytes, plan.temporary_bytes, plan.peak_bytes, plan.limit_bytes)
    limit = f"limit ({plan.config.cluster.memory_fraction:.0%} of the card)"
    rows = [["weights", "optimizer", "temporaries", "peak", limit], [_gib(size) for size in sizes]]
    return Section("Memory per GPU", rows, [f"Evaluation peaks at {_gib(plan.evaluation_bytes)}."])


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
        size = ("≤ " if len(sizes) > 1 else "") + _bytes(max(sizes))
        runs, sent = (
            sum(collective.count for collective in alike),
            sum(collective.sent_bytes for collective in alike),
        )
        rows.append(
            [op, ", ".join(axes), size, f"{runs:,}", _bytes(sent), link, "yes" if overlapped else "no"]
        )
    return Section("Collectives per GPU and step", rows)


def _time(plan: Figures) -> Section:
    time, rate = plan.estimate, plan.tokens_per_second_per_gpu
    rows = [
        ["step", "tokens/s", "per GPU", "MFU", f"GPU-hours for {plan.config.steps:,} steps"],
        [
            _seconds(time.seconds),
            count(rate * plan.gpus),
            f"{rate:,.0f}",
            f"{plan.mfu:.0%}",
            count(plan.gpu_hours),
        ],
    ]
    lines = [
        f"Matmuls {_seconds(time.matmuls)}, attention {_seconds(time.attention)}, "
        f"memory traffic {_seconds(time.memory)}",
        f"Collectives {_seconds(sum(time.overlapped.values()))} that overlap those, "
        f"and {_seconds(sum(time.exposed.values()))} that do not",
    ]
    return Section("Estimated time", rows, lines)


def _search(plan: Figures) -> Section:
    rows = [["peak", "fits", "tokens/s/GPU", "layout"]]
    for tried in plan.tried:
        fits, rate = "yes" if tried.fits else "no", f"{tried.tokens_per_second_per_gpu:,.0f}"
        rows.append(
            [
                _gib(tried.peak_bytes),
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


def _numeric(section: Section) -> list[bool]:
    return [cell.lstrip("≤ ")[:1].isdigit() for cell in section.rows[1]]


def _gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**28 else f"{size / 2**20:,.1f} MiB"


def _bytes(size: float) -> str:
    size = float(f"{size:.3g}")
    power = min(4, (len(str(int(size))) - 1) // 3)
    return f"{size / 1000**power:g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _seconds(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"
