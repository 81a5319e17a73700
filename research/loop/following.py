"""A job beside a run, which scores each of its checkpoints. It writes only in the run's folder of tasks."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any

from treadle.errors import Held, InputError, TreadleError
from treadle.parallel.cluster import group
from treadle.research.evaluation import results
from treadle.research.evaluation.results import Result
from treadle.research.evaluation.suite import Suite, keep
from treadle.research.loop.sinks import start_wandb
from treadle.research.loop.tasks import is_scored
from treadle.research.runs import lock
from treadle.research.runs.folder import RunFolder, writing
from treadle.research.runs.index import lasting_steps
from treadle.research.runs.metrics import TASKS, MetricsWriter
from treadle.research.runs.source import Run
from treadle.storage import Location
from treadle.terminal import say, warn

if TYPE_CHECKING:
    pass

POLL = 2.0  # Seconds.


def wait_for_checkpoint(run: Location, patience: float, after: int = 0) -> bool:
    """Waits for one later than `after`, until the run has shown no sign of life for `patience` seconds."""
    seen, deadline, said = _pulse(run), monotonic() + patience, False
    while max(lasting_steps(run), default=0) <= after:
        if (now := _pulse(run)) != seen:
            seen, deadline = now, monotonic() + patience
        if monotonic() >= deadline:
            return False
        if not said:
            say(f"Waiting for {'the next' if after else 'a'} checkpoint of {run}.")
            said = True
        sleep(POLL)
    return True


def follow(
    run: Location, suite: Suite, score: Callable[[Run], list[Result]], patience: float
) -> Iterator[tuple[int, list[Result]]]:
    """Each checkpoint's step and results, oldest first, up to the run's last.

    `score` is given each checkpoint. What was scored before is only read.
    """
    folder, done = run / TASKS, 0
    with contextlib.ExitStack() as held:
        group.once(partial(_claim, folder, held))
        group.once(partial(_refuse_other_settings, folder, suite))
        metrics = MetricsWriter(folder, 2**31)  # No row is dropped.
        held.callback(metrics.close)
        boards = _wandb(run, held) if group.rank() == 0 else []
        config = group.once(partial(_config, run))
        while done < config["steps"]:
            if not group.once(partial(wait_for_checkpoint, run, patience, done)):
                say(f"{run} is idle, with no checkpoint after step {done:,} of {config['steps']:,}.")
                return
            before, config = config, group.once(partial(_config, run))
            done = step = group.once(partial(_next_step, run, _standing(done, before, config), suite))
            if group.once(partial(is_scored, folder, step, suite)):
                stored = (results.read(folder / str(step), outline.name) for outline in suite.outlines)
                yield step, [result for result in stored if result]
                continue
            try:
                scored = score(Run(str(run), run, step))
            except TreadleError as error:
                if step == config["steps"]:
                    raise
                warn(f"Step {step:,} is not scored. {error}")
                continue
            before, config = config, group.once(partial(_config, run))
            if (done := _standing(step, before, config)) == step:
                row = {"step": step} | results.row_of(scored)
                metrics.write(row)
                lock.check(folder)
                lock.flush(folder)
                for board in boards:
                    board.log(row)
                keep(scored, folder / str(step))
                yield step, scored


def _standing(step: int, before: dict[str, Any], now: dict[str, Any]) -> int:
    """The latest step up to `step` that no rewind has undone between two readings of the run's config."""
    new = now.get("rewinds", [])[len(before.get("rewinds", [])) :]
    return min([step, *(first - 1 for first, _ in new)])


def _config(run: Location) -> dict[str, Any]:
    return RunFolder(run).stored_config() or {}


def _pulse(run: Location) -> bytes:
    """A job that trains the run keeps changing this."""
    try:
        return (run / lock.NAME).read_bytes()
    except OSError:
        return b""


def _claim(folder: Location, held: contextlib.ExitStack) -> None:
    with writing(folder):
        folder.mkdir(exist_ok=True)
        try:
            held.callback(lock.take(folder).release)
        except Held:
            raise InputError(
                f"Another job is following {folder.parent}. Stop it, or let it finish."
            ) from None


def _refuse_other_settings(folder: Location, suite: Suite) -> None:
    """Its scores would join one curve with those, and replace their items."""
    steps = sorted(
        (entry for entry in folder.iterdir() if entry.name.isdecimal()), key=lambda entry: -int(entry.name)
    )
    for new in suite.outlines:
        old = next(filter(None, (results.read(step, new.name) for step in steps)), None)
        if old and not old.is_like(new):
            raise InputError(
                f"{folder.parent} has scores for {new.name} on other items or settings ({len(old.items):,} "
                f"items, {old.shots} shots, {'a' if old.chat else 'no'} chat template). Use the same, or "
                "score a checkpoint without --follow."
            )


def _next_step(run: Location, done: int, suite: Suite) -> int:
    """It warns of periodic checkpoints that were removed before their turn."""
    step = min((saved for saved in lasting_steps(run) if saved > done), default=done + 1)
    every = _config(run).get("checkpoint", {}).get("every")
    periodic = range((done // every + 1) * every, step, every) if every and done else ()
    if missed := [earlier for earlier in periodic if not is_scored(run / TASKS, earlier, suite)]:
        which = f"step {missed[0]:,}" if len(missed) == 1 else f"steps {missed[0]:,} to {missed[-1]:,}"
        warn(f"The run no longer has the checkpoint of {which}. To score every one, raise checkpoint.keep.")
    return step


def _wandb(run: Location, held: contextlib.ExitStack) -> list[Any]:
    """A W&B run of its own beside the training's, which takes one writer."""
    config = _config(run)
    if not config.get("wandb"):
        return []
    try:
        started = start_wandb(config["wandb"], run, config, TASKS)
    except (ImportError, TreadleError) as error:
        warn(f"The scores do not go to Weights & Biases. {error}")
        return []
    held.callback(started.finish)
    return [started]
