"""Figures of a run's rows of metrics."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LogNorm, Normalize
from matplotlib.ticker import LogFormatter, MaxNLocator

from treadle.errors import InputError, suggest
from treadle.research.display.figures import Figure, plain_label
from treadle.research.objectives.config import leading_metric

Rows = Sequence[dict[str, Any]]
SIZES = {
    "grad_norm": "gradient norm",
    "update_norm": "update norm",
    "activation_rms": "activations' RMS",
    "attention_logit_max": "largest attention logit",
}
"""What diagnostics log for each layer."""


def curves(rows: Rows, names: Sequence[str], title: str) -> Figure:
    logged = list(dict.fromkeys(name for row in rows for name in row))
    for name in names:
        if logged and name not in logged:
            raise InputError(f"This run has no metric {name}. {suggest(name, logged)}")
    figure = Figure()
    axes = figure.subplots()
    for name in names:
        _curve(axes, rows, name)
    _finish([axes], title)
    return figure


def overview(
    rows: Rows, title: str, relatives: Sequence[tuple[str, Rows]] = (), changes: Sequence[int] = ()
) -> Figure:
    """The losses, the gradient norm and the rate, and those of `relatives`. `changes` are steps to mark."""
    figure = Figure(7, 6)
    panels = losses, norms, rates = figure.subplots(3, sharex=True, height_ratios=(3, 1.2, 1))
    lead = leading_metric(name for row in rows for name in row)
    evaluated = dict.fromkeys(name for row in rows for name in row if name.startswith(f"eval_{lead}"))
    for name in (lead, *evaluated):
        _curve(losses, rows, name)
    _curve(norms, rows, "grad_norm", label=None)
    _curve(rates, rows, "lr", label=None)
    for number, (label, theirs) in enumerate(relatives, 1 + len(evaluated)):
        color = f"C{number % 9 + 1}"
        style = {"color": color, "linewidth": 1, "zorder": 1}
        _curve(losses, theirs, f"eval_{lead}", label=None, markersize=4, **style)
        for axes, name in ((losses, lead), (norms, "grad_norm")):
            _mark_peaks(axes, theirs, name, color)
        for axes, name in zip(panels, (lead, "grad_norm", "lr"), strict=True):
            _curve(axes, theirs, name, label=plain_label(label) if axes is losses else None, **style)
    _mark_peaks(losses, rows, lead, "C0", label="peak between rows")
    _mark_peaks(norms, rows, "grad_norm", "C0")
    for axes in panels:
        for step in changes:
            label = "branch or change" if axes is losses and step == changes[0] else ""
            axes.axvline(step, color="0.4", linestyle=":", linewidth=1, label=label)
    losses.set_ylabel("nats a token" if lead == "loss" else lead)
    norms.set_ylabel("gradient norm")
    rates.set(ylabel="learning rate", ylim=(0, None))
    sizes = [value for value in _points(rows, "grad_norm").values() if value > 0]
    if sizes and max(sizes) > 10 * min(sizes):
        norms.set_yscale("log")
        norms.yaxis.set(major_formatter="{x:g}", minor_formatter=_Plain(minor_thresholds=(1, 0.4)))
    _finish(panels, title)
    return figure


def layer_maps(rows: Rows, title: str) -> Figure:
    """A map of each size, by layer and step. A value that is absent, zero or not finite is grey."""
    maps: dict[str, dict[tuple[int, int], Any]] = {}
    for row in rows:
        for name, value in row.items():
            if (match := re.fullmatch(r"(\w+)/layers\.(\d+)", name)) and match[1] in SIZES:
                maps.setdefault(match[1], {})[int(match[2]), row["step"]] = value
    if not maps:
        raise InputError(
            "This run has logged no layer's sizes. Train or resume it with diagnostics_every=10."
        )
    figure = Figure(7, 0.6 + 1.7 * len(maps))
    panels = figure.subplots(len(maps), sharex=True, squeeze=False)[:, 0]
    for axes, kind in zip(panels, (size for size in SIZES if size in maps), strict=True):
        layers, steps = zip(*maps[kind], strict=True)
        columns, at = np.unique(steps, return_inverse=True)
        grid = np.full((max(layers) + 1, len(columns)), np.nan)
        grid[layers, at] = np.array(list(maps[kind].values()), float)
        positive = grid[grid > 0]
        wide = kind != "attention_logit_max" and positive.size and positive.max() > 10 * positive.min()
        middles = (columns[1:] + columns[:-1]) / 2
        half = np.diff(columns).min() / 2 if len(middles) else 0.5
        mesh = axes.pcolormesh(
            [columns[0] - half, *middles, columns[-1] + half],
            np.arange(len(grid) + 1) - 0.5,
            grid,
            norm=LogNorm() if wide else Normalize(),
            cmap=colormaps["viridis"].with_extremes(bad="0.85"),
        )
        figure.colorbar(mesh, ax=axes, pad=0.02, aspect=10)
        axes.set_title(SIZES[kind], loc="left", fontsize="medium")
        axes.set_ylabel("layer")
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    _mark_steps(panels[-1])
    figure.suptitle(title, parse_math=False)
    return figure


class _Plain(LogFormatter):
    """Labels the ticks that matplotlib would, as 0.3 and not as 3e-01."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return super().__call__(x, pos) and f"{x:g}"


def _points(rows: Rows, name: str) -> dict[int, Any]:
    return {row["step"]: row[name] for row in rows if row.get(name) is not None}


def _mark_peaks(axes: Any, rows: Rows, name: str, color: str, label: str = "") -> None:
    """Those that stand a quarter above the curve at both ends of their stretch."""
    values, peaks, before = _points(rows, name), {}, np.inf
    for row in (row for row in rows if row["step"] in values and name in row):
        peak, ends = row.get(f"{name}_max"), max(before, values[row["step"]])
        if peak is not None and f"{name}_max_step" in row and peak > ends + abs(ends) / 4:
            peaks[row[f"{name}_max_step"]] = peak
        before = values[row["step"]]
    if peaks:
        axes.scatter(list(peaks), list(peaks.values()), 20, color, marker="^", label=label, zorder=3)


def _curve(axes: Any, rows: Rows, name: str, **options: Any) -> None:
    if points := _points(rows, name):
        style = "o--" if name.startswith("eval_") or len(points) == 1 else "-"
        axes.plot(list(points), list(points.values()), style, **{"label": plain_label(name)} | options)


def _mark_steps(axes: Any) -> None:
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))


def _finish(panels: Any, title: str) -> None:
    for axes in panels:
        axes.grid(alpha=0.3)
    _mark_steps(panels[-1])
    panels[0].set_title(title, parse_math=False)
    if panels[0].get_legend_handles_labels()[0]:
        panels[0].legend()
