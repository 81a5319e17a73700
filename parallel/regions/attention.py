"""Attention on each device's own rows and heads, with the positions split over the `context` axis.

B batch, T queries, S keys, H heads, G key heads, K key width, V value width.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from treadle.parallel.regions.mask import Mask, document_starts
from treadle.parallel.sharding import region, spec, ways

# kernel(q_BxTxHxK, k_BxSxGxK, v_BxSxGxV, mask, sinks_H or None, scale=, cap=) -> out_BxTxHxV
Kernel = Callable[..., jax.Array]


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segments: jax.Array | None,
    window: int | None,
    kernel: Kernel,
    *,
    scale: float | None = None,
    cap: float | None = None,
    sinks: jax.Array | None = None,
    causal: bool = True,
    prefix: jax.Array | None = None,
) -> jax.Array:
    """Attention to the last `window` positions of the same segment. `segments` is [B, T].

    A score is `scale` · q·k, or `cap` · tanh of that over `cap`. Each head's sink is the score of one more
    key, whose value is zero. Attention that is not `causal` also sees ahead, as `Mask` says, and is not split
    by positions.
    """
    length = q.shape[1]
    split = causal and ways(["context"]) > 1 and length % (2 * ways(["context"])) == 0
    window = window if window and window < length else None
    heads = spec(("batch", "length" if split else None, "heads", None), k.shape)
    share = _whole if not split else _neighbours if window else _balanced

    def local(*arrays: jax.Array) -> jax.Array:
        *qkv, starts, prefix, sinks = arrays
        bound = partial(kernel, sinks=sinks, scale=scale or q.shape[-1] ** -0.5, cap=cap)
        return share(bound, Mask(starts, window=window, causal=causal, prefix=prefix), *qkv)

    rows = PartitionSpec(heads[0])
    specs = (heads, heads, heads, rows, rows, PartitionSpec(heads[2]))
    starts = None if segments is None else document_starts(segments)
    return region(local, specs, heads)(q, k, v, starts, prefix, sinks)


def _whole(kernel: Kernel, mask: Mask, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return kernel(q, k, v, mask)


def _neighbours(kernel: Kernel, mask: Mask, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """With a window, a device needs only the last keys and values of those before it."""
    size, own = ways(["context"]), q.shape[1]
    reach, begin = min(mask.window or 0, (size - 1) * own), jax.lax.axis_index("context") * own

    def extended(x: jax.Array) -> jax.Array:
        pieces = [x]
        for hop, left in enumerate(range(reach, 0, -own), 1):
            onward = [(i, i + hop) for i in range(size - hop)]
            pieces.insert(0, jax.lax.ppermute(x[:, -min(left, own) :], "context", onward))
        return jnp.concatenate(pieces, axis=1)

    # The first devices receive zeros, which lie before the start of any document.
    starts = jnp.zeros(q.shape[:2], int) if mask.starts is None else _cut(mask.starts, begin, own)
    starts = jnp.maximum(starts - begin + reach, 0)
    return kernel(q, extended(k), extended(v), Mask(starts, window=mask.window))


def _balanced(kernel: Kernel, mask: Mask, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Keys and values are gathered, and each device trades half its queries with its mirror image.

    Of 2n chunks, device i then holds chunks 2i and 2n - 1 - 2i, so all do the same causal work. The half
    that stays gives the trade something to hide behind. Outside, the sequence stays in its natural order.
    """
    size, half, device = ways(["context"]), q.shape[1] // 2, jax.lax.axis_index("context")
    trade = partial(jax.lax.ppermute, axis_name="context", perm=[(i, size - 1 - i) for i in range(size)])
    k, v = (jax.lax.all_gather(x, "context", axis=1, tiled=True) for x in (k, v))

    def chunk(x: jax.Array, index: jax.Array) -> jax.Array:
        starts = None if mask.starts is None else _cut(mask.starts, index * half, half)
        return kernel(x, k, v, Mask(starts, index * half))

    traded = trade(chunk(trade(q[:, half:]), 2 * size - 1 - 2 * device))
    return jnp.concatenate([chunk(q[:, :half], 2 * device), traded], axis=1)


def _cut(x: jax.Array, begin: jax.Array, length: int) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(x, begin, length, axis=1)
