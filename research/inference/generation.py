"""Continues rows of tokens. B batch, T position, V vocabulary."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from treadle.errors import InputError
from treadle.research.kernels.plain import ExactKernels
from treadle.research.model.config import own_classes
from treadle.research.model.context import Compute, Context, context_for
from treadle.research.model.network import Network
from treadle.research.model.prediction import Prediction
from treadle.research.model.weights import Weights
from treadle.terminal import say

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
        self.cached: bool | None = None
        """Whether the model's cache is used, which the first call settles."""
        self._replicated = NamedSharding(network.mesh, PartitionSpec())
        # The weights go unused, but they put the cache on their devices.
        self._empty = jax.jit(self._empty_cache, static_argnums=(1, 2), keep_unused=True)
        self._step = jax.jit(self._through_cache, donate_argnums=1, static_argnums=2)
        self._recompute = jax.jit(self._without_cache, out_shardings=self._replicated)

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
        if self.cached is None:
            self.cached = self._can_cache(weights)
        rows, live = [list(prompt) for prompt in prompts], set(range(len(prompts)))
        numbers = first_row + np.arange(len(rows), dtype=np.uint32)
        longest = min(max(map(len, rows)) + max_tokens, self._context)
        chunk = min(bucket(min(max(map(len, rows)), longest)), CHUNK)
        slots = round_up(longest + chunk, min(bucket(longest), CHUNK))
        cache, filled, first = None, 0, np.zeros(0)
        starts: list[int] = []
        for step in range(max_tokens):
            before, starts = starts, [first_seen(len(row), self._context) for row in rows]
            seen = [row[starts[index] :] if index in live else [0] for index, row in enumerate(rows)]
            with self._network.tracing():
                if not self.cached:
                    tokens = _padded(seen, min(bucket(longest), self._context), left=False)
                    logits = self._recompute(weights, tokens, np.array([len(row) - 1 for row in seen]))
                elif starts == before and filled < slots:
                    logits, cache = self._advance(
                        weights, cache, np.array([row[-1:] for row in seen]), first, filled
                    )
                    filled += 1
                else:
                    tokens = _padded(seen, round_up(max(map(len, seen)), chunk), left=True)
                    filled = tokens.shape[1]
                    first, cache = (
                        np.array([filled - len(row) for row in seen]),
                        self._empty(weights, len(rows), slots),
                    )
                    for at in range(0, filled, chunk):
                        logits, cache = self._advance(weights, cache, tokens[:, at : at + chunk], first, at)
            chosen = choose(logits, np.uint32(seed), numbers, step, sampling, self._vocab_size)
            for index, token in enumerate(chosen.tolist()):
                if token in stops:
                    live.discard(index)
                if index in live:
                    rows[index].append(token)
            if not live:
                break
        return [row[len(prompt) :] for row, prompt in zip(rows, prompts, strict=True)]

    def _can_cache(self, weights: Weights) -> bool:
        """A user's part may mix tokens and keep no state, so it is held to the full pass, in fp32."""
        network = self._network
        if not hasattr(network.module(weights), "new_cache"):
            return False
        if not own_classes(network.model):
            return True
        exact = Network(network.model, network.mesh, Compute(kernels=ExactKernels()))
        try:
            with exact.tracing():
                if Generator(exact, context=self._context, vocab_size=self._vocab_size)._cache_agrees(
                    weights
                ):
                    return True
            problem = "gives other logits"
        except (TypeError, ValueError, KeyError) as error:  # The full pass may still work.
            problem = f"fails ({str(error).partition(chr(10))[0][:200]})"
        say(
            f"With a cache, this model {problem}, so each token takes a full pass. A part that mixes tokens "
            "can keep its state with new_cache (docs/layers.md)."
        )
        return False

    def _cache_agrees(self, weights: Weights) -> bool:
        """On two rows, of which the second starts with a slot of padding."""
        length, first = max(2, min(self._context, CHUNK)), np.array([0, 1])
        tokens = np.random.default_rng(0).integers(self._vocab_size, size=(2, length))
        whole = self._recompute(weights, np.stack([tokens[0], np.roll(tokens[1], -1)]), length - 1 - first)
        cache = self._advance(weights, self._empty(weights, 2, length), tokens[:, :-1], first, 0)[1]
        last = self._advance(weights, cache, tokens[:, -1:], first, length - 1)[0]
        return bool(np.abs(np.subtract(last, whole)).max() <= 1e-4 * np.abs(whole).max())

    def _empty_cache(self, weights: Weights, rows: int, slots: int) -> Any:
        return self._network.module(weights).new_cache(rows, slots, self._network.compute.dtype)

    def _advance(
        self, weights: Weights, cache: Any, tokens_BxT: np.ndarray, first_B: np.ndarray, filled: int
    ) -> Any:
        """The last logits and the cache, after `tokens`. Each row's padding ends at the slot `first`."""
        slots_T = filled + np.arange(tokens_BxT.shape[1])
        segments = np.where(slots_T < first_B[:, None], 0, first_B[:, None])
        positions = np.maximum(slots_T - first_B[:, None], 0)
        layout = tuple(each.sharding for each in jax.tree.leaves(cache))
        return self._step(weights, cache, layout, tokens_BxT, positions, segments)

    def _through_cache(
        self, weights: Weights, cache: Any, layout: Any, tokens_BxT: jax.Array, *where: jax.Array
    ) -> Any:
        """The cache keeps its `layout`, so that the next call is not compiled anew."""
        bound = self._network.bind(weights)
        caches = {bound.module: cache}
        context = Context(where[0], where[1], cache=caches, compute=self._network.compute)
        logits = _logits_at(self._network.predict(bound, tokens_BxT, context), jnp.full(len(tokens_BxT), -1))
        layouts = (self._replicated, jax.tree.unflatten(jax.tree.structure(cache), layout))
        return jax.lax.with_sharding_constraint((logits, caches[bound.module]), layouts)

    def _without_cache(self, weights: Weights, tokens_BxT: jax.Array, last_B: jax.Array) -> jax.Array:
        output = self._network(weights, tokens_BxT, context_for(tokens_BxT, self._network.compute))
        return _logits_at(output, last_B)


def _logits_at(output: Prediction, positions_B: jax.Array) -> jax.Array:
    return replace(output, hidden=output.hidden[jnp.arange(len(positions_B)), positions_B]).logits


def _padded(rows: list[list[int]], length: int, *, left: bool) -> np.ndarray:
    return np.array(
        [[0] * (length - len(row)) + row if left else row + [0] * (length - len(row)) for row in rows]
    )
