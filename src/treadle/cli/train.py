"""`treadle train`."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from treadle import imports
from treadle.cli._collector import lasting
from treadle.cli._shared import Code, Devices, config_from
from treadle.errors import InputError, Preempted
from treadle.parallel.cluster import group, voice
from treadle.parallel.cluster.environment import detect, split_address
from treadle.research.runs.folder import writing
from treadle.terminal import say

if TYPE_CHECKING:
    from treadle.research.config import Config


def command(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RECIPE] [KEY=VALUE]...", help="A name (default tiny), file.py:function or config.json."
        ),
    ] = None,
    data: Annotated[
        str | None,
        typer.Option(help="Text (file, folder or glob) or a prepared dataset. Default: Python's library."),
    ] = None,
    val_data: Annotated[
        str | None, typer.Option(help="Validation data. Default: held out from --data.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The run's folder. Default: runs/RECIPE.")] = None,
    devices: Devices = None,
    stop_at: Annotated[int | None, typer.Option(min=1, help="Save and stop after this step.")] = None,
    init_from: Annotated[
        str | None, typer.Option(help="Start from a run's or Hugging Face model's weights.")
    ] = None,
    extend: Annotated[
        bool, typer.Option("--extend", help="Let `steps` exceed what the run was begun with.")
    ] = False,
    code: Code = None,
    coordinator: Annotated[
        str | None, typer.Option(help="For ranks started by hand: rank 0's HOST:PORT.")
    ] = None,
    rank: Annotated[int | None, typer.Option(min=0, help="With --coordinator: this process, from 0.")] = None,
    world_size: Annotated[int | None, typer.Option(min=1, help="With --coordinator: how many ranks.")] = None,
) -> None:
    """Train a model. Repeating the command resumes the run."""
    _take_place(coordinator, rank, world_size)
    config, out = configure(arguments, data, val_data, init_from, code, out)

    with lasting():
        from treadle.parallel.cluster.start import simulate_devices

        if devices:
            simulate_devices(devices)
        from treadle.research.loop.trainer import Trainer

    with Trainer(config, out, extend=extend) as trainer:
        began, rows = trainer.step, len(trainer.metrics.rows)
        if group.rank() == 0:
            imports.expect("matplotlib.figure", "matplotlib.backends.backend_agg")
        try:
            trainer.train(None if stop_at is None else stop_at - began)
        except Preempted:
            if trainer.step < min(stop_at or config.steps, config.steps):
                raise
        if group.rank() == 0:
            with writing(trainer.path):
                trainer.metrics.plot().savefig(trainer.path / "loss.png", dpi=120)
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
    out: Path | None,
    **others: object,
) -> tuple["Config", Path]:
    """The config and the run's folder that the command's options give."""
    flags = {"data.train": data, "data.validation": val_data, "init_from": init_from}
    name, config = config_from(arguments, flags, code)
    return config, Path(out or Path("runs", re.split("[:/]", name.removesuffix(".json"))[-1]))


def _take_place(coordinator: str | None, rank: int | None, size: int | None) -> None:
    if coordinator:
        split_address(coordinator)
        os.environ["TREADLE_COORDINATOR"] = coordinator
    if rank is not None and size is not None and rank < size:
        os.environ.update(TREADLE_RANK=str(rank), TREADLE_WORLD_SIZE=str(size))
        voice.speak_from_rank_0()
    elif (rank, size) != (None, None) or (coordinator and not detect().launcher):
        raise InputError("Give --coordinator, --rank and --world-size together, with ranks counted from 0.")
