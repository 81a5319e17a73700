"""The training loop."""

import math
import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

from treadle import imports
from treadle.data.feed import DALI
from treadle.data.sampling.live import Halted
from treadle.errors import Diverged, InputError, Interrupted, Preempted
from treadle.parallel.cluster import group
from treadle.parallel.cluster.signals import StopRequest
from treadle.parallel.cluster.watchdog import Watchdog
from treadle.parallel.compiled.audit import memory_advice
from treadle.research.config import Config
from treadle.research.inference.language_model import LanguageModel
from treadle.research.inference.live import LiveModel
from treadle.research.loop.benchmarks import Benchmarks
from treadle.research.loop.callback import Callback
from treadle.research.loop.inspection import Inspectable
from treadle.research.loop.meter import Meter
from treadle.research.loop.metrics import Metrics
from treadle.research.loop.opening import open_run
from treadle.research.loop.rewind import USUAL, Rewound, Spike, Watch, rewind
from treadle.research.loop.samples import log_samples
from treadle.research.loop.sinks import standard_callbacks
from treadle.research.objectives.objective import Batch
from treadle.research.runs.folder import RunFolder
from treadle.research.training.program import State


class Trainer(Inspectable):
    """Trains `config` in the folder `out`, going on from its newest checkpoint if it has one.

    With `extend`, `config.steps` may exceed the run's: the warm-up stays, and the rest of the schedule is
    the longer run's. In a job of several ranks, every rank makes the same calls.
    """

    _resources: ExitStack | None
    _has_evaluated: bool
    _torn: bool
    _lm: LanguageModel | None = None

    def __init__(
        self,
        config: Config,
        out: str | os.PathLike[str],
        *,
        callbacks: Iterable[Callback] = (),
        extend: bool = False,
    ):
        self._asked, self._extend = config.override({}), extend
        self.callbacks = [*callbacks, *standard_callbacks(self._asked)]
        self.path = RunFolder(out).path
        self.metrics, self._benchmarks = Metrics(self.path), Benchmarks(self._asked, self.path)
        imports.expect("tensorboardX", *[DALI] * (self._asked.data.feed != "numpy"), "orbax.checkpoint")
        self._open()

    def train(self, steps: int | None = None) -> Metrics:
        """Takes `steps` more steps, or all that are left, and saves. A signal saves and raises Preempted.

        A rewind does not move the step to stop at. After any other exception, the next call goes on from the
        newest checkpoint.
        """
        if not self._resources:
            raise InputError(f"This Trainer is closed. Make a new one on {self.path} to go on.")
        self._recover()
        end = self.config.steps if steps is None else min(self.step + steps, self.config.steps)
        group.agree({"the step to stop at": end})
        self._train_to(end)
        while self._torn:  # It was rewound.
            self._recover()
            self._train_to(end)
        return self.metrics

    def _train_to(self, end: int) -> None:
        # An earlier attempt may have ended between a step's checkpoint and its evaluation.
        unevaluated = self._evaluates() and group.once(lambda: self.step not in self.metrics["eval_loss"])
        unscored = self._benchmarks.owed(self.step)
        if self.step >= end and not (unevaluated or unscored):
            return
        with ExitStack() as running:
            stop = running.enter_context(StopRequest())
            running.enter_context(self._watchdog)
            running.enter_context(memory_advice(self.path / "config.json", self.program.microbatches))
            feed = None
            if self.step < end:
                feed = running.enter_context(self._supply.feed(self.step, lambda: self.state["weights"]))
            for callback in self.callbacks:
                callback.on_start(self)
                running.callback(callback.on_end, self)
            self._torn = True  # An exception can leave the state used up, or a step unlogged or unsaved.
            running.enter_context(suppress(Rewound))
            if unevaluated:
                self._log_evaluation()
            if unscored:
                self._benchmarks.score(self.step, stop, self._log)
            if feed is not None:
                try:
                    self._loop(feed, end, stop)
                except Halted as error:
                    raise Halted(f"{error} {self._rescue()}") from None
            self._attempt.checkpoints.wait()
            self._torn = False
        if stop.signal:  # Even one that came during the last save: the caller may have more work queued.
            kind = Interrupted if stop.signal == signal.SIGINT else Preempted
            raise kind(f"Stopped by a signal, and saved step {self.step:,}. Train again to go on.")

    def evaluate(self, batches: int | None = None) -> dict[str, float]:
        """The objective's loss and metrics on each validation set: all of it, or its first `batches`.

        With `optim.ema` they are the average's, and `eval_loss_raw` is the loss of the weights in training.
        """
        row = self._evaluate(self.program.averaged(self.state), batches)
        if row and "average" in self.state:
            row["eval_loss_raw"] = self._evaluate(self.state["weights"], batches)["eval_loss"]
        return row

    def _evaluate(self, weights: dict[str, Any], batches: int | None) -> dict[str, float]:
        row: dict[str, float] = {}
        losses = []
        for name, data in self.corpus.validation.items():
            run = partial(self._supply.score, self.step, weights, data)
            if not self._has_evaluated:
                with self._watchdog.patient("compiling"):
                    run(limit=1)
                self._has_evaluated = True
            score = run(limit=batches, on_batch=self._watchdog.beat)
            found = score.metrics | ({} if self.config.objective else {"bits_per_byte": score.bits_per_byte})
            row |= {f"eval_{key}{f'/{name}' * bool(name)}": value for key, value in found.items()}
            losses.append(found["loss"])
        return {"eval_loss": sum(losses) / len(losses)} | row if losses else {}

    @property
    def lm(self) -> LanguageModel:
        """Scores and generates with the weights of the step at hand, where they lie. It changes nothing."""
        if self._lm is None:
            parts = (str(self.path), self.program, self.tokenizer, lambda: self.state["weights"])
            self._lm = LiveModel(*parts, self._attempt.hosts, lambda: self._watchdog.patient("inference"))
        return self._lm

    def close(self) -> None:
        """Waits for a save in flight and gives up the folder. The weights can still be read."""
        resources, self._resources = self._resources, None
        if resources:
            resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _recover(self) -> None:
        if self._torn:
            self.close()
            self._open()

    def _open(self) -> None:
        folder = RunFolder(self.path)
        folder.on_takeover = self.close
        self.state: State = {}  # Frees the devices' memory before a restore.
        with ExitStack() as resources:
            self._attempt, self.step, self.state = open_run(
                self._asked, folder, resources, extend=self._extend
            )
            self.program, self.corpus = self._attempt.program, self._attempt.corpus
            self.config, self.tokenizer = self.program.config, self.corpus.tokenizer
            self._watchdog = Watchdog(self.config.cluster)
            self._supply = self._attempt.supply
            self._supply.open(self.state, self.path, self._attempt.metrics, self._watchdog)
            seconds = [value for step, value in self.metrics["seconds"].items() if step <= self.step]
            peaks = self._attempt.checkpoints.peaks(self.step)
            self._watch = Watch(self.config, peaks.pop(USUAL, None))
            self._meter = Meter(self.program, max(seconds, default=0.0), self._watchdog.beat, peaks)
            self._first_step, self._has_evaluated, self._torn = self.step + 1, False, False
            self._benchmarks.open(self._attempt, self.step, lambda: self.state, self._watchdog)
            self._resources = resources.pop_all()

    def _loop(self, feed: Iterator[Batch], end: int, stop: StopRequest) -> None:
        meter, batch = self._meter, next(feed)
        self._compile(batch)
        while True:
            with meter.waiting_for("devices"):
                self.state, results = self.program.step(self.state, batch, self.step)
                self.step += 1
                meter.add(self.step, results)
            self._watchdog.beat()
            if self.step == self._first_step:
                self._attempt.check_network(self.state)
            for callback in self.callbacks:
                callback.on_step(self)
            last = stop.reached(self.step) or self.step == end
            self._after_step(last=last)
            if self._benchmarks.due(self.step):
                self._benchmarks.score(self.step, stop, self._log)
                meter.restart()
            if last:
                return
            with meter.waiting_for("data"):
                batch = next(feed)
            if self.step in self.config.phases:
                self._compile(batch)

    def _compile(self, batch: Batch) -> None:
        """Readies the step for the config that now holds."""
        with self._watchdog.patient("compiling"):
            compiled = self.program.at(self.step).compile(batch)
            if self.step < self._first_step:
                self._attempt.record_step(compiled)
        self._has_evaluated &= self.step not in self.config.phases
        self._meter.restart()

    def _after_step(self, *, last: bool) -> None:
        """Logs, saves and evaluates, where each is due. In that order, a failed evaluation loses nothing."""
        config, meter, checkpoints = self.config, self._meter, self._attempt.checkpoints
        final, saves, evaluates = self.step == config.steps, checkpoints.due(self.step), self._evaluates()
        scores = self._benchmarks.due(self.step)
        samples = config.samples and config.samples.due(self.step, config.steps)
        due = saves or evaluates or scores or samples
        if not (last or due or meter.logs(self.step) or self.step in config.phases):
            return
        self._log_steps()
        if meter.skips_in_a_row >= (min(2, config.max_skips) if final else config.max_skips):
            raise self._diverged(f"{meter.skips_in_a_row} steps in a row were not finite")
        # Weights that give no finite step, or no finite last evaluation, must not displace a good checkpoint.
        if last or (saves and not meter.skips_in_a_row):
            self._save(provisional=final and evaluates)
        if evaluates:
            self._log_evaluation()
        if samples:
            log_samples(self.lm, self.step, self.path, self._attempt.metrics)
        meter.restart()

    def _log_steps(self) -> None:
        rows = self._meter.read()
        if spike := self._watch.first_spike(self._meter.losses):
            self._rewind(spike)
        for row in rows:
            self._log(row)

    def _save(self, *, provisional: bool = False) -> None:
        state, peaks = self.state | self._supply.state, self._meter.peaks | self._watch.memory
        self._attempt.checkpoints.save(self.step, state, provisional=provisional, peaks=peaks)
        self._watchdog.beat()

    def _rescue(self) -> str:
        """Saves the steps that were taken before the source of batches gave up, and says so."""
        if not self.step:
            return "No step was taken."
        self._log_steps()
        self._save()
        self._attempt.checkpoints.wait()
        self._torn = False
        return f"Step {self.step:,} is saved."

    def _evaluates(self) -> bool:
        every, step = self.config.eval.every, self.step
        return bool(
            self.corpus.validation and step and (step == self.config.steps or (every and step % every == 0))
        )

    def _log_evaluation(self) -> None:
        final = self.step == self.config.steps
        if final or not self._has_evaluated:  # If memory is short, the kernel may kill this process outright.
            self._attempt.checkpoints.wait()
            self._watchdog.beat()
        scores = self.evaluate(None if final else self.config.eval.batches)
        finite = math.isfinite(scores["eval_loss"])
        if final:
            self._attempt.checkpoints.settle(good=finite)
        self._log({"step": self.step} | scores)
        if final and not finite:
            raise self._diverged("the validation loss is not finite")

    def _log(self, row: dict[str, Any]) -> None:
        for callback in self.callbacks:
            callback.on_log(self, row)
        self._attempt.metrics.write(row)

    def _rewind(self, spike: Spike) -> None:
        rewinds = rewind(spike, self.config, self.path, self._attempt.checkpoints).rewinds
        self._asked, self.step = replace(self._asked, rewinds=rewinds), self._attempt.checkpoints.newest or 0
        raise Rewound

    def _diverged(self, how: str) -> Diverged:
        self._attempt.checkpoints.wait()
        kept = self._attempt.checkpoints.newest
        saved = f"The checkpoint of step {kept:,} is intact." if kept else "Nothing was saved."
        advice = "Try a lower optim.lr in a new run" + ", or in a `treadle branch`" * bool(kept) + "."
        return Diverged(f"Diverged by step {self.step:,}: {how}. {saved} {advice}")
