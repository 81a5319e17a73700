"""A step with many experts, beside a dense one with the same active weights."""

import statistics
import time
from typing import Any

import jax
import numpy as np

from treadle.research.config import Config
from treadle.research.training.program import Program

EXPERTS, TOP_K, EXPERT_WIDTH = 64, 4, 128
SHAPE = {
    "batch_size": 16,
    "seq_len": 256,
    "model": {"vocab_size": 256, "layers": 2, "width": 256, "init_std": 0.02},
}


def bench(turns: int) -> dict[str, Any]:
    """Median seconds of a whole step on the first device. The two take turns, on random tokens."""
    models = {
        "dense": {"mlp_width": TOP_K * EXPERT_WIDTH},
        "experts": {"mlp_width": EXPERT_WIDTH, "experts": EXPERTS, "top_k": TOP_K},
    }
    base = Config().override(SHAPE)
    programs = {
        name: Program(base.override({"model": each}), jax.devices()[:1]) for name, each in models.items()
    }
    states = {name: each.initialize() for name, each in programs.items()}
    tokens = np.random.default_rng(0).integers(
        256, size=(base.largest_batch, base.seq_len + 1), dtype=np.int32
    )
    batch = jax.device_put(
        {"inputs": tokens[:, :-1], "targets": tokens[:, 1:]}, programs["dense"].batch_sharding
    )
    seconds: dict[str, list[float]] = {name: [] for name in programs}
    for turn in range(turns + 1):  # The first compiles.
        for name, program in programs.items():
            began = time.perf_counter()
            states[name] = jax.block_until_ready(program.step(states[name], batch, turn)[0])
            seconds[name].append(time.perf_counter() - began)
    medians = {name: statistics.median(each[1:]) for name, each in seconds.items()}
    return {
        "seconds": medians,
        "ratio": medians["experts"] / medians["dense"],
        "active_parameters": {name: each.network.active_parameters for name, each in programs.items()},
    }
