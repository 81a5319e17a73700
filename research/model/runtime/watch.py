"""What each layer tells of itself in a step that is diagnosed. B batch, T position, L layer.

It travels in the carry, so it crosses remat, scan and stages as any carry does. In other steps the carry
lacks these names, and nothing here adds to the compiled code.
"""

from typing import Any

import jax
import jax.numpy as jnp

from treadle.parallel.regions.attention import attend
from treadle.research.kernels.plain import kernels
from treadle.research.model.context import Context

SQUARES, LOGITS = "diagnostics.squares", "diagnostics.logits"


def begin(context: Context, layers: int) -> None:
    """Both are [B, T, L]. A layer without attention keeps the logit -inf."""
    shape = (*context.positions.shape, layers)
    context.carry.update({SQUARES: jnp.zeros(shape), LOGITS: jnp.full(shape, -jnp.inf)})


def output(context: Context, x_BxTxD: jax.Array) -> None:
    if SQUARES in context.carry:
        squares = jnp.square(jax.lax.stop_gradient(x_BxTxD).astype(jnp.float32))
        _note(context, SQUARES, squares.mean(range(2, squares.ndim)))


def attention(context: Context, qkv: tuple[jax.Array, ...], window: int | None, **scoring: Any) -> None:
    if LOGITS in context.carry and context.layer is not None:
        q, k, v = jax.lax.stop_gradient(qkv)
        largest = attend(q, k, v, context.segments, window, kernels().largest_scores, **scoring)
        _note(context, LOGITS, largest.max((2, 3)))


def _note(context: Context, name: str, value_BxT: jax.Array) -> None:
    """Of a layer that runs twice, the larger value is kept."""
    before_BxTxL = context.carry[name]
    own_L = jnp.arange(before_BxTxL.shape[-1]) == context.layer
    context.carry[name] = jnp.where(own_L, jnp.maximum(before_BxTxL, value_BxT[..., None]), before_BxTxL)
