"""The action that looks for a slow device or link: early in each attempt, and when the steps slow down."""

import math
import statistics
import time
from collections import deque
from functools import partial
from typing import TYPE_CHECKING, Any

import jax

from treadle.parallel.cluster import group
from treadle.parallel.fabric import outliers
from treadle.research.loop.actions import Action
from treadle.research.loop.meter import Meter, matmul_seconds
from treadle.research.runs.folder import writing
from treadle.storage import write_json
from treadle.terminal import say, warn

if TYPE_CHECKING:
    from treadle.research.loop.trainer import Trainer

FIRST_AFTER = 10.0
"""Seconds of steps before the first timing. By then the devices are warm, and a shorter run pays nothing."""
STEPS, SECONDS = 10, 1.0
"""The least length of a window, over which the time of a step is averaged."""
SLOWER, WINDOWS = 1.15, 3
"""The steps have slowed down if so many windows in a row are so much slower than those before them."""
BUDGET = 0.005
"""The share of the steps' time that later timings may take."""


class Slowdown:
    """Says when a timing is called for, from the time that the steps have taken."""

    def __init__(self, step: int, seconds: float) -> None:
        self._window_began = step, seconds
        self._paces: deque[float] = deque(maxlen=30)
        self._not_before, self._is_first = seconds + FIRST_AFTER, True
        self._held: float | None = None

    def reason(self, step: int, seconds: float) -> str | None:
        """Why to time the devices, now that the steps up to `step` have taken `seconds`."""
        steps, spent = step - self._window_began[0], seconds - self._window_began[1]
        if spent < SECONDS:
            return None
        self._window_began = step, seconds
        self._paces.append(spent / steps)
        earlier, latest = list(self._paces)[:-WINDOWS], list(self._paces)[-WINDOWS:]
        if len(earlier) >= WINDOWS and min(latest) > SLOWER * (
            usual := self._held or statistics.median(earlier)
        ):
            self._held = usual  # While a timing must wait, the slow pace does not become the usual one.
        else:
            self._held = None
        if seconds < self._not_before:
            return None
        if self._held:
            return f"Steps take {min(latest) / self._held - 1:.0%} longer than before"
        return "The run has begun" if self._is_first else None

    def timed(self, seconds: float, cost: float) -> None:
        # The first timing compiles, and so says little of what the next will cost.
        self._not_before = seconds + (0 if self._is_first else cost / BUDGET)
        self._is_first = False
        if self._held:
            self.forget(*self._window_began)

    def forget(self, step: int, seconds: float) -> None:
        """Takes the pace from here on as the usual one."""
        self._window_began, self._held = (step, seconds), None
        self._paces.clear()


class Stragglers(Action):
    """It runs only at steps that are logged, when the host has waited for the devices anyway."""

    activity = "checking"

    def __init__(self, trainer: "Trainer", meter: Meter) -> None:
        config, program = trainer.config, trainer.program
        self._meter, self._slowdown = meter, Slowdown(trainer.step, meter.seconds)
        has_peers = jax.process_count() > 1 or (program.platform == "gpu" and program.mesh.size > 1)
        self._is_on = config.cluster.time_devices and has_peers
        self._every = config.log_every * math.ceil(STEPS / config.log_every)
        self._phase = config.at(trainer.step)
        self._first: outliers.Speeds | None = None
        self._timings: list[dict[str, Any]] = []

    def due(self, step: int, *, last: bool) -> bool:
        return self._is_on and not last and step % self._every == 0

    def run(self, trainer: "Trainer") -> None:
        step, seconds = trainer.step, self._meter.seconds
        if (phase := trainer.config.at(step - 1)) is not self._phase:  # A larger batch is no slowdown.
            self._phase = phase
            self._slowdown.forget(step, seconds)
        if reason := group.once(lambda: self._slowdown.reason(step, seconds)):
            began = time.perf_counter()
            self._time(trainer, reason)
            self._slowdown.timed(seconds, time.perf_counter() - began)

    def _time(self, trainer: "Trainer", reason: str) -> None:
        attempt, platform = trainer.attempt, trainer.program.platform
        size, dtype = 512 if platform == "cpu" else 8192, trainer.program.network.compute.dtype

        def flops(device: Any) -> float:
            return 2 * size**3 / matmul_seconds(device, dtype, size)

        attempt.checkpoints.wait()  # A save in the background would be timed too.
        attempt.watchdog.beat()
        speeds, slow = outliers.look(partial(outliers.measure, attempt.hosts, flops), platform, self._first)
        attempt.watchdog.beat()
        for sentence in slow:
            warn(f"At step {trainer.step:,}: {sentence}")
        if self._first and not slow:
            say(f"{reason}, and no device or link stands out. See data_wait and slowest_rank in the metrics.")
        self._first = self._first or speeds
        self._timings.append({"step": trainer.step, "reason": reason, "slow": slow} | speeds.to_json())
        if group.rank() == 0:
            with writing(attempt.folder):
                write_json(attempt.folder / "speeds.json", {"format": 1, "timings": self._timings})
