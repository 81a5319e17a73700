"""Writes episodes of several turns. B batch, E ends, N tokens of a stretch, V vocabulary.

An episode keeps one row of the cache from its prompt to its end, so it reads each token once. While it waits
for an answer, the other rows go on, and when it ends, the next episode takes its row.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from treadle.data.sampling.batches import NextTurn
from treadle.research.inference.generation import Continuation
from treadle.research.inference.passes import Unstacker, bucket, padded, round_up
from treadle.research.inference.ragged import FullRaggedPasses, RaggedCheck, RaggedPasses
from treadle.research.inference.sampling import Sampling, Settings, below, choose
from treadle.research.model.options import rope_reach
from treadle.research.model.runtime.network import Network
from treadle.research.model.weights import Weights

STRETCH = 16  # The most tokens that the loop takes before the host looks for replies and answers.
READERS = 4  # The rows of a shard that read a prompt or an answer in one pass.
FEW = 8  # So many tokens are not worth a pass of their own, and go through the loop beside the other rows.


@dataclass
class _Episode:
    number: int
    turn: Continuation
    """Its prompt is all that came before it. Once it is finished, the episode waits for an answer."""
    drawn: int = 0
    """In earlier turns."""
    read: int = 0
    """The tokens that the cache holds."""
    reach: int = 0
    """The length up to which those hold. Past it, LongRoPE turns the whole text otherwise."""

    @property
    def text(self) -> list[int]:
        return self.turn.prompt + self.turn.tokens


class _Rows(NamedTuple):
    known_BxN: Any
    """The next tokens of the text, which are read before any is drawn."""
    start_B: Any
    lengths_B: Any
    left_B: Any
    """How many more a row may draw. At 0 it stands still."""
    drawn_B: Any
    keys_Bx2: Any
    ends_BxE: Any


class TurnGenerator:
    """An episode has `context + 1` tokens at most. The rest is as for `Generator`."""

    def __init__(
        self,
        network: Network,
        *,
        context: int,
        vocab_size: int,
        options: Mapping[str, Any],
        measure: Callable[..., jax.Array],
    ):
        self._check, self._unstack = RaggedCheck(network, context, options), Unstacker(network)

        @cache
        def compiled(cached: bool) -> _Compiled:
            if cached:
                return _Compiled(RaggedPasses(self._unstack.network, context, options), vocab_size, measure)
            return _Compiled(FullRaggedPasses(network, context, options), vocab_size, measure)

        self._compiled = compiled

    def write(
        self,
        weights: Weights,
        first_turns: Sequence[Continuation],
        sampling: Sampling,
        *,
        batch_size: int,
        hear: Callable[[int, Continuation], None],
        answers: Callable[..., dict[int, NextTurn | None]],
    ) -> None:
        """Plays each episode to its end. `hear` and `answers` are as a `Dialogue`'s."""
        cached = self._check(weights)
        compiled, waiting = self._compiled(cached), deque(_Episode(*x) for x in enumerate(first_turns))
        shards = compiled.passes.shards
        wanted = -(-len(waiting) // shards)
        size = min(batch_size // shards, bucket(wanted, 1), round_up(wanted, 8))
        table = _Table(compiled, self._unstack(weights) if cached else weights, size, first_turns)
        while waiting or any(table.rows):
            for row in range(len(table.rows)):
                if waiting and not table.rows[row]:
                    table.rows[row] = waiting.popleft()
            table.read()
            for episode in table.write(sampling):
                hear(episode.number, episode.turn)
            for number, answer in answers(wait=not table.writing()).items():
                table.go_on(number, answer)


class _Table:
    """The cache, and the episode in each of its rows. Each shard has `size` of them."""

    def __init__(self, compiled: "_Compiled", weights: Any, size: int, turns: Sequence[Continuation]):
        self._compiled, self._weights, self._size, passes = compiled, weights, size, compiled.passes
        self.rows: list[_Episode | None] = [None] * (size * passes.shards)
        self._cache = passes.new_rows(weights, len(self.rows))
        self._readers, self._ends = min(READERS, size), bucket(max(len(turn.ends) for turn in turns), 4)
        longest = STRETCH if passes.is_recurrent else 256
        self._part = min(passes.part(self._readers, passes.context), passes.context, longest)
        self._least = self._part if passes.is_recurrent else FEW + 1

    def writing(self) -> dict[int, _Episode]:
        """By row."""
        return {row: own for row, own in enumerate(self.rows) if own and not own.turn.finish}

    def go_on(self, number: int, answer: NextTurn | None) -> None:
        row, episode = next((row, own) for row, own in enumerate(self.rows) if own and own.number == number)
        if answer is None:
            self.rows[row] = None
            return
        episode.drawn += len(episode.turn.tokens)
        turn = episode.turn
        episode.turn = Continuation(episode.text + answer.tokens, turn.key, answer.limit, turn.ends)

    def read(self) -> None:
        """Takes in the prompts and answers that are long. Rows of a shard that are alike read theirs once."""
        alike = defaultdict(list)
        for row, episode in self.writing().items():
            text = episode.text
            if len(text) > episode.reach:
                episode.read, episode.reach = 0, rope_reach(self._compiled.passes.network.model, len(text))
            if self._is_behind(episode):
                alike[row // self._size, episode.read, tuple(text)].append(row)
        readers = [first for first, *_ in alike.values()]
        while behind := [row for row in readers if self._is_behind(self._in(row))]:
            self._read_part(self._some(behind))
        sources = {row: first for first, *others in alike.values() for row in others}
        while sources:
            targets = self._some(list(sources))
            origins = [None if row is None else sources.pop(row) for row in targets]
            self._cache, _ = self._compiled.copy(None, self._cache, *map(self._numbers, (origins, targets)))
        for first, *others in alike.values():
            for row in others:
                self._in(row).read = self._in(first).read

    def write(self, sampling: Sampling) -> list[_Episode]:
        """Takes a stretch of tokens in each row that has a turn. Gives the episodes whose turns it ended."""
        writing, count = self.writing(), len(self.rows)
        start_B, lengths_B, left_B, drawn_B = np.zeros((4, count), np.int32)
        known_BxN, keys_Bx2 = np.zeros((count, STRETCH), np.int32), np.zeros((count, 2), np.uint32)
        ends_BxE = np.full((count, self._ends), -1, np.int32)
        rows = _Rows(known_BxN, start_B, lengths_B, left_B, drawn_B, keys_Bx2, ends_BxE)
        for row, episode in enumerate(self.rows):
            rows.start_B[row] = episode.read if episode else 0
        for row, episode in writing.items():
            turn, text = episode.turn, episode.text
            known = text[episode.read : episode.read + STRETCH]
            rows.known_BxN[row, : len(known)], rows.lengths_B[row] = known, len(text)
            rows.left_B[row] = min(turn.limit - len(turn.tokens), episode.reach + 1 - len(text))
            rows.drawn_B[row], rows.keys_Bx2[row] = episode.drawn + len(turn.tokens), turn.key
            rows.ends_BxE[row, : len(turn.ends)] = list(turn.ends)
        self._cache, (read_B, tokens_BxN, scores_BxN) = self._compiled.loop(
            self._weights, self._cache, rows, sampling.settings
        )
        for row, episode in writing.items():
            episode.read, new = int(read_B[row]), tokens_BxN[row] >= 0
            if new.any():
                episode.turn.add(tokens_BxN[row, new].tolist(), scores_BxN[row, new].tolist())
        return [episode for episode in writing.values() if episode.turn.finish]

    def _in(self, row: int) -> _Episode:
        episode = self.rows[row]
        assert episode
        return episode

    def _is_behind(self, episode: _Episode) -> bool:
        """A text's last token is left to the loop, which draws the next one from it."""
        return len(episode.text) - 1 - episode.read >= self._least

    def _some(self, rows: list[int]) -> list[int | None]:
        """As many of `rows` as one pass takes, shard by shard. None fills a shard's places up."""
        chosen: list[int | None] = []
        for shard in range(self._compiled.passes.shards):
            own: list[int | None] = [row for row in rows if row // self._size == shard]
            chosen += (own + [None] * self._readers)[: self._readers]
        return chosen

    def _numbers(self, rows: list[int | None]) -> np.ndarray:
        """Within their shards."""
        return np.array([self._size if row is None else row % self._size for row in rows], np.int32)

    def _read_part(self, rows: list[int | None]) -> None:
        episodes = [None if row is None else self._in(row) for row in rows]
        parts = [own.text[:-1][own.read : own.read + self._part] if own else [] for own in episodes]
        start_B, lengths_B = np.array(
            [(own.read, len(own.text)) if own else (0, 0) for own in episodes], np.int32
        ).T
        self._cache, _ = self._compiled.read(
            self._weights, self._cache, self._numbers(rows), padded(parts, self._part), start_B, lengths_B
        )
        for episode, part in zip(episodes, parts, strict=True):
            if episode:
                episode.read += len(part)


class _Compiled:
    """The three things that the devices do. Each has one shape, so that no timing changes a rounding."""

    def __init__(self, passes: RaggedPasses, vocab_size: int, measure: Callable[..., jax.Array]):
        self.passes, self._vocab_size, self._measure = passes, vocab_size, measure
        self.read, self.copy = passes.updating(self._read), passes.updating(self._copy)
        self.loop = passes.updating(self._loop)

    def _read(self, weights: Any, cache: Any, rows_B: jax.Array, *given: jax.Array) -> Any:
        passes = self.passes

        def read(cache: Any, tokens_BxT: jax.Array, start_B: jax.Array, lengths_B: jax.Array) -> Any:
            return passes.move(weights, cache, tokens_BxT, start_B, lengths_B, lengths_B > 0)[0], None

        own, _ = passes.on_replicas(read, passes.rows_of(cache, rows_B), *given)
        return passes.with_rows(cache, rows_B, own), None

    def _copy(self, _: None, cache: Any, sources_B: jax.Array, targets_B: jax.Array) -> Any:
        return self.passes.with_rows(cache, targets_B, self.passes.rows_of(cache, sources_B)), None

    def _loop(self, weights: Any, cache: Any, rows: _Rows, settings: Settings) -> Any:
        """How far each row has read, and the tokens that it drew with their measures. The others are -1."""

        def next_token(cache: Any, rows: _Rows, last_B: jax.Array) -> Any:
            cache, prediction = self.passes.move(
                weights, cache, last_B[:, None], rows.start_B, rows.lengths_B, rows.left_B > 0
            )
            logits_BxV = prediction.logits[:, 0]
            token_B = choose(below(logits_BxV, self._vocab_size), rows.keys_Bx2, rows.drawn_B, settings)
            return cache, (token_B, self._measure(logits_BxV, token_B, settings))

        def body(carried: Any) -> Any:
            done, cache, rows, tokens_BxN, scores_BxN = carried
            cache, (token_B, score_B) = self.passes.on_replicas(
                next_token, cache, rows, rows.known_BxN[:, done]
            )
            moves_B = rows.left_B > 0
            draws_B = moves_B & (rows.start_B + 1 == rows.lengths_B)
            ends_B = draws_B & (token_B[:, None] == rows.ends_BxE).any(-1)
            is_next_BxN = draws_B[:, None] & (jnp.arange(STRETCH) == done + 1)
            rows = rows._replace(
                known_BxN=jnp.where(is_next_BxN, token_B[:, None], rows.known_BxN),
                start_B=rows.start_B + moves_B,
                lengths_B=rows.lengths_B + draws_B,
                left_B=jnp.where(ends_B, 0, rows.left_B - draws_B),
                drawn_B=rows.drawn_B + draws_B,
            )
            tokens_BxN = tokens_BxN.at[:, done].set(jnp.where(draws_B, token_B, -1))
            return done + 1, cache, rows, tokens_BxN, scores_BxN.at[:, done].set(score_B)

        shape, measure = rows.known_BxN.shape, partial(self._measure, settings=settings)
        measured = jax.eval_shape(measure, np.zeros((1, 1), np.float32), np.zeros(1, np.int32))
        start = (
            jnp.int32(0),
            cache,
            rows,
            jnp.full(shape, -1, jnp.int32),
            jnp.zeros(shape + measured.shape[1:]),
        )
        _, cache, rows, *written = jax.lax.while_loop(
            lambda carried: (carried[0] < STRETCH) & (carried[2].left_B > 0).any(), body, start
        )
        return cache, (rows.start_B, *written)
