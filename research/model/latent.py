"""Latent attention, as in DeepSeek-V3. B batch, T position, D width, R the latent's rank.

All heads' keys and values are made from one small latent for each token. A key also has features that RoPE
turns, which the heads share. The cache holds only those and the latent.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from treadle.research.model.attention import Heads
from treadle.research.model.context import Context
from treadle.research.model.layers import Linear, Norm, projections
from treadle.research.model.options import ModelOptions
from treadle.research.model.rope import rotate

EPS = 1e-6  # Of the latents' norms, whatever `norm_eps` is, as in transformers.


class LatentAttention(Heads):
    """On [B, T, D]."""

    def __init__(self, config: ModelOptions, rngs: nnx.Rngs):
        sizes, heads, (widen, _) = config.latent_sizes, config.heads, projections(config, rngs)
        down = partial(widen, axis=None, bias=config.qkv_bias)
        up = partial(
            Linear, axes=(None, "heads"), rngs=rngs, std=config.init_std, fp8=config.fp8, role="matrix"
        )
        if sizes.query_rank:
            self.q_down, self.q_norm = down(sizes.query_rank), Norm(sizes.query_rank, EPS)
            self.q_up = up(sizes.query_rank, heads * config.key_size)
        else:
            self.q = widen(heads * config.key_size, "heads", bias=False)
        self.down, self.norm = down(sizes.rank + sizes.rope_width), Norm(sizes.rank, EPS)
        self.k, self.v = (up(sizes.rank, heads * size) for size in (config.head_size, config.value_size))
        super().__init__(config, rngs)

    def __call__(self, x_BxTxD: jax.Array, context: Context) -> jax.Array:
        config, sizes = self.config, self.config.latent_sizes
        by_head = (*x_BxTxD.shape[:2], config.heads, -1)
        q = self.q_up(self.q_norm(self.q_down(x_BxTxD))) if sizes.query_rank else self.q(x_BxTxD)
        q, q_turned = jnp.split(q.reshape(by_head), [config.head_size], -1)
        latent_BxTxR, k_turned = jnp.split(self.down(x_BxTxD), [sizes.rank], -1)
        latent_BxTxR = self.norm(latent_BxTxR)
        q_turned, k_turned = (self._turn(turned, context) for turned in (q_turned, k_turned[:, :, None]))
        if context.cache and self in context.cache:
            # Queries go into the latent's space, and answers come out of it, so no key or value is ever made.
            to_k, to_v = (
                linear.kernel[...].reshape(sizes.rank, config.heads, -1).astype(q.dtype)
                for linear in (self.k, self.v)
            )
            q = jnp.concatenate([jnp.einsum("bthk,rhk->bthr", q, to_k), q_turned], -1)
            [held], mask = self._remember(
                [jnp.concatenate([latent_BxTxR[:, :, None], k_turned], -1)], context
            )
            recalled = self._recall(q, held, held[..., : sizes.rank], mask)
            return self._leave(jnp.einsum("bthr,rhk->bthk", recalled, to_v), x_BxTxD)
        k, v = (linear(latent_BxTxR).reshape(by_head) for linear in (self.k, self.v))
        k = jnp.concatenate([k, jnp.broadcast_to(k_turned, q_turned.shape)], -1)
        return self._leave(self._attend(jnp.concatenate([q, q_turned], -1), k, v, context), x_BxTxD)

    def new_cache(self, rows: int, slots: int, dtype: Any) -> Any:
        return self._empty([(rows, 1, slots, self.down.kernel.shape[-1])], dtype)

    def _turn(self, x: jax.Array, context: Context) -> jax.Array:
        if self.config.latent_sizes.interleaved:  # Queries and keys are reordered alike, so no score changes.
            size = self.config.rope_size
            x = jnp.concatenate([x[..., :size:2], x[..., 1:size:2], x[..., size:]], -1)
        return rotate(x, context, self.config)
