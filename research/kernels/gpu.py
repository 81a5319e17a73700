"""Kernels for NVIDIA GPUs. Each fused one leaves a check, for just the way that it was called."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treadle.errors import InputError
from treadle.parallel import compat_gpu
from treadle.parallel.regions.mask import Mask
from treadle.research.kernels.attention import portable_attention
from treadle.research.kernels.check import Check
from treadle.research.kernels.cudnn import Cudnn, CudnnTile, is_listable, is_plain
from treadle.research.kernels.flash import Passes, flash
from treadle.research.kernels.grouped import WIDTH_UNIT, GroupedKernels, check
from treadle.research.kernels.plain import FUSING_NEEDS, Kernels
from treadle.research.kernels.tiles import Tiled

CHECKED_LENGTH = 320  # More than one of a flash kernel's own tiles.
TILE = 2048  # Where cuDNN needs an array for a mask: large enough to fill a GPU.
HOPPER = 9


@dataclass(frozen=True)
class Library:
    """The calls that only a GPU can run. `plan` and the tests have others."""

    attention: Callable[..., Any] = compat_gpu.cudnn_attention
    grouped_matmul: Callable[..., jax.Array] = compat_gpu.mosaic_grouped_matmul


class GpuKernels(Kernels):
    """`generation` is the first number of the GPU's compute capability."""

    def __init__(self, library: Library = Library(), generation: int = HOPPER):
        super().__init__()
        self._library, self._generation = library, generation
        self._widest = 256 if generation == HOPPER else 128

    def matmul(self, x: jax.Array, weight: jax.Array, *, fp8: bool = False) -> jax.Array:
        if fp8:  # An operand of the gradient keeps two bits of its mantissa.
            fast, shapes = partial(super().matmul, fp8=True), [(256, 512), (512, 128)]
            self.checks["fp8 matmul"] = Check(fast, jnp.matmul, shapes, x.dtype, 0.1, "model.fp8=false")
        return super().matmul(x, weight, fp8=fp8)

    def grouped(self, dtype: Any, weight: jax.Array, fp8: bool) -> Callable[[jax.Array], Kernels] | None:
        if self._generation != HOPPER:
            return None
        _, inputs, outputs = weight.shape
        if fp8 or not dtype == weight.dtype == jnp.bfloat16 or math.gcd(inputs, outputs) % WIDTH_UNIT:
            self.warnings.add(
                "The experts do not use the grouped matmul, which needs bf16 for precision and "
                f"reduce_precision, no fp8, and widths that are multiples of {WIDTH_UNIT}."
            )
            return None
        product = self._library.grouped_matmul
        self.checks["Mosaic's grouped matmul"] = check(product, min(len(weight), 16), inputs, outputs)
        return partial(GroupedKernels, product)

    def fuses(self, dtype: Any, head_size: int) -> bool:
        return dtype == jnp.bfloat16 and head_size % 8 == 0 and head_size <= self._widest

    def attention(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, *, asked: str, **scoring: Any
    ) -> jax.Array:
        lacking = self._lacking(q, v, scoring["cap"])
        if asked != "xla" and not lacking:
            self._note_attention(q, k, v, mask, **scoring)
            return self._fused(q, k, v, mask, **scoring)
        if asked == "cudnn":
            raise InputError(f"model.attention=cudnn needs {lacking}. Use model.attention=auto.")
        if asked == "auto":
            self.warnings.add(f"Attention is not cuDNN's, which needs {lacking}.")
        return portable_attention(q, k, v, mask, **scoring)

    def _lacking(self, q: jax.Array, v: jax.Array, cap: float | None) -> str | None:
        if not all(self.fuses(x.dtype, x.shape[-1]) for x in (q, v)):
            return FUSING_NEEDS
        if cap and not (compat_gpu.CUDNN_CAPS_SCORES and self._generation >= HOPPER):
            return "JAX 0.12 and a Hopper or later GPU to cap scores"
        return None

    def _takes_whole(self, mask: Mask, queries: int, keys: int, cap: float | None) -> bool:
        listed = self._generation >= HOPPER and is_listable(mask, queries, keys)
        return not cap and (listed or is_plain(mask, queries, keys))

    def _fused(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, sinks: Any, scale: float, cap: Any
    ) -> jax.Array:
        passes: Passes = Tiled(CudnnTile(self._library.attention, scale, cap), TILE)
        if self._takes_whole(mask, q.shape[1], k.shape[1], cap):
            passes = Cudnn(self._library.attention, scale)
        sizes = q.shape[3], v.shape[3]
        if sizes != (192, 128):  # Of unequal widths, cuDNN has kernels for DeepSeek's alone.
            q, k, v = (jnp.pad(x, [(0, 0)] * 3 + [(0, max(sizes) - x.shape[3])]) for x in (q, k, v))
        return flash(passes, q, k, v, mask, sinks)[..., : sizes[1]]

    def _note_attention(
        self, q: Any, k: Any, v: Any, given: Mask, sinks: Any, scale: float, cap: Any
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
            "masks in tiles": not self._takes_whole(given, length, k.shape[1], cap),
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
        self.checks[f"cuDNN attention with {', '.join(way for way, taken in ways.items() if taken)}"] = Check(
            called(self._fused),
            called(portable_attention),
            shapes + [(key_heads * group,)] * (sinks is not None),
            q.dtype,
            0.02,
            "model.attention=xla",
        )


def generation_of(device: Any) -> int:
    return int(device.compute_capability.partition(".")[0])


def usual_checks(kernels: GpuKernels) -> dict[str, Check]:
    """Of every fused kernel, called as the built-in recipes call it."""

    def trace() -> None:
        starts = jnp.zeros((2, 8), int)
        for size, key_heads, keys, mask in (
            (64, 4, 8, Mask()),
            (128, 1, 8, Mask()),
            (128, 1, 8, Mask(starts, window=4)),
            (128, 1, 32, Mask(starts, jnp.array(0))),
        ):
            q, k = (jnp.ones((2, *shape, size), jnp.bfloat16) for shape in ((8, 4), (keys, key_heads)))
            kernels._note_attention(q, k, k, mask, sinks=None, scale=1, cap=None)
        kernels.matmul(q, q[0, :, 0].T, fp8=True)
        kernels.grouped(q.dtype, jnp.ones((16, 128, 128), q.dtype), False)

    jax.eval_shape(trace)
    return kernels.checks
