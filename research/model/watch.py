"""What each layer tells of itself in a step that is diagnosed. B batch, T position, L layer.

It travels in the carry, so it crosses remat, scan and stages as any carry does. In other steps the carry
lacks these names, and nothing here adds to the compiled code.
"""

import jax
import jax.numpy as jnp

from treadle.research.kernels.largest import largest_logits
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


def attention(
    context: Context,
    q: jax.Array,
    k: jax.Array,
    window: int | None,
    scale: float | None = None,
    cap: float | None = None,
) -> None:
    if LOGITS in context.carry and context.layer is not None:
        largest_BxT = largest_logits(*jax.lax.stop_gradient((q, k)), context.segments, window)
        largest_BxT *= scale * q.shape[-1] ** 0.5 if scale else 1
        _note(context, LOGITS, cap * jnp.tanh(largest_BxT / cap) if cap else largest_BxT)


def _note(context: Context, name: str, value_BxT: jax.Array) -> None:
    """Of a layer that runs twice, the larger value is kept."""
    before_BxTxL = context.carry[name]
    own_L = jnp.arange(before_BxTxL.shape[-1]) == context.layer
    context.carry[name] = jnp.where(own_L, jnp.maximum(before_BxTxL, value_BxT[..., None]), before_BxTxL)
