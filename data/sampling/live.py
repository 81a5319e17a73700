"""Batches that the model in training has a hand in, so that they cannot be read ahead."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.data.sampling.batches import Batches
from treadle.data.sampling.rows import Block
from treadle.errors import InputError

_GONE = (
    "This run's batches are written by its model as it trains, so they cannot be read again. "
    "See its completions/ folder, or call trainer.batch() for the next one."
)


class Request(NamedTuple):
    prompt: list[int]
    chat: bool
    """Whether the end of a turn ends it too."""
    limit: int
    key: np.ndarray
    """uint32[2], which fixes every draw."""


class Written(NamedTuple):
    text: str
    tokens: list[int]
    """With the one that ended it, if one did."""
    ended: bool
    log_probabilities: np.ndarray
    """Of each token, at the temperature that drew it. For greedy text, at 1."""
    entropies: np.ndarray
    """Of each token's distribution, likewise."""


Write = Callable[[Sequence[Request], float], list[Written]]
"""Completes the requests at a temperature. Every rank asks the same, and gets all of it."""


class Drawn(NamedTuple):
    batches: list[dict[str, np.ndarray]]
    samples: list[dict[str, Any]]
    """What to log of them, each with a `prompt` and a `completion`."""


class Halted(InputError):
    """A live source cannot go on. Every rank raises it together, so the run can still be saved."""


class Live(Batches):
    """What the model writes, for training or for evaluation."""

    def read(self, index: int, rows: range) -> Block:
        raise InputError(_GONE)


def require_readable(batches: Batches) -> None:
    """For a tool that would compile a step before it reads one."""
    if isinstance(batches, Live):
        raise InputError(_GONE)


class LiveTraining(Live):
    """One draw gives `held` batches. They take turns for `span` steps, and checkpoints keep them."""

    held: int
    span: int
    cache_tokens: int
    """The most that a shard of the batch should write at once."""

    @abstractmethod
    def draw(self, done: int, write: Write, objective: Any) -> Drawn:
        """For the steps after `done` others, a multiple of `span`. `objective` is the one in force."""


class LiveEvaluation(Live):
    @abstractmethod
    def score(self, write: Write, objective: Any, limit: int | None) -> dict[str, float]:
        """A `loss` and other means, over all of it or its first `limit` batches."""
