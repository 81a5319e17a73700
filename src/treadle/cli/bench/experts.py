"""`treadle bench experts`."""

from typing import Annotated

import typer

from treadle.cli._shared import Json, print_json


def command(
    turns: Annotated[int, typer.Option(min=1, help="Steps of each model.")] = 15, json: Json = False
) -> None:
    """Time a dropless step with 64 experts beside a dense one with the same active weights."""
    from treadle.parallel.cluster.start import start

    start()
    from treadle.experiments.benchmarks.experts import bench

    report = bench(turns)
    if json:
        print_json(report)
        return
    print("| Model | Active weights | Step, ms |\n|---|---|---|")
    for name, seconds in report["seconds"].items():
        print(f"| {name} | {report['active_parameters'][name]:,} | {1000 * seconds:.0f} |")
    print(f"\nThe experts' step takes {report['ratio']:.2f}× the dense one's time.")
