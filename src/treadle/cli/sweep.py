"""`treadle sweep`."""

import difflib
import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from treadle.cli._shared import Code, Devices, Json, changes_from, config_from, import_code
from treadle.cli.compare import show
from treadle.errors import InputError, Interrupted, TreadleError
from treadle.parallel.cluster import group
from treadle.parallel.cluster.environment import detect
from treadle.storage import locate
from treadle.terminal import warn

if TYPE_CHECKING:
    from treadle.research.config.run import Config


def command(
    out: Annotated[str, typer.Option(help="The sweep's folder or URL. Repeat the command to add to it.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RECIPE] [KEY=A,B,C]...", help="A key with several values is swept; one with one is set."
        ),
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Seeds, which all variants share.")] = 3,
    variant: Annotated[
        list[str] | None, typer.Option(help="'NAME KEY=VALUE ...', to try against the recipe. Repeat it.")
    ] = None,
    samples: Annotated[
        int | None,
        typer.Option(min=1, help="Draw this many from KEY=A,B,C, KEY=LOW..HIGH, KEY=log:LOW..HIGH."),
    ] = None,
    ladder: Annotated[
        str | None, typer.Option(help="Model widths, as 64,128,256,512, to fit a curve to.")
    ] = None,
    trunk: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="CHECKPOINT", help="Branch each trial from this, in place of a recipe."
        ),
    ] = None,
    cooldowns: Annotated[
        str | None,
        typer.Option(help="With --from RUN: lengths in steps, as 1000,2000,4000,8000, to decay to."),
    ] = None,
    data: Annotated[str | None, typer.Option(help="Text or a prepared dataset, as for train.")] = None,
    val_data: Annotated[
        str | None, typer.Option(help="Validation data. Default: held out from --data.")
    ] = None,
    init_from: Annotated[
        str | None, typer.Option(help="Start each trial from a run's or Hugging Face model's weights.")
    ] = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Stop the worse half of the variants at each of four rungs.")
    ] = False,
    metric: Annotated[
        str | None, typer.Option(help="What to rank and prune by. Default: eval_loss, or GRPO's eval_reward.")
    ] = None,
    higher_is_better: Annotated[
        bool, typer.Option("--higher-is-better", help="For a metric of your own that should rise.")
    ] = False,
    confirm: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="LEADERS",
            help="Then train this many leaders and the baseline on fresh seeds. For a finished sweep, --out "
            "is all else that it needs.",
        ),
    ] = None,
    workers: Annotated[int, typer.Option(min=1, help="Trials at once. They split this host's GPUs.")] = 1,
    retry: Annotated[bool, typer.Option("--retry", help="Run the trials that failed again.")] = False,
    devices: Devices = None,
    code: Code = None,
    as_json: Json = False,
) -> None:
    """Train variants of a recipe with shared seeds, and compare them."""
    request = _request(**locals())
    from treadle.experiments.ablation.folder import CONFIRMATION, SweepFolder
    from treadle.experiments.ablation.workers import WORKER, run_workers

    folder = SweepFolder(out)
    is_worker, has_ranks = WORKER in os.environ, detect().size > 1
    if has_ranks and workers > 1:
        raise InputError("In a job of several ranks, each trial spans them all. Leave out --workers.")
    if is_worker or has_ranks:
        _work(request, out, confirm, devices, retry=retry and not is_worker)
        if is_worker or group.rank():
            return
    else:
        if retry and request.base:
            folder.forget_failures(() if prune else request.configs)
        if retry and confirm:
            SweepFolder(folder.path / CONFIRMATION).forget_failures()
        same = [sys.executable, "-P", "-m", "treadle", *sys.argv[1:]]
        cpu_only = bool(devices) or os.environ.get("JAX_PLATFORMS") == "cpu"
        if status := run_workers(same, workers, folder, cpu_only=cpu_only):
            raise typer.Exit(status)
    _conclude(out, "tokens" if cooldowns else "flops" if ladder else None, as_json)


def _work(request: "_Request", out: str, leaders: int | None, devices: int | None, *, retry: bool) -> None:
    from treadle.parallel.cluster.start import simulate_devices

    if devices:
        simulate_devices(devices)
    from treadle.experiments.ablation.taking import STOPPED
    from treadle.experiments.ablation.trials import confirm, sweep

    try:
        if request.base:
            sweep(request.base, request.grid, out=out, retry=retry, _waits=bool(leaders), **request.design)
        if leaders:
            confirm(out, leaders, seeds=request.fresh_seeds, retry=retry)
    except KeyboardInterrupt:
        raise Interrupted(STOPPED) from None


def _conclude(out: str, size: str | None, as_json: bool) -> None:
    """Prints the comparison, with a fit against `size`, and writes the report."""
    from treadle.experiments.ablation.comparison import compare
    from treadle.experiments.ablation.folder import FAILURES, REPORT, SweepFolder

    comparison, fit = compare(out), None
    try:
        fit = comparison.fit(size) if size else None
    except InputError as error:
        warn(str(error))
    show(comparison, fit, [locate(out) / REPORT], as_json)
    # A rung prunes the other seeds of a variant that has failed.
    if (statuses := {x.status for x in SweepFolder(out).trials()} - {"pruned"}) and statuses <= {*FAILURES}:
        raise TreadleError("Every trial failed. Mend the cause, and repeat the command with --retry.")


def configure(**options: Any) -> dict[str, "Config"]:
    """The variants' configs by name, from the command's options.

    It refuses what the sweep would, as far as that is known without devices, and writes nothing.
    """
    return _request(**options).configs


