"""What cuDNN's attention builds on each generation of GPUs, its workspace, and a `Mask` in its terms.

B batch, T queries, S keys, H heads, K key width, N tokens of all rows.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from treadle.parallel.cluster.gpus import BLACKWELL, HOPPER
from treadle.parallel.compiled.hlo import UNEVEN
from treadle.parallel.regions.mask import Mask
from treadle.research.kernels.flash import NOTHING, Attended

Shape = tuple[int, ...]

WORKSPACE = 2 << 30  # The most that a call spends on listing documents, or on being deterministic.
WIDEST = 256
LATENT = (192, 128)  # Of unequal widths for keys and values, cuDNN has kernels for DeepSeek's alone.


@dataclass(frozen=True)
class Limits:
    generation: int
    deterministic: bool

    def widths(self, keys: int, values: int) -> tuple[int, int]:
        """The widths to which keys and values are padded."""
        if values <= LATENT[1] < keys <= LATENT[0]:
            return LATENT
        return max(keys, values), max(keys, values)

    def differentiates(self, keys: int, values: int) -> bool:
        """Whether there is a backward pass for these widths. The forward pass takes up to 256 anywhere."""
        widths = self.widths(keys, values)
        if self.generation == HOPPER or max(widths) <= 128:
            return True
        return self.generation == BLACKWELL and widths == LATENT

    @property
    def keeps_scores(self) -> bool:
        """Whether the backward pass holds the gradient of every score, in order to sum them in one order."""
        return self.deterministic and self.generation != BLACKWELL

    @property
    def differentiates_tiles(self) -> bool:
        """Whether the backward pass takes an array for a mask."""
        return not (self.deterministic and self.generation == BLACKWELL)

    def differentiates_lists(self, keys: int, values: int) -> bool:
        """Whether the backward pass should be given a list of sequences, for widths that it has.

        A list makes values as wide as keys. With scores kept, each sequence would hold a whole row's, and
        only Hopper builds that at all.
        """
        return self.differentiates(max(keys, values), max(keys, values)) and not self.keeps_scores

    def scores_bytes(self, rows: int, heads: int, queries: int, keys: int) -> int:
        if not self.keeps_scores:
            return 0
        return 2 * rows * heads * math.prod(-(-length // 128) * 128 for length in (queries, keys))

    def bytes_per_sequence(self, q: Shape, k: Shape) -> int:
        """The most that one more sequence in a list adds to `workspace`. No less than its queries in fp32."""
        q, k = (1, *q[1:]), (1, *k[1:])
        added = self.workspace(q, k, k, sequences=3) - self.workspace(q, k, k, sequences=2)
        return max(added, 4 * math.prod(q))

    def workspace(self, q: Shape, k: Shape, v: Shape, sequences: int | None = None) -> int:
        """The bytes that a backward call asks for. A forward call asks for next to none."""
        (rows, queries, heads, key_width), keys, value_width = q, k[1], v[3]
        modern = self.generation in (
            HOPPER,
            BLACKWELL,
        )  # Any other runs kernels that were written for Ampere.
        # Their sequences share the rows' buffers. Otherwise each has buffers as long as a row.
        shared = bool(sequences) and modern and key_width % 16 == 0
        count = sequences or rows
        copies = rows if shared else count
        total = 4 * count * heads * queries + self.scores_bytes(count, heads, queries, keys)
        if not self.deterministic:  # The gradient of the queries is summed in fp32.
            total += 4 * copies * heads * queries * key_width * (1 if modern else 2)
        if k[2] < heads:  # Each query head has its own gradients of keys and values, which are summed later.
            in_fp32 = shared or (self.deterministic and self.generation == BLACKWELL)
            total += (4 if in_fp32 else 2) * copies * heads * keys * (key_width + value_width)
        return total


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
    return mask.starts is None and mask.offset is None and queries == keys and not mask.sees_part_ahead


def is_listable(mask: Mask, queries: int, keys: int) -> bool:
    """Whether `Cudnn` takes it. Keys before the queries cost it as many queries, so they must be few."""
    if mask.sees_part_ahead:
        return False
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
        result = Attended(*(x[:, extra:] for x in result))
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
            result = self.call(q, k, v, back, scale=self.scale, causal=mask.causal, window=mask.window)
            return tuple(result) if saved else Attended(result[0], result[1].swapaxes(1, 2))
        rows, length = starts.shape
        affordable = WORKSPACE // self.limits.bytes_per_sequence(q.shape, k.shape) // rows
        room = rows * max(2, min(MOST_SEQUENCES, length, affordable))
        document_N = jnp.cumsum((starts == jnp.arange(length)).ravel()) - 1

        def some(turn: Any) -> Any:
            bounds = jnp.searchsorted(document_N, turn * room + jnp.arange(room + 1), method="compare_all")
            sequences = _Sequences(*(bounds[:-1], jnp.diff(bounds)) * 2)
            return self._listed(q, k, v, saved, sequences, causal=mask.causal, window=mask.window)

        def more(turn: jax.Array, array: Any) -> Any:
            return _where((document_N // room == turn).reshape(rows, length), some(turn), array)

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
    lengths = [jnp.pad(jnp.maximum(mask_part.sum(1), 1), (0, rows)) for mask_part in (inside, seen)]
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
