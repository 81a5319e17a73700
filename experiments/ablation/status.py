"""Where a sweep or a run stands. It only reads, and of each trial's metrics only the end."""

import contextlib
import math
import os
import statistics
import time
from dataclasses import asdict, dataclass
from typing import Any

from rich.live import Live
from rich.text import Text

from treadle.errors import InputError
from treadle.experiments.ablation import pruning
from treadle.experiments.ablation.comparison import rises
from treadle.experiments.ablation.folder import CONFIRMATION, FAILURES, Goal, Record, SweepFolder, Trial
from treadle.experiments.ablation.items import TaskMetric
from treadle.experiments.ablation.results import RunResult, VariantResults, number
from treadle.research.display.table import DisplayTable, LiveDisplay, escape_html, in_notebook
from treadle.research.runs import lock
from treadle.research.runs.folder import RunFolder
from treadle.research.runs.goodput import KINDS, Goodput, read_goodput
from treadle.research.runs.index import saved_steps
from treadle.research.runs.metrics import read_last_metrics
from treadle.research.runs.secrets import HIDDEN
from treadle.storage import Location, first_entry, locate
from treadle.terminal import count, plural, printable, results

STATES = ("waiting", "running", "pruned", "failed", "done")
LEADERS = 5
MOST_LISTED = 8
"""Of the trials that are running, and of those that failed. The figures have them all."""


@dataclass(frozen=True, repr=False)
class Status:
    """It prints as a few lines and tables, and `status["steps_trained"]` gives a figure."""

    path: Location
    figures: dict[str, Any]
    parts: list[str | DisplayTable]

    def __getitem__(self, name: str) -> Any:
        return self.figures[name]

    def to_dict(self) -> dict[str, Any]:
        return {"path": str(self.path)} | self.figures

    def __repr__(self) -> str:
        return "\n".join(printable(part) if isinstance(part, str) else f"\n{part!r}" for part in self.parts)

    def _repr_html_(self) -> str:
        return "".join(
            f"<div>{escape_html(part)}</div>" if isinstance(part, str) else part._repr_html_()
            for part in self.parts
        )

    def follow(self, *, every: float = 2, timeout: float | None = None) -> "Status":
        """Redraws itself until the end, a `timeout` or an interrupt, and returns the last status."""
        deadline, now, shown = time.monotonic() + (math.inf if timeout is None else timeout), self, None
        display = LiveDisplay(lambda: now) if in_notebook() else None
        live = Live(console=results, auto_refresh=False) if results.is_terminal and not display else None
        with contextlib.suppress(KeyboardInterrupt), live or contextlib.nullcontext():
            while True:
                progress = [now.figures.get(name) for name in ("state", "trials", "steps_trained")]
                if display:
                    display.update(now=True)
                elif live:
                    live.update(Text(repr(now)), refresh=True)
                elif progress != shown:  # A log gets news only.
                    print(now, end="\n\n", flush=True)
                shown = progress
                if now["state"] in ("done", "pruned", "failed") or time.monotonic() >= deadline:
                    break
                time.sleep(max(0, min(every, deadline - time.monotonic())))
                now = status(self.path)
        return now


def status(path: str | os.PathLike[str]) -> Status:
    """The progress, cost and time left of the sweep or the run in `path`. A job may be working on it."""
    folder = locate(path).absolute()
    if SweepFolder(folder).exists():
        return _sweep_status(SweepFolder(folder))
    if (folder / "config.json").is_file():
        return _run_status(folder)
    if folder.is_dir() and not first_entry(folder):  # Its job may be in a queue.
        return Status(
            folder, {"state": "waiting", "steps_trained": 0}, [f"{folder}: nothing has started yet"]
        )
    problem = "holds no run and no sweep" if folder.is_dir() else "is not a folder"
    raise InputError(f"{folder} {problem}. Give the --out folder of a sweep or of a run.")


