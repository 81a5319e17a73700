"""`treadle bench speedrun`."""

from pathlib import Path
from typing import Annotated

import typer

from treadle.cli._shared import Json, print_json


def command(
    data: Annotated[Path, typer.Option(help="A plain text file. The recipe is tuned for Tiny Shakespeare.")],
    seeds: Annotated[int, typer.Option(min=1, help="Runs of speedrun-cpu.")] = 3,
    json: Json = False,
) -> None:
    """Time speedrun-cpu and nanoGPT's CPU recipe in PyTorch, from start-up to validation loss."""
    from treadle.experiments.benchmarks.speedrun import bench

    report = bench(data, seeds)
    if json:
        print_json(report)
        return
    print("| Run | Validation loss | Seconds |\n|---|---|---|")
    print(f"| nanoGPT's recipe in PyTorch | {report['twin']['loss']:.3f} | {report['twin']['seconds']:.1f} |")
    for run in report["runs"]:
        print(f"| `speedrun-cpu`, seed {run['seed']} | {run['loss']:.3f} | {run['seconds']:.1f} |")
    print(f"\nThe slowest seed is {report['ratio']:.2f}× as fast as the twin.")
