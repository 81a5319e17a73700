"""Attention in plain JAX. B batch, T queries, S keys, H heads, G key heads, K key width, V value width."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from treadle.parallel.regions.mask import Mask, visible
from treadle.research.kernels.flash import flash, one_at_a_time
from treadle.research.kernels.tiles import PlainTile, Tiled, capped, largest_scores

MOST_SCORES = 1024 * 1024  # For each head of a row. Longer sequences go in tiles.
TILE = 512


def portable_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    *,
    sinks: Any,
    scale: float,
    cap: float | None,
    largest: bool = False,
) -> jax.Array:
    """A `regions.attention.Kernel` for any device. Its memory is linear in the length.

    With `largest`, it gives what `tiled_largest` does.
    """
    queries, keys, scoring = q.shape[1], k.shape[1], {"scale": scale, "cap": cap, "sinks": sinks}
    if queries * keys <= MOST_SCORES:
        seen = visible(*mask.stretches(queries, keys), jnp.arange(keys))
        return xla_attention(q, k, v, seen, mask.causal and queries == keys, largest=largest, **scoring)
    if largest:
        return tiled_largest(q, k, v, mask, **scoring)
    return flash(Tiled(PlainTile(scale, cap), TILE), q, k, v, mask, sinks)


def tiled_largest(q: jax.Array, k: jax.Array, _: Any, mask: Mask, *, sinks: Any, **scoring: Any) -> jax.Array:
    """In a `Kernel`'s form: the largest score among the keys that each query sees, [B, T, H, 1]."""
    return one_at_a_time(partial(largest_scores, PlainTile(**scoring), TILE))(q, k, mask)


def xla_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: jax.Array | None,
    causal: bool,
    *,
    scale: float | None = None,
    cap: float | None = None,
    sinks: jax.Array | None = None,
    largest: bool = False,
) -> jax.Array:
    """Plain attention, which holds every head's scores. A given mask, [B, 1, T, S], is already causal."""
    length, attend = q.shape[1], partial(_attend, cap=cap, sinks=sinks, largest=largest)
    mask = jnp.tri(length, dtype=bool) if mask is None else mask
    # Unlike a select, a sum costs the gradient nothing.
    bias = jnp.where(mask, 0, jnp.finfo(jnp.float32).min)
    q, k, v = (each.swapaxes(1, 2) for each in (q * (scale or q.shape[-1] ** -0.5), k, v))
    if causal and length >= 256:  # The first half of the queries needs only the first half of the keys.
        half = length // 2
        early = attend(q[:, :, :half], k[:, :, :half], v[:, :, :half], bias[..., :half, :half])
        return jnp.concatenate([early, attend(q[:, :, half:], k, v, bias[..., half:, :])], axis=1)
    return attend(q, k, v, bias)


def _attend(
    q_BxHxTxK: jax.Array,
    k_BxGxSxK: jax.Array,
    v_BxGxSxV: jax.Array,
    bias: jax.Array,
    cap: Any,
    sinks: Any,
    largest: bool,
) -> jax.Array:
    """[B, T, H, V]. As in flash attention, the softmax divides last, so that no gradient sums over scores."""
    (batch, heads, length, size), groups = q_BxHxTxK.shape, k_BxGxSxK.shape[1]
    wide = partial(jnp.einsum, preferred_element_type=jnp.float32)
    q_BxGxRxK = q_BxHxTxK.reshape(batch, groups, -1, size)  # A group's heads are more rows of one matmul.
    scores = capped(wide("bgrk,bgsk->bgrs", q_BxGxRxK, k_BxGxSxK), cap) + jnp.tile(bias, (heads // groups, 1))
    top = jax.lax.stop_gradient(scores).max(-1, keepdims=True)
    if largest:
        return top.reshape(batch, heads, length, 1).swapaxes(1, 2)
    if sinks is not None:
        sinks = jnp.repeat(sinks, length).reshape(groups, -1, 1)
        top = jnp.maximum(top, jax.lax.stop_gradient(sinks))
    weights = _exp(scores - top, v_BxGxSxV.dtype)
    total = weights.sum(-1, jnp.float32, keepdims=True)
    out = wide("bgrs,bgsv->bgrv", weights, v_BxGxSxV) / (
        total if sinks is None else total + jnp.exp(sinks - top)
    )
    return out.astype(v_BxGxSxV.dtype).reshape(batch, heads, length, -1).swapaxes(1, 2)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _exp(x: jax.Array, dtype: Any) -> jax.Array:
    """The exponential as `dtype`. Its gradient keeps only that result, and no fp32 copy beside it."""
    return jnp.exp(x).astype(dtype)


@_exp.defjvp
def _exp_tangent(dtype: Any, values: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    result = _exp(*values, dtype)
    return result, result * tangents[0].astype(dtype)
