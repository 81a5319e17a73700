"""LoRA's training step, taking turns with peft's on the same model and batch."""

import json
import statistics
import time
from typing import Any

import jax
import numpy as np

from treadle.errors import InputError
from treadle.experiments.benchmarks.reference import PAUSE, answering, twin_command
from treadle.experiments.benchmarks.step import _peak_bytes, interval
from treadle.experiments.lora_recipes import lora_cpu
from treadle.parallel.cluster.config import ClusterConfig
from treadle.parallel.cluster.start import start
from treadle.research.loop.experiment import resolve
from treadle.research.training.program import Program


def bench(model: str, changes: dict[str, str], *, turns: int, clock: str) -> dict[str, Any]:
    """Median seconds by `clock`, "wall" or "cpu". Each side's first turn warms up, and is left out."""
    start(ClusterConfig(memory_fraction=0.5))  # On a GPU, the twin needs the other half.
    if jax.device_count() > 1:
        raise InputError("This benchmark is for one device. Choose a GPU with CUDA_VISIBLE_DEVICES.")
    origin = resolve(lora_cpu().override({"init_from": model} | changes)).origin
    assert origin
    config = origin.config
    if config.lora is None or config.lora.targets != ("*",):
        raise InputError("This benchmark adapts every linear layer. Leave lora.targets as it is.")
    shape = (config.largest_batch, config.seq_len + 1)
    tokens = np.random.default_rng(0).integers(origin.tokenizer.vocab_size, size=shape, dtype=np.int32)
    rows = {"inputs": tokens[:, :-1], "targets": tokens[:, 1:]}
    job: dict[str, Any] = {
        "model": model.removeprefix("hf:"),
        "device": "cuda" if jax.default_backend() == "gpu" else "cpu",
    }
    job |= {"rank": config.lora.rank, "alpha": config.lora.alpha, "lr": config.optim.lr}
    command = twin_command(json.dumps(job), script="lora_twin.py", needs=["transformers", "peft"])

    program = Program(config, jax.devices())
    state = program.initialize(origin.weights(program.network, program.key(0)))
    batch = jax.device_put(rows, program.batch_sharding)
    now, ours, theirs = time.perf_counter if clock == "wall" else time.process_time, [], []
    with answering(command) as ask:
        for _ in range(turns + 1):
            time.sleep(PAUSE)
            began = now()
            state, metrics = jax.block_until_ready(program.step(state, batch, 0))
            ours.append({clock: now() - began, "loss": float(metrics["loss"])})
            time.sleep(PAUSE)
            theirs.append(ask(json.dumps(tokens.tolist())))
    ratios = [b[clock] / a[clock] for a, b in zip(ours[1:], theirs[1:], strict=True)]

    def side(steps: list[dict[str, float]], trained: int, peak_bytes: int) -> dict[str, float]:
        seconds = statistics.median(each[clock] for each in steps[1:])
        return {"seconds": seconds, "peak_bytes": peak_bytes, "trained": trained, "loss": steps[0]["loss"]}

    return {
        "model": model,
        "device": jax.devices()[0].device_kind,
        "batch": [config.largest_batch, config.seq_len],
        "clock": clock,
        "ratio": statistics.median(ratios),
        "ratio_interval": interval(ratios),
        "treadle": side(ours, sum(each.size for each in program.moments.trained.values()), _peak_bytes()),
        "peft": side(theirs, theirs[-1]["trained"], theirs[-1]["peak_bytes"]),
    }
