"""Sums gradients over a step's passes and replicas, and lets the stack overlap that with its own work."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from treadle.parallel.compiled.parts import part as named_part
from treadle.parallel.regions.pipeline import deal
from treadle.parallel.sharding import (
    RULES,
    STORAGE,
    constrain,
    gather,
    on_replicas,
    send_gradient,
    sharded,
    spec,
    split_rows,
    ways,
)
from treadle.research.model.context import Compute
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
        name: compute.reduce_dtype if weight.role in ROUNDED else jnp.float32
        for name, weight in varied.items()
    }
    # These leave for the other replicas layer by layer, during the last backward pass.
    sent_early = [
        name
        for name, weight in varied.items()
        if compute.reduce_early and weight.layers and weight.role in ROUNDED
    ]

    # An interleaved pipeline needs the layers on other stages than those that store them. They are permuted
    # once a step, and their gradients are summed in that order.
    laps = {name: compute.laps(len(weight.layers or ())) for name, weight in described.items()}
    interleaved = [name for name in laps if laps[name] > 1]

    def permuted(name: str, x: jax.Array, back: bool = False) -> jax.Array:
        return deal(x, described[name].sharding.spec, laps[name], back)

    masters = weights | {name: permuted(name, weights[name]) for name in interleaved}
    for_stages = {
        name: permuted(name, weights[name].astype(compute.dtype))
        if described[name].role in ROUNDED
        else masters[name]
        for name in interleaved
    }

    stacked = [name for name, weight in described.items() if weight.layers]
    asked = {name: _for_stack(weights[name], described[name], compute) for name in stacked}

    def one_pass(earlier: Weights | None, last: bool, *part: Any) -> tuple[Weights, Any]:
        sent_now = sent_early if last else []
        extras = {name: replace(asked[name], earlier=(earlier or {}).get(name)) for name in stacked}
        for name in sent_now:
            layout = PartitionSpec(*_summed(varied[name], compute.shard_optimizer)[1:])
            extras[name].send = partial(send_gradient, layout=layout, dtype=sent_as[name])

        def value(varying: Weights) -> tuple[jax.Array, Any]:
            given = masters | varying
            for name in interleaved:
                extras[name].dealt = (for_stages[name], given[name])
                # This is dead code, unless something but the pipeline reads the weight.
                given[name] = permuted(name, given[name], back=True)
            with handing_over(given, extras) as handover:
                total, scalars = function(given, *part)
            return total + sum(handover.terms), scalars

        gradients, scalars = jax.grad(value, has_aux=True)({name: masters[name] for name in varied})
        for name, weight in varied.items():
            extra = extras.get(name, Extra())
            if sharded() and not (extra.send and extra.used):
                gradients[name] = jax.lax.with_sharding_constraint(gradients[name], weight.sharding.spec)
            if earlier and not extra.used:
                with named_part("gradients"):
                    gradients[name] = earlier[name] + gradients[name]
        return gradients, scalars

    with named_part("gradients"):
        zeros = {name: jnp.zeros_like(weights[name]) for name in varied}
    # The others are left free, so that XLA can sum them over the stages once, after the last pass.
    awaited = [name for name in stacked if name in varied]
    gradients, scalars = _accumulated(
        one_pass, batch, passes, zeros, sent_as, awaited, last_apart=bool(sent_early)
    )
    for name in varied:
        if name in interleaved:
            layout = _summed(varied[name], compute.shard_optimizer)
            # What crossed `data` in a lower precision has no more digits than that.
            x = gradients[name].astype(sent_as[name] if ways(["data"]) > 1 else jnp.float32)
            gradients[name] = deal(x, layout, laps[name], back=True).astype(jnp.float32)
    return gradients, scalars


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

    `function` adds to the arrays itself. `zeros` has their shapes, and `sent_as` the precision in which each
    crosses `data`. A pass starts once the `awaited` arrays of the pass before are ready. `last_apart`
    compiles the last pass apart from the loop. Without it, `function` is never told that a pass is the last.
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
        total = jax.lax.fori_loop(first, count - 1 if last_apart else count, partial(add, once), total)
        return add(partial(on_rows, True), count - 1, total) if last_apart else total

    rows = jnp.arange(len(next(iter(batch.values()))))
    return on_replicas(replica, (batch, rows), (sent_as, jnp.float32))


def _for_stack(stored: jax.Array, weight: Weight, compute: Compute) -> Extra:
    """What can be done for a stacked weight once a step. What the stack does not read is dead code."""
    if ways(["stage"]) > 1:
        return Extra()
    is_split = weight.sharding.spec != spec(weight.axes, weight.shape)
    # A gradient that is reduce-scattered needs a buffer of its own, or XLA would not overlap that.
    extra = Extra(in_place=not is_split)
    if weight.role not in ROUNDED or not weight.parameter:
        return extra
    if is_split and compute.keep_gathered:
        whole = partial(gather, dtype=compute.dtype, reduce_dtype=compute.dtype, ready=None)
        extra.ready_layers = [whole(layer, weight.axes[1:]) for layer in jnp.unstack(stored)]
        extra.ready_stack = whole(stored, weight.axes)
    elif not is_split and weight.trained and stored.dtype != compute.dtype:
        extra.ready_layers = jnp.unstack(stored.astype(compute.dtype))
    return extra


def _summed(weight: Weight, shard_optimizer: bool) -> PartitionSpec:
    """How a gradient lies once it is summed over the replicas: as the optimizer's state does."""
    spread = (*STORAGE, "data") if shard_optimizer else STORAGE
    return spec(weight.axes, weight.shape, spread if weight.matrix else ())
