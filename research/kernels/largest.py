"""The largest attention logits, which fused kernels do not give. B batch, T queries, S keys, G key heads."""

import jax
import jax.numpy as jnp

from treadle.parallel.sharding import constrain

BLOCK = 128  # Keys whose scores are held at once.


def largest_logits(q: jax.Array, k: jax.Array, segments: jax.Array | None, window: int | None) -> jax.Array:
    """[B, T]: each query's largest q·k/√width, over its heads and the keys that it attends to."""
    (batch, length, _, size), groups = q.shape, k.shape[2]
    block, at_T = min(BLOCK, length), jnp.arange(length)
    q_BxGxRxTxK = jnp.moveaxis(q.reshape(batch, length, groups, -1, size), 1, 3)
    q_BxGxRxTxK = constrain(q_BxGxRxTxK, "batch", "heads", None, "length", None)
    k_BxGxSxK = constrain(k.swapaxes(1, 2), "batch", "heads", None, None)

    def against(largest_BxGxT: jax.Array, start: jax.Array) -> tuple[jax.Array, None]:
        def cut(x: jax.Array, axis: int) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(x, start, block, axis)

        scores = jnp.einsum(
            "bgrtk,bgsk->bgrts", q_BxGxRxTxK, cut(k_BxGxSxK, 2), preferred_element_type=jnp.float32
        )
        distance = at_T[:, None] - cut(at_T, 0)
        seen = (distance >= 0) & (distance < (window or length))
        if segments is not None:
            seen &= (segments[:, :, None] == cut(segments, 1)[:, None])[:, None, None]
        return jnp.maximum(largest_BxGxT, jnp.where(seen, scores, -jnp.inf).max(-1).max(2)), None

    # The last block may overlap the one before, which changes no maximum.
    starts = jnp.minimum(jnp.arange(0, length, block), length - block)
    nothing = constrain(jnp.full((batch, groups, length), -jnp.inf), "batch", "heads", "length")
    return jax.lax.scan(against, nothing, starts)[0].max(1) * size**-0.5
