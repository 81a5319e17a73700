"""Attention in plain JAX. B batch, T queries, S keys, H heads, G key heads, K head width."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp


def xla_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None, causal: bool
) -> jax.Array:
    """Plain attention, which holds every head's scores. A given mask is already causal."""
    length = q.shape[1]
    mask = jnp.tri(length, dtype=bool) if mask is None else mask
    # Unlike a select, a sum costs the gradient nothing.
    bias = jnp.where(mask, 0, jnp.finfo(jnp.float32).min)
    q, k, v = (each.swapaxes(1, 2) for each in (q * q.shape[-1] ** -0.5, k, v))
    if causal and length >= 256:  # The first half of the queries needs only the first half of the keys.
        half = length // 2
        early = _attend(q[:, :, :half], k[:, :, :half], v[:, :, :half], bias[..., :half, :half])
        return jnp.concatenate([early, _attend(q[:, :, half:], k, v, bias[..., half:, :])], axis=1)
    return _attend(q, k, v, bias)


def _attend(q_BxHxTxK: jax.Array, k_BxGxSxK: jax.Array, v_BxGxSxK: jax.Array, bias: jax.Array) -> jax.Array:
    """[B, T, H, K]. As in flash attention, the softmax divides last, so that no gradient sums over scores."""
    (batch, heads, _, size), groups = q_BxHxTxK.shape, k_BxGxSxK.shape[1]
    wide = partial(jnp.einsum, preferred_element_type=jnp.float32)
    q_BxGxRxK = q_BxHxTxK.reshape(batch, groups, -1, size)  # A group's heads are more rows of one matmul.
    scores = wide("bgrk,bgsk->bgrs", q_BxGxRxK, k_BxGxSxK) + jnp.tile(bias, (heads // groups, 1))
    weights = _exp(scores - jax.lax.stop_gradient(scores).max(-1, keepdims=True), v_BxGxSxK.dtype)
    out = wide("bgrs,bgsk->bgrk", weights, v_BxGxSxK) / weights.sum(-1, jnp.float32, keepdims=True)
    return out.astype(v_BxGxSxK.dtype).reshape(q_BxHxTxK.shape).swapaxes(1, 2)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _exp(x: jax.Array, dtype: Any) -> jax.Array:
    """The exponential as `dtype`. Its gradient keeps only that result, and no fp32 copy beside it."""
    return jnp.exp(x).astype(dtype)


@_exp.defjvp
def _exp_tangent(dtype: Any, values: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    result = _exp(*values, dtype)
    return result, result * tangents[0].astype(dtype)
