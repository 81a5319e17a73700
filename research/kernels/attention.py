"""Attention in plain JAX. B batch, T queries, S keys, H heads, G key heads, K key width, V value width."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treadle.parallel.regions.mask import Mask, visible
from treadle.research.kernels.flash import NOTHING, Attended, FlashPasses, aligned, flash, one_at_a_time

MOST_SCORES = 1024 * 1024  # For each head of a row. Longer sequences go in tiles.
TILE = 512


def portable_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    *,
    sinks: Any,
    scale: float,
    cap: float | None,
    largest: bool = False,
) -> jax.Array:
    """A `regions.attention.Kernel` for any device. Its memory is linear in the length.

    With `largest`, it gives what `tiled_largest` does.
    """
    queries, keys, scoring = q.shape[1], k.shape[1], {"scale": scale, "cap": cap, "sinks": sinks}
    if queries * keys <= MOST_SCORES:
        seen = visible(*mask.stretches(queries, keys), jnp.arange(keys))
        return xla_attention(q, k, v, seen, mask.causal and queries == keys, largest=largest, **scoring)
    if largest:
        return tiled_largest(q, k, v, mask, **scoring)
    return flash(Tiled(PlainTile(scale, cap), TILE), q, k, v, mask, sinks)


def tiled_largest(q: jax.Array, k: jax.Array, _: Any, mask: Mask, *, sinks: Any, **scoring: Any) -> jax.Array:
    """In a `Kernel`'s form: the largest score among the keys that each query sees, [B, T, H, 1]."""
    return one_at_a_time(partial(largest_scores, PlainTile(**scoring), TILE))(q, k, mask)


def xla_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: jax.Array | None,
    causal: bool,
    *,
    scale: float | None = None,
    cap: float | None = None,
    sinks: jax.Array | None = None,
    largest: bool = False,
) -> jax.Array:
    """Plain attention, which holds every head's scores. A given mask, [B, 1, T, S], is the whole of it."""
    length, attend = q.shape[1], partial(_attend, cap=cap, sinks=sinks, largest=largest)
    mask = jnp.tri(length, dtype=bool) if mask is None else mask
    # Unlike a select, a sum costs the gradient nothing.
    bias = jnp.where(mask, 0, jnp.finfo(jnp.float32).min)
    q, k, v = (x.swapaxes(1, 2) for x in (q * (scale or q.shape[-1] ** -0.5), k, v))
    if causal and length >= 256:  # The first half of the queries needs only the first half of the keys.
        half = length // 2
        early = attend(q[:, :, :half], k[:, :, :half], v[:, :, :half], bias[..., :half, :half])
        return jnp.concatenate([early, attend(q[:, :, half:], k, v, bias[..., half:, :])], axis=1)
    return attend(q, k, v, bias)


