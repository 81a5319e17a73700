"""Tensors onto the mesh and off it, one at a time, so that no host ever holds a whole model."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from treadle.research.huggingface.tensors import Tensor
from treadle.research.model.network import Network
from treadle.research.model.weights import Weights


class Assembly:
    """Weights that start at zero, in their places on the mesh, and are filled in."""

    def __init__(self, network: Network):
        self._places = {name: each.sharding for name, each in network.weights.items()}
        abstract = network.abstract
        self.weights: Weights = jax.jit(
            lambda: jax.tree.map(jnp.zeros_like, abstract), out_shardings=self._places
        )()

    def add(self, tensor: Tensor, value: np.ndarray) -> None:
        """Each device is sent only its own slice, which it widens and transposes itself."""
        for name, part in zip(tensor.weights, np.split(value, len(tensor.weights), axis=-1), strict=True):
            place = self._places[name]
            axes = tuple(place.spec)[len(tensor.index) :]
            sharding = NamedSharding(place.mesh, PartitionSpec(*(axes[::-1] if tensor.transposed else axes)))
            piece = jax.make_array_from_callback(part.shape, sharding, part.__getitem__)
            # Waiting keeps tensors from piling up in a queue.
            self.weights[name] = _put(
                self.weights[name], piece, tensor.index, tensor.transposed, place
            ).block_until_ready()


def take(weights: Weights, tensor: Tensor, dtype: Any) -> np.ndarray:
    """One tensor of a checkpoint, on the host. Every process must call this."""
    parts = [weights[name] for name in tensor.weights]
    mesh = parts[0].sharding.mesh  # type: ignore[attr-defined]
    return np.ascontiguousarray(
        _take(parts, tensor.index, tensor.transposed, dtype, NamedSharding(mesh, PartitionSpec()))
    )


@partial(jax.jit, donate_argnums=0, static_argnums=(3, 4))
def _put(
    whole: jax.Array, piece: jax.Array, index: tuple[int, ...], transposed: bool, place: NamedSharding
) -> jax.Array:
    piece = (piece.T if transposed else piece).astype(whole.dtype)
    start = (*index, *[0] * piece.ndim)
    filled = jax.lax.dynamic_update_slice(whole, jnp.expand_dims(piece, range(len(index))), start)
    return jax.lax.with_sharding_constraint(filled, place)


@partial(jax.jit, static_argnums=(2, 3, 4))
def _take(
    parts: list[jax.Array], index: tuple[int, ...], transposed: bool, dtype: Any, place: NamedSharding
) -> jax.Array:
    value = jnp.concatenate([part[index] for part in parts], axis=-1).astype(dtype)
    return jax.lax.with_sharding_constraint(value.T if transposed else value, place)
