"""A run's metrics, to read, to plot and to follow."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.errors import InputError, suggest
from treadle.research.display.live import LiveDisplay, in_notebook
from treadle.research.display.table import Table
from treadle.research.runs import lock
from treadle.research.runs.folder import RunFolder
from treadle.research.runs.metrics import read_all_metrics
from treadle.terminal import printable, say

if TYPE_CHECKING:
    import pandas

    from treadle.research.display.figures import Figure


class Metrics:
    """A view of the metrics.jsonl in the folder `run`, read afresh each time. A job may be writing it."""

    def __init__(self, run: str | os.PathLike[str]):
        self.run = Path(run).expanduser()

    @property
    def rows(self) -> list[dict[str, Any]]:
        return read_all_metrics(self.run)

    def __getitem__(self, name: str) -> dict[int, Any]:
        """One metric by step, such as `metrics["eval_loss"]`."""
        return {row["step"]: row[name] for row in self.rows if name in row}

    def to_pandas(self) -> pandas.DataFrame:
        """A row for each logged step, which is the index, and a column for each metric."""
        try:
            import pandas
        except ImportError:
            raise InputError('A DataFrame needs pandas. Install it: pip install ".[notebook]".') from None
        steps: dict[int, dict[str, Any]] = {}
        for row in self.rows:
            steps.setdefault(row.pop("step"), {}).update(row)
        return pandas.DataFrame(list(steps.values()), index=pandas.Index(steps, name="step"))

    def plot(self, *names: str) -> Figure:
        """The named metrics against steps; by default, the training and validation losses."""
        return self._draw(self.rows, names, printable(self.run.name))

    def follow(self, *, every: float = 5, timeout: float | None = None) -> Metrics:
        """Shows progress each `every` seconds, until the run is done, `timeout` passes, or you interrupt.

        It only reads, so it may start before the job does, and lasts through a requeue.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        display = LiveDisplay(lambda: self._draw(self.rows, (), self._status())) if in_notebook() else None
        shown = None
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                last = self._done() or time.monotonic() >= deadline
                if (status := self._status()) != shown:
                    display.update(now=True) if display else say(status)
                    shown = status
                if last:
                    break
                time.sleep(max(0, min(every, deadline - time.monotonic())))
        return self

    def __repr__(self) -> str:
        return f"<Metrics of {self._status()}>"

    def _repr_html_(self) -> str:
        latest = {name: (value, row["step"]) for row in self.rows for name, value in row.items()}
        rows = [
            (name, f"{value:,.5g}" if isinstance(value, float) else value, f"{step:,}")
            for name, (value, step) in latest.items()
            if name != "step"
        ]
        return Table(("metric", "latest", "at step"), rows)._repr_html_()

    def _steps(self) -> int | None:
        return (RunFolder(self.run).stored_config() or {}).get("steps")

    def _done(self) -> bool:
        """The last step is saved, and then evaluated."""
        if not (self.run / "checkpoints" / str(self._steps())).is_dir():
            return False
        validates = (RunFolder(self.run).stored_facts() or {}).get("data", {}).get("validation")
        return not validates or self._steps() in self["eval_loss"]

    def _status(self) -> str:
        name, steps, losses = printable(self.run.name), self._steps(), self["loss"]
        if steps is None:
            return f"{printable(str(self.run))}: no run has started here"
        step, loss = max(losses.items(), default=(0, None))
        state = ", done" if self._done() else "" if (self.run / lock.NAME).exists() else ", not running"
        return f"{name}: step {step:,} of {steps:,}{'' if loss is None else f', loss {loss:.4f}'}{state}"

    @staticmethod
    def _draw(rows: list[dict[str, Any]], names: Sequence[str], title: str) -> Figure:
        from matplotlib.ticker import MaxNLocator

        from treadle.research.display.figures import Figure

        logged = list(dict.fromkeys(name for row in rows for name in row))
        for name in names:
            if logged and name not in logged:
                raise InputError(f"This run has no metric {name}. {suggest(name, logged)}")
        figure = Figure()
        axes = figure.subplots()
        for name in names or [name for name in logged if name == "loss" or name.startswith("eval_loss")]:
            points = {row["step"]: row[name] for row in rows if row.get(name) is not None}
            style = "o--" if name.startswith("eval_") or len(points) == 1 else "-"
            axes.plot(list(points), list(points.values()), style, label=printable(name).replace("$", r"\$"))
        axes.set(xlabel="step", ylabel="" if names else "nats a token")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        axes.set_title(title, parse_math=False)
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
        return figure
