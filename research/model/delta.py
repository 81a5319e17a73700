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
from treadle.research.model.delta_rule import delta_rule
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
        taps = [each[...] for each in (self.q_taps, self.k_taps, self.v_taps)]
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
        sizes, widths = self.sizes, (each.shape[-1] for each in (self.q_taps, self.k_taps, self.v_taps))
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
            *(_convolve(*each, positions) for each in zip(qkv, taps, recent, strict=True)), strict=True
        )
        q, k = (
            jnp.repeat(
                _unit(each.reshape(*positions.shape, -1, sizes.key_width)), sizes.heads // sizes.key_heads, 2
            )
            for each in (q, k)
        )
        v = v.reshape(*positions.shape, -1, sizes.value_width)
        y, matrices = delta_rule(q * sizes.key_width**-0.5, k, v, strength, log_decay, matrices)
        return y.astype(qkv[0].dtype), (list(recent), matrices)


def _convolve(x_BxTxC: jax.Array, taps_NxC: jax.Array, recent: jax.Array, positions_BxT: jax.Array) -> Any:
    """SiLU of each channel's causal convolution within a document, in fp32, and the inputs to keep."""
    length, seen = x_BxTxC.shape[1], jnp.concatenate([recent, x_BxTxC], 1)
    terms = (
        jnp.where(positions_BxT[..., None] >= len(taps_NxC) - 1 - at, seen[:, at : at + length], 0) * tap
        for at, tap in enumerate(taps_NxC)
    )
    return jax.nn.silu(sum(terms)), seen[:, length:]


def _unit(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)
