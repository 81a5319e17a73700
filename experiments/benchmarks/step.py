"""The real training loop, taking turns with its own bare step and with a PyTorch twin."""

import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import jax

from treadle.experiments.benchmarks.harness import (
    PAUSE,
    Times,
    interval,
    peak_device_bytes,
    start_on_one_device,
    twin,
)
from treadle.experiments.plan.planner import plan
from treadle.experiments.recipes import gpt2_124m, llama3_8b
from treadle.parallel.compiled.audit import audit
from treadle.parallel.compiled.clusters import cluster_with
from treadle.research.config.run import Config
from treadle.research.loop.callback import Callback
from treadle.research.loop.meter import matmul_seconds, peak_flops
from treadle.research.loop.trainer import Trainer
from treadle.terminal import console, say

MATMUL_SIZE = 1024


def gpt(layers: int, width: int, heads: int, rows: int, length: int, vocab_size: int = 257) -> Config:
    model = {"layers": layers, "width": width, "heads": heads, "learned_positions": length}
    like_twin = {"bias": "none", "norm": "layer_no_bias"}
    changes = {"batch_size": rows, "seq_len": length, "model.vocab_size": vocab_size, "model.remat": "none"}
    return gpt2_124m().override({"model": model | like_twin} | changes)


def shapes(platform: str) -> dict[str, tuple[Config, int]]:
    """Each shape's config, and the steps in a turn. Smallest first, because peak memory only rises."""
    if platform == "cpu":
        return {"4 × 128": (gpt(4, 128, 4, 12, 64), 20), "6 × 384": (gpt(6, 384, 6, 8, 256), 1)}
    model = {"layers": 16, "width": 2048, "mlp_width": 8192, "tie_embeddings": True}
    llama = llama3_8b().override({"model": model, "batch_size": 16, "seq_len": 2048, "mesh.fsdp": 1})
    return {"gpt2-124m": (gpt(12, 768, 12, 32, 1024, 50_257), 10), "Llama 1B": (llama, 2)}


class Turns(Callback):
    """Stops the trainer's clock every `steps` steps, and gives each rival as many."""

    def __init__(self, steps: int, rivals: dict[str, Callable[[int], float]]):
        self.steps, self.rivals = steps, rivals
        self.seconds: dict[str, list[float]] = defaultdict(list)

    def on_start(self, trainer: Trainer) -> None:
        self._began = time.perf_counter()

    def on_step(self, trainer: Trainer) -> None:
        if trainer.step % self.steps == 0:
            jax.block_until_ready(trainer.state)
            self.seconds["treadle"].append(time.perf_counter() - self._began)
            for name, rival in self.rivals.items():
                time.sleep(PAUSE)
                self.seconds[name].append(rival(self.steps))
            time.sleep(PAUSE)
            self._began = time.perf_counter()


def measure(config: Config, steps: int, turns: int, *, with_twin: bool = True) -> dict[str, Any]:
    """One shape. Each contender's first turn compiles, and is left out of the rates."""
    quiet = {"data.tokenizer": "byte", "eval.every": 0, "checkpoint.every": 0, "data.holdout": 0}
    config = config.override(quiet | {"steps": steps * (turns + 1), "cluster.hang_timeout": 3600})
    model, platform, twin_peak = config.model, jax.default_backend(), 0.0
    modes = (
        ["compiled"] if model.gated else ["eager", "compiled"]
    )  # An eager Llama would not fit beside ours.
    with ExitStack() as stack:
        trainer = stack.enter_context(Trainer(config, stack.enter_context(tempfile.TemporaryDirectory())))
        program = trainer.program
        batch = jax.device_put(trainer.corpus.readable.host_batch(0), program.batch_sharding)
        began = time.perf_counter()
        compiled = program.compile(batch)
        compile_seconds = time.perf_counter() - began

        def bare(steps: int) -> float:
            began = time.perf_counter()
            for _ in range(steps):
                trainer.state, _ = program.step(trainer.state, batch, trainer.step)
            jax.block_until_ready(trainer.state)
            return time.perf_counter() - began

        def rival(mode: str) -> Callable[[int], float]:
            def turn(steps: int) -> float:
                nonlocal twin_peak
                answer = take(mode, steps)
                twin_peak = answer["peak_bytes"]
                return answer["seconds"]

            return turn

        clock = Turns(steps, {"bare": bare})
        if platform == "cpu":  # Its ceiling moves with the machine's load, so that takes turns too.
            arguments = (jax.devices()[0], program.network.compute.dtype, MATMUL_SIZE)
            clock.rivals["matmul"] = lambda _: matmul_seconds(*arguments)
        if with_twin:
            sizes = {name: getattr(model, name) for name in ("vocab_size", "layers", "width", "heads")}
            sizes |= {"seq_len": config.seq_len, "batch_size": config.batch_size}
            sizes |= {"microbatches": program.microbatches}
            if model.gated:
                sizes |= {"kv_heads": model.key_heads, "mlp_width": model.mlp_size}
            take = stack.enter_context(twin(sizes | {"device": "cuda" if platform == "gpu" else "cpu"}))
            clock.rivals |= {mode: rival(mode) for mode in modes}
        trainer.callbacks.append(clock)
        stack.callback(setattr, console, "quiet", console.quiet)
        console.quiet = True  # The trainer's own rates would count the rivals' turns.
        trainer.train()

    times = {name: Times(first, later) for name, (first, *later) in clock.seconds.items()}
    tokens = config.tokens(steps)
    rate = tokens / times["treadle"].median
    ceiling = 2 * MATMUL_SIZE**3 / min(times["matmul"].later) if platform == "cpu" else peak_flops(program)
    overheads = [ratio - 1 for ratio in times["treadle"].over(times["bare"])]
    report = {
        "batch": [config.batch_size, config.seq_len],
        "tokens_per_second": rate,
        "overhead": statistics.median(overheads),
        "overhead_interval": interval(overheads),
        "share_of_peak": rate * program.flops_per_token / ceiling,
        "compile_seconds": compile_seconds,
        "peak_bytes": peak_device_bytes(),
        "compiled_peak_bytes": audit(compiled, program.mesh).peak_bytes,
    }
    if with_twin:
        mode = min(modes, key=lambda mode: times[mode].median)
        ratios = times[mode].over(times["treadle"])
        report |= {
            "ratio": statistics.median(ratios),
            "ratio_interval": interval(ratios),
            "ratio_range": [ratios[0], ratios[-1]],
            "twin": {
                "mode": mode,
                "tokens_per_second": tokens / times[mode].median,
                "compile_seconds": times["compiled"].first,
                "peak_bytes": twin_peak,
            },
        }
    return report


def planned_peak(config: Config, device_kind: str) -> int | None:
    """What `plan` expects one such GPU to need, or None for a device that it does not know."""
    cluster = cluster_with(device_kind)
    return plan(config, replace(cluster, gpus_per_node=1)).peak_bytes if cluster else None


def bench(turns: int, *, with_twin: bool = True) -> dict[str, Any]:
    start_on_one_device()
    jax.config.update("jax_enable_compilation_cache", False)  # Compile times are cold ones.
    reports, kind = {}, jax.devices()[0].device_kind
    for name, (config, steps) in shapes(jax.default_backend()).items():
        say(f"Timing {name}", "bold")
        reports[name] = measure(config, steps, turns, with_twin=with_twin)
        if planned := planned_peak(config, kind):
            reports[name]["planned_peak_bytes"] = planned
    ratio = min((report["ratio"] for report in reports.values() if "ratio" in report), default=None)
    return {"device": kind, "ratio": ratio, "shapes": reports}
