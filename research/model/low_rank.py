"""A frozen matrix W and two trained factors, which together act as W + scale × A B (Hu and others, 2021)."""

import copy
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from treadle.research.kernels.plain import Kernels, kernels

_PLAIN = Kernels()  # A set that joined A to W, as it joins q, k and v, would work out W's gradient too.


class LowRank(nnx.Module):
    """It stands where the matrix stood, and reads as the sum. So any code that reads the matrix is right.

    A linear layer does better: it multiplies by `unadapted`, and adds `change`. No gradient has W's size.
    """

    def __init__(self, unadapted: nnx.Param, a: nnx.Param, b: nnx.Param, scale: float):
        self.unadapted, self.lora_a, self.lora_b, self.scale = unadapted, a, b, scale

    def change(self, x: jax.Array) -> jax.Array:
        """What the factors add to `x @ W`."""
        product = kernels().expert_matmul if self.lora_a.ndim > 2 else _PLAIN.matmul
        narrow = checkpoint_name(product(x, self.lora_a[...]), "matmul")
        return product(narrow * self.scale, self.lora_b[...])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.unadapted.shape

    def __getitem__(self, index: Any) -> jax.Array:
        return merged(self.unadapted[...], self.lora_a[...], self.lora_b[...], self.scale)[index]

    def __jax_array__(self) -> jax.Array:
        return self[...]

    def __rmatmul__(self, x: jax.Array) -> jax.Array:
        return x @ self[...]


class LowRankLinear(nnx.Linear):
    """What an nnx.Linear becomes once its kernel is a `LowRank`."""

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        kernel: Any = self.kernel
        plain = copy.copy(self)
        plain.kernel = kernel.unadapted
        y = nnx.Linear.__call__(plain, inputs, out_sharding)
        return y + kernel.change(inputs.astype(y.dtype))


def merged(matrix: jax.Array, a: jax.Array, b: jax.Array, scale: float) -> jax.Array:
    """Summed in fp32, and given in the matrix's type."""
    return (matrix + scale * jnp.matmul(a, b, preferred_element_type=jnp.float32)).astype(matrix.dtype)
