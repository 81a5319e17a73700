"""One worker's share of a sweep: it claims trials that no other has, trains them, and records how they did.

Workers agree through the trials' status files alone, which change only under a trial's claim. In a job of
several ranks, every rank makes the same calls, and rank 0 reads and writes for all.
"""

import contextlib
import math
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import jax

from treadle.errors import (
    Diverged,
    InputError,
    Interrupted,
    Lost,
    Preempted,
    Pruned,
    TreadleError,
    out_of_memory,
    suggest,
)
from treadle.experiments.ablation import pruning
from treadle.experiments.ablation.bases import Bases
from treadle.experiments.ablation.comparison import rises
from treadle.experiments.ablation.folder import FAILURES, UNFINISHED, Goal, Trial
from treadle.experiments.ablation.items import TaskMetric
from treadle.experiments.ablation.pruning import Rung, Score
from treadle.experiments.ablation.results import RunResult
from treadle.parallel.cluster import group
from treadle.research.config.run import Config
from treadle.research.loop import report
from treadle.research.loop.callback import Callback
from treadle.research.loop.changes import continued
from treadle.research.loop.trainer import Trainer
from treadle.research.loop.trunk import Trunk, forked, open_trunk
from treadle.research.runs import lock
from treadle.storage import remove_tree
from treadle.terminal import plural, say, warn

STOPPED = "Stopped by a signal. Repeat the sweep to go on."
PAUSE = 1.0
"""Seconds between two looks at the trials that other workers have."""


class Signals(Callback):
    """While entered, SIGTERM between one trial's training and the next stops the sweep, with nothing to save.

    A process alone stops at once. Ranks must stop together, so they do at the next `check` or step.
    """

    def __enter__(self) -> "Signals":
        self._caught, self._is_main = False, threading.current_thread() is threading.main_thread()
        if self._is_main:
            self._previous = signal.signal(signal.SIGTERM, self._catch)
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if self._is_main:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if self._previous is None else self._previous)
        if kind and self._caught and group.size() == 1:
            raise Preempted(STOPPED) from None

    def explains(self, error: BaseException | None) -> bool:
        """Whether a signal is behind `error`. JAX wraps what a handler raises in the midst of a trace."""
        while error and not isinstance(error, KeyboardInterrupt):
            error = error.__cause__ or error.__context__
        return self._caught or error is not None

    def check(self) -> None:
        if any(group.gather(self._caught)):
            raise Preempted(STOPPED)

    def on_start(self, trainer: Trainer) -> None:
        if self._caught:  # The trainer's own handler is in place by now.
            signal.raise_signal(signal.SIGTERM)

    def _catch(self, *_: Any) -> None:
        self._caught = True
        if group.size() == 1:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm and the parent process may each send one.
            raise _Stop


class _Stop(KeyboardInterrupt):
    """It passes through any `except Exception` that the signal lands in."""


