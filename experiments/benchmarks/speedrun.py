"""The time to a loss, as whole processes: `speedrun-cpu` against nanoGPT's recipe in PyTorch."""

import json
import tempfile
from pathlib import Path
from typing import Any

from treadle.errors import InputError
from treadle.experiments.benchmarks.harness import (
    python,
    run_process,
    twin_command,
)
from treadle.research.loop.metrics import Metrics
from treadle.terminal import say

_ON_THE_CPU = {"JAX_PLATFORMS": "cpu"}


def bench(text: Path, seeds: int, twin_steps: int = 2000, overrides: tuple[str, ...] = ()) -> dict[str, Any]:
    """Both train on the first 90% of `text` and are scored on the rest. Each of our runs has empty caches."""
    if not text.is_file():
        raise InputError(f"{text} is not a file. Give one plain text file, such as Tiny Shakespeare.")
    say("Training the PyTorch twin")
    cost, output = run_process(twin_command("nanogpt", str(text), str(twin_steps)), _ON_THE_CPU)
    twin, runs = {"seconds": cost["seconds"], "loss": json.loads(output)["loss"]}, []
    for seed in range(seeds):
        say(f"Training speedrun-cpu with seed {seed}")
        with tempfile.TemporaryDirectory() as folder:
            arguments = [
                "speedrun-cpu",
                f"seed={seed}",
                *overrides,
                "--data",
                str(text),
                "--out",
                f"{folder}/run",
            ]
            caches = {"TREADLE_CACHE": f"{folder}/cache", "JAX_COMPILATION_CACHE_DIR": f"{folder}/xla"}
            cost, _ = run_process(python("-m", "treadle", "train", *arguments), _ON_THE_CPU | caches)
            *_, loss = Metrics(f"{folder}/run")["eval_loss"].values()
        runs.append({"seed": seed, "seconds": cost["seconds"], "loss": loss})
    return {"twin": twin, "runs": runs, "ratio": twin["seconds"] / max(run["seconds"] for run in runs)}
