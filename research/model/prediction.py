"""A model's output, as objectives see it. B batch, T position, D width, V vocabulary."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp

from treadle.errors import InputError
from treadle.parallel.regions.vocabulary import by_slices, score
from treadle.research.kernels.plain import kernels


@dataclass
class Prediction:
    """Logits that are not yet multiplied out. Each property is fp32, and costs nothing unless it is used."""

    hidden: jax.Array
    """What the output layer reads, [B, T, D]. Without a `table`, the logits themselves."""
    table: jax.Array | None = None
    """The output layer, [V, D]."""
    targets: jax.Array | None = None
    """The tokens to score, [B, T]."""
    cap: float | None = None
    """A soft cap on what the output layer gives."""

    def project(self, hidden: jax.Array, table: jax.Array) -> jax.Array:
        """The logits of any part of `hidden`, for any rows of `table`."""
        logits = kernels().project(hidden, table)
        return logits if self.cap is None else self.cap * jnp.tanh(logits / self.cap)

    @cached_property
    def logits(self) -> jax.Array:
        """[B, T, V], all in memory at once."""
        if self.table is None:
            return self.hidden.astype(jnp.float32)
        return self.project(self.hidden, self.table)

    @property
    def cross_entropy(self) -> jax.Array:
        """In nats, [B, T]."""
        return self.log_z - self._scores[0]

    @property
    def log_z(self) -> jax.Array:
        """The log of the softmax's denominator, [B, T]."""
        return self._scores[1]

    @property
    def vocab_size(self) -> int:
        return self.hidden.shape[-1] if self.table is None else len(self.table)

    def reduce(self, function: Callable[..., Any], *others: "Prediction") -> Any:
        """A few numbers for each token from these logits and the `others`', which are never held whole.

        `function(*logits [N, V'], targets [N], ids [V'])` sees some tokens and a slice of the vocabulary,
        and gives arrays [N]. They come back as [B, T, slice]. A model's logits past its `vocab_size` are 0.
        """
        every = (self, *others)

        def on_slice(*given: Any) -> Any:
            return function(*given[:-1], given[-1] + jnp.arange(given[0].shape[-1]))

        assert self.targets is not None
        if all(prediction.table is not None for prediction in every):
            heads: Any = [(prediction.hidden, prediction.table, prediction.project) for prediction in every]
            return by_slices(on_slice, heads, self.targets)
        size = max(prediction.vocab_size for prediction in every)  # A model of the user's gave whole logits.
        logits = (
            jnp.pad(prediction.logits, ((0, 0), (0, 0), (0, size - prediction.vocab_size)))
            for prediction in every
        )
        results = jax.vmap(lambda *row: on_slice(*row, 0))(*logits, self.targets)
        return jax.tree.map(lambda result: result[..., None], results)

    @cached_property
    def _scores(self) -> tuple[jax.Array, jax.Array]:
        if self.targets is None or self.targets.shape != self.hidden.shape[:2]:
            raise InputError(
                f"A cross-entropy needs a target for each token, {self.hidden.shape[:2]}. "
                "Call the model as model(tokens, targets)."
            )
        if self.table is not None:
            return score(self.hidden, self.table, self.targets, self.project)
        chosen = jax.nn.one_hot(self.targets, self.logits.shape[-1], dtype=bool)
        return jnp.where(chosen, self.logits, 0).sum(-1), jax.nn.logsumexp(self.logits, -1)
