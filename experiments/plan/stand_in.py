"""An opaque call in place of cuDNN's flash attention, which compiles only where there is a GPU.

It takes, keeps and returns the same buffers, so memory and collectives are planned around it in the same way.
"""

import ctypes
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from treadle.parallel.regions.attention import Kernel
from treadle.research.kernels.fused import fused

# The compiler insists that a call has a target. This one is never run.
_NOTHING = ctypes.CFUNCTYPE(None)(lambda: None)
for _way in ("forward", "backward"):
    jax.ffi.register_ffi_target(
        f"treadle_attention_{_way}", jax.ffi.pycapsule(_NOTHING), "CUDA", api_version=0
    )


def stand_in_attention(deterministic: bool = False) -> Kernel:
    @fused
    def attention(
        q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None, causal: bool
    ) -> jax.Array:
        # cuDNN takes a mask as a bias to add to the scores.
        return _attention(
            deterministic, q, k, v, [] if mask is None else [jnp.where(mask, 0, -1e4).astype(q.dtype)]
        )

    return attention


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(
    deterministic: bool, q: jax.Array, k: jax.Array, v: jax.Array, bias: list[jax.Array]
) -> jax.Array:
    return _forward(deterministic, q, k, v, bias)[0]


def _forward(
    _: bool, q: jax.Array, k: jax.Array, v: jax.Array, bias: list[jax.Array]
) -> tuple[jax.Array, Any]:
    batch, length, heads, _width = q.shape
    results = (_like(q), jax.ShapeDtypeStruct((batch, heads, length), jnp.float32))
    out, log_sums = _call("forward", results)(q, k, v, *bias)
    return out, (q, k, v, bias, log_sums, out)


def _backward(deterministic: bool, saved: Any, gradient: jax.Array) -> tuple[Any, ...]:
    q, k, v, bias, log_sums, out = saved
    workspace = [jax.ShapeDtypeStruct((2, *q.shape), jnp.float32)]  # For its partial sums.
    if deterministic:  # Before 9.25, cuDNN then keeps the gradient of every score.
        workspace.append(jax.ShapeDtypeStruct((*log_sums.shape, k.shape[1]), q.dtype))
    call = _call("backward", (_like(q), _like(k), _like(v), *workspace))
    return (*call(q, k, v, log_sums, gradient, out, *bias)[:3], None)


def _call(way: str, results: tuple[jax.ShapeDtypeStruct, ...]) -> Any:
    return jax.ffi.ffi_call(f"treadle_attention_{way}", results, custom_call_api_version=2)


def _like(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


_attention.defvjp(_forward, _backward)
