"""Replays a run up to one step, and takes that step apart by row and by layer. It writes nothing."""

import math
import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any

import jax
import numpy as np
from rich.progress import track

from treadle.data.corpus import Corpus
from treadle.data.describe import describe_step, origin_of, spelled
from treadle.data.feed import open_feed
from treadle.errors import InputError
from treadle.parallel.cluster import group
from treadle.parallel.cluster.start import start
from treadle.research.display.table import DisplayTable, escape_html
from treadle.research.inference.origin import open_origin, read_starting
from treadle.research.loop.changes import differences, planned_changes
from treadle.research.loop.experiment import in_first_directory, stored_config
from treadle.research.loop.growing import stored_course
from treadle.research.runs.checkpoints import read_state
from treadle.research.runs.index import saved_steps
from treadle.research.runs.metrics import read_metrics
from treadle.research.training import diagnostics
from treadle.research.training.attribution import by_row
from treadle.research.training.program import Program, State
from treadle.storage import Location, locate
from treadle.terminal import console, plural, printable, say, warn

RECENT_ROWS = 5
SHOWN_ROWS = 8
SHOWN_TEXT = 300


def largest_spike(rows: Sequence[dict[str, Any]], changes: Sequence[int] = ()) -> int:
    """The first step that was skipped, or else the one whose loss most exceeds that of the rows before.

    No step is compared with a row from before one of the `changes`, which are planned.
    """
    rows = [row for row in rows if "loss" in row]
    if skipped := [row["step"] for row in rows if row.get("skipped") or row["loss"] is None]:
        return skipped[0]
    rises = {}
    for at, row in enumerate(rows[1:], 1):
        step = row.get("loss_max_step", row["step"])
        since = max((change for change in changes if change < step), default=0)
        recent = [row["loss"] for row in rows[max(0, at - RECENT_ROWS) : at] if row["step"] > since]
        if recent:
            # While the loss falls fast, the median lags. The last row then bounds what counts as a rise.
            rises[step] = row.get("loss_max", row["loss"]) - min(statistics.median(recent), recent[-1])
    if max(rises.values(), default=0) <= 0:
        raise InputError(
            "The logged loss never rises, so there is no spike to find. Name a step with --step."
        )
    return max(rises, key=rises.__getitem__)


