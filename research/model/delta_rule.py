"""The gated delta rule, in chunks. B batch, T position, H heads, K key width, V value width, C chunk.

At each token, for each head's state S of [K, V]:

    S = decay × S;   S += key ⊗ strength × (value − key @ S);   output = query @ S

Inside a chunk, what each token writes is the solution of one triangular system. Only the states pass from
chunk to chunk, so time and memory are linear in the length.
"""

from typing import Any

import jax
import jax.numpy as jnp

CHUNK = 64


def delta_rule(
    q_BxTxHxK: jax.Array,
    k_BxTxHxK: jax.Array,
    v_BxTxHxV: jax.Array,
    strength_BxTxH: jax.Array,
    log_decay_BxTxH: jax.Array,
    state_BxHxKxV: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The outputs, [B, T, H, V], and the last state. Everything is fp32."""
    rows, length, heads, _ = q_BxTxHxK.shape
    size = min(CHUNK, length)

    def chunks(x: jax.Array) -> jax.Array:
        """[chunk, B, H, C, features]. A token of zeros leaves the state as it is."""
        x = jnp.pad(x.reshape(rows, length, heads, -1), ((0, 0), (0, -length % size), (0, 0), (0, 0)))
        return x.reshape(rows, -1, size, *x.shape[2:]).transpose(1, 0, 3, 2, 4)

    q, k, v, strength, log_decay = map(
        chunks, (q_BxTxHxK, k_BxTxHxK, v_BxTxHxV, strength_BxTxH, log_decay_BxTxH)
    )
    # What is left at token i of token j's write. Each span has its own sum: a difference of two would cancel.
    spans = jnp.matmul(jnp.tri(size), log_decay * jnp.tri(size, k=-1), precision="highest")
    left_CxC = jnp.tril(jnp.exp(spans))
    of_state_Cx1 = jnp.exp(spans[..., :1] + log_decay[..., :1, :])
    solved = jax.lax.linalg.triangular_solve(
        strength * (k @ k.mT) * left_CxC,
        strength * jnp.concatenate([v, of_state_Cx1 * k], -1),
        left_side=True,
        lower=True,
        unit_diagonal=True,
    )
    fresh, erased = jnp.split(solved, [v.shape[-1]], -1)

    def step(state: jax.Array, chunk: Any) -> tuple[jax.Array, Any]:
        fresh, erased, keys, kept = chunk
        written = fresh - erased @ state
        return kept * state + keys.mT @ written, (state, written)

    at_the_end = (k * left_CxC[..., -1, :, None], of_state_Cx1[..., -1:, :])
    state_BxHxKxV, (states, written) = jax.lax.scan(step, state_BxHxKxV, (fresh, erased, *at_the_end))
    out = (of_state_Cx1 * q) @ states + ((q @ k.mT) * left_CxC) @ written
    return out.transpose(1, 0, 3, 2, 4).reshape(rows, -1, heads, v.shape[-1])[:, :length], state_BxHxKxV
