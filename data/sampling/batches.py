"""Global batches by index. Any process can read any rows of any batch, with no state to save."""

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from treadle.data.sampling.order import Mixture, Pace, epoch_keys, permute, shuffle
from treadle.data.sampling.rows import Block, Rows, blank
from treadle.data.tokenizer import Tokenizer

if TYPE_CHECKING:
    from treadle.data.images.feed import ImageFeed


class Array(NamedTuple):
    """One of a batch's arrays. Its first axis is the batch's rows, which the mesh splits."""

    shape: tuple[int, ...]
    """Of one row."""
    dtype: type
    axes: tuple[str | None, ...] = ()
    """A logical axis, or None, for each of `shape`. Without any, a row goes whole to each of its devices."""


def token_arrays(seq_len: int, masked: bool = False) -> dict[str, Array]:
    """What `widen` gives."""
    arrays = dict.fromkeys(("inputs", "targets"), Array((seq_len,), np.int32))
    return arrays | {"weights": Array((seq_len,), np.uint8)} if masked else arrays


class Batches(ABC):
    """A sequence of global batches of `batch_size` rows of `seq_len` inputs and targets."""

    tokenizer: Tokenizer
    batch_size: int
    seq_len: int
    masked: bool
    """Whether batches have weights."""
    count: int | None
    """Batches in one pass. Training has no end, and None."""
    images: "ImageFeed | None" = None
    """What makes the array `images`, if any source of rows has one."""
    remote = False
    """Whether reading waits for a bucket, so that a feed should ask for many rows at once."""

    @abstractmethod
    def read(self, index: int, rows: range) -> Block:
        """These rows of batch `index`, narrow and not yet shifted."""

    @property
    def arrays(self) -> dict[str, Array]:
        """What a batch holds, by name. The feeds, the step and `plan` go by this alone."""
        arrays = token_arrays(self.seq_len, self.masked)
        return arrays | {"images": self.images.array} if self.images else arrays

    @property
    def plain(self) -> bool:
        """Whether its tokens are just `widen` of what `read` gives, which DALI can then do on the device."""
        return type(self).read_arrays is Batches.read_arrays

    def read_arrays(self, index: int, rows: range) -> dict[str, np.ndarray]:
        """These rows of batch `index`, as `arrays` declares them."""
        arrays = widen(self.read(index, rows))
        return arrays | {"images": self.images.on_host(self, index, rows)} if self.images else arrays

    def without_images(self) -> "Batches":
        text = copy.copy(self)
        text.images = None
        return text

    def drawn(self, index: int, rows: range) -> list[tuple[Any, int]]:
        """For `images`: the source of each of these rows that is not padding, and its place there."""
        raise NotImplementedError

    def order(self, index: int, rows: range) -> tuple[int, np.ndarray] | None:
        """For augmentation, if there is any: the seed, and these rows' places among all that are drawn."""
        return None

    def stretches(self, start: int) -> Iterator[tuple["Batches", int]]:
        """From batch `start` on, each part that has one `batch_size`, and its first index."""
        yield self, start

    def host_batch(self, index: int) -> dict[str, np.ndarray]:
        """The whole of batch `index`, of which 0 is the first update's."""
        return self.read_arrays(index, range(next(self.stretches(index))[0].batch_size))


def widen(block: Block) -> dict[str, np.ndarray]:
    """`inputs` and `targets` as int32[n, seq_len], and with a mask, `weights` as uint8 of 0 or 1."""
    tokens, weights = block
    batch = {"inputs": tokens[:, :-1].astype(np.int32), "targets": tokens[:, 1:].astype(np.int32)}
    return batch if weights is None else batch | {"weights": weights}


def _images_of(*sources: Rows) -> "ImageFeed | None":
    return next(filter(None, (getattr(rows, "images", None) for rows in sources)), None)