@dataclass(frozen=True)
class _Request:
    base: "Config | str | None"
    """The config or the trunk to vary. None if the command only confirms."""
    grid: dict[str, Any]
    design: dict[str, Any]
    """The other arguments of `treadle.sweep`."""
    configs: dict[str, "Config"]
    fresh_seeds: int


def _request(
    out: str,
    arguments: list[str] | None,
    seeds: int,
    variant: list[str] | None,
    samples: int | None,
    ladder: str | None,
    trunk: str | None,
    cooldowns: str | None,
    data: str | None,
    val_data: str | None,
    init_from: str | None,
    code: list[Path] | None,
    prune: bool = False,
    metric: str | None = None,
    higher_is_better: bool = False,
    confirm: int | None = None,
    **others: object,
) -> _Request:
    from treadle.experiments.ablation.folder import SweepFolder, goal_of
    from treadle.experiments.ablation.pruning import check_no_sizes, check_prunable
    from treadle.experiments.ablation.variants import expand, split_values
    from treadle.research.config.run import RATE, with_rate_chosen

    if confirm and not any(
        (arguments, variant, samples, ladder, trunk, cooldowns, data, val_data, init_from)
    ):
        from treadle.experiments.ablation.confirmation import finalists

        if prune or metric or higher_is_better:
            raise InputError("--confirm alone takes only --seeds. Drop --prune and the metric's options.")
        import_code(code)
        return _Request(None, {}, {}, finalists(SweepFolder(out), confirm, seeds), seeds)
    if prune:
        check_no_sizes(ladder, cooldowns)
    fixed, grid = _split(arguments or [])
    flags = {"data.train": data, "data.validation": val_data, "init_from": init_from}
    if both := [key for key, value in flags.items() if value is not None and key in grid]:
        raise InputError(f"{both[0]} is swept, and also set by a flag. Drop the flag.")
    design: dict[str, Any] = {"seeds": seeds, "samples": samples, "variants": _variants(variant or [])}
    design["ladder"] = None if ladder is None else [width.strip() for width in ladder.split(",")]
    folder, starts = SweepFolder(out), {}
    if trunk is not None:
        from treadle.experiments.ablation.branches import Branches

        import_code(code)
        if recipe := next((word for word in fixed if "=" not in word), None):
            raise InputError(f"--from brings the trunk's config, so {recipe} has no use. Leave it out.")
        changes, lengths = changes_from(fixed, flags), None if cooldowns is None else split_values(cooldowns)
        branches = Branches(trunk, changes, lengths, folder.path)
        configs, _ = branches.expand(grid, **design)
        starts = {name: branches.trunk(branch).step for name, branch in configs.items()}
        design |= {"changes": changes, "cooldowns": lengths}
    elif cooldowns is not None:
        raise InputError("--cooldowns are branches of a run. Name it with --from.")
    else:
        swept = {key: values[0] for key, values in grid.items()}
        _, config = config_from(fixed, flags, code, stored=lambda: folder.configs().values(), swept=swept)
        varied = {key for changes in (grid, *design["variants"].values()) for key in changes}
        if "init_from" in varied and any(word.startswith(f"{RATE}=") for word in fixed):
            config = with_rate_chosen(config)
        configs, _ = expand(config, grid, **design)
    folder.check_usable()
    if metric and not any(variant.own_parts() for variant in configs.values()):
        _refuse_misspelt(metric)
    goal = goal_of(folder, configs, metric, higher_is_better, prune)
    if prune:
        check_prunable(configs, starts, goal.metric)
    if confirm and len(configs) < 2:
        raise InputError("--confirm sets leaders against the baseline, and there is one variant. Add more.")
    design |= {"prune": prune, "metric": metric, "higher_is_better": higher_is_better}
    return _Request(config if trunk is None else trunk, grid, design, configs, max(seeds, 3))


def _refuse_misspelt(metric: str) -> None:
    """Only a trial can tell all that it logs. A near miss of a usual name need not wait for one."""
    usual = ("loss", "eval_loss", "eval_bits_per_byte", "eval_accuracy", "eval_reward")
    near = difflib.get_close_matches(metric, usual, 1, 0.92)
    if near and metric not in usual and "/" not in metric:
        raise InputError(f"There is no metric {metric}. Did you mean {near[0]}?")


def _split(arguments: list[str]) -> tuple[list[str], dict[str, Any]]:
    """The recipe and the keys that have one value, apart from the keys that are swept."""
    from treadle.experiments.ablation.variants import is_range, split_values

    fixed, grid, seen = [], {}, set()
    for argument in arguments:
        key, _, text = argument.partition("=")
        if key in seen:
            raise InputError(f"{key} is given twice. Give it once, as {key}=A,B.")
        seen.add(key)
        values = split_values(text)
        if (values[1:] or is_range(text)) and not os.path.isfile(argument):  # noqa: PTH113 (It may be long.)
            grid[key] = values if values[1:] else text
        else:
            fixed.append(argument)
    return fixed, grid


def _variants(given: list[str]) -> dict[str, dict[str, str]]:
    from treadle.research.config.run import parse_overrides

    variants = {}
    for text in given:
        try:
            name, *changes = shlex.split(text)
        except ValueError:
            name, changes = "=", []
        if "=" in name or name in variants:
            raise InputError(
                f"--variant {text!r} needs a new name and then changes, as 'muon optim.name=muon'."
            )
        variants[name] = parse_overrides(changes)
    return variants
