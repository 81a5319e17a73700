"""A run's metrics, to read, to plot and to follow."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from treadle.errors import InputError
from treadle.research.display.table import DisplayTable, LiveDisplay, in_notebook
from treadle.research.runs import lock
from treadle.research.runs.folder import BRANCH, RunFolder
from treadle.research.runs.index import saved_steps
from treadle.research.runs.metrics import read_all_metrics
from treadle.storage import Location, locate
from treadle.terminal import printable, say

if TYPE_CHECKING:
    import pandas

    from treadle.research.display.figures import Figure


class Metrics:
    """A view of the metrics.jsonl in the folder `run`, read afresh each time. A job may be writing it."""

    def __init__(self, run: str | os.PathLike[str]):
        self.run = locate(run)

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

    def plot(self, *names: str, branches: Iterable[str | os.PathLike[str]] = ()) -> Figure:
        """The named metrics against steps; by default, the losses, the gradient norm and the rate.

        That default also shows this run's trunk, the branches in its parent folder, and other `branches`.
        """
        from treadle.research.loop import plots

        paths = [locate(branch) for branch in branches]
        if paths and names:
            raise InputError("Branches are drawn in the default plot only. Name no metric, or no branches.")
        for path in (path for path in paths if (_fork_of(path) or [None])[0] != self.run.resolve()):
            raise InputError(f"{path} is not a branch of {self.run}. To compare other runs, use compare.")
        title = printable(self.run.name)
        return plots.curves(self.rows, names, title) if names else self._overview(title, paths)

    def plot_layers(self) -> Figure:
        """What `diagnostics_every` logged, as maps of layer by step."""
        from treadle.research.loop import plots

        return plots.layer_maps(self.rows, printable(self.run.name))

    def follow(self, *, every: float = 5, timeout: float | None = None) -> Metrics:
        """Shows progress each `every` seconds, until the run is done, `timeout` passes, or you interrupt.

        It only reads, so it may start before the job does, and lasts through a requeue.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        display = LiveDisplay(lambda: self._overview(self._status())) if in_notebook() else None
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
        return DisplayTable(("metric", "latest", "at step"), rows)._repr_html_()

    def _steps(self) -> int | None:
        return (RunFolder(self.run).stored_config() or {}).get("steps")

    def _done(self) -> bool:
        """The last step is saved, and then evaluated."""
        if self._steps() not in saved_steps(self.run):
            return False
        validates = (RunFolder(self.run).stored_facts() or {}).get("data", {}).get("validation")
        return not validates or self._steps() in self["eval_loss"]

    def _status(self) -> str:
        name, steps, losses = printable(self.run.name), self._steps(), self["loss"]
        if steps is None:
            return f"{printable(str(self.run))}: no run has started here"
        step, loss = max(losses.items(), default=(0, None))
        state = ", done" if self._done() else "" if lock.is_taken(self.run) else ", not running"
        return f"{name}: step {step:,} of {steps:,}{'' if loss is None else f', loss {loss:.4f}'}{state}"

    def _overview(self, title: str, branches: Iterable[Location] = ()) -> Figure:
        from treadle.research.loop import plots

        rows, relatives = self.rows, []
        changes = {*map(int, (RunFolder(self.run).stored_config() or {}).get("history") or ())}
        if fork := _fork_of(self.run):
            trunk, step = fork
            changes.add(step)
            relatives.append((f"trunk: {trunk.name}", _after_fork(Metrics(trunk).rows, rows, step)))
        for path in dict.fromkeys(folder.resolve() for folder in (*_branches_beside(self.run), *branches)):
            if (fork := _fork_of(path)) and fork[0] == self.run.resolve():
                relatives.append((f"branch: {path.name}", _after_fork(Metrics(path).rows, rows, fork[1])))
        return plots.overview(
            rows, title, [relative for relative in relatives if relative[1]], sorted(changes)
        )


def _branches_beside(run: Location) -> list[Location]:
    try:
        return sorted(file.parent for file in run.absolute().parent.glob(f"*/{BRANCH}"))
    except InputError:  # A key may have the right to the run's own folder only.
        return []


def _fork_of(run: Location) -> tuple[Location, int] | None:
    """A branch's trunk and step. A neighbour's damaged file is no reason to lose a plot."""
    with contextlib.suppress(InputError, OSError):
        if record := RunFolder(run).stored_branch():
            return locate(record["trunk"]), record["step"]
    return None


def _after_fork(theirs: list[dict[str, Any]], ours: list[dict[str, Any]], step: int) -> list[dict[str, Any]]:
    """A relative's rows from the last that both runs share. There are none if another run took its folder."""
    shared, own = (
        [row for row in rows if "loss" in row and row["step"] <= step][-1:] for rows in (theirs, ours)
    )
    same = [row["loss"] for row in shared] == [row["loss"] for row in own]
    return [*shared, *(row for row in theirs if row["step"] > step)] if same else []
