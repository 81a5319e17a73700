"""What a run says: what will happen, and its progress."""

import itertools
import logging
import math
import time
from contextvars import ContextVar
from typing import Any

from rich import progress

from treadle.parallel.mesh import network_axes
from treadle.research.config.declared import DeclaredModel
from treadle.research.config.run import Config
from treadle.research.loop.callback import Callback, TrainerView
from treadle.research.objectives.config import leading_metric
from treadle.research.training.optimizer import members
from treadle.research.training.program import Program
from treadle.terminal import console, count, printable, say, warn

TRIAL = ContextVar("trial", default="")
"""The name of the sweep's trial that is running. Only warnings and a long trial's progress are shown."""


def tell(line: str) -> None:
    """Says it, or in a sweep only logs it."""
    (logging.getLogger("treadle").info if TRIAL.get() else say)(line)


def announce(program: Program, epochs: dict[str, float], hosts: list[str]) -> None:
    config, mesh, network = program.config, program.mesh, program.network
    tokens = config.tokens(config.steps)
    passes = ", ".join(
        f"{epoch:.3g} epochs" + (f" of {name or 'the first source'}" if len(epochs) > 1 else "")
        for name, epoch in epochs.items()
    )
    axes = " × ".join(f"{axis}={size}" for axis, size in mesh.shape.items() if size > 1)
    parts = f", {program.microbatches} microbatches" if program.microbatches > 1 else ""
    frozen = network.parameters - sum(weight.size for weight in network.weights.values() if weight.trained)
    of_which = f" ({count(frozen)} frozen)" if frozen else ""
    tell(f"Model    {count(network.parameters)} parameters{of_which}, {config.precision}")
    for line in program.remarks():
        tell(line)
    sizes = (str(size) for step, size in config.batch_sizes.items() if step < config.steps)
    lengths = (length for length, _ in itertools.groupby(str(era.seq_len) for era in config.eras.values()))
    amount = f"× {' → '.join(lengths)} = {count(tokens)} tokens" if _counts_tokens(config) else "rows"
    tell(f"Data     {config.steps:,} steps of {' → '.join(sizes)} {amount}, {passes}")
    tell(f"Devices  {mesh.size} × {mesh.devices.flat[0].device_kind}{f' as {axes}' if axes else ''}{parts}")
    grouped = members(config.optim, program.moments.trained)
    for group in dict.fromkeys(grouped.values()):
        names = [name for name, member_of in grouped.items() if member_of == group]
        families = ", ".join(dict.fromkeys(network.weights[name].family for name in names))
        size = sum(network.weights[name].size for name in names)
        tell(f"Group    {group}, {count(size)} parameters: {families}")
    if config.mesh.stage > 1:
        say(program.schedule.describe())
    if "tensor" in network_axes(mesh, hosts):
        warn("mesh.tensor crosses nodes, so every layer waits for the network. Keep it within a node's GPUs.")
    asked = (
        config.mesh.fsdp * config.mesh.expert * config.mesh.context * config.mesh.tensor * config.mesh.stage
    )
    held = sum(math.prod(weight.sharding.shard_shape(weight.shape)) for weight in network.weights.values())
    if held > 1.5 * network.parameters / asked:
        warn(
            f"Each device stores {held / network.parameters:.0%} of the weights, not {1 / asked:.0%}, "
            "because the mesh does not divide all of them."
        )


def _counts_tokens(config: Config) -> bool:
    return DeclaredModel(config.model).takes_tokens


def announce_extension(config: Config, step: int, earlier_steps: int) -> None:
    """The schedule is now that of the longer run, which may put the next update at quite another rate."""
    schedule, last, following = config.schedule, config.learning_rate(step - 1), config.learning_rate(step)
    say(f"Extending from {earlier_steps:,} to {config.steps:,} steps. The warm-up stays as it was.")
    if step == earlier_steps or schedule.factor(step, earlier_steps) != schedule.factor(step, config.steps):
        speak = say if following == last else warn
        speak(f"The learning rate goes from {last:.3g} at step {step:,} to {following:.3g} at the next.")


class Progress(Callback):
    """A bar on a terminal. Elsewhere, a line now and then."""

    def on_start(self, trainer: TrainerView) -> None:
        self._bar = progress.Progress(
            progress.TextColumn("{task.fields[trial]}", markup=False),
            progress.BarColumn(24),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=console,
            refresh_per_second=2,
            transient=bool(TRIAL.get()),
            disable=not console.is_terminal or console.is_jupyter,
        )
        self._task = self._bar.add_task(
            "compiling", total=trainer.config.steps, completed=trainer.step, trial=printable(TRIAL.get())
        )
        self._skipped = False
        self._pause = 60 if TRIAL.get() or console.is_jupyter else 10
        self._spoke = time.monotonic() if TRIAL.get() else -math.inf
        if not self._bar.disable:
            self._bar.start()

    def on_log(self, trainer: TrainerView, row: dict[str, Any]) -> None:
        step = f"{f'{TRIAL.get()}, step' if TRIAL.get() else 'Step'} {row['step']:,}"
        if "loss" not in row:
            scores = [name for name in row if name.startswith("eval_") and "_stderr" not in name]
            lead = "eval_" + leading_metric(name.removeprefix("eval_") for name in row)
            names = [name for name in scores if name.startswith((lead, "eval_accuracy"))] or scores[-12:]
            if not TRIAL.get():
                say(f"{step}: {', '.join(f'{name} {row[name]:.4f}' for name in names)}")
        elif row["skipped"]:
            if not (TRIAL.get() and self._skipped):  # A sweep says how each trial ended.
                warn(f"{step} was not finite, so it was skipped.")
            self._skipped = True
        else:
            lead = leading_metric(row)
            rate, unit = row["tokens_per_second"], "tokens"
            if not _counts_tokens(trainer.config):
                rate, unit = rate / trainer.config.at(row["step"] - 1).seq_len, "rows"
            status = f"{lead} {row[lead]:.4f}, {count(rate)} {unit}/s"
            self._bar.update(self._task, completed=row["step"], description=status)
            final = row["step"] == trainer.config.steps and not TRIAL.get()
            if self._bar.disable and (final or time.monotonic() > self._spoke + self._pause):
                self._spoke = time.monotonic()
                say(f"{step} of {trainer.config.steps:,}: {status}")

    def on_end(self, trainer: TrainerView) -> None:
        if not self._bar.disable:
            self._bar.stop()
