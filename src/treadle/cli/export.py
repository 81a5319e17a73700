"""`treadle export`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from treadle.cli._shared import Code, Devices, Model, import_code, load_model
from treadle.errors import InputError
from treadle.storage import is_url, locate
from treadle.terminal import say


class Dtype(StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"


def command(
    model: Model,
    out: Annotated[str, typer.Option(help="A new or empty folder, or its URL.")],
    more: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]... [KEY=VALUE]...",
            help="More checkpoints, to export the mean of all. Then keys, such as mesh.tensor=2.",
        ),
    ] = None,
    last: Annotated[
        int | None, typer.Option(min=1, help="Export the mean of a run's newest checkpoints: this many.")
    ] = None,
    dtype: Annotated[Dtype, typer.Option(help="Of the stored weights. bf16 rounds them.")] = Dtype.fp32,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write only a LoRA run's adapter, as a folder that peft loads.")
    ] = False,
    devices: Devices = None,
    code: Code = None,
) -> None:
    """Write a model and its tokenizer as a folder that transformers loads. LoRA's adapters are merged in."""
    from treadle.research.huggingface.export import check_destination
    from treadle.research.huggingface.families import to_settings
    from treadle.research.inference.loading import open_source

    overrides = [word for word in more or [] if "=" in word and not (is_url(word) or Path(word).is_dir())]
    models = [model, *(word for word in more or [] if word not in overrides)]
    if last:
        models = [step for run in models for step in _newest(run, last)]
    chosen = models if len(models) > 1 else models[0]
    # What would refuse the export is told before any weights are read.
    check_destination(locate(out))
    if adapter:
        if overrides:
            raise InputError(f"{overrides[0]} has no effect on an adapter. Leave it out.")
        import_code(code)
        source = open_source(chosen)
        from treadle.parallel.cluster.start import start

        start(source.config.cluster)
        from treadle.research.inference.adapters import export_adapter

        say(f"Wrote {out}, which peft loads onto a {export_adapter(source, locate(out), dtype.value)}.")
        return
    if not overrides:
        import_code(code)
        source = open_source(chosen)
        to_settings(source.config.model, source.context)
    architecture = load_model(chosen, overrides, code, devices).export(out, dtype=dtype.value)  # type: ignore[arg-type]
    if len(models) > 1:
        say(f"Averaged {', '.join(models)}.")
    say(f"Wrote {out}, which transformers loads as {architecture}.")


def _newest(run: str, number: int) -> list[str]:
    from treadle.research.runs.index import saved_steps

    steps = saved_steps(run)
    if not steps:
        raise InputError(f"--last needs a run's folder, and {run} has no checkpoints/STEP. Check the path.")
    if len(steps) < number:
        raise InputError(
            f"{run} has checkpoints of steps {', '.join(map(str, steps))} only. Use --last {len(steps)}, or "
            "train with a higher checkpoint.keep."
        )
    return [str(locate(run) / "checkpoints" / str(step)) for step in steps[-number:]]
