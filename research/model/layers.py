"""Linear layers, norms and the MLP. B batch, T position, D width."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from treadle.parallel.sharding import Axes, constrain
from treadle.research.kernels.plain import Fp8, kernels
from treadle.research.model.context import Context
from treadle.research.model.low_rank import LowRank
from treadle.research.model.options import ModelOptions
from treadle.research.model.weights import Role


def normal(
    rngs: nnx.Rngs, shape: tuple[int, ...], std: float, axes: Axes, role: Role | None, **more: Any
) -> nnx.Param:
    key = rngs.params()  # Drawn even for zeros, so that the weights after this one do not depend on `std`.
    return nnx.Param(
        jax.random.normal(key, shape) * std if std else jnp.zeros(shape), axes=axes, role=role, **more
    )


def aside(rngs: nnx.Rngs) -> nnx.Rngs:
    """Keys for an optional part. It draws none of `rngs`'s, so other weights start as they would have."""
    stream = rngs.params
    return nnx.Rngs(jax.random.fold_in(stream.key[...], ~stream.count[...]))


class Linear(nnx.Module):
    """[B, T, inputs] to [B, T, outputs]. `axes` names the two logical axes, such as ("embed", "mlp").

    Weights start normal, with deviation `std` or else 1/√inputs. `role` is the kernel's. With `experts`,
    there are that many layers side by side, on [expert, B, T, inputs].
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
        fp8: Fp8 = False,
        experts: int = 0,
        role: Role | None = None,
    ):
        count = (experts,) if experts else ()
        self.leading = ("experts",) * len(count)
        self.axes, self.fp8 = axes, fp8
        std = inputs**-0.5 if std is None else std
        self.kernel = normal(rngs, (*count, inputs, outputs), std, (*self.leading, *axes), role)
        zeros = jnp.zeros((*count, outputs))
        self.bias = nnx.Param(zeros, axes=(*self.leading, axes[1]), role="bias") if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        product = kernels().expert_matmul if self.leading else kernels().matmul
        x = self._lay_out(x, "length", self.axes[0])
        kernel: Any = self.kernel
        adapted = isinstance(kernel, LowRank)
        y = self._leave(product(x, (kernel.unadapted if adapted else kernel)[...], fp8=self.fp8))
        if adapted:
            y += self._leave(kernel.change(x))
        if self.bias is not None:
            bias = self.bias[...]
            y = kernels().add_expert_bias(y, bias) if self.leading else y + bias.astype(y.dtype)
        return checkpoint_name(y, "mlp" if self.axes[1] == "mlp" else "matmul")

    def _leave(self, y: jax.Array) -> jax.Array:
        y = self._lay_out(y, "length", self.axes[1])
        # Back in the residual stream, the sum over `tensor` is a reduce-scatter.
        return self._lay_out(y, "sequence", None) if self.axes[1] == "embed" else y

    def _lay_out(self, x: jax.Array, position: str, feature: str | None) -> jax.Array:
        axes = (*self.leading, "batch", position, feature)
        return constrain(x, *axes) if x.ndim == len(axes) else x


class Norm(nnx.Module):
    """RMSNorm, or LayerNorm if `centred`, over the last axis, in fp32. Only LayerNorm can have a `bias`."""

    def __init__(self, size: int, eps: float = 1e-5, *, centred: bool = False, bias: bool = True):
        self.eps, self.centred = eps, centred
        self.scale = nnx.Param(jnp.ones(size), role="gain")
        self.bias = nnx.Param(jnp.zeros(size), role="bias") if centred and bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = kernels().normalize(x, self.scale[...], self.eps, self.centred)
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)


def stream_norm(config: ModelOptions) -> Norm:
    """A norm of the model's own kind, for the residual stream."""
    return Norm(config.width, config.norm_eps, centred=config.norm != "rms", bias=config.norm == "layer")


def projections(config: ModelOptions, rngs: nnx.Rngs, experts: int = 0) -> tuple[Any, Any]:
    """Makers of linear layers: `widen(size, axis)` from the residual stream, and `narrow` back to it."""

    def linear(inputs: int, outputs: int, axes: Any, **options: Any) -> Linear:
        biased = config.bias in ("all", "mlp" if "mlp" in axes else "attention")
        usual: dict[str, Any] = {"fp8": config.fp8, "bias": biased, "std": config.init_std}
        return Linear(inputs, outputs, axes, rngs, role="matrix", experts=experts, **usual | options)

    def widen(size: int, axis: str | None, **options: Any) -> Linear:
        return linear(config.width, size, ("embed", axis), **options)

    def narrow(size: int, axis: str, **options: Any) -> Linear:
        std: float | None = (config.init_std or 0) / (2 * config.layers) ** 0.5
        if config.norm_place != "before":  # A norm follows, and its gradient at zero is 1/√eps.
            std = std or None
        return linear(size, config.width, (axis, "embed"), std=std, **options)

    return widen, narrow


class MLP(nnx.Module):
    """On [B, T, D]."""

    def __init__(self, config: ModelOptions, rngs: nnx.Rngs, *, experts: int = 0):
        self.activation, self.clamp = config.activation, config.clamp
        widen, narrow = projections(config, rngs, experts)
        self.up, self.down = widen(config.mlp_size, "mlp"), narrow(config.mlp_size, "mlp")
        self.gate = widen(config.mlp_size, "mlp") if config.gated else None

    def __call__(self, x: jax.Array, context: Context | None = None) -> jax.Array:
        return self.down(self.hidden(x))

    def hidden(self, x: jax.Array) -> jax.Array:
        if self.gate is None:
            return kernels().gelu(self.up(x), approximate=self.activation == "gelu")
        gate, up = self.gate(x), self.up(x)
        if clamp := self.clamp:
            gate, up = jnp.minimum(gate, clamp.limit), jnp.clip(up, -clamp.limit, clamp.limit)
            return gate * jax.nn.sigmoid(clamp.slope * gate) * (up + 1)
        return (jax.nn.silu(gate) if self.activation == "swiglu" else kernels().gelu(gate, True)) * up
