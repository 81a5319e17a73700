"""One table from the logical axes that models name to the axes of the mesh in force."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from treadle.errors import InputError, suggest

Axes = tuple[str | None, ...]

# Where each logical axis lies while it is computed on. `data` is absent: see `on_replicas`.
RULES: dict[str, tuple[str, ...]] = {
    "batch": ("fsdp", "expert"),
    "scored": ("fsdp", "expert", "stage"),  # The batch outside the pipeline, where stages would sit idle.
    "length": ("context",),  # Positions, inside attention and the MLP.
    "sequence": ("context", "tensor"),  # Positions, in the residual stream and its norms.
    "embed": (),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    "experts": ("expert",),
    "layers": ("stage",),
}
# Between uses, a matrix is also split over these, along "embed" where that divides.
STORAGE = ("fsdp", "expert", "context")
BATCH = PartitionSpec(("data", *RULES["batch"]))
ISLAND = "island"
"""A further axis, of a mesh whose replicas work in groups that never meet. No logical axis lies on it."""
_REPLICA = "replica"


def mesh_sizes() -> Mapping[str, int]:
    return jax.sharding.get_abstract_mesh().shape


def ways(mesh_axes: Sequence[str]) -> int:
    return math.prod(mesh_sizes().get(axis, 1) for axis in mesh_axes)


def place(axes: Axes, shape: Sequence[int], spread: Sequence[str] = ()) -> list[tuple[str, ...]]:
    """The mesh axes that split each dimension. Each is used once at most, and only where it divides.

    It is also split over the axes in `spread`, on any dimension that will take them.
    """
    placed: list[tuple[str, ...]] = [() for _ in shape]

    def offer(mesh_axis: str, dimension: int) -> None:
        wanted = (*placed[dimension], mesh_axis)
        free = ways([mesh_axis]) > 1 and not any(mesh_axis in mesh_axes for mesh_axes in placed)
        if free and shape[dimension] % ways(wanted) == 0:
            placed[dimension] = wanted

    for dimension, axis in enumerate(axes):
        if axis is not None and axis not in RULES:
            raise InputError(f"Unknown logical axis {axis!r}. {suggest(axis, RULES)}")
        for mesh_axis in RULES[axis] if axis else ():
            offer(mesh_axis, dimension)
    within = [dimension for dimension, axis in enumerate(axes) if axis not in ("layers", "experts")]
    for mesh_axis in spread:
        for dimension in sorted(within, key=lambda at: (axes[at] != "embed", -shape[at])):
            offer(mesh_axis, dimension)
    return placed


def spec(axes: Axes, shape: Sequence[int], spread: Sequence[str] = ()) -> PartitionSpec:
    return PartitionSpec(*(mesh_axes or None for mesh_axes in place(axes, shape, spread)))


def constrain(x: jax.Array, *axes: str | None, spread: Sequence[str] = ()) -> jax.Array:
    """`x`, laid out by a logical axis (or None) for each dimension. It never changes a value."""
    return jax.lax.with_sharding_constraint(x, spec(axes, x.shape, spread)) if sharded() else x


def relabelled(arrays: Any, like: Any) -> Any:
    """The same buffers under the shardings of `like`, which place them alike on another view of the mesh."""

    def relabel(x: jax.Array, model: Any) -> jax.Array:
        shards = [shard.data for shard in x.addressable_shards]
        return jax.make_array_from_single_device_arrays(x.shape, model.sharding, shards)

    return jax.tree.map(relabel, arrays, like)


def sharded() -> bool:
    return ways(jax.sharding.get_abstract_mesh().auto_axes) > 1


def region(function: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
    """`function`, run on each device's own shards. `inputs` and `outputs` are partition specs."""
    if not sharded():
        return function
    # cuDNN's kernels carry no varying-axis types, so the check is off. Tests compare with one device.
    return jax.shard_map(function, in_specs=inputs, out_specs=outputs, check_vma=False)


def on_replicas(function: Callable[[Any], Any], batch: Any, dtypes: Any) -> Any:
    """The sum over `data` of `function(rows)`, where each replica takes its own rows of `batch`.

    Nothing inside `function` can cross `data`, so this sum is the only traffic there, however many
    microbatches it runs. `dtypes`, a prefix of the result's tree, gives the precision of what is sent.
    """
    replicas = ways(["data"])
    if replicas == 1:
        return function(batch)

    def total(dtype: Any, part: Any) -> Any:
        # Of a mean that `send_gradient` took, this sum is a multiple, and nothing is sent again.
        return jax.tree.map(lambda x: jax.lax.psum(x.astype(dtype), _REPLICA).astype(x.dtype), part)

    def replica(rows: Any) -> Any:
        return jax.tree.map(total, dtypes, function(rows))

    rows = jax.tree.map(lambda x: x.reshape(replicas, -1, *x.shape[1:]), batch)
    return jax.vmap(replica, out_axes=None, axis_name=_REPLICA, spmd_axis_name="data")(rows)


def split_rows(x: jax.Array, parts: int) -> jax.Array:
    """[rows, ...] as [parts, rows / parts, ...]. Each device's rows are dealt out, so none moves."""
    x = x.reshape(ways(RULES["batch"]), parts, -1, *x.shape[1:])
    return jnp.swapaxes(x, 0, 1).reshape(parts, -1, *x.shape[3:])


def join_rows(x: jax.Array) -> jax.Array:
    """The inverse of `split_rows`."""
    x = x.reshape(x.shape[0], ways(RULES["batch"]), -1, *x.shape[2:])
    return jnp.swapaxes(x, 0, 1).reshape(-1, *x.shape[3:])


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def gather(
    weight: jax.Array, axes: Axes, dtype: Any, reduce_dtype: Any, ready: jax.Array | None
) -> jax.Array:
    """A stored fp32 matrix, all-gathered in `dtype`. Its gradient is reduce-scattered in `reduce_dtype`.

    A gradient has its value's type, so the result is typed `reduce_dtype`. XLA drops that cast when the
    matmul casts back. `ready` is the gathered matrix, if that is at hand.
    """
    own = constrain(weight.astype(dtype), *axes, spread=STORAGE) if ready is None else ready
    return constrain(own, *axes).astype(reduce_dtype)


def _scatter(axes: Axes, dtype: Any, reduce_dtype: Any, _: None, gradient: jax.Array) -> Any:
    return constrain(constrain(gradient, *axes), *axes, spread=STORAGE).astype(jnp.float32), None


gather.defvjp(lambda *args: (gather(*args), None), _scatter)


@partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def send_gradient(weight: jax.Array, layout: PartitionSpec, dtype: Any) -> jax.Array:
    """`weight` itself. Under `on_replicas`, its gradient is averaged over `data` at once, in `dtype`.

    So it crosses the network behind the rest of the backward pass. The mean is sharded by `layout`.
    """
    return weight


def _send(layout: PartitionSpec, dtype: Any, _: None, gradient: jax.Array) -> Any:
    total = jax.lax.with_sharding_constraint(jax.lax.psum(gradient.astype(dtype), _REPLICA), layout)
    return (total.astype(gradient.dtype) / ways(["data"]),)


send_gradient.defvjp(lambda weight, *_: (weight, None), _send)
