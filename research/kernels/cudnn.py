"""A `Mask` in cuDNN's terms. B batch, T queries, S keys, H heads, K key width, N tokens of all rows.

cuDNN takes a list of sequences, each a stretch of queries and a stretch of keys. In a causal one the first
query sees the first key alone. So a document is a sequence, and so are the keys before the first query.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from treadle.parallel.compiled.hlo import UNEVEN
from treadle.parallel.regions.mask import Mask
from treadle.research.kernels.cudnn_limits import WORKSPACE, Limits
from treadle.research.kernels.flash import NOTHING, Attended

MOST_SEQUENCES = 64  # For each row, in one call.

Call = Callable[..., Any]
"""`parallel.compat_gpu.cudnn_attention`, or a stand-in for it."""


class _Sequences(NamedTuple):
    """Where each starts among the N queries and the N keys, and its lengths. Empty ones come last."""

    query: jax.Array
    queries: jax.Array
    key: jax.Array
    keys: jax.Array


@dataclass(frozen=True)
class CudnnTile:
    """Passes that take an array for a mask. That serves any GPU, and is the only way to cap the scores."""

    call: Call
    scale: float
    cap: float | None

    def forward(self, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> Attended:
        out, log_sums = self.call(q, k, v, scale=self.scale, cap=self.cap, visible=mask)
        sees_BxT = mask[:, 0].any(-1)  # cuDNN promises nothing for a query that sees no key.
        return _where(sees_BxT, Attended(out, log_sums.swapaxes(1, 2)), _empty(v.dtype))

    def backward(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, whole: Attended, gradient: jax.Array
    ) -> tuple[jax.Array, ...]:
        call = partial(self.call, q, k, v, scale=self.scale, cap=self.cap, visible=mask)
        log_sums = whole.log_sums.swapaxes(1, 2)
        if self.cap:
            # XLA finds the cap by following the log-sum-exps to the forward call that gave them. So this
            # takes the tile's own, and the gradient shrinks to the tile's share of each softmax instead.
            _, own = call()
            share_BxTxH = jnp.exp(own - log_sums).swapaxes(1, 2)
            log_sums, gradient = own, (gradient * share_BxTxH[..., None]).astype(gradient.dtype)
        return tuple(call((whole.out, log_sums, gradient)))


def is_plain(mask: Mask, queries: int, keys: int) -> bool:
    """Whether it needs no list of sequences, which only Hopper and later GPUs take."""
    return mask.starts is None and mask.offset is None and queries == keys


def is_listable(mask: Mask, queries: int, keys: int) -> bool:
    """Whether `Cudnn` takes it. Keys before the queries cost it as many queries, so they must be few."""
    return keys <= 2 * queries if mask.offset is None else mask.window is None


@dataclass(frozen=True)
class Cudnn:
    """Passes that take a `Mask` whole, and build nothing of length × length."""

    call: Call
    scale: float
    limits: Limits

    def forward(self, q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask) -> Attended:
        near_k, near_v, starts, extra = _near(q, k, v, mask)
        result = self._square(_lead(q, extra), near_k, near_v, starts, mask, None)
        result = Attended(*(each[:, extra:] for each in result))
        if mask.offset is None:
            return result
        sequences, inside, _ = _earlier(q, k, mask)
        earlier = self._listed(q, k, v, None, sequences, causal=False)
        return result.join(_where(inside, earlier, _empty(v.dtype)))

    def backward(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, whole: Attended, gradient: jax.Array
    ) -> tuple[jax.Array, ...]:
        near_k, near_v, starts, extra = _near(q, k, v, mask)
        saved = _lead((whole, gradient), extra)
        dq, *near = self._square(_lead(q, extra), near_k, near_v, starts, mask, saved)
        if mask.offset is None:
            return dq[:, extra:], *near
        sequences, inside, seen = _earlier(q, k, mask)
        more, *far = self._listed(q, k, v, (whole, gradient), sequences, causal=False)
        place = partial(jax.lax.dynamic_update_slice_in_dim, start_index=mask.offset, axis=1)
        return dq + _where(inside, more, 0), *map(place, _where(seen, far, [0, 0]), near)

    def _square(self, q: Any, k: Any, v: Any, starts: Any, mask: Mask, saved: Any) -> Any:
        """Either pass, where each key is a query too. A call takes only so many documents."""
        if starts is None:
            back = saved and (saved[0].out, saved[0].log_sums.swapaxes(1, 2), saved[1])
            found = self.call(q, k, v, back, scale=self.scale, causal=mask.causal, window=mask.window)
            return tuple(found) if saved else Attended(found[0], found[1].swapaxes(1, 2))
        rows, length = starts.shape
        affordable = WORKSPACE // self.limits.bytes_per_sequence(q.shape, k.shape) // rows
        room = rows * max(2, min(MOST_SEQUENCES, length, affordable))
        document_N = jnp.cumsum((starts == jnp.arange(length)).ravel()) - 1

        def some(turn: Any) -> Any:
            bounds = jnp.searchsorted(document_N, turn * room + jnp.arange(room + 1), method="compare_all")
            sequences = _Sequences(*(bounds[:-1], jnp.diff(bounds)) * 2)
            return self._listed(q, k, v, saved, sequences, causal=True, window=mask.window)

        def more(turn: jax.Array, found: Any) -> Any:
            return _where((document_N // room == turn).reshape(rows, length), some(turn), found)

        first = some(0)
        with jax.named_scope(UNEVEN):
            return jax.lax.fori_loop(1, document_N[-1] // room + 1, more, first)

    def _listed(self, q: Any, k: Any, v: Any, saved: Any, sequences: _Sequences, **masking: Any) -> Any:
        """Either pass. What lies outside the sequences comes back as whatever was in memory."""
        (rows, length, heads, _), (key_size, value_size) = q.shape, (k.shape[3], v.shape[3])
        # One list of offsets serves keys and values, so they must be as wide.
        wide = partial(widen, size=max(key_size, value_size))
        call = partial(self.call, *map(wide, (q, k, v)), scale=self.scale, sequences=sequences, **masking)
        # cuDNN keeps the log-sum-exps as [sequence, H, position in the sequence].
        if saved:
            whole, gradient = saved
            tokens = sequences.query[:, None] + jnp.arange(length)
            log_sums = whole.log_sums.reshape(-1, heads).take(tokens, axis=0, mode="clip").swapaxes(1, 2)
            dq, dk, dv = call((wide(whole.out), log_sums, wide(gradient)))
            return dq[..., :key_size], dk[..., :key_size], dv[..., :value_size]
        out, log_sums = call()
        tokens = jnp.arange(rows * length)
        owner = jnp.searchsorted(sequences.query, tokens, side="right", method="compare_all") - 1
        log_sums = log_sums.at[owner, :, tokens - sequences.query[owner]].get(mode="clip")
        return Attended(out[..., :value_size], log_sums.reshape(rows, length, heads))


def _near(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask) -> tuple[Any, Any, Any, int]:
    """The keys and values of the causal part, their documents' starts, and how many precede the queries."""
    length, starts = q.shape[1], mask.starts
    if mask.offset is not None:
        k, v = (jax.lax.dynamic_slice_in_dim(x, mask.offset, length, axis=1) for x in (k, v))
        return k, v, None if starts is None else jnp.maximum(starts - mask.offset, 0), 0
    extra = k.shape[1] - length
    if starts is not None and extra:
        before = jnp.where(jnp.arange(extra) < starts[:, :1], 0, starts[:, :1])
        starts = jnp.concatenate([before, starts], axis=1)
    return k, v, starts, extra


