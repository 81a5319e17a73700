"""A circular pipeline: every stage works on a different microbatch, then passes it on to the next."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from treadle.parallel.schedule import Schedule
from treadle.parallel.sharding import constrain, join_rows, region, split_rows, ways


def pipeline(
    stage: Callable[..., tuple[Any, Any]], layers: Any, threaded: Any, rows: Any, schedule: Schedule
) -> tuple[Any, Any]:
    """Passes `rows` round the stages, and gives `threaded` and `rows` as they end.

    A stage runs `stage(its layers, its part of threaded, rows, lap) -> (its part of threaded, rows)`.
    The leaves of `rows` are [batch, position, ...]. The others are [layer, ...], in the order of `deal`.
    """
    stages, slots, period = schedule.stages, schedule.slots, schedule.period
    layers, threaded = jax.tree.map(lambda x: x.reshape(stages, -1, *x.shape[1:]), (layers, threaded))

    def laid_out(x: jax.Array, *leading: str | None) -> jax.Array:
        # Attention reads positions and segments whole, on every device along `tensor`.
        position = "length" if jnp.issubdtype(x.dtype, jnp.signedinteger) else "sequence"
        return constrain(x, *leading, "batch", position, *[None] * (x.ndim - len(leading) - 2))

    def on_first(first: jax.Array, x: jax.Array, other: Any) -> jax.Array:
        return jnp.where(first.reshape(-1, *[1] * (x.ndim - 1)), x, other)

    def line_up(lane: int, x: jax.Array) -> jax.Array:
        """[slot, stage, ...]: on the first stage, a lane's microbatches that wait for their next lap."""
        x = laid_out(split_rows(laid_out(x), schedule.in_flight), None)[lane * slots : (lane + 1) * slots]
        # Real rows fill the idle ticks too, so that nothing there can overflow. Their results are unused.
        x = jnp.concatenate([x, *[x[:1]] * (period - slots)])
        return laid_out(jnp.broadcast_to(x[:, None], (period, stages, *x.shape[1:])), None, "layers")

    @jax.checkpoint
    def hand_on(now: Any, held: Any, queue: Any) -> tuple[Any, Any]:
        """What the stages hold at tick `now`, and the queue with what has just left the last of them."""
        # If lanes shared a mask, XLA would fuse their uses of it, and each would wait for the other.
        now, first = jax.lax.optimization_barrier((now, jnp.arange(stages) == 0))
        slot = (now - stages) % period

        def join(x: jax.Array, waiting: jax.Array) -> jax.Array:
            x = jnp.where(now >= stages, x, waiting[slot])
            return laid_out(jax.lax.dynamic_update_index_in_dim(waiting, x, slot, 0), None, "layers")

        held = jax.tree.map(lambda x: laid_out(_shift(laid_out(x, "layers")), "layers"), held)
        queue = jax.tree.map(join, held, queue)
        return jax.tree.map(
            lambda x, waiting: laid_out(on_first(first, waiting[now % period], x), "layers"), held, queue
        ), queue

    # The last lane starts a tick with its transfer, and a lane before it ends with its own. So each of two
    # crosses the network while the other is worked on, in the backward pass too.
    def tick(state: Any, now: jax.Array) -> tuple[Any, None]:
        threaded, (*before, last) = state
        laps = jnp.clip((now - jnp.arange(stages)) // period, 0, schedule.laps - 1)
        lanes: list[Any] = []
        for held, queue in (*before, hand_on(now, *last)):
            threaded, held = jax.vmap(stage, spmd_axis_name="stage")(layers, threaded, held, laps)
            lanes.append(hand_on(now + 1, held, queue) if len(lanes) < len(before) else (held, queue))
        return (threaded, lanes), None

    def leave(*queues: jax.Array) -> jax.Array:
        done = jnp.concatenate([queue[:slots] for queue in queues])
        done = jax.vmap(lambda x: on_first(jnp.arange(stages) == 0, x, 0).sum(0, x.dtype))(done)
        return laid_out(join_rows(laid_out(done, None)))

    queues = [jax.tree.map(partial(line_up, lane), rows) for lane in range(schedule.lanes)]
    start = [(jax.tree.map(lambda x: x[0], queue), queue) for queue in queues]
    threaded, (*before, last) = jax.lax.scan(tick, (threaded, start), jnp.arange(schedule.ticks))[0]
    queues = [queue for _, queue in (*before, hand_on(jnp.array(schedule.ticks), *last))]
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), threaded), jax.tree.map(leave, *queues)


