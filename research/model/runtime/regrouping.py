"""Moves weights to a model whose layers are grouped otherwise, or which has more."""

from collections.abc import Mapping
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
        place: weight.shape[bool(weight.layers) :] for weight in weights.values() for place in places(weight)
    }


def regroup(weights: Weights, source: Network, target: Network, key: Any) -> Weights:
    """`source`'s weights as `target` stores them. What `source` lacks is made from `key`."""
    if source.abstract == target.abstract:
        return weights

    def move(weights: Weights) -> Weights:
        fresh = {} if key is None else by_place(target.initialize(jnp.asarray(key)), target.weights)
        return stacked(fresh | by_place(weights, source.weights), target.weights)

    with target.tracing():
        return jax.jit(
            move, out_shardings={name: weight.sharding for name, weight in target.weights.items()}
        )(weights)


def places(weight: Weight) -> list[Place]:
    return [(weight.family, layer) for layer in weight.layers or [None]]


def by_place(weights: Weights, described: Mapping[str, Weight]) -> dict[Place, jax.Array]:
    """The weights, with each stacked one taken apart into its layers."""
    return {
        place: x
        for name, weight in described.items()
        for place, x in zip(places(weight), weights[name] if weight.layers else [weights[name]], strict=True)
    }


def stacked(parts: Mapping[Place, jax.Array], described: Mapping[str, Weight]) -> Weights:
    """Undoes `by_place`."""
    return {
        name: jnp.stack([parts[place] for place in places(weight)]).reshape(weight.shape)
        for name, weight in described.items()
    }
