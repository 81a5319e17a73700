"""`treadle eval`."""

from typing import Annotated

import typer

from treadle.cli._model import Model, Overrides, load_model
from treadle.cli._shared import Code, Devices, Json, print_json
from treadle.parallel.cluster import group
from treadle.terminal import console

_REPORT = """loss {loss:.5f}   perplexity {perplexity:,.3f}   bits per byte {bits_per_byte:.5f}
{tokens:,} tokens, {bytes:,} bytes, in windows of {seq_len:,} that start {stride:,} apart"""


def command(
    model: Model,
    data: Annotated[str, typer.Option(help="Text (file, folder or glob), records, or a prepared dataset.")],
    overrides: Overrides = None,
    seq_len: Annotated[
        int | None,
        typer.Option(
            min=1, help="Tokens in a window. Default: a run's own, or up to 2,048 for Hugging Face."
        ),
    ] = None,
    stride: Annotated[
        int | None,
        typer.Option(
            min=1, help="Slide the window by this many tokens, so that each target has more context."
        ),
    ] = None,
    devices: Devices = None,
    code: Code = None,
    json: Json = False,
) -> None:
    """Measure a model's loss, perplexity and bits per byte over all of some data."""
    from rich.progress import Progress

    from treadle.data.paths import find

    find(data)  # A mistyped path is told before any weights are read.
    lm = load_model(model, overrides, code, devices)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Evaluating", total=None)
        found = lm.evaluate(
            data,
            seq_len=seq_len,
            stride=stride,
            on_batch=lambda total: bar.update(task, total=total, advance=1),
        )
    if group.rank() > 0:
        return
    if json:
        print_json(found)
    else:
        print(_REPORT.format(**found))
