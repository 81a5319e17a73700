"""Global batches by index. Any process can read any rows of any batch, with no state to save."""

import collections
import copy
import math
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from treadle.data.sampling.order import SampleOrder, epoch_keys, permute
from treadle.data.source import Array, Arrays, Read, Source, Stage
from treadle.errors import InputError

ROWS = 64
"""How many rows are asked of a bucket at once. A host reads at least this far ahead of the step."""
SLOW = 2e-4
"""The seconds for a row from which threads repay their cost."""


class Batches(ABC):
    """A sequence of global batches of `batch_size` rows, from some sources."""

    batch_size: int
    count: int | None
    """Batches in one pass. Training has no end, and None."""

    def __init__(self, sources: Sequence[Source], readers: int = ROWS) -> None:
        self._sources = sources
        self.readers = readers if any(source.calls_user for source in sources) else 1
        """The threads that may run the user's code at once."""
        self.remote = any(source.remote for source in sources)
        # Of a kind of stage, the one that makes the most arrays serves every source.
        stages = sorted((stage for source in sources for stage in source.stages), key=lambda x: len(x.arrays))
        widest = {type(stage): stage for stage in stages}
        self.stages: list[Stage] = sorted(widest.values(), key=lambda stage: -len(stage.arrays))

    @abstractmethod
    def read(self, index: int, rows: range) -> Read:
        """These rows of batch `index`, before any stage."""

    @cached_property
    def arrays(self) -> dict[str, Array]:
        """What a batch holds, by name. The feeds, the step and `plan` go by this alone."""
        return {name: array for stage in self.stages for name, array in stage.arrays.items()}

    def padding(self, rows: int) -> Arrays:
        """Rows that count for nothing, with every array that a source reads, in a type that holds each's."""
        merged: Arrays = {}
        for source in self._sources:
            for name, x in source.padding(rows).items():
                merged[name] = x.astype(np.result_type(x, merged.get(name, x)), copy=False)
        return merged

    def read_arrays(self, index: int, rows: range) -> Arrays:
        """These rows of batch `index`, as `arrays` declares them."""
        return self.staged(self.read(index, rows))

    def staged(self, read: Read) -> Arrays:
        return {name: x for stage in self.stages for name, x in stage.on_host(read).items()}

    def stretches(self, start: int) -> Iterator[tuple["Batches", int]]:
        """From batch `start` on, each part that has one `batch_size`, and its first index."""
        yield self, start

    def host_batch(self, index: int) -> Arrays:
        """The whole of batch `index`, of which 0 is the first update's."""
        return self.read_arrays(index, range(next(self.stretches(index))[0].batch_size))


class Training(Batches):
    """Rows drawn from a mixture, without end."""

    def __init__(self, sources: Mapping[str, Source], order: SampleOrder, readers: int = ROWS) -> None:
        super().__init__(list(sources.values()), readers)
        self.sources, self.order = sources, order
        self.batch_size, self.count = order.pace.size(0), None

    def stretches(self, start: int) -> Iterator[tuple[Batches, int]]:
        for stop in [*(step for step in self.order.pace.sizes if step > start), None]:
            part = copy.copy(self)
            part.batch_size, part.count = self.order.pace.size(start), stop
            yield part, start
            start = stop or 0

    def epochs(self, steps: int) -> dict[str, float]:
        return self.order.epochs(steps)

    def read(self, index: int, rows: range) -> Read:
        chosen, _, places = self.order.plan(index)[:, rows.start : rows.stop]
        seed, first = self.order.seed(index), self.order.pace.first(index) + rows.start
        positions = np.arange(first, first + len(rows))
        if len(self._sources) == 1:
            arrays = self._sources[0].draw(places.tolist(), seed, positions)
        else:
            arrays = self.padding(len(rows))
            for source in np.unique(chosen):
                here = chosen == source
                _fill(arrays, here, self._sources[source].draw(places[here].tolist(), seed, positions[here]))
        return Read(arrays, seed, first)


