"""The stack's state in generation, which is updated in place.

Scanned layers keep theirs with a leading layer axis. Unrolled layers each have arrays of their own, so that
nothing is copied even to read them.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def for_layers(new: Callable[[Any], Any], weights: Any, count: int, scan: bool) -> Any:
    """`new(a layer's weights)` for each of a group's `count` layers."""
    if scan:
        return jax.vmap(new, axis_size=count)(weights)
    return [new(_layer(weights, at)) for at in range(count)]


def through_cache(blocks: list[Any], scan: bool, layers: Any, flow: Any, given: Any) -> tuple[Any, list[Any]]:
    """Runs groups that take turns. `layers` has each one's weights, its layers' numbers and its cache."""
    count = len(layers[0][1])

    def repeat(at: Any, carried: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
        flow, caches = carried[0], []
        for block, (weights, numbers, _), cache in zip(blocks, layers, carried[1], strict=True):
            own = _layer(cache, at) if scan else cache[at]
            flow, own = block(flow, given, (*_layer((weights, numbers), at), own))
            caches.append(_with_layer(cache, at, own) if scan else [*cache[:at], own, *cache[at + 1 :]])
        return flow, caches

    carried = (flow, [cache for *_, cache in layers])
    if scan:
        return jax.lax.fori_loop(0, count, repeat, carried)
    for at in range(count):
        carried = repeat(at, carried)
    return carried


def _layer(stacked: Any, at: Any) -> Any:
    index = jax.lax.index_in_dim if isinstance(at, int) else jax.lax.dynamic_index_in_dim
    return jax.tree.map(lambda x: index(x, at, keepdims=False), stacked)


def _with_layer(stacked: Any, at: jax.Array, layer: Any) -> Any:
    return jax.tree.map(
        lambda x, new: jax.lax.dynamic_update_index_in_dim(x, jnp.asarray(new, x.dtype), at, 0),
        stacked,
        layer,
    )
