"""Continues rows of tokens. B batch, T position, V vocabulary."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from treadle.errors import InputError
from treadle.parallel.sharding import constrain
from treadle.research.model.config import ModelConfig
from treadle.research.model.context import Cache, Context, context_for
from treadle.research.model.network import Network, Weights
from treadle.research.model.prediction import Readout, logits_of

CHUNK = 256  # A prompt enters the cache in pieces this long, which bounds the attention scores in memory.


@dataclass(frozen=True)
class Sampling:
    """How a token is chosen: the logits are divided by `temperature`, cut to `top_k`, and then to `top_p`."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"The temperature is {self.temperature}. Use 0 for greedy, or a number above 0.")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top_k is {self.top_k}. Use 1 or more, or leave it out.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise InputError(f"top_p is {self.top_p}. Use a number above 0 and up to 1, or leave it out.")


@partial(jax.jit, static_argnames=("sampling", "vocab_size"))
def choose(
    logits_BxV: jax.Array, seed: jax.Array, rows_B: jax.Array, step: int, sampling: Sampling, vocab_size: int
) -> jax.Array:
    """An id below `vocab_size` for each row, which depends on the seed, the row's number and the step."""
    logits_BxV = logits_BxV[:, :vocab_size]
    if sampling.temperature < 1e-30:  # Less would be zero in fp32.
        return logits_BxV.argmax(-1)
    logits_BxV = (logits_BxV - logits_BxV.max(-1, keepdims=True)) / sampling.temperature
    if sampling.top_k or sampling.top_p:
        best = jax.lax.top_k(logits_BxV, min(sampling.top_k or vocab_size, vocab_size))[0]
        if sampling.top_p and sampling.top_p < 1:
            shares = jax.nn.softmax(best)
            best = jnp.where(shares.cumsum(-1) - shares < sampling.top_p, best, jnp.inf)
        logits_BxV = jnp.where(logits_BxV >= best.min(-1, keepdims=True), logits_BxV, -jnp.inf)
    keys = jax.vmap(lambda row: jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), row), step))(
        rows_B
    )
    return jax.vmap(jax.random.categorical)(keys, logits_BxV)


def first_seen(length: int, context: int) -> int:
    """Where the model's view of `length` tokens starts. A full context sheds its older half."""
    half = max(1, context // 2)
    return round_up(max(0, length - context), half)


def round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def bucket(number: int) -> int:
    """The next power of two, so that nearby sizes share one compilation."""
    return max(16, 1 << (number - 1).bit_length())


class Generator:
    """Holds the compiled functions. The model sees `context` tokens at most."""

    def __init__(self, network: Network, *, context: int, vocab_size: int):
        self._network, self._context, self._vocab_size = network, context, vocab_size
        # A block or a model of the user's own may mix tokens by itself, which the cache would not know of.
        self.cached = type(network.model) is ModelConfig and network.model.block is None
        replicated = NamedSharding(network.mesh, PartitionSpec())
        self._empty = jax.jit(self._empty_cache, static_argnums=1)
        self._advance = jax.jit(self._through_cache, donate_argnums=1, out_shardings=(replicated, None))
        self._recompute = jax.jit(self._without_cache, out_shardings=replicated)

    def __call__(
        self,
        weights: Weights,
        prompts: list[list[int]],
        *,
        max_tokens: int,
        sampling: Sampling,
        stops: Collection[int],
        seed: int,
        first_row: int = 0,
    ) -> list[list[int]]:
        """What follows each prompt, up to the first of `stops`, which is left out."""
        rows, live = [list(prompt) for prompt in prompts], set(range(len(prompts)))
        numbers = first_row + np.arange(len(rows), dtype=np.uint32)
        longest = min(max(map(len, rows)) + max_tokens, self._context)
        chunk = min(bucket(min(max(map(len, rows)), longest)), CHUNK)
        slots = round_up(longest + chunk, min(bucket(longest), CHUNK))
        cache, filled = None, 0
        starts: list[int] = []
        for step in range(max_tokens):
            before, starts = starts, [first_seen(len(row), self._context) for row in rows]
            seen = [row[starts[index] :] if index in live else [0] for index, row in enumerate(rows)]
            with self._network.tracing():
                if not self.cached:
                    tokens = _padded(seen, min(bucket(longest), self._context), left=False)
                    logits = self._recompute(weights, tokens, np.array([len(row) - 1 for row in seen]))
                elif starts == before and filled < slots:
                    filled += 1
                    logits, cache = self._advance(weights, cache, np.array([row[-1:] for row in seen]))
                else:
                    tokens = _padded(seen, round_up(max(map(len, seen)), chunk), left=True)
                    filled = tokens.shape[1]
                    cache = self._empty(np.array([filled - len(row) for row in seen]), slots)
                    for piece in np.split(tokens, filled // chunk, axis=1):
                        logits, cache = self._advance(weights, cache, piece)
            chosen = choose(logits, np.uint32(seed), numbers, step, sampling, self._vocab_size)
            for index, token in enumerate(chosen.tolist()):
                if token in stops:
                    live.discard(index)
                if index in live:
                    rows[index].append(token)
            if not live:
                break
        return [row[len(prompt) :] for row, prompt in zip(rows, prompts, strict=True)]

    def _empty_cache(self, first_B: jax.Array, slots: int) -> Cache:
        model = self._network.model
        shape = (model.layers, len(first_B), slots, model.key_heads, model.head_size)
        zeros = jnp.zeros(shape, self._network.compute.dtype)
        first = jnp.broadcast_to(first_B, shape[:2])
        return self._laid_out(Cache(zeros, zeros, first, jnp.zeros(model.layers, int)))

    def _through_cache(
        self, weights: Weights, cache: Cache, tokens_BxT: jax.Array
    ) -> tuple[jax.Array, Cache]:
        slots_T = cache.filled[0] + jnp.arange(tokens_BxT.shape[1])
        positions = jnp.maximum(slots_T - cache.first[0][:, None], 0)
        context = Context(positions, cache=cache, compute=self._network.compute)
        output = self._network(weights, tokens_BxT, context)
        assert context.cache is not None
        return _logits_at(output, jnp.full(len(tokens_BxT), -1)), self._laid_out(context.cache)

    def _without_cache(self, weights: Weights, tokens_BxT: jax.Array, last_B: jax.Array) -> jax.Array:
        output = self._network(weights, tokens_BxT, context_for(tokens_BxT, self._network.compute))
        return _logits_at(output, last_B)

    def _laid_out(self, cache: Cache) -> Cache:
        """The same layout after every call, so that the next one is not compiled anew."""
        keys, values = (
            constrain(x, "layers", "batch", None, "heads", None) for x in (cache.keys, cache.values)
        )
        return Cache(keys, values, constrain(cache.first, None, None), constrain(cache.filled, None))


def _logits_at(output: Readout | jax.Array, positions_B: jax.Array) -> jax.Array:
    at = (jnp.arange(len(positions_B)), positions_B)
    return logits_of(
        replace(output, x_BxTxD=output.x_BxTxD[at]) if isinstance(output, Readout) else output[at]
    )


def _padded(rows: list[list[int]], length: int, *, left: bool) -> np.ndarray:
    return np.array(
        [[0] * (length - len(row)) + row if left else row + [0] * (length - len(row)) for row in rows]
    )