def _run_status(path: Location) -> Status:
    trial = next((trial for trial in SweepFolder(path.parent.parent).trials() if trial.path == path), None)
    run, saved = RunResult(path, trial), max(saved_steps(path), default=None)
    latest = {name: value for row in run.rows for name, value in row.items()}
    step, start = max(run.reached, saved or 0), (RunFolder(path).stored_branch() or {}).get("step", 0)
    is_evaluated = run.final("eval_loss") is not None or not run.facts.get("data", {}).get("validation")
    if lock.is_alive(path):
        state = "running"
    elif run.failure or math.isnan(run.final("eval_loss") or 0):
        state = "failed"
    elif run.is_pruned:
        state = "pruned"
    else:
        state = "done" if step >= run.steps and is_evaluated else "waiting"
    timed = [row for row in run.rows if row.get("seconds") is not None][-50:]
    left = None
    if state == "running" and timed and timed[-1]["step"] > timed[0]["step"]:
        pace = (timed[-1]["seconds"] - timed[0]["seconds"]) / (timed[-1]["step"] - timed[0]["step"])
        left = pace * (run.steps - step)
    shown = ("loss", "reward", "eval_loss", "eval_reward", "tokens_per_second", "mfu")
    metrics = {name: number(latest[name]) for name in shown if name in latest}
    goodput = read_goodput(path)
    figures = {
        "kind": "run",
        "state": state,
        "step": step,
        "steps": run.steps,
        "steps_trained": step - start + (_cooldown_steps(trial, run.record) if trial and run.record else 0),
        "checkpoint": saved,
        "seconds_left": left,
        "metrics": metrics,
        "error": run.failure,
        "goodput": goodput
        and asdict(goodput) | {"wall_seconds": goodput.wall_seconds, "share": goodput.share},
    }
    how = run.failure or ("not running" if state == "waiting" else state)
    lines = [f"{path}: step {step:,} of {run.steps:,}, {how}"]
    if metrics:
        values = (f"{name} {count(x) if x >= 1000 else f'{x:.4f}'}" for name, x in metrics.items())
        lines.append(f"Latest: {', '.join(values)}")
    lines.append("No checkpoint yet" if saved is None else f"Newest checkpoint: step {saved:,}")
    if left is not None:
        lines.append(f"Time left: about {_duration(left)}")
    return Status(path, figures, [*lines, *(_account(goodput) if goodput else ())])


def _account(goodput: Goodput) -> list[str | DisplayTable]:
    wall = goodput.wall_seconds
    rows = [
        (kind, _duration(seconds), f"{seconds / wall:.1%}", KINDS[kind])
        for kind, seconds in goodput.seconds.items()
        if seconds >= wall / 2000
    ]
    summary = f"Goodput: {goodput.share:.0%} of {_duration(wall)}, over {plural(goodput.attempts, 'attempt')}"
    return [summary, DisplayTable(("time for", "took", "share", "which is"), rows)]


@dataclass(frozen=True)
class _Progress:
    """Of one trial."""

    trial: Trial
    run: RunResult
    record: Record
    state: str
    start: int
    """The step of its trunk, if it is a branch."""
    step: int
    steps: int
    cooldown_steps: int
    seconds: float


def _progress(trial: Trial, start: int, steps: int) -> _Progress:
    run = RunResult(trial.path, trial)
    run.steps = steps  # Its config is then never read.
    assert run.record
    record, state = run.record, "failed" if run.record.status in FAILURES else run.record.status
    if state == "started":
        state = "running" if lock.is_alive(trial.claim_folder) else "waiting"
    seconds = record.seconds
    if state == "running" and record.time:
        seconds += max(0, time.time() - record.time)
    elif not record.time and run.last_rows:  # Its worker kept no account of time.
        seconds = max(row.get("seconds") or 0 for row in run.last_rows)
    step = max(start, run.reached, record.step or 0)
    return _Progress(trial, run, record, state, start, step, steps, _cooldown_steps(trial, record), seconds)


def _cooldown_steps(trial: Trial, record: Record) -> int:
    """Those of the cooldowns that gave a score, and of any that is under way or failed."""
    steps = sum(score.cooldown for score in record.scores)
    if record.status != "done" and record.rung is None:
        for folder in trial.cooldown(0).parent.glob("[0-9]*"):
            if not record.score_at(int(folder.name)) and (rows := read_last_metrics(folder)):
                steps += max(0, rows[-1]["step"] - int(folder.name))
    return steps


