"""An objective over a whole dataset, with every token counted once."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from treadle.data.feed import open_feed
from treadle.data.sampling.batches import Batches
from treadle.data.tokenizer import Tokenizer
from treadle.research.model.weights import Weights
from treadle.research.objectives.objective import Batch, Mean, Objective
from treadle.research.training import step
from treadle.research.training.placement import Placement


@dataclass(frozen=True)
class Score:
    metrics: dict[str, float]
    """The objective's, with its `loss` first."""
    tokens: int
    bytes: int

    @property
    def bits_per_byte(self) -> float:
        """For a loss that is the cross-entropy in nats."""
        return self.metrics["loss"] * self.tokens / math.log(2) / self.bytes if self.bytes else math.nan


def lower(placement: Placement, objective: Objective, *arguments: Any) -> jax.stages.Lowered:
    """One batch's sums and counts, from the weights, the frozen models', the batch and each token's bytes."""

    def evaluate(weights: Weights, frozen: Any, batch: Batch, byte_lengths: jax.Array) -> Any:
        def run(weights: Weights, part: Batch, rows_B: jax.Array) -> Any:
            return objective(weights, frozen, part, rows_B, placement.separator, None)

        terms = step.evaluate(run, weights, batch, placement.schedule.passes)
        if not {"targets", "weights"} <= batch.keys():  # It is not text.
            return terms.losses, terms.metrics, 0, 0
        counted = batch["weights"] > 0
        return terms.losses, terms.metrics, counted.sum(), (byte_lengths[batch["targets"]] * counted).sum()

    return placement.lowered(evaluate, arguments, placement.replicated)


def score(
    placement: Placement,
    objective: Objective,
    weights: Weights,
    batches: Batches,
    tokenizer: Tokenizer,
    *,
    frozen: Mapping[str, Weights] = {},
    limit: int | None = None,
    on_batch: Callable[[], None] = lambda: None,
) -> Score:
    """Evaluates all of `batches`, or the first `limit`. Sums are kept in float64."""
    byte_lengths = tokenizer.byte_lengths().astype(np.int32)
    totals: Any = None
    with open_feed("numpy", batches, placement.batch_sharding) as feed:
        for batch in itertools.islice(feed, limit):
            arguments = (weights, dict(frozen), batch, byte_lengths)
            compiled = placement.compiled(
                "evaluation", batch, partial(lower, placement, objective, *arguments)
            )
            sums = jax.tree.map(np.float64, jax.device_get(compiled(*arguments)))
            totals = sums if totals is None else jax.tree.map(np.add, totals, sums)
            on_batch()
    if totals is None:
        return Score({"loss": math.nan}, 0, 0)
    losses, metrics, tokens, size = totals
    means = {"loss": sum(map(_value, losses))} | {name: _value(metric) for name, metric in metrics.items()}
    return Score(means, int(tokens), int(size))


def _value(mean: Mean) -> float:
    return float(mean.total / mean.number) if mean.number else math.nan
