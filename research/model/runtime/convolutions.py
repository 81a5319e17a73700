"""Keeps the positions of a convolution on one device, where XLA would get its gradient wrong."""

from typing import Any

import jax
from flax import nnx

from treadle.parallel.compat import SPLITS_CONVOLUTIONS
from treadle.parallel.sharding import constrain

WHOLE = "whole_convolution"
"""The scope of one that is kept so."""


def keep_whole(module: nnx.Module) -> None:
    for _, layer in nnx.iter_modules(module):
        is_plain = isinstance(layer, nnx.Conv) and layer.conv_general_dilated is jax.lax.conv_general_dilated
        if is_plain and not SPLITS_CONVOLUTIONS:
            layer.conv_general_dilated = _whole  # type: ignore[attr-defined]


def _whole(x: jax.Array, *arguments: Any, **options: Any) -> jax.Array:
    axes = ("batch", *[None] * (x.ndim - 1))
    with jax.named_scope(WHOLE):
        return constrain(jax.lax.conv_general_dilated(constrain(x, *axes), *arguments, **options), *axes)
