"""A stack of blocks. Layers with the same options form a group, stored with a leading layer axis.

It runs unrolled, scanned or as a pipeline, so one checkpoint serves all three.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from treadle.errors import InputError
from treadle.parallel.compiled.parts import part
from treadle.parallel.regions.pipeline import deal, dealt_order, pick, pipeline, summing_in
from treadle.parallel.schedule import Schedule
from treadle.parallel.sharding import RULES, STORAGE, constrain, spec, ways
from treadle.research.model.context import Compute, Context, Ledger, fold
from treadle.research.model.options import Group, ModelOptions
from treadle.research.model.runtime import watch
from treadle.research.model.runtime.binding import Bound, having, variables
from treadle.research.model.runtime.handover import Extra, Handover, Readied, handover
from treadle.research.model.weights import MATRICES, ROUNDED

_SAVED = ("matmul", "attention", "mlp")
_POLICIES = {
    "light": jax.checkpoint_policies.save_only_these_names(*_SAVED),
    "mlp": jax.checkpoint_policies.save_only_these_names("matmul", "attention"),
    "full": jax.checkpoint_policies.nothing_saveable,
    "offload": jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=_SAVED,
        offload_src="device",
        offload_dst="pinned_host",
    ),
}


class _Flow(NamedTuple):
    """What a layer hands to the next. Every leaf is [batch, position, ...]."""

    x: jax.Array
    carry: dict[str, jax.Array]
    sums: dict[str, jax.Array] | None


def stack(build: Callable[..., nnx.Module], config: ModelOptions, rngs: nnx.Rngs) -> nnx.Module:
    """Blocks from `build(options, rngs, index)`. Several groups are named after their first layers.

    A layer's key depends on its index alone, so no pattern changes what its weights start as.
    """
    keys, modules = jax.random.split(rngs.params(), config.layers), {}
    for options, layers in config.groups:
        indices = np.array(layers)
        blocks = jax.vmap(lambda key, index: build(options, nnx.Rngs(key), index))(keys[indices], indices)  # noqa: B023
        for name, variable in variables(blocks).items():
            named = variable.get_metadata().get("axes") or [None] * (variable.get_value().ndim - 1)
            variable.set_metadata("axes", ("layers", *named))
            variable.set_metadata("in_stack", (layers, name))
        modules[str(layers[0])] = blocks
    return nnx.Dict(modules) if len(modules) > 1 else blocks


def stack_cache(blocks: nnx.Module, config: ModelOptions, *sizes: Any) -> list[list[Any]]:
    """For each group, its modules' `new_cache(*sizes)` in each of its layers."""

    def of_layer(structure: Any, state: Any) -> list[Any]:
        return [module.new_cache(*sizes) for module in having("new_cache", nnx.merge(structure, state))]

    return [
        for_layers(partial(of_layer, structure), state, len(group.layers), config.scan)
        for group, structure, state in _split(blocks, config)
    ]


@part("layers")
def run_stack(
    blocks: nnx.Module, config: ModelOptions, x: jax.Array, context: Context, cache: Any = None
) -> tuple[jax.Array, Any]:
    """Passes `x` through each block in turn. A `cache` from `stack_cache` comes back updated."""
    groups, ledger = _split(blocks, config), context.ledger
    flow = _Flow(x, _new_carry(groups, x) | context.carry, ledger.sums if ledger else None)
    given = (context.by_row, ledger.next_keys() if ledger else None)
    pipelined = ways(["stage"]) > 1 and context.activations is None
    handed = handover() if ledger else Handover()
    caches, left = [], iter(cache or [None] * len(groups))
    # The pattern's groups take turns in one loop. A layer of the prefix or the tail is a loop of one trip.
    for _, together in itertools.groupby(groups, lambda entry: entry[0].layers.stop):
        turns = list(together)
        plain = [_block(structure, context) for _, structure, _ in turns]
        remats = [group.options.remat for group, *_ in turns]
        steps = [
            _rematerialized(remat, config.scan, block) for remat, block in zip(remats, plain, strict=True)
        ]
        layers = [(state, jnp.array(group.layers), next(left)) for group, _, state in turns]
        if cache is not None:
            flow, new_caches = through_cache(steps, config.scan, layers, flow, given)
            caches += new_caches
            continue
        repeats = len(turns[0][0].layers)
        loop = partial(_loop, steps, config.scan, context.activations is not None)
        if pipelined and context.compute.laps(repeats) > 1:
            # With no rematerialization at all, each tick would keep a copy of its layers' weights.
            wraps = [
                partial(_rematerialized, "light" if remat == "none" else remat, True) for remat in remats
            ]
            scan = jax.lax.scan if config.scan else _unrolled
            flow = interleaved(plain, wraps, scan, layers, flow, given, context.compute, handed)
        elif pipelined and repeats % ways(["stage"]) == 0:
            flow = staged(partial(loop, Handover()), layers, flow, given, context.compute)
        else:
            flow, outputs = loop(handed, layers, flow, given)
            if context.activations is not None:
                context.activations.extend(output[repeat] for repeat in range(repeats) for output in outputs)
    context.carry.update(flow.carry)
    if ledger and flow.sums:
        ledger.sums = flow.sums
    return flow.x, caches


