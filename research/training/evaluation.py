"""The loss over a whole dataset, with every token counted once."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np

from treadle.data.corpus import Batches
from treadle.data.feed import open_feed
from treadle.data.tokenizer import Tokenizer
from treadle.research.model.network import Weights
from treadle.research.training.program import Program


@dataclass(frozen=True)
class Score:
    nats: float
    tokens: int
    bytes: int

    @property
    def loss(self) -> float:
        """Mean cross-entropy, in nats a token."""
        return self.nats / self.tokens if self.tokens else math.nan

    @property
    def bits_per_byte(self) -> float:
        return self.nats / math.log(2) / self.bytes if self.bytes else math.nan


def score(
    program: Program,
    weights: Weights,
    batches: Batches,
    tokenizer: Tokenizer,
    *,
    limit: int | None = None,
    on_batch: Callable[[], None] = lambda: None,
) -> Score:
    """Evaluates all of `batches`, or the first `limit`. Sums are kept in float64."""
    byte_lengths, totals = tokenizer.byte_lengths().astype(np.int32), np.zeros(3)
    with open_feed("numpy", batches, program.batch_sharding) as feed:
        for batch in itertools.islice(feed, limit):
            totals += jax.device_get(program.evaluate(weights, batch, byte_lengths))
            on_batch()
    return Score(float(totals[0]), int(totals[1]), int(totals[2]))
