"""A GPipe schedule: every stage works on a different microbatch, then passes it on."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from treadle.parallel.sharding import constrain, join_rows, split_rows, ways


def bubble(stages: int, microbatches: int) -> float:
    """The share of the time that a stage waits for the pipeline to fill or drain."""
    return (stages - 1) / (microbatches + stages - 1)


def pipeline(stage: Callable[[Any, Any], Any], layers: Any, rows: Any, microbatches: int) -> Any:
    """Passes `rows` through `stage(its layers, rows) -> rows` on every stage in turn.

    The leaves of `layers` are [layer, ...] and those of `rows` are [batch, position, ...].
    """
    stages = ways(["stage"])
    layers = jax.tree.map(lambda x: x.reshape(stages, -1, *x.shape[1:]), layers)

    def laid_out(x: jax.Array, *leading: str | None) -> jax.Array:
        return constrain(x, *leading, "batch", "sequence", *[None] * (x.ndim - len(leading) - 2))

    def on_stage(index: int, x: jax.Array) -> jax.Array:
        return (jnp.arange(stages) == index).reshape(-1, *[1] * (x.ndim - 1))

    def enter(held: jax.Array, new: jax.Array) -> jax.Array:
        shifted = jnp.roll(laid_out(held, "layers"), 1, axis=0)  # A collective-permute to the next stage.
        return laid_out(jnp.where(on_stage(0, held), new, shifted), "layers")

    def tick(held: Any, new: Any) -> tuple[Any, Any]:
        held = jax.vmap(stage, spmd_axis_name="stage")(layers, jax.tree.map(enter, held, new))
        return held, held

    def feed(x: jax.Array) -> jax.Array:
        # Real rows fill the idle ticks too, so that nothing there can overflow. Their results are unused.
        x = laid_out(split_rows(laid_out(x), microbatches), None)
        return jnp.concatenate([x, *[x[:1]] * (stages - 1)])

    def leave(x: jax.Array) -> jax.Array:
        x = laid_out(x[stages - 1 :], None, "layers")
        last = jnp.where(on_stage(stages - 1, x[0]), x, 0).sum(1, dtype=x.dtype)
        return laid_out(join_rows(laid_out(last, None)))

    fed = jax.tree.map(feed, rows)
    start = jax.tree.map(lambda x: jnp.broadcast_to(x[0], (stages, *x.shape[1:])), jax.lax.stop_gradient(fed))
    return jax.tree.map(leave, jax.lax.scan(tick, start, fed)[1])
