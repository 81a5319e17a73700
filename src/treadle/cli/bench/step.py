"""`treadle bench step`."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from treadle.cli._shared import Json, print_json

# Each row's field in a shape's report, and how it is shown. A row that no shape has is left out.
ROWS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "Batch": ("batch", "{0[0]} × {0[1]}".format),
    "Tokens/s": ("tokens_per_second", "{:,.0f}".format),
    "PyTorch's tokens/s": ("twin", "{0[tokens_per_second]:,.0f} ({0[mode]})".format),
    "Ratio": ("ratio", "{:.2f}×".format),
    "Its 95% interval": ("ratio_interval", "{0[0]:.2f} to {0[1]:.2f}".format),
    "Its range over turns": ("ratio_range", "{0[0]:.2f} to {0[1]:.2f}".format),
    "Trainer's cost over its bare step": ("overhead", "{:+.1%}".format),
    "That cost's 95% interval": ("overhead_interval", "{0[0]:+.1%} to {0[1]:+.1%}".format),
    "Share of peak FLOP/s": ("share_of_peak", "{:.0%}".format),
    "Peak memory, GB": ("peak_bytes", lambda size: f"{size / 1e9:.2f}"),
    "The compiler's figure for the step, GB": ("compiled_peak_bytes", lambda size: f"{size / 1e9:.2f}"),
    "`plan`'s figure, GB": ("planned_peak_bytes", lambda size: f"{size / 1e9:.2f}"),
    "PyTorch's peak memory, GB": ("twin", lambda twin: f"{twin['peak_bytes'] / 1e9:.2f}"),
    "Compilation, s": ("compile_seconds", "{:.0f}".format),
    "PyTorch's first compiled turn, s": ("twin", "{0[compile_seconds]:.0f}".format),
}


def command(
    turns: Annotated[int, typer.Option(min=1, help="Timed turns for each contender.")] = 25,
    twin: Annotated[bool, typer.Option(help="Time PyTorch too, which must be installed.")] = True,
    json: Json = False,
) -> None:
    """Time the real training loop turn about with a PyTorch twin, on the CPU or on one GPU."""
    from treadle.experiments.benchmarks.step import bench

    report = bench(turns, with_twin=twin)
    if json:
        print_json(report)
        return
    shapes = report["shapes"]
    print("|", " | ".join([report["device"], *shapes]), "|")
    print("|---" * (len(shapes) + 1) + "|")
    for name, (field, show) in ROWS.items():
        cells = ["" if shape.get(field) is None else show(shape[field]) for shape in shapes.values()]
        if any(cells):
            print("|", " | ".join([name, *cells]), "|")
