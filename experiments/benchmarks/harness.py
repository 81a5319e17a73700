"""What the benchmarks share: contenders that take turns, whole processes that are timed, and PyTorch twins.

JAX is imported late, since a child process's peak memory starts at its parent's.
"""

import json
import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from treadle.errors import InputError, TreadleError
from treadle.parallel.allocator import ENVIRONMENT

PAUSE = 0.05  # Seconds before each turn, since the last contender's idle threads spin for a moment.
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024

Contender = Callable[[], float]
"""Takes one turn, and returns its seconds."""


@dataclass(frozen=True)
class Times:
    """One contender's seconds. Its first turn compiles or warms up, and counts in no median or ratio."""

    first: float
    later: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.later)

    def over(self, other: "Times") -> list[float]:
        """Each turn's seconds over those of the other's turn beside it, in rising order."""
        return sorted(own / theirs for own, theirs in zip(self.later, other.later, strict=True))


def timed(work: Callable[[], object], clock: str = "wall") -> Contender:
    def turn() -> float:
        began = CLOCKS[clock]()
        result = work()
        seconds = CLOCKS[clock]() - began
        del result  # Freeing it is no part of the work.
        return seconds

    return turn


def take_turns(
    contenders: Mapping[str, Contender], turns: int, *, pause: float = 0.0, alternate: bool = False
) -> dict[str, Times]:
    """Runs them one after another, so that a noisy machine slows them alike.

    With `alternate`, every other round goes in reverse order.
    """
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(1 + turns):
        for name in reversed(seconds) if alternate and turn % 2 else seconds:
            time.sleep(pause)
            seconds[name].append(contenders[name]())
    return {name: Times(first, later) for name, (first, *later) in seconds.items()}


def interval(values: list[float]) -> list[float] | None:
    """The sign test's 95% interval for the median, from six values on. scipy.stats would add to the peak."""
    count, ordered = len(values), sorted(values)
    tails = accumulate(math.comb(count, below) / 2**count for below in range(count))
    rank = sum(tail <= 0.025 for tail in tails)
    return [ordered[rank - 1], ordered[-rank]] if rank else None


def start_on_one_device() -> None:
    from treadle.parallel.cluster.config import ClusterConfig
    from treadle.parallel.cluster.start import start

    start(ClusterConfig(memory_fraction=0.45))  # On a GPU, the twin needs the rest.
    import jax

    if jax.device_count() > 1:
        raise InputError("This benchmark is for one device. Choose a GPU with CUDA_VISIBLE_DEVICES.")


def on_first_device() -> Any:
    """The sharding of a batch that one device takes whole."""
    import jax

    return jax.NamedSharding(jax.sharding.Mesh(jax.local_devices()[:1], "data"), jax.P("data"))


def peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT


def peak_device_bytes() -> int:
    import jax

    stats = jax.local_devices()[0].memory_stats()
    return stats["peak_bytes_in_use"] if stats else peak_host_bytes()


def python(*arguments: object) -> list[str]:
    return [sys.executable, "-P", *map(str, arguments)]


def run_process(
    command: list[str], settings: Mapping[str, str] | None = None
) -> tuple[dict[str, float], bytes]:
    """A command's cost and output. The CPU time is all its processes', and the memory the largest's."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        began = time.perf_counter()
        with subprocess.Popen(
            command, stdout=output, stderr=errors, env={**os.environ, **(settings or {})}
        ) as process:
            _, status, usage = os.wait4(process.pid, 0)
        cost = {
            "seconds": time.perf_counter() - began,
            "cpu_seconds": usage.ru_utime + usage.ru_stime,
            "peak_mb": usage.ru_maxrss * _RSS_UNIT / 1e6,
        }
        output.seek(0)
        errors.seek(0)
        if status:
            raise TreadleError(
                f"A part of the benchmark failed:\n{errors.read().decode(errors='replace')[-2000:]}"
            )
        return cost, output.read()


def twin_command(*arguments: str, script: str = "twin.py", needs: Sequence[str] = ()) -> list[str]:
    """Runs `script` in $TREADLE_REFERENCE_PYTHON, or else in this Python. It `needs` more than PyTorch."""
    interpreter = os.environ.get("TREADLE_REFERENCE_PYTHON", sys.executable)
    for module, name in {"torch": "PyTorch", **{module: module for module in needs}}.items():
        probe = f"import importlib.util as util; raise SystemExit(util.find_spec({module!r}) is None)"
        try:
            subprocess.run([interpreter, "-c", probe], check=True)
        except (OSError, subprocess.CalledProcessError):
            raise InputError(
                f"This benchmark needs {name}, which {interpreter} lacks. Install it there, or set "
                "TREADLE_REFERENCE_PYTHON to a Python that has it."
            ) from None
    return [interpreter, "-P", str(Path(__file__).with_name(script)), *arguments]


@contextmanager
def answering(command: list[str]) -> Iterator[Callable[[str], Any]]:
    """A function that gives a twin a line and returns its answer. The twin has our allocator settings."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, text=True, env=ENVIRONMENT | os.environ
    ) as process:

        def ask(line: str) -> Any:
            print(line, file=process.stdin, flush=True)
            if process.stdout is None or not (answer := process.stdout.readline()):
                raise TreadleError("The PyTorch twin stopped. Its error is above.")
            return json.loads(answer)

        yield ask


@contextmanager
def twin(shape: dict[str, Any]) -> Iterator[Callable[[str, int], dict[str, float]]]:
    """A function that has the twin take some "eager" or "compiled" steps."""
    with answering(twin_command("serve", json.dumps(shape))) as ask:
        yield lambda mode, steps: ask(f"{mode} {steps}")
