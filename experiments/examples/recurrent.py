"""A hybrid: every other layer mixes tokens by a gated recurrence (minGRU; Feng and others, 2024)."""

from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx

import treadle


class MinGRU(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs):
        self.gate, self.new = (treadle.Linear(width, width, ("embed", "mlp"), rngs) for _ in range(2))
        self.out = treadle.Linear(width, width, ("mlp", "embed"), rngs, std=0)

    def new_cache(self, rows: int, slots: int, dtype: Any) -> jax.Array:
        return jax.numpy.zeros((rows, 1, self.out.kernel.shape[0]))

    def __call__(self, x: jax.Array, context: Any) -> jax.Array:
        gate = nnx.sigmoid(self.gate(x).astype(float))
        terms = gate * (context.positions > 0)[..., None], (1 - gate) * self.new(x)  # 0 starts a document.
        kept, h = jax.lax.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), terms, axis=1)
        if context.cache:
            h += kept * context.cache[self]
            context.cache[self] = h[:, -1:]
        return self.out(h.astype(x.dtype))


@dataclass(frozen=True)
class Recurrent:
    def build(self, config: treadle.ModelConfig, rngs: nnx.Rngs) -> nnx.Module:
        block: Any = treadle.Block(config, rngs)
        block.attention = MinGRU(config.width, rngs)
        return block


def recipe() -> treadle.Config:
    return treadle.recipe("tiny").override({"model.pattern": [{"block": Recurrent()}, {}]})
