"""Kernels for NVIDIA GPUs. Each fused one leaves a check, for just the way that it was called."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from treadle.errors import InputError
from treadle.parallel import compat_gpu
from treadle.parallel.cluster.gpus import AMPERE, BLACKWELL, HOPPER
from treadle.parallel.regions.mask import Mask
from treadle.research.kernels import attention as portable
from treadle.research.kernels.attention import PlainTile, Tiled
from treadle.research.kernels.cudnn import (
    WIDEST,
    WORKSPACE,
    Cudnn,
    CudnnTile,
    Limits,
    is_listable,
    is_plain,
    widen,
)
from treadle.research.kernels.flash import FlashPasses, Paired, flash, one_at_a_time
from treadle.research.kernels.grouped import WIDTH_UNIT, GroupedKernels, check
from treadle.research.kernels.narrow import in_three_parts
from treadle.research.kernels.plain import FUSING_NEEDS, Fp8, KernelCheck, Kernels, spread

CHECKED_LENGTH = 320
CHECKED_TILE = 192  # So that a check joins tiles, each of which is more than one of cuDNN's own.
TILE = 2048  # Where cuDNN needs an array for a mask: large enough to fill a GPU.
SMALLEST_TILE = 256

Way = Literal["whole", "in tiles", "portable"]


def _mosaic_grouped_matmul(*arrays: Any, **settings: Any) -> jax.Array:
    from treadle.research.kernels.mosaic import grouped_matmul  # Pallas is slow to import.

    return grouped_matmul(*arrays, **settings)


@dataclass(frozen=True)
class Library:
    """The calls that only a GPU can run. `plan` and the tests have others."""

    attention: Callable[..., Any] = compat_gpu.cudnn_attention
    grouped_matmul: Callable[..., jax.Array] = _mosaic_grouped_matmul
    block_matmul: Callable[..., jax.Array] = compat_gpu.cudnn_block_matmul


@dataclass(frozen=True)
class Route:
    """How each pass of an attention call is computed."""

    forward: Way
    backward: Way
    tile: int


class GpuKernels(Kernels):
    """`generation` is the first number of the GPU's compute capability."""

    def __init__(self, library: Library = Library(), generation: int = HOPPER, deterministic: bool = False):
        super().__init__()
        self._library, self._generation = library, generation
        self._limits = Limits(generation, deterministic)

    def matmul(self, x: jax.Array, weight: jax.Array, *, fp8: Fp8 = False) -> jax.Array:
        if fp8 == "mx" and self._generation < BLACKWELL:
            raise InputError("model.fp8=mx needs a Blackwell GPU, such as a B200. Use model.fp8=true.")
        if fp8:  # An operand of the gradient keeps two bits of its mantissa.
            fast, shapes = partial(super().matmul, fp8=fp8), [(256, 512), (512, 128)]
            name = "block-scaled fp8 matmul" if fp8 == "mx" else "fp8 matmul"
            self.checks[name] = KernelCheck(fast, jnp.matmul, shapes, x.dtype, 0.1, "model.fp8=false")
        return super().matmul(x, weight, fp8=fp8)

    def apply_each(self, layers: Sequence[Callable[[jax.Array], jax.Array]], x: jax.Array) -> list[jax.Array]:
        return [layer(same) for layer, same in zip(layers, _for_each(x, len(layers)), strict=True)]

    def gelu(self, x: jax.Array, approximate: bool) -> jax.Array:
        """XLA would write the tanh or the erf to memory for the backward pass, and that is slower."""
        return jax.checkpoint(partial(jax.nn.gelu, approximate=approximate))(x)

    def normalize(self, x: jax.Array, scale: jax.Array, eps: float, centred: bool) -> jax.Array:
        is_narrow = x.dtype == jnp.bfloat16 and scale.ndim == 1
        return (_normalize if is_narrow else super().normalize)(x, scale, eps, centred)

    def block_product(self, *operands: jax.Array, dtype: Any) -> jax.Array:
        return one_at_a_time(partial(self._library.block_matmul, dtype=dtype))(*operands)

    def exact_matmul(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        return in_three_parts(x, weight) if x.dtype == jnp.bfloat16 else super().exact_matmul(x, weight)

    def grouped(self, dtype: Any, weight: jax.Array, fp8: Fp8) -> Callable[[jax.Array], Kernels] | None:
        _, inputs, outputs = weight.shape
        needs = {
            "compute capability 9 or 10": self._generation in (HOPPER, BLACKWELL),
            "precision=bf16": dtype == jnp.bfloat16,
            "reduce_precision=bf16": weight.dtype == jnp.bfloat16,
            "model.fp8=false": not fp8,
            f"widths that are multiples of {WIDTH_UNIT}": math.gcd(inputs, outputs) % WIDTH_UNIT == 0,
        }
        if unmet := [need for need, is_met in needs.items() if not is_met]:
            self.warnings.add(
                f"The experts do not use the grouped matmul, which needs {' and '.join(unmet)}."
            )
            return None
        product = partial(self._library.grouped_matmul, generation=self._generation)
        self.checks["Mosaic's grouped matmul"] = check(product, min(len(weight), 16), inputs, outputs)
        return partial(GroupedKernels, product)

    def fuses(self, dtype: Any, head_size: int) -> bool:
        takes_heads = head_size % 8 == 0 and head_size <= WIDEST
        return self._generation >= AMPERE and dtype == jnp.bfloat16 and takes_heads

    def attention(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, *, asked: str, **scoring: Any
    ) -> jax.Array:
        if asked == "xla":
            return portable.portable_attention(q, k, v, mask, **scoring)
        if lacking := self._lacking(q, v, scoring["cap"]):
            self._decline(asked, f"Attention is not cuDNN's, which needs {lacking}.")
            return portable.portable_attention(q, k, v, mask, **scoring)
        route = self.route(q, k, v, mask, scoring["cap"])
        if route.backward == "portable":
            lacking = "heads this wide"
            if self._limits.differentiates(q.shape[3], v.shape[3]):
                lacking = "this mask or cap with deterministic=true"
            self._decline(
                asked, f"Attention's backward pass is not cuDNN's, which on this GPU lacks {lacking}."
            )
        self._note_attention(route, q, k, v, mask, **scoring)
        return self.fused(route, q, k, v, mask, **scoring)

    def route(self, q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, cap: float | None) -> Route:
        """The fastest way for each pass that cuDNN builds, in a workspace that is bounded."""
        limits, widths = self._limits, (q.shape[3], v.shape[3])
        (rows, queries, heads, _), keys = q.shape, k.shape[1]
        plain = not cap and is_plain(mask, queries, keys)
        listed = not cap and not plain and self._generation >= HOPPER and is_listable(mask, queries, keys)
        tile = TILE
        while tile > SMALLEST_TILE and limits.scores_bytes(rows, heads, min(tile, queries), tile) > WORKSPACE:
            tile //= 2
        affordable = limits.scores_bytes(rows, heads, queries, keys) <= WORKSPACE
        backward: Way
        if not limits.differentiates(*widths):
            backward = "portable"
        elif (plain and affordable) or (listed and limits.differentiates_lists(*widths)):
            backward = "whole"
        else:
            backward = "in tiles" if limits.differentiates_tiles else "portable"
        return Route("whole" if plain or listed else "in tiles", backward, tile)

    def fused(
        self, route: Route, q: Any, k: Any, v: Any, mask: Mask, sinks: Any, scale: float, cap: Any
    ) -> jax.Array:
        """Attention by that route."""
        call = partial(self._library.attention, deterministic=self._limits.deterministic)
        ways: dict[Way, FlashPasses] = {
            "whole": Cudnn(call, scale, self._limits),
            "in tiles": Tiled(CudnnTile(call, scale, cap), route.tile),
            "portable": Tiled(PlainTile(scale, cap), portable.TILE),
        }
        key_width, value_width = self._limits.widths(q.shape[3], v.shape[3])
        padded = widen(q, key_width), widen(k, key_width), widen(v, value_width)
        passes = Paired(ways[route.forward], ways[route.backward])
        return flash(passes, *padded, mask, sinks)[..., : v.shape[3]]

    def _lacking(self, q: jax.Array, v: jax.Array, cap: float | None) -> str | None:
        if not all(self.fuses(x.dtype, x.shape[-1]) for x in (q, v)):
            return FUSING_NEEDS
        if cap and not (compat_gpu.CUDNN_CAPS_SCORES and self._generation >= HOPPER):
            return "JAX 0.12 and a Hopper or later GPU to cap scores"
        return None

    def _decline(self, asked: str, reason: str) -> None:
        if asked == "cudnn":
            raise InputError(f"{reason} Use model.attention=auto in place of model.attention=cudnn.")
        self.warnings.add(reason)

    def _note_attention(
        self, route: Route, q: Any, k: Any, v: Any, given: Mask, sinks: Any, scale: float, cap: Any
    ) -> None:
        (_, length, heads, size), group = q.shape, q.shape[2] // k.shape[2]
        queries = CHECKED_LENGTH + length % 2
        keys = queries + (0 if k.shape[1] == length else 128 if k.shape[1] <= 2 * length else 512)
        offset = keys - queries - (0 if given.offset is None else 40)
        positions = offset + np.arange(queries)
        starts = np.stack([positions // 2 * 2, positions // 200 * 200])  # Too many for one call, and few.
        ways = {
            f"heads of {size}": True,
            f"values of {v.shape[3]}": v.shape[3] != size,
            f"groups of {group}": group > 1,
            "documents": given.starts is not None,
            "a window": given.window,
            "later keys": not given.causal,
            "earlier keys": keys > queries,
            "sinks": sinks is not None,
            "a cap": cap,
            "an odd length": length % 2,
            "masks in tiles": route.forward == "in tiles",
            f"the backward pass {route.backward}": route.backward != route.forward,
        }

        def called(kernel: Callable[..., jax.Array]) -> Any:
            def call(q: jax.Array, k: jax.Array, v: jax.Array, sinks: jax.Array | None = None) -> jax.Array:
                mask = Mask(
                    None if given.starts is None else jnp.asarray(starts),
                    None if given.offset is None else jnp.asarray(offset),
                    given.window and 100,
                    given.causal,
                )
                return kernel(q, k, v, mask, sinks=sinks, scale=size**-0.5, cap=cap and 2.0)

            return call

        key_heads = min(2, heads // group)
        shapes: list[Any] = [(2, queries, key_heads * group, size)]
        shapes += [(2, keys, key_heads, x.shape[3]) for x in (k, v)]
        self.checks[f"cuDNN attention with {', '.join(way for way, taken in ways.items() if taken)}"] = (
            KernelCheck(
                called(partial(self.fused, replace(route, tile=CHECKED_TILE))),
                called(portable.portable_attention),
                shapes + ([(key_heads * group,)] if sinks is not None else []),
                q.dtype,
                0.02,
                "model.attention=xla",
            )
        )


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _for_each(x: jax.Array, count: int) -> list[jax.Array]:
    """`x` for so many matmuls. Each one adds its gradient to the sum itself, if the sum comes second."""
    return [x] * count


_for_each.defvjp(
    lambda x, count: (_for_each(x, count), None),
    lambda count, _, gradients: (reduce(lambda total, more: more + total, gradients),),
)

_normalize = jax.custom_vjp(Kernels().normalize, nondiff_argnums=(2, 3))


def _normalize_backward(eps: float, centred: bool, saved: Any, gradient: jax.Array) -> Any:
    """Two passes over narrow arrays: the sums along each row, and then the rest.

    Without the barriers, XLA hands whole fp32 arrays from one kernel to the next. The gradient loses nothing
    in `x`'s type, which is the type that a norm's result is given.
    """
    x, scale = saved
    x, gradient = jax.lax.optimization_barrier((x, gradient.astype(x.dtype)))
    wide, scaled = x.astype(jnp.float32), gradient * scale
    mean, shift = (each.mean(-1, keepdims=True) if centred else 0.0 for each in (wide, scaled))
    y, inverse = spread(wide, eps, centred)
    slope = (scaled * y).mean(-1, keepdims=True) * inverse**2
    x, gradient, mean, shift, inverse, slope = jax.lax.optimization_barrier(
        (x, gradient, mean, shift, inverse, slope)
    )
    y = x.astype(jnp.float32) - mean
    for_x = (gradient * scale - shift - y * slope) * inverse
    return for_x.astype(x.dtype), (gradient * y * inverse).sum(range(x.ndim - 1))


_normalize.defvjp(lambda x, scale, *rest: (_normalize(x, scale, *rest), (x, scale)), _normalize_backward)


def usual_checks(kernels: GpuKernels) -> dict[str, KernelCheck]:
    """Of every fused kernel that this GPU has, called as the built-in recipes call it."""

    def trace() -> None:
        starts = jnp.zeros((2, 8), int)
        for size, key_heads, keys, mask, cap in (
            (64, 4, 8, Mask(), None),
            (128, 1, 8, Mask(), None),
            (128, 1, 8, Mask(), 50),
            (128, 1, 8, Mask(starts, window=4), None),
            (128, 1, 32, Mask(starts, jnp.array(0)), None),
        ):
            q, k = (jnp.ones((2, *shape, size), jnp.bfloat16) for shape in ((8, 4), (keys, key_heads)))
            kernels.attention(q, k, k, mask, asked="auto", sinks=None, scale=1, cap=cap)
        kernels.matmul(q, q[0, :, 0].T, fp8=True)
        kernels.grouped(q.dtype, jnp.ones((16, 128, 128), q.dtype), False)

    jax.eval_shape(trace)
    return kernels.checks
