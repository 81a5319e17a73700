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
    stages, period = schedule.stages, schedule.period
    layers, threaded = jax.tree.map(lambda x: x.reshape(stages, -1, *x.shape[1:]), (layers, threaded))

    def laid_out(x: jax.Array, *leading: str | None) -> jax.Array:
        return constrain(x, *leading, "batch", "sequence", *[None] * (x.ndim - len(leading) - 2))

    def on_first(x: jax.Array, other: Any) -> jax.Array:
        return jnp.where((jnp.arange(stages) == 0).reshape(-1, *[1] * (x.ndim - 1)), x, other)

    def line_up(x: jax.Array) -> jax.Array:
        """[slot, stage, ...]: on the first stage, the microbatches that wait for their next lap."""
        x = laid_out(split_rows(laid_out(x), schedule.in_flight), None)
        # Real rows fill the idle ticks too, so that nothing there can overflow. Their results are unused.
        x = jnp.concatenate([x, *[jax.lax.stop_gradient(x[:1])] * (period - len(x))])
        return laid_out(jnp.broadcast_to(x[:, None], (period, stages, *x.shape[1:])), None, "layers")

    def hand_on(now: Any, held: jax.Array, queue: jax.Array) -> tuple[jax.Array, jax.Array]:
        """What the stages hold at tick `now`, and the queue with what has just left the last of them."""
        held = laid_out(jnp.roll(laid_out(held, "layers"), 1, axis=0), "layers")  # A collective-permute.
        slot = (now - stages) % period
        queue = queue.at[slot].set(jnp.where(now >= stages, held, queue[slot]), mode="promise_in_bounds")
        return laid_out(on_first(queue[now % period], held), "layers"), laid_out(queue, None, "layers")

    # A tick starts with the transfer. So in the backward pass it comes last, beside the weights' gradients.
    def tick(state: Any, now: jax.Array) -> tuple[Any, None]:
        threaded, held, queue = state
        held, queue = zip(*map(partial(hand_on, now), held, queue), strict=True)
        laps = jnp.clip((now - jnp.arange(stages)) // period, 0, schedule.laps - 1)
        threaded, out = jax.vmap(stage, spmd_axis_name="stage")(layers, threaded, tree.unflatten(held), laps)
        return (threaded, jax.tree.leaves(out), list(queue)), None

    def leave(held: jax.Array, queue: jax.Array) -> jax.Array:
        done = hand_on(jnp.array(schedule.ticks), held, queue)[1][: schedule.in_flight]
        return laid_out(join_rows(laid_out(jax.vmap(on_first, (0, None))(done, 0).sum(1, done.dtype), None)))

    queue, tree = jax.tree.flatten(jax.tree.map(line_up, rows))
    start = (threaded, [jax.lax.stop_gradient(each[0]) for each in queue], queue)
    threaded, held, queue = jax.lax.scan(tick, start, jnp.arange(schedule.ticks))[0]
    threaded = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), threaded)
    return threaded, tree.unflatten(map(leave, held, queue))


@jax.custom_vjp
def pick(values: jax.Array, handle: jax.Array, at: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`handle`, and `values[at]` in its type. `handle` stands for `values` when gradients are taken.

    Thread it through a loop, and each trip adds to one layer of its gradient in place. Plain indexing would
    add a whole stack, of zeros but for that layer.
    """
    return handle, jax.lax.dynamic_index_in_dim(values, at, keepdims=False).astype(handle.dtype)


def _add_in_place(at: jax.Array, gradients: tuple[jax.Array, jax.Array]) -> tuple[Any, ...]:
    total, more = gradients
    layer = jax.lax.dynamic_index_in_dim(total, at, keepdims=False) + more
    return None, jax.lax.dynamic_update_index_in_dim(total, layer, at, 0), None


pick.defvjp(lambda values, handle, at: (pick(values, handle, at), at), _add_in_place)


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
