"""Causal grouped-query attention with RoPE. B batch, T position, D width, H heads, K head width."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from treadle.parallel.regions.attention import attend
from treadle.parallel.sharding import constrain
from treadle.research.kernels.attention import xla_attention
from treadle.research.kernels.plain import kernels
from treadle.research.model import watch
from treadle.research.model.context import Context
from treadle.research.model.layers import Norm, projections
from treadle.research.model.options import ModelOptions


class Attention(nnx.Module):
    """On [B, T, D]. A block may call its two halves itself, and change the heads between them."""

    def __init__(self, config: ModelOptions, rngs: nnx.Rngs):
        self.config, size = config, config.head_size
        widen, narrow = projections(config, rngs)
        self.q, self.k, self.v = (
            widen(heads * size, "heads", bias=config.bias != "none")
            for heads in (config.heads, config.key_heads, config.key_heads)
        )
        self.out = narrow(config.heads * size, "heads")
        self.q_norm, self.k_norm = (Norm(size, config.norm_eps) if config.qk_norm else None for _ in "qk")

    def __call__(self, x_BxTxD: jax.Array, context: Context) -> jax.Array:
        return self.attend(*self.qkv(x_BxTxD, context), context)

    def qkv(self, x_BxTxD: jax.Array, context: Context) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Queries, keys and values, each [B, T, heads, K]."""
        parts = kernels().apply_each((self.q, self.k, self.v), x_BxTxD)
        q, k, v = (part.reshape(*x_BxTxD.shape[:2], -1, self.config.head_size) for part in parts)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if not self.config.learned_positions:
            q, k = (rotate(each, context.positions, self.config) for each in (q, k))
        return q, k, v

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array, context: Context) -> jax.Array:
        """What attention adds to the residual stream, [B, T, D]."""
        watch.attention(context, q, k, self.config.window)
        if context.cache and self in context.cache:
            out_BxTxHxK, context.cache[self] = self._through_cache(q, k, v, context)
        else:
            kernel = partial(kernels().attention, asked=self.config.attention)
            out_BxTxHxK = attend(q, k, v, context.segments, self.config.window, kernel)
        return self.out(out_BxTxHxK.reshape(*q.shape[:2], -1))

    def new_cache(self, rows: int, slots: int, dtype: Any) -> tuple[jax.Array, ...]:
        """Keys, values, and how many of their slots are written. Heads lead slots, as matmuls want."""
        zeros = jnp.zeros((rows, self.config.key_heads, slots, self.config.head_size), dtype)
        return *[constrain(zeros, "batch", "heads", None, None)] * 2, jnp.zeros((), int)

    def _through_cache(self, q: jax.Array, k: jax.Array, v: jax.Array, context: Any) -> Any:
        keys, values, filled = context.cache[self]
        keys = jax.lax.dynamic_update_slice_in_dim(keys, k.swapaxes(1, 2).astype(keys.dtype), filled, 2)
        values = jax.lax.dynamic_update_slice_in_dim(values, v.swapaxes(1, 2).astype(values.dtype), filled, 2)
        slots = jnp.arange(keys.shape[2])
        distance = filled + jnp.arange(q.shape[1])[:, None] - slots
        near = (distance >= 0) & (distance < (self.config.window or len(slots)))
        mask = near & (slots >= context.segments[:, None, :, None])
        out = xla_attention(q, keys.swapaxes(1, 2), values.swapaxes(1, 2), mask, False)
        return out, (keys, values, filled + q.shape[1])


def rotate(x_BxTxHxK: jax.Array, positions_BxT: jax.Array, config: ModelOptions) -> jax.Array:
    """RoPE, pairing each feature of a head's first half with its twin in the second."""
    frequencies = config.rope_theta ** -(np.arange(0, config.head_size, 2) / config.head_size)
    if scaling := config.rope_scaling:
        turns = scaling.original_length * frequencies / (2 * np.pi)
        kept = np.clip((turns - scaling.low) / (scaling.high - scaling.low), 0, 1)
        frequencies *= kept + (1 - kept) / scaling.factor
    angles = positions_BxT[..., None, None] * frequencies.astype(np.float32)
    # Without the barrier, XLA takes the sines again for every head.
    cos, sin = jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))
    a, b = jnp.split(x_BxTxHxK, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x_BxTxHxK.dtype)
