"""Matmuls in mixed precision or fp8."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def mixed(x: jax.Array, weight: jax.Array, fp8: bool, dtype: Any) -> jax.Array:
    """[..., in] @ [in, out] in `x`'s precision, as `dtype`. The weight's gradient is summed in its own."""
    return _product("...i,io->...o", x, weight.astype(x.dtype), dtype, jnp.float8_e4m3fn if fp8 else None)


def _backward(fp8: bool, _: Any, saved: Any, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, weight = saved
    gradient, narrow = gradient.astype(x.dtype), jnp.float8_e5m2 if fp8 else None  # Gradients need range.
    return (
        _product("...o,io->...i", gradient, weight.astype(x.dtype), x.dtype, narrow),
        _product("...o,...i->io", gradient, x, weight.dtype, narrow),
    )


mixed.defvjp(lambda x, weight, *rest: (mixed(x, weight, *rest), (x, weight)), _backward)


def _product(formula: str, a: jax.Array, b: jax.Array, dtype: Any, fp8: Any) -> jax.Array:
    """An einsum with a result of type `dtype`. Given an `fp8` type, `a` is cast to it and `b` to e4m3."""
    if fp8 is not None:
        a, b = _rounded(a, fp8), _rounded(b, jnp.float8_e4m3fn)
    return jnp.einsum(formula, a, b, preferred_element_type=dtype)


def _rounded(x: jax.Array, fp8: Any) -> jax.Array:
    """`x`, scaled into fp8 and back. XLA turns a matmul of two such values into one fp8 call.

    The scale is a power of two, so that splitting the batch another way barely changes the rounding.
    """
    largest = jnp.maximum(jnp.abs(x).max().astype(jnp.float32), 1e-20)
    scale = jnp.ldexp(1.0, jnp.frexp(largest / float(jnp.finfo(fp8).max))[1]).astype(x.dtype)
    return (x / scale).astype(fp8).astype(x.dtype) * scale
