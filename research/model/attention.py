"""Grouped-query attention. B batch, T position, D width, H heads, K head width."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from treadle.errors import InputError
from treadle.parallel.regions.attention import attend
from treadle.parallel.regions.mask import ancestors
from treadle.parallel.sharding import constrain
from treadle.research.kernels.attention import xla_attention
from treadle.research.kernels.plain import kernels
from treadle.research.model.context import Context
from treadle.research.model.layers import Norm, aside, projections
from treadle.research.model.options import ModelOptions
from treadle.research.model.rope import rotate
from treadle.research.model.runtime import watch


class Heads(nnx.Module):
    """What every kind of attention does once it has queries, keys and values."""

    def __init__(self, config: ModelOptions, rngs: nnx.Rngs):
        self.config, size = config, config.heads * config.value_size
        self.out = projections(config, rngs)[1](size, "heads")
        self.sinks = nnx.Param(jnp.zeros(config.heads), role="bias") if config.sinks else None
        widen, _ = projections(config, aside(rngs))
        self.gate = widen(size, "heads", bias=config.qkv_bias) if config.attention_gate else None

    @property
    def _scoring(self) -> dict[str, Any]:
        config, sinks = self.config, None if self.sinks is None else self.sinks[...]
        return {"scale": config.score_scale or config.key_size**-0.5, "cap": config.score_cap, "sinks": sinks}

    def _attend(self, q: jax.Array, k: jax.Array, v: jax.Array, context: Context) -> jax.Array:
        config = self.config
        if context.trees:
            return xla_attention(q, k, v, ancestors(context.positions, config.window), True, **self._scoring)
        seen = self._seen(context)
        watch.attention(
            context, (q, k, v), config.window, scale=config.score_scale, cap=config.score_cap, **seen
        )
        kernel = partial(kernels().attention, asked=config.attention)
        if sharing := context.sharing:
            q, k, v = map(sharing.unpack, (q, k, v))
        out = attend(q, k, v, context.segments, config.window, kernel, **seen, **self._scoring)
        return sharing.pack(out) if sharing else out

    def _seen(self, context: Context) -> dict[str, Any]:
        """What `attend` takes of `model.mask`. Without a prefix, no token sees ahead."""
        if self.config.mask == "prefix" and context.prefix is not None:
            return {"causal": False, "prefix": context.prefix}
        return {"causal": self.config.mask != "full"}

    def _leave(self, out_BxTxHxK: jax.Array, x_BxTxD: jax.Array | None) -> jax.Array:
        out = out_BxTxHxK.reshape(*out_BxTxHxK.shape[:2], -1)
        if self.gate is None:
            return self.out(out)
        if x_BxTxD is None:
            raise InputError(
                "model.attention_gate reads the layer's input. Call attend(q, k, v, context, x)."
            )
        return self.out(out * jax.nn.sigmoid(self.gate(x_BxTxD)))

    def _empty(self, shapes: list[tuple[int, ...]], dtype: Any) -> tuple[jax.Array, ...]:
        """A cache: [B, heads, slots, features], as matmuls want, and how many slots are written."""
        arrays = [constrain(jnp.zeros(shape, dtype), "batch", "heads", None, None) for shape in shapes]
        return *arrays, jnp.zeros((), int)

    def _remember(self, new: list[jax.Array], context: Any) -> tuple[list[jax.Array], jax.Array]:
        """Adds to the cache. Gives its arrays, and which slots each new token attends to."""
        *held, filled = context.cache[self]

        def add(old: jax.Array, x_BxHxTxK: jax.Array) -> jax.Array:
            if context.ragged:
                return jax.vmap(jax.vmap(_put, (0, 0, None)))(old, x_BxHxTxK, context.positions)
            return jax.lax.dynamic_update_slice_in_dim(old, x_BxHxTxK, filled, axis=2)

        held = [add(old, x.swapaxes(1, 2).astype(old.dtype)) for old, x in zip(held, new, strict=True)]
        held = jax.lax.optimization_barrier(held)  # Or XLA may update a second copy for the matmul to read.
        context.cache[self] = (*held, filled + new[0].shape[1])
        slots = jnp.arange(held[0].shape[2])
        own = context.positions[:, None] if context.ragged else filled + jnp.arange(new[0].shape[1])
        distance = own[..., None] - slots
        near = (distance >= 0) & (distance < (self.config.window or len(slots)))
        return [array.swapaxes(1, 2) for array in held], near & (slots >= context.segments[:, None, :, None])

    def _recall(self, q: jax.Array, keys: jax.Array, values: jax.Array, mask: jax.Array) -> jax.Array:
        return xla_attention(q, keys, values, mask, False, **self._scoring)


def _put(held_SxK: jax.Array, x_TxK: jax.Array, slots_T: jax.Array) -> jax.Array:
    return held_SxK.at[slots_T].set(x_TxK)


class Attention(Heads):
    """On [B, T, D]. A block may call its two halves itself, and change the heads between them."""

    def __init__(self, config: ModelOptions, rngs: nnx.Rngs):
        size, (widen, _) = config.head_size, projections(config, rngs)
        self.q, self.k, self.v = (
            widen(heads * size, "heads", bias=config.qkv_bias)
            for heads in (config.heads, config.key_heads, config.key_heads)
        )
        self.q_norm, self.k_norm = (
            Norm(size * (heads if config.qk_norm == "whole" else 1), config.norm_eps)
            if config.qk_norm
            else None
            for heads in (config.heads, config.key_heads)
        )
        super().__init__(config, rngs)

    def __call__(self, x_BxTxD: jax.Array, context: Context) -> jax.Array:
        gated = () if self.gate is None else (x_BxTxD,)  # A subclass's `attend` may not take it.
        return self.attend(*self.qkv(x_BxTxD, context), context, *gated)

    def qkv(self, x_BxTxD: jax.Array, context: Context) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Queries, keys and values, each [B, T, heads, K]."""
        q, k, v = kernels().apply_each((self.q, self.k, self.v), x_BxTxD)
        by_head = (*x_BxTxD.shape[:2], -1, self.config.head_size)
        if self.config.qk_norm != "whole":
            q, k = q.reshape(by_head), k.reshape(by_head)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = (rotate(projected.reshape(by_head), context, self.config) for projected in (q, k))
        if self.q_norm is None:  # Rematerialization then keeps these in place of the projections.
            q, k = checkpoint_name(q, "matmul"), checkpoint_name(k, "matmul")
        return q, k, v.reshape(by_head)

    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, context: Context, x_BxTxD: jax.Array | None = None
    ) -> jax.Array:
        """What attention adds to the residual stream, [B, T, D]. A gate needs the layer's input, `x`."""
        if context.cache and self in context.cache:
            (keys, values), mask = self._remember([k, v], context)
            return self._leave(self._recall(q, keys, values, mask), x_BxTxD)
        return self._leave(self._attend(q, k, v, context), x_BxTxD)

    def new_cache(self, rows: int, slots: int, dtype: Any) -> tuple[jax.Array, ...]:
        return self._empty([(rows, self.config.key_heads, slots, self.config.head_size)] * 2, dtype)
