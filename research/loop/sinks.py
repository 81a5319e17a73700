"""The callbacks that every run has, and those that the keys `wandb` and `profile` add."""

import gzip
import importlib.util
import re
import uuid
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax

from treadle.errors import InputError, TreadleError
from treadle.parallel.cluster import group
from treadle.parallel.compiled.collectives import Wiring
from treadle.research.config.run import Config
from treadle.research.display.table import LiveDisplay, in_notebook
from treadle.research.loop import report
from treadle.research.loop.callback import Callback, TrainerView
from treadle.research.runs import lock
from treadle.research.runs.folder import writing
from treadle.storage import Location, write_json, write_whole
from treadle.terminal import say, warn


def standard_callbacks(config: Config) -> list[Callback]:
    """They go after the user's own, so that they see the numbers which those add to a row."""
    callbacks = (
        LivePlot() if in_notebook() and not report.TRIAL.get() else None,
        report.Progress(),
        WeightsAndBiases(config.wandb) if config.wandb else None,
        Profiler(*config.profile) if config.profile else None,
    )
    return [callback for callback in callbacks if callback]


class LivePlot(Callback):
    """The loss so far, redrawn in the notebook's cell."""

    def on_start(self, trainer: TrainerView) -> None:
        self._display = LiveDisplay(trainer.metrics.plot)
        self._display.update()

    def on_log(self, trainer: TrainerView, row: dict[str, Any]) -> None:
        self._display.update()

    def on_end(self, trainer: TrainerView) -> None:
        self._display.update(now=True)


class WeightsAndBiases(Callback):
    """Sends each row from rank 0. A run's folder keeps one W&B run through all its resumes."""

    def __init__(self, project: str):
        if importlib.util.find_spec("wandb") is None:
            raise InputError(
                f'wandb={project} needs its package. Run pip install ".[wandb]", or set wandb=none.'
            )
        self._project = project
        self._run: Any = None

    def on_start(self, trainer: TrainerView) -> None:
        group.once(lambda: self._open(trainer))

    def on_log(self, trainer: TrainerView, row: dict[str, Any]) -> None:
        if self._run:
            self._run.log(row)

    def on_end(self, trainer: TrainerView) -> None:
        if self._run:
            self._run.finish()
            self._run = None

    def _open(self, trainer: TrainerView) -> None:
        self._run = start_wandb(self._project, trainer.path, trainer.config.to_dict())


def start_wandb(project: str, path: Location, config: dict[str, Any], job: str = "") -> Any:
    """The W&B run of the run in `path`, or of a `job` that has a folder inside it."""
    import wandb

    identity = path / job / "wandb" / "id"
    with writing(identity):
        identity.parent.mkdir(exist_ok=True)
        if not identity.exists():
            write_whole(identity, uuid.uuid4().hex[:12])
    variant = path.parent.name if re.fullmatch(r"seed-\d+", path.name) else None
    entity, _, project = project.rpartition("/")
    try:
        run = wandb.init(
            entity=entity or None,
            project=project,
            id=identity.read_text().strip(),
            name="/".join(filter(None, (variant, path.name, job))),
            group=variant,
            dir=path / job if isinstance(path, Path) else None,
            config=config,
            allow_val_change=True,
            resume="allow",
            reinit="create_new",
            # It would store the command line, the script and git's diff, and any of them may hold a key.
            settings=wandb.Settings(
                console="off", quiet=True, x_disable_meta=True, disable_git=True, save_code=False
            ),
        )
    except wandb.Error as error:
        raise TreadleError(
            f"Weights & Biases did not start: {error}\nRun `wandb login`, or set WANDB_MODE=offline."
        ) from None
    # W&B's own step may never go back, and a resume from an older checkpoint does.
    run.define_metric("*", step_metric="step")
    return run


class Profiler(Callback):
    """Traces updates `first` to `last`, into RUN/profile/rank-N, and keeps the step that they ran."""

    def __init__(self, first: int, last: int):
        self._first, self._last, self._tracing = first, last, False
        self._marker = ExitStack()

    def on_start(self, trainer: TrainerView) -> None:
        if self._first > trainer.config.steps:
            warn(f"Nothing will be traced: profile starts at step {self._first:,}, after the run's last.")
        self.on_step(trainer)

    def on_step(self, trainer: TrainerView) -> None:
        self._marker.close()
        wanted = self._first <= trainer.step + 1 <= min(self._last, trainer.config.steps)
        if wanted and not self._tracing:
            jax.block_until_ready(trainer.state)  # Steps that are still queued would show in the trace.
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # It records every Python call, which slows what it measures.
            folder = lock.on_disk(trainer.path / "profile" / f"rank-{group.rank()}")
            jax.profiler.start_trace(folder, profiler_options=options)
            self._tracing, self._began = True, trainer.step + 1
        if wanted:
            self._marker.enter_context(jax.profiler.StepTraceAnnotation("train", step_num=trainer.step + 1))
        else:
            self.on_end(trainer)

    def on_end(self, trainer: TrainerView) -> None:
        self._marker.close()
        if self._tracing:
            self._tracing = False
            try:
                jax.block_until_ready(trainer.state)
            finally:
                jax.profiler.stop_trace()
            if group.rank() == 0:
                self._describe(trainer)
            lock.flush(trainer.path)
            say(f"Traced up to step {trainer.step:,}. `treadle profile {trainer.path}` reads it.")

    def _describe(self, trainer: Any) -> None:
        """A trace names only kernels. The compiled step says what each is for."""
        program, folder = trainer.program, lock.on_disk(trainer.path / "profile" / "rank-0").parent
        if trainer.step < self._began:
            return
        write_whole(folder / "step.hlo.gz", gzip.compress(program.latest_step.as_text().encode(), 1))
        wiring = Wiring.of(program.mesh, trainer.attempt.hosts if program.platform == "gpu" else None)
        about = {
            "format": 1,
            "steps": [self._began, trainer.step],
            "ranks": group.size(),
            "wiring": asdict(wiring),
        }
        write_json(folder / "step.json", about | {"device": jax.local_devices()[0].device_kind})
