"""Turns the steps' results into rows of metrics, waiting for the devices only when asked to."""

import functools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import jax
import numpy as np

from treadle.parallel.cluster import group
from treadle.parallel.compiled.clusters import cluster_with
from treadle.research.config.declared import DeclaredObjective
from treadle.research.training import diagnostics
from treadle.research.training.program import Program

PEAKED = ("loss", "grad_norm")
Peaks = dict[str, float]
"""The largest finite values since the last row, and their steps: `loss_max`, `loss_max_step` and so on."""


class Meter:
    """`seconds` is the time spent on steps so far. It leaves out compiling, evaluating and saving.

    A checkpoint keeps the `peaks` that no row has shown yet, so that a resume hides none.
    """

    def __init__(
        self, program: Program, seconds: float, beat: Callable[[], None], peaks: Peaks | None = None
    ):
        self.program, self.seconds, self._beat, self.peaks = program, seconds, beat, peaks or {}
        self.skips_in_a_row = 0
        self.losses: list[tuple[int, float]] = []
        """Each step that the last `read` waited for, and its loss: NaN if it was skipped."""
        self.peak_flops = peak_flops(program)
        self._pending: list[tuple[int, dict[str, jax.Array]]] = []
        self.restart()

    def restart(self) -> None:
        self._began = time.perf_counter()
        self._spent: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def waiting_for(self, what: Literal["data", "devices"]) -> Iterator[None]:
        began = time.perf_counter()
        with jax.profiler.TraceAnnotation(f"waiting for {what}"):
            yield
        self._spent[what] += time.perf_counter() - began

    def add(self, step: int, results: dict[str, jax.Array]) -> None:
        self._pending.append((step, results))
        # Simulated devices can deadlock when steps queue. A lone one works while the host readies its next.
        ahead = int(self.program.mesh.size == 1)
        if self.program.platform == "cpu" and len(self._pending) > ahead:
            self._pending[-1 - ahead][1]["loss"].block_until_ready()

    def logs(self, step: int) -> bool:
        config = self.program.config
        return step in (1, config.steps) or step % config.log_every == 0 or self.program.diagnoses(step)

    def read(self) -> list[dict[str, Any]]:
        """Waits for the steps added, and gives a row for each that is due one or was skipped."""
        pending, self._pending, self.losses = self._pending, [], []
        if not pending:
            return []
        watched = []
        with self.waiting_for("devices"):
            for _, results in pending:
                watched.append(jax.device_get({name: results[name] for name in ("skipped", *PEAKED)}))
                self._beat()
        config, elapsed = self.program.config, time.perf_counter() - self._began
        rate = (config.tokens(pending[-1][0]) - config.tokens(pending[0][0] - 1)) / elapsed
        rate *= DeclaredObjective(config.objective).sides
        waits, rows = self._waits(elapsed), []
        for (step, results), seen in zip(pending, watched, strict=True):
            skipped = seen["skipped"]
            self._note_peaks(step, seen)
            self.losses.append((step, math.nan if skipped else seen["loss"].item()))
            self.seconds += elapsed / len(pending)
            if self.skips_in_a_row < config.max_skips:  # Once it has diverged, a lucky step does not undo it.
                self.skips_in_a_row = self.skips_in_a_row + 1 if skipped else 0
            if skipped or self.logs(step):
                values = diagnostics.numbers(results)
                speed = {
                    "tokens": config.tokens(step),
                    "seconds": self.seconds,
                    "tokens_per_second": rate,
                    "mfu": rate * self.program.flops_per_token / self.peak_flops,
                }
                lr = self.program.learning_rate(step - 1)
                peaks = {name: value for name, value in self.peaks.items() if name not in values}
                rows.append({"step": step, "loss": values["loss"], "lr": lr} | values | peaks | speed | waits)
                self.peaks = {}
        self.restart()
        return rows

    def _note_peaks(self, step: int, seen: dict[str, np.ndarray]) -> None:
        """A value that is not finite has a row of its own, and would hide the rise that led to it."""
        for name in PEAKED:
            if self.peaks.get(f"{name}_max", -math.inf) < (value := seen[name].item()) < math.inf:
                self.peaks = self.peaks | {f"{name}_max": value, f"{name}_max_step": step}

    def _waits(self, elapsed: float) -> dict[str, float]:
        """Shares of the time. Ranks step together, so the slow one waits least for its devices."""
        mine = self._spent["data"] / elapsed, 1 - self._spent["devices"] / elapsed
        data, on_host = zip(*group.collect(mine) or [mine], strict=True)
        if len(data) == 1:
            return {"data_wait": data[0]}
        lag = max(on_host) - statistics.median_low(on_host)
        return {"data_wait": max(data), "slowest_rank": on_host.index(max(on_host)), "slowest_rank_lag": lag}


def peak_flops(program: Program) -> float:
    """FLOP/s of all the devices: the datasheet's bf16 peak for a known GPU, or else a measured matmul's."""
    device = jax.local_devices()[0]
    if known := cluster_with(device.device_kind):
        return known.peak_tflops * 1e12 * program.mesh.size
    # A process's simulated devices all share its cores.
    copies = jax.process_count() if program.platform == "cpu" else program.mesh.size
    return _measured_flops(device, program.network.compute.dtype) * copies


@functools.cache
def _measured_flops(device: Any, dtype: Any) -> float:
    size = 512 if device.platform == "cpu" else 4096
    return 2 * size**3 / matmul_seconds(device, dtype, size)


def matmul_seconds(device: Any, dtype: Any, size: int) -> float:
    """The best of eight products of two square matrices."""
    x, times = jax.device_put(np.ones((size, size), dtype), device), []
    for _ in range(8):
        began = time.perf_counter()
        _square(x).block_until_ready()
        times.append(time.perf_counter() - began)
    return min(times)


@jax.jit
def _square(x: jax.Array) -> jax.Array:
    return x @ x
