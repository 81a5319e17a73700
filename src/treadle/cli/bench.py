"""`treadle bench WHAT`: each benchmark's options, and its report as people read it."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from treadle.cli._shared import Devices, Json, print_json
from treadle.errors import InputError, suggest
from treadle.storage import locate
from treadle.terminal import count

command = typer.Typer(
    help="Measure a part of Treadle beside its baseline.", no_args_is_help=True, rich_markup_mode=None
)


@command.command()
def checkpoint(
    gigabytes: Annotated[float, typer.Option(min=0.001, help="The size of the state.")] = 1.0,
    folder: Annotated[str, typer.Option(help="A folder or URL to save in, for a while.")] = ".",
    json: Json = False,
) -> None:
    """Measure how long a save holds up training, on one device."""
    from treadle.experiments.benchmarks.checkpoint import bench

    report = bench(gigabytes, locate(folder))
    if json:
        print_json(report)
        return
    print(f"A state of {report['bytes'] / 1e9:.3g} GB holds up training for:")
    for label, name in (
        ("a copy to host memory", "copy"),
        ("a blocking save", "blocking"),
        ("a save", "stall"),
    ):
        print(f"  {label:<23}{report[f'{name}_seconds']:6.3f} s")
    print(f"Beyond the copy, a save costs {report['stall_share_beyond_copy']:.0%} of a blocking one.")


@command.command()
def collectives(
    axes: Annotated[
        list[str] | None,
        typer.Argument(metavar="[mesh.AXIS=N ...]", help="By default, data across nodes and fsdp within."),
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder for the report, plot and cluster.toml.")] = Path(
        "collectives"
    ),
    cluster: Annotated[
        str | None, typer.Option(help="Compare with this built-in cluster or TOML file.")
    ] = None,
    max_mib: Annotated[
        int | None,
        typer.Option(min=1, max=4096, help="The largest size: 1024 on GPUs and 4 on CPUs by default."),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, max=1000, help="Timed runs of each.")] = 10,
    devices: Devices = None,
    json: Json = False,
) -> None:
    """Time and check collectives on each mesh axis, and find a slow node."""
    from treadle.parallel.compiled.clusters import load_cluster
    from treadle.parallel.mesh import AXES, MeshConfig

    keys = [f"mesh.{axis}" for axis in AXES]
    sizes: dict[str, Any] = {}
    for setting in axes or []:
        key, _, ways = setting.partition("=")
        if key not in keys:
            raise InputError(f"Unknown key {key}. {suggest(key, keys)}")
        if not re.fullmatch("[1-9][0-9]{0,5}", ways):
            raise InputError(f"{setting} needs a whole number above 0, as in {key}=2.")
        sizes[key.removeprefix("mesh.")] = int(ways)
    expected = load_cluster(cluster) if cluster else None

    from treadle.parallel.cluster.start import simulate_devices, start
    from treadle.parallel.fabric.bench import bench, show

    if devices:
        simulate_devices(devices)
    start()
    report = bench(out, MeshConfig(**sizes) if sizes else None, expected, max_mib and max_mib << 20, repeats)
    (print_json if json else show)(report)


@command.command()
def diagnostics(
    turns: Annotated[int, typer.Option(min=6, help="Steps of each kind.")] = 40, json: Json = False
) -> None:
    """Time a step with each layer's diagnostics beside one without."""
    from treadle.parallel.cluster.start import start

    start()
    from treadle.experiments.benchmarks.features import bench_diagnostics

    report = bench_diagnostics(turns)
    if json:
        print_json(report)
        return
    print("| Model | Batch | Cost of a diagnosed step | 95% interval |\n|---|---|---|---|")
    for name, shape in report["shapes"].items():
        (rows, length), (low, high) = shape["batch"], shape["interval"]
        print(f"| {name} | {rows} × {length:,} | {shape['cost']:+.1%} | {low:+.1%} to {high:+.1%} |")


@command.command()
def diloco(
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the runs, as for train.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Of plain training.")] = 1200,
    json: Json = False,
) -> None:
    """Race DiLoCo against plain training on two hosts, whose link makes that wait 3/4 of the time."""
    from treadle.experiments.benchmarks.diloco import bench

    report = bench(steps, overrides or [])
    if json:
        print_json(report)
        return
    plain = report["plain"]
    print("| Run | Steps | Validation loss | Wall time, s | On the link, MB |\n|---|---|---|---|---|")
    for run in (report["fast"], plain, *report["diloco"]):
        figures = f"{run['steps']:,} | {run['loss']:.4f} | {run['seconds']:.0f} | {run['bytes'] / 1e6:,.1f}"
        print(f"| {run['name']} | {figures} |")
    first, last = report["diloco"][0], report["diloco"][-1]
    reaches = "reaches" if last["loss"] <= plain["loss"] else "has not reached"
    print(
        f"\nAt {report['megabits_per_second']:.0f} Mb/s, plain training waits {report['waiting_share']:.0%} "
        f"of the time. At equal tokens, DiLoCo's loss differs by {first['loss'] / plain['loss'] - 1:+.1%}.\n"
        f"It {reaches} plain training's loss in {last['seconds'] / plain['seconds']:.2f} of the wall time, "
        f"with 1/{plain['bytes'] / last['bytes']:.0f} of the bytes."
    )