def _attend(
    q_BxHxTxK: jax.Array,
    k_BxGxSxK: jax.Array,
    v_BxGxSxV: jax.Array,
    bias: jax.Array,
    cap: Any,
    sinks: Any,
    largest: bool,
) -> jax.Array:
    """[B, T, H, V]. As in flash attention, the softmax divides last, so that no gradient sums over scores."""
    (batch, heads, length, size), groups = q_BxHxTxK.shape, k_BxGxSxK.shape[1]
    wide = partial(jnp.einsum, preferred_element_type=jnp.float32)
    q_BxGxRxK = q_BxHxTxK.reshape(batch, groups, -1, size)  # A group's heads are more rows of one matmul.
    scores = capped(wide("bgrk,bgsk->bgrs", q_BxGxRxK, k_BxGxSxK), cap) + jnp.tile(bias, (heads // groups, 1))
    top = jax.lax.stop_gradient(scores).max(-1, keepdims=True)
    if largest:
        return top.reshape(batch, heads, length, 1).swapaxes(1, 2)
    if sinks is not None:
        sinks = jnp.repeat(sinks, length).reshape(groups, -1, 1)
        top = jnp.maximum(top, jax.lax.stop_gradient(sinks))
    weights = _exp(scores - top, v_BxGxSxV.dtype)
    total = weights.sum(-1, jnp.float32, keepdims=True)
    out = wide("bgrs,bgsv->bgrv", weights, v_BxGxSxV) / (
        total if sinks is None else total + jnp.exp(sinks - top)
    )
    return out.astype(v_BxGxSxV.dtype).reshape(batch, heads, length, -1).swapaxes(1, 2)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _exp(x: jax.Array, dtype: Any) -> jax.Array:
    """The exponential as `dtype`. Its gradient keeps only that result, and no fp32 copy beside it."""
    return jnp.exp(x).astype(dtype)


@_exp.defjvp
def _exp_tangent(dtype: Any, values: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    result = _exp(*values, dtype)
    return result, result * tangents[0].astype(dtype)


_wide = partial(jnp.einsum, preferred_element_type=jnp.float32)


@dataclass(frozen=True)
class Tiled:
    """Passes that take a `Mask`, from those of a `tile`, which take an array of [B, 1, T, S]."""

    tile: FlashPasses
    size: int

    def forward(self, q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask) -> Attended:
        tiling = _Tiling(self.size, q.shape[1], k.shape[1], mask)
        (q,), (k, v) = tiling.padded([q], [k, v])
        empty = Attended(jnp.zeros((*q.shape[:3], v.shape[3])), jnp.full(q.shape[:3], NOTHING))

        def visit(total: Attended, rows: _Span, columns: _Span) -> Attended:
            def part(seen: jax.Array) -> Attended:
                attended = self.tile.forward(rows.of(q), columns.of(k), columns.of(v), seen)
                return Attended(attended.out.astype(jnp.float32), attended.log_sums)

            return rows.put(total, rows.of(total).join(tiling.if_seen(rows, columns, part, rows.of(empty))))

        out, log_sums = (x[:, : tiling.queries] for x in tiling.sweep(visit, empty))
        return Attended(out.astype(v.dtype), log_sums)

    def backward(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, whole: Attended, gradient: jax.Array
    ) -> tuple[jax.Array, ...]:
        tiling = _Tiling(self.size, q.shape[1], k.shape[1], mask)
        (q, whole, gradient), (k, v) = tiling.padded([q, whole, gradient], [k, v])

        def visit(totals: Any, rows: _Span, columns: _Span) -> Any:
            spans = (rows, columns, columns)
            qkv = tuple(span.of(x) for span, x in zip(spans, (q, k, v), strict=True))

            def part(seen: jax.Array) -> Any:
                return self.tile.backward(qkv[0], qkv[1], qkv[2], seen, *rows.of((whole, gradient)))

            parts = tiling.if_seen(rows, columns, part, jax.tree.map(jnp.zeros_like, qkv))
            return [
                span.put(x, span.of(x) + more) for span, x, more in zip(spans, totals, parts, strict=True)
            ]

        totals = tiling.sweep(visit, [jnp.zeros(x.shape) for x in (q, k, v)])
        lengths = (tiling.queries, tiling.keys, tiling.keys)
        return tuple(x[:, :length].astype(q.dtype) for x, length in zip(totals, lengths, strict=True))


@dataclass(frozen=True)
class PlainTile:
    """A tile's passes in plain JAX."""

    scale: float
    cap: float | None

    def forward(self, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> Attended:
        scores = jnp.where(mask[:, None], self.scores(q, k), NOTHING)
        top = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - top)
        total = weights.sum(-1, keepdims=True)
        out = _wide("bgrts,bsgv->bgrtv", weights.astype(v.dtype), v) / total
        return Attended(_by_position(out), _by_position(top + jnp.log(total))[..., 0])

    def backward(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, whole: Attended, gradient: jax.Array
    ) -> tuple[jax.Array, ...]:
        scores, by_head = self.scores(q, k), partial(_by_head, groups=k.shape[2])
        weights = jnp.exp(jnp.where(mask[:, None], scores - by_head(whole.log_sums[..., None]), NOTHING))
        changes = _wide("bgrtv,bsgv->bgrts", by_head(gradient), v)
        changes = weights * (changes - by_head(aligned(whole, gradient)[..., None])) * self.scale
        changes = (changes * (1 - (scores / self.cap) ** 2) if self.cap else changes).astype(q.dtype)
        return (
            _by_position(_wide("bgrts,bsgk->bgrtk", changes, k)).astype(q.dtype),
            _wide("bgrts,bgrtk->bsgk", changes, by_head(q)).astype(k.dtype),
            _wide("bgrts,bgrtv->bsgv", weights.astype(v.dtype), by_head(gradient)).astype(v.dtype),
        )

    def scores(self, q: jax.Array, k: jax.Array) -> jax.Array:
        return capped(_wide("bgrtk,bsgk->bgrts", _by_head(q, k.shape[2]), k) * self.scale, self.cap)


def largest_scores(tile: PlainTile, size: int, q: jax.Array, k: jax.Array, mask: Mask) -> jax.Array:
    """[B, T, H, 1], over the keys that each query sees."""
    tiling = _Tiling(size, q.shape[1], k.shape[1], mask)
    (q,), (k,) = tiling.padded([q], [k])
    empty = jnp.full((*q.shape[:3], 1), NOTHING)

    def visit(top: jax.Array, rows: _Span, columns: _Span) -> jax.Array:
        def part(seen: jax.Array) -> jax.Array:
            scores = jnp.where(seen[:, None], tile.scores(rows.of(q), columns.of(k)), NOTHING)
            return _by_position(scores.max(-1, keepdims=True))

        return rows.put(top, jnp.maximum(rows.of(top), tiling.if_seen(rows, columns, part, rows.of(empty))))

    return tiling.sweep(visit, empty)[:, : tiling.queries]


def capped(scores: jax.Array, cap: float | None) -> jax.Array:
    return cap * jnp.tanh(scores / cap) if cap else scores


def _by_head(x_BxTxHxK: jax.Array, groups: int) -> jax.Array:
    """[B, G, R, T, K]"""
    return jnp.moveaxis(x_BxTxHxK.reshape(*x_BxTxHxK.shape[:2], groups, -1, x_BxTxHxK.shape[3]), 1, 3)


def _by_position(x_BxGxRxTxK: jax.Array) -> jax.Array:
    """[B, T, H, K]"""
    batch, *_, length, size = x_BxGxRxTxK.shape
    return jnp.moveaxis(x_BxGxRxTxK, 3, 1).reshape(batch, length, -1, size)


@dataclass(frozen=True)
class _Span:
    """Some positions of arrays that are [B, position, ...]."""

    begin: jax.Array
    size: int

    def of(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, self.begin, self.size, 1), tree)

    def put(self, tree: Any, part: Any) -> Any:
        return jax.tree.map(lambda x, y: jax.lax.dynamic_update_slice_in_dim(x, y, self.begin, 1), tree, part)


class _Tiling:
    def __init__(self, size: int, queries: int, keys: int, mask: Mask):
        self.queries, self.keys, self._mask = queries, keys, mask
        # Equal tiles, of an even size: with an array for a mask, cuDNN refuses odd lengths.
        self._height, self._width = (-(-n // (2 * -(-n // size))) * 2 for n in (queries, keys))
        first, last = mask.stretches(queries, keys)
        self._stretches = [_pad(first, self._height, keys), _pad(last, self._height, -1)]

    def padded(self, by_query: Any, by_key: Any) -> tuple[Any, Any]:
        return (
            jax.tree.map(lambda x: _pad(x, self._height), by_query),
            jax.tree.map(lambda x: _pad(x, self._width), by_key),
        )

    def sweep(self, visit: Callable[[Any, _Span, _Span], Any], total: Any) -> Any:
        """Visits each tile that is not hidden whatever the data."""
        row, column = np.mgrid[: self.queries : self._height, : self.keys : self._width].reshape(2, -1)
        if self._mask.causal and self._mask.offset is None:
            ahead = self.keys - self.queries + row - column
            near = (ahead + self._height > 0) & (ahead - self._width + 1 < (self._mask.window or self.keys))
            row, column = row[near], column[near]

        def step(total: Any, at: Any) -> tuple[Any, None]:
            return visit(total, _Span(at[0], self._height), _Span(at[1], self._width)), None

        return jax.lax.scan(step, total, (row, column))[0]

    def if_seen(self, rows: _Span, columns: _Span, part: Callable[[jax.Array], Any], otherwise: Any) -> Any:
        """`part(the tile's mask)`, unless the documents or the offset hide the tile."""
        first, last = rows.of(self._stretches)

        def compute() -> Any:
            return part(visible(first, last, columns.begin + jnp.arange(columns.size)))

        if self._mask.starts is None and self._mask.offset is None and not self._mask.sees_part_ahead:
            return compute()
        touched = ((first < columns.begin + columns.size) & (last >= columns.begin)).any()
        return jax.lax.cond(touched, compute, lambda: otherwise)


def _pad(x: jax.Array, multiple: int, value: int = 0) -> jax.Array:
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % multiple), *[(0, 0)] * (x.ndim - 2)], constant_values=value)
