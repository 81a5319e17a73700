"""A comparison's figures, and its report in HTML: one file, with inline images and no script."""

import base64
import math
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter

from treadle.errors import InputError, suggest
from treadle.experiments.ablation.findings import MOST_ROWS, Findings, Variant
from treadle.experiments.ablation.results import RunResult, number
from treadle.experiments.ablation.scaling import PowerLaw
from treadle.experiments.ablation.space import Axis
from treadle.research.config.sections import spell
from treadle.research.display.figures import Figure, plain_label
from treadle.research.display.table import DisplayTable, escape_html
from treadle.terminal import count, plural

AXES = {"steps": "steps", "tokens": "tokens", "flops": "FLOPs", "seconds": "seconds of training"}
MOST_CURVES = 10
MOST_POINTS = 300
MOST_KEYS = 12
_GREY = "#b6bcc3"
_COLOURS = {"better": "#1a7f37", "worse": "#cf222e"}


def draw_curves(comparison: Findings, against: str) -> Figure:
    """The training loss and the compared metric, side by side."""
    if against not in AXES:
        raise InputError(f"Cannot plot against {against}. {suggest(against, AXES)}")
    figure, chosen = Figure(10), _chosen(comparison)
    pruned = [run for group in comparison.groups for run in group.runs.values() if run.is_pruned]
    metrics = list(dict.fromkeys(["loss", comparison.metric]))
    for axes, metric in zip(
        figure.subplots(1, len(metrics), squeeze=False, sharex=True)[0], metrics, strict=True
    ):
        lines, settled = [], []
        for colour, index in enumerate(chosen):
            runs = list(comparison.groups[index].runs.values())
            x, y_SxN = _curves([run for run in runs if run.final(metric)] or runs, metric, against)
            style: dict[str, Any] = {"color": f"C{colour}", "marker": "o" if len(x) < 12 else None}
            lines += axes.plot(x, y_SxN.mean(0), markersize=4, linewidth=1.3, **style)
            band = (x, y_SxN.min(0), y_SxN.max(0))
            if len(x) > 1:
                axes.fill_between(*band, color=style["color"], alpha=0.2, linewidth=0)
            else:
                axes.vlines(*band, color=style["color"], alpha=0.4, linewidth=5)
            if comparison.variants[index].verdict != "failed":
                settled += list(y_SxN[:, len(x) // 10 :].flat)
        ends = _draw_pruned(axes, pruned, metric, against, comparison)
        if ends and settled:  # The worst may have blown up.
            settled += list(np.quantile(ends, [0.1, 0.9]))
        if (metric == "loss" or ends) and settled and max(settled) > min(settled):
            # The first steps, and runs that blew up, would squeeze the part that matters into a line.
            margin = (max(settled) - min(settled)) / 20
            axes.set_ylim(min(settled) - margin, max(settled) + 3 * margin)
        axes.set(xlabel=AXES[against], ylabel=plain_label(metric))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: count(x)))
        axes.grid(alpha=0.3)
    labels = [plain_label(comparison.variants[index].name) for index in chosen]
    others = sum(variant.verdict != "pruned" for variant in comparison.variants)
    title = f"{len(chosen)} of {others} variants, best first" if len(chosen) < others else None
    if pruned:
        lines, labels = [*lines, Line2D([], [], color=_GREY)], [*labels, f"{len(pruned)} pruned"]
    columns = max(1, min(5, 125 // (max(map(len, labels)) + 6)))
    figure.set_figheight(3.9 + 0.22 * math.ceil(len(labels) / columns))
    figure.legend(
        lines, labels, loc="outside lower center", ncols=columns, frameon=False, title=title, fontsize=9
    )
    return figure


def _draw_pruned(
    axes: Any, runs: list[RunResult], metric: str, against: str, comparison: Findings
) -> list[float]:
    """Each in grey, as one collection, which stays quick with hundreds. Returns the values that they end at.

    A trial may be pruned before its first evaluation, so the sweep's metric shows the cooldowns' scores.
    """
    curves = []
    for run in runs:
        scores = run.scores if metric == comparison.scored_by else {}
        x, y_SxN = _curves([run], metric, against, MOST_POINTS // 5, scores)
        if len(x):
            curves.append(np.stack([x, y_SxN[0]], 1))
    if curves:
        axes.add_collection(LineCollection(curves, colors=_GREY, linewidths=0.7, zorder=1))
        axes.plot(*np.array([curve[-1] for curve in curves]).T, ".", color=_GREY, markersize=4, zorder=1)
    return [curve[-1, 1] for curve in curves]


def draw_keys(comparison: Findings) -> Figure:
    """The metric against each key that was searched. A pruned variant has the score that it stopped with."""
    shown = comparison.axes[:MOST_KEYS]
    columns = len(shown) if len(shown) < 4 else 2 if len(shown) == 4 else 3
    rows = math.ceil(len(shown) / columns)
    figure = Figure(10, 0.6 + 3 * rows)
    panels = list(figure.subplots(rows, columns, squeeze=False, sharey=True).flat)
    finished = {x.name: x.mean for x in comparison.variants if x.rank and x.mean is not None}
    stopped: dict[int, dict[str, float]] = {}
    for variant, group in zip(comparison.variants, comparison.groups, strict=True):
        rungs, score = group.standing()
        if variant.verdict == "pruned" and rungs and comparison.metric == comparison.scored_by:
            stopped.setdefault(rungs, {})[variant.name] = score
    kinds: list[tuple[str, dict[str, float], dict[str, Any]]] = [
        (f"pruned at rung {rung}", stopped[rung], {"color": str(max(0.3, 0.92 - 0.14 * rung)), "s": 14})
        for rung in sorted(stopped)
    ]
    best = {name: mean for name, mean in finished.items() if name == comparison.best}
    kinds += [
        ("finished", finished, {"color": "C0", "s": 24}),
        ("best", best, {"color": "C3", "s": 130, "marker": "*"}),
    ]
    failed = [variant.name for variant in comparison.variants if variant.verdict == "failed"]
    for panel, axis in zip(panels, shown, strict=False):
        places = _places(panel, axis)
        for label, values, style in kinds:
            if names := [name for name in values if name in places]:
                panel.scatter([places[x] for x in names], [values[x] for x in names], label=label, **style)
        if lost := [places[name] for name in failed if name in places]:  # Along the top, having no value.
            along = panel.get_xaxis_transform()
            panel.plot(lost, [0.97] * len(lost), "x", color="black", transform=along, label="failed")
        panel.set_xlabel(plain_label(axis.key))
        panel.grid(alpha=0.3)
    for panel in panels[len(shown) :]:
        panel.remove()
    for panel in panels[::columns]:
        panel.set_ylabel(plain_label(comparison.metric))
    _leave_out_outliers(panels[0], [x for _, values, _ in kinds for x in values.values()], comparison)
    handles, labels = panels[0].get_legend_handles_labels()
    if handles:
        figure.legend(handles, labels, loc="outside lower center", ncols=7, frameon=False, fontsize=9)
    return figure


def _places(panel: Any, axis: Axis) -> dict[str, float]:
    """Each variant's x, on a scale that suits the key. Few values are each given a tick."""
    if not axis.is_numeric:
        texts = {name: spell(value) for name, value in axis.values.items()}
        ticks = list(dict.fromkeys(texts.values()))
        tilt = {"rotation": 30, "ha": "right"} if sum(map(len, ticks)) > 30 else {}
        panel.set_xticks(range(len(ticks)), [plain_label(tick) for tick in ticks], **tilt)
        panel.set_xlim(-0.5, len(ticks) - 0.5)
        spread = np.random.default_rng(0).uniform(-0.2, 0.2, len(texts)) * (len(texts) > 3 * len(ticks))
        return {name: ticks.index(texts[name]) + shift for name, shift in zip(texts, spread, strict=True)}
    if axis.is_logarithmic:
        panel.set_xscale("log")
        panel.tick_params(axis="x", which="minor", labelbottom=False)
    if len(values := sorted(set(axis.values.values()))) <= 6:
        panel.set_xticks(values, [f"{value:g}" for value in values])
        panel.minorticks_off()
    return axis.values


def _leave_out_outliers(panel: Any, values: list[float], comparison: Findings) -> None:
    """Among many, a few that blew up would squeeze the rest into a line."""
    if len(values) > 10:
        sign = -1 if comparison.higher_is_better else 1
        best, most, worst = np.quantile(np.multiply(values, sign), [0, 0.9, 1])
        if worst > (limit := most + (most - best)) > best:
            panel.set_ylim(sorted([sign * (best - (limit - best) / 20), sign * limit]))


def draw_differences(comparison: Findings) -> Figure | None:
    """Each variant's interval around the baseline's zero, with a dot for each pair of runs."""
    baseline = comparison[comparison.baseline]
    variants = comparison.ranked(MOST_ROWS)
    variants = [variant for variant in variants if variant is not baseline and variant.difference is not None]
    if not variants:
        return None
    figure = Figure(10, 0.9 + 0.35 * len(variants))
    axes = figure.subplots()
    for row, variant in enumerate(variants):
        colour = _COLOURS.get(variant.verdict, "#57606a")
        pairs = [x - baseline.values[seed] for seed, x in variant.values.items() if seed in baseline.values]
        axes.plot(variant.interval or [], [row, row] if variant.interval else [], "|-", color=colour)
        axes.plot(pairs, [row] * len(pairs), "o", color=colour, alpha=0.5, markersize=5)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(variants)), [plain_label(variant.name) for variant in variants])
    axes.set(
        ylim=(len(variants) - 0.5, -0.5), xlabel=f"{plain_label(comparison.metric)}, minus the baseline's"
    )
    axes.grid(axis="x", alpha=0.3)
    return figure


def _chosen(comparison: Findings) -> list[int]:
    """The indices of the baseline and the best of the rest, best first. The pruned are drawn apart."""
    ranked = [variant.name for variant in comparison.ranked() if variant.verdict != "pruned"]
    names = sorted(ranked, key=lambda name: name != comparison.baseline)[:MOST_CURVES]
    indices = {variant.name: index for index, variant in enumerate(comparison.variants)}
    return [indices[name] for name in ranked if name in names]


def _curves(
    runs: list[RunResult],
    metric: str,
    against: str,
    most: int = MOST_POINTS,
    instead: dict[int, float] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """x [N] and the metric [seed, N], at the steps that all the runs logged, averaged in bins if many.

    `instead` is for one run: values by step, to use if it logged none.
    """

    def by_step(run: RunResult, name: str) -> dict[int, float]:
        return {row["step"]: x for row in run.rows if math.isfinite(x := number(row.get(name)))}

    curves = {run: curve for run in runs if (curve := by_step(run, metric) or instead)}
    runs, logged = list(curves), list(curves.values())
    steps = sorted(set.intersection(*map(set, logged))) if logged else []
    if not steps:
        return np.zeros(0), np.zeros((1, 0))
    if against == "seconds":  # An evaluation's row has no time of its own.
        clocks = [{0: 0.0} | by_step(run, "seconds") for run in runs]
        x = np.mean([np.interp(steps, list(clock), list(clock.values())) for clock in clocks], 0)
    else:
        x = np.array([runs[0].size(against, step) for step in steps])
    table = np.array([x, *([curve[step] for step in steps] for curve in logged)])
    if len(steps) > most:
        table = np.stack([binned.mean(1) for binned in np.array_split(table, most, axis=1)], 1)
    return table[0], table[1:]


_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Treadle comparison</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; overflow-wrap: anywhere } h2 { font-size: 1.15rem; margin-top: 2rem }
table { border-collapse: collapse; display: block; overflow-x: auto; font-variant-numeric: tabular-nums }
th, td { padding: .3rem 1.2rem .3rem 0; border-bottom: 1px solid #d0d7de; vertical-align: top }
.verdicts td:not(:last-child) { white-space: nowrap } .verdicts table { font-size: 14px }
summary { cursor: pointer; margin: .6rem 0 }
label { margin-right: 1rem; cursor: pointer }
.tabs > img { display: none }
%s
</style>
"""


def summary_html(comparison: Findings) -> str:
    shown = comparison.ranked(MOST_ROWS)
    parts = [_conclusions(comparison), _verdicts(comparison, shown, comparison.left_out(shown))]
    if _is_a_search(comparison):
        parts.append(_image(draw_keys(comparison), "The metric against each key"))
    return "".join([*parts, _image(draw_curves(comparison, "steps"), "Curves against steps")])


def report_html(comparison: Findings, fit: PowerLaw | None = None) -> str:
    tabs = "\n".join(
        f"#{axis}:checked ~ img:nth-of-type({n}) {{ display: block }}" for n, axis in enumerate(AXES, 1)
    )
    heading = f"{comparison.metric} of {plural(len(comparison.variants), 'variant')}"
    parts = [_HEAD % tabs, f"<h1>{escape_html(heading)}</h1>", _conclusions(comparison)]
    shown = comparison.ranked(MOST_ROWS)
    parts.append(_verdicts(comparison, shown, []))
    if len(shown) < len(comparison.variants):
        parts.append(_folded(f"All {len(comparison.variants)} variants", _table(comparison.table())))
    if figure := draw_differences(comparison):
        parts.append(_image(figure, "Differences from the baseline, with a dot for each seed"))
    if _is_a_search(comparison):
        parts.append("<h2>Keys</h2>")
        if any(variant.verdict == "pruned" for variant in comparison.variants):
            parts.append(
                "<p>A pruned variant has its last cooldown's score. Compare it with its own shade.</p>"
            )
        parts.append(_image(draw_keys(comparison), "The metric against each key"))

    caption = "The mean, in a band from the lowest seed to the highest."
    if any(variant.verdict == "pruned" for variant in comparison.variants):
        caption += " A pruned trial is grey. If it was never evaluated, it shows its cooldowns' scores."
    parts.append(f'<h2>Curves</h2><p>{caption}</p><div class="tabs">')
    for axis, label in AXES.items():
        checked = " checked" if axis == "steps" else ""
        parts.append(
            f'<input type="radio" name="axis" id="{axis}"{checked}> <label for="{axis}">{label}</label>'
        )
    parts += [
        _image(draw_curves(comparison, axis), f"Curves against {label}") for axis, label in AXES.items()
    ]
    parts.append("</div>")

    if fit:
        parts.append(
            f"<h2>Scaling</h2><p>{escape_html(repr(fit))}</p>{_image(fit.plot(), 'The fitted curve')}"
        )
    rows = [
        (
            variant.name,
            " ".join(f"{key}={spell(value)}" for key, value in variant.changes.items()),
            ", ".join(f"{seed}: {value:.5g}" for seed, value in variant.values.items()),
        )
        for variant in comparison.variants
    ]
    columns = ("variant", "keys that differ from the baseline's", f"{comparison.metric} by seed")
    runs = DisplayTable(columns, rows)._repr_html_()
    if len(rows) > MOST_ROWS:
        runs = _folded("Each variant's keys and seeds", runs)
    parts.append(f"<h2>Runs</h2>{runs}</html>\n")
    return "\n".join(parts)


def _is_a_search(comparison: Findings) -> bool:
    return bool(comparison.axes) and len(comparison.variants) > 2


def _conclusions(comparison: Findings) -> str:
    sentences = [escape_html(sentence) for sentence in comparison.conclusions]
    text = "".join(f"<p>{x}</p>" if place else f"<p><b>{x}</b></p>" for place, x in enumerate(sentences))
    if comparison.confirmation:
        text += f"<h2>On fresh seeds</h2>{_table(comparison.confirmation.table())}<h2>The search</h2>"
    return text


def _verdicts(comparison: Findings, shown: list[Variant], more: list[str]) -> str:
    warnings = "".join(f"<p><b>Warning:</b> {escape_html(warning)}</p>" for warning in comparison.warnings)
    notes = (*more, comparison.caption, *comparison.differences_of(shown))
    return (
        _table(comparison.table(shown)) + "".join(f"<p>{escape_html(note)}</p>" for note in notes) + warnings
    )


def _table(table: DisplayTable) -> str:
    return f'<div class="verdicts">{table._repr_html_()}</div>'


def _folded(summary: str, content: str) -> str:
    return f"<details><summary>{summary}</summary>{content}</details>"


def _image(figure: Figure, description: str) -> str:
    content = base64.b64encode(figure.image("svg")).decode()
    return f'<img alt="{description}" style="max-width:100%" src="data:image/svg+xml;base64,{content}">'
