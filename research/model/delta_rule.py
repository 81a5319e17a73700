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
    solver_CxC = _inverse(jnp.tril(strength * (k @ k.mT) * left_CxC, -1))
    fresh, erased = solver_CxC @ (strength * v), solver_CxC @ (strength * of_state_Cx1 * k)

    def step(state: jax.Array, chunk: Any) -> tuple[jax.Array, Any]:
        fresh, erased, keys, kept = chunk
        written = fresh - erased @ state
        return kept * state + keys.mT @ written, (state, written)

    at_the_end = (k * left_CxC[..., -1, :, None], of_state_Cx1[..., -1:, :])
    state_BxHxKxV, (states, written) = jax.lax.scan(step, state_BxHxKxV, (fresh, erased, *at_the_end))
    out = (of_state_Cx1 * q) @ states + ((q @ k.mT) * left_CxC) @ written
    return out.transpose(1, 0, 3, 2, 4).reshape(rows, -1, heads, v.shape[-1])[:, :length], state_BxHxKxV


@jax.custom_jvp
def _inverse(lower_CxC: jax.Array) -> jax.Array:
    """Of the identity plus a strictly lower triangle, by matmuls alone, so that it compiles anywhere.

    Each round joins the inverses of two neighbouring blocks on the diagonal into that of one block.
    """
    size = lower_CxC.shape[-1]
    at = jnp.arange(size)

    def join(level: jax.Array, inverse: jax.Array) -> jax.Array:
        between = jnp.where((at[:, None] ^ at) >> level == 1, lower_CxC, 0)
        return inverse - inverse @ between @ inverse

    with jax.default_matmul_precision("highest"):
        return jax.lax.fori_loop(0, (size - 1).bit_length(), join, jnp.eye(size) + jnp.zeros_like(lower_CxC))


_inverse.defjvps(lambda change, inverse, _: -inverse @ change @ inverse)
