"""A masked-diffusion language model (Sahoo and others, 2024). Its loss bounds the cross-entropy."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import treadle

MASK = 257  # The first id after the bytes and the separator.


@dataclass(frozen=True)
class Denoise:
    least_noise: float = 0.01

    def build(self) -> Any:
        def noised(key: jax.Array, tokens_T: jax.Array) -> tuple[jax.Array, jax.Array]:
            """Which of a row's tokens are hidden, and the chance of that."""
            for_rate, for_tokens = jax.random.split(key)
            rate = jax.random.uniform(for_rate, (1,), minval=self.least_noise)
            return jax.random.bernoulli(for_tokens, rate, tokens_T.shape), rate

        def objective(model: Any, batch: dict[str, Any]) -> Any:
            tokens, weights = batch["targets"], batch["weights"]
            hidden, rate = jax.vmap(noised)(model.keys, tokens)
            hidden &= weights > 0  # A prompt stays in sight.
            nats = model(jnp.where(hidden, MASK, tokens), tokens, weights).cross_entropy
            return treadle.mean(nats * hidden / rate, weights), {"hidden_loss": treadle.mean(nats, hidden)}

        return objective


def recipe() -> treadle.Config:
    model = {"model.mask": "full", "model.vocab_size": MASK + 1}
    return treadle.recipe("tiny").override(model | {"objective": Denoise()})
