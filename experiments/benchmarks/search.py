"""What `sweep --prune` costs and finds, beside the full search and Optuna's Hyperband on the same trials.

Hyperband is Optuna's own pruner. It is shown the full search's validation curves, one trial after another,
so that it needs no training of its own.
"""

import importlib.util
import math
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import treadle
from treadle.errors import InputError
from treadle.experiments.benchmarks.harness import python, run_process
from treadle.research.config.run import Config, parse_overrides

EVALUATIONS = 27
"""In each trial. Hyperband then has rungs after 1, 3 and 9 of them, and four brackets."""
STUDIES = 50
"""Hyperband assigns trials to brackets by the study's name, so it is replayed under so many."""
SPACES: dict[str, dict[str, Any]] = {
    "adamw": {
        "changes": {"optim.name": "adamw", "optim.lr": 1e-3, "schedule.kind": "cosine"},
        "grid": {
            "optim.lr": "log:1e-4..3e-2",
            "optim.weight_decay": "log:1e-3..1",
            "schedule.warmup": "0.01..0.2",
        },
        "samples": 26,
    },
    "muon": {
        "grid": {
            "optim.lr": [3e-3, 1e-2, 3e-2],
            "optim.weight_decay": [0, 0.1, 0.5],
            "optim.beta1": [0.8, 0.9, 0.97],
        }
    },
    "width": {
        "changes": {"optim.name": "adamw"},
        "grid": {
            "model.width": [32, 64, 128],
            "optim.lr": [1e-3, 3e-3, 1e-2],
            "schedule.kind": ["cosine", "linear", "constant"],
        },
    },
}


def bench(out: Path, changes: list[str], workers: int) -> dict[str, Any]:
    """`changes` are KEY=VALUE, for the config that all the spaces vary."""
    if importlib.util.find_spec("optuna") is None:
        raise InputError("This benchmark needs Optuna. Run pip install optuna.")
    if (steps := _config(changes).steps) % EVALUATIONS:
        raise InputError(f"steps must be a multiple of {EVALUATIONS}, the evaluations in each trial.")

    def work(space: str) -> None:
        command = python("-m", "treadle.experiments.benchmarks.search", out / space, *changes)
        run_process(command, {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})  # They share one device.

    # Each process keeps to one space, so that it compiles few models.
    shares = [[*SPACES][number % len(SPACES)] for number in range(max(workers, len(SPACES)))]
    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(work, shares))
    return {"steps": steps, "spaces": {name: judge(out / name) for name in SPACES}}


def _config(changes: list[str]) -> Config:
    size = {"steps": 540, "batch_size": 32, "seq_len": 128, "model.layers": 2}
    data = {"data.holdout": 0.02, "data.feed": "numpy"}
    return treadle.recipe("tiny").override(size | data).override(parse_overrides(changes))


def _work(out: Path, config: Config) -> None:
    for name, every in (("full", config.steps // EVALUATIONS), ("pruned", 0)):
        evaluated = config.override({"eval.every": every})
        treadle.sweep(evaluated, out=out / name, seeds=1, prune=name == "pruned", **SPACES[out.name])


def judge(out: Path) -> dict[str, Any]:
    """Each search is credited with the loss that its choice has in the full search."""
    full = treadle.compare(out / "full")
    losses = {variant.name: variant.mean for variant in full.variants if variant.rank and variant.mean}
    curves = {
        group.name: {row["step"]: row["eval_loss"] for row in run.rows if "eval_loss" in row}
        for group in full.groups
        for run in group.runs.values()
    }
    pruned, best = treadle.status(out / "pruned"), min(losses.values())
    found = treadle.compare(out / "pruned").best
    assert found
    studies = [hyperband(curves, f"study-{number}") for number in range(STUDIES)]
    theirs = [losses[name] for name, _ in studies]
    return {
        "trials": len(curves),
        "full": {"steps": pruned["steps_in_full"], "loss": best, "best": full.best},
        "within_1%": sum(loss <= 1.01 * best for loss in losses.values()),
        "median_loss": statistics.median(losses.values()),
        "prune": {"steps": pruned["steps_trained"], "loss": losses[found], "best": found},
        "hyperband": {
            "steps": statistics.median(steps for _, steps in studies),
            "loss": statistics.median(theirs),
            "worst_loss": max(theirs),
            "share_within_1%": statistics.fmean(loss <= 1.01 * best for loss in theirs),
        },
    }


def hyperband(curves: dict[str, dict[int, float | None]], name: str) -> tuple[str, int]:
    """The variant that a study of this `name` finds, and the steps that it trains."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    steps = max(step for curve in curves.values() for step in curve)
    pruner = optuna.pruners.HyperbandPruner(steps // EVALUATIONS, steps, reduction_factor=3)
    study, trained = optuna.create_study(study_name=name, pruner=pruner), 0
    for curve in curves.values():
        trial, step, loss = study.ask(), 0, None
        for step, loss in curve.items():
            trial.report(math.nan if loss is None else loss, step)
            if step < steps and trial.should_prune():
                break
        trained += step
        if step == steps and loss is not None:
            study.tell(trial, loss)
        else:
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
    return [*curves][study.best_trial.number], trained


if __name__ == "__main__":
    _work(Path(sys.argv[1]), _config(sys.argv[2:]))
