"""Rotary positions, and the ways to stretch them. B batch, T position, H heads, K head width."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from treadle.research.model.context import Context
from treadle.research.model.options import ModelOptions


def rotate(x_BxTxHxK: jax.Array, context: Context, config: ModelOptions) -> jax.Array:
    """Turns a head's first `rope_size` features, pairing each in their first half with one in the second."""
    if not (size := config.rope_size):
        return x_BxTxHxK
    frequencies, gain = _frequencies(config, context)
    angles = context.positions[..., None, None] * frequencies.astype(np.float32)
    # Without the barrier, XLA takes the sines again for every head.
    cos, sin = jax.lax.optimization_barrier((gain * jnp.cos(angles), gain * jnp.sin(angles)))
    a, b, rest = jnp.split(x_BxTxHxK, [size // 2, size], axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1).astype(x_BxTxHxK.dtype)


def _frequencies(config: ModelOptions, context: Context) -> tuple[np.ndarray | jax.Array, float]:
    """In radians a position, and what the turned features are multiplied by."""
    size, theta = config.rope_size, config.rope_theta
    plain = theta ** -(np.arange(0, size, 2) / size)
    if llama := config.rope_scaling:
        turns = llama.original_length * plain / (2 * np.pi)
        kept = np.clip((turns - llama.low) / (llama.high - llama.low), 0, 1)
        return plain * (kept + (1 - kept) / llama.factor), 1
    if yarn := config.yarn:
        first, last = (  # The pairs that make so many turns.
            size / 2 * math.log(yarn.original_length / (2 * math.pi * turns), theta)
            for turns in (yarn.high, yarn.low)
        )
        if yarn.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, size - 1)
        kept = 1 - np.clip((np.arange(size // 2) - first) / (last - first or 1e-3), 0, 1)
        return plain * (kept + (1 - kept) / yarn.factor), yarn.magnitude
    if longrope := config.longrope:
        lengths = context.positions.shape[1] if context.lengths is None else context.lengths[..., None, None]
        long = lengths > longrope.original_length
        return jnp.where(long, plain / longrope.long, plain / longrope.short), longrope.gain
    return plain / (config.rope_linear or 1), 1
