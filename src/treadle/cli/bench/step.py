"""`treadle bench step`."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from treadle.cli._shared import Json, print_json

ROWS: dict[str, Callable[[dict[str, Any]], str]] = {
    "Batch": lambda shape: "{} × {}".format(*shape["batch"]),
    "Tokens/s": lambda shape: f"{shape['tokens_per_second']:,.0f}",
    "PyTorch's tokens/s": lambda shape: "{tokens_per_second:,.0f} ({mode})".format(**shape["twin"]),
    "Ratio (range over turns)": lambda shape: "{:.2f}× ({:.2f} to {:.2f})".format(
        shape["ratio"], *shape["ratio_range"]
    ),
    "Trainer's cost over its bare step": lambda shape: f"{shape['overhead']:+.1%}",
    "Share of peak FLOP/s": lambda shape: f"{shape['share_of_peak']:.0%}",
    "Peak memory, GB": lambda shape: f"{shape['peak_bytes'] / 1e9:.2f}",
    "The compiler's figure for the step, GB": lambda shape: f"{shape['compiled_peak_bytes'] / 1e9:.2f}",
    "PyTorch's peak memory, GB": lambda shape: f"{shape['twin']['peak_bytes'] / 1e9:.2f}",
    "Compilation, s": lambda shape: f"{shape['compile_seconds']:.0f}",
    "PyTorch's first compiled turn, s": lambda shape: f"{shape['twin']['compile_seconds']:.0f}",
}


def command(
    turns: Annotated[int, typer.Option(min=1, help="Timed turns for each contender.")] = 25,
    json: Json = False,
) -> None:
    """Time the real training loop turn about with a PyTorch twin, on the CPU or on one GPU."""
    from treadle.experiments.benchmarks.step import bench

    report = bench(turns)
    if json:
        print_json(report)
        return
    shapes = report["shapes"]
    print("|", " | ".join([report["device"], *shapes]), "|")
    print("|---" * (len(shapes) + 1) + "|")
    for name, cell in ROWS.items():
        of_twin = name.startswith(("PyTorch", "Ratio"))
        cells = ("" if of_twin and "twin" not in shape else cell(shape) for shape in shapes.values())
        print("|", " | ".join([name, *cells]), "|")
