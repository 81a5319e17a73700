"""Sends tokens to their experts and back, with a fixed capacity or dropless. N tokens, K choices, D width."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from treadle.parallel.compiled.hlo import UNEVEN
from treadle.parallel.sharding import place, region, spec, ways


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


Apply = Callable[..., jax.Array]
"""(weights with a leading axis of blocks, [block, 1, token, D], their gates [..., 1]) -> the gated outputs.

A grouped one takes (all the weights, [1, 1, token, D], their gates, how many tokens each expert has).
"""
Local = Callable[[Any, jax.Array, jax.Array, jax.Array], jax.Array]
"""On one device: (weights, x [N, D], gates [N, K], choices [N, K]) -> [N, D]. A choice may be too large."""

SLACK = 1.125  # The first trip's room, as a multiple of an even load.
LATER_TRIP = 0.25  # Each later trip's.
SMALLEST_TRIP = 32
COPY_ROWS = 64  # Copying an expert's weights for a block costs about as much as this many of its rows.
GROUPED_ROWS = 128  # A grouped matmul takes a multiple of this.
MOST_COPIES = 9  # Of a device's experts, which bounds the memory.


def dropless(
    apply: Apply,
    weights: Any,
    x_BxTxD: jax.Array,
    choices_BxTxK: jax.Array,
    gates_BxTxK: jax.Array,
    grouped: bool = False,
) -> jax.Array:
    """Each token's gated sum over its chosen experts. The leaves of `weights` are [expert, ...]."""
    tokens, experts = spec(("batch", "sequence"), x_BxTxD.shape[:2]), spec(("experts",), [_count(weights)])

    def local(weights: Any, x: jax.Array, choices: jax.Array, gates: jax.Array) -> jax.Array:
        flat = [array.reshape(-1, array.shape[-1]) for array in (x, gates, choices)]
        run: Local = partial(_in_groups if grouped else _in_blocks, apply)
        return (partial(_travel, run) if experts[0] else run)(weights, *flat).reshape(x.shape)

    return region(local, (experts, tokens, tokens, tokens), tokens)(
        weights, x_BxTxD, choices_BxTxK, gates_BxTxK
    )


