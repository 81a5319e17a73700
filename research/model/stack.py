"""A stack of like blocks, whose weights are stored with a leading layer axis.

It runs unrolled, scanned or as a pipeline, so one checkpoint serves all three.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from treadle.parallel.regions.pipeline import pipeline
from treadle.parallel.sharding import Axes, constrain, gather, is_matrix, ways
from treadle.research.model.context import Compute, Context, fold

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


def axes_of(variable: nnx.Variable) -> Axes:
    """A variable's logical axes: None for each dimension where it names none."""
    return tuple(variable.get_metadata().get("axes") or [None] * variable.get_value().ndim)


def for_compute(variable: nnx.Variable, compute: Compute) -> nnx.Variable:
    """A matrix, gathered from storage in the compute precision. Others stay as they are, in fp32."""
    value = variable.get_value()
    axes = axes_of(variable)[-value.ndim :]
    if isinstance(variable, nnx.Param) and is_matrix(axes) and not variable.get_metadata().get("stays"):
        return variable.replace(
            gather(value, axes, compute.dtype, compute.reduce_dtype, compute.reduce_early)
        )
    return variable


def stack(build: Callable[[nnx.Rngs], nnx.Module], count: int, rngs: nnx.Rngs) -> nnx.Module:
    """`count` blocks from `build`, as one module whose variables have a leading "layers" axis."""
    blocks = jax.vmap(lambda key: build(nnx.Rngs(key)))(jax.random.split(rngs.params(), count))
    for _, variable in nnx.to_flat_state(nnx.state(blocks, nnx.Variable)):
        named = variable.get_metadata().get("axes") or [None] * (variable.get_value().ndim - 1)
        variable.set_metadata("axes", ("layers", *named))
    return blocks


def run_stack(blocks: nnx.Module, x: jax.Array, context: Context, *, remat: str, scan: bool) -> jax.Array:
    """Passes `x` through each block in turn."""
    structure, state = nnx.split(blocks)
    compute, capture = context.compute, context.activations is not None

    def block(x: jax.Array, context: Context, layer: Any) -> tuple[jax.Array, Any, Any]:
        state, index, cache = layer
        keys = None if context.keys is None else fold(context.keys, index)
        context = replace(context, keys=keys, cache=cache)
        # Weights are gathered inside the rematerialized block, so that the backward pass need not keep them.
        module: Any = nnx.merge(structure, nnx.map_state(lambda _, each: for_compute(each, compute), state))
        return _residual(module(_residual(x), context).astype(x.dtype)), context.penalty, context.cache

    if remat != "none":
        block = jax.checkpoint(block, policy=_POLICIES[remat], prevent_cse=not scan)

    def run(layers: Any, rows: tuple[jax.Array, Context]) -> tuple[tuple[jax.Array, Context], Any]:
        x, context = rows

        def body(carry: Any, layer: Any) -> tuple[Any, Any]:
            x, penalty, cache = block(carry[0], replace(context, penalty=carry[1]), layer)
            return (x, penalty), (cache, x if capture else None)

        (x, penalty), outputs = (jax.lax.scan if scan else _unrolled)(body, (x, context.penalty), layers)
        return (x, replace(context, penalty=penalty)), outputs

    layers = (state, jnp.arange(len(jax.tree.leaves(state)[0])), context.cache)
    rows = (x, replace(context, cache=None, activations=None))
    if ways(["stage"]) > 1 and context.cache is None and not capture:
        x, after = pipeline(lambda *each: run(*each)[0], layers, rows, compute.pipeline_microbatches)
    else:
        (x, after), (context.cache, activations) = run(layers, rows)
        if context.activations is not None:
            context.activations.extend(activations)
    context.penalty = after.penalty
    return x


def _residual(x: jax.Array) -> jax.Array:
    return constrain(x, "batch", "sequence", None)


def _unrolled(body: Callable[[Any, Any], tuple[Any, Any]], carry: Any, layers: Any) -> tuple[Any, Any]:
    """`lax.scan` as a Python loop. `unstack` makes the gradient one concatenation, not a sum of pads."""
    leaves, tree = jax.tree.flatten(layers)
    outputs = []
    for layer in zip(*map(jnp.unstack, leaves), strict=True):
        carry, output = body(carry, jax.tree.unflatten(tree, layer))
        outputs.append(output)
    return carry, jax.tree.map(lambda *each: jnp.stack(each), *outputs)