def _split(blocks: Any, config: ModelOptions) -> list[tuple[Group, Any, Any]]:
    groups = config.groups
    modules = [blocks[str(group.layers[0])] for group in groups] if len(groups) > 1 else [blocks]
    return [(group, *nnx.split(module)) for group, module in zip(groups, modules, strict=True)]  # type: ignore[misc]


def _new_carry(groups: list[tuple[Group, Any, Any]], x: jax.Array) -> dict[str, jax.Array]:
    """What the blocks declare. Of two that declare one name, the earlier gives its first value."""
    carry: dict[str, jax.Array] = {}
    for _, structure, state in groups:
        for module in having(
            "new_carry", nnx.merge(structure, jax.tree.map(lambda stacked: stacked[0], state))
        ):
            carry = module.new_carry(x) | carry
    for name, value in carry.items():
        if jnp.shape(value)[:2] != x.shape[:2]:
            raise InputError(
                f"new_carry gives {name!r} the shape {jnp.shape(value)}. Give each token a value of its own, "
                f"so that it starts {x.shape[:2]}: batch and position."
            )
    return carry


def _block(structure: Any, outer: Context) -> Callable[..., tuple[_Flow, Any]]:
    """Beside the flow, it gives the layer's new cache or, without one, the activations that it appended."""

    def block(flow: _Flow, given: Any, layer: Any) -> tuple[_Flow, Any]:
        (by_row, keys), (state, index, cache) = given, layer
        # Weights are gathered inside the rematerialized block, so that the backward pass need not keep them.
        bound = Bound(structure, state, outer.compute)
        stateful = [] if cache is None else having("new_cache", bound.module)
        context = replace(
            outer,
            **by_row,
            layer=index,
            carry=dict(flow.carry),
            activations=None if outer.activations is None or outer.outputs_only else [],
            cache=None if cache is None else dict(zip(stateful, cache, strict=True)),
            ledger=flow.sums and Ledger(fold(keys, index), flow.sums),  # type: ignore[arg-type]
        )
        x = _residual(bound.as_layer(_residual(flow.x), context).astype(flow.x.dtype))
        watch.output(context, x)
        kept = (
            context.activations if context.cache is None else [context.cache[module] for module in stateful]
        )
        return _Flow(x, context.carry, context.ledger.sums if context.ledger else None), kept

    return block


def _rematerialized(remat: str, in_loop: bool, block: Callable[..., Any]) -> Callable[..., Any]:
    return (
        block if remat == "none" else jax.checkpoint(block, policy=_POLICIES[remat], prevent_cse=not in_loop)
    )


