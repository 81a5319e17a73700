"""`treadle bench checkpoint`."""

from typing import Annotated

import typer

from treadle.cli._shared import Json, print_json
from treadle.storage import locate


def command(
    gigabytes: Annotated[float, typer.Option(min=0.001, help="The size of the state.")] = 1.0,
    folder: Annotated[str, typer.Option(help="A folder or URL to save in, for a while.")] = ".",
    json: Json = False,
) -> None:
    """Measure how long a save holds up training, on one device."""
    from treadle.experiments.benchmarks.checkpoint import bench

    report = bench(gigabytes, locate(folder))
    if json:
        print_json(report)
        return
    print(f"A state of {report['bytes'] / 1e9:.3g} GB holds up training for:")
    for label, name in (
        ("a copy to host memory", "copy"),
        ("a blocking save", "blocking"),
        ("a save", "stall"),
    ):
        print(f"  {label:<23}{report[f'{name}_seconds']:6.3f} s")
    print(f"Beyond the copy, a save costs {report['stall_share_beyond_copy']:.0%} of a blocking one.")
