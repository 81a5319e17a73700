"""How long a save holds up training, beside a bare copy to host memory and a save that blocks."""

import contextlib
import functools
import statistics
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from treadle.errors import InputError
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

    def step_after(action: Callable[[], Any]) -> float:
        nonlocal state
        began = time.perf_counter()
        held = action()  # Freeing a copy is no part of making it.
        state = jax.block_until_ready(update(state))
        seconds = time.perf_counter() - began
        del held
        return seconds

    with _scratch_run(folder) as run:
        checkpoints = Checkpoints(run, CheckpointConfig(keep=1))

        def save(step: int, block: bool) -> None:
            checkpoints.save(step, state)
            if block:
                checkpoints.wait()

        times = []
        for turn in range(turns + 1):
            actions: list[Callable[[], Any]] = [
                lambda: None,
                lambda: jax.tree.map(np.array, state),
                functools.partial(save, 2 * turn, block=True),
                functools.partial(save, 2 * turn + 1, block=False),
            ]
            times.append([step_after(action) for action in actions])
            checkpoints.wait()
        checkpoints.close()
    # The first turn compiles and imports.
    step, *others = map(statistics.median, zip(*times[1:], strict=True))
    copy, blocking, stall = (seconds - step for seconds in others)
    return {
        "bytes": _ARRAYS * shape[0] * 4096,
        "copy_seconds": copy,
        "blocking_seconds": blocking,
        "stall_seconds": stall,
        "stall_share_beyond_copy": (stall - copy) / (blocking - copy),
    }
