"""Continues rows of tokens, in a compiled loop. B batch, E ends, N new tokens, V vocabulary."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from treadle.research.inference.passes import (
    FullPasses,
    Passes,
    Unstacker,
    at_positions,
    bucket,
    padded,
    round_up,
)
from treadle.research.inference.sampling import Sampling, Settings, below, choose, keys_for, log_probability
from treadle.research.kernels.plain import ExactKernels
from treadle.research.model.config import own_classes
from treadle.research.model.context import Compute, context_for
from treadle.research.model.options import masks_of, rope_reach
from treadle.research.model.runtime.network import Network
from treadle.research.model.weights import Weights
from treadle.terminal import say

CHUNK = 512  # A prompt enters the cache in parts of at most this many tokens.
ROWS = 32  # Written at once on a shard.
STRETCH = 64  # The most tokens that the loop writes before the host looks, so that Ctrl-C is answered.


@dataclass
class Continuation:
    """A sample while it is written."""

    prompt: list[int]
    key: np.ndarray
    limit: int
    ends: Collection[int]
    """The ids that end it, and are its last token."""
    tokens: list[int] = field(default_factory=list)
    log_probabilities: list[float] = field(default_factory=list)
    finish: Literal["end", "stop", "length"] | None = None

    def add(self, tokens: list[int], log_probabilities: list[float]) -> None:
        self.tokens += tokens
        self.log_probabilities += log_probabilities
        if self.tokens[-1] in self.ends:
            self.finish = "end"
        elif len(self.tokens) == self.limit:
            self.finish = "length"

    @property
    def written(self) -> list[int]:
        return self.tokens[:-1] if self.finish == "end" else self.tokens


class _Rows(NamedTuple):
    last_B: Any
    """The token that the model has yet to read."""
    left_B: Any
    """How many more a row may write."""
    first_B: Any
    keys_Bx2: Any
    ends_BxE: Any


class Generator:
    """The model sees `context` tokens at most, and writes ids below `vocab_size`.

    `measure(logits, tokens, settings)` gives what a draft keeps for each token, in `log_probabilities`.
    """

    def __init__(
        self,
        network: Network,
        *,
        context: int,
        vocab_size: int,
        options: Mapping[str, Any] | None = None,
        measure: Callable[..., jax.Array] = lambda logits, tokens, _: log_probability(logits, tokens),
    ):
        self._network, self._context, self._vocab_size, self._measure = network, context, vocab_size, measure
        self.cached: bool | None = None
        """Whether the model's cache is used, which `prepare` settles."""
        self.check, self._unstack = CacheCheck(network, context, options), Unstacker(network)

        @cache
        def compiled(cached: bool) -> tuple[Passes, Callable[..., Any]]:
            passes = (
                Passes(self._unstack.network, context, options)
                if cached
                else FullPasses(network, context, options)
            )
            return passes, passes.updating(partial(self._loop, passes))

        self._compiled = compiled

    def __call__(
        self,
        weights: Weights,
        prompts: list[list[int]],
        *,
        max_tokens: int,
        sampling: Sampling,
        stops: Collection[int],
        seed: int,
    ) -> list[list[int]]:
        """What follows each prompt, up to the first of `stops`, which is left out."""
        drafts = [
            Continuation(*keyed, max_tokens, stops)
            for keyed in zip(prompts, keys_for(prompts, seed), strict=True)
        ]
        self.write(self.prepare(weights), drafts, sampling)
        return [draft.written for draft in drafts]

    def prepare(self, weights: Weights) -> dict[str, Any]:
        """The weights as `write` takes them."""
        self.cached = self.cached is not False and self.check(weights)
        return self._unstack(weights) if self.cached else weights

    def write(
        self,
        weights: dict[str, Any],
        drafts: Sequence[Continuation],
        sampling: Sampling,
        *,
        batch_size: int | None = None,
        stretch: int = STRETCH,
        on_stretch: Callable[[], None] = lambda: None,
    ) -> None:
        """Finishes each draft. It is given its new tokens every `stretch`, and may then end itself."""
        passes, _ = self._compiled(bool(self.cached))
        rows = _rows_for(len(drafts), passes.shards, batch_size // passes.shards if batch_size else ROWS)
        ordered = sorted(drafts, key=lambda draft: (-len(draft.prompt), draft.prompt))
        for at in range(0, len(ordered), size := rows * passes.shards):
            batch = ordered[at : at + size]
            idle = Continuation(batch[-1].prompt, batch[-1].key, 0, (), finish="length")
            batch += [idle] * (size - len(batch))
            while any(not draft.finish for draft in batch):
                for _ in self._stretches(weights, batch, sampling, stretch):
                    on_stretch()

    def _stretches(
        self, weights: Any, batch: list[Continuation], sampling: Sampling, stretch: int
    ) -> Iterator[None]:
        """Reads the texts so far and goes on, until one of them outgrows the context or the cache is full."""
        passes, loop = self._compiled(bool(self.cached))
        longest = max(len(draft.prompt) for draft in batch) + max(draft.limit for draft in batch)
        texts = [[0] if draft.finish and draft.limit else draft.prompt + draft.tokens for draft in batch]
        seen = [text[first_seen(len(text), self._context) :] for text in texts]
        state, first_B, filled, slots = self._read(
            passes, weights, [row[:-1] for row in seen], min(longest, self._context)
        )
        keys_Bx2 = np.stack([draft.key for draft in batch])
        ends_BxE = padded(
            [[*draft.ends] for draft in batch], bucket(max(len(draft.ends) for draft in batch), 4), fill=-1
        )
        most_B = np.array([min(self._context, rope_reach(self._network.model, len(row))) for row in seen])
        while live := [row for row, draft in enumerate(batch) if not draft.finish]:
            count = min(stretch, slots - filled, (most_B + first_B)[live].min() - filled)
            if count == 0:
                return
            last_B = np.array([(draft.tokens or draft.prompt)[-1] for draft in batch], np.int32)
            rows = _Rows(
                last_B,
                np.array([min(_left(draft), STRETCH) for draft in batch], np.int32),
                first_B,
                keys_Bx2,
                ends_BxE,
            )
            numbers = np.array([filled, len(batch[live[0]].tokens), count], np.int32)
            state, (tokens_BxN, scores_BxN) = loop(weights, state, rows, numbers, sampling.settings)
            filled += count
            for row in live:
                new = tokens_BxN[row] >= 0
                batch[row].add(tokens_BxN[row, new].tolist(), scores_BxN[row, new].tolist())
            yield

    def _read(self, passes: Passes, weights: Any, rows: list[list[int]], longest: int) -> tuple[Any, ...]:
        """A cache that holds `rows`. Those of a shard that are the same are read once."""
        size = len(rows) // passes.shards
        shards = [[tuple(row) for row in rows[at : at + size]] for at in range(0, len(rows), size)]
        distinct = [list(dict.fromkeys(own)) for own in shards]
        count = bucket(max(map(len, distinct)), 1)
        shares = count < size and passes.forks
        part = min(passes.part(count if shares else size, longest), bucket(max(map(len, rows))), CHUNK)
        slots = round_up(longest + part, 64 if longest <= 512 else 256)
        if not shares:
            return *passes.prefill(weights, rows, slots, part), slots
        read = [row for own in distinct for row in (own + [()] * count)[:count]]
        state, first, filled = passes.prefill(weights, read, slots, part)
        sources = np.array(
            [[own.index(row) for row in shard] for own, shard in zip(distinct, shards, strict=True)]
        )
        first_B = np.take_along_axis(first.reshape(passes.shards, -1), sources, 1).ravel()
        return passes.fork(state, sources.ravel()), first_B, filled, slots

    def _loop(
        self, passes: Passes, weights: Any, state: Any, rows: _Rows, numbers: jax.Array, settings: Settings
    ) -> Any:
        """Up to `count` tokens for each row, with their log-probabilities. After a row's end they are -1."""
        filled, step, count = numbers

        def next_token(done: jax.Array, state: Any, rows: _Rows) -> Any:
            state, prediction = passes.advance(
                weights, state, rows.last_B[:, None], rows.first_B, filled + done
            )
            logits_BxV = prediction.logits[:, 0]
            token_B = choose(below(logits_BxV, self._vocab_size), rows.keys_Bx2, step + done, settings)
            return state, (token_B, self._measure(logits_BxV, token_B, settings))

        def body(carried: Any) -> Any:
            done, state, rows, tokens_BxN, scores_BxN = carried
            state, (token_B, score_B) = passes.on_replicas(partial(next_token, done), state, rows)
            live_B = rows.left_B > 0
            goes_on_B = live_B & (token_B[:, None] != rows.ends_BxE).all(-1)
            rows = rows._replace(last_B=token_B, left_B=jnp.where(goes_on_B, rows.left_B - 1, 0))
            tokens_BxN = tokens_BxN.at[:, done].set(jnp.where(live_B, token_B, -1))
            return done + 1, state, rows, tokens_BxN, scores_BxN.at[:, done].set(score_B)

        shape = (len(rows.last_B), STRETCH)
        measured = jax.eval_shape(
            self._measure, np.zeros((1, 1), np.float32), np.zeros(1, np.int32), settings
        )
        scores_BxN = jnp.zeros(shape + measured.shape[1:])
        start = (jnp.int32(0), state, rows, jnp.full(shape, -1, jnp.int32), scores_BxN)
        _, state, _, *written = jax.lax.while_loop(
            lambda carried: (carried[0] < count) & (carried[2].left_B > 0).any(), body, start
        )
        return state, written


def first_seen(length: int, context: int) -> int:
    """Where the model's view of `length` tokens starts. A full context sheds its older half."""
    half = max(1, context // 2)
    return round_up(max(0, length - context), half)


def _left(draft: Continuation) -> int:
    return 0 if draft.finish else draft.limit - len(draft.tokens)


def _rows_for(drafts: int, shards: int, most: int) -> int:
    """A shard's rows in each of the fewest batches, so that the last one is not mostly padding."""
    per_shard = max(1, -(-drafts // shards))
    even = -(-per_shard // -(-per_shard // most))
    return min(most, bucket(even, 1), round_up(even, 8))


LENGTH = 256


class CacheCheck:
    """Holds a model with parts of the user's own to its full pass, in fp32.

    Success holds only for those weights: a part that starts at zero hides its fault until it is trained.
    """

    def __init__(self, network: Network, context: int, options: Mapping[str, Any] | None = None):
        self._network, self._context, self._options = network, context, options
        self._failed = False

    def __call__(self, weights: Weights) -> bool:
        if self._failed or not hasattr(self._network.module(weights), "new_cache"):
            return False
        if "prefix" in masks_of(self._network.model):  # A prompt's last token changes what the others keep.
            return False
        if not own_classes(self._network.model):
            return True
        try:
            if self._agrees(weights, None)[1]:
                return True
            problem = "gives other logits"
        except (TypeError, ValueError, KeyError) as error:  # The full pass may still work.
            problem = f"fails ({str(error).partition(chr(10))[0][:200]})"
        self._failed = True
        say(
            f"With a cache, this model {problem}, so each token or choice takes a full pass. A part that "
            "mixes tokens can keep its state with new_cache (docs/guides/layers.md)."
        )
        return False

    @cached_property
    def _agrees(self) -> Any:
        """Each shard has two rows, of which the second starts with padding. They are read in three calls."""
        network = self._network.like(compute=Compute(kernels=ExactKernels()))
        passes, length = Passes(network, self._context, self._options), max(3, min(self._context, LENGTH))
        tokens = np.random.default_rng(0).integers(network.model.vocab_size, size=(2 * passes.shards, length))
        first, ends = np.tile([0, 1], passes.shards), (length // 2, length - 1, length)

        def compare(weights: Weights, cache: Any, tokens_BxT: jax.Array, first_B: jax.Array) -> Any:
            cached = []
            for start, end in zip((0, *ends), ends, strict=False):
                cache, prediction = passes.advance(weights, cache, tokens_BxT[:, start:end], first_B, start)
                cached.append(at_positions(prediction, jnp.full((len(first_B), 1), end - start - 1)).logits)
            bare = jax.vmap(jnp.roll)(tokens_BxT, -first_B)
            whole = network(weights, bare, context_for(bare, network.compute))
            expected = at_positions(whole, jnp.array(ends[1:]) - 1 - first_B[:, None]).logits
            return cache, (jnp.concatenate(cached[1:], 1), expected)

        def agrees(weights: Weights, _: None) -> tuple[None, jax.Array]:
            cache = passes.empty(weights, len(tokens), length)
            rows = (jnp.asarray(tokens), jnp.asarray(first))
            actual, expected = passes.on_replicas(lambda *own: compare(weights, *own), cache, *rows)[1]
            return None, jnp.abs(actual - expected).max() <= 1e-4 * jnp.abs(expected).max()

        return passes.updating(agrees)
