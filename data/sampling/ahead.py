"""Reads rows before they are asked for, many at once, so that a bucket's delay is not the step's."""

import copy
import math
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from treadle.data.sampling.batches import Batches
from treadle.data.source import Read

ROWS = 64
"""Rows in flight, and the fewest that each of a host's slices is ahead by."""


def read_ahead(batches: Batches) -> Batches:
    """The same batches, for one thread that reads them in order. They must have one `batch_size`."""
    ahead = copy.copy(batches)
    ahead.read = _Ahead(batches.read, batches.count)  # type: ignore[method-assign]
    return ahead


class _Ahead:
    def __init__(self, read: Callable[[int, range], Read], count: int | None) -> None:
        self._read, self._count = read, math.inf if count is None else count
        self._pending: dict[range, dict[int, list[Future]]] = {}
        self._failure: tuple[float, Exception | None] = math.inf, None
        self._pool = ThreadPoolExecutor(ROWS, "treadle-ahead")
        weakref.finalize(self, self._pool.shutdown, wait=False, cancel_futures=True)

    def __call__(self, index: int, rows: range) -> Read:
        failed, error = self._failure
        if error and index >= failed:  # DALI reads on, and each step would wait for the store again.
            raise error
        window = range(index, int(min(index + 1 + -(-ROWS // len(rows)), self._count, failed)))
        pending = self._pending.setdefault(rows, {})
        _cancel(pending, lambda step: step not in window)
        for step in window:
            if step not in pending:
                pending[step] = [self._pool.submit(self._read, step, range(row, row + 1)) for row in rows]
        try:
            found = [future.result() for future in pending[index]]
        except Exception as error:
            self._failure = index, error
            for each in self._pending.values():
                _cancel(each, lambda step: step >= index)
            raise
        arrays = {name: np.concatenate([row.arrays[name] for row in found]) for name in found[0].arrays}
        return found[0]._replace(arrays=arrays)


def _cancel(pending: dict[int, list[Future]], unwanted: Callable[[int], bool]) -> None:
    for step in list(filter(unwanted, pending)):
        for future in pending.pop(step):
            future.cancel()
