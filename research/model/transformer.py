"""The decoder. Shapes: B batch, T position, D width, V vocabulary."""

import jax
from flax import nnx

from treadle.parallel.regions.vocabulary import lookup
from treadle.parallel.sharding import constrain
from treadle.research.model.config import ModelConfig
from treadle.research.model.context import Context
from treadle.research.model.experts import Experts
from treadle.research.model.layers import MLP, Attention, Norm, normal
from treadle.research.model.prediction import Readout
from treadle.research.model.stack import run_stack, stack


def _norm(config: ModelConfig) -> Norm:
    return Norm(config.width, config.norm_eps, centred=config.norm != "rms", bias=config.norm == "layer")


class Block(nnx.Module):
    """Attention and then an MLP, each added to the residual stream. Either can be replaced."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs):
        self.dropout = config.dropout
        self.attention_norm, self.mlp_norm = _norm(config), _norm(config)
        self.attention = Attention(config, rngs)
        self.mlp = Experts(config, rngs) if config.experts else MLP(config, rngs)

    def __call__(self, x_BxTxD: jax.Array, context: Context) -> jax.Array:
        for norm, layer in ((self.attention_norm, self.attention), (self.mlp_norm, self.mlp)):
            normed_BxTxD = constrain(norm(x_BxTxD), "batch", "sequence", None)
            x_BxTxD += context.dropout(layer(normed_BxTxD, context), self.dropout)
        return x_BxTxD


class Transformer(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs):
        assert config.vocab_size, "the trainer fills this in from the tokenizer"
        self.config = config
        shape, axes = (config.vocab_size, config.width), ("vocab", "embed")
        # Each part has its own stream of keys, so an ablation of one leaves the others' weights as they were.
        embed, positions, layers, head = (nnx.Rngs(rngs.params()) for _ in range(4))
        std = config.init_std or (config.width**-0.5 if config.tie_embeddings else 1.0)
        self.embed = normal(embed, shape, std, axes)
        # A batch needs few of the table's rows, so unless it is the output layer too, it is never gathered.
        self.embed.set_metadata("stays", not config.tie_embeddings)
        rows = config.learned_positions
        self.positions = normal(positions, (rows, config.width), std, (None, "embed")) if rows else None
        build = Block if config.block is None else config.block.build
        self.layers = stack(lambda rngs: build(config, rngs), config.layers, layers)
        self.norm = _norm(config)
        self.head = None if config.tie_embeddings else normal(head, shape, config.init_std or 0, axes)

    def __call__(self, tokens_BxT: jax.Array, context: Context) -> Readout:
        x_BxTxD = lookup(self.embed[...], tokens_BxT, context.compute.dtype, stored=self.head is not None)
        if self.positions is not None:
            x_BxTxD += lookup(self.positions[...], context.positions, context.compute.dtype)
        x_BxTxD = run_stack(self.layers, x_BxTxD, context, remat=self.config.remat, scan=self.config.scan)
        x_BxTxD = constrain(self.norm(x_BxTxD), "scored", "sequence", None)
        return Readout(x_BxTxD, (self.embed if self.head is None else self.head)[...])
