"""cuDNN's attention and block-scaled matmul, which JAX has no public way to call as Treadle needs."""

import json
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax._src.cudnn import scaled_matmul_stablehlo as block_scaled

CUDNN_CAPS_SCORES = "score_mod" in cudnn.dot_product_attention.__code__.co_varnames  # From JAX 0.12.
_DETERMINISTIC = 0x7EAD1E  # A seed that marks a call. Without dropout, cuDNN does not read it.
_settings_for_xla = cudnn.create_dot_product_attention_backend_config


def _marking_determinism(*arguments: Any, **options: Any) -> str:
    """Says in each backward call what XLA would write into only the first of several that are alike.

    It finds their one compiled graph by those settings, so the others would fail when they are run.
    """
    settings = json.loads(_settings_for_xla(*arguments, **options))
    own = settings["cudnn_fmha_backend_config"]
    if own["seed"] == _DETERMINISTIC:
        own["force_deterministic"] = True
    return json.dumps(settings)


cudnn.create_dot_product_attention_backend_config = _marking_determinism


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
    visible: Any = None,
    cap: float | None = None,
    deterministic: bool = False,
) -> Sequence[jax.Array]:
    """The output and log-sum-exps or, given those and the output's gradient, the gradients of q, k and v.

    JAX's own function cannot run the backward pass alone, and before 0.11 it misplaces packed keys that
    several heads share. So this binds its primitives. cuDNN takes a `cap` only with `visible`.
    `deterministic` must be what XLA is told.
    """
    unused = jnp.zeros(0, q.dtype)
    bias, lists = unused, [unused] * 4
    more: list[jax.Array] = []
    if sequences is not None:
        lists = [x.reshape(len(q), -1) for x in (sequences.queries, sequences.keys)]
        for starts, x in ((sequences.query, q), (sequences.key, k)):  # Counted in numbers, not in tokens.
            offsets = jnp.pad(starts * math.prod(x.shape[2:]), (0, len(x)), constant_values=x.size)
            lists.append(offsets.reshape(len(x), -1))
    if cap:  # Low enough to give no weight, and no lower: a query that sees nothing must stay finite.
        more = [jnp.where(visible, 0, -2 * cap - 120).astype(jnp.float32)]
    elif visible is not None:
        bias = jnp.where(visible, 0, cudnn.get_large_negative_number(jnp.bfloat16)).astype(q.dtype)
    if sequences is None:
        kind = "CAUSAL" if causal else "NO_MASK"
    else:
        kind = "PADDING_CAUSAL" if causal else "PADDING"
    settings = {
        "scale": scale,
        "seed": _DETERMINISTIC if deterministic and saved is not None else 0,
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


def cudnn_block_matmul(*operands: jax.Array, dtype: Any) -> jax.Array:
    """[M, K] times [N, K] in MXFP8, given those and then their scales.

    XLA cannot partition `lax.scaled_dot`, and `jax.nn.scaled_matmul` brings a partitioning of its own.
    """
    batched = (operand[None] for operand in operands)
    return block_scaled._scaled_matmul_p.bind(*batched, preferred_element_type=jnp.dtype(dtype))[0][0]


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
