"""`treadle eval`."""

import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from treadle.cli._shared import Code, Devices, Json, Overrides, load_model, print_json
from treadle.errors import InputError
from treadle.parallel.cluster import group
from treadle.storage import Location, locate
from treadle.terminal import console, plural, say, warn

if TYPE_CHECKING:
    from treadle.research.evaluation.results import Result
    from treadle.research.evaluation.suite import Suite
    from treadle.research.inference.language_model import LanguageModel
    from treadle.research.runs.source import Run

_REPORT = """loss {loss:.5f}   perplexity {perplexity:,.3f}   bits per byte {bits_per_byte:.5f}
{tokens:,} tokens, {bytes:,} bytes, in windows of {seq_len:,} that start {stride:,} apart"""
_PATIENCE = 3600


def command(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="MODEL",
            help="A run's folder, its checkpoints/STEP, a Hugging Face or peft folder, or hf:NAME.",
        ),
    ] = None,
    data: Annotated[
        str | None, typer.Option(help="Text (file, folder or glob), records, or a prepared dataset.")
    ] = None,
    overrides: Overrides = None,
    seq_len: Annotated[
        int | None,
        typer.Option(
            min=1, help="Tokens in a window. Default: a run's own, or up to 2,048 for Hugging Face."
        ),
    ] = None,
    stride: Annotated[
        int | None,
        typer.Option(
            min=1, help="Slide the window by this many tokens, so that each target has more context."
        ),
    ] = None,
    tasks: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME|FILE,...",
            help="lm-evaluation-harness's names or YAML files, or .jsonl files of your own.",
        ),
    ] = None,
    shots: Annotated[
        int | None, typer.Option(min=0, help="Solved examples before each item. Default: the task's own.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Score only each task's first items.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Pose the tasks in the chat template.")] = False,
    delimiter: Annotated[
        str | None, typer.Option(help="What goes before each choice in your own files, such as ' '.")
    ] = None,
    reasoning_end: Annotated[
        str | None, typer.Option(help="Skip what a reply has up to this, such as '</think>'.")
    ] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(min=1, help="The longest reply, with its reasoning. Default: the task's own."),
    ] = None,
    out: Annotated[str | None, typer.Option(help="A folder or URL for each item's result.")] = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Score each checkpoint of a run as it appears, into its metrics.")
    ] = False,
    wait: Annotated[
        int | None,
        typer.Option(
            min=0, help=f"Stop following a run that is idle for so many seconds. Default: {_PATIENCE}."
        ),
    ] = None,
    download: Annotated[
        bool, typer.Option("--download", help="Only fetch the tasks' data. It needs no MODEL.")
    ] = False,
    devices: Devices = None,
    code: Code = None,
    json: Json = False,
) -> None:
    """Score a model on benchmarks, or measure its loss, perplexity and bits per byte on some data."""
    from treadle.data.paths import find
    from treadle.research.evaluation.choices import looks_like_task
    from treadle.research.evaluation.results import check_outputs
    from treadle.research.evaluation.suite import Suite, keep, make_folder, open_tasks
    from treadle.research.evaluation.task import TaskSettings

    flags: dict[str, Any] = {"data": data, "stride": stride, "tasks": tasks, "shots": shots, "limit": limit}
    flags |= {"chat": chat, "out": out, "follow": follow, "wait": wait, "download": download}
    flags |= {"delimiter": delimiter, "reasoning-end": reasoning_end, "max-tokens": max_tokens}
    _check_flags({name for name, value in flags.items() if value is not None and value is not False})
    if download:
        names = open_tasks(tasks or []).names
        return print_json({"downloaded": names}) if json else say(f"The data is here for {', '.join(names)}.")
    if model is None:
        raise InputError("Name a MODEL: a run's folder, a Hugging Face folder, or hf:NAME.")
    # Mistakes in the data and the tasks are told before any weights are read.
    if data is not None:
        find(data)
        if looks_like_task(locate(data)):
            warn(f"--data gives the loss on the text of {data}. To score its choices, use --tasks.")
    opened = open_tasks(tasks) if tasks else None
    if opened and out:
        check_outputs(opened.names, locate(out))
    run, patience = (
        Path(model) if model.startswith("hf:") else locate(model),
        _PATIENCE if wait is None else wait,
    )
    if follow:
        _await_run(model, run, patience)
    context = [f"seq_len={seq_len}"] if tasks and seq_len else []
    changes = [*(overrides or []), *context]
    lm = load_model(model, changes, code, devices)
    scores: dict[str, Any] = {}
    lines = []
    if opened:
        pose = partial(Suite, opened, TaskSettings(shots, limit, chat, delimiter, reasoning_end, max_tokens))
        suite = pose(lm.tokenizer, lm.context)
        suite.agree()
        if follow:
            return _follow(run, suite, _scorer(run, lm, suite, pose, changes), patience, json)
        if out:
            make_folder(locate(out))
        results = _score(lm, suite)
        if out:
            keep(results, locate(out))
        scores["tasks"] = _summaries(results)
        lines.append(_table(results))
    if data is not None:
        with _progress("Evaluating") as update:
            scores |= lm.evaluate(
                data, seq_len=seq_len, stride=stride, on_batch=lambda total: update(total=total, advance=1)
            )
        lines.append(_REPORT.format(**scores))
    if group.rank() == 0:
        print_json(scores) if json else print("\n\n".join(lines))
    return None


