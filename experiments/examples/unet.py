"""U-net skips: each layer of the second half adds what entered its mirror image in the first."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import treadle


class UNetBlock(treadle.Block):
    def __init__(self, config: treadle.ModelConfig, rngs: nnx.Rngs):
        super().__init__(config, rngs)
        self.depth = config.layers
        self.skip = nnx.Param(jnp.array(1.0), role="gain")

    def new_carry(self, x: jax.Array) -> dict[str, jax.Array]:
        return {"skips": jnp.zeros((*x.shape[:2], self.depth // 2, x.shape[2]), x.dtype)}

    def __call__(self, x: jax.Array, context: Any) -> jax.Array:
        skips, slots = context.carry["skips"], jnp.arange(self.depth // 2)[:, None]
        context.carry["skips"] = jnp.where(slots == context.layer, x[:, :, None], skips)
        mirrored = jnp.where(slots == self.depth - 1 - context.layer, skips, 0).sum(2)
        return super().__call__(x + self.skip[...].astype(x.dtype) * mirrored, context)


@dataclass(frozen=True)
class UNet:
    def build(self, config: treadle.ModelConfig, rngs: nnx.Rngs) -> nnx.Module:
        return UNetBlock(config, rngs)


def recipe() -> treadle.Config:
    return treadle.recipe("tiny").override({"model.block": UNet()})
