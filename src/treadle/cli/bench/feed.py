"""`treadle bench feed`."""

from typing import Annotated

import typer

from treadle.cli._shared import Json, print_json


def command(
    batches: Annotated[int, typer.Option(min=8, help="Batches in each of a loader's five turns.")] = 200,
    steps: Annotated[int, typer.Option(min=10, help="Steps of training, to measure its wait.")] = 100,
    json: Json = False,
) -> None:
    """Measure the feeds beside a memmap loader, training's wait for data, and opening a huge dataset."""
    from treadle.experiments.benchmarks.feed import bench

    report = bench(batches, steps)
    if json:
        return print_json(report)
    cost, huge = report["cpu_ns_per_token"], report["huge_dataset"]
    print(f"Host CPU a token, at {report['batch_size']} x {report['seq_len']} tokens a batch:")
    for name, nanoseconds in cost.items():
        print(f"  {name:<8}{nanoseconds:>6.1f} ns  {nanoseconds / cost['memmap']:.2f}x")
    print(f"Training waited for data {report['data_wait']:.2%} of the time.")
    print(
        f"10^12 tokens in 10,000 shards gave step 10^6 in {huge['seconds']:.2f} s, "
        f"with {huge['extra_mb']:.0f} MB more memory than a small dataset."
    )
    return None
