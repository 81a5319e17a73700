"""Causal attention on each device's own rows and heads, balanced over the `context` axis."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from treadle.parallel.sharding import region, spec, ways

# kernel(q_BxTxHxK, k_BxSxGxK, v_BxSxGxK, mask_Bx1xTxS or None, causal) -> out_BxTxHxK
Kernel = Callable[[jax.Array, jax.Array, jax.Array, jax.Array | None, bool], jax.Array]


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None, window: int | None, kernel: Kernel
) -> jax.Array:
    """Attention to the last `window` positions of the same segment. `segments` is [batch, position]."""
    length = q.shape[1]
    split = ways(["context"]) > 1 and length % (2 * ways(["context"])) == 0
    window = window if window and window < length else None
    heads = spec(("batch", "length" if split else None, "heads", None), k.shape)
    local = partial(_balanced if split else _prefix, window=window, kernel=kernel)
    return region(local, (heads, heads, heads, PartitionSpec(heads[0])), heads)(q, k, v, segments)


def _prefix(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segments: jax.Array | None,
    *,
    window: int | None,
    kernel: Kernel,
    start: int = 0,
) -> jax.Array:
    """Attention from queries at positions `start` onward. Later keys cost nothing: they are cut off."""
    end = start + q.shape[1]
    mask = None
    if start or window or segments is not None:
        distance = jnp.arange(start, end)[:, None] - jnp.arange(end)
        mask = ((distance >= 0) & (distance < (window or end)))[None, None]
        if segments is not None:
            mask &= segments[:, None, start:end, None] == segments[:, None, None, :end]
    return kernel(q, k[:, :end], v[:, :end], mask, start == 0)


def _balanced(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segments: jax.Array | None,
    *,
    window: int | None,
    kernel: Kernel,
) -> jax.Array:
    """Keys and values are gathered, and each device trades half its queries with its mirror image.

    Of 2n chunks, device i then holds chunks 2i and 2n - 1 - 2i, so all do the same causal work. Outside
    this function the sequence stays in its natural order.
    """
    size, half = ways(["context"]), q.shape[1] // 2
    trade = partial(jax.lax.ppermute, axis_name="context", perm=[(i, size - 1 - i) for i in range(size)])
    k, v = (jax.lax.all_gather(each, "context", axis=1, tiled=True) for each in (k, v))

    def branch(index: int, own: jax.Array, traded: jax.Array, *rest: jax.Array) -> list[jax.Array]:
        chunks = ((own, 2 * index), (traded, 2 * size - 1 - 2 * index))
        return [_prefix(x, *rest, window=window, kernel=kernel, start=at * half) for x, at in chunks]

    # Without the checkpoint, each device would keep room for every branch's residuals.
    branches = [jax.checkpoint(partial(branch, index)) for index in range(size)]
    device = jax.lax.axis_index("context")
    own, traded = jax.lax.switch(device, branches, q[:, :half], trade(q[:, half:]), k, v, segments)
    return jnp.concatenate([own, trade(traded)], axis=1)
