"""`treadle bench prepare`."""

from typing import Annotated

import typer

from treadle.cli._shared import Json, print_json


def command(
    megabytes: Annotated[int, typer.Option(min=1, help="Text to time, from installed files.")] = 200,
    memory_times: Annotated[int, typer.Option(min=1, help="Measure memory again on this many copies.")] = 10,
    workers: Annotated[int | None, typer.Option(min=1, help="Processes. Default: one a core.")] = None,
    json: Json = False,
) -> None:
    """Time `prepare` with GPT-2's tokenizer, which it downloads, beside tiktoken and the bare tokenizer."""
    from treadle.experiments.benchmarks.prepare import bench

    report = bench(megabytes, memory_times, workers)
    if json:
        return print_json(report)
    print(f"{report['megabytes']:.0f} MB, {report['workers']} workers, {report['library']}")
    print(f"{'':<22}{'MB/s':>8}{'MB/CPU s':>10}   prepare's rate against it")
    for key, name in (
        ("treadle", "treadle prepare"),
        ("tiktoken", "tiktoken script"),
        ("bare", "bare tokenizer"),
    ):
        wall, cpu = report[key].values()
        ratios = (
            "{:.2f}x, and {:.2f}x by CPU time".format(*report[f"against_{key}"].values())
            if key != "treadle"
            else ""
        )
        print(f"{name:<22}{wall:>8.1f}{cpu:>10.1f}   {ratios}".rstrip())
    print(
        f"The tokens {'equal' if report['tokens_equal_bare'] else 'DIFFER from'} the bare tokenizer's. "
        f"{report['documents_unlike_tiktoken']:,} of {report['documents']:,} differ from tiktoken's."
    )
    for row in report["sizes"]:
        rate, bare = row["input_mb"] / row["cpu_seconds"], report["bare"]["mb_per_cpu_second"]
        print(
            f"On {row['input_mb']:,.0f} MB: {rate:.1f} MB/CPU s, {rate / bare:.2f}x "
            f"the bare tokenizer. The largest process peaked at {row['peak_mb']:.0f} MB."
        )
        if dedup := row.get("dedup"):
            print(
                f"  With --dedup: {dedup['seconds'] / row['seconds']:.2f}x the time, "
                f"{dedup['cpu_seconds'] / row['cpu_seconds']:.2f}x the CPU time, {dedup['peak_mb']:.0f} MB."
            )
    return None
