"""How long a save holds up training, beside a bare copy to host memory and a save that blocks."""

import contextlib
import itertools
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from treadle.errors import InputError
from treadle.experiments.benchmarks.harness import (
    Contender,
    take_turns,
    timed,
)
from treadle.parallel.cluster.start import start
from treadle.research.runs import lock
from treadle.research.runs.checkpoints import Checkpoints
from treadle.research.runs.config import CheckpointConfig
from treadle.research.runs.stored import State
from treadle.storage import Location, remove_tree

_ARRAYS = 48  # Weights, each with two moments: about what a model with scanned layers has.


@contextlib.contextmanager
def _scratch_run(folder: Location) -> Iterator[Location]:
    try:
        (run := folder / f"treadle-bench-{uuid.uuid4().hex[:8]}").mkdir()
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}. Choose another --folder.") from None
    with contextlib.ExitStack() as held:
        held.callback(remove_tree, run)
        held.callback(lock.take(run).release)
        yield run


def bench(gigabytes: float, folder: Location, turns: int = 5) -> dict[str, Any]:
    """Median seconds. Each is timed through the next step, since a CPU puts off its copy until then."""
    start()
    shape = (max(1, round(gigabytes * 1e9 / _ARRAYS / 4096)), 1024)
    arrays = [jax.random.normal(jax.random.key(i), shape) for i in range(_ARRAYS)]
    third = _ARRAYS // 3
    named = [(str(i), array) for i, array in enumerate(arrays)]
    state: State = {"weights": dict(named[:third]), "optimizer": dict(named[third:])}
    update = jax.jit(lambda state: jax.tree.map(lambda x: x + 1, state), donate_argnums=0)

    def before_a_step(action: Callable[[], object]) -> Contender:
        def work() -> object:
            nonlocal state
            result = action()
            state = jax.block_until_ready(update(state))
            return result

        return timed(work)

    with _scratch_run(folder) as run:
        checkpoints, steps = Checkpoints(run, CheckpointConfig(keep=1)), itertools.count()

        def save() -> None:
            checkpoints.save(next(steps), state)

        def save_and_wait() -> None:
            save()
            checkpoints.wait()

        def stalled() -> float:
            seconds = before_a_step(save)()
            checkpoints.wait()
            return seconds

        contenders = {
            "step": before_a_step(lambda: None),
            "copy": before_a_step(lambda: jax.tree.map(np.array, state)),
            "blocking": before_a_step(save_and_wait),
            "stall": stalled,
        }
        times = take_turns(contenders, turns)
        checkpoints.close()
    copy, blocking, stall = (
        times[name].median - times["step"].median for name in ("copy", "blocking", "stall")
    )
    return {
        "bytes": _ARRAYS * shape[0] * 4096,
        "copy_seconds": copy,
        "blocking_seconds": blocking,
        "stall_seconds": stall,
        "stall_share_beyond_copy": (stall - copy) / (blocking - copy),
    }
