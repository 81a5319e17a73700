"""Batches that the model in training has a hand in, so that they cannot be read ahead."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.data.source import Array
from treadle.errors import InputError


class RolloutRequest(NamedTuple):
    prompt: list[int]
    chat: bool
    """Whether the end of a turn ends it too."""
    limit: int
    key: np.ndarray
    """uint32[2], which fixes every draw."""


class Rollout(NamedTuple):
    text: str
    tokens: list[int]
    """With the one that ended it, if one did."""
    ended: bool
    log_probabilities: np.ndarray
    """Of each token, at the temperature that drew it. For greedy text, at 1."""
    entropies: np.ndarray
    """Of each token's distribution, likewise."""


Write = Callable[[Sequence[RolloutRequest], float], list[Rollout]]
"""Completes the requests at a temperature. Every rank asks the same, and gets all of it."""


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
    def score(self, write: Write, objective: Any, limit: int | None) -> dict[str, float]:
        """A `loss` and other means, over all of it or its first `limit` batches."""