def _sweep_status(folder: SweepFolder) -> Status:
    goal, spans = folder.goal() or Goal(), folder.spans()
    trials = [_progress(x, spans[x.variant].start, spans[x.variant].stop) for x in folder.trials()]
    among = {state: [trial for trial in trials if trial.state == state] for state in STATES}
    trained = sum(trial.step - trial.start + trial.cooldown_steps for trial in trials)
    in_full = sum(trial.steps - trial.start for trial in trials)
    device_seconds = sum(trial.seconds * trial.record.devices for trial in trials)
    to_come = _steps_to_come([*among["waiting"], *among["running"]], len(spans) if goal.prune else 0)
    left = None
    if among["running"] and trained:
        spent = sum(trial.seconds for trial in trials)
        if not any(x.record.seconds if x.state == "running" else x.seconds for x in trials):
            # So far, that is mostly the first compilation.
            spent = sum(max((row.get("seconds") or 0 for row in x.run.last_rows), default=0) for x in trials)
        pace = spent / trained
        left = pace * max(sum(to_come) / len(among["running"]), *to_come)
    state = "running" if among["running"] else "waiting" if among["waiting"] else "done"
    if len(among["failed"]) == len(trials):
        state = "failed"

    confirming = SweepFolder(folder.path / CONFIRMATION)
    confirmation = _sweep_status(confirming) if confirming.exists() else None
    cost = f"{trained:,} steps"
    if goal.prune or among["pruned"]:
        cost += f" with cooldowns, {trained / in_full:.0%} of the full search's {in_full:,}"
    else:
        cost += f" of {in_full:,}"
    counts = ", ".join(f"{len(among[state])} {state}" for state in STATES)
    parts: list[str | DisplayTable] = [
        f"{folder.path}: {plural(len(trials), 'trial')}: {counts}",
        f"Cost so far: {cost}; {_duration(device_seconds)} of device time",
    ]
    if left is not None:
        parts.append(f"Time left: about {_duration(left)}, on {plural(len(among['running']), 'worker')}")
    elif state == "waiting":
        parts.append(f"No worker is on it. About {round(sum(to_come)):,} steps are left.")
    leaders = _leaders(trials, goal)
    if leaders:
        rows = [
            (leader["name"], f"{leader['value']:.5g}", leader["seeds"], _when(leader)) for leader in leaders
        ]
        parts.append(DisplayTable(("leaders", goal.metric, "seeds", "at"), rows))
    running, failed = among["running"], among["failed"]
    parts += _listing(("running", "step"), [(x.trial, f"{x.step:,} of {x.steps:,}") for x in running])
    parts += _listing(("failed", "how"), [(x.trial, x.run.failure) for x in failed])

    if any(HIDDEN in (x.run.failure or "") for x in failed):
        parts.append("A message may hold secrets, so it went only to its worker's standard error.")

    if confirmation:
        trained += confirmation["steps_trained"]
        in_full += confirmation["steps_in_full"]
        device_seconds += confirmation["device_seconds"]
        parts += ["", *confirmation.parts]
        if state == "done":
            state, left = confirmation["state"], confirmation["seconds_left"]
    figures = {
        "kind": "sweep",
        "state": state,
        "trials": {state: len(among[state]) for state in STATES},
        "steps_trained": trained,
        "steps_in_full": in_full,
        "device_seconds": device_seconds,
        "seconds_left": left,
        "metric": goal.metric,
        "leaders": leaders,
        "running": [{"name": x.trial.variant, "seed": x.trial.seed, "step": x.step} for x in running],
        "failed": [{"name": x.trial.variant, "seed": x.trial.seed, "error": x.run.failure} for x in failed],
        "confirmation": confirmation and confirmation.to_dict(),
    }
    return Status(folder.path, figures, parts)


def _steps_to_come(unfinished: list[_Progress], variants: int) -> list[float]:
    """What each trial is expected to train yet, if the sweep prunes so many `variants`."""
    fields = pruning.fields(variants)
    at_hand = min((len(trial.record.scores) for trial in unfinished), default=0)
    expected = []
    for trial in unfinished:
        rungs = pruning.rungs_of(trial.start, trial.steps)[: len(fields) - 1]
        step, total = trial.step, 0.0
        for place, rung in enumerate([*rungs, pruning.Rung(trial.steps, 0)]):
            if rung.step >= step and not trial.record.score_at(rung.step):
                chance = fields[place] / fields[min(at_hand, place)] if rungs else 1
                total, step = total + chance * (rung.step - step + rung.cooldown), rung.step
        expected.append(total)
    return expected


def _leaders(trials: list[_Progress], goal: Goal) -> list[dict[str, Any]]:
    """Those that finished, and then those that have come furthest among the rungs."""
    groups: dict[str, VariantResults] = {}
    out = {trial.trial.variant for trial in trials if trial.state in ("pruned", "failed")}
    for trial in trials:
        if (name := trial.trial.variant) not in out:
            groups.setdefault(name, VariantResults(name)).runs[trial.trial.seed] = trial.run
    higher = goal.higher_is_better or any(x.higher_is_better for trial in trials for x in trial.record.scores)
    higher = higher or rises(goal.metric, TaskMetric(goal.metric, [trial.run for trial in trials]))
    leaders: list[dict[str, Any]] = []
    for name, group in groups.items():
        finals = [x for run in group.runs.values() if (x := run.final(goal.metric)) is not None]
        rungs, score = group.standing()
        if finals and not any(map(math.isnan, finals)):
            leaders.append(
                {"name": name, "value": statistics.fmean(finals), "seeds": len(finals), "rung": None}
            )
        elif rungs:
            leaders.append({"name": name, "value": score, "seeds": len(group.runs), "rung": rungs})
    leaders.sort(key=lambda leader: (-(leader["rung"] or math.inf), leader["value"] * (-1 if higher else 1)))
    return leaders[:LEADERS]


def _when(leader: dict[str, Any]) -> str:
    return f"rung {leader['rung']}" if leader["rung"] else "the end"


def _listing(columns: tuple[str, str], rows: list[tuple[Any, Any]]) -> list[DisplayTable]:
    if len(rows) > MOST_LISTED:
        rows = [*rows[:MOST_LISTED], (f"… and {len(rows) - MOST_LISTED} more", None)]
    return [DisplayTable(columns, rows)] if rows else []


def _duration(seconds: float) -> str:
    if seconds < 180:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"
