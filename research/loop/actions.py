"""What the trainer does between steps, when it is due: log, save, evaluate and write samples.

Every rank makes the same calls. A new action is a subclass here or in a file of its own, and an entry in the
trainer's list.
"""

import math
import textwrap
from abc import ABC, abstractmethod
from functools import partial
from typing import TYPE_CHECKING, Any

from treadle.errors import Diverged
from treadle.parallel.cluster import group
from treadle.research.loop.meter import Meter
from treadle.research.loop.rewind import USUAL, Rewound, Watch, rewind
from treadle.research.loop.writes import record_write
from treadle.research.model.weights import Weights
from treadle.research.runs.folder import RunFolder
from treadle.storage import write_json
from treadle.terminal import say, warn

if TYPE_CHECKING:
    from treadle.research.loop.trainer import Trainer


class Action(ABC):
    """It is made anew whenever the trainer opens its run."""

    activity = "evaluating"
    """What its time counts as in the run's goodput."""

    @abstractmethod
    def due(self, step: int, *, last: bool) -> bool:
        """Whether to run after `step`. With `last`, the trainer stops there, perhaps before the run's end."""

    def done(self, step: int) -> bool:
        """Asked when a run goes on from `step`. False runs the action now, as a killed job still owed it."""
        return True

    @abstractmethod
    def run(self, trainer: "Trainer") -> None: ...


class Review(Action):
    """Waits for the steps so far, logs them, and stops or rewinds a run that has gone wrong.

    It also runs before any other action, so that none works on weights that are to be given up. Before it
    blames the experiment, it has `integrity` rule out the hardware.
    """

    activity = "training"

    def __init__(self, trainer: "Trainer", integrity: Action) -> None:
        attempt, self._config, self._integrity = trainer.attempt, trainer.config, integrity
        seconds = [value for step, value in trainer.metrics["seconds"].items() if step <= trainer.step]
        peaks = attempt.checkpoints.peaks(trainer.step)
        self._watch = Watch(self._config, peaks.pop(USUAL, None))
        self.meter = Meter(trainer.program, max(seconds, default=0.0), attempt.watchdog.beat, peaks)

    @property
    def memory(self) -> dict[str, float]:
        """What a checkpoint must keep for it."""
        return self.meter.peaks | self._watch.memory

    def due(self, step: int, *, last: bool) -> bool:
        return last or self.meter.logs(step) or step in self._config.phases

    def run(self, trainer: "Trainer") -> None:
        self.log_steps(trainer)
        most, skipped = self._config.max_skips, self.meter.skips_in_a_row
        if skipped >= (min(2, most) if trainer.step == self._config.steps else most):
            self._integrity.run(trainer)
            raise _diverged(trainer, f"{skipped} steps in a row were not finite")

    def log_steps(self, trainer: "Trainer") -> None:
        rows = self.meter.read()
        if spike := self._watch.first_spike(self.meter.losses):
            self._integrity.run(trainer)
            raise Rewound(rewind(spike, self._config, trainer.path, trainer.attempt.checkpoints).rewinds)
        for row in rows:
            trainer.log(row)


class Validation(Action):
    def __init__(self, trainer: "Trainer") -> None:
        self._config, self._attempt, self._metrics = trainer.config, trainer.attempt, trainer.metrics
        self._compiled_for: Any = None

    def due(self, step: int, *, last: bool) -> bool:
        every = self._config.eval.every
        is_time = step == self._config.steps or bool(every and step % every == 0)
        return bool(self._attempt.corpus.validation and step and is_time)

    def done(self, step: int) -> bool:
        return not self.due(step, last=True) or group.once(lambda: step in self._metrics["eval_loss"])

    def run(self, trainer: "Trainer") -> None:
        checkpoints, final = self._attempt.checkpoints, trainer.step == self._config.steps
        if final or not self._is_compiled(trainer.step):
            with self._attempt.timesheet.doing("saving"):
                checkpoints.wait()  # If memory is short, the kernel may kill this process outright.
            self._attempt.watchdog.beat()
        scores = trainer.evaluate(None if final else self._config.eval.batches)
        finite = math.isfinite(scores["eval_loss"])
        if final:
            checkpoints.settle(good=finite)
        trainer.log({"step": trainer.step} | scores)
        if final and not finite:
            raise _diverged(trainer, "the validation loss is not finite")

    def scores(self, trainer: "Trainer", batches: int | None) -> dict[str, float]:
        """As `Trainer.evaluate`."""
        row = self._scores(trainer.step, trainer.program.averaged(trainer.state), batches)
        if row and "average" in trainer.state:
            row["eval_loss_raw"] = self._scores(trainer.step, trainer.state["weights"], batches)["eval_loss"]
        return row

    def _scores(self, step: int, weights: Weights, batches: int | None) -> dict[str, float]:
        attempt, row, losses = self._attempt, dict[str, float](), []
        for name, data in attempt.corpus.validation.items():
            run = partial(attempt.supply.score, step, weights, data)
            if not self._is_compiled(step):
                with attempt.timesheet.doing("compiling"), attempt.watchdog.patient("compiling"):
                    run(limit=1)
                self._compiled_for = self._phase(step)
            score = run(limit=batches, on_batch=attempt.watchdog.beat)
            is_of_text = attempt.corpus.tokenizer and not self._config.objective
            metrics = score.metrics | ({"bits_per_byte": score.bits_per_byte} if is_of_text else {})
            suffix = f"/{name}" if name else ""
            row |= {f"eval_{key}{suffix}": value for key, value in metrics.items()}
            losses.append(metrics["loss"])
        return {"eval_loss": sum(losses) / len(losses)} | row if losses else {}

    def _is_compiled(self, step: int) -> bool:
        return self._compiled_for is self._phase(step)

    def _phase(self, step: int) -> Any:
        return self._config.at(max(step - 1, 0))


