"""A source: rows of named arrays, by index. The sampler and the feed know nothing else about data.

A source reads its rows in the form that is cheapest to carry, such as narrow tokens or encoded images. Its
stages make a batch's arrays of those: with NumPy on the host, or with DALI on the way to a device.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Arrays = dict[str, np.ndarray]
DEPTH = 2  # Iterations that DALI keeps in flight, and batches that wait ready for the step.
UNREAD = "?"
"""In a source's identity, a word for a row that could not be read."""


class Array(NamedTuple):
    """One of a batch's arrays. Its first axis is the batch's rows, which the mesh splits."""

    shape: tuple[int, ...]
    """Of one row."""
    dtype: type
    axes: tuple[str | None, ...] = ()
    """A logical axis, or None, for each of `shape`. Without any, a row goes whole to each of its devices."""


class Read(NamedTuple):
    """Neighbouring rows of one batch, as their sources read them."""

    arrays: Arrays
    seed: int | None = None
    """For a stage that draws at random. None asks it not to, as in evaluation."""
    first: int = 0
    """The first row's place among all that the run draws."""


class Share(NamedTuple):
    """What one DALI pipeline makes of each batch."""

    rows: int
    within: dict[str, tuple]
    """For each array, the index of the device's part in those rows."""
    steps: int
    """Batches in one iteration."""
    gpu: int | None
    peers: int
    """The pipelines that share the host's cores."""


class Stage(ABC):
    arrays: dict[str, Array]
    """What it makes."""
    may_fail = False
    """Whether it can fail on a row. DALI then takes one step at a time, so that no earlier step fails."""

    @abstractmethod
    def on_host(self, read: Read) -> Arrays: ...

    @abstractmethod
    def on_device(self, groups: Iterator[list[Read]], share: Share) -> Iterator[dict[str, Any]]:
        """For each group of steps, JAX arrays that can be reshaped to [steps, rows, ...]."""

    def agree(self, actual: np.ndarray, expected: np.ndarray) -> bool:
        """Whether `on_device` could rightly give `actual` where `on_host` gives `expected`."""
        return np.array_equal(actual, expected, equal_nan=True)


@dataclass
class Copy(Stage):
    """Arrays that are read as the batch holds them. A subclass adds DALI operators that are cheap.

    A DALI sample is one step's slice, because an iteration costs the host as much as reading 300,000 tokens.
    """

    arrays: dict[str, Array]

    def on_host(self, read: Read) -> Arrays:
        return {name: read.arrays[name] for name in self.arrays}

    def on_device(self, groups: Iterator[list[Read]], share: Share) -> Iterator[dict[str, Any]]:
        from nvidia.dali import fn
        from nvidia.dali.plugin.jax import data_iterator

        def inputs() -> Iterator[list]:
            for group in groups:
                by_name = zip(*(self.cut(read.arrays, share.within) for read in group), strict=True)
                yield [list(map(np.ascontiguousarray, steps)) for steps in by_name]

        def pipeline() -> tuple:
            given = fn.external_source(inputs(), num_outputs=self.inputs, batch=True)
            return self.operators([x if share.gpu is None else x.gpu() for x in given], share.within)

        build: Any = data_iterator(pipeline, output_map=list(self.arrays))
        return build(batch_size=share.steps, num_threads=1, device_id=share.gpu, prefetch_queue_depth=DEPTH)

    @property
    def inputs(self) -> int:
        """How many arrays `cut` gives."""
        return len(self.arrays)

    def cut(self, read: Arrays, within: dict[str, tuple]) -> list[np.ndarray]:
        """What one device is sent."""
        return [read[name][within[name]] for name in self.arrays]

    def operators(self, given: list[Any], within: dict[str, tuple]) -> tuple:
        """From the DALI nodes of what `cut` gave, a node for each of `arrays`."""
        return tuple(given)


class Source(ABC):
    count: int
    """Rows in an epoch."""
    stages: Sequence[Stage]
    remote = False
    """Whether reading waits for a bucket, so that many rows should be asked for at once."""
    calls_user = False
    """Whether reading runs the user's code, which gets threads if it is slow."""

    def locate(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """The `places` to give `read` for these row numbers. `keys` has a random key for each one's epoch."""
        return rows

    @abstractmethod
    def read(self, places: Sequence[int]) -> Arrays:
        """Each array has a row for each place. Without `weights`, all of a row counts."""

    def draw(self, places: Sequence[int], seed: int, positions: np.ndarray) -> Arrays:
        """`read`, for training. `positions` has each row's place among all that the run draws."""
        return self.read(places)

    @abstractmethod
    def padding(self, rows: int) -> Arrays:
        """Rows like those of `read`, with `weights`, that count for nothing."""


def same_content(before: str | None, now: str | None) -> bool:
    """Whether two identities are one source's. A row that could not be read may have been mended since."""
    old, new = (before or "").split(" "), (now or "").split(" ")
    return len(old) == len(new) and all(
        UNREAD in pair or len({*pair}) == 1 for pair in zip(old, new, strict=True)
    )
