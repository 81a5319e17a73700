"""For a model that takes no tokens: a context of whole rows, and Treadle's layers on any vectors.

B batch, T position, D width.
"""

from dataclasses import dataclass, fields, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from treadle.errors import InputError
from treadle.research.model.block import build_block
from treadle.research.model.context import Context, Ledger, Statistic, each_token, fold
from treadle.research.model.layers import stream_norm
from treadle.research.model.options import ModelOptions
from treadle.research.model.runtime.stack import run_stack, stack


@jax.tree_util.register_dataclass
@dataclass
class RowContext(Context):
    """Each row counts as one token, so that its methods take arrays of any shape, [B, ...]."""

    def dropout(self, x: jax.Array, rate: float) -> jax.Array:
        return super().dropout(x[:, None], rate)[:, 0]

    def add_loss(self, loss_BxT: jax.Array, *, masked: bool = True) -> None:
        if jnp.shape(loss_BxT)[:1] != self.positions.shape[:1]:
            raise InputError(
                f"context.add_loss got the shape {jnp.shape(loss_BxT)}. Give each row's term, and Treadle "
                "takes the mean over the global batch."
            )
        super().add_loss(loss_BxT.reshape(len(loss_BxT), -1).mean(1, keepdims=True), masked=masked)

    def record(self, statistic: Statistic, value: jax.Array) -> None:
        between = range(1, jnp.ndim(value) - len(statistic.shape))
        super().record(statistic, jnp.expand_dims(jnp.mean(value, between), min(1, jnp.ndim(value))))


class Stack(nnx.Module):
    """The layers that a `ModelConfig` describes and then its norm, called as `(x, context)` on [B, T, D]."""

    def __init__(self, config: ModelOptions, rngs: nnx.Rngs):
        self.config = config
        self.layers, self.norm = stack(build_block, config, rngs), stream_norm(config)

    def __call__(self, x_BxTxD: jax.Array, context: Context) -> jax.Array:
        if x_BxTxD.ndim != 3 or x_BxTxD.shape[::2] != (len(context.positions), self.config.width):
            raise InputError(
                f"treadle.Stack got the shape {x_BxTxD.shape}. Give it the batch's rows as "
                f"[{len(context.positions)}, positions, {self.config.width}]."
            )
        x_BxTxD = x_BxTxD.astype(context.compute.dtype)
        inner = _by_position(context, x_BxTxD.shape[1]) if isinstance(context, RowContext) else context
        x_BxTxD, _ = run_stack(self.layers, self.config, x_BxTxD, inner)
        if inner is not context and context.ledger and inner.ledger:
            for kind, term_BxT in inner.ledger.sums.items():
                context.ledger.add(kind, term_BxT.mean(1, keepdims=True))
        return self.norm(x_BxTxD)


def _by_position(rows: RowContext, length: int) -> Context:
    positions = jnp.broadcast_to(jnp.arange(length), (len(rows.positions), length))
    own: dict[str, Any] = {field.name: getattr(rows, field.name) for field in fields(rows)}
    context = replace(Context(**own), positions=positions, carry={})
    if rows.ledger:
        keys = jnp.broadcast_to(fold(rows.ledger.next_keys(), 0), (*positions.shape, 2))
        rows.ledger.draws += 1
        sums = dict.fromkeys(rows.ledger.sums, jnp.zeros(positions.shape))
        context.ledger = Ledger(each_token(jax.random.fold_in)(keys, positions), sums)
    return context