def _earlier(q: jax.Array, k: jax.Array, mask: Any) -> tuple[_Sequences, jax.Array, jax.Array]:
    """Each row's first document against its earlier keys, and where those queries and keys lie."""
    (rows, length), keys = q.shape[:2], k.shape[1]
    starts = jnp.zeros((rows, length), int) if mask.starts is None else mask.starts
    inside, first, row = starts < mask.offset, starts[:, 0], jnp.arange(rows)
    seen = (first[:, None] <= jnp.arange(keys)) & (jnp.arange(keys) < mask.offset)
    # A row with no such keys is given one, whose result is not used. JAX wants room for two in each row.
    lengths = [jnp.pad(jnp.maximum(each.sum(1), 1), (0, rows)) for each in (inside, seen)]
    query, key = (
        jnp.pad(row * size + at, (0, rows), constant_values=rows * size)
        for size, at in ((length, 0), (keys, first))
    )
    return _Sequences(query, lengths[0], key, lengths[1]), inside, seen


def _empty(dtype: Any) -> Attended:
    """Attention to no keys."""
    return Attended(jnp.zeros((), dtype), jnp.array(NOTHING))


def _lead(tree: Any, count: int) -> Any:
    """With zeros for `count` positions in front. Such queries add nothing to any gradient."""
    return jax.tree.map(lambda x: jnp.pad(x, [(0, 0), (count, 0), *[(0, 0)] * (x.ndim - 2)]), tree)


def widen(x: jax.Array, size: int) -> jax.Array:
    """`x` with zeros that make each head `size` wide."""
    return jnp.pad(x, [(0, 0)] * 3 + [(0, size - x.shape[3])])


def _where(chosen_BxT: jax.Array, tree: Any, otherwise: Any) -> Any:
    return jax.tree.map(
        lambda x, y: jnp.where(jnp.expand_dims(chosen_BxT, range(2, x.ndim)), x, y), tree, otherwise
    )
