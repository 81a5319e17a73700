"""How the next token is chosen. B batch, V vocabulary."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from treadle.errors import InputError


class Settings(NamedTuple):
    """A `Sampling` as arguments of a compiled function, so that no change to it compiles anything."""

    temperature: np.float32
    top_k: np.float32
    top_p: np.float32


@dataclass(frozen=True)
class Sampling:
    """The logits are divided by `temperature`, cut to `top_k`, and then to `top_p`."""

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

    @property
    def settings(self) -> Settings:
        return Settings(*map(np.float32, (self.temperature, self.top_k or math.inf, self.top_p or 1)))


def keys_for(prompts: Iterable[Sequence[int]], seed: int) -> list[np.ndarray]:
    """Each prompt's raw threefry key, from the seed, its tokens and how often it has come before."""
    if not 0 <= seed < 2**32:
        raise InputError(f"seed={seed} must be from 0 to 2³² - 1.")
    keys, seen = [], Counter[bytes]()
    for prompt in prompts:
        tokens = np.array(prompt, "<u4").tobytes()
        digest = hashlib.sha256(np.array([seed, seen[tokens]], "<u4").tobytes() + tokens).digest()
        keys.append(np.frombuffer(digest[:8], "<u4"))
        seen[tokens] += 1
    return keys


def choose(
    logits_BxV: jax.Array, keys_Bx2: jax.Array, step: jax.Array | int, settings: Settings
) -> jax.Array:
    """An id for each row, which depends on that row's logits and key, and on the step, or its own."""
    temperature, top_k, top_p = settings

    def draw() -> jax.Array:
        gaps = jnp.abs((logits_BxV.max(-1, keepdims=True) - logits_BxV) / temperature)
        gaps = jax.lax.cond(top_k < gaps.shape[-1], lambda: _best(gaps, jnp.ones(()), top_k), lambda: gaps)
        gaps = jax.lax.cond(top_p < 1, lambda: _best(gaps, jax.nn.softmax(-gaps), top_p), lambda: gaps)
        keys = jax.vmap(jax.random.fold_in)(
            jax.random.wrap_key_data(keys_Bx2, impl="threefry2x32"), jnp.broadcast_to(step, len(keys_Bx2))
        )
        return jax.vmap(jax.random.categorical)(keys, -gaps)

    return jax.lax.cond(temperature < 1e-30, lambda: likeliest(logits_BxV), draw)  # Less is zero in fp32.


def likeliest(logits: jax.Array) -> jax.Array:
    """The argmax over the last axis, as two plain reductions, which a CPU does several times as quickly."""
    size = logits.shape[-1]
    from_end = jnp.where(logits == logits.max(-1, keepdims=True), jnp.arange(size, 0, -1, jnp.float32), 1)
    return size - from_end.max(-1).astype(jnp.int32)


def below(logits: jax.Array, vocab_size: int) -> jax.Array:
    """Rules out the ids of a padded vocabulary."""
    size = logits.shape[-1]
    return logits if size == vocab_size else jnp.where(jnp.arange(size) < vocab_size, logits, -jnp.inf)


def log_probability(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    """A sum picks the token's logit, so that a vocabulary that is split over devices stays split."""
    chosen = jnp.where(jnp.arange(logits.shape[-1]) == tokens[..., None], logits, 0).sum(-1)
    return chosen - jax.nn.logsumexp(logits, -1)


def _best(gaps_BxV: jax.Array, weights: jax.Array, wanted: np.float32) -> jax.Array:
    """Keeps the fewest tokens nearest to the best whose `weights` sum to `wanted`, with any that tie.

    The cut is found a bit at a time. That is quicker than a sort, and works on a split vocabulary.
    """
    bits_BxV = jax.lax.bitcast_convert_type(gaps_BxV, jnp.int32)  # Floats from 0 up have their bits' order.

    def narrow(done: jax.Array, cut_Bx1: jax.Array) -> jax.Array:
        further = cut_Bx1 | (1 << (30 - done))
        held = jnp.where(bits_BxV < further, weights, 0).sum(-1, keepdims=True)
        return jnp.where(held < wanted, further, cut_Bx1)

    cut_Bx1 = jax.lax.fori_loop(0, 31, narrow, jnp.zeros_like(bits_BxV[:, :1]))
    return jnp.where(bits_BxV <= cut_Bx1, gaps_BxV, jnp.inf)
