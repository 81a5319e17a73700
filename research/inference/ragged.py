"""Passes in which each row of the cache is at its own position, and may stand still. B batch, T position."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treadle.research.inference.generation import LENGTH, CacheCheck
from treadle.research.inference.passes import Passes, at_positions, joined
from treadle.research.kernels.plain import ExactKernels
from treadle.research.model.context import Compute, Context, context_for
from treadle.research.model.prediction import Prediction
from treadle.research.model.weights import Weights


class RaggedPasses(Passes):
    """A token's slot is its position. So a row's numbers depend on no other row, nor on when it moves."""

    def new_rows(self, weights: Any, rows: int) -> Any:
        return self._empty(weights, rows, self.context)

    @property
    def is_recurrent(self) -> bool:
        """Whether the cache has state that every token changes, so that a row can read no padding."""
        return any(axis is not None for axis in self._state_axes)

    def move(
        self,
        weights: Any,
        cache: Any,
        tokens_BxT: jax.Array,
        start_B: jax.Array,
        lengths_B: jax.Array,
        moves_B: jax.Array,
    ) -> tuple[Any, Prediction]:
        """One replica's tokens, from each row's `start` on. LongRoPE needs the texts' `lengths`.

        A row that does not move keeps its state. What it writes in slots, its next tokens write over.
        """
        positions = jnp.minimum(start_B[:, None] + jnp.arange(tokens_BxT.shape[1]), self.context - 1)
        context = Context(positions, jnp.zeros_like(positions), compute=self.network.compute, ragged=True)
        context.lengths = lengths_B[:, None]
        new, prediction = self._through(weights, cache, tokens_BxT, context)

        def kept(old: jax.Array, x: jax.Array, axis: int | None) -> jax.Array:
            if axis is None:
                return x
            return jnp.where(moves_B.reshape(-1, *[1] * (x.ndim - axis - 1)), x, old)

        leaves = map(kept, jax.tree.leaves(cache), jax.tree.leaves(new), self._state_axes)
        return jax.tree.unflatten(jax.tree.structure(cache), leaves), prediction

    @cached_property
    def _state_axes(self) -> list[int | None]:
        """The rows' axis in each array of the cache that has no slots."""
        shapes = zip(self._shapes(2, self.context), self._shapes(2, 2 * self.context), strict=True)
        return [
            axis if a.shape == b.shape else None for axis, (a, b) in zip(self._row_axes, shapes, strict=True)
        ]


class FullRaggedPasses(RaggedPasses):
    """For a model that keeps no state. Its cache is the tokens, and all of them are read again each time."""

    def new_cache(self, weights: Any, rows: int, slots: int) -> Any:
        return jnp.zeros((rows, slots), jnp.int32)

    def move(
        self,
        weights: Any,
        cache: Any,
        tokens_BxT: jax.Array,
        start_B: jax.Array,
        lengths_B: jax.Array,
        moves_B: jax.Array,
    ) -> tuple[Any, Prediction]:
        positions = start_B[:, None] + jnp.arange(tokens_BxT.shape[1])
        cache = jax.vmap(lambda row, at, new: row.at[at].set(new, mode="drop"))(cache, positions, tokens_BxT)
        context = replace(context_for(cache, self.network.compute), lengths=lengths_B[:, None])
        return cache, at_positions(self.network(joined(weights), cache, context), positions)


class RaggedCheck(CacheCheck):
    """A part of the user's that counts its slots for all rows at once fails here."""

    @cached_property
    def _agrees(self) -> Any:
        """Each shard has two rows, of which the second starts late. Both pause before the last token."""
        network = self._network.like(compute=Compute(kernels=ExactKernels()))
        passes, part = (
            RaggedPasses(network, self._context, self._options),
            (min(self._context, LENGTH) - 1) // 2,
        )
        if not passes.forks:
            raise ValueError("an array of its cache has no axis of the rows' length")
        shape = (2 * passes.shards, 2 * part + 1)
        tokens = np.random.default_rng(0).integers(network.model.vocab_size, size=shape)

        def compare(weights: Weights, cache: Any, tokens_BxT: jax.Array, is_early_B: jax.Array) -> Any:
            start_B, every_B = jnp.zeros(len(tokens_BxT), int), jnp.ones_like(is_early_B)
            # Another text has had the rows before.
            cache, _ = passes.move(weights, cache, tokens_BxT[:, -1:], start_B, start_B + 1, every_B)
            for size, moves_B in ((part, is_early_B), (part, every_B), (1, ~every_B), (1, every_B)):
                new_BxT = jnp.take_along_axis(tokens_BxT, start_B[:, None] + jnp.arange(size), 1)
                given = (new_BxT * moves_B[:, None], start_B, every_B * shape[1], moves_B)
                cache, prediction = passes.move(weights, cache, *given)
                start_B += size * moves_B
            whole = network(weights, tokens_BxT, context_for(tokens_BxT, network.compute))
            return cache, (prediction.logits, at_positions(whole, start_B[:, None] - 1).logits)

        def agrees(weights: Weights, _: None) -> tuple[None, jax.Array]:
            cache = passes.empty(weights, *shape)
            rows = (jnp.asarray(tokens), jnp.arange(len(tokens)) % 2 == 0)
            actual, expected = passes.on_replicas(lambda *own: compare(weights, *own), cache, *rows)[1]
            return None, jnp.abs(actual - expected).max() <= 1e-4 * jnp.abs(expected).max()

        return passes.updating(agrees)
