"""`treadle branch`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from treadle.cli import train
from treadle.cli._shared import Code, Devices, changes_from, import_code
from treadle.storage import locate


def command(
    checkpoint: Annotated[
        str, typer.Argument(metavar="CHECKPOINT", help="RUN/checkpoints/STEP, or RUN for its newest.")
    ],
    out: Annotated[str, typer.Option(help="The branch's folder or URL.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes, from that step on.")
    ] = None,
    data: Annotated[str | None, typer.Option(help="Where the trunk's data is, if it has moved.")] = None,
    val_data: Annotated[str | None, typer.Option(help="Where its validation data is, if moved.")] = None,
    devices: Devices = None,
    stop_at: train.StopAt = None,
    extend: train.Extend = False,
    accept_changes: train.Accept = False,
    code: Code = None,
    coordinator: train.Coordinator = None,
    rank: train.Rank = None,
    world_size: train.WorldSize = None,
) -> None:
    """Go on from a checkpoint in a new run, with changes. Repeating the command resumes it."""
    train.take_place(coordinator, rank, world_size)
    changes = configure(arguments, data, val_data, code)
    train.import_trainer(devices)
    from treadle.research.loop.branching import branch

    trainer = branch(checkpoint, changes, out=out, extend=extend, accept_changes=accept_changes)
    train.run(trainer, locate(out), stop_at)


def configure(
    arguments: list[str] | None,
    data: str | None,
    val_data: str | None,
    code: list[Path] | None,
    **others: object,
) -> dict[str, Any]:
    """The changes that the command's options give."""
    import_code(code)
    return changes_from(list(arguments or []), {"data.train": data, "data.validation": val_data})
