"""Matmuls of [..., in] by [in, out] whose operands are narrower than their sums: bf16, or fp8.

Every scale is a power of two. So where it is taken over other rows, as on another mesh, only the numbers that
fall below fp8's range are rounded differently.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from treadle.parallel.sharding import region

BLOCK = 32  # The numbers that share a scale in the MX formats.
_E4M3, _E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def mixed(x: jax.Array, weight: jax.Array, dtype: Any) -> jax.Array:
    """In `x`'s precision, as `dtype`. The weight's gradient is summed in its own."""
    return _forward(x, weight.astype(x.dtype), dtype)


def _mixed_backward(_: Any, saved: Any, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, weight = saved
    return _backward(x, weight.astype(x.dtype), gradient.astype(x.dtype), weight.dtype)


mixed.defvjp(lambda x, weight, dtype: (mixed(x, weight, dtype), (x, weight)), _mixed_backward)


def _forward(x: jax.Array, weight: jax.Array, dtype: Any) -> jax.Array:
    return jnp.einsum("...i,io->...o", x, weight, preferred_element_type=dtype)


def _backward(x: jax.Array, weight: jax.Array, gradient: jax.Array, summed_in: Any) -> Any:
    return (
        jnp.einsum("...o,io->...i", gradient, weight, preferred_element_type=x.dtype),
        jnp.einsum("...o,...i->io", gradient, x, preferred_element_type=summed_in),
    )


@jax.custom_vjp
def in_three_parts(x: jax.Array, weight: jax.Array) -> jax.Array:
    """A bf16 `x` times an fp32 `weight` that is not rounded: an fp32 number is the sum of three in bf16."""
    parts: list[jax.Array] = []
    rest = weight
    for _ in range(3):
        parts.append(jax.lax.reduce_precision(rest, 8, 7))  # XLA would drop a cast there and back.
        rest = rest - parts[-1]
    large, middle, small = jnp.split(_forward(x, jnp.hstack(parts).astype(x.dtype), jnp.float32), 3, -1)
    return large + (middle + small)


in_three_parts.defvjp(lambda *given: (in_three_parts(*given), given), partial(_mixed_backward, None))


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def scaled_by_tensor(x: jax.Array, weight: jax.Array, rows: Any) -> jax.Array:
    """In fp8, with a scale for each operand. XLA makes one fp8 call of a matmul of two `_rounded` values.

    `rows` names the mesh axes that split `x`'s first dimension, if no other is split. Each device then takes
    its own scale, and waits for no other.
    """
    return _by_tensor_forward(x, weight, rows)[0]


def _by_tensor_forward(x: jax.Array, weight: jax.Array, rows: Any) -> tuple[jax.Array, Any]:
    narrow = weight.astype(x.dtype)
    # The names keep rematerialization from searching the operands again.
    scales = [checkpoint_name(_scale(a, split, _E4M3), "matmul") for a, split in ((x, rows), (narrow, None))]
    product = _forward(_rounded(x, rows, _E4M3, scales[0]), _rounded(narrow, None, _E4M3, scales[1]), x.dtype)
    return product, (x, weight, scales)


def _by_tensor_backward(rows: Any, saved: Any, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, weight, scales = saved
    return _backward(
        _rounded(x, rows, _E4M3, scales[0]),
        _rounded(weight.astype(x.dtype), None, _E4M3, scales[1]),
        _rounded(gradient, rows, _E5M2, _scale(gradient, rows, _E5M2)),  # Gradients need range.
        weight.dtype,
    )


scaled_by_tensor.defvjp(_by_tensor_forward, _by_tensor_backward)


def _scale(x: jax.Array, rows: Any, fp8: Any) -> jax.Array:
    """One for each device that has its own rows."""

    def local(x: jax.Array) -> jax.Array:
        return _power_to_fit(jnp.abs(x).max(), fp8).astype(x.dtype)[None]

    return (region(local, PartitionSpec(rows), PartitionSpec(rows)) if rows else local)(x)


def _rounded(x: jax.Array, rows: Any, fp8: Any, scale: jax.Array) -> jax.Array:
    """`x`, scaled into fp8 and back."""

    def local(x: jax.Array, scale: jax.Array) -> jax.Array:
        return (x / scale[0]).astype(fp8).astype(x.dtype) * scale[0]

    return (region(local, PartitionSpec(rows), PartitionSpec(rows)) if rows else local)(x, scale)


def _power_to_fit(largest: jax.Array, fp8: Any) -> jax.Array:
    share = jnp.maximum(largest.astype(jnp.float32), 1e-20) / float(jnp.finfo(fp8).max)
    return jnp.ldexp(1.0, jnp.frexp(share)[1])


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def scaled_by_block(product: Callable[..., jax.Array], x_NxI: jax.Array, weight_IxO: jax.Array) -> jax.Array:
    """In MXFP8. Each of the three products scales its operands along the axis that it sums over.

    `product` is `block_product`, or a kernel for it.
    """
    return _by_block(product, x_NxI, weight_IxO.astype(x_NxI.dtype).T, x_NxI.dtype)


def _by_block_backward(product: Any, saved: Any, gradient_NxO: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, weight = saved
    return (
        _by_block(product, gradient_NxO, weight.astype(x.dtype), x.dtype),
        _by_block(product, x.T, gradient_NxO.T, weight.dtype),
    )


scaled_by_block.defvjp(lambda *given: (scaled_by_block(*given), given[1:]), _by_block_backward)


def block_product(*operands: jax.Array, dtype: Any) -> jax.Array:
    """[M, K] times [N, K] in MXFP8, given those and then their scales. In bf16, scaled values are exact."""
    a, b = (
        values.astype(jnp.bfloat16) * jnp.repeat(scales.astype(jnp.bfloat16), BLOCK, axis=1)
        for values, scales in zip(operands[:2], operands[2:], strict=True)
    )
    return jnp.matmul(a, b.T, preferred_element_type=jnp.float32).astype(dtype)


def _by_block(product: Any, a_MxK: jax.Array, b_NxK: jax.Array, dtype: Any) -> jax.Array:
    (a, a_scales), (b, b_scales) = _in_blocks(a_MxK), _in_blocks(b_NxK)
    return product(a, b, a_scales, b_scales, dtype=dtype)


def _in_blocks(x_MxK: jax.Array) -> tuple[jax.Array, jax.Array]:
    blocks = jnp.pad(x_MxK, ((0, 0), (0, -x_MxK.shape[1] % BLOCK))).reshape(len(x_MxK), -1, BLOCK)
    scales = _power_to_fit(jnp.abs(blocks).max(-1), _E4M3)
    values = (blocks / scales[..., None]).astype(_E4M3)
    return values.reshape(len(x_MxK), -1), scales.astype(jnp.float8_e8m0fnu)
