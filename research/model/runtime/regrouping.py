"""Moves weights to a model whose layers are grouped otherwise, or which has more."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from treadle.research.model.runtime.network import Network
from treadle.research.model.weights import Weight, Weights

Place = tuple[str, int | None]  # A weight's family, and its layer if it is in the stack.


def shapes(model: Any) -> dict[Place, tuple[int, ...]]:
    """The shape of each layer's own part of each weight."""
    weights = Network(model, jax.sharding.AbstractMesh((), ())).weights  # type: ignore[arg-type]
    return {
        place: weight.shape[bool(weight.layers) :] for weight in weights.values() for place in _places(weight)
    }


def regroup(weights: Weights, source: Network, target: Network, key: Any) -> Weights:
    """`source`'s weights as `target` stores them. What `source` lacks is made from `key`."""
    if source.abstract == target.abstract:
        return weights

    def parts(arrays: Weights, network: Network) -> Iterator[tuple[Place, jax.Array]]:
        for name, weight in network.weights.items():
            yield from zip(_places(weight), arrays[name] if weight.layers else [arrays[name]], strict=True)

    def move(weights: Weights) -> Weights:
        known = {} if key is None else dict(parts(target.initialize(jnp.asarray(key)), target))
        known |= parts(weights, source)
        return {
            name: jnp.stack([known[place] for place in _places(weight)]).reshape(weight.shape)
            for name, weight in target.weights.items()
        }

    with target.tracing():
        return jax.jit(
            move, out_shardings={name: weight.sharding for name, weight in target.weights.items()}
        )(weights)


def _places(weight: Weight) -> list[Place]:
    return [(weight.family, layer) for layer in weight.layers or [None]]
