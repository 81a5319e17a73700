"""Kernels tuned for fp32 on a CPU. A GPU's compiler does better with the plain forms."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treadle.parallel.regions.mask import Mask
from treadle.research.kernels.attention import portable_attention
from treadle.research.kernels.plain import Fp8, Kernels, spread, using


class CpuKernels(Kernels):
    def matmul(self, x: jax.Array, weight: jax.Array, *, fp8: Fp8 = False) -> jax.Array:
        narrows = weight.shape[0] > weight.shape[1]
        return super().matmul(x, _gradient_by_output(weight) if narrows else weight, fp8=fp8)

    def apply_each(self, layers: Sequence[Callable[[jax.Array], jax.Array]], x: jax.Array) -> list[jax.Array]:
        """The matmuls that take `x` itself become one. A first pass, which is dead code, finds them."""
        weights: list[jax.Array] = []

        def note(weight: jax.Array) -> jax.Array:
            weights.append(weight)
            return jnp.zeros((*x.shape[:-1], weight.shape[-1]), x.dtype)

        with using(_Diverted(x, note)):
            outputs = super().apply_each(layers, x)
        if not weights:  # On a mesh, each layer lays `x` out anew, and joined weights would have to move.
            return outputs
        joined = self.matmul(x, jnp.concatenate(weights, -1))
        # XLA writes the parts' gradients straight into the joined one, unless they meet on the last axis.
        rows, widths = x.shape[:-1], [weight.shape[-1] for weight in weights]
        unit = math.gcd(*widths)
        parts = iter(jnp.split(joined.reshape(*rows, -1, unit), np.cumsum(widths[:-1]) // unit, -2))
        with using(_Diverted(x, lambda _: next(parts).reshape(*rows, -1))):
            return super().apply_each(layers, x)

    def normalize(self, x: jax.Array, scale: jax.Array, eps: float, centred: bool) -> jax.Array:
        return _normalize(x.astype(jnp.float32), scale, eps, centred)

    def largest_scores(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, **scoring: Any
    ) -> jax.Array:
        """By the operations of attention's own softmax, so that XLA does them once for both."""
        return portable_attention(q, k, v, mask, largest=True, **scoring)


class FewRowsKernels(CpuKernels):
    """For generation, with each matrix stored as [out, in].

    XLA repacks a product's second factor at every call, and reads the first where it lies. So the weight goes
    first, and barriers keep XLA from turning the product round again.
    """

    apply_each = Kernels.apply_each  # Joining the weights would copy them for each token.

    def matmul(self, x: jax.Array, weight: jax.Array, *, fp8: Fp8 = False) -> jax.Array:
        return super().matmul(x, weight, fp8=fp8) if fp8 else self.project(x, weight.T)

    def project(self, x_NxD: jax.Array, table_VxD: jax.Array) -> jax.Array:
        columns = jax.lax.optimization_barrier(x_NxD.reshape(-1, x_NxD.shape[-1]).T)
        return jax.lax.optimization_barrier(table_VxD @ columns).T.reshape(*x_NxD.shape[:-1], -1)


class _Diverted(CpuKernels):
    """Leaves the products of one array to a function of the weight."""

    def __init__(self, x: jax.Array, product: Callable[[jax.Array], jax.Array]):
        super().__init__()
        self._x, self._product = x, product

    def matmul(self, x: jax.Array, weight: jax.Array, *, fp8: Fp8 = False) -> jax.Array:
        return self._product(weight) if x is self._x and not fp8 else super().matmul(x, weight, fp8=fp8)


@jax.custom_jvp
def _gradient_by_output(weight: jax.Array) -> jax.Array:
    """Has its gradient found as [out, in]. A CPU transposes the first factor, so that should be narrow."""
    return weight


_gradient_by_output.defjvps(lambda change, *_: jax.lax.optimization_barrier(change.T).T)


_normalize = jax.custom_jvp(Kernels().normalize, nondiff_argnums=(2, 3))


@_normalize.defjvp
def _normalize_tangent(eps: float, centred: bool, values: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Written so that, in the gradient, each sum over a row is a product with `scale` that stores nothing."""
    (x, scale), (dx, dscale) = values, tangents
    y, inverse = spread(x, eps, centred)
    unit = y * inverse

    def scaled(each_row: jax.Array) -> jax.Array:
        return jnp.tensordot(each_row[..., 0], scale, 0)

    change = inverse * dx * scale
    if centred:
        change += scaled(-inverse * dx.mean(-1, keepdims=True))
    change += unit * (scaled(-inverse * (unit * dx).mean(-1, keepdims=True)) + dscale)
    return unit * scale, change
