"""The time to a loss, as whole processes: `speedrun-cpu` against nanoGPT's recipe in PyTorch."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from treadle.errors import InputError, TreadleError
from treadle.experiments.benchmarks.reference import twin_command
from treadle.research.loop.metrics import Metrics
from treadle.terminal import say


def bench(text: Path, seeds: int, twin_steps: int = 2000, overrides: tuple[str, ...] = ()) -> dict[str, Any]:
    """Both train on the first 90% of `text` and are scored on the rest. Each of our runs has empty caches."""
    if not text.is_file():
        raise InputError(f"{text} is not a file. Give one plain text file, such as Tiny Shakespeare.")
    say("Training the PyTorch twin")
    seconds, output = _timed(twin_command("nanogpt", str(text), str(twin_steps)), {})
    twin, runs = {"seconds": seconds, "loss": json.loads(output)["loss"]}, []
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
            seconds, _ = _timed([sys.executable, "-m", "treadle", "train", *arguments], caches)
            *_, loss = Metrics(f"{folder}/run")["eval_loss"].values()
        runs.append({"seed": seed, "seconds": seconds, "loss": loss})
    return {"twin": twin, "runs": runs, "ratio": twin["seconds"] / max(run["seconds"] for run in runs)}


def _timed(command: list[str], settings: dict[str, str]) -> tuple[float, str]:
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | settings
    began = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise TreadleError(f"A contender failed:\n{done.stderr[-2000:]}")
    return time.perf_counter() - began, done.stdout