@jax.custom_vjp
def _shift(x: jax.Array) -> jax.Array:
    """A collective-permute to the next stage. The gradient that JAX derives for a roll would take two."""
    return jnp.roll(x, 1, axis=0)


_shift.defvjp(lambda x: (_shift(x), None), lambda _, gradient: (jnp.roll(gradient, -1, axis=0),))


def pick(values: jax.Array, handle: jax.Array, at: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`handle`, and `values[at]` in its type. `handle` stands for `values` when gradients are taken.

    Thread it through a loop, and each trip adds to one layer of its gradient in place. Plain indexing would
    add a whole stack, of zeros but for that layer.
    """
    return summing_in(
        handle, jax.lax.dynamic_index_in_dim(values, at, keepdims=False).astype(handle.dtype), at
    )


@jax.custom_vjp
def summing_in(handle: jax.Array, layer: jax.Array, at: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`handle` and `layer` as they are. The layer's gradient is added to the handle's, at index `at`."""
    return handle, layer


def _adding_along(axis: int) -> Callable[..., jax.Array]:
    """Adds `more` to `total` at an index of that axis, in one kernel and in place."""

    def add(total: jax.Array, more: jax.Array, at: jax.Array) -> jax.Array:
        at = jax.lax.optimization_barrier(at)  # XLA fuses the two only if their index is one value.
        layer = jax.lax.dynamic_slice_in_dim(total, at, 1, axis, allow_negative_indices=False)
        layer += jnp.expand_dims(more, axis)
        return jax.lax.dynamic_update_slice_in_dim(total, layer, at, axis, allow_negative_indices=False)

    def for_many(size: int, batched: list[bool], *arguments: jax.Array) -> tuple[jax.Array, bool]:
        """JAX would make a gather and a scatter of these, even where all have the same index."""
        if batched == [True, True, False]:
            return _adding_along(axis + 1)(*arguments), True
        return jax.vmap(add, [0 if is_batched else None for is_batched in batched])(*arguments), True

    adding = jax.custom_batching.custom_vmap(add)
    adding.def_vmap(for_many)
    return adding


summing_in.defvjp(
    lambda handle, layer, at: ((handle, layer), at),
    lambda at, gradients: (_adding_along(0)(*gradients, at), None, None),
)


def dealt_order(length: int, stages: int, laps: int) -> np.ndarray:
    """The indices of a stack, cut into stages × laps runs that the stages take in turn, stage by stage."""
    return np.arange(length).reshape(laps, stages, -1).swapaxes(0, 1).ravel()


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def deal(x: jax.Array, layout: PartitionSpec, laps: int, back: bool = False) -> jax.Array:
    """A stack that is sharded by `layout`, put in `dealt_order` or `back`, by one all-to-all over `stage`."""
    stages = ways(["stage"])
    order = dealt_order(stages * laps, stages, laps)
    sources = np.argsort(order) if back else order
    # By stage: the runs that it sends to each other one, padded to one number, and where its own arrive.
    most = -(-laps // stages)
    sent, arrived = np.zeros((stages, stages, most), np.int32), np.zeros((stages, laps), np.int32)
    filled = np.zeros((stages, stages), int)
    for place, source in enumerate(sources):
        (sender, run), (receiver, lap) = divmod(source, laps), divmod(place, laps)
        slot = filled[sender, receiver]
        sent[sender, receiver, slot], arrived[receiver, lap] = run, sender * most + slot
        filled[sender, receiver] += 1

    def local(own: jax.Array) -> jax.Array:
        stage, runs = jax.lax.axis_index("stage"), own.reshape(laps, -1, *own.shape[1:])
        runs = jax.lax.all_to_all(runs[jnp.asarray(sent)[stage].ravel()], "stage", 0, 0, tiled=True)
        return runs[jnp.asarray(arrived)[stage]].reshape(own.shape)

    return region(local, layout, layout)(x)


deal.defvjp(
    lambda *arguments: (deal(*arguments), None),
    lambda layout, laps, back, _, gradient: (deal(gradient, layout, laps, not back),),
)
