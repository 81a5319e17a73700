"""Completions for a live source of batches, from weights that are being trained. B batch, V vocabulary."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from treadle.data.sampling.live import Request, Written
from treadle.data.tokenizer import Tokenizer
from treadle.research.inference.generation import Draft, Generator
from treadle.research.inference.passes import Passes
from treadle.research.inference.prompts import ends_of, text_after
from treadle.research.inference.sampling import Sampling, Settings, log_probability
from treadle.research.model.weights import Weights
from treadle.research.training.placement import Placement


class Writer:
    """It runs on the training mesh, with at most `cache_tokens` of rows on a shard at once."""

    def __init__(self, placement: Placement, tokenizer: Tokenizer, cache_tokens: int) -> None:
        config = placement.config
        own_rows = placement.batch_sharding.shard_shape((config.largest_batch,))[0]
        self._rows = max(1, cache_tokens // config.seq_len) * (config.largest_batch // own_rows)
        self._tokenizer = tokenizer
        self._generator = Generator(
            placement.network,
            context=config.seq_len,
            vocab_size=tokenizer.vocab_size,
            options=placement.options,
            measure=_log_probability_and_entropy,
        )

    def __call__(self, weights: Weights, requests: Sequence[Request], temperature: float) -> list[Written]:
        generator, tokenizer = self._generator, self._tokenizer
        ends = {chat: ends_of(tokenizer, chat=chat) for chat in {each.chat for each in requests}}
        drafts = [Draft(each.prompt, each.key, each.limit, ends[each.chat]) for each in requests]
        generator.write(generator.prepare(weights), drafts, Sampling(temperature), batch_size=self._rows)
        return [
            Written(
                text_after(each.prompt, each.written, tokenizer),
                each.tokens,
                each.finish == "end",
                *np.array(each.log_probabilities).T,
            )
            for each in drafts
        ]


def bytes_to_write(placement: Placement, cache_tokens: int) -> int:
    """About the most that a `Writer` adds on a device: its copy of the weights, and a cache left unsplit."""
    network, seq_len = placement.network, placement.config.seq_len
    held = sum(math.prod(each.sharding.shard_shape(each.shape)) for each in network.weights.values())
    cached = hasattr(network.module(network.abstract), "new_cache")  # type: ignore[arg-type]
    cache = Passes(network, seq_len).bytes_per_slot * max(cache_tokens, seq_len) if cached else 0
    return round(held * jnp.dtype(network.compute.dtype).itemsize + cache)


def _log_probability_and_entropy(logits_BxV: jax.Array, token_B: jax.Array, settings: Settings) -> jax.Array:
    logits_BxV /= jnp.where(settings.temperature > 0, settings.temperature, 1)
    logs_BxV = jax.nn.log_softmax(logits_BxV)
    entropy_B = -(jnp.exp(logs_BxV) * logs_BxV).sum(-1, where=logs_BxV > -jnp.inf)
    return jnp.stack([log_probability(logits_BxV, token_B), entropy_B], -1)
