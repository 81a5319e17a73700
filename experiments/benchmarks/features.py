"""What a feature adds to a step: experts beside a dense model, and diagnostics beside a plain step."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from treadle.experiments.benchmarks.harness import (
    interval,
    take_turns,
    timed,
)
from treadle.experiments.benchmarks.step import shapes
from treadle.experiments.recipes import tiny
from treadle.research.config.run import Config
from treadle.research.training.program import Program

EXPERTS, TOP_K, EXPERT_WIDTH = 64, 4, 128
SHAPE = {
    "batch_size": 16,
    "seq_len": 256,
    "model": {"vocab_size": 256, "layers": 2, "width": 256, "init_std": 0.02},
}


def bench_experts(turns: int) -> dict[str, Any]:
    """Median seconds of a whole step on the first device. The two take turns, on random tokens."""
    models = {
        "dense": {"mlp_width": TOP_K * EXPERT_WIDTH},
        "experts": {"mlp_width": EXPERT_WIDTH, "experts": EXPERTS, "top_k": TOP_K},
    }
    base = Config().override(SHAPE)
    programs = {
        name: Program(base.override({"model": model}), jax.devices()[:1]) for name, model in models.items()
    }
    times = take_turns({name: timed(_stepper(program)) for name, program in programs.items()}, turns)
    medians = {name: own.median for name, own in times.items()}
    return {
        "seconds": medians,
        "ratio": medians["experts"] / medians["dense"],
        "active_parameters": {name: program.network.active_parameters for name, program in programs.items()},
    }


def bench_diagnostics(turns: int) -> dict[str, Any]:
    """On the first device. A CPU is timed by the process's own clock, which other load disturbs less."""
    if (platform := jax.default_backend()) == "cpu":
        short = tiny().override({"model.vocab_size": 257})
        rows = {"tiny, long rows": 1024, "tiny, in tiles": 4096}
        configs = {"tiny": short} | {
            name: short.override({"batch_size": 1, "seq_len": length}) for name, length in rows.items()
        }
    else:
        configs = {name: config for name, (config, _) in shapes(platform).items()}
    return {"shapes": {name: measure(config, turns) for name, config in configs.items()}}


def measure(config: Config, turns: int) -> dict[str, Any]:
    program = Program(config, jax.devices()[:1])
    clock = "cpu" if program.platform == "cpu" else "wall"
    step = _stepper(program)
    contenders = {
        "plain": timed(partial(step, diagnosed=False), clock),
        "diagnosed": timed(partial(step, diagnosed=True), clock),
    }
    times = take_turns(contenders, turns, alternate=True)
    costs = [ratio - 1 for ratio in times["diagnosed"].over(times["plain"])]
    shape = [config.largest_batch, config.seq_len]
    return {"batch": shape, "cost": statistics.median(costs), "interval": interval(costs)}


def _stepper(program: Program) -> Callable[..., None]:
    """A function that takes a step on random tokens, and waits for it."""
    state, config = program.initialize(), program.config
    tokens = np.random.default_rng(0).integers(
        256, size=(config.largest_batch, config.seq_len + 1), dtype=np.int32
    )
    batch = jax.device_put({"inputs": tokens[:, :-1], "targets": tokens[:, 1:]}, program.batch_sharding)

    def step(**options: bool) -> None:
        nonlocal state
        state, _ = jax.block_until_ready(program.step(state, batch, 0, **options))

    return step
