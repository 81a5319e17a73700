"""`treadle train`."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from treadle import imports
from treadle.cli._shared import Code, Devices, config_from, lasting
from treadle.errors import InputError, Preempted
from treadle.parallel.cluster import failure, group
from treadle.parallel.cluster.environment import detect, split_address
from treadle.research.runs.folder import RunFolder, writing
from treadle.research.runs.lock import on_disk
from treadle.storage import Location, locate
from treadle.terminal import say

if TYPE_CHECKING:
    from treadle.research.config.run import Config
    from treadle.research.loop.trainer import Trainer

StopAt = Annotated[int | None, typer.Option(min=1, help="Save and stop after this step.")]
Extend = Annotated[bool, typer.Option("--extend", help="Let `steps` exceed what the run was begun with.")]
Accept = Annotated[
    bool, typer.Option("--accept-changes", help="Go on though your code was edited, and record that.")
]
Coordinator = Annotated[str | None, typer.Option(help="For ranks started by hand: rank 0's HOST:PORT.")]
Rank = Annotated[int | None, typer.Option(min=0, help="With --coordinator: this process, from 0.")]
WorldSize = Annotated[int | None, typer.Option(min=1, help="With --coordinator: how many ranks.")]


def command(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RECIPE] [KEY=VALUE]...",
            help="A name, file.py:function or config.json. Default: tiny, or finetune with --init-from.",
        ),
    ] = None,
    data: Annotated[
        str | None,
        typer.Option(help="Text (file, folder or glob) or a prepared dataset. Default: Python's library."),
    ] = None,
    val_data: Annotated[
        str | None, typer.Option(help="Validation data. Default: held out from --data.")
    ] = None,
    out: Annotated[str | None, typer.Option(help="The run's folder or URL. Default: runs/RECIPE.")] = None,
    devices: Devices = None,
    stop_at: StopAt = None,
    init_from: Annotated[
        str | None, typer.Option(help="Start from a run's or Hugging Face model's weights.")
    ] = None,
    extend: Extend = False,
    accept_changes: Accept = False,
    code: Code = None,
    coordinator: Coordinator = None,
    rank: Rank = None,
    world_size: WorldSize = None,
) -> None:
    """Train a model. Repeating the command resumes the run."""
    take_place(coordinator, rank, world_size)
    config, folder = configure(arguments, data, val_data, init_from, code, out)
    run(
        import_trainer(devices)(config, folder, extend=extend, accept_changes=accept_changes), folder, stop_at
    )


def import_trainer(devices: int | None) -> type["Trainer"]:
    with lasting():
        from treadle.parallel.cluster.start import simulate_devices

        if devices:
            simulate_devices(devices)
        from treadle.research.loop.trainer import Trainer
    return Trainer


def run(trainer: "Trainer", out: Location, stop_at: int | None) -> None:
    """Trains, plots, closes, and says where the run stands."""
    with trainer:
        config, began, rows = trainer.config, trainer.step, len(trainer.metrics.rows)
        if group.rank() == 0:
            imports.expect("matplotlib.figure", "matplotlib.backends.backend_agg")
        try:
            trainer.train(None if stop_at is None else stop_at - began)
        except Preempted:
            if trainer.step < min(stop_at or config.steps, config.steps):
                raise
        if group.rank() == 0:
            with writing(trainer.path):
                trainer.metrics.plot().savefig(on_disk(trainer.path / "loss.png"), dpi=120)
                if any("activation_rms/layers.0" in row for row in trainer.metrics.rows):
                    trainer.metrics.plot_layers().savefig(on_disk(trainer.path / "layers.png"), dpi=120)
    place = f"step {trainer.step:,} of {config.steps:,}"
    if trainer.step > began:
        say(f"Saved {place} in {out}, with the loss plotted in loss.png.")
    elif len(trainer.metrics.rows) > rows:
        say(f"Evaluated {place} in {out}, which was saved earlier.")
    else:
        say(f"Nothing to do: {out} is already at {place}.")


def configure(
    arguments: list[str] | None,
    data: str | None,
    val_data: str | None,
    init_from: str | None,
    code: list[Path] | None,
    out: str | None,
    **others: object,
) -> tuple["Config", Location]:
    """The config and the run's folder that the command's options give."""
    flags = {"data.train": data, "data.validation": val_data, "init_from": init_from}

    def stored() -> list[dict[str, Any]]:
        begun = RunFolder(out or Path("runs", "tiny")).stored_config()
        return [begun] if begun else []

    name, config = config_from(arguments, flags, code, stored=stored)
    return config, locate(out or Path("runs", re.split("[:/]", name.removesuffix(".json"))[-1]))


def take_place(coordinator: str | None, rank: int | None, size: int | None) -> None:
    if coordinator:
        split_address(coordinator)
        os.environ["TREADLE_COORDINATOR"] = coordinator
    if rank is not None and size is not None and rank < size:
        os.environ.update(TREADLE_RANK=str(rank), TREADLE_WORLD_SIZE=str(size))
        failure.speak_from_rank_0()
    elif (rank, size) != (None, None) or (coordinator and not detect().launcher):
        raise InputError("Give --coordinator, --rank and --world-size together, with ranks counted from 0.")
