"""A decoder that reads images. B batch, N image, P patch, T position, C the encoder's width, D the decoder's.

An image is a run of placeholder tokens in the text. The encoder's outputs are projected to the decoder's
width, and take the places of those tokens' embeddings.
"""

import jax
import jax.numpy as jnp
from flax import nnx

from treadle.errors import InputError
from treadle.parallel.sharding import constrain
from treadle.research.model.block import build_block
from treadle.research.model.context import Context
from treadle.research.model.layers import Linear, aside, normal, stream_norm
from treadle.research.model.options import ModelOptions
from treadle.research.model.runtime.binding import variables
from treadle.research.model.runtime.stack import run_stack, stack
from treadle.research.model.transformer import Transformer


class VisionLanguageModel(Transformer):
    """It reads `images` from the context's arrays or, in generation, `features` that `see` made of them."""

    def __init__(self, config: ModelOptions, rngs: nnx.Rngs):
        own = aside(rngs)  # The decoder starts as it would without images.
        super().__init__(config, rngs)
        self.vision, self.projector = Encoder(config, own), Projector(config, own)
        for part in (self.vision, self.projector):
            for variable in variables(part).values():
                variable.set_metadata("share", 0)  # They multiply patches, and no token.
        for variable in variables(self.vision).values():
            variable.set_metadata("stack", "vision")

    def see(self, images_NxHxWx3: jax.Array, context: Context) -> jax.Array:
        """The embeddings of each image's tokens, [N, tokens, D]."""
        return self.projector(self.vision(images_NxHxWx3, context))

    def embed_tokens(self, tokens_BxT: jax.Array, context: Context) -> jax.Array:
        x_BxTxD, config = super().embed_tokens(tokens_BxT, context), self.config
        assert config.vision and config.vocab_size
        if (features := context.arrays.get("features")) is not None:
            row_BxT = tokens_BxT - first_feature(config)
            placed_BxT, seen_BxTxD = row_BxT >= 0, features[jnp.maximum(row_BxT, 0)]
        elif (images := context.arrays.get("images")) is not None:
            _check(images, len(tokens_BxT), config.vision.size)
            seen = self.see(images.reshape(-1, *images.shape[2:]), context)
            seen = constrain(seen.reshape(len(images), -1, config.width), "batch", None, None)
            placed_BxT = tokens_BxT == config.vision.placeholder(config.vocab_size)
            # In a row, the nth placeholder takes the nth output.
            seen_BxTxD = jnp.take_along_axis(seen, jnp.cumsum(placed_BxT, 1)[..., None] - 1, 1, mode="clip")
        else:
            return x_BxTxD
        return jnp.where(placed_BxT[..., None], seen_BxTxD.astype(x_BxTxD.dtype), x_BxTxD)


class Encoder(nnx.Module):
    """A vision transformer, as SigLIP's: no class token, and every patch attends to every other."""

    def __init__(self, model: ModelOptions, rngs: nnx.Rngs):
        assert model.vision
        self.config, self.side = model.encoder, model.vision.patch
        width, std = self.config.width, model.init_std
        self.patches = Linear(
            3 * self.side**2, width, (None, "embed"), rngs, std=std, bias=True, role="matrix"
        )
        self.positions = normal(rngs, (model.vision.patches, width), std or 1.0, (None, "embed"), "table")
        self.layers = stack(build_block, self.config, rngs)
        self.norm = stream_norm(self.config)

    def __call__(self, images_NxHxWx3: jax.Array, outer: Context) -> jax.Array:
        """[N, P, C], with the patches in reading order."""
        dtype = outer.compute.dtype
        pixels = _squares(images_NxHxWx3.astype(dtype), self.side).mT  # Channels first, as in a convolution.
        x_NxPxC = self.patches(pixels.reshape(*pixels.shape[:2], -1)) + self.positions[...].astype(dtype)
        context = Context(jnp.zeros(x_NxPxC.shape[:2], int), compute=outer.compute)
        return self.norm(run_stack(self.layers, self.config, x_NxPxC, context)[0])


class Projector(nnx.Module):
    """Joins each square of `merge` × `merge` patches into a token of the decoder's width."""

    def __init__(self, model: ModelOptions, rngs: nnx.Rngs):
        assert model.vision
        self.merge, self.side = model.vision.merge, model.vision.size // model.vision.patch
        inputs, width, deep = model.vision.width * self.merge**2, model.width, model.vision.projector == "mlp"

        def linear(inputs: int, axes: tuple[str | None, str]) -> Linear:
            return Linear(inputs, width, axes, rngs, std=model.init_std, bias=deep, role="matrix")

        self.up = linear(inputs, (None, "mlp")) if deep else None
        self.out = linear(width, ("mlp", "embed")) if deep else linear(inputs, (None, "embed"))

    def __call__(self, x_NxPxC: jax.Array) -> jax.Array:
        x = _squares(x_NxPxC.reshape(len(x_NxPxC), self.side, self.side, -1), self.merge)
        x = x.reshape(*x.shape[:2], -1)
        return self.out(x if self.up is None else jax.nn.gelu(self.up(x), approximate=False))


def first_feature(config: ModelOptions) -> int:
    """The id that stands for the first row of `features`. It lies past the vocabulary and the placeholder."""
    return (config.vocab_size or 0) + 1


def _squares(x_NxHxWxC: jax.Array, side: int) -> jax.Array:
    """[N, squares, side², C]. The squares, and the places in each, are in reading order."""
    count, height, width, channels = x_NxHxWxC.shape
    x = x_NxHxWxC.reshape(count, height // side, side, width // side, side, channels)
    return x.swapaxes(2, 3).reshape(count, -1, side**2, channels)


def _check(images: jax.Array, rows: int, size: int) -> None:
    if (*images.shape[:1], *images.shape[2:]) != (rows, size, size, 3):
        raise InputError(
            f"The images have the shape {images.shape}. Give [{rows}, images in a row, {size}, {size}, 3]."
        )
