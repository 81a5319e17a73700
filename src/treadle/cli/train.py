"""`treadle train`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from treadle.cli._shared import Code, Devices, config_from
from treadle.terminal import say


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
) -> None:
    """Train a model. Repeating the command resumes the run."""
    flags = {"data.train": data, "data.validation": val_data, "init_from": init_from}
    name, config = config_from(arguments, flags, code)

    from treadle.parallel.cluster import group
    from treadle.parallel.cluster.start import simulate_devices

    if devices:
        simulate_devices(devices)
    from treadle.research.loop.trainer import Trainer

    out = out or Path("runs", re.split("[:/]", name.removesuffix(".json"))[-1])
    with Trainer(config, out, extend=extend) as trainer:
        metrics = trainer.train(None if stop_at is None else stop_at - trainer.step)
        if group.rank() == 0:
            metrics.plot().savefig(trainer.path / "loss.png", dpi=120)
    say(f"Saved step {trainer.step:,} of {config.steps:,} in {out}, with the loss plotted in loss.png.")