@dataclass(frozen=True, repr=False)
class Spike:
    """One step of a run, replayed. It shows itself as a report."""

    step: int
    checkpoint: int
    """The step that the replay began from. At 0, it began from the first weights."""
    steps: list[dict[str, Any]]
    """This step and those around it: `step`, `loss`, `grad_norm`, `update_norm` and the `logged_loss`."""
    rows: list[dict[str, Any]]
    """The batch's rows, the largest `gradient_share` first. Each has its `loss`, `text` and `documents`."""
    sizes: dict[str, dict[str, dict[str, float]]]
    """By layer or weight, and then by diagnostic: its `value`, and the `usual` one of the steps around."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        return "\n\n".join(f"{printable(words)}\n{table or ''}".rstrip() for words, table in self._sections())

    def _repr_html_(self) -> str:
        return "".join(
            f'<p style="white-space:pre-wrap">{escape_html(words)}</p>{table._repr_html_() if table else ""}'
            for words, table in self._sections()
        )

    def _sections(self) -> list[tuple[str, DisplayTable | None]]:
        start = f"the checkpoint of step {self.checkpoint:,}" if self.checkpoint else "the first weights"
        measures = ("loss", "logged_loss", "grad_norm", "update_norm")
        steps = [
            (
                f"{step['step']:,}{' *' if step['step'] == self.step else ''}",
                *(_number(step[name]) for name in measures),
            )
            for step in self.steps
        ]
        rows = [
            (
                row["row"],
                _number(row["loss"]),
                _number(row["grad_norm"]),
                f"{share:z.0%}" if math.isfinite(share := row["gradient_share"]) else None,
                origin_of(_worst(row)),
            )
            for row in self.rows[:SHOWN_ROWS]
        ]
        kinds = list(dict.fromkeys(kind for size in self.sizes.values() for kind in size))
        sizes = [
            (part, *(_beside_usual(size.get(kind)) for kind in kinds)) for part, size in self.sizes.items()
        ]
        first, losses = self.rows[0], [row["loss"] for row in self.rows]
        text = _worst(first)["text"]
        text = text[:SHOWN_TEXT] + ("…" if len(text) > SHOWN_TEXT else "")
        return [
            (f"Step {self.step:,}, replayed from {start}:", DisplayTable(("step", *measures), steps)),
            (
                f"Its rows, by their share of the gradient ({len(rows)} of {len(self.rows):,}). "
                f"The median row's loss is {_number(statistics.median(losses))}.",
                DisplayTable(("row", "loss", "grad_norm", "share", "worst document"), rows),
            ),
            (
                "Its layers, and each size as a multiple of its median in the steps around:",
                DisplayTable(("", *kinds), sizes),
            ),
            (
                f"Row {first['row']}, from {origin_of(_worst(first))}:\n{text}",
                None,
            ),
        ]


def badness(value: float) -> float:
    """For sorting, where NaN is worst of all."""
    return math.inf if math.isnan(value) else value


def _worst(row: dict[str, Any]) -> dict[str, Any]:
    return max(row["documents"], key=lambda part: badness(part["excess_nats"]))


def _number(value: float | None) -> str | None:
    return None if value is None else f"{value:.4g}"


def _beside_usual(size: dict[str, float] | None) -> str | None:
    if size is None:
        return None
    return f"{size['value']:.3g}" + (f" ({size['value'] / size['usual']:.1f}×)" if size["usual"] > 0 else "")


AROUND = 4  # Steps on either side, which show what is usual.
DRIFT = 0.01  # Of the loss. Rounding on another mesh stays far below it, unless the run is chaotic.


def replay(
    run: str | os.PathLike[str], step: int | None = None, overrides: Mapping[str, Any] | None = None
) -> Spike:
    """Shows which rows and layers carried a step of a run: by default, its largest spike.

    It trains from the newest checkpoint before that step. A job may be writing the run. `overrides` are
    keys that are free on a resume, such as `{"mesh.fsdp": 1}` for fewer devices than the run had.
    """
    folder = locate(run).absolute()
    stored = stored_config(folder)
    config = stored.override(overrides or {})
    if changed := differences(stored.to_dict(), config.to_dict()):
        raise InputError(f"With another {', '.join(changed)}, it would be another run. Leave that out.")
    if config.diloco:
        raise InputError(
            "A replay does not work with diloco. Branch from a checkpoint with diagnostics_every=1."
        )
    start(config.cluster, deterministic=config.deterministic)
    logged, saved = group.once(lambda: (read_metrics(folder), saved_steps(folder)))
    step = largest_spike(logged, planned_changes(config)) if step is None else step
    if not 1 <= step <= config.steps:
        raise InputError(f"{folder} has no step {step:,}. Choose one from 1 to {config.steps:,}.")
    course = stored_course(folder, config)
    corpus = course.corpus(step - 1)
    _ = corpus.readable  # It may refuse, and nothing is read yet.
    with in_first_directory(folder):
        program = course.experiment.detached()
        began, state = _state_before(folder, program, [earlier for earlier in saved if earlier < step])
    if began:
        read_starting(program, folder)
    say(f"Replaying {plural(step - began, 'step')} to reach step {step:,}.")
    results = {}
    with ExitStack() as feeds:
        for done in _with_bar(range(began, min(step + AROUND, config.steps)), "steps"):
            if done in config.growths:
                state = course.grow(program, state, done)
            if done in (began, *config.growths):
                batches = course.corpus(done).readable
                feed = feeds.enter_context(open_feed("numpy", batches, program.batch_sharding, done))
            batch, near = next(feed), abs(done + 1 - step) <= AROUND
            if done + 1 == step:
                rows = _rows(program.at(done), state, corpus, batch, step)
            state, metrics = program.step(state, batch, done, diagnosed=near)
            numbers = diagnostics.numbers(metrics)
            if near:
                results[done + 1] = numbers
    return Spike(step, began, _steps(results, logged), rows, _sizes(results, step))


def _state_before(folder: Location, program: Program, saved: list[int]) -> tuple[int, State]:
    if saved:
        return read_state(folder, program.saved_state, saved, program.network.fixed)
    origin, first = program.config.init_from, program.at(0)
    return 0, first.initialize(
        open_origin(program.config).read(first.network, first.key(0)) if origin else None
    )


def _with_bar(items: range, name: str) -> Iterable[int]:
    return track(
        items, name, console=console, transient=True, disable=not console.is_terminal or console.is_jupyter
    )


def _rows(program: Program, state: State, corpus: Corpus, batch: Any, step: int) -> list[dict[str, Any]]:
    described, rows = describe_step(corpus, step)["rows"], []
    measure = by_row(program, state["weights"], batch, step - 1)
    measured = [jax.device_get(measure(number)) for number in _with_bar(range(len(described)), "rows")]
    nats_BxT = np.stack([measure.pop("nats") for measure in measured])
    counted_BxT = np.array([row.get("weights", np.ones_like(row["targets"])) for row in described]) > 0
    usual = np.ma.masked_invalid(nats_BxT[counted_BxT]).mean() or 0.0
    # A row's first token is no target.
    excess_BxT = np.pad(np.where(counted_BxT, nats_BxT - usual, 0), ((0, 0), (1, 0)))
    for number, (row, measures) in enumerate(zip(described, measured, strict=True)):
        tokens = [row["inputs"][0], *row["targets"]]
        ends = np.cumsum([document["tokens"] for document in row["documents"]])
        documents = [
            document
            | {
                "excess_nats": float(excess_BxT[number, span].sum()),
                "text": spelled(corpus, tokens[span]),
            }
            for document, end in zip(row["documents"], ends, strict=True)
            for span in [slice(end - document["tokens"], end)]
        ]
        about = {"row": number, "source": row["source"], "text": row["text"], "documents": documents}
        rows.append(about | {name: value.item() for name, value in measures.items()})
    whole = sum(row["gradient_share"] for row in rows)
    for row in rows:
        row["gradient_share"] = row["gradient_share"] / whole if whole else math.nan
    # One row that is not finite spoils every share, and its own gradient then tells it from the rest.
    return sorted(rows, key=lambda row: (-badness(row["gradient_share"]), -badness(row["grad_norm"])))


def _steps(results: dict[int, dict[str, Any]], logged: list[dict[str, Any]]) -> list[dict[str, Any]]:
    known = {row["loss_max_step"]: row["loss_max"] for row in logged if "loss_max_step" in row}
    known |= {row["step"]: row["loss"] for row in logged if row.get("loss") is not None}
    for step in sorted(known.keys() & results.keys()):
        if not math.isclose(loss := results[step]["loss"], known[step], rel_tol=DRIFT):
            warn(
                f"The replay's loss at step {step:,} is {loss:.4g}, and the run logged {known[step]:.4g}. "
                "The code has changed, rounding has grown on other devices, or the hardware made a fault."
            )
            break
    return [
        {"step": step, "logged_loss": known.get(step)}
        | {name: row[name] for name in ("loss", "grad_norm", "update_norm")}
        for step, row in results.items()
    ]


def _sizes(results: dict[int, dict[str, Any]], step: int) -> dict[str, dict[str, dict[str, float]]]:
    sizes: dict[str, dict[str, dict[str, float]]] = {}
    for kind in diagnostics.KINDS:
        for name, value in results[step].items():
            if name.startswith(f"{kind}/"):
                others = [row.get(name, math.nan) for other, row in results.items() if other != step]
                usual = statistics.median(
                    [number for number in others if math.isfinite(number)] or [math.nan]
                )
                sizes.setdefault(name.partition("/")[2], {})[kind] = {"value": value, "usual": usual}
    return dict(sorted(sizes.items(), key=lambda item: not item[0].startswith("layers.")))
