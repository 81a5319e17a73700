"""The training loop."""

import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

from treadle import imports
from treadle.data.feed import DALI
from treadle.data.sampling.batches import Halted
from treadle.errors import InputError, Interrupted, Preempted, Pruned
from treadle.parallel.cluster import group
from treadle.parallel.cluster.signals import Abandoned, StopRequest
from treadle.parallel.compiled.audit import memory_advice
from treadle.research.config.run import Config
from treadle.research.loop import identity, resume
from treadle.research.loop.actions import Action, Review, Samples, Save, Validation
from treadle.research.loop.callback import Callback
from treadle.research.loop.inspection import Inspectable
from treadle.research.loop.integrity import Integrity
from treadle.research.loop.metrics import Metrics
from treadle.research.loop.opening import open_run
from treadle.research.loop.rewind import Rewound
from treadle.research.loop.sinks import standard_callbacks
from treadle.research.loop.stragglers import Stragglers
from treadle.research.loop.tasks import Tasks, check_new_tasks
from treadle.research.loop.writes import Writes
from treadle.research.objectives.objective import Batch
from treadle.research.runs.folder import RunFolder
from treadle.research.training.program import State


class Trainer(Inspectable):
    """Trains `config` in the folder `out`, going on from its newest checkpoint if it has one.

    With `extend`, `config.steps` may exceed the run's: the warm-up stays, and the rest of the schedule is
    the longer run's. With `accept_changes`, the run goes on though its code was edited, and records that.
    In a job of several ranks, every rank makes the same calls.
    """

    _resources: ExitStack | None
    _needs_restore: bool

    def __init__(
        self,
        config: Config,
        out: str | os.PathLike[str],
        *,
        callbacks: Iterable[Callback] = (),
        extend: bool = False,
        accept_changes: bool = False,
        _base: str | None = None,
    ):
        self._asked, self._extend = config.override({}), extend
        self._accept, self._base = accept_changes, _base
        self.callbacks = [*callbacks, *standard_callbacks(self._asked)]
        self.path = RunFolder(out).path
        self.metrics = Metrics(self.path)
        check_new_tasks(self._asked, self.path)
        imports.expect(
            "tensorboardX", "orbax.checkpoint", *([] if self._asked.data.feed == "numpy" else [DALI])
        )
        self._open()

    def train(self, steps: int | None = None) -> Metrics:
        """Takes `steps` more steps, or all that are left, and saves. A signal saves and raises Preempted.

        A rewind does not move the step to stop at. After any other exception, the next call goes on from the
        newest checkpoint.
        """
        if not self._resources:
            raise InputError(f"This Trainer is closed. Make a new one on {self.path} to go on.")
        self._keep_writes()
        if not self._needs_restore and group.once(self._is_edited):
            self._needs_restore = True
        self._recover()
        end = self.config.steps if steps is None else min(self.step + steps, self.config.steps)
        group.agree({"the step to stop at": end})
        if self.attempt.is_newly_grown(self.step) and self._owed():  # It is owed to the model before.
            self._reopen(grow=False)
        while True:
            self._train_to(min(end, self.attempt.steps.stop))
            if not (self._needs_restore or self.step == self.attempt.steps.stop < self.config.steps):
                return self.metrics
            if not self._needs_restore:
                self._keep_writes()
            self._reopen()  # It was rewound, or is to grow.

    def evaluate(self, batches: int | None = None) -> dict[str, float]:
        """The objective's loss and metrics on each validation set: all of it, or its first `batches`.

        With `optim.ema` they are the average's, and `eval_loss_raw` is the loss of the weights in training.
        """
        return self._validation.scores(self, batches)

    def log(self, row: dict[str, Any]) -> None:
        """Gives a row of metrics to the callbacks, and then stores it."""
        try:
            for callback in self.callbacks:
                callback.on_log(self, row)
        except Pruned:  # The row is its reason.
            self.attempt.metrics.write(row)
            raise
        self.attempt.metrics.write(row)

    def close(self) -> None:
        """Saves what was written into `state`, and gives up the folder. The weights can still be read."""
        try:
            if self._resources:
                self._keep_writes()
        finally:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if kind and group.size() > 1:  # The other ranks may not come to a save.
            self._release()
        self.close()

    def _release(self) -> None:
        resources, self._resources = self._resources, None
        if resources:
            resources.close()

    def _open(self, *, grow: bool = True) -> None:
        folder = RunFolder(self.path)
        folder.on_takeover = self.close
        self.state: State = {}  # Frees the devices' memory before a restore.
        self._writes, self._lm = Writes({}), None
        with ExitStack() as resources:
            self.attempt, self.step, self.state = open_run(
                self._asked,
                folder,
                resources,
                extend=self._extend,
                accept=self._accept,
                base=self._base,
                grow=grow,
            )
            self.program, self.corpus = self.attempt.program, self.attempt.corpus
            self.config, self.tokenizer = self.attempt.config, self.corpus.tokenizer
            with self.attempt.timesheet.doing("starting"):
                integrity = Integrity(self.attempt)
                self._review, self._validation = Review(self, integrity), Validation(self)
                self._save = Save(self, self._review, self._validation, integrity)
                # In this order, a failed evaluation loses nothing.
                self._actions: list[Action] = [integrity, self._save, self._validation]
                self._actions += [Samples(self), Tasks(self), Stragglers(self, self._review.meter)]
            self._first_step, self._needs_restore = self.step + 1, False
            self.mark_saved()
            self._resources = resources.pop_all()

    def mark_saved(self) -> None:
        """Any other array in `state` is from now on the user's, until the next step."""
        self._writes = Writes(self.state)

    def _keep_writes(self) -> None:
        if not self._writes.found_in(self.state):
            return
        written, self.state = self.state, self._writes.before
        if self._needs_restore:
            raise InputError(
                "trainer.state was written to after an error, when the run must go back to its checkpoint. "
                "The write is undone. Call trainer.train(0), and then write it again."
            )
        self.state = self._writes.checked(written, self.attempt, self.step)
        self._save.again(self)

    def _is_edited(self) -> bool:
        """In a notebook, a cell may have run again since the run was opened."""
        folder = RunFolder(self.path)
        if not identity.edits(self.attempt.identity, {"code": identity.code_of(self.config)}):
            return False
        resume.identity_from_now(folder, self.config, accept=self._accept, base=self._base)  # It may refuse.
        return True

    def _recover(self) -> None:
        if self._needs_restore:
            self._reopen()

    def _reopen(self, *, grow: bool = True) -> None:
        self._release()
        self._open(grow=grow)

    def _owed(self) -> list[Action]:
        return [action for action in self._actions if not action.done(self.step)]

    def _train_to(self, end: int) -> None:
        owed = [] if self.attempt.is_newly_grown(self.step) else self._owed()
        if self.step >= end and not owed:
            return
        with ExitStack() as running:
            running.enter_context(self.attempt.timesheet.doing("starting"))
            self.stop = running.enter_context(StopRequest())
            running.enter_context(self.attempt.watchdog)
            sizes = (self.path / "config.json", self.program.microbatches)
            running.enter_context(memory_advice(*sizes, lambda: self.program.latest_step))
            feed = None
            if self.step < end:
                feed = running.enter_context(
                    self.attempt.supply.feed(self.step, lambda: self.state["weights"])
                )
            for callback in self.callbacks:
                callback.on_start(self)
                running.callback(callback.on_end, self)
            self._keep_writes()
            # An exception can leave the state used up, or a step unlogged or unsaved.
            self._needs_restore = True
            try:
                self._run(owed)
                if feed is not None:
                    try:
                        batch = next(feed)
                        with self.attempt.timesheet.doing("training"):
                            self._loop(batch, feed, end)
                    except Halted as error:
                        raise Halted(f"{error} {self._rescue()}") from None
                with self.attempt.timesheet.doing("saving"):
                    self.attempt.checkpoints.wait()
                self._needs_restore = False
            except Abandoned:
                self._rescue()
            except Halted:
                if group.rank() == 0:
                    RunFolder(self.path).amend({identity.HALTED: True}, "facts.json")
                raise
            except Rewound as rewound:
                self._asked = replace(self._asked, rewinds=rewound.rewinds)
                self.step = self.attempt.checkpoints.newest or 0
            finally:
                if self._needs_restore:
                    self.mark_saved()
        if self.stop.signal:  # Even one that came during the last save: the caller may have more work queued.
            kind = Interrupted if self.stop.signal == signal.SIGINT else Preempted
            raise kind(f"Stopped by a signal, and saved step {self.step:,}. Train again to go on.")

    def _run(self, actions: list[Action]) -> None:
        for action in actions:
            with self.attempt.timesheet.doing(action.activity):
                action.run(self)

    def _loop(self, batch: Batch, feed: Iterator[Batch], end: int) -> None:
        meter = self._review.meter
        self._compile(batch)
        while True:
            with meter.waiting_for("devices"):
                self.state, results = self.program.step(self.state, batch, self.step)
                self.step += 1
                meter.add(self.step, results)
            self.attempt.watchdog.beat()
            if self.step == self._first_step:
                self.attempt.check_network(self.state)
            for callback in self.callbacks:
                callback.on_step(self)
            last = self.stop.reached(self.step) or self.step == end
            due = [action for action in self._actions if action.due(self.step, last=last)]
            if due or self._review.due(self.step, last=last):
                self._run([self._review, *due])
                meter.restart()
            if last:
                return
            with meter.waiting_for("data"):
                batch = next(feed)
            if self.step in self.config.phases:
                self._compile(batch)

    def _compile(self, batch: Batch) -> None:
        """Readies the step for the config that now holds."""
        with self.attempt.timesheet.doing("compiling"), self.attempt.watchdog.patient("compiling"):
            compiled = self.program.at(self.step).compile(batch)
            if self.step < self._first_step:
                self.attempt.record_step(compiled)
        self._review.meter.restart()

    def _rescue(self) -> str:
        """Saves the steps that were taken before the source of batches gave up, and says so."""
        if not self.step:
            return "No step was taken."
        self._review.log_steps(self)
        self._save.now(self)
        self.attempt.checkpoints.wait()
        self._needs_restore = False
        return f"Step {self.step:,} is saved."
