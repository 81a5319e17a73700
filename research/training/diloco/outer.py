"""The outer step: which weights it joins when, what the workers send, and the update. W worker."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from treadle.parallel.sharding import ISLAND, STORAGE, spec
from treadle.research.model.weights import Weight

Part = dict[str, list[int] | None]
"""By a weight's name: the places of some layers in its stack, or None for the whole weight."""


def divide(weights: Mapping[str, Weight], count: int) -> list[Part]:
    """Deals out whole layers and the weights outside them, the largest first, each to the lightest part."""
    units: dict[Any, list[tuple[str, int | None]]] = defaultdict(list)
    sizes: dict[Any, int] = defaultdict(int)
    for name, weight in sorted(weights.items()):
        for place, layer in enumerate(weight.layers or [None]):
            unit = name if layer is None else (weight.stack, layer)
            units[unit].append((name, None if layer is None else place))
            sizes[unit] += weight.size // len(weight.layers or [None])
    places: list[dict[str, list[Any]]] = [defaultdict(list) for _ in range(count)]
    loads = [0] * count
    for unit in sorted(units, key=lambda unit: -sizes[unit]):
        lightest = loads.index(min(loads))
        loads[lightest] += sizes[unit]
        for name, at in units[unit]:
            places[lightest][name].append(at)
    return [
        {name: sorted(at) if len(at) < len(weights[name].layers or ()) else None for name, at in part.items()}
        for part in places
    ]


def outer_step(
    state: dict[str, Any], floats: jax.Array, *, part: Part, described: Mapping[str, Weight], precision: str
) -> dict[str, Any]:
    """`state` has the joined "weights", the "workers'" copies and the "outer" momentum of `part`.

    `floats` are the rate and the momentum. A statistic becomes the mean of the workers' own.
    """
    lr, decay = floats
    after: dict[str, Any] = {"weights": {}, "workers": {}, "outer": {}}
    for name, layers in part.items():
        weight, at = described[name], ... if layers is None else np.array(layers)
        joined, copies_W = state["weights"][name][at], state["workers"][name][:, at]
        if weight.trained:
            change = _mean(joined - copies_W, weight, precision)
            momentum = decay * state["outer"][name][at] + change
            joined -= lr * (change + decay * momentum)
            after["outer"][name] = state["outer"][name].at[at].set(momentum)
        else:
            joined = copies_W.mean(0).astype(joined.dtype)
        after["weights"][name] = state["weights"][name].at[at].set(joined)
        after["workers"][name] = state["workers"][name].at[:, at].set(joined)
    return after


def _mean(x_W: jax.Array, weight: Weight, precision: str) -> jax.Array:
    """Over the workers. In bf16 each term and the mean are rounded, and the sum is in fp32 on any mesh."""
    if precision == "fp32":
        return x_W.mean(0)
    spread = STORAGE if weight.matrix else ()
    stored, shared_out = (spec(weight.axes, x_W.shape[1:], axes) for axes in (spread, (*spread, ISLAND)))
    x_W = _sent_in_bf16(x_W, PartitionSpec(ISLAND, *stored), PartitionSpec(None, *shared_out))
    return _sent_in_bf16(x_W.mean(0), shared_out, stored)


def _sent_in_bf16(x: jax.Array, source: PartitionSpec, target: PartitionSpec) -> jax.Array:
    """It travels as integers behind a barrier. Otherwise XLA may skip the rounding, or send more bits."""
    bits = jax.lax.bitcast_convert_type(x.astype(jnp.bfloat16), jnp.uint16)
    for layout in (source, target):
        bits = jax.lax.optimization_barrier(jax.lax.with_sharding_constraint(bits, layout))
    return jax.lax.bitcast_convert_type(bits, jnp.bfloat16).astype(jnp.float32)
