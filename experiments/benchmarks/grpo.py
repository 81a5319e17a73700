"""A whole GRPO step, with its rollouts and rewards, taking turns with TRL's on the same model and prompts."""

import json
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import jax

from treadle.errors import InputError
from treadle.experiments.benchmarks.harness import (
    CLOCKS,
    PAUSE,
    answering,
    interval,
    start_on_one_device,
    twin_command,
)
from treadle.experiments.recipes import grpo
from treadle.parallel.cluster.watchdog import Watchdog
from treadle.research.config.run import Config
from treadle.research.loop.experiment import resolve
from treadle.research.loop.supply import supply_for
from treadle.research.objectives.grpo.config import Grpo
from treadle.research.runs.metrics import MetricsWriter

SETTINGS = {"batch_size": 16, "objective.max_tokens": 64, "objective.completions_every": 0, "data.holdout": 0}
PROBLEM = (
    "A mill has {} looms, and each weaves {} metres of cloth a day. It sells {} metres every evening and "
    "stores the rest. How many metres does it store in {} days? Think step by step, and end with the number."
)


def letters(completion: str, record: dict[str, Any]) -> int:
    """It costs nothing, and few groups tie. The twin has the same."""
    return len(set(completion))


def bench(model: str, changes: dict[str, str], *, turns: int) -> dict[str, Any]:
    """Median seconds by both clocks. Each side's first turn warms up, and is left out."""
    start_on_one_device()
    draw = random.Random(0)
    questions = (PROBLEM.format(*(draw.randrange(11, 100) for _ in range(4))) for _ in range(256))
    records = [{"prompt": [{"role": "user", "content": question}]} for question in questions]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "prompts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        given = {"init_from": model, "data.train": folder / "prompts.jsonl", "objective.rewards": letters}
        config = grpo().override(SETTINGS | given | changes)
        command = twin_command(json.dumps(_job(config, folder)), script="grpo_twin.py", needs=["trl"])
        our_turn, ours, theirs = _OurTurn(config, folder), [], []
        with answering(command) as ask:
            for _ in range(1 + turns):
                time.sleep(PAUSE)
                ours.append(our_turn())
                time.sleep(PAUSE)
                theirs.append(ask("step"))
    report = {
        "model": model,
        "device": jax.devices()[0].device_kind,
        "completions": config.largest_batch,
        "treadle": _medians(ours[1:]),
        "trl": _medians(theirs[1:]),
    }
    for clock in CLOCKS:
        ratios = [other[clock] / own[clock] for own, other in zip(ours[1:], theirs[1:], strict=True)]
        report[f"{clock}_ratio"] = statistics.median(ratios)
        report[f"{clock}_ratio_interval"] = interval(ratios)
    return report


class _OurTurn:
    """A step as the trainer takes it."""

    def __init__(self, config: Config, folder: Path) -> None:
        experiment = resolve(config)
        assert experiment.origin
        self._program = program = experiment.detached()
        self._state = program.initialize(experiment.origin.weights(program.network, program.key(0)))
        supply, self._done = supply_for(program, experiment.corpus), 0
        metrics = MetricsWriter(folder, 0)
        supply.open(self._state, folder, metrics, Watchdog(config.cluster))
        metrics.close()
        self._feed = supply.feed(0, lambda: self._state["weights"]).__enter__()

    def __call__(self) -> dict[str, float]:
        began = {name: clock() for name, clock in CLOCKS.items()}
        batch = next(self._feed)
        rollouts = time.perf_counter() - began["wall"]
        self._state, metrics = jax.block_until_ready(self._program.step(self._state, batch, self._done))
        self._done += 1
        seconds = {name: clock() - began[name] for name, clock in CLOCKS.items()}
        return seconds | {"rollouts": rollouts, "length": float(metrics["length"])}


def _job(config: Config, folder: Path) -> dict[str, Any]:
    """What the twin needs to take the same step."""
    own, has_gpu = config.objective, jax.default_backend() == "gpu"
    if not isinstance(own, Grpo) or not own.max_tokens or own.environment or own.span > 1:
        raise InputError(
            "This benchmark is for GRPO with max_tokens, one turn, and new rollouts at each step."
        )
    return {
        "model": str(config.init_from).removeprefix("hf:"),
        "prompts": str(folder / "prompts.jsonl"),
        "settings": {
            "output_dir": str(folder / "trl"),
            "per_device_train_batch_size": config.largest_batch,
            "num_generations": own.group_size,
            "max_completion_length": own.max_tokens,
            "temperature": own.temperature,
            "beta": own.beta,
            "learning_rate": config.optim.lr,
            "use_cpu": not has_gpu,
            "bf16": config.precision == "bf16" or (has_gpu and config.precision == "auto"),
        },
    }


def _medians(turns: list[dict[str, float]]) -> dict[str, float]:
    return {name: statistics.median(turn[name] for turn in turns) for name in turns[0]}
