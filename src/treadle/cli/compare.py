"""`treadle compare`."""

import dataclasses
from typing import TYPE_CHECKING, Annotated

import typer

from treadle.cli._shared import Json, lasting, print_json
from treadle.storage import Location, locate
from treadle.terminal import printable, say, warn

if TYPE_CHECKING:
    from treadle.experiments.ablation.comparison import Comparison
    from treadle.experiments.ablation.scaling import PowerLaw


def command(
    folders: Annotated[list[str], typer.Argument(metavar="DIR...", help="Sweeps, runs, or folders of runs.")],
    metric: Annotated[
        str | None,
        typer.Option(help="What to compare, such as eval_acc/TASK. Default: the sweep's own, or eval_loss."),
    ] = None,
    baseline: Annotated[str | None, typer.Option(help="A variant's name. Default: the first.")] = None,
    higher_is_better: Annotated[
        bool, typer.Option("--higher-is-better", help="For a metric of your own that should rise.")
    ] = False,
    fit: Annotated[
        str | None, typer.Option(help="Fit a power law against flops, parameters or tokens.")
    ] = None,
    out: Annotated[
        list[str] | None, typer.Option(help="Write a report (.html) or the table (.md, .csv). Repeat it.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Rank variants, and say which differ from the baseline by more than noise."""
    with lasting():
        from treadle.experiments.ablation.comparison import FORMATS, compare, format_of

    files = [locate(path) for path in out or []]
    for path in files:
        FORMATS[format_of(path)].check(path)
    comparison = compare(folders, metric=metric, baseline=baseline, higher_is_better=higher_is_better or None)
    show(comparison, comparison.fit(fit) if fit else None, files, as_json)


def show(comparison: "Comparison", fit: "PowerLaw | None", files: list[Location], as_json: bool) -> None:
    if as_json:
        print_json(comparison.to_dict() | ({"fit": dataclasses.asdict(fit)} if fit else {}))
    else:
        print(comparison.text(), *([printable(repr(fit))] if fit else []), sep="\n", flush=True)
        if not comparison.by_item and (scores := _task_scores(comparison)):
            some = ", ".join(scores[:6]) + (", …" if scores[6:] else "")
            say(f"The runs have benchmark scores too. Give --metric {some}")
    for warning in comparison.warnings:
        warn(warning)
    for path in files:
        comparison.save(path, fit=fit)
        say(f"Wrote {path}")


def _task_scores(comparison: "Comparison") -> list[str]:
    """Only a task's metrics come with a standard error."""
    rows = (row for group in comparison.groups for run in group.runs.values() for row in run.last_rows)
    names = (name.replace("_stderr", "", 1) for row in rows for name in row if "_stderr" in name)
    return [name for name in dict.fromkeys(names) if name.startswith("eval_") and name != comparison.metric]
