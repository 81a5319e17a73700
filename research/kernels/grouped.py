"""Experts' linear layers on rows that are sorted by expert. N rows, G experts, I inputs, O outputs."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from treadle.parallel.compiled.hlo import GROUPED
from treadle.research.kernels.flash import one_at_a_time
from treadle.research.kernels.plain import Fp8, KernelCheck, Kernels

Product = Callable[..., jax.Array]
"""`mosaic.grouped_matmul` for one generation of GPUs, or a stand-in for it."""
WIDTH_UNIT = 64
FLOPS_PER_NANOSECOND = 550_000  # On an H100.


class GroupedKernels(Kernels):
    """For [1, 1, N, I] in place of [G, B, T, I]. `sizes` counts each expert's rows, and sums to N."""

    def __init__(self, product: Product, sizes_G: jax.Array):
        super().__init__()
        self._product, self._sizes = product, sizes_G

    def expert_matmul(self, x: jax.Array, weight: jax.Array, *, fp8: Fp8 = False) -> jax.Array:
        inputs, outputs = ((0, -size % WIDTH_UNIT) for size in weight.shape[1:])  # An adapter is narrower.
        x, padded = jnp.pad(x[0, 0], ((0, 0), inputs)), jnp.pad(weight, ((0, 0), inputs, outputs))
        return _matmul(self._product, x, padded, self._sizes)[None, None, :, : weight.shape[2]]

    def add_expert_bias(self, y: jax.Array, bias_GxO: jax.Array) -> jax.Array:
        owners_N = jnp.searchsorted(
            self._sizes.cumsum(), jnp.arange(y.shape[2]), "right", method="compare_all"
        )
        # As a matmul, its gradient needs no scatter.
        return y + jax.nn.one_hot(owners_N, len(bias_GxO), dtype=y.dtype) @ bias_GxO.astype(y.dtype)


def check(product: Product, experts: int, inputs: int, outputs: int) -> KernelCheck:
    """With uneven groups, and an empty one if there are enough."""
    owners = np.sort(np.random.default_rng(0).integers(experts > 2, experts, 512))

    def fast(x: jax.Array, weight: jax.Array) -> jax.Array:
        return _matmul(product, x, weight, jnp.asarray(np.bincount(owners, minlength=experts)))

    def plain(x: jax.Array, weight: jax.Array) -> jax.Array:
        return (x @ weight)[owners, np.arange(len(x))]

    # The widths choose the kernel's tiles by what divides them, so small ones that divide alike will do.
    inputs, outputs = (256 + size % 128 for size in (inputs, outputs))
    shapes = [(len(owners), inputs), (experts, inputs, outputs)]
    return KernelCheck(fast, plain, shapes, jnp.bfloat16, 0.01, "model.expert_kernel=xla")


def _einsum(product: Product, formula: str, *arrays: jax.Array) -> jax.Array:
    def call(a: jax.Array, b: jax.Array, sizes: jax.Array) -> jax.Array:
        # XLA takes a kernel that it does not know to cost nothing, and would hide no collective behind it.
        flops = 2 * len(a) * (math.prod(b.shape[1:]) if b.ndim == 3 else a.shape[1] * b.shape[1])
        with jax.named_scope(GROUPED), set_xla_metadata(latency_metadata=str(flops // FLOPS_PER_NANOSECOND)):
            return product(a, b, sizes, formula=formula)

    return one_at_a_time(call)(*arrays)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(product: Product, x_NxI: jax.Array, weight_GxIxO: jax.Array, sizes_G: jax.Array) -> jax.Array:
    return _einsum(product, "ni,gio->no", x_NxI, weight_GxIxO, sizes_G)


def _backward(product: Product, saved: Any, gradient: jax.Array) -> tuple[Any, ...]:
    x, weight, sizes = saved
    return (
        _einsum(product, "no,gio->ni", gradient, weight, sizes),
        _einsum(product, "ni,no->gio", x, gradient, sizes),
        None,
    )


_matmul.defvjp(lambda *given: (_matmul(*given), given[1:]), _backward)
