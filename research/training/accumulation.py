"""Sums gradients over a step's passes and replicas, and arranges what the stack can do of that itself."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from treadle.parallel.regions.pipeline import deal
from treadle.parallel.sharding import (
    RULES,
    STORAGE,
    constrain,
    on_replicas,
    send_gradient,
    sharded,
    spec,
    split_rows,
    ways,
)
from treadle.research.model.runtime.handover import Extra, handing_over
from treadle.research.model.runtime.network import Network
from treadle.research.model.weights import ROUNDED, Weight, Weights
from treadle.research.objectives.objective import Batch


def summed_gradients(
    network: Network,
    function: Callable[..., tuple[jax.Array, Any]],
    weights: Weights,
    varied: Mapping[str, Weight],
    batch: Batch,
    passes: int,
) -> tuple[Weights, Any]:
    """The sums over the batch of a value's gradient by the `varied` weights, and of some scalars.

    `function(weights, rows, their numbers)` gives the value and the scalars.
    """
    compute, described = network.compute, network.weights
    sent_as = {
        name: compute.reduce_dtype if each.role in ROUNDED else jnp.float32 for name, each in varied.items()
    }
    early = [
        name for name, each in varied.items() if compute.reduce_early and each.layers and each.role in ROUNDED
    ]

    # An interleaved pipeline needs the layers on other stages than those that store them. They move once a
    # step, and their gradients are summed in that order.
    laps = {
        name: count for name, each in described.items() if (count := compute.laps(len(each.layers or ()))) > 1
    }

    def dealt(name: str, x: jax.Array, back: bool = False) -> jax.Array:
        return deal(x, described[name].sharding.spec, laps[name], back)

    held = weights | {name: dealt(name, weights[name]) for name in laps}
    read = {
        name: dealt(name, weights[name].astype(compute.dtype))
        if described[name].role in ROUNDED
        else held[name]
        for name in laps
    }

    def one_pass(earlier: Weights | None, last: bool, *part: Any) -> tuple[Weights, Any]:
        extras = {name: Extra(earlier=(earlier or {}).get(name)) for name in [*laps, *early * last]}
        for name in early * last:
            layout = PartitionSpec(*_summed(varied[name], compute.shard_optimizer)[1:])
            extras[name].send = partial(send_gradient, layout=layout, dtype=sent_as[name])

        def value(varying: Weights) -> tuple[jax.Array, Any]:
            given = held | varying
            for (
                name
            ) in laps:  # The way back is dead code, unless something but the pipeline reads the weight.
                extras[name].dealt = (read[name], given[name])
                given[name] = dealt(name, given[name], back=True)
            with handing_over(given, extras) as handover:
                found, scalars = function(given, *part)
            return found + sum(handover.terms), scalars

        found, scalars = jax.grad(value, has_aux=True)({name: held[name] for name in varied})
        for name, each in varied.items():
            extra = extras.get(name, Extra())
            if sharded() and not (extra.send and extra.used):
                found[name] = jax.lax.with_sharding_constraint(found[name], each.sharding.spec)
            if earlier and not extra.used:
                found[name] = earlier[name] + found[name]
        return found, scalars

    zeros = {name: jnp.zeros_like(weights[name]) for name in varied}
    # The others are left free, so that XLA can sum them over the stages once, after the last pass.
    awaited = [name for name, each in varied.items() if each.layers]
    found, scalars = _accumulated(one_pass, batch, passes, zeros, sent_as, awaited, last_apart=bool(early))
    for name in (name for name in varied if name in laps):
        layout = _summed(varied[name], compute.shard_optimizer)
        # What crossed `data` in a lower precision has no more digits than that.
        x = found[name].astype(sent_as[name] if ways(["data"]) > 1 else jnp.float32)
        found[name] = deal(x, layout, laps[name], True).astype(jnp.float32)
    return found, scalars


def over_batch(function: Callable[..., Any], batch: Batch, passes: int) -> Any:
    """The sum over replicas and passes of the scalars that `function(rows, their numbers)` gives."""
    return _accumulated(lambda _, __, *part: ({}, function(*part)), batch, passes, {}, {})[1]


def _accumulated(
    function: Any,
    batch: Batch,
    passes: int,
    zeros: Weights,
    sent_as: Any,
    awaited: Sequence[str] = (),
    last_apart: bool = False,
) -> Any:
    """Sums `function(arrays so far or None, is it the last, rows, their numbers) -> (arrays, scalars)`.

    It adds to the arrays itself. `zeros` is like them, and `sent_as` gives the precision in which each
    crosses `data`. A pass waits for the `awaited` ones.
    Only with `last_apart`, which compiles `function` twice, is it told of the last pass.
    """

    def on_rows(last: bool, arrays: Any, part: Any) -> Any:
        return function(
            arrays, last, *jax.tree.map(lambda x: constrain(x, "batch", *[None] * (x.ndim - 1)), part)
        )

    def replica(own: Any) -> Any:
        count = math.gcd(passes, len(own[1]) // ways(RULES["batch"]))
        if count == 1:
            return on_rows(last_apart, None, own)
        parts = jax.tree.map(
            lambda x: constrain(split_rows(x, count), None, "batch", *[None] * (x.ndim - 1)), own
        )
        once = jax.jit(partial(on_rows, False), inline=True)  # So that finding shapes takes no second trace.

        # The scalars are summed in the loop too: stacking them costs Llama 3 8B 15 GiB before JAX 0.12.
        def add(run: Any, at: Any, total: Any) -> Any:
            # The rows wait for the pass before. Otherwise XLA may hold two passes' activations at once.
            (arrays, so_far), part = total, jax.tree.map(lambda x: x[at], parts)
            done = {name: arrays[name] for name in awaited}
            done, so_far, part = jax.lax.optimization_barrier((done, so_far, part))
            arrays, scalars = run(arrays | done, part)
            return arrays, optax.tree.add(so_far, scalars)

        scalars = jax.eval_shape(once, zeros, jax.tree.map(lambda x: x[0], parts))[1]
        total = (zeros, jax.tree.map(jnp.zeros_like, scalars))
        # XLA unrolls a loop whose trips it can count. That compiles a pass two or three times, and before
        # JAX 0.12 it allocates the saved activations of two passes together.
        first = jax.lax.optimization_barrier(jnp.zeros((), int)) if zeros else 0
        total = jax.lax.fori_loop(first, count - last_apart, partial(add, once), total)
        return add(partial(on_rows, True), count - 1, total) if last_apart else total

    rows = jnp.arange(len(next(iter(batch.values()))))
    return on_replicas(replica, (batch, rows), (sent_as, jnp.float32))


def _summed(weight: Weight, shard_optimizer: bool) -> PartitionSpec:
    """How a gradient lies once it is summed over the replicas: as the optimizer's state does."""
    return spec(weight.axes, weight.shape, (*STORAGE, *["data"] * shard_optimizer) * weight.matrix)
