"""What a forward pass carries beside the activations."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from treadle.parallel.regions.attention import Kernel
from treadle.research.model.kernels import xla_attention


class Tally(nnx.Variable):
    """A statistic that is not trained: after each step it holds that step's mean over all tokens."""


@dataclass(frozen=True)
class Compute:
    """How a forward pass is carried out. None of it changes more than rounding."""

    dtype: Any = jnp.float32
    reduce_dtype: Any = jnp.float32
    kernel: Kernel = xla_attention
    pipeline_microbatches: int = 1
    reduce_early: bool = False  # Each gradient crosses `data` as soon as it is known.


@jax.tree_util.register_dataclass
@dataclass
class Cache:
    """Keys and values for generation: [layer, batch, slot, head, head width], less `layer` inside a block."""

    keys: jax.Array
    values: jax.Array
    first: jax.Array  # [layer, batch]: each row's first real slot, after its left padding.
    filled: jax.Array  # [layer]: how many slots are written.


@jax.tree_util.register_dataclass
@dataclass
class Context:
    """Given to a model and to each block. Arrays are [batch, position] unless noted."""

    positions: jax.Array
    """Each token's position, which restarts in each document when documents are packed."""
    segments: jax.Array | None = None
    """When documents are packed, which one each token belongs to."""
    keys: jax.Array | None = None
    """In training, a random key for each token: uint32 [batch, position, 2]."""
    penalty: jax.Array | None = None
    """In training, each token's auxiliary loss so far."""
    cache: Cache | None = None
    activations: list[jax.Array] | None = None
    """If this is a list, the stack appends each block's output to it."""
    compute: Compute = field(default=Compute(), metadata={"static": True})

    def dropout(self, x: jax.Array, rate: float) -> jax.Array:
        """Dropout on [batch, position, ...], keyed by seed, step, layer, global row and position."""
        if self.keys is None or rate == 0:
            return x
        shape = x.shape[2:]
        keep = _each_token(lambda key: jax.random.bernoulli(key, 1 - rate, shape))(fold(self.keys, 0))
        self.keys = fold(self.keys, 1)
        return jnp.where(keep, x / (1 - rate), 0)

    def add_loss(self, loss_BxT: jax.Array) -> None:
        """Adds a term for each token to what is minimized. The logged `loss` leaves it out."""
        if self.penalty is not None:
            self.penalty = self.penalty + loss_BxT

    def record(self, tally: Tally, value: jax.Array) -> None:
        """Makes `tally` the mean over the global batch of `value`, [batch, position, *tally's shape].

        The term added is zero, but its gradient is that mean. So the statistic crosses layers, pipeline,
        microbatches and replicas by the same road as every other gradient.
        """
        term = (tally[...] - jax.lax.stop_gradient(tally[...])) * jax.lax.stop_gradient(value)
        self.add_loss(term.reshape(*value.shape[:2], -1).sum(-1))


def fold(keys: jax.Array, number: jax.Array | int) -> jax.Array:
    """A new key for each token."""
    return _each_token(lambda key: jax.random.fold_in(key, number))(keys)


def context_for(tokens_BxT: jax.Array, compute: Compute, separator: jax.Array | None = None) -> Context:
    """With a `separator`, attention and positions stay inside each document, which that token ends."""
    index = jnp.broadcast_to(jnp.arange(tokens_BxT.shape[1]), tokens_BxT.shape)
    if separator is None:
        return Context(index, compute=compute)
    starts = jnp.pad(tokens_BxT[:, :-1] == separator, ((0, 0), (1, 0)))
    first = jax.lax.cummax(jnp.where(starts, index, 0), axis=1)
    return Context(index - first, segments=first, compute=compute)


def _each_token(function: Any) -> Any:
    return jax.vmap(jax.vmap(function))