class Training(Batches):
    """Rows drawn from a mixture. Each source goes through its own epochs, each in a new order."""

    def __init__(
        self,
        sources: dict[str, Rows],
        phases: dict[int, list[float]],
        tokenizer: Tokenizer,
        *,
        seq_len: int,
        pace: Pace,
        seeds: dict[int, int],
    ) -> None:
        """From each step on, `phases` gives the weights of `sources`, in order, and `seeds` the seed."""
        self.sources, self.tokenizer, self.seq_len = sources, tokenizer, seq_len
        self._pace, self.batch_size = pace, pace.size(0)
        self.masked, self.count = any(rows.masked for rows in sources.values()), None
        self.images, self._seed_from = _images_of(*sources.values()), seeds
        self.remote = any(getattr(rows, "remote", False) for rows in sources.values())
        self._mixture = Mixture({pace.passed(step): weights for step, weights in phases.items()})
        drawn = [(self._mixture.counts(pace.passed(step)), seed) for step, seed in sorted(seeds.items())]
        self._seeds = [{counts[source]: seed for counts, seed in drawn} for source in range(len(sources))]
        self._plan_group = functools.lru_cache(maxsize=2)(self._plan_group)  # type: ignore[method-assign]

    def stretches(self, start: int) -> Iterator[tuple[Batches, int]]:
        for stop in [*(step for step in self._pace.sizes if step > start), None]:
            part = copy.copy(self)
            part.batch_size, part.count = self._pace.size(start), stop
            yield part, start
            start = stop or 0

    def epochs(self, steps: int) -> dict[str, float]:
        """How many times `steps` batches go through each source."""
        drawn = self._mixture.counts(self._pace.passed(steps))
        return {name: n / rows.count for n, (name, rows) in zip(drawn, self.sources.items(), strict=True)}

    def plan(self, index: int) -> np.ndarray:
        """int64[3, batch_size]: each row's source (by its order), epoch, and place in the source."""
        size = self._pace.size(index)
        # NumPy's cost is nearly all per call at the size of one batch, so many are worked out at once.
        group = max(1, 8192 // size)
        within = self._pace.since_turn(index) % group * size
        return self._plan_group(self._pace.first(index) - within, group * size)[:, within : within + size]

    def read(self, index: int, rows: range) -> Block:
        chosen, _, places = self.plan(index)[:, rows.start : rows.stop]
        sources = list(self.sources.values())
        if len(sources) == 1:
            return sources[0].read(places.tolist())
        tokens, weights = blank(len(rows), self.seq_len, self.tokenizer)
        for source in np.unique(chosen):
            here = chosen == source
            own_tokens, own_weights = sources[source].read(places[here].tolist())
            tokens = tokens.astype(np.result_type(tokens, own_tokens), copy=False)
            tokens[here] = own_tokens
            weights[here] = 1 if own_weights is None else own_weights
        return tokens, weights if self.masked else None

    def drawn(self, index: int, rows: range) -> list[tuple[Any, int]]:
        chosen, _, places = self.plan(index)[:, rows.start : rows.stop].tolist()
        sources = list(self.sources.values())
        return [(sources[source], place) for source, place in zip(chosen, places, strict=True)]

    def order(self, index: int, rows: range) -> tuple[int, np.ndarray]:
        seed = self._seed_from[max(step for step in self._seed_from if step <= index)]
        return seed, self._pace.first(index) + np.array(rows)

    def _plan_group(self, first: int, size: int) -> np.ndarray:
        chosen, draws = self._mixture.deal(np.arange(first, first + size))
        epochs, places = np.zeros_like(draws), np.zeros_like(draws)
        for source, (name, rows) in enumerate(self.sources.items()):
            here = chosen == source
            epochs[here] = draws[here] // rows.count
            places[here] = rows.locate(*shuffle(draws[here], rows.count, name, self._seeds[source]))
        return np.stack([chosen, epochs, places])


class Evaluation(Batches):
    """Each row once. Rows of weight 0 fill the last batch."""

    def __init__(
        self, rows: Rows, tokenizer: Tokenizer, *, seq_len: int, batch_size: int, mixed: bool
    ) -> None:
        """`mixed` gives the rows in a fixed shuffled order, so that the first batches are a fair sample."""
        self.rows, self.tokenizer, self.seq_len, self.batch_size = rows, tokenizer, seq_len, batch_size
        self.masked, self.count = True, -(-rows.count // batch_size)
        self._mixed, self._key = mixed, epoch_keys(0, "validation", np.zeros(1))
        self.images, self.remote = _images_of(rows), getattr(rows, "remote", False)

    def read(self, index: int, rows: range) -> Block:
        found, counted = self.rows.read(self._places(index, rows))
        tokens, weights = blank(len(rows), self.seq_len, self.tokenizer)
        tokens = tokens.astype(found.dtype, copy=False)
        tokens[: len(found)], weights[: len(found)] = found, counted
        return tokens, weights

    def drawn(self, index: int, rows: range) -> list[tuple[Any, int]]:
        return [(self.rows, place) for place in self._places(index, rows)]

    def _places(self, index: int, rows: range) -> list[int]:
        chosen = index * self.batch_size + np.arange(rows.start, rows.stop)
        chosen = chosen[chosen < self.rows.count]
        if self._mixed:
            chosen = permute(chosen, self.rows.count, self._key)
        return self.rows.locate(chosen, self._key).tolist()
