"""`treadle bench inference`."""

from typing import Annotated

import typer

from treadle.cli._shared import Json, print_json

NAMES = {"choices": "Multiple choice", "one": "Generation, 1 prompt", "sixteen": "Generation, 16 prompts"}


def command(
    model: Annotated[
        str, typer.Option(help="A Hugging Face folder, or hf:NAME, which is downloaded.")
    ] = "hf:HuggingFaceTB/SmolLM2-135M",
    jobs: Annotated[str, typer.Option(help="Which to time.")] = ",".join(NAMES),
    turns: Annotated[int, typer.Option(min=1, help="Timed turns for each side.")] = 3,
    items: Annotated[int, typer.Option(min=1, help="Questions, of four choices each.")] = 32,
    tokens: Annotated[int, typer.Option(min=1, help="Tokens to write for each prompt.")] = 64,
    cpu_time: Annotated[
        bool, typer.Option("--cpu-time", help="Count CPU seconds: for one core of a busy machine.")
    ] = False,
    json: Json = False,
) -> None:
    """Time scoring and greedy generation turn about with lm-evaluation-harness and transformers."""
    from treadle.experiments.benchmarks.inference import bench

    clock = "cpu" if cpu_time else "wall"
    report = bench(model, jobs.split(","), turns=turns, items=items, tokens=tokens, clock=clock)
    if json:
        print_json(report)
        return
    print(
        "| Job | Treadle, s | PyTorch, s | Ratio | Its range | First turn, s | Results |"
        + "\n"
        + "|---" * 7
        + "|"
    )
    for name, job in report["jobs"].items():
        results = (
            "within {largest_difference:.0e}" if name == "choices" else "{same_texts} of {texts} the same"
        )
        row = "{seconds:.2f} | {reference_seconds:.2f} | {ratio:.2f}× | "
        row += "{ratio_range[0]:.2f} to {ratio_range[1]:.2f}"
        print(f"| {NAMES[name]} | {row} | {{first_seconds:.0f}} | {results} |".format(**job))