class Save(Action):
    """Saves a checkpoint. Weights that may have diverged never displace a good one, nor do corrupted ones."""

    activity = "saving"

    def __init__(self, trainer: "Trainer", review: Review, validation: Validation, integrity: Action) -> None:
        self._attempt, self._review, self._validation = trainer.attempt, review, validation
        self._integrity, self._is_last = integrity, False

    def due(self, step: int, *, last: bool) -> bool:
        self._is_last = last
        return self._attempt.checkpoints.due(step, last=last)

    def run(self, trainer: "Trainer") -> None:
        if self._is_last or not self._review.meter.skips_in_a_row:
            final = trainer.step == trainer.config.steps
            self.now(trainer, provisional=final and self._validation.due(trainer.step, last=True))

    def now(self, trainer: "Trainer", *, provisional: bool = False) -> None:
        self._integrity.run(trainer)
        self._attempt.timesheet.mark_saved(trainer.step)
        state = trainer.state | self._attempt.supply.state
        self._attempt.checkpoints.save(
            trainer.step, state, provisional=provisional, peaks=self._review.memory
        )
        trainer.mark_saved()
        self._attempt.watchdog.beat()

    def again(self, trainer: "Trainer") -> None:
        """Saves a state that the user has written to, as the checkpoint of the step at hand."""
        self._integrity.run(trainer)
        state, step = trainer.state | self._attempt.supply.state, trainer.step
        group.once(lambda: record_write(RunFolder(trainer.path), step))
        self._attempt.checkpoints.replace(step, state, self._review.memory)
        trainer.mark_saved()
        say(f"Saved what was written into the trainer as step {step:,}. The config alone no longer gives it.")


class Samples(Action):
    """Text that the model writes as it trains, for the terminal, RUN/samples and TensorBoard."""

    def __init__(self, trainer: "Trainer") -> None:
        self._config = trainer.config

    def due(self, step: int, *, last: bool) -> bool:
        return bool(self._config.samples and self._config.samples.due(step, self._config.steps))

    def run(self, trainer: "Trainer") -> None:
        lm, step, run, metrics = trainer.lm, trainer.step, trainer.path, trainer.attempt.metrics
        asked = lm.config.samples
        assert asked
        prompts: list[Any] = [
            [{"role": "user", "content": prompt}] if asked.chat else prompt for prompt in asked.prompts
        ]
        try:
            texts = lm.generate(
                prompts, max_tokens=asked.max_tokens, temperature=asked.temperature, seed=lm.config.seed
            )
            if group.rank() > 0:
                return
            pairs = list(zip(asked.prompts, texts, strict=True))
            (run / "samples").mkdir(exist_ok=True)
            samples = [{"prompt": prompt, "completion": text} for prompt, text in pairs]
            write_json(run / "samples" / f"{step}.json", {"step": step, "samples": samples})
        except Exception as error:  # Such as too little memory for the cache. The run is worth more.
            warn(f"There are no samples for step {step:,}, and training goes on. The cause: {error}")
            return
        for number, (prompt, text) in enumerate(pairs):
            whole = f"{prompt}\n{text}" if asked.chat else prompt + text
            say(f"Sample {number} at step {step:,}:\n{textwrap.indent(whole, '  ')}")
            metrics.write_text(step, f"samples/{number}", whole)


def _diverged(trainer: "Trainer", how: str) -> Diverged:
    checkpoints = trainer.attempt.checkpoints
    checkpoints.wait()
    advice = "Nothing was saved. Try a lower optim.lr in a new run."
    if checkpoints.newest:
        advice = (
            f"The checkpoint of step {checkpoints.newest:,} is intact. Try a lower optim.lr in a new run, or "
            "in a `treadle branch`."
        )
    return Diverged(f"Diverged by step {trainer.step:,}: {how}. {advice}")
