"""What cuDNN documents, on a CPU. What it leaves unwritten or undefined is NaN here."""

import jax
import jax.numpy as jnp
import numpy as np

from treadle.research.kernels.gpu import Library


def attention(q, k, v, saved=None, *, visible=None, sequences=None, deterministic=False, **settings):
    (rows, length, heads, _), count = q.shape, len(q if sequences is None else sequences.query)
    if visible is not None:
        assert length % 2 == k.shape[1] % 2 == 0
    else:
        assert not settings.get("cap")
    if sequences is not None:
        assert q.shape[3] == v.shape[3] and count >= 2 * rows
    results = (q, k, v) if saved else (q[..., :1] * v[:, :1, :1], jnp.zeros((count, heads, length)))
    return jax.pure_callback(
        lambda *given: [
            x.astype(like.dtype) for x, like in zip(_attention(*given, **settings), results, strict=True)
        ],
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results],
        *(q, k, v, saved, visible, sequences),
    )


def _attention(q, k, v, saved, visible, sequences, *, scale, causal=False, window=None, cap=None):
    (rows, length, heads, _), keys, shapes = q.shape, k.shape[1], [x.shape for x in (q, k, v)]
    group = heads // k.shape[2]
    q, k, v = (_tokens(x) for x in (q, k, v))
    whole_rows = [(row * length, length, row * keys, keys) for row in range(rows)]
    listed = whole_rows if sequences is None else np.transpose(sequences)
    out, log_sums = np.full((*q.shape[:2], v.shape[2]), np.nan), np.full((len(listed), heads, length), np.nan)
    dq, dk, dv = (np.full(x.shape, np.nan) for x in (q, k, v))
    for index, (query, queries, key, seen) in enumerate(listed):
        if not queries:
            continue
        own, theirs = slice(query, query + queries), slice(key, key + seen)
        its_k, its_v = (x[theirs].repeat(group, 1) for x in (k, v))
        scores = np.einsum("thk,shk->hts", q[own], its_k, optimize=True) * scale
        slope = 1 - np.tanh(scores / cap) ** 2 if cap else 1
        scores = cap * np.tanh(scores / cap) if cap else scores
        distance = np.arange(queries)[:, None] - np.arange(seen)
        if causal:
            scores = np.where((distance >= 0) & (distance < (window or seen)), scores, -np.inf)
        if visible is not None:
            shown = np.asarray(visible)[index % len(visible)]
            scores = np.where(shown, scores, scores - 2 * cap - 120 if cap else -(2.0**41))
        sums = np.asarray(saved[1])[index, :, :queries] if saved else np.logaddexp.reduce(scores, -1)
        weights = np.exp(scores - sums[..., None])
        if not saved:
            if visible is not None and not cap:
                weights = np.where(shown.any(-1, keepdims=True), weights, np.nan)
            out[own], log_sums[index, :, :queries] = (weights @ its_v.swapaxes(0, 1)).swapaxes(0, 1), sums
            continue
        result, gradient = (_tokens(x)[own].swapaxes(0, 1) for x in saved[::2])
        changes = gradient @ its_v.transpose(1, 2, 0) - (result * gradient).sum(-1, keepdims=True)
        changes = changes * weights * slope * scale
        dq[own] = (changes @ its_k.swapaxes(0, 1)).swapaxes(0, 1)
        for total, x in ((dk, changes.mT @ q[own].swapaxes(0, 1)), (dv, weights.mT @ gradient)):
            total[theirs] = x.reshape(-1, group, *x.shape[1:]).sum(1).swapaxes(0, 1)
    if saved:
        return [x.reshape(shape) for x, shape in zip((dq, dk, dv), shapes, strict=True)]
    return out.reshape(rows, length, heads, -1), log_sums


def _tokens(x):
    return np.asarray(x).astype(float).reshape(-1, *x.shape[2:])


EMULATED = Library(attention)
