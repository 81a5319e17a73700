"""A stack's layers on the stages of a pipeline.

`layers` has an entry for each group of a pattern: its state, its layers' indices, and no cache.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from treadle.parallel.regions.pipeline import deal, dealt_order, pick, pipeline
from treadle.parallel.schedule import Schedule
from treadle.parallel.sharding import RULES, STORAGE, spec, ways
from treadle.research.model.context import Compute
from treadle.research.model.handover import Handover
from treadle.research.model.weights import MATRICES, ROUNDED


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
    variables = [jax.tree.leaves(each, is_leaf=lambda x: isinstance(x, nnx.Variable)) for each in states]
    pairs = [[_dealt(each, laps, compute, handed) for each in group] for group in variables]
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
    layout = spec(about["axes"], weight.shape, STORAGE * (about["role"] in MATRICES))
    rounded = weight.astype(compute.dtype) if about["role"] in ROUNDED else weight
    return deal(rounded, layout, laps), deal(weight, layout, laps)


def _schedule(flow: Any, compute: Compute, laps: int) -> Schedule:
    parts = math.gcd(compute.pipeline_microbatches, len(flow.x) // ways(RULES["batch"]))
    return Schedule(ways(["stage"]), laps, parts)