class Evaluation(Batches):
    """Each row once. Padding fills the last batch."""

    def __init__(self, source: Source, *, batch_size: int, mixed: bool, readers: int = ROWS) -> None:
        """`mixed` gives the rows in a fixed shuffled order, so that the first batches are a fair sample."""
        super().__init__([source], readers)
        self.source, self.batch_size, self.count = source, batch_size, -(-source.count // batch_size)
        self._mixed, self._key = mixed, epoch_keys(0, "validation", np.zeros(1))

    def read(self, index: int, rows: range) -> Read:
        chosen = index * self.batch_size + np.arange(rows.start, rows.stop)
        chosen = chosen[chosen < self.source.count]
        if self._mixed:
            chosen = permute(chosen, self.source.count, self._key)
        arrays = self.padding(len(rows))
        _fill(arrays, slice(len(chosen)), self.source.read(self.source.locate(chosen, self._key).tolist()))
        return Read(arrays)


def _fill(padding: Arrays, rows: np.ndarray | slice, read: Arrays) -> None:
    for name, x in (dict.fromkeys(padding.keys() & {"weights"}, 1) | read).items():
        padding[name][rows] = x


def read_ahead(batches: Batches) -> Batches:
    """The same batches, for one thread that reads them in order. They must have one `batch_size`."""
    ahead = copy.copy(batches)
    ahead.read = _Ahead(batches)  # type: ignore[method-assign]
    return ahead


class _Ahead:
    """Threads read the next rows, from a bucket or for as long as the user's code is slow."""

    def __init__(self, batches: Batches) -> None:
        self._read, self._count = batches.read, math.inf if batches.count is None else batches.count
        self._remote, self._threads = batches.remote, ROWS if batches.remote else batches.readers
        self._until: float | None = math.inf if batches.remote else 0
        """The batch at which the threads rest, and reading is timed again. None while it is quick."""
        self._seconds = collections.deque([math.inf], maxlen=3)
        """For a row, in the last reads that were timed. Beside threads, any read would seem slow."""
        self._pending: dict[range, dict[int, list[Future]]] = {}
        self._failure: tuple[float, Exception | None] = math.inf, None
        self._pool = ThreadPoolExecutor(self._threads, "treadle-ahead")
        weakref.finalize(self, self._pool.shutdown, wait=False, cancel_futures=True)

    def __call__(self, index: int, rows: range) -> Read:
        failed, error = self._failure
        if error and index >= failed:  # DALI reads on, and each step would wait for the store again.
            raise error
        pending = self._pending.setdefault(rows, {})
        if self._until is not None and index >= self._until:
            for row in (rows[:1], rows[-1:]):
                self._timed(index, row)
        if self._until is None:
            return self._timed(index, rows)
        stop = min(index + 1 + -(-self._threads // len(rows)), self._count, self._until, failed)
        window, size = range(index, int(stop)), 1
        if not self._remote:  # A task should be worth starting.
            size = math.ceil(max(len(rows) / self._threads, 10 * SLOW / min(self._seconds)))
        _cancel(pending, lambda step: step not in window)
        for step in (step for step in window if step not in pending):
            parts = (rows[first : first + size] for first in range(0, len(rows), size))
            pending[step] = [self._pool.submit(self._read, step, part) for part in parts]
        try:
            reads = [future.result() for future in pending[index]]
        except Exception as error:
            self._failure = index, error
            for futures in self._pending.values():
                _cancel(futures, lambda step: step >= index)
            raise
        arrays = {name: np.concatenate([row.arrays[name] for row in reads]) for name in reads[0].arrays}
        return reads[0]._replace(arrays=arrays)

    def _timed(self, index: int, rows: range) -> Read:
        began = time.perf_counter()
        read = self._read(index, rows)
        self._seconds.append((time.perf_counter() - began) / len(rows))
        self._until = index + 128 if min(self._seconds) > SLOW else None
        return read


def _cancel(pending: dict[int, list[Future]], unwanted: Callable[[int], bool]) -> None:
    for step in list(filter(unwanted, pending)):
        for future in pending.pop(step):
            future.cancel()


class RolloutRequest(NamedTuple):
    prompt: list[int]
    chat: bool
    """Whether the end of a turn ends it too."""
    limit: int
    key: np.ndarray
    """uint32[2], which fixes every draw."""
    on_end: Callable[["Rollout"], None] | None = None
    """It may be given the rollout while others are still being written."""


class Rollout(NamedTuple):
    text: str
    tokens: list[int]
    """With the one that ended it, if one did."""
    ended: bool
    log_probabilities: np.ndarray
    """Of each token, at the temperature that drew it. For greedy text, at 1."""
    entropies: np.ndarray
    """Of each token's distribution, likewise."""


class NextTurn(NamedTuple):
    tokens: list[int]
    """What the model reads after its reply."""
    limit: int


class Dialogue(Protocol):
    """The other side of episodes that have several turns. Each is known by the number of its request."""

    def hear(self, number: int, reply: Rollout) -> None: ...

    def answers(self, *, wait: bool) -> dict[int, NextTurn | None]:
        """Those that are ready, alike on every rank, or with `wait` at least one. None ends an episode."""


class Write(Protocol):
    def __call__(
        self, requests: Sequence[RolloutRequest], temperature: float, dialogue: Dialogue | None = None
    ) -> list[Rollout]:
        """Each request's last reply. Every rank asks the same, and gets all of it."""


class Drawn(NamedTuple):
    batches: list[dict[str, np.ndarray]]
    samples: list[dict[str, Any]]
    """What to log of them, each with a `prompt` and a `completion`."""


class Halted(InputError):
    """A live source cannot go on. Every rank raises it together, so the run can still be saved."""


class LiveTraining(ABC):
    """Training batches that the model writes. It writes several at once, which checkpoints then keep."""

    sources: Mapping[str, Any]
    """What the model is prompted from. Each has `tokens`."""
    arrays: dict[str, Array]
    held: int
    """The batches of one draw."""
    span: int
    """The steps for which those take turns."""
    cache_tokens: int
    """The most that a shard of the batch should write at once."""
    longest: int | None = None
    """If no row needs more than so many positions, the step may be given only those."""

    @abstractmethod
    def epochs(self, steps: int) -> dict[str, float]: ...

    @abstractmethod
    def why_not(self, change: str) -> str:
        """The refusal of `change`, such as "rewind", in a run whose `span` is over one step."""

    @abstractmethod
    def draw(self, done: int, write: Write, objective: Any) -> Drawn:
        """For the steps after `done` others, a multiple of `span`. `objective` is the one in force."""


class LiveEvaluation(ABC):
    @abstractmethod
    def score(self, write: Write, objective: Any, limit: int | None) -> dict[str, float] | Evaluation:
        """For all of it or its first `limit` batches: a `loss` and other means, or rows for the objective."""
