"""The decoder. Shapes: B batch, T position, D width, V vocabulary."""

import inspect
from typing import Any

import jax
from flax import nnx

from treadle.parallel.regions.vocabulary import lookup
from treadle.parallel.sharding import constrain
from treadle.research.model.attention import Attention
from treadle.research.model.context import Context
from treadle.research.model.experts import Experts
from treadle.research.model.layers import MLP, Norm, normal
from treadle.research.model.options import ModelOptions
from treadle.research.model.prediction import Prediction
from treadle.research.model.stack import run_stack, stack, stack_cache


class Block(nnx.Module):
    """Attention and then an MLP, each added to the residual stream. Either can be replaced."""

    def __init__(self, config: ModelOptions, rngs: nnx.Rngs):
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
    def __init__(self, config: ModelOptions, rngs: nnx.Rngs):
        assert config.vocab_size, "the trainer fills this in from the tokenizer"
        self.config, tied = config, config.tie_embeddings
        shape, axes = (config.vocab_size, config.width), ("vocab", "embed")
        # Each part has its own stream of keys, so an ablation of one leaves the others' weights as they were.
        embed, positions, layers, head = (nnx.Rngs(rngs.params()) for _ in range(4))
        std = config.init_std or (config.width**-0.5 if tied else 1.0)
        # A batch needs few of the table's rows, so unless it is the output layer too, it is never gathered.
        self.embed = normal(embed, shape, std, axes, "head" if tied else "table", stays=not tied)
        rows = config.learned_positions
        self.positions = (
            normal(positions, (rows, config.width), std, (None, "embed"), "table") if rows else None
        )
        self.layers = stack(_block, config, layers)
        self.norm = _norm(config)
        self.head = None if tied else normal(head, shape, config.init_std or 0, axes, "head")

    def __call__(self, tokens_BxT: jax.Array, context: Context) -> Prediction:
        x_BxTxD = lookup(self.embed[...], tokens_BxT, context.compute.dtype, stored=self.head is not None)
        if self.positions is not None:
            x_BxTxD += lookup(self.positions[...], context.positions, context.compute.dtype)
        cache = context.cache or {}
        x_BxTxD, cache[self] = run_stack(self.layers, self.config, x_BxTxD, context, cache.get(self))
        x_BxTxD = constrain(self.norm(x_BxTxD), "scored", "sequence", None)
        return Prediction(x_BxTxD, (self.embed if self.head is None else self.head)[...])

    def new_cache(self, rows: int, slots: int, dtype: Any) -> Any:
        return stack_cache(self.layers, self.config, rows, slots, dtype)


def _block(config: ModelOptions, rngs: nnx.Rngs, index: jax.Array) -> nnx.Module:
    build = Block if config.block is None else config.block.build
    return build(config, rngs, **{"index": index} if "index" in inspect.signature(build).parameters else {})


def _norm(config: ModelOptions) -> Norm:
    return Norm(config.width, config.norm_eps, centred=config.norm != "rms", bias=config.norm == "layer")
