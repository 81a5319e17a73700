"""Mamba-2's block (Dao and Gu, 2024), in its dual form. B batch, T and S position, H head, P its width."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from flax import nnx

import treadle


class Mamba2Block(nnx.Module):
    def __init__(self, width: int, heads: int, state: int, rngs: nnx.Rngs):
        inner, channels, self.state = 2 * width, 2 * width + 2 * state, state
        self.norm, self.out_norm = (nnx.RMSNorm(size, epsilon=1e-5, rngs=rngs) for size in (width, inner))
        self.up = treadle.Linear(width, inner + channels + heads, ("embed", None), rngs, role="matrix")
        self.taps = nnx.Param(rngs.params.uniform((4, channels), minval=-0.5, maxval=0.5), role="gain")
        self.tap_bias, self.dt_bias = nnx.Param(jnp.zeros(channels)), nnx.Param(jnp.linspace(-7, -2, heads))
        self.log_decay, self.skip = nnx.Param(jnp.log(jnp.arange(heads) + 1)), nnx.Param(jnp.ones(heads))
        self.out = treadle.Linear(inner, width, (None, "embed"), rngs, std=0, role="matrix")

    def __call__(self, x: Any, context: Any) -> Any:
        inner, at, index = 2 * x.shape[2], context.positions[..., None], jnp.arange(x.shape[1])
        z, u, dt = jnp.split(self.up(self.norm(x).astype(x.dtype)), [inner, 2 * inner + 2 * self.state], -1)
        u = (jnp.stack([jnp.roll(u, ago, 1) * (at >= ago) for ago in (3, 2, 1, 0)], 2) * self.taps[:]).sum(2)
        u, b, c = jnp.split(nnx.silu(u + self.tap_bias[...]), [inner, inner + self.state], -1)
        dt_BxTxH = nnx.softplus(dt + self.dt_bias[...])
        faded_BxTxH = jnp.cumsum(dt_BxTxH * jnp.exp(self.log_decay[...]), 1)
        seen_BxTxSx1 = ((index <= index[:, None]) & (index >= index[:, None] - at))[
            ..., None
        ]  # Its document.
        kept = jnp.exp(jnp.where(seen_BxTxSx1, faded_BxTxH[:, None] - faded_BxTxH[:, :, None], -jnp.inf))
        u_BxTxHxP = u.reshape(*dt.shape, -1)
        y = jnp.einsum("btsh,bshp->bthp", (c @ b.mT)[..., None] * kept, dt_BxTxH[..., None] * u_BxTxHxP)
        y = (y + self.skip[:, None] * u_BxTxHxP).reshape(z.shape)
        return x + self.out(self.out_norm(y * nnx.silu(z)).astype(x.dtype))


@dataclass(frozen=True)
class Mamba2:
    state: int = 16

    def build(self, config: treadle.ModelConfig, rngs: nnx.Rngs) -> nnx.Module:
        return Mamba2Block(config.width, config.heads, self.state, rngs)


def recipe() -> treadle.Config:
    return treadle.recipe("tiny").override({"model.block": Mamba2()})
