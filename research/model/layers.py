"""Linear layers, norms, attention and the MLP. B batch, T position, D width, H heads, K head width."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from treadle.parallel.regions.attention import attend
from treadle.parallel.sharding import constrain, ways
from treadle.research.model.config import ModelConfig
from treadle.research.model.context import Context
from treadle.research.model.kernels import matmul, normalize, xla_attention


def normal(rngs: nnx.Rngs, shape: tuple[int, ...], std: float, axes: tuple[str | None, ...]) -> nnx.Param:
    key = rngs.params()  # Drawn even for zeros, so that the weights after this one do not depend on `std`.
    return nnx.Param(jax.random.normal(key, shape) * std if std else jnp.zeros(shape), axes=axes)


class Linear(nnx.Module):
    """[B, T, inputs] to [B, T, outputs]. `axes` names the two logical axes, such as ("embed", "mlp").

    Weights start normal, with deviation `std` or else 1/√inputs. With `experts`, there are that many
    layers side by side, on [expert, B, T, inputs].
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        axes: tuple[str | None, str | None],
        rngs: nnx.Rngs,
        *,
        std: float | None = None,
        bias: bool = False,
        fp8: bool = False,
        experts: int = 0,
    ):
        count = (experts,) if experts else ()
        self.leading = ("experts",) * len(count)
        self.axes, self.fp8 = axes, fp8
        std = inputs**-0.5 if std is None else std
        self.kernel = normal(rngs, (*count, inputs, outputs), std, (*self.leading, *axes))
        self.bias = nnx.Param(jnp.zeros((*count, outputs)), axes=(*self.leading, axes[1])) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        product = partial(matmul, fp8=self.fp8)
        x = self._lay_out(x, "length", self.axes[0])
        return self._finish((jax.vmap(product) if self.leading else product)(x, self.kernel[...]))

    def _finish(self, y: jax.Array) -> jax.Array:
        y = self._lay_out(y, "length", self.axes[1])
        if self.axes[1] == "embed":  # Back in the residual stream: the sum over `tensor` is a reduce-scatter.
            y = self._lay_out(y, "sequence", None)
        if self.bias is not None:
            y += jnp.expand_dims(self.bias[...], (1, 2) if self.leading else ()).astype(y.dtype)
        return checkpoint_name(y, "mlp" if self.axes[1] == "mlp" else "matmul")

    def _lay_out(self, x: jax.Array, position: str, feature: str | None) -> jax.Array:
        axes = (*self.leading, "batch", position, feature)
        return constrain(x, *axes) if x.ndim == len(axes) else x


def apply_each(layers: Sequence[Any], x: jax.Array) -> list[jax.Array]:
    """Each layer's output for the same `x`. Where that is quicker, they share one matmul."""
    plain = all(type(each) is Linear and not (each.fp8 or each.leading) for each in layers)
    # Joined kernels would have to move if `tensor` split them. For bf16 on a GPU, XLA decides what to join.
    if not plain or x.dtype != jnp.float32 or ways(["tensor"]) > 1:
        return [each(x) for each in layers]
    kernels = [each.kernel[...] for each in layers]
    joined = matmul(layers[0]._lay_out(x, "length", layers[0].axes[0]), jnp.concatenate(kernels, -1))
    # XLA writes the parts' gradients straight into the joined one, unless they meet on the last axis.
    rows, widths = x.shape[:-1], [each.shape[-1] for each in kernels]
    unit = math.gcd(*widths)
    parts = jnp.split(joined.reshape(*rows, -1, unit), np.cumsum(widths[:-1]) // unit, -2)
    return [each._finish(part.reshape(*rows, -1)) for each, part in zip(layers, parts, strict=True)]


class Norm(nnx.Module):
    """RMSNorm, or LayerNorm if `centred`, over the last axis, in fp32. Only LayerNorm can have a `bias`."""

    def __init__(self, size: int, eps: float = 1e-5, *, centred: bool = False, bias: bool = True):
        self.eps, self.centred = eps, centred
        self.scale = nnx.Param(jnp.ones(size))
        self.bias = nnx.Param(jnp.zeros(size)) if centred and bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = normalize(x, self.scale[...], self.eps, self.centred)
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)


