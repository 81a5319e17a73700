"""Experts of a fixed capacity. Tokens travel to them and back by all-to-all over the `expert` axis."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from treadle.parallel.sharding import place, region, spec


def through_experts(
    experts: Callable[[jax.Array], jax.Array],
    x_BxTxD: jax.Array,
    choices_BxTxK: jax.Array,
    gates_BxTxK: jax.Array,
    *,
    count: int,
    group: int,
    capacity_factor: float,
) -> tuple[jax.Array, jax.Array]:
    """Each token's gated sum over its chosen experts, and which choices were dropped, [batch, position, k].

    `experts` maps [expert, batch, slot, width] to the same shape. An expert has a fixed number of slots
    for each `group` consecutive tokens, so that no layout changes which are dropped.
    """
    (batch, length, width), k = x_BxTxD.shape, choices_BxTxK.shape[-1]
    rows = place(("batch",), (batch,))[0]
    capacity = min(group, math.ceil(capacity_factor * group * k / count))
    tokens = spec(("batch", "sequence"), (batch, length // group))
    travels = "expert" in rows
    stays = tuple(axis for axis in rows if axis != "expert")
    buffers = jax.P("expert" if travels else None, stays or None, tokens[1])

    def dispatch(x: jax.Array, choices: jax.Array) -> tuple[jax.Array, jax.Array]:
        grouped = choices.reshape(-1, group * k)
        groups, slots = len(grouped), count * len(grouped) * capacity
        rank = jnp.take_along_axis(jax.nn.one_hot(grouped, count, dtype=int).cumsum(1), grouped[..., None], 2)
        slot = (grouped * groups + jnp.arange(groups)[:, None]) * capacity + rank[..., 0] - 1
        slot = jnp.where(rank[..., 0] <= capacity, slot, slots).reshape(-1)  # Out of range: dropped.
        token = jnp.full(slots, len(slot) // k).at[slot].set(jnp.arange(len(slot)) // k, mode="drop")
        sent = rows_at(x.reshape(-1, width), token).reshape(count, len(x), -1, width)
        if travels:
            sent = jax.lax.all_to_all(sent, "expert", 0, 1, tiled=True)
        return sent, jnp.where(slot < slots, slot, -1).reshape(choices.shape)

    def combine(answers: jax.Array, slot: jax.Array, gates: jax.Array) -> jax.Array:
        if travels:
            answers = jax.lax.all_to_all(answers, "expert", 1, 0, tiled=True)
        return (rows_at(answers.reshape(-1, width), slot) * gates[..., None]).sum(-2).astype(answers.dtype)

    sent, slot = region(dispatch, (tokens, tokens), (buffers, tokens))(x_BxTxD, choices_BxTxK)
    return region(combine, (buffers, tokens, tokens), tokens)(experts(sent), slot, gates_BxTxK), slot < 0


def rows_at(x: jax.Array, index: jax.Array, absent: int = 0) -> jax.Array:
    """`x[index]`, with `absent` where the index is out of range."""
    return x.at[index].get(mode="fill", fill_value=absent, wrap_negative_indices=False)
