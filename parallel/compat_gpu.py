"""The GPU kernels that JAX ships without a public interface, each behind one function."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as cudnn

CUDNN_CAPS_SCORES = "score_mod" in cudnn.dot_product_attention.__code__.co_varnames  # From JAX 0.12.


def cudnn_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    saved: Sequence[jax.Array] | None = None,
    *,
    scale: float,
    causal: bool = False,
    window: int | None = None,
    sequences: Any = None,
    visible: jax.Array | None = None,
    cap: float | None = None,
) -> Sequence[jax.Array]:
    """The output and log-sum-exps or, given those and the output's gradient, the gradients of q, k and v.

    JAX's own function cannot run the backward pass alone, and before 0.11 it misplaces packed keys that
    several heads share. So this binds its primitives. cuDNN takes a `cap` only with `visible`.
    """
    unused = jnp.zeros(0, q.dtype)
    bias, lists = unused, [unused] * 4
    more: list[jax.Array] = []
    if sequences is not None:
        lists = [x.reshape(len(q), -1) for x in (sequences.queries, sequences.keys)]
        for starts, x in ((sequences.query, q), (sequences.key, k)):  # Counted in numbers, not in tokens.
            offsets = jnp.pad(starts * math.prod(x.shape[2:]), (0, len(x)), constant_values=x.size)
            lists.append(offsets.reshape(len(x), -1))
    if visible is not None:
        hidden = jnp.where(visible, 0, cudnn.get_large_negative_number(jnp.bfloat16))
        bias, more = (unused, [hidden.astype(jnp.float32)]) if cap else (hidden.astype(q.dtype), [])
    kind = "_".join(["PADDING"] * (sequences is not None) + ["CAUSAL"] * causal) or "NO_MASK"
    settings = {
        "scale": scale,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (bias is not unused, False),
        "mask_type": cudnn.MaskType[kind],
        "layout": cudnn.AttentionLayout.BTNH.value,
        "sliding_window_length": window,
    }
    if CUDNN_CAPS_SCORES:
        scores = jax.ShapeDtypeStruct((len(q), q.shape[2], q.shape[1], k.shape[1]), jnp.float32)
        settings |= _capping(cap, scores, more, saved is not None)
    given = (q, k, v, bias, *lists, unused, unused)
    if saved is None:
        return cudnn._dot_product_attention_fwd_p.bind(*given, *more, is_training=True, **settings)
    out, log_sums, gradient = saved
    return cudnn._dot_product_attention_bwd_p.bind(*given, log_sums, out, gradient, *more, **settings)


def _capping(cap: float | None, scores: Any, hidden: list[jax.Array], backward: bool) -> dict[str, Any]:
    if not cap:
        return {"score_mod_name": None, "score_mod_jaxpr": None}

    def soft_cap(scores: jax.Array, hidden: jax.Array) -> jax.Array:
        return cap * jnp.tanh(scores / cap) + hidden

    def soft_cap_bwd(gradient: jax.Array, *given: jax.Array) -> jax.Array:
        return jax.vjp(soft_cap, *given)[1](gradient)[0]

    function: Any = soft_cap_bwd if backward else soft_cap
    jaxpr = jax.make_jaxpr(function)(*[scores] * (1 + backward), *hidden)
    return {"score_mod_name": function.__name__, "score_mod_jaxpr": jaxpr}


def mosaic_grouped_matmul(a: jax.Array, b: jax.Array, sizes: jax.Array, formula: str) -> jax.Array:
    """On Hopper, an einsum in which `sizes` shares the rows n out among the groups g, in order.

    `formula` is "ni,gio->no", "no,gio->ni" or "ni,no->gio". The widths i and o are multiples of 64.
    """
    from jax.experimental.pallas.ops.gpu import ragged_dot_mgpu, transposed_ragged_dot_mgpu

    def block(size: int) -> int:
        return math.gcd(size, 128)

    tuning: dict[str, Any] = {
        "group_sizes": sizes,
        "block_k": 64,
        "max_concurrent_steps": 4,
        "grid_block_n": 1,
    }
    if formula == "ni,no->gio":
        return transposed_ragged_dot_mgpu.transposed_ragged_dot(
            a, b, block_m=block(a.shape[1]), block_n=block(b.shape[1]), **tuning
        )
    back = formula == "no,gio->ni"
    return ragged_dot_mgpu.ragged_dot(
        a, b, block_m=128, block_n=block(b.shape[1 if back else 2]), transpose_rhs=back, **tuning
    )
