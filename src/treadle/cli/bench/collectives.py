import re
from pathlib import Path
from typing import Annotated, Any

import typer

from treadle.cli._shared import Devices, Json, print_json
from treadle.errors import InputError, suggest


def command(
    axes: Annotated[
        list[str] | None,
        typer.Argument(metavar="[mesh.AXIS=N ...]", help="By default, data across nodes and fsdp within."),
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder for the report, plot and cluster.toml.")] = Path(
        "collectives"
    ),
    cluster: Annotated[
        str | None, typer.Option(help="Compare with this built-in cluster or TOML file.")
    ] = None,
    max_mib: Annotated[
        int | None,
        typer.Option(min=1, max=4096, help="The largest size: 1024 on GPUs and 4 on CPUs by default."),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, max=1000, help="Timed runs of each.")] = 10,
    devices: Devices = None,
    json: Json = False,
) -> None:
    """Time and check collectives on each mesh axis, and find a slow node."""
    from treadle.parallel.compiled.clusters import load_cluster
    from treadle.parallel.mesh import AXES, MeshConfig

    keys = [f"mesh.{axis}" for axis in AXES]
    sizes: dict[str, Any] = {}
    for setting in axes or []:
        key, _, ways = setting.partition("=")
        if key not in keys:
            raise InputError(f"Unknown key {key}. {suggest(key, keys)}")
        if not re.fullmatch("[1-9][0-9]{0,5}", ways):
            raise InputError(f"{setting} needs a whole number above 0, as in {key}=2.")
        sizes[key.removeprefix("mesh.")] = int(ways)
    expected = load_cluster(cluster) if cluster else None

    from treadle.parallel.cluster.start import simulate_devices, start
    from treadle.parallel.fabric.bench import bench, show

    if devices:
        simulate_devices(devices)
    start()
    report = bench(out, MeshConfig(**sizes) if sizes else None, expected, max_mib and max_mib << 20, repeats)
    (print_json if json else show)(report)