def _loop(
    blocks: list[Any], scan: bool, capture: bool, handed: Handover, layers: Any, flow: _Flow, given: Any
) -> Any:
    """Where the step asks for it, the backward pass completes each layer's gradient, and sends it at once."""
    leaves, tree = jax.tree.flatten(layers)
    extras = [handed.extra(leaf) for leaf in leaves]

    def repeat(flow: _Flow, stored: Sequence[Any], ready: Sequence[Any]) -> tuple[_Flow, Any]:
        own = [x if value is None else Readied(x, value) for x, value in zip(stored, ready, strict=True)]
        outputs = []
        for block, layer in zip(blocks, jax.tree.unflatten(tree, own), strict=True):
            flow, appended = block(flow, given, layer)
            outputs += [*(appended or ()), flow.x] if capture else []
        return flow, outputs

    earlier = [extra.take_earlier() if extra.send else None for extra in extras]
    flow, outputs, terms = (_scanned if scan else _in_turn)(repeat, flow, leaves, earlier, extras)
    handed.terms += [term.sum() for term in terms]
    return flow, outputs


def _sending(
    extras: list[Extra], stored: Sequence[Any], earlier: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """One layer's weights, whose gradients are sent, and the terms that first add the earlier passes'."""
    own = [extra.send(x) if extra.send else x for extra, x in zip(extras, stored, strict=True)]
    return own, [(sums * x).sum() for sums, x in zip(earlier, own, strict=True) if sums is not None]


def _scanned(repeat: Any, flow: _Flow, leaves: list[Any], earlier: Any, extras: list[Extra]) -> Any:
    """Where it may, the backward pass adds to the earlier passes' gradients in place."""
    totals = {at: extra.take_earlier() for at, extra in enumerate(extras) if extra.sums_in_place}

    def trip(carried: Any, sliced: Any) -> tuple[Any, Any]:
        (flow, handles), (number, stored, so_far, ready) = carried, sliced
        (own, terms), handles = _sending(extras, stored, so_far), dict(handles)
        for at in handles:
            handles[at], own[at] = summing_in(handles[at], own[at], number)
        flow, outputs = repeat(flow, own, ready)
        return (flow, handles), (outputs, terms)

    values = [jax.lax.stop_gradient(leaf) if at in totals else leaf for at, leaf in enumerate(leaves)]
    sliced = (jnp.arange(len(leaves[0])), values, earlier, [extra.ready_stack for extra in extras])
    (flow, handles), (outputs, terms) = jax.lax.scan(trip, (flow, {at: leaves[at] for at in totals}), sliced)
    return flow, outputs, terms + [totals[at] * handle for at, handle in handles.items()]


def _in_turn(repeat: Any, flow: _Flow, leaves: list[Any], earlier: Any, extras: list[Extra]) -> Any:
    """A layer's gradient is sent during the backward pass of the one before. XLA would leave all to last."""
    layers = [list(layer) for layer in zip(*map(jnp.unstack, leaves), strict=True)]
    sent, outputs, terms = [at for at, extra in enumerate(extras) if extra.send], [], []
    for number, stored in enumerate(layers):
        if sent and number + 1 < len(layers):
            following = layers[number + 1]
            x, tied = _gradients_together((flow.x, {at: following[at] for at in sent}))
            flow, layers[number + 1] = flow._replace(x=x), [tied.get(*pair) for pair in enumerate(following)]
        own, own_terms = _sending(extras, stored, _layer(earlier, number))
        flow, appended = repeat(
            flow, own, [extra.ready_layers and extra.ready_layers[number] for extra in extras]
        )
        outputs.append(appended)
        terms += own_terms
    return flow, jax.tree.map(lambda *of_layers: jnp.stack(of_layers), *outputs), terms


@jax.custom_vjp
def _gradients_together(arrays: Any) -> Any:
    """`arrays` as they are. The backward pass goes on only once it has the gradients of all."""
    return arrays


_gradients_together.defvjp(
    lambda arrays: (arrays, None), lambda _, given: (jax.lax.optimization_barrier(given),)
)


def _residual(x: jax.Array) -> jax.Array:
    return constrain(x, "batch", "sequence", None)


def _unrolled(body: Callable[[Any, Any], tuple[Any, Any]], carry: Any, layers: Any) -> tuple[Any, Any]:
    """`lax.scan` as a Python loop. `unstack` makes the gradient one concatenation, not a sum of pads."""
    leaves, tree = jax.tree.flatten(layers)
    outputs = []
    for layer in zip(*map(jnp.unstack, leaves), strict=True):
        carry, output = body(carry, jax.tree.unflatten(tree, layer))
        outputs.append(output)
    return carry, jax.tree.map(lambda *layers_out: jnp.stack(layers_out), *outputs)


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


def staged(loop: Callable[..., Any], layers: Any, flow: Any, given: Any, compute: Compute) -> Any:
    """The flow after `loop(layers, flow, given)`, with each stage running the layers that it stores."""

    def stage(own: Any, _: None, rows: Any, lap: jax.Array) -> Any:
        return None, (loop(own, *rows)[0], rows[1])

    return pipeline(stage, layers, None, (flow, given), _schedule(flow, compute, 1))[1][0]


def interleaved(
    blocks: list[Any],
    wraps: list[Any],
    scan: Callable[..., Any],
    layers: Any,
    flow: Any,
    given: Any,
    compute: Compute,
    handed: Handover,
) -> Any:
    """The flow after all layers, where the stages take runs of them in turn.

    Each group has a `block(flow, given, layer)`, and a wrap that rematerializes a function as it should be.
    """
    states, stages, repeats = [state for state, *_ in layers], ways(["stage"]), len(layers[0][1])
    laps = compute.laps(repeats)
    run = repeats // stages // laps
    indices = [index[dealt_order(repeats, stages, laps)] for _, index, _ in layers]
    trees = [jax.tree.structure(state) for state in states]
    variables = [jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, nnx.Variable)) for state in states]
    pairs = [[_dealt(variable, laps, compute, handed) for variable in group] for group in variables]
    values, handles = ([[pair[side] for pair in group] for group in pairs] for side in (0, 1))

    # A layer's weights are picked inside what is rematerialized, so that no tick keeps a copy of them.
    def layer(group: int, flow: Any, given: Any, values: Any, handles: Any, index: Any, at: Any) -> Any:
        picked = [pick(*pair, at) for pair in zip(values, handles, strict=True)]
        state = jax.tree.unflatten(trees[group], [weight for _, weight in picked])
        return blocks[group](flow, given, (state, index[at], None))[0], [handle for handle, _ in picked]

    steps = [wrap(partial(layer, group)) for group, wrap in enumerate(wraps)]

    def stage(own: Any, handles: Any, rows: Any, lap: jax.Array) -> Any:
        def repeat(state: Any, at: jax.Array) -> Any:
            flow, handles = state[0], list(state[1])
            for group, (step, values, index) in enumerate(zip(steps, *own, strict=True)):
                flow, handles[group] = step(flow, rows[1], values, handles[group], index, lap * run + at)
            return (flow, handles), None

        flow, handles = scan(repeat, (rows[0], handles), jnp.arange(run))[0]
        return handles, (flow, rows[1])

    fixed = (jax.lax.stop_gradient(values), indices)
    handles, (flow, _) = pipeline(stage, fixed, handles, (flow, given), _schedule(flow, compute, laps))
    for weight, handle in zip(jax.tree.leaves(states), jax.tree.leaves(handles), strict=True):
        if (earlier := handed.extra(weight).take_earlier()) is not None:
            handed.terms.append((earlier * handle).sum())  # The backward pass starts from it, in place.
    return flow


def _dealt(variable: nnx.Variable, laps: int, compute: Compute, handed: Handover) -> tuple[Any, Any]:
    """What the stages read of a weight, and what takes its gradient. The step deals its own model's once."""
    weight, about = jax.tree.leaves(variable)[0], variable.get_metadata()
    if dealt := handed.extra(weight).dealt:
        return dealt
    layout = spec(about["axes"], weight.shape, STORAGE if about["role"] in MATRICES else ())
    rounded = weight.astype(compute.dtype) if about["role"] in ROUNDED else weight
    return deal(rounded, layout, laps), deal(weight, layout, laps)


def _schedule(flow: Any, compute: Compute, laps: int) -> Schedule:
    parts = math.gcd(compute.pipeline_microbatches, len(flow.x) // ways(RULES["batch"]))
    return Schedule(ways(["stage"]), laps, parts)
