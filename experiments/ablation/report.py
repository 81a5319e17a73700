"""A comparison's figures, and its report in HTML: one file, with inline images and no script."""

import base64
from typing import Any

import numpy as np
from matplotlib.ticker import FuncFormatter

from treadle.errors import InputError, suggest
from treadle.experiments.ablation.findings import Findings
from treadle.experiments.ablation.results import RunResult, number
from treadle.experiments.ablation.scaling import PowerLaw
from treadle.research.config.sections import spell
from treadle.research.display.figures import Figure, plain_label
from treadle.research.display.table import DisplayTable, escape_html
from treadle.terminal import count

AXES = {"steps": "steps", "tokens": "tokens", "flops": "FLOPs", "seconds": "seconds of training"}
MOST_CURVES = 10
MOST_POINTS = 300
_COLOURS = {"better": "#1a7f37", "worse": "#cf222e"}


def draw_curves(comparison: Findings, against: str) -> Figure:
    """The training loss and the compared metric, side by side."""
    if against not in AXES:
        raise InputError(f"Cannot plot against {against}. {suggest(against, AXES)}")
    figure, chosen = Figure(10, 4.2), _chosen(comparison)
    metrics = list(dict.fromkeys(["loss", comparison.metric]))
    for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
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
        if metric == "loss" and settled and max(settled) > min(settled):
            # The first steps, and runs that blew up, would squeeze the part that matters into a line.
            margin = (max(settled) - min(settled)) / 20
            axes.set_ylim(min(settled) - margin, max(settled) + 3 * margin)
        axes.set(xlabel=AXES[against], ylabel=plain_label(metric))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: count(x)))
        axes.grid(alpha=0.3)
    labels = [plain_label(comparison.variants[index].name) for index in chosen]
    title = f"The baseline and the best {len(chosen) - 1}" if len(chosen) < len(comparison.variants) else None
    columns = max(1, min(5, 100 // (max(map(len, labels)) + 6)))
    figure.legend(lines, labels, loc="outside lower center", ncols=columns, frameon=False, title=title)
    return figure


def draw_differences(comparison: Findings) -> Figure | None:
    """Each variant's interval around the baseline's zero, with a dot for each pair of runs."""
    baseline = comparison[comparison.baseline]
    variants = [comparison.variants[index] for index in _chosen(comparison, 30)]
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


def _chosen(comparison: Findings, most: int = MOST_CURVES) -> list[int]:
    """The indices of the baseline and the best of the rest, in their order."""

    def rank(index: int) -> tuple[bool, bool, float]:
        variant, sign = comparison.variants[index], -1 if comparison.higher_is_better else 1
        return variant.name != comparison.baseline, variant.mean is None, sign * (variant.mean or 0)

    return sorted(sorted(range(len(comparison.variants)), key=rank)[:most])


def _curves(runs: list[RunResult], metric: str, against: str) -> tuple[np.ndarray, np.ndarray]:
    """x [N] and the metric [seed, N], at the steps that all the runs logged, averaged in bins if many."""

    def by_step(run: RunResult, name: str) -> dict[int, float]:
        return {row["step"]: x for row in run.rows if np.isfinite(x := number(row.get(name)))}

    runs = [run for run in runs if by_step(run, metric)]
    logged = [by_step(run, metric) for run in runs]
    steps = sorted(set.intersection(*map(set, logged))) if logged else []
    if not steps:
        return np.zeros(0), np.zeros((1, 0))
    if against == "seconds":  # An evaluation's row has no time of its own.
        clocks = [{0: 0.0} | by_step(run, "seconds") for run in runs]
        x = np.mean([np.interp(steps, list(clock), list(clock.values())) for clock in clocks], 0)
    else:
        x = np.array([runs[0].size(against, step) for step in steps])
    table = np.array([x, *([curve[step] for step in steps] for curve in logged)])
    bins = np.array_split(table, min(len(steps), MOST_POINTS), axis=1)
    table = np.stack([binned.mean(1) for binned in bins], 1)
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
.verdicts td:nth-child(5) { white-space: nowrap }
label { margin-right: 1rem; cursor: pointer }
.tabs > img { display: none }
%s
</style>
"""


def summary_html(comparison: Findings) -> str:
    return _verdicts(comparison) + _image(draw_curves(comparison, "steps"), "Curves against steps")


def report_html(comparison: Findings, fit: PowerLaw | None = None) -> str:
    tabs = "\n".join(
        f"#{axis}:checked ~ img:nth-of-type({n}) {{ display: block }}" for n, axis in enumerate(AXES, 1)
    )
    parts = [_HEAD % tabs, f"<h1>{escape_html(f'{comparison.metric} against {comparison.baseline}')}</h1>"]
    parts.append(_verdicts(comparison))
    if figure := draw_differences(comparison):
        parts.append(_image(figure, "Differences from the baseline, with a dot for each seed"))

    parts.append(
        '<h2>Curves</h2><p>The mean, in a band from the lowest seed to the highest.</p><div class="tabs">'
    )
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
    parts.append(f"<h2>Runs</h2>{DisplayTable(columns, rows)._repr_html_()}</html>\n")
    return "\n".join(parts)


def _verdicts(comparison: Findings) -> str:
    warnings = "".join(f"<p><b>Warning:</b> {escape_html(warning)}</p>" for warning in comparison.warnings)
    table = f'<div class="verdicts">{comparison.table()._repr_html_()}</div>'
    notes = "".join(f"<p>{escape_html(note)}</p>" for note in (comparison.caption, *comparison.differences))
    return f"{table}{notes}{warnings}"


def _image(figure: Figure, description: str) -> str:
    content = base64.b64encode(figure.image("svg")).decode()
    return f'<img alt="{description}" style="max-width:100%" src="data:image/svg+xml;base64,{content}">'
