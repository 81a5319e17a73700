"""`treadle export`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from treadle.cli._model import Model, Overrides, load_model
from treadle.cli._shared import Code, Devices, import_code
from treadle.terminal import say


class Dtype(StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"


def command(
    model: Model,
    out: Annotated[Path, typer.Option(help="A new or empty folder.")],
    overrides: Overrides = None,
    dtype: Annotated[Dtype, typer.Option(help="Of the stored weights. bf16 rounds them.")] = Dtype.fp32,
    devices: Devices = None,
    code: Code = None,
) -> None:
    """Write a model and its tokenizer as a folder that transformers loads."""
    from treadle.research.huggingface.export import check_destination
    from treadle.research.huggingface.families import to_settings
    from treadle.research.inference.loading import open_source

    # What would refuse the export is told before any weights are read.
    check_destination(out)
    if not overrides:
        import_code(code)
        source = open_source(model)
        to_settings(source.config.model, source.context)
    architecture = load_model(model, overrides, code, devices).export(out, dtype=dtype.value)  # type: ignore[arg-type]
    say(f"Wrote {out}, which transformers loads as {architecture}.")
