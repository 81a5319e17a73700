"""`treadle coordcheck`."""

import io
from pathlib import Path
from typing import Annotated

import typer

from treadle.cli._shared import Code, Devices, Json, config_from, print_json
from treadle.errors import InputError
from treadle.storage.outputs import picture

_PLOT = picture("treadle coordcheck")


def command(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RECIPE] [KEY=VALUE]...", help="As for `treadle train`."),
    ] = None,
    data: Annotated[str | None, typer.Option(help="As for `treadle train`.")] = None,
    widths: Annotated[
        str | None, typer.Option(help="Such as 64,128,256. Default: 1, 2 and 4 times the config's.")
    ] = None,
    keys: Annotated[
        str | None,
        typer.Option(help="For your own model: the keys that grow in proportion, the width first."),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, max=1000, help="Updates at each width.")] = 5,
    mup: Annotated[bool, typer.Option(help="With --no-mup, see what happens without it.")] = True,
    out: Annotated[Path | None, typer.Option(help="A .png file for the plot.")] = None,
    devices: Devices = None,
    code: Code = None,
    json: Json = False,
) -> None:
    """Check whether muP holds for a model, as it widens."""
    _, config = config_from(arguments, {"data.train": data}, code)
    if widths is not None and not all(width.strip().isdecimal() for width in widths.split(",")):
        raise InputError(f"--widths cannot be {widths!r}. List whole numbers, such as 64,128,256.")
    if out and (out.suffix != ".png" or not out.parent.is_dir()):
        raise InputError(f"--out cannot be {out}. Name a .png file in a folder that exists.")
    if out:
        _PLOT.check(out)
    from treadle.experiments.coordinates import coordinate_check
    from treadle.parallel.cluster import group
    from treadle.parallel.cluster.start import simulate_devices

    if devices:
        simulate_devices(devices)
    sizes = None if widths is None else map(int, widths.split(","))
    named = [key.strip() for key in keys.split(",")] if keys else []
    result = coordinate_check(config, sizes, keys=named, steps=steps, mup=mup)
    if group.rank() == 0:
        print_json(result.to_dict()) if json else print(result)
        if out:
            plot = io.BytesIO()
            result.plot().savefig(plot, format="png", dpi=120, metadata={"Software": _PLOT.writer})
            _PLOT.write(out, plot.getvalue())
