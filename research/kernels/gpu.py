"""Kernels for NVIDIA GPUs. Each fused one leaves a check, for just the way that it was called."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treadle.parallel.regions.attention import Kernel
from treadle.research.kernels.attention import xla_attention
from treadle.research.kernels.check import Check
from treadle.research.kernels.fused import cudnn_attention
from treadle.research.kernels.plain import Kernels

CHECKED_LENGTH = 256  # More than one of a flash kernel's tiles.


class GpuKernels(Kernels):
    """`fused` may stand in for cuDNN's attention."""

    def __init__(self, fused: Kernel = cudnn_attention):
        super().__init__()
        self._fused = fused

    def matmul(self, x: jax.Array, weight: jax.Array, *, fp8: bool = False) -> jax.Array:
        if fp8:  # An operand of the gradient keeps two bits of its mantissa.
            fast, shapes = partial(super().matmul, fp8=True), [(256, 512), (512, 128)]
            self.checks["fp8 matmul"] = Check(fast, jnp.matmul, shapes, x.dtype, 0.1, "model.fp8=false")
        return super().matmul(x, weight, fp8=fp8)

    def fuses(self, dtype: Any, head_size: int) -> bool:
        return dtype == jnp.bfloat16 and head_size % 8 == 0 and head_size <= 128

    def attention(self, q: jax.Array, k: jax.Array, v: jax.Array, *mask: Any, asked: str) -> jax.Array:
        if asked != "xla" and self.fuses(q.dtype, q.shape[-1]):
            self._note_attention(q, k, *mask)
            return self._fused(q, k, v, *mask)
        if asked == "auto":
            self.warnings.add(
                "Attention is not cuDNN's, which needs bf16 and a head width that is a multiple of 8, "
                "up to 128."
            )
        return super().attention(q, k, v, *mask, asked=asked)

    def _note_attention(self, q: jax.Array, k: jax.Array, given: jax.Array | None, causal: bool) -> None:
        (_, length, heads, size), group = q.shape, q.shape[2] // k.shape[2]
        queries = CHECKED_LENGTH + length % 2
        keys = queries if causal else 2 * queries  # Under `mesh.context`, queries start later than keys.
        distance = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
        windows = np.array([37, 200])[:, None, None, None][: 1 if given is None else len(given)]
        mask = None if given is None else (distance >= 0) & (distance < windows)
        ways = [f"heads of {size}", *[f"groups of {group}"] * (group > 1), *["a mask"] * (mask is not None)]
        ways += ["an offset"] * (not causal) + ["an odd length"] * (length % 2)
        key_heads = min(2, heads // group)

        def called(kernel: Kernel) -> Any:
            return lambda q, k, v: kernel(q, k, v, mask if mask is None else jnp.asarray(mask), causal)

        self.checks[f"cuDNN attention with {', '.join(ways)}"] = Check(
            called(self._fused),
            called(xla_attention),
            [(2, queries, key_heads * group, size), *[(2, keys, key_heads, size)] * 2],
            q.dtype,
            0.02,
            "model.attention=xla",
        )


def usual_checks(fused: Kernel = cudnn_attention) -> dict[str, Check]:
    """Of every fused kernel, called as the built-in recipes call it."""
    kernels = GpuKernels(fused)

    def trace() -> None:
        for size, key_heads, mask in ((64, 4, None), (128, 1, None), (128, 1, jnp.ones((2, 1, 8, 8), bool))):
            q, k = (jnp.ones((2, 8, heads, size), jnp.bfloat16) for heads in (4, key_heads))
            kernels._note_attention(q, k, mask, True)
        kernels.matmul(q, q[0, :, 0].T, fp8=True)

    jax.eval_shape(trace)
    return kernels.checks