def _check_flags(given: set[str]) -> None:
    if not given & {"data", "tasks"}:
        raise InputError("Give --tasks for benchmarks, or --data for the loss on some text.")
    posing = ("shots", "limit", "chat", "delimiter", "reasoning-end", "max-tokens")
    needs = dict.fromkeys((*posing, "out", "follow", "download"), "tasks")
    for flag, needed in (needs | {"stride": "data", "wait": "follow"}).items():
        if flag in given and needed not in given:
            raise InputError(f"--{flag} has no effect without --{needed}. Add that, or leave --{flag} out.")
    for flag, other in (("follow", "data"), ("follow", "out"), ("download", "data"), ("download", "follow")):
        if {flag, other} <= given:
            raise InputError(f"--{flag} does not go with --{other}. Use a command for each.")


def _await_run(model: str, run: Location, patience: int) -> None:
    from treadle.research.loop.following import wait_for_checkpoint
    from treadle.storage import read_json

    foreign = (run / "config.json").is_file() and "format" not in read_json(run / "config.json")
    if foreign or model.startswith("hf:") or run.absolute().parent.name == "checkpoints":
        raise InputError(f"--follow takes a run's folder, and {model} is not one. Leave --follow out.")
    if not wait_for_checkpoint(run, patience):
        raise InputError(f"{model} has no checkpoint, and is not training. Check the path, or raise --wait.")


def _scorer(
    run: Location, lm: "LanguageModel", suite: "Suite", pose: Callable[..., "Suite"], changes: list[str]
) -> Callable[["Run"], list["Result"]]:
    """Scores a run's checkpoints with `lm`, and with another only where the run has grown."""

    def score(checkpoint: "Run") -> list["Result"]:
        nonlocal lm, suite
        lm.weights = {}  # Frees the devices' memory first.
        if not lm.take_weights(checkpoint):
            lm = load_model(str(run / "checkpoints" / str(checkpoint.step)), changes, None, None)
            suite = pose(lm.tokenizer, lm.context)
        return _score(lm, suite)

    return score


def _follow(
    run: Location, suite: "Suite", score: Callable[["Run"], list["Result"]], patience: int, json: bool
) -> None:
    from treadle.research.loop.following import follow

    steps = {}
    for step, results in follow(run, suite, score, patience):
        steps[step] = _summaries(results)
        if not json:
            print(f"Step {step:,}\n{_table(results)}\n", flush=True)
    if json:
        print_json({"tasks": steps[max(steps)] if steps else {}, "steps": steps})


def _score(lm: "LanguageModel", suite: "Suite") -> list["Result"]:
    """With a bar on a terminal, and elsewhere a line a minute."""
    spoke = time.monotonic()

    def on_part(done: int) -> None:
        nonlocal spoke
        update(total=suite.size, completed=done)
        if not console.is_terminal and done < suite.size and time.monotonic() > spoke + 60:
            spoke = time.monotonic()
            say(f"Scored {done:,} of {suite.size:,} requests.")

    with _progress("Scoring") as update:
        return suite.score(lm, on_part)


def _summaries(results: list["Result"]) -> dict[str, Any]:
    return {result.name: result.summary() for result in results}


def _table(results: list["Result"]) -> str:
    from treadle.research.display.table import DisplayTable
    from treadle.research.evaluation.results import stderr_of

    def show(value: float | None, sign: str = "") -> str:
        return "" if value is None or value != value else f"{sign}{value:,.4f}"

    rows = [
        (
            *((result.name, f"{len(result.items):,}", result.shots) if not number else ("", "", "")),
            metric,
            show(result.scores[metric]),
            show(result.scores[stderr_of(metric)], "± "),
        )
        for result in results
        for number, metric in enumerate(result.higher_is_better)
    ]
    table = DisplayTable(("task", "items", "shots", "metric", "score", "standard error"), rows)
    notes = [
        f"{result.name}: the model did not see the start of {plural(result.truncated, 'item')}."
        for result in results
        if result.truncated
    ]
    return "\n".join([repr(table), *notes])


@contextlib.contextmanager
def _progress(label: str) -> Iterator[Callable[..., None]]:
    from rich.progress import Progress

    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(label, total=None)
        yield lambda **changes: bar.update(task, **changes)
