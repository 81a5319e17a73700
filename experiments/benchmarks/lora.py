"""LoRA's training step, taking turns with peft's on the same model and batch."""

import json
import statistics
from typing import Any

import jax
import numpy as np

from treadle.errors import InputError
from treadle.experiments.benchmarks.harness import (
    PAUSE,
    answering,
    interval,
    peak_device_bytes,
    start_on_one_device,
    take_turns,
    timed,
    twin_command,
)
from treadle.experiments.recipes import lora_cpu
from treadle.research.loop.experiment import resolve
from treadle.research.training.program import Program


def bench(model: str, changes: dict[str, str], *, turns: int, clock: str) -> dict[str, Any]:
    """Median seconds by `clock`, "wall" or "cpu". Each side's first turn warms up, and is left out."""
    start_on_one_device()
    origin = resolve(lora_cpu().override({"init_from": model} | changes)).origin
    assert origin
    config = origin.config
    if config.lora is None or config.lora.targets != ("*",):
        raise InputError("This benchmark adapts every linear layer. Leave lora.targets as it is.")
    shape = (config.largest_batch, config.seq_len + 1)
    assert origin.tokenizer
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
    losses, answers = [], []

    def our_turn() -> None:
        nonlocal state
        state, metrics = jax.block_until_ready(program.step(state, batch, 0))
        losses.append(metrics["loss"])

    with answering(command) as ask:

        def their_turn() -> float:
            answers.append(ask(json.dumps(tokens.tolist())))
            return answers[-1][clock]

        times = take_turns({"treadle": timed(our_turn, clock), "peft": their_turn}, turns, pause=PAUSE)
    ratios = times["peft"].over(times["treadle"])
    return {
        "model": model,
        "device": jax.devices()[0].device_kind,
        "batch": [config.largest_batch, config.seq_len],
        "clock": clock,
        "ratio": statistics.median(ratios),
        "ratio_interval": interval(ratios),
        "treadle": {
            "seconds": times["treadle"].median,
            "peak_bytes": peak_device_bytes(),
            "trained": sum(weight.size for weight in program.moments.trained.values()),
            "loss": float(losses[0]),
        },
        "peft": {
            "seconds": times["peft"].median,
            "peak_bytes": answers[-1]["peak_bytes"],
            "trained": answers[-1]["trained"],
            "loss": answers[0]["loss"],
        },
    }
