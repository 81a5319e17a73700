"""Work on whole matrices, such as Muon's iteration, dealt out among the devices instead of repeated."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from treadle.parallel.mesh import AXES
from treadle.parallel.sharding import region, ways


def on_whole_matrices(
    function: Callable[[jax.Array], jax.Array], x: jax.Array, layout: PartitionSpec
) -> jax.Array:
    """Applies `function`, from [n, rows, columns] to the same, to a stack of matrices sharded by `layout`.

    Devices trade their slices of every matrix for a few whole ones. Those that hold copies of the same
    slices share the matrices out, where the number divides.
    """
    splits = [(axes,) if isinstance(axes, str) else axes or () for axes in layout]
    copies = [axis for axis in AXES if ways([axis]) > 1 and not any(axis in split for split in splits)]
    trades = [(axes, dimension) for axes, dimension in zip(splits[-2:], (1, 2), strict=True) if axes]

    def local(shard: jax.Array) -> jax.Array:
        count = math.prod(shard.shape[:-2])
        stack = shard.reshape(count, *shard.shape[-2:])
        stack = jnp.pad(stack, ((0, -count % ways(splits[-2] + splits[-1])), (0, 0), (0, 0)))
        for axes, dimension in trades:
            stack = jax.lax.all_to_all(stack, axes, 0, dimension, tiled=True)
        shared = []
        for axis in reversed(copies):  # Innermost first: those have the fastest links.
            if len(stack) % ways([axis]) == 0:
                stack = stack.reshape(ways([axis]), -1, *stack.shape[1:])[jax.lax.axis_index(axis)]
                shared.append(axis)
        stack = function(stack)
        for axis in reversed(shared):
            stack = jax.lax.all_gather(stack, axis, tiled=True)
        for axes, dimension in reversed(trades):
            stack = jax.lax.all_to_all(stack, axes, dimension, 0, tiled=True)
        return stack[:count].reshape(shard.shape)

    return region(local, layout, layout)(x)
