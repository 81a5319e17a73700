"""`treadle bench diagnostics`."""

from typing import Annotated

import typer

from treadle.cli._shared import Json, print_json


def command(
    turns: Annotated[int, typer.Option(min=6, help="Steps of each kind.")] = 40, json: Json = False
) -> None:
    """Time a step with each layer's diagnostics beside one without."""
    from treadle.parallel.cluster.start import start

    start()
    from treadle.experiments.benchmarks.diagnostics import bench

    report = bench(turns)
    if json:
        print_json(report)
        return
    print("| Model | Batch | Cost of a diagnosed step | 95% interval |\n|---|---|---|---|")
    for name, each in report["shapes"].items():
        (rows, length), (low, high) = each["batch"], each["interval"]
        print(f"| {name} | {rows} × {length:,} | {each['cost']:+.1%} | {low:+.1%} to {high:+.1%} |")
