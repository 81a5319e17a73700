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
from treadle.data.sampling.batches import Evaluation
from treadle.data.tokenizer import Tokenizer
from treadle.research.model.weights import Weights
from treadle.research.objectives.objective import Batch, Mean, Objective, Occasion, spread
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
    """One batch's sums and counts, from the weights, the frozen models', the batch and each token's bytes.

    What it lowers takes one more argument: the step, the place of the batch's first row, and the set's rows.
    """

    def evaluate(weights: Weights, frozen: Any, batch: Batch, byte_lengths: jax.Array, numbers: Any) -> Any:
        occasion = Occasion(numbers[0], first=numbers[1], count=numbers[2])

        def run(weights: Weights, part: Batch, rows_B: jax.Array) -> Any:
            return objective(weights, frozen, part, rows_B, placement.separator, None, occasion)

        terms = step.evaluate(run, weights, batch, placement.schedule.passes)
        if not (byte_lengths.size and _is_text(batch)):
            return terms.losses, terms.metrics, 0, 0
        counted = spread(batch["weights"], batch["targets"].shape) > 0
        return terms.losses, terms.metrics, counted.sum(), (byte_lengths[batch["targets"]] * counted).sum()

    return placement.lowered(evaluate, (*arguments, np.zeros(3, np.int32)), placement.replicated)


def _is_text(batch: Batch) -> bool:
    if not {"targets", "weights"} <= batch.keys():
        return False
    targets = batch["targets"]
    return (
        targets.ndim == 2
        and targets.dtype.kind in "iu"
        and batch["weights"].shape in (targets.shape, targets.shape[:1])
    )


def score(
    placement: Placement,
    objective: Objective,
    weights: Weights,
    batches: Evaluation,
    tokenizer: Tokenizer | None,
    *,
    done: int = 0,
    frozen: Mapping[str, Weights] = {},
    limit: int | None = None,
    on_batch: Callable[[], None] = lambda: None,
) -> Score:
    """Evaluates all of `batches`, or the first `limit`, after `done` updates. Sums are kept in float64."""
    byte_lengths = tokenizer.byte_lengths().astype(np.int32) if tokenizer else np.zeros(0, np.int32)
    totals: Any = None
    with open_feed("numpy", batches, placement.batch_sharding) as feed:
        for index, batch in enumerate(itertools.islice(feed, limit)):
            arguments = (weights, dict(frozen), batch, byte_lengths)
            compiled = placement.compiled(
                "evaluation", batch, partial(lower, placement, objective, *arguments)
            )
            numbers = np.array(
                [done, index * batches.batch_size, min(batches.source.count, 2**31 - 1)], np.int32
            )
            sums = jax.tree.map(np.float64, jax.device_get(compiled(*arguments, numbers)))
            totals = sums if totals is None else jax.tree.map(np.add, totals, sums)
            on_batch()
    if totals is None:
        return Score({"loss": math.nan}, 0, 0)
    losses, metrics, tokens, size = totals
    means = {"loss": sum(map(_value, losses))} | {name: _value(metric) for name, metric in metrics.items()}
    return Score(means, int(tokens), int(size))


def _value(mean: Mean) -> float:
    return float(mean.total / mean.number) if mean.number else math.nan