@dataclass
class Worker:
    configs: dict[str, Config]
    trunks: dict[str, Trunk]
    bases: Bases
    callbacks: list[Callback]
    goal: Goal
    signals: Signals
    waits: bool
    """Whether to stay until other workers' trials have ended too, and take over those of any that dies."""
    _claim: lock.Claim | None = field(default=None, init=False)
    _step: int = field(default=0, init=False)

    def run(self, trials: list[Trial]) -> None:
        for number in range(len(pruning.SHARES) if self.goal.prune else 0):
            if len({trial.variant for trial in trials}) > pruning.FINALISTS:
                self._take_all(trials, number)
                trials = self._halve(trials, number)
        self._take_all(trials, None)

    def _rung(self, name: str, number: int) -> Rung:
        start = self.trunks[name].step if self.trunks else 0
        return pruning.rungs_of(start, self.configs[name].steps)[number]

    def _halve(self, trials: list[Trial], number: int) -> list[Trial]:
        """Marks the worse half as pruned, and returns the others."""

        def decide() -> list[str]:
            scores: dict[str, list[Score | None]] = {}
            for trial in trials:
                record, rung = trial.read(), self._rung(trial.variant, number)
                passed = Score(rung.step, 0, None) if record.status == "done" else None
                scores.setdefault(trial.variant, []).append(record.score_at(rung.step) or passed)
            pasts = {name: pruning.past_of(self.configs[name], self._rung(name, number)) for name in scores}
            return pruning.survivors(scores, pasts)

        names = set(group.once(decide))
        say(f"Rung {number + 1}: {len(names)} of {len({trial.variant for trial in trials})} variants go on.")
        losers = [trial for trial in trials if trial.variant not in names]
        mark = partial(self._record, status="pruned", rung=number + 1)
        self._for_each(losers, lambda trial: trial.status in UNFINISHED, mark)
        return [trial for trial in trials if trial.variant in names]

    def _take_all(self, trials: list[Trial], number: int | None) -> None:
        """Trains these trials to the rung of that `number`, or else to their ends."""

        def rung_of(trial: Trial) -> Rung | None:
            return None if number is None else self._rung(trial.variant, number)

        def is_due(trial: Trial) -> bool:
            record, rung = trial.read(), rung_of(trial)
            # With more variants or seeds than before, a rung may let one go on that it had pruned.
            may_go_on = record.status in UNFINISHED or (self.goal.prune and record.rung is not None)
            return may_go_on and not (rung and record.score_at(rung.step))

        self._for_each(trials, is_due, lambda trial: self._train(trial, rung_of(trial)))

    def _for_each(
        self, trials: list[Trial], is_due: Callable[[Trial], bool], work: Callable[[Trial], None]
    ) -> None:
        """Does `work` on each trial that `is_due` and that no other worker has, under its claim."""

        def take(trial: Trial) -> bool:
            if is_due(trial):
                # A worker that looks again and again finds out on the way whether a holder lives.
                self._claim = trial.claim(wait=not self.waits and trial.status == "started")
            return bool(self._claim) and is_due(trial)

        def order(among: list[Trial]) -> list[int]:
            """Seed by seed, so that a sweep can be compared before it is whole."""
            due = [index for index, trial in enumerate(among) if is_due(trial)]
            due.sort(key=lambda index: among[index].seed)
            # The tasks of a Slurm array start at different trials, so that they do not all ask for one lock.
            task = os.environ.get("SLURM_ARRAY_TASK_ID", "")
            first = int(task) % len(due) if task.isdecimal() and due else 0
            # One that was started goes last: another worker has it, or it took its whole process down.
            return sorted(due[first:] + due[:first], key=lambda index: among[index].status == "started")

        said = False
        while trials := [trials[index] for index in group.once(partial(order, trials))]:
            took = False
            for trial in trials:
                self.signals.check()
                try:
                    if group.once(partial(take, trial)):
                        took = True
                        work(trial)
                finally:
                    claim, self._claim = self._claim, None
                    if claim:
                        claim.release()
            if not took and not self.waits:
                return
            if not took:
                if not said:
                    say(f"Waiting for {plural(len(trials), 'trial')} that other workers have.")
                said = True
                time.sleep(PAUSE)

    def _record(self, trial: Trial, status: str, error: str | None = None, **more: Any) -> None:
        if self._claim and self._claim.lease:
            self._claim.lease.confirm()  # If this worker stalled, the status is another's now.
            trial.record(status, error, **more)

    def _train(self, trial: Trial, rung: Rung | None) -> None:
        began, label = time.monotonic(), report.TRIAL.set(str(trial))
        self._step = 0

        def end(status: str, error: str | None = None, **more: Any) -> None:
            spent = time.monotonic() - began
            self._record(trial, status, error, step=self._step, seconds=spent, **more)

        try:
            self._record(trial, "started", devices=jax.device_count())
            self._advance(trial, rung)
            score = self._cool_down(trial, rung) if rung else None
        except Pruned as reason:
            end("pruned", str(reason) or None)
            say(f"{trial} was pruned at step {self._step:,}{f': {reason}' if str(reason) else '.'}")
        except Diverged as error:
            end("diverged", str(error))
            warn(f"{trial}: {error}")
        except Lost:  # The trial is another worker's now, and so is its status.
            raise
        except (Preempted, KeyboardInterrupt, InputError):  # None of these says anything about the variant.
            end("waiting")
            raise
        except Exception as error:
            if self.signals.explains(error):
                end("waiting")
                raise Interrupted(STOPPED) from None
            cause = str(error) if isinstance(error, TreadleError) else f"{type(error).__name__}: {error}"
            details = f"{cause}\n\n{traceback.format_exc()}"
            if group.size() > 1 and _may_be_a_lost_rank(error):
                if self._claim:
                    trial.record_death(details)
                raise
            end("crashed", details)
            if group.size() > 1:  # The other ranks may be waiting in a collective, so the job must end.
                raise
            traceback.print_exc()  # The sweep stores neither its message nor its lines of code.
            warn(f"{trial} crashed: {cause.splitlines()[0]}")
        else:
            end("waiting" if score else "done", score=score)
            if group.rank() == 0:
                self._tell(trial, score)
                if score:  # Its config.json still gives those weights.
                    remove_tree(trial.cooldown(score.step) / "checkpoints")
        finally:
            report.TRIAL.reset(label)

    def _advance(self, trial: Trial, rung: Rung | None) -> None:
        config, trunk, seed = (
            self.configs[trial.variant],
            self.trunks.get(trial.variant),
            {"seed": trial.seed},
        )
        base = self.bases.kept(config)
        config = continued(config, trunk.step, seed) if trunk else config.override(seed)
        with forked(trunk, config, trial.path) if trunk else contextlib.nullcontext():
            trainer = Trainer(config, trial.path, callbacks=[self.signals, *self.callbacks], _base=base)
        with trainer:
            try:
                trainer.train(max(0, rung.step - trainer.step) if rung else None)
            finally:
                self._step = trainer.step

    def _cool_down(self, trial: Trial, rung: Rung) -> Score:
        if self._step > rung.step:
            return Score(rung.step, 0, None)
        out, metric = trial.cooldown(rung.step), self.goal.metric
        # With a `copy`, the branch is made without a word.
        trunk = replace(open_trunk(trial.path / "checkpoints" / str(rung.step), out), copy=trial.path)
        config = trunk.continued(pruning.cooldown_changes(trunk.config, rung, metric))
        base = self.bases.kept(self.configs[trial.variant])
        with forked(trunk, config, out):
            trainer = Trainer(config, out, callbacks=[self.signals, *self.callbacks], _base=base)
        with trainer:
            trainer.train()

        def read() -> dict[str, Any]:
            run = RunResult(out)
            if (value := run.final(metric)) is None:
                logged = sorted({name for row in run.rows if row["step"] == config.steps for name in row})
                raise InputError(
                    f"{trial} has not logged {metric}, the sweep's metric. Name another with --metric. "
                    f"{suggest(metric, logged)}"
                )
            if math.isnan(value):
                raise Diverged(f"Its cooldown from step {rung.step:,} ended with no finite {metric}.")
            higher = self.goal.higher_is_better or rises(metric, TaskMetric(metric, [run]))
            return asdict(Score(rung.step, rung.cooldown, value, higher))

        return Score(**group.once(read))

    def _tell(self, trial: Trial, score: Score | None) -> None:
        metric = self.goal.metric
        if score and score.value is not None:
            say(f"{trial}: {metric} {score.value:.4f}, cooled down from step {score.step:,}")
        elif not score and (value := RunResult(trial.path).final(metric)) is not None:
            say(f"{trial}: {metric} {value:.4f}")


def _may_be_a_lost_rank(error: Exception) -> bool:
    """When one rank is killed, the others fail in a collective, at a barrier or in a save."""
    return isinstance(error, jax.errors.JaxRuntimeError | TreadleError) and not out_of_memory(error)


def tell_of_earlier(trials: list[Trial], goal: Goal) -> int:
    """Says which trials the sweep will leave as they are. Returns the number of the others."""
    records = [trial.read() for trial in trials]
    if failed := sum(record.status in FAILURES for record in records):
        say(f"{failed} trial(s) failed earlier. To run them again, add --retry (in Python, retry=True).")
    if not goal.prune and (pruned := sum(record.rung is not None for record in records)):
        say(f"{pruned} trial(s) were pruned earlier. To train them to the end, add --retry.")
    return sum(record.status in UNFINISHED for record in records)
