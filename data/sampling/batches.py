"""Global batches by index. Any process can read any rows of any batch, with no state to save."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from treadle.data.sampling.order import SampleOrder, epoch_keys, permute
from treadle.data.source import Array, Arrays, Read, Source, Stage


class Batches(ABC):
    """A sequence of global batches of `batch_size` rows, from some sources."""

    batch_size: int
    count: int | None
    """Batches in one pass. Training has no end, and None."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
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
        read = self.read(index, rows)
        return {name: x for stage in self.stages for name, x in stage.on_host(read).items()}

    def stretches(self, start: int) -> Iterator[tuple["Batches", int]]:
        """From batch `start` on, each part that has one `batch_size`, and its first index."""
        yield self, start

    def host_batch(self, index: int) -> Arrays:
        """The whole of batch `index`, of which 0 is the first update's."""
        return self.read_arrays(index, range(next(self.stretches(index))[0].batch_size))


class Training(Batches):
    """Rows drawn from a mixture, without end."""

    def __init__(self, sources: Mapping[str, Source], order: SampleOrder) -> None:
        super().__init__(list(sources.values()))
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
        if len(self._sources) == 1:
            arrays = self._sources[0].read(places.tolist())
        else:
            arrays = self.padding(len(rows))
            for source in np.unique(chosen):
                here = chosen == source
                _fill(arrays, here, self._sources[source].read(places[here].tolist()))
        return Read(arrays, self.order.seed(index), self.order.pace.first(index) + rows.start)


class Evaluation(Batches):
    """Each row once. Padding fills the last batch."""

    def __init__(self, source: Source, *, batch_size: int, mixed: bool) -> None:
        """`mixed` gives the rows in a fixed shuffled order, so that the first batches are a fair sample."""
        super().__init__([source])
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
    for name, x in ({"weights": 1} | read).items():
        padding[name][rows] = x
