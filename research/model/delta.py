"""Gated DeltaNet (Yang and others, 2024), as in Qwen3-Next. B batch, T position, D width, H heads.

A head's state is a matrix from keys to values. At each token it decays, and its value for the token's key
moves toward the token's own. It starts anew with each document, and so does the convolution before it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from treadle.parallel.sharding import constrain, place, region
from treadle.research.kernels.plain import kernels
from treadle.research.model.context import Context
from treadle.research.model.layers import Norm, normal, projections
from treadle.research.model.options import ModelOptions

FORGET = -1e4  # The log of a decay that leaves nothing.


class DeltaNet(nnx.Module):
    """On [B, T, D]."""

    def __init__(self, config: ModelOptions, rngs: nnx.Rngs):
        self.sizes = sizes = config.delta_sizes
        keys, values = sizes.key_heads * sizes.key_width, sizes.heads * sizes.value_width
        widen, narrow = projections(config, rngs)
        self.q, self.k, self.v, self.gate = (
            widen(size, "heads", bias=False) for size in (keys, keys, values, values)
        )
        self.strength, self.step = (widen(sizes.heads, "heads", bias=False, fp8=False) for _ in range(2))
        self.q_taps, self.k_taps, self.v_taps = (
            normal(rngs, (sizes.taps, size), sizes.taps**-0.5, (None, "heads"), "gain")
            for size in (keys, keys, values)
        )
        # As in Mamba 2, so that the heads begin with memories of one token to a thousand.
        rates = jax.random.uniform(rngs.params(), (sizes.heads,), minval=1, maxval=16)
        steps = 10 ** jax.random.uniform(rngs.params(), (sizes.heads,), minval=-3, maxval=-1)
        self.log_rate = nnx.Param(jnp.log(rates), role="gain")
        self.step_bias = nnx.Param(jnp.log(jnp.expm1(steps)), role="bias")
        self.norm = Norm(sizes.value_width, config.norm_eps)
        self.out = narrow(values, "heads", bias=False)

    def __call__(self, x_BxTxD: jax.Array, context: Context) -> jax.Array:
        layers = (self.q, self.k, self.v, self.gate, self.strength, self.step)
        *qkv, gate, strength_BxTxH, step_BxTxH = kernels().apply_each(layers, x_BxTxD)
        step_BxTxH = jax.nn.softplus(step_BxTxH.astype(jnp.float32) + self.step_bias[...])
        log_decay_BxTxH = jnp.where(
            context.positions[..., None] > 0, -jnp.exp(self.log_rate[...]) * step_BxTxH, FORGET
        )
        cached = context.cache is not None and self in context.cache
        state = (
            context.cache[self]
            if context.cache and cached
            else self.new_cache(len(x_BxTxD), 0, x_BxTxD.dtype)
        )

        # A device runs whole sequences, so `context` splits the heads here, where it divides them.
        rows, heads = place(("batch", "heads"), (len(x_BxTxD), self.sizes.key_heads))
        if place(("heads",), [self.sizes.key_heads], ["context"])[0][-1:] == ("context",):
            heads += ("context",)
        of_rows, of_heads = rows or None, heads or None
        tokens, states = (
            jax.P(of_rows, None, of_heads),
            (jax.P(of_rows, None, of_heads), jax.P(of_rows, of_heads)),
        )
        inputs = (tokens, jax.P(None, of_heads), tokens, tokens, jax.P(of_rows), states)
        taps = [taps[...] for taps in (self.q_taps, self.k_taps, self.v_taps)]
        y, state = region(self._mix, inputs, (tokens, states))(
            qkv,
            taps,
            jax.nn.sigmoid(strength_BxTxH.astype(jnp.float32)),
            log_decay_BxTxH,
            context.positions,
            state,
        )
        if context.cache and cached:
            context.cache[self] = state
        y = self.norm(constrain(y, "batch", "length", "heads", None))
        return self.out(y.reshape(gate.shape) * jax.nn.silu(gate))

    def new_cache(self, rows: int, slots: int, dtype: Any) -> tuple[list[jax.Array], jax.Array]:
        """The convolutions' last inputs, and each head's matrix. Neither grows with `slots`."""
        sizes, widths = self.sizes, (taps.shape[-1] for taps in (self.q_taps, self.k_taps, self.v_taps))
        recent = [
            constrain(jnp.zeros((rows, sizes.taps - 1, size), dtype), "batch", None, "heads")
            for size in widths
        ]
        matrices = jnp.zeros((rows, sizes.heads, sizes.key_width, sizes.value_width))
        return recent, constrain(matrices, "batch", "heads", None, None)

    def _mix(
        self, qkv: Any, taps: Any, strength: jax.Array, log_decay: jax.Array, positions: jax.Array, state: Any
    ) -> tuple[jax.Array, Any]:
        """On one device's rows and heads."""
        sizes, (recent, matrices) = self.sizes, state
        (q, k, v), recent = zip(
            *(
                kernels().form_of(convolve)(*inputs, positions)
                for inputs in zip(qkv, taps, recent, strict=True)
            ),
            strict=True,
        )
        q, k = (
            jnp.repeat(
                _unit(projected.reshape(*positions.shape, -1, sizes.key_width)),
                sizes.heads // sizes.key_heads,
                2,
            )
            for projected in (q, k)
        )
        v = v.reshape(*positions.shape, -1, sizes.value_width)
        y, matrices = kernels().form_of(delta_rule)(
            q * sizes.key_width**-0.5, k, v, strength, log_decay, matrices
        )
        return y.astype(qkv[0].dtype), (list(recent), matrices)


def convolve(x_BxTxC: jax.Array, taps_NxC: jax.Array, recent: jax.Array, positions_BxT: jax.Array) -> Any:
    """SiLU of each channel's causal convolution within a document, in fp32, and the inputs to keep."""
    length, seen = x_BxTxC.shape[1], jnp.concatenate([recent, x_BxTxC], 1)
    terms = (
        jnp.where(positions_BxT[..., None] >= len(taps_NxC) - 1 - at, seen[:, at : at + length], 0) * tap
        for at, tap in enumerate(taps_NxC)
    )
    return jax.nn.silu(sum(terms)), seen[:, length:]


def _unit(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)


CHUNK = 64


def delta_rule(
    q_BxTxHxK: jax.Array,
    k_BxTxHxK: jax.Array,
    v_BxTxHxV: jax.Array,
    strength_BxTxH: jax.Array,
    log_decay_BxTxH: jax.Array,
    state_BxHxKxV: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The outputs, [B, T, H, V], and the last state. Everything is fp32.

    K is a key's width, V a value's, and C a chunk's. At each token, for each head's state S of [K, V]:

        S = decay × S;   S += key ⊗ strength × (value − key @ S);   output = query @ S

    Inside a chunk, what each token writes is the solution of one triangular system. Only the states pass from
    chunk to chunk, so time and memory are linear in the length.
    """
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
