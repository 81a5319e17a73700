"""One layer of the decoder. B batch, T position, D width."""

import inspect
from typing import Any

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from treadle.parallel.compiled.parts import part
from treadle.parallel.sharding import constrain
from treadle.research.model.attention import Attention
from treadle.research.model.context import Context
from treadle.research.model.delta import DeltaNet
from treadle.research.model.experts import Experts
from treadle.research.model.latent import LatentAttention
from treadle.research.model.layers import MLP, aside, stream_norm
from treadle.research.model.options import ModelOptions


class Block(nnx.Module):
    """A mixer, `attention`, and then an MLP, each added to the residual stream. Either can be replaced."""

    def __init__(self, config: ModelOptions, rngs: nnx.Rngs):
        self.dropout, self.reads_once = config.dropout, config.parallel
        before, after = config.norm_place != "after", config.norm_place != "before"
        self.attention_norm, self.mlp_norm, self.attention_out_norm, self.mlp_out_norm = (
            _norm_if(wanted, config) for wanted in (before, before, after, after)
        )
        self.attention = _mixer(config, rngs)
        self.mlp = Experts(config, rngs) if config.experts else MLP(config, rngs)

    def __call__(self, x_BxTxD: jax.Array, context: Context) -> jax.Array:
        entered_BxTxD = x_BxTxD
        for name, before, layer, after in (
            ("layers.attention", self.attention_norm, self.attention, self.attention_out_norm),
            ("layers.mlp", self.mlp_norm, self.mlp, self.mlp_out_norm),
        ):
            with part(name):
                y_BxTxD = entered_BxTxD if self.reads_once else x_BxTxD
                y_BxTxD = constrain(before(y_BxTxD) if before else y_BxTxD, "batch", "sequence", None)
                y_BxTxD = layer(y_BxTxD, context)
                x_BxTxD += context.dropout(after(y_BxTxD) if after else y_BxTxD, self.dropout)
                x_BxTxD = checkpoint_name(x_BxTxD, "matmul")  # It is kept in place of what was added to it.
        return x_BxTxD


def build_block(config: ModelOptions, rngs: nnx.Rngs, index: jax.Array) -> nnx.Module:
    """Ours, or the user's `model.block`."""
    build = Block if config.block is None else config.block.build
    return build(config, rngs, **{"index": index} if "index" in inspect.signature(build).parameters else {})


def _norm_if(wanted: bool, config: ModelOptions) -> Any:
    return stream_norm(config) if wanted else None


def _mixer(config: ModelOptions, rngs: nnx.Rngs) -> Any:
    if config.mixer == "attention":
        return Attention(config, rngs)
    for _ in "qkvo":  # Attention's keys are passed over, so that the MLP starts alike under every mixer.
        rngs.params()
    return (LatentAttention if config.mixer == "latent" else DeltaNet)(config, aside(rngs))
