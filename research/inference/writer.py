"""Completions for a live source of batches, from weights that are being trained. B batch, V vocabulary."""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treadle.data.chat.encode import ends_of
from treadle.data.sampling.batches import Dialogue, Rollout, RolloutRequest
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.research.config.declared import DeclaredObjective
from treadle.research.inference.generation import Continuation, Generator
from treadle.research.inference.passes import Passes
from treadle.research.inference.prompts import text_after
from treadle.research.inference.sampling import Sampling, Settings, below, log_probability
from treadle.research.inference.turns import TurnGenerator
from treadle.research.model.options import groups_of, masks_of
from treadle.research.model.weights import Weights
from treadle.research.training.placement import Placement
from treadle.research.training.program import Program


class RolloutWriter:
    """It runs on the training mesh, with at most `cache_tokens` of rows on a shard at once."""

    def __init__(self, program: Program, tokenizer: Tokenizer, cache_tokens: int) -> None:
        config = program.config
        own_rows = program.batch_sharding.shard_shape((config.largest_batch,))[0]
        self._rows = max(1, cache_tokens // config.seq_len) * (config.largest_batch // own_rows)
        self._tokenizer, self._model = tokenizer, config.model
        exact = DeclaredObjective(config.objective).exact_policy
        if exact and any(options.fp8 for options, _ in groups_of(config.model)):
            raise InputError(
                "With model.fp8, a token's scale depends on the rest of its batch, so the loss would not "
                "score the policy that wrote the rollouts. Set model.fp8=false."
            )
        measured = (exact and program.objective.written_ids) or config.model.vocab_size or 0
        how: dict[str, Any] = {
            "context": config.seq_len,
            "vocab_size": tokenizer.vocab_size,
            "options": program.options,
            "measure": partial(_log_probability_and_entropy, measured),
        }
        self._generator = Generator(program.network, **how)
        self._turns = cache(lambda: TurnGenerator(program.network, **how))

    def __call__(
        self,
        weights: Weights,
        requests: Sequence[RolloutRequest],
        temperature: float,
        dialogue: Dialogue | None = None,
    ) -> list[Rollout]:
        """With the `weights` given, it is a `Write`."""
        ends = {chat: ends_of(self._tokenizer, chat=chat) for chat in {request.chat for request in requests}}
        drafts = [
            Continuation(request.prompt, request.key, request.limit, ends[request.chat])
            for request in requests
        ]
        rollouts: dict[int, Rollout] = {}

        def hear(number: int, turn: Continuation) -> None:
            text = text_after(turn.prompt, turn.written, self._tokenizer)
            rollouts[number] = Rollout(
                text, turn.tokens, turn.finish == "end", *np.array(turn.log_probabilities).T
            )
            if dialogue:
                dialogue.hear(number, rollouts[number])
            elif on_end := requests[number].on_end:
                on_end(rollouts[number])

        def hear_finished() -> None:
            for number, draft in enumerate(drafts):
                if draft.finish and number not in rollouts:
                    hear(number, draft)

        sampling, rows = Sampling(temperature), self._rows
        if dialogue is None:
            prepared = self._generator.prepare(weights)
            self._generator.write(prepared, drafts, sampling, batch_size=rows, on_stretch=hear_finished)
        elif "prefix" in masks_of(self._model):
            raise InputError("objective.environment needs causal attention. Set model.mask=causal.")
        else:
            self._turns().write(
                weights, drafts, sampling, batch_size=rows, hear=hear, answers=dialogue.answers
            )
        return [rollouts[number] for number in range(len(requests))]


def bytes_to_write(placement: Placement, cache_tokens: int) -> int:
    """About the most that writing adds on a device: a copy of the weights, and a cache left unsplit."""
    network, seq_len = placement.network, placement.config.seq_len
    held = sum(math.prod(weight.sharding.shard_shape(weight.shape)) for weight in network.weights.values())
    cached = hasattr(network.module(network.abstract), "new_cache")  # type: ignore[arg-type]
    kept = Passes(network, seq_len).bytes_per_slot * max(cache_tokens, seq_len) if cached else 0
    return round(held * jnp.dtype(network.compute.dtype).itemsize + kept)


def _log_probability_and_entropy(
    vocab_size: int, logits_BxV: jax.Array, token_B: jax.Array, settings: Settings
) -> jax.Array:
    logits_BxV = below(logits_BxV, vocab_size) / jnp.where(settings.temperature > 0, settings.temperature, 1)
    logs_BxV = jax.nn.log_softmax(logits_BxV)
    entropy_B = -(jnp.exp(logs_BxV) * logs_BxV).sum(-1, where=logs_BxV > -jnp.inf)
    return jnp.stack([log_probability(logits_BxV, token_B), entropy_B], -1)