@command.command()
def experts(
    turns: Annotated[int, typer.Option(min=1, help="Steps of each model.")] = 15, json: Json = False
) -> None:
    """Time a dropless step with 64 experts beside a dense one with the same active weights."""
    from treadle.parallel.cluster.start import start

    start()
    from treadle.experiments.benchmarks.features import bench_experts

    report = bench_experts(turns)
    if json:
        print_json(report)
        return
    print("| Model | Active weights | Step, ms |\n|---|---|---|")
    for name, seconds in report["seconds"].items():
        print(f"| {name} | {report['active_parameters'][name]:,} | {1000 * seconds:.0f} |")
    print(f"\nThe experts' step takes {report['ratio']:.2f}× the dense one's time.")


@command.command()
def feed(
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
    rows: Annotated[
        bool,
        typer.Option(
            "--rows", help="Measure a source of rows beside PyTorch's DataLoader and Grain instead."
        ),
    ] = False,
    json: Json = False,
) -> None:
    """Measure the feeds beside a memmap loader, training's wait for data, and opening a huge dataset."""
    if images and data:
        raise InputError("--images makes its own data. Drop it, or --data.")
    if rows and (images or data):
        raise InputError("--rows makes its own data. Drop it, or --images and --data.")
    if data is not None:
        return _stream(data, batches, batch_size, seq_len, json)
    if (batch_size, seq_len) != (32, 8192):
        raise InputError("--batch-size and --seq-len go only with --data. Add it, or drop them.")
    if images:
        return _images(images, json)
    if rows:
        return _rows(batches, json)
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


def _rows(batches: int, json: bool) -> None:
    from treadle.experiments.benchmarks.rows import bench

    report = bench(batches)
    if json:
        return print_json(report)
    for size, own in report["sizes"].items():
        print(f"Rows for each second of the host's CPU, where they are {size}:")
        for name, rate in own["rows_per_cpu_second"].items():
            ratio = own["against_it"].get(name)
            print(f"  {name:<22}{rate:>10,.0f}" + (f"  {ratio:.2f}x {own['fastest_other']}" if ratio else ""))
    for rows, peak in report["peak_mb"].items():
        print(f"An epoch of {rows:,} small rows took {peak:,.0f} MB at most.")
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


NAMES = {"choices": "Multiple choice", "one": "Generation, 1 prompt", "sixteen": "Generation, 16 prompts"}


@command.command()
def inference(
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


@command.command()
def grpo(
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe grpo, such as batch_size=64."),
    ] = None,
    model: Annotated[
        str, typer.Option(help="A Hugging Face folder, or hf:NAME, which is downloaded.")
    ] = "hf:HuggingFaceTB/SmolLM2-135M-Instruct",
    turns: Annotated[int, typer.Option(min=1, help="Timed steps for each side.")] = 6,
    json: Json = False,
) -> None:
    """Time a whole GRPO step turn about with TRL's, on the CPU or on one GPU."""
    from treadle.experiments.benchmarks.grpo import bench
    from treadle.research.config.run import parse_overrides

    report = bench(model, parse_overrides(overrides or []), turns=turns)
    if json:
        print_json(report)
        return
    print("| | Step, s | Of which rollouts, s | CPU seconds | Tokens in a completion |\n" + "|---" * 5 + "|")
    for name, side in (("Treadle", report["treadle"]), ("TRL", report["trl"])):
        print("| {} | {wall:.2f} | {rollouts:.2f} | {cpu:.2f} | {length:.1f} |".format(name, **side))
    ends = report["wall_ratio_interval"]
    spread = " (95% interval: {:.2f} to {:.2f})".format(*ends) if ends else ""
    ratios = f"{report['wall_ratio']:.2f}× as long{spread}, and {report['cpu_ratio']:.2f}× the CPU time"
    print(f"\nTRL's step takes {ratios}.")


@command.command()
def lora(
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
    from treadle.research.config.run import parse_overrides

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


@command.command()
def prepare(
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


@command.command()
def search(
    out: Annotated[Path, typer.Option(help="The sweeps' folder. Repeating the command goes on.")],
    changes: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="For all trials, such as steps=270.")
    ] = None,
    workers: Annotated[int, typer.Option(min=1, help="Processes, which share one device.")] = 3,
    json: Json = False,
) -> None:
    """Set `sweep --prune` beside the full search and Optuna's Hyperband, on three spaces."""
    from treadle.experiments.benchmarks.search import bench

    report = bench(out, changes or [], workers)
    if json:
        print_json(report)
        return
    print("| Space | Search | Steps | Share | Loss of what it found | Above the best |\n" + "|---" * 6 + "|")
    for name, space in report["spaces"].items():
        for search in ("full", "prune", "hyperband"):
            own, full = space[search], space["full"]
            cost = f"{own['steps']:,.0f} | {own['steps'] / full['steps']:.1%}"
            print(
                f"| {name} | {search} | {cost} | {own['loss']:.4f} | {own['loss'] / full['loss'] - 1:.2%} |"
            )


@command.command()
def speedrun(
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


@command.command()
def step(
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
