"""A model's output, as losses see it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp

from treadle.parallel.regions.vocabulary import score, weighted_sums
from treadle.parallel.sharding import ways
from treadle.research.model.kernels import project


@dataclass
class Readout:
    """Logits that are not yet multiplied out, so that a loss can take them a piece at a time."""

    x_BxTxD: jax.Array
    table_VxD: jax.Array


def logits_of(output: Readout | jax.Array) -> jax.Array:
    """All of a model's logits: fp32 [batch, position, vocabulary]."""
    return (
        project(output.x_BxTxD, output.table_VxD)
        if isinstance(output, Readout)
        else output.astype(jnp.float32)
    )


@dataclass
class Prediction:
    """What a loss is given. Each part is fp32, and costs nothing unless it is used."""

    output: Readout | jax.Array
    targets: jax.Array
    """The next tokens, [batch, position]."""

    @cached_property
    def logits(self) -> jax.Array:
        """[batch, position, vocabulary], all in memory at once."""
        return logits_of(self.output)

    @property
    def cross_entropy(self) -> jax.Array:
        """In nats, [batch, position]."""
        return self.log_z - self._scores[0]

    @property
    def log_z(self) -> jax.Array:
        """The log of the softmax's denominator, [batch, position]."""
        return self._scores[1]

    @cached_property
    def _scores(self) -> tuple[jax.Array, jax.Array]:
        if isinstance(self.output, Readout):
            return score(self.output.x_BxTxD, self.output.table_VxD, self.targets, project)
        chosen = jax.nn.one_hot(self.targets, self.logits.shape[-1], dtype=bool)
        return jnp.where(chosen, self.logits, 0).sum(-1), jax.nn.logsumexp(self.logits, -1)


def totals(
    prediction: Prediction, loss: Callable[[Any], jax.Array], shares_BxT: jax.Array, tokenwise: bool
) -> tuple[jax.Array, jax.Array]:
    """The weighted sums of the loss and of the cross-entropy.

    A `tokenwise` loss reads only each token's own `cross_entropy` and `log_z`, which spares a matmul.
    """
    output = prediction.output
    if not tokenwise or not isinstance(output, Readout) or ways(["tensor"]) > 1:
        return (loss(prediction) * shares_BxT).sum(), (prediction.cross_entropy * shares_BxT).sum()

    def terms(picked: jax.Array, log_z: jax.Array) -> tuple[jax.Array, jax.Array]:
        return loss(SimpleNamespace(cross_entropy=log_z - picked, log_z=log_z)), log_z - picked

    return weighted_sums(output.x_BxTxD, output.table_VxD, prediction.targets, shares_BxT, project, terms)