def _in_groups(
    apply: Apply, weights: Any, x_NxD: jax.Array, gates_NxK: jax.Array, choices_NxK: jax.Array
) -> jax.Array:
    count, choices = _count(weights), choices_NxK.ravel()
    total = -(-len(choices) // GROUPED_ROWS) * GROUPED_ROWS
    rank, loads = _queue(choices, count)
    starts = jnp.cumsum(loads) - loads
    seats = _Seats(jnp.where(choices < count, starts[choices] + rank, total), total, choices_NxK.shape)
    # The last expert takes the empty seats too, since the kernel would leave their rows unwritten.
    # Rematerialization keeps these rows, where they could be had again only from the other devices.
    rows = checkpoint_name(seats.take(x_NxD), "matmul") if ways(["expert"]) > 1 else seats.take(x_NxD)
    seated = (array[None, None] for array in (rows, seats.take_own(gates_NxK)))
    return seats.give_back(apply(weights, *seated, jnp.diff(starts, append=total))[0, 0])


def _in_blocks(
    apply: Apply, weights: Any, x_NxD: jax.Array, gates_NxK: jax.Array, choices_NxK: jax.Array
) -> jax.Array:
    count, choices = _count(weights), choices_NxK.ravel()
    size, blocks = block_shape(len(choices), count)
    rank, loads = _queue(choices, count)
    ends = jnp.cumsum(-(-loads // size))
    starts = jnp.pad(ends, (1, 0)) * size
    seats = _Seats(
        jnp.where(choices < count, starts[choices] + rank, blocks * size), blocks * size, choices_NxK.shape
    )
    owners = jnp.minimum((jnp.arange(blocks)[:, None] >= ends).sum(1), count - 1)
    copies = jax.tree.map(lambda weight: _copies(weight, owners, count), weights)
    seated = (rows.reshape(blocks, 1, size, -1) for rows in (seats.take(x_NxD), seats.take_own(gates_NxK)))
    return seats.give_back(apply(copies, *seated).reshape(blocks * size, -1))


def block_shape(rows: int, experts: int) -> tuple[int, int]:
    """The size and number of blocks that hold `rows` at any skew, for the least work."""
    sizes = (rows, *(1 << power for power in range(rows.bit_length())))
    shapes = [(size, min(rows, (rows + experts * (size - 1)) // size)) for size in sizes]
    allowed = (shape for shape in shapes if shape[1] <= MOST_COPIES * experts)
    return min(allowed, key=lambda option: (option[0] + COPY_ROWS) * option[1])


def _travel(
    run: Local, weights: Any, x_NxD: jax.Array, gates_NxK: jax.Array, choices_NxK: jax.Array
) -> jax.Array:
    devices, rows = ways(["expert"]), choices_NxK.size
    room, later = (
        min(rows, max(SMALLEST_TRIP, math.ceil(share * rows / devices))) for share in (SLACK, LATER_TRIP)
    )
    rank, loads = _queue(choices_NxK.ravel() // _count(weights), devices)
    values = (weights, x_NxD, gates_NxK)
    if room == rows:
        return _trip(run, room, values, choices_NxK, rank)
    trips = -(-jnp.maximum(jax.lax.pmax(loads.max(), "expert") - room, 0) // later)
    rest, values = _later_trips(run, later, values, choices_NxK, rank - room, trips)
    return _trip(run, room, values, choices_NxK, rank) + rest


def _trip(run: Local, room: int, values: Any, choices_NxK: jax.Array, rank: jax.Array) -> jax.Array:
    """Sends each device the choices whose `rank` in its queue is in range(room), and sums what returns."""
    weights, x_NxD, gates_NxK = values
    count, total = _count(weights), ways(["expert"]) * room
    device, expert = jnp.divmod(choices_NxK.ravel(), count)
    seats = _Seats(
        jnp.where((rank >= 0) & (rank < room), device * room + rank, total), total, choices_NxK.shape
    )
    trade = partial(jax.lax.all_to_all, axis_name="expert", split_axis=0, concat_axis=0, tiled=True)
    # Gates travel too, so that the backward pass needs nothing of what returns.
    sent = seats.take(x_NxD), seats.take_own(gates_NxK), rows_at(expert, seats.choice, count)[:, None]
    return seats.give_back(trade(run(weights, *map(trade, sent))))


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _later_trips(
    run: Local, room: int, values: Any, choices: jax.Array, rank: jax.Array, trips: jax.Array
) -> tuple[jax.Array, Any]:
    """Their sum, and `values` for the first trip, to whose gradient the backward pass adds theirs in place.

    JAX cannot differentiate a loop of unknown length, so the backward pass takes each trip again.
    """
    nothing = jnp.zeros_like(values[1])
    return _summed(lambda at: _trip(run, room, values, choices, rank - at * room), trips, nothing), values


def _later_trips_backward(run: Local, room: int, saved: Any, gradients: Any) -> tuple[Any, ...]:
    (values, choices, rank, trips), (gradient, of_first_trip) = saved, gradients

    def back(at: jax.Array) -> Any:
        return jax.vjp(lambda values: _trip(run, room, values, choices, rank - at * room), values)[1](
            gradient
        )[0]

    return _summed(back, trips, of_first_trip), None, None, None


_later_trips.defvjp(lambda *given: (_later_trips(*given), given[2:]), _later_trips_backward)


def _summed(term: Callable[[jax.Array], Any], trips: jax.Array, start: Any) -> Any:
    with jax.named_scope(UNEVEN):
        return jax.lax.fori_loop(0, trips, lambda at, total: jax.tree.map(jnp.add, total, term(at)), start)


class _Seats:
    """Each choice's `seat` among `total`, or `total` for none. Rows move by gathers alone, gradients too."""

    def __init__(self, seat: jax.Array, total: int, shape_NxK: tuple[int, ...]):
        self._seat_NxK = seat.reshape(shape_NxK)
        self.choice = jnp.full(total, len(seat)).at[seat].set(jnp.arange(len(seat)), mode="drop")
        self._token = self.choice[:, None] // shape_NxK[1]

    def take(self, x_NxD: jax.Array) -> jax.Array:
        """The token in each seat, or zeros."""
        return _move(x_NxD, self._token, self._seat_NxK)

    def take_own(self, x_NxK: jax.Array) -> jax.Array:
        """The number of the choice in each seat, [seat, 1]."""
        return _move(x_NxK.reshape(-1, 1), self.choice[:, None], self._seat_NxK.reshape(-1, 1))

    def give_back(self, seated: jax.Array) -> jax.Array:
        """The sum over each token's seats, [N, D]."""
        return _move(seated, self._seat_NxK, self._token)


@jax.custom_vjp
def _move(x: jax.Array, sources: jax.Array, targets: jax.Array) -> jax.Array:
    """The sum of `x`'s rows at each row of `sources`. `targets` lists the same pairs from `x`'s side."""
    # Without the barrier, XLA may work the indices out again for every number that it moves.
    return rows_at(x, jax.lax.optimization_barrier(sources)).sum(1)


_move.defvjp(
    lambda x, *pairs: (_move(x, *pairs), pairs), lambda pairs, g: (_move(g, *pairs[::-1]), None, None)
)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _copies(weight: jax.Array, owners: jax.Array, count: int) -> jax.Array:
    """`weight[owners]`, whose gradient is summed in fp32."""
    return weight.at[owners].get(mode="promise_in_bounds", indices_are_sorted=True)


def _copies_backward(count: int, owners: jax.Array, gradient: jax.Array) -> tuple[jax.Array, None]:
    sums = jax.ops.segment_sum(gradient.astype(jnp.float32), owners, count, indices_are_sorted=True)
    return sums.astype(gradient.dtype), None


_copies.defvjp(lambda *given: (_copies(*given), given[1]), _copies_backward)


def _queue(keys: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """How many equal keys come before each, and how many there are of each below `count`.

    This is a counting sort. XLA's own compiles to other kernels for `plan` than beside a real GPU.
    """
    hits = jax.nn.one_hot(keys, count, dtype=jnp.int32)
    return (hits.cumsum(0) * hits).sum(1) - 1, hits.sum(0)


def _count(weights: Any) -> int:
    return len(jax.tree.leaves(weights)[0])
