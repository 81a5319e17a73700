"""Multi-token prediction, as in DeepSeek-V3. B batch, T position, D width.

Depth k predicts a position's own target from the stack's output k positions earlier, and the embeddings of
the tokens since. So every depth has the targets, and the loss mask, of the next token.
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx

from treadle.research.model.block import build_block
from treadle.research.model.context import Context, Statistic
from treadle.research.model.layers import Linear, stream_norm
from treadle.research.model.options import ModelOptions
from treadle.research.model.prediction import Prediction
from treadle.research.model.runtime.stack import run_stack, stack


class MultiTokenLoss(nnx.Module):
    def __init__(self, config: ModelOptions, rngs: nnx.Rngs):
        assert config.multi_token
        self.weight = config.multi_token.weight
        self.depths = nnx.List(_Depth(config, rngs) for _ in range(config.multi_token.depth))
        self.multi_token_loss = Statistic(jnp.zeros(len(self.depths)))

    def __call__(
        self,
        x_BxTxD: jax.Array,
        embedded_BxTxD: jax.Array,
        predict: Callable[[jax.Array], Prediction],
        context: Context,
    ) -> None:
        """Adds to the loss. `x` is the stack's output, and `predict` the model's output layer."""
        losses = []
        for depth in self.depths:
            x_BxTxD = depth(x_BxTxD, embedded_BxTxD, context)
            losses.append(replace(predict(depth.norm(x_BxTxD)), targets=context.targets).cross_entropy)
        context.add_loss(self.weight * jnp.stack(losses).mean(0))
        context.record(self.multi_token_loss, jnp.stack(losses, -1))


class _Depth(nnx.Module):
    """One more block like the last layer's. It is a stack of one, so that `remat` applies to it."""

    def __init__(self, config: ModelOptions, rngs: nnx.Rngs):
        last = config.each_layer[-1]
        self.config = replace(last, layers=1, balance_loss=last.balance_loss / config.layers)
        self.earlier_norm, self.token_norm, self.norm = (stream_norm(config) for _ in range(3))
        self.join = Linear(
            2 * config.width, config.width, (None, "embed"), rngs, std=config.init_std, role="matrix"
        )
        self.layers = stack(build_block, self.config, rngs)

    def __call__(self, x_BxTxD: jax.Array, embedded_BxTxD: jax.Array, context: Context) -> jax.Array:
        earlier_BxTxD = jnp.pad(self.earlier_norm(x_BxTxD)[:, :-1], ((0, 0), (1, 0), (0, 0)))
        earlier_BxTxD = jnp.where(
            context.positions[..., None] > 0, earlier_BxTxD, 0
        )  # Not another document's.
        joined_BxTxD = self.join(jnp.concatenate([self.token_norm(embedded_BxTxD), earlier_BxTxD], -1))
        assert context.ledger
        context.ledger.draws += 1  # Or its dropout would be the first layer's.
        return run_stack(
            self.layers, self.config, joined_BxTxD, replace(context, activations=None, carry={})
        )[0]