def _output_std(config: ModelConfig) -> float:
    return (config.init_std or 0) / (2 * config.layers) ** 0.5


class MLP(nnx.Module):
    """SwiGLU or GELU, on [B, T, D]."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, *, experts: int = 0):
        linear = partial(Linear, rngs=rngs, bias=config.bias == "all", fp8=config.fp8, experts=experts)
        widen = partial(linear, config.width, config.mlp_size, ("embed", "mlp"), std=config.init_std)
        self.up = widen()
        self.down = linear(config.mlp_size, config.width, ("mlp", "embed"), std=_output_std(config))
        self.gate = widen() if config.activation == "swiglu" else None

    def __call__(self, x: jax.Array, context: Context | None = None) -> jax.Array:
        if self.gate is None:
            return self.down(jax.nn.gelu(self.up(x)))
        return self.down(jax.nn.silu(self.gate(x)) * self.up(x))


class Attention(nnx.Module):
    """Causal grouped-query attention, on [B, T, D]."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs):
        self.config, size = config, config.head_size
        linear = partial(Linear, rngs=rngs, fp8=config.fp8)
        self.q, self.k, self.v = (
            linear(
                config.width,
                heads * size,
                ("embed", "heads"),
                std=config.init_std,
                bias=config.bias != "none",
            )
            for heads in (config.heads, config.key_heads, config.key_heads)
        )
        self.out = linear(
            config.heads * size,
            config.width,
            ("heads", "embed"),
            std=_output_std(config),
            bias=config.bias == "all",
        )
        self.q_norm, self.k_norm = (Norm(size, config.norm_eps) if config.qk_norm else None for _ in "qk")

    def __call__(self, x_BxTxD: jax.Array, context: Context) -> jax.Array:
        config, rows = self.config, x_BxTxD.shape[:2]
        parts = apply_each((self.q, self.k, self.v), x_BxTxD)
        q, k, v = (part.reshape(*rows, -1, config.head_size) for part in parts)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if not config.learned_positions:
            q, k = (rotate(each, context.positions, config) for each in (q, k))
        if context.cache is None:
            out_BxTxHxK = attend(q, k, v, context.segments, config.window, context.compute.kernel)
        else:
            out_BxTxHxK = _attend_cached(q, k, v, context, config.window)
        return self.out(out_BxTxHxK.reshape(*rows, -1))


def rotate(x_BxTxHxK: jax.Array, positions_BxT: jax.Array, config: ModelConfig) -> jax.Array:
    """RoPE, pairing each feature of a head's first half with its twin in the second."""
    frequencies = config.rope_theta ** -(np.arange(0, config.head_size, 2) / config.head_size)
    if scaling := config.rope_scaling:
        turns = scaling.original_length * frequencies / (2 * np.pi)
        kept = np.clip((turns - scaling.low) / (scaling.high - scaling.low), 0, 1)
        frequencies *= kept + (1 - kept) / scaling.factor
    angles = positions_BxT[..., None, None] * frequencies.astype(np.float32)
    # Without the barrier, XLA takes the sines again for every head.
    cos, sin = jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))
    a, b = jnp.split(x_BxTxHxK, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x_BxTxHxK.dtype)


def _attend_cached(
    q: jax.Array, k: jax.Array, v: jax.Array, context: Context, window: int | None
) -> jax.Array:
    cache = context.cache
    assert cache is not None
    keys = jax.lax.dynamic_update_slice_in_dim(cache.keys, k, cache.filled, axis=1)
    values = jax.lax.dynamic_update_slice_in_dim(cache.values, v, cache.filled, axis=1)
    context.cache = replace(cache, keys=keys, values=values, filled=cache.filled + q.shape[1])
    slots = jnp.arange(keys.shape[1])
    distance = cache.filled + jnp.arange(q.shape[1])[:, None] - slots
    mask = (distance >= 0) & (distance < (window or len(slots))) & (slots >= cache.first[:, None, None, None])
    return xla_attention(q, keys, values, mask, False)
