"""`treadle bench lora`."""

from typing import Annotated

import typer

from treadle.cli._shared import Json, print_json


def command(
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe lora-cpu, such as seq_len=512."),
    ] = None,
    model: Annotated[
        str, typer.Option(help="A Hugging Face folder, or hf:NAME, which is downloaded.")
    ] = "hf:HuggingFaceTB/SmolLM2-135M-Instruct",
    turns: Annotated[int, typer.Option(min=1, help="Timed steps for each side.")] = 10,
    cpu_time: Annotated[
        bool, typer.Option("--cpu-time", help="Count CPU seconds: for one core of a busy machine.")
    ] = False,
    json: Json = False,
) -> None:
    """Time LoRA's training step turn about with peft's, on the CPU or on one GPU."""
    from treadle.experiments.benchmarks.lora import bench
    from treadle.research.config import parse_overrides

    report = bench(model, parse_overrides(overrides or []), turns=turns, clock="cpu" if cpu_time else "wall")
    if json:
        print_json(report)
        return
    print("| | Step, s | Peak memory, GB | Trained parameters | First loss |\n" + "|---" * 5 + "|")
    for name, side in (("Treadle", report["treadle"]), ("peft", report["peft"])):
        row = "| {} | {seconds:.2f} | {:.2f} | {trained:,} | {loss:.4f} |"
        print(row.format(name, side["peak_bytes"] / 1e9, **side))
    spread = " (95% interval: {:.2f} to {:.2f})".format(*ends) if (ends := report["ratio_interval"]) else ""
    print(f"\npeft's step takes {report['ratio']:.2f}× as long{spread}.")
