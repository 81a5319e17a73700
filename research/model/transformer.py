"""The decoder. Shapes: B batch, T position, D width, V vocabulary."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from treadle.parallel.compiled.parts import part
from treadle.parallel.regions.vocabulary import lookup
from treadle.parallel.sharding import constrain
from treadle.research.model.block import build_block
from treadle.research.model.context import Context
from treadle.research.model.layers import normal, stream_norm
from treadle.research.model.multi_token import MultiTokenLoss
from treadle.research.model.options import ModelOptions
from treadle.research.model.prediction import Prediction
from treadle.research.model.runtime.stack import run_stack, stack, stack_cache


class Transformer(nnx.Module):
    def __init__(self, config: ModelOptions, rngs: nnx.Rngs):
        assert config.vocab_size, "the trainer fills this in from the tokenizer"
        self.config, tied = config, config.tie_embeddings
        shape, axes = (config.vocab_size, config.width), ("vocab", "embed")
        # Each part has its own stream of keys, so an ablation of one leaves the others' weights as they were.
        embed, positions, layers, head = (nnx.Rngs(rngs.params()) for _ in range(4))
        std = config.init_std or (config.width**-0.5 if tied or config.scale_embeddings else 1.0)
        # A batch needs few of the table's rows, so unless it is the output layer too, it is never gathered.
        self.embed = normal(embed, shape, std, axes, "head" if tied else "table", stays=not tied)
        rows = config.learned_positions
        self.positions = (
            normal(positions, (rows, config.width), std, (None, "embed"), "table") if rows else None
        )
        self.layers = stack(build_block, config, layers)
        self.norm = stream_norm(config)
        self.head = None if tied else normal(head, shape, config.init_std or 0, axes, "head")
        self.multi_token = MultiTokenLoss(config, nnx.Rngs(rngs.params())) if config.multi_token else None
        if config.multi_token:
            self._output_layer.set_metadata("share", 1 + config.multi_token.depth)

    @property
    def _output_layer(self) -> nnx.Param:
        return self.embed if self.head is None else self.head

    def embed_tokens(self, tokens_BxT: jax.Array, context: Context) -> jax.Array:
        x_BxTxD = lookup(self.embed[...], tokens_BxT, context.compute.dtype, stored=self.head is not None)
        if self.config.scale_embeddings:
            x_BxTxD *= jnp.asarray(self.config.width**0.5, x_BxTxD.dtype)
        return x_BxTxD

    def __call__(self, tokens_BxT: jax.Array, context: Context) -> Prediction:
        x_BxTxD = self.embed_tokens(tokens_BxT, context)
        if self.positions is not None:
            x_BxTxD += lookup(self.positions[...], context.positions, context.compute.dtype)
        embedded_BxTxD, cache = x_BxTxD, context.cache or {}
        x_BxTxD, cache[self] = run_stack(self.layers, self.config, x_BxTxD, context, cache.get(self))
        if self.multi_token is not None and context.ledger:
            self.multi_token(x_BxTxD, embedded_BxTxD, self._predict, context)
        with part("head"):
            return self._predict(self.norm(x_BxTxD))

    def _predict(self, normed_BxTxD: jax.Array) -> Prediction:
        hidden_BxTxD = constrain(normed_BxTxD, "scored", "sequence", None)
        return Prediction(hidden_BxTxD, self._output_layer[...], cap=self.config.logit_cap)

    def new_cache(self, rows: int, slots: int, dtype: Any) -> Any:
        return stack_cache(self.layers, self.config, rows, slots, dtype)
