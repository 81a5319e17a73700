"""Tensors onto the mesh and off it, one at a time, so that no host ever holds a whole model."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from treadle.research.huggingface.tensors import Tensor
from treadle.research.model.runtime.network import Network
from treadle.research.model.weights import Weights


class Assembly:
    """Weights that start as `given` or at zero, in their places on the mesh, and are filled in."""

    def __init__(self, network: Network, given: Weights | None = None):
        self._places = {name: weight.sharding for name, weight in network.weights.items()}
        abstract = network.abstract
        self.weights: Weights = (
            given or jax.jit(lambda: jax.tree.map(jnp.zeros_like, abstract), out_shardings=self._places)()
        )

    def add(self, tensor: Tensor, value: np.ndarray) -> None:
        """Each device is sent only its own slice, which it widens and transposes itself."""
        for name, part in zip(tensor.weights, tensor.split(value), strict=True):
            place = self._places[name]
            axes = tuple(place.spec)[len(tensor.index) :]
            if tensor.transposed:  # Back to the order that it has in memory.
                part, axes = part.swapaxes(-1, -2), (*axes[:-2], axes[-1], axes[-2])
            sharding = NamedSharding(place.mesh, PartitionSpec(*axes))
            piece = jax.make_array_from_callback(part.shape, sharding, part.__getitem__)
            # Waiting keeps tensors from piling up in a queue.
            self.weights[name] = _put(
                self.weights[name], piece, tensor.index, tensor.transposed, place
            ).block_until_ready()


def take(weights: Weights, tensor: Tensor, dtype: Any) -> np.ndarray:
    """One tensor of a checkpoint, on the host. Every process must call this."""
    dtype, parts = tensor.dtype(np.dtype(dtype)), []
    for whole in (weights[name] for name in tensor.weights):
        place = NamedSharding(whole.sharding.mesh, PartitionSpec())  # type: ignore[attr-defined]
        # An offset comes off before any rounding.
        parts.append(np.asarray(_take(whole, tensor.index, whole.dtype if tensor.offset else dtype, place)))
    return np.ascontiguousarray(tensor.join(parts), dtype)


@partial(jax.jit, donate_argnums=0, static_argnums=(3, 4))
def _put(
    whole: jax.Array, piece: jax.Array, index: tuple[int, ...], transposed: bool, place: NamedSharding
) -> jax.Array:
    piece = (piece.mT if transposed else piece).astype(whole.dtype)
    start = (*index, *[0] * piece.ndim)
    filled = jax.lax.dynamic_update_slice(whole, jnp.expand_dims(piece, range(len(index))), start)
    return jax.lax.with_sharding_constraint(filled, place)


@partial(jax.jit, static_argnums=(2, 3))
def _take(whole: jax.Array, index: tuple[int, ...], dtype: Any, place: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint(whole[index].astype(dtype), place)
