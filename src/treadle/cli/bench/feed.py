"""`treadle bench feed`."""

from typing import Annotated

import typer

from treadle.cli._shared import Json, print_json
from treadle.errors import InputError
from treadle.terminal import count


def command(
    batches: Annotated[
        int, typer.Option(min=8, help="Batches in each of five turns, or in all with --data.")
    ] = 200,
    steps: Annotated[int, typer.Option(min=10, help="Steps of training, to measure its wait.")] = 100,
    data: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Measure streaming this dataset from its bucket instead."),
    ] = None,
    batch_size: Annotated[
        int, typer.Option(min=1, max=2**16, help="With --data: a host's rows a step.")
    ] = 32,
    seq_len: Annotated[int, typer.Option(min=1, max=2**24, help="With --data: tokens in a row.")] = 8192,
    images: Annotated[
        int, typer.Option(min=0, metavar="N", help="Measure N images beside Pillow instead.")
    ] = 0,
    json: Json = False,
) -> None:
    """Measure the feeds beside a memmap loader, training's wait for data, and opening a huge dataset."""
    if images and data:
        raise InputError("--images makes its own data. Drop it, or --data.")
    if data is not None:
        return _stream(data, batches, batch_size, seq_len, json)
    if (batch_size, seq_len) != (32, 8192):
        raise InputError("--batch-size and --seq-len go only with --data. Add it, or drop them.")
    if images:
        return _images(images, json)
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


def _stream(url: str, batches: int, batch_size: int, seq_len: int, json: bool) -> None:
    from treadle.experiments.benchmarks.streaming import bench

    report = bench(url, batches, batch_size, seq_len)
    if json:
        return print_json(report)
    print(
        f"{count(report['tokens_per_second'])} tokens/s from a cold cache, at {batch_size} x {seq_len} "
        f"tokens a step, for {report['cpu_ns_per_token']:.0f} ns of CPU a token.\n"
        f"{report['requests_per_step']:.1f} requests a step fetched {report['fetched_per_used']:.2f}x the "
        f"bytes used, over {report['epochs']:.2g} epochs. Opening took {report['opening_seconds']:.1f} s."
    )
    return None


def _images(number: int, json: bool) -> None:
    from treadle.experiments.benchmarks.images import bench

    report = bench(number)
    if json:
        return print_json(report)
    print("Images for each second of the host's CPU, from JPEGs of 500 x 375 to 224 x 224:")
    for name, rate in report["images_per_cpu_second"].items():
        ratio = report["dali_against_pillow"][name]
        print(f"  {name:<9}DALI {rate['dali']:,.0f}, Pillow {rate['pillow']:,.0f}: {ratio:.2f}x")
    for size, peak in report["peak_mb"].items():
        print(f"Preparing and feeding {size:,} images took {peak:,.0f} MB at most.")
    return None
