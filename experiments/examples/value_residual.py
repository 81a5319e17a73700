"""A value residual (Zhou and others, 2024): every layer mixes the first layer's values into its own."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import treadle


class ValueResidualBlock(treadle.Block):
    def __init__(self, config: treadle.ModelConfig, rngs: nnx.Rngs):
        super().__init__(config, rngs)
        self.heads = (config.key_heads, config.head_size)
        self.mix = nnx.Param(jnp.array(0.5), role="gain")

    def new_carry(self, x: jax.Array) -> dict[str, jax.Array]:
        return {"values": jnp.zeros((*x.shape[:2], *self.heads), x.dtype)}

    def __call__(self, x: jax.Array, context: Any) -> jax.Array:
        q, k, v = self.attention.qkv(self.attention_norm(x), context)
        first = context.carry["values"] = jnp.where(context.layer == 0, v, context.carry["values"])
        x += self.attention.attend(q, k, v + self.mix[...].astype(v.dtype) * (first - v), context)
        return x + self.mlp(self.mlp_norm(x), context)


@dataclass(frozen=True)
class ValueResidual:
    def build(self, config: treadle.ModelConfig, rngs: nnx.Rngs) -> nnx.Module:
        return ValueResidualBlock(config, rngs)


def recipe() -> treadle.Config:
    return treadle.recipe("tiny").override({"model.block": ValueResidual()})
