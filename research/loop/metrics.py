"""A run's metrics, to read and to plot."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.research.runs.metrics import read_metrics

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Metrics:
    """A view of a run's metrics.jsonl, read afresh each time. A job may be writing it."""

    def __init__(self, run: str | os.PathLike[str]):
        self.run = Path(run)

    @property
    def rows(self) -> list[dict[str, Any]]:
        return read_metrics(self.run)

    def __getitem__(self, name: str) -> dict[int, Any]:
        """One metric by step, such as `metrics["eval_loss"]`."""
        return {row["step"]: row[name] for row in self.rows if name in row}

    def plot(self) -> Figure:
        """Training and validation loss against steps."""
        from matplotlib.figure import Figure  # Without pyplot, no window opens and nothing global changes.

        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        rows = self.rows
        for name in dict.fromkeys(
            key for row in rows for key in row if key == "loss" or key.startswith("eval_loss")
        ):
            points = {row["step"]: row[name] for row in rows if row.get(name) is not None}
            axes.plot(list(points), list(points.values()), "-" if name == "loss" else "o--", label=name)
        axes.set(xlabel="step", ylabel="nats a token")
        axes.set_title(self.run.name, parse_math=False)
        axes.grid(alpha=0.3)
        if rows:
            axes.legend()
        return figure
