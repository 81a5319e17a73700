"""A step with each layer's diagnostics, beside the same step without."""

import statistics
import time
from typing import Any

import jax
import numpy as np

from treadle.experiments.benchmarks.step import interval, shapes
from treadle.experiments.recipes import tiny
from treadle.research.config import Config
from treadle.research.training.program import Program


def bench(turns: int) -> dict[str, Any]:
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
    clock = time.process_time if program.platform == "cpu" else time.perf_counter
    state, shape = program.initialize(), [config.largest_batch, config.seq_len]
    tokens = np.random.default_rng(0).integers(256, size=shape, dtype=np.int32)
    batch = jax.device_put({"inputs": tokens, "targets": np.roll(tokens, -1, 1)}, program.batch_sharding)
    costs = []
    for turn in range(turns + 1):  # The first compiles.
        seconds = {}
        for diagnosed in (False, True) if turn % 2 else (True, False):
            began = clock()
            state, _ = jax.block_until_ready(program.step(state, batch, 0, diagnosed=diagnosed))
            seconds[diagnosed] = clock() - began
        costs.append(seconds[True] / seconds[False] - 1)
    return {"batch": shape, "cost": statistics.median(costs[1:]), "interval": interval(costs[1:])}
