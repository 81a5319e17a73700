"""Replays a run up to one step, and takes that step apart by row and by layer. It writes nothing."""

import math
import os
import statistics
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from rich.progress import track

from treadle.data.corpus import Corpus
from treadle.data.describe import describe_step, spelled
from treadle.data.feed import open_feed
from treadle.errors import InputError
from treadle.parallel.cluster import group
from treadle.parallel.cluster.start import start
from treadle.research.analysis.spikes import Spike, badness, largest_spike
from treadle.research.inference.frozen import read_starting
from treadle.research.inference.origin import open_origin
from treadle.research.loop.changes import differences, planned_changes
from treadle.research.loop.experiment import in_first_directory, resolve_stored, stored_config
from treadle.research.runs.checkpoints import read_state
from treadle.research.runs.index import saved_steps
from treadle.research.runs.metrics import read_metrics
from treadle.research.training import diagnostics
from treadle.research.training.attribution import by_row
from treadle.research.training.program import Program, State
from treadle.storage import Location, locate
from treadle.terminal import console, plural, say, warn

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
    start(config.cluster, deterministic=config.deterministic)
    logged, saved = group.once(lambda: (read_metrics(folder), saved_steps(folder)))
    step = largest_spike(logged, planned_changes(config)) if step is None else step
    if not 1 <= step <= config.steps:
        raise InputError(f"{folder} has no step {step:,}. Choose one from 1 to {config.steps:,}.")
    experiment = resolve_stored(folder, config)
    corpus, batches = experiment.corpus, experiment.corpus.readable
    with in_first_directory(folder):
        program = experiment.detached()
        began, state = _state_before(folder, program, [each for each in saved if each < step])
    if began:
        read_starting(program, folder)
    say(f"Replaying {plural(step - began, 'step')} to reach step {step:,}.")
    results = {}
    with open_feed("numpy", batches, program.batch_sharding, began) as feed:
        for done in _with_bar(range(began, min(step + AROUND, config.steps)), "steps"):
            batch, near = next(feed), abs(done + 1 - step) <= AROUND
            if done + 1 == step:
                rows = _rows(program.at(done), state, corpus, batch, step)
            state, metrics = program.step(state, batch, done, diagnosed=near)
            found = diagnostics.numbers(metrics)
            if near:
                results[done + 1] = found
    return Spike(step, began, _steps(results, logged), rows, _sizes(results, step))


def _state_before(folder: Location, program: Program, saved: list[int]) -> tuple[int, State]:
    if saved:
        return read_state(folder, program.abstract_state, saved, program.network.fixed)
    origin = program.config.init_from
    return 0, program.initialize(
        open_origin(program.config).read(program.network, program.key(0)) if origin else None
    )


def _with_bar(items: range, name: str) -> Iterable[int]:
    return track(
        items, name, console=console, transient=True, disable=not console.is_terminal or console.is_jupyter
    )


def _rows(program: Program, state: State, corpus: Corpus, batch: Any, step: int) -> list[dict[str, Any]]:
    described, rows = describe_step(corpus, step)["rows"], []
    measure = by_row(program, state["weights"], batch, step - 1)
    measured = [jax.device_get(measure(number)) for number in _with_bar(range(len(described)), "rows")]
    nats_BxT = np.stack([each.pop("nats") for each in measured])
    counted_BxT = np.array([row.get("weights", np.ones_like(row["targets"])) for row in described]) > 0
    usual = np.ma.masked_invalid(nats_BxT[counted_BxT]).mean() or 0.0
    # A row's first token is no target.
    excess_BxT = np.pad(np.where(counted_BxT, nats_BxT - usual, 0), ((0, 0), (1, 0)))
    for number, (row, found) in enumerate(zip(described, measured, strict=True)):
        tokens = [row["inputs"][0], *row["targets"]]
        ends = np.cumsum([each["tokens"] for each in row["documents"]])
        documents = [
            each
            | {
                "excess_nats": float(excess_BxT[number, span].sum()),
                "text": spelled(corpus, tokens[span]),
            }
            for each, end in zip(row["documents"], ends, strict=True)
            for span in [slice(end - each["tokens"], end)]
        ]
        about = {"row": number, "source": row["source"], "text": row["text"], "documents": documents}
        rows.append(about | {name: value.item() for name, value in found.items()})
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
                others = [row.get(name, math.nan) for each, row in results.items() if each != step]
                usual = statistics.median([each for each in others if math.isfinite(each)] or [math.nan])
                sizes.setdefault(name.partition("/")[2], {})[kind] = {"value": value, "usual": usual}
    return dict(sorted(sizes.items(), key=lambda item: not item[0].startswith("layers.")))
