"""The log-probabilities of continuations. B batch, T position, S shard, N scored token, V vocabulary.

A short question is a tree, whose choices follow its context in one row. A long one's context is read into a
cache that each choice gets a copy of. Other requests are packed into rows as they are. In every case, logits
are found only for the tokens that are scored, a block at a time.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treadle.parallel.sharding import constrain
from treadle.research.inference.passes import Passes, at_positions, bucket, padded, round_up
from treadle.research.inference.sampling import below, likeliest, log_probability
from treadle.research.model.config import own_classes
from treadle.research.model.context import context_for
from treadle.research.model.options import groups_of, rope_reach
from treadle.research.model.prediction import Prediction
from treadle.research.model.weights import Weights

Pair = tuple[Sequence[int], Sequence[int]]
Target = tuple[int, int, int]  # A token's place, the token that should follow it, and whose request that is.


@dataclass
class ScoredText:
    """Tokens to read, and what is scored. Choices that differ only in their last token share one."""

    tokens: tuple[int, ...]
    targets: list[Target] = field(default_factory=list)
    branches: list[tuple[int, int]] = field(default_factory=list)
    """The place of each branch, and how many tokens before it belong to other branches."""

    def __len__(self) -> int:
        return len(self.tokens)


@dataclass
class SharedContext:
    shared: tuple[int, ...]
    """Its context, less the last token, which starts each piece."""
    pieces: list[ScoredText]

    def __len__(self) -> int:
        return len(self.shared) + sum(map(len, self.pieces))

    def as_tree(self) -> ScoredText:
        """The context, and then each piece as a branch of it."""
        tree = ScoredText(self.shared)
        for piece in self.pieces:
            tree.branches.append((len(tree), len(tree) - len(self.shared)))
            tree.targets += [(len(tree) + at, token, request) for at, token, request in piece.targets]
            tree.tokens += piece.tokens
        return tree

    def apart(self) -> list[ScoredText]:
        """Each piece after a copy of the context."""
        return [SharedContext(self.shared, [piece]).as_tree() for piece in self.pieces]


def questions_of(pairs: Iterable[Pair]) -> list[SharedContext]:
    by_context: dict[tuple[int, ...], dict[tuple[int, ...], ScoredText]] = defaultdict(dict)
    for request, (context, continuation) in enumerate(pairs):
        tokens = (context[-1], *continuation[:-1])
        piece = by_context[tuple(context[:-1])].setdefault(tokens, ScoredText(tokens))
        piece.targets += [(at, token, request) for at, token in enumerate(continuation)]
    return [SharedContext(shared, list(pieces.values())) for shared, pieces in by_context.items()]


PACKED = 256  # Tokens in a packed row, unless a request is longer.
TREE = 512  # Tokens in a row of trees, whose mask is an array.
PART = 16  # Tokens of each choice in a pass.
CACHE_BYTES = 2**30  # The most that a shard's contexts take in the cache, unless one alone takes more.


class Scorer:
    """Holds the compiled functions. Greedy decoding writes ids below `vocab_size`."""

    def __init__(self, passes: Passes, vocab_size: int, batch_size: int | None = None):
        self._passes, self._vocab_size = passes, vocab_size
        self._rows = batch_size and batch_size // passes.shards
        self._packs = not own_classes(passes.network.model)  # A user's part may ignore the documents' bounds.
        self._branches = self._packs and all(
            options.mixer != "delta" for options, _ in groups_of(passes.network.model)
        )
        self._whole, self._trees = (
            passes.updating(partial(self._score_whole, trees)) for trees in (False, True)
        )
        self._part = passes.updating(self._score_part)

    def __call__(
        self,
        weights: Weights,
        pairs: Sequence[Pair],
        can_cache: Callable[[Weights], bool],
        on_progress: Callable[[int, int], None],
    ) -> list[tuple[float, bool]]:
        """Each pair must fit the context. `on_progress` is told the tokens scored and their total."""
        reach = partial(rope_reach, self._passes.network.model)
        largest = min(TREE, self._passes.context, reach(1)) * self._branches
        trees, questions = [], []
        for each in questions_of(pairs):
            if len(each.pieces) > 1 and len(each) <= largest:
                trees.append(each.as_tree())
            else:
                questions.append(each)
        short = all(len(context) + len(rest) - 1 <= reach(1) for context, rest in pairs)
        shares = (
            short and any(map(_gains_by_a_cache, questions)) and can_cache(weights) and self._passes.forks
        )
        shared = [question for question in questions if shares and _gains_by_a_cache(question)]
        alone = [question for question in questions if not (shares and _gains_by_a_cache(question))]
        pieces = sorted((piece for question in alone for piece in question.apart()), key=len)
        totals, greedy = np.zeros(len(pairs)), np.ones(len(pairs), bool)
        done, total = 0, sum(len(continuation) for _, continuation in pairs)
        alike = itertools.groupby(pieces, lambda piece: reach(len(piece)))
        packed = [self._packed(weights, list(own), most) for most, own in alike]
        packed.append(self._packed(weights, trees, largest, trees=True))
        for batches in (self._shared(weights, shared), *packed):
            for requests_N, scores_N, best_N in batches:
                np.add.at(totals, requests_N, scores_N)
                greedy[requests_N[~best_N]] = False
                on_progress(done := done + len(requests_N), total)
        return list(zip(totals.tolist(), greedy.tolist(), strict=True))

    def _packed(
        self, weights: Weights, pieces: list[ScoredText], most: int, trees: bool = False
    ) -> Iterator[tuple[np.ndarray, ...]]:
        """Longest first. Each row, of up to `most` tokens, is filled with the longest pieces that fit."""
        passes, pieces = self._passes, sorted(pieces, key=len)
        function, usual = (self._trees, TREE) if trees else (self._whole, PACKED)
        each_shard = -(-sum(map(len, pieces)) // passes.shards)
        while pieces:
            least = min(usual, bucket(each_shard)) if self._packs else 32
            length = min(bucket(len(pieces[-1]), least), passes.context, most)
            rows = self._rows or max(1, min(passes.tokens, bucket(each_shard)) // length)
            tokens_BxT, first_BxT = np.zeros((2, passes.shards * rows, length), np.int32)
            targets: list[list[Target]] = [[] for _ in tokens_BxT]
            for row, own in enumerate(targets):
                at = 0
                while (self._packs or not at) and (fit := bisect.bisect(pieces, length - at, key=len)):
                    piece = pieces.pop(fit - 1)
                    own += [(at + position, token, request) for position, token, request in piece.targets]
                    tokens_BxT[row, at : at + len(piece)], first_BxT[row, at:] = piece.tokens, at
                    for place, skipped in piece.branches:  # Its positions go on from its context's.
                        first_BxT[row, at + place :] = at + skipped
                    at += len(piece)
            yield self._run(function, weights, None, targets, tokens_BxT, first_BxT)[1:]

    def _shared(self, weights: Weights, questions: list[SharedContext]) -> Iterator[tuple[np.ndarray, ...]]:
        """Questions of like size go together. Each shard then takes its own contexts' choices, by length."""
        passes, questions = self._passes, sorted(questions, key=_size, reverse=True)
        most = self._rows or min(passes.tokens // PART, bucket(-(-len(questions) // passes.shards), 1))
        at = 0
        while at < len(questions):
            rows, slots, part = self._shape(questions[at : at + most * passes.shards], most)
            batch = questions[at : (at := at + rows * passes.shards)]
            shards = [batch[shard :: passes.shards] for shard in range(passes.shards)]
            contexts = [
                row for own in shards for row in _filled([question.shared for question in own], rows, ())
            ]
            cache, first, filled = passes.prefill(weights, contexts, slots, part)
            choices = [_longest_first(own) for own in shards]
            for start in range(0, max(map(len, choices)), rows):
                taken = [
                    choice for own in choices for choice in _filled(own[start:], rows, (0, ScoredText(())))
                ]
                sources = np.array([source for source, _ in taken], np.int32)
                first_B = first[sources + np.arange(len(taken)) // rows * rows]
                pieces = [piece for _, piece in taken]
                yield from self._choices(weights, passes.fork(cache, sources), pieces, first_B, filled)
            del cache  # Before the next one is made.

    def _shape(self, questions: list[SharedContext], rows: int) -> tuple[int, int, int]:
        """A shard's rows, their slots, and the part of a context that one pass takes."""
        context, choice = (max(_size(question)[side] for question in questions) for side in (0, 1))
        choice = round_up(choice, PART)
        slots = bucket(context + choice, 128)
        while True:
            while rows > 1 and not self._rows and rows * slots * self._passes.bytes_per_slot > CACHE_BYTES:
                rows //= 2
            part = min(self._passes.part(rows, slots), slots // 8)
            if round_up(context, part) + choice <= slots:
                return rows, slots, part
            slots *= 2

    def _choices(
        self, weights: Weights, cache: Any, pieces: list[ScoredText], first_B: np.ndarray, filled: int
    ) -> Iterator[tuple[np.ndarray, ...]]:
        tokens_BxT = padded([piece.tokens for piece in pieces], round_up(max(map(len, pieces)), PART))
        for at in range(0, tokens_BxT.shape[1], PART):
            targets = [
                [
                    (place - at, token, request)
                    for place, token, request in piece.targets
                    if 0 <= place - at < PART
                ]
                for piece in pieces
            ]
            rows = (tokens_BxT[:, at : at + PART], first_B, np.int32(filled + at))
            cache, *results = self._run(self._part, weights, cache, targets, *rows)
            yield tuple(results)

    def _run(
        self, function: Any, weights: Weights, cache: Any, targets: list[list[Target]], *arguments: Any
    ) -> tuple[Any, ...]:
        """The cache, and for each of `targets` its request, its score and whether it is the best."""
        rows, length = len(targets) // self._passes.shards, arguments[0].shape[1]
        shards: list[list[Target]] = [[] for _ in range(self._passes.shards)]
        for row, own in enumerate(targets):
            shards[row // rows] += [(row % rows * length + at, token, request) for at, token, request in own]
        count = max(map(len, shards))
        table = np.full((len(shards), bucket(max(count, rows * length)), 3), -1, np.int32)
        for into, own in zip(table, shards, strict=True):
            into[: len(own)] = np.reshape(own, (-1, 3))
        cache, results = function(weights, cache, table[..., :2], np.int32(count), *arguments)
        real = table[..., 2] >= 0
        return cache, table[real, 2], *(result[real] for result in results)

    def _score_whole(
        self, trees: bool, weights: Weights, _: None, targets_SxNx2: Any, count: Any, *rows: Any
    ) -> Any:
        network = self._passes.network

        def score(_: None, targets_SxNx2: jax.Array, tokens_BxT: jax.Array, first_BxT: jax.Array) -> Any:
            context = context_for(tokens_BxT, network.compute)
            if self._packs:
                context = replace(
                    context, positions=context.positions - first_BxT, segments=first_BxT, trees=trees
                )
            return None, self._scores(network(weights, tokens_BxT, context), targets_SxNx2, count)

        return self._passes.on_replicas(score, None, targets_SxNx2, *rows)

    def _score_part(self, weights: Weights, cache: Any, targets_SxNx2: Any, count: Any, *rest: Any) -> Any:
        *rows, filled = rest

        def score(cache: Any, targets_SxNx2: jax.Array, tokens_BxT: jax.Array, first_B: jax.Array) -> Any:
            cache, prediction = self._passes.advance(weights, cache, tokens_BxT, first_B, filled)
            return cache, self._scores(prediction, targets_SxNx2, count)

        return self._passes.on_replicas(score, cache, targets_SxNx2, *rows)

    def _scores(self, prediction: Prediction, targets_SxNx2: jax.Array, count: jax.Array) -> Any:
        """The log-probability of each shard's first `count` targets, and whether each is the likeliest."""
        shards, size, _ = targets_SxNx2.shape
        block = min(size, self._passes.tokens // 4)
        hidden = prediction.hidden.reshape(shards, -1, prediction.hidden.shape[-1])
        prediction = replace(prediction, hidden=constrain(hidden, "batch", None, None))

        def one(index: jax.Array, arrays: Any) -> Any:
            own = jax.lax.dynamic_slice_in_dim(targets_SxNx2, index * block, block, axis=1)
            logits = constrain(at_positions(prediction, own[..., 0]).logits, "batch", None, "vocab")
            scores = log_probability(logits, own[..., 1])
            best = likeliest(below(logits, self._vocab_size)) == own[..., 1]
            return jax.tree.map(
                lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, index * block, axis=1),
                arrays,
                (scores, best),
            )

        start = (jnp.zeros((shards, size)), jnp.zeros((shards, size), bool))
        return jax.lax.fori_loop(0, -(-count // block), one, start)


def _size(question: SharedContext) -> tuple[int, int]:
    """Its context once padded, and its longest piece."""
    return round_up(len(question.shared), PART), max(map(len, question.pieces))


def _gains_by_a_cache(question: SharedContext) -> bool:
    """Whether one saves more tokens than it pads: half a part, for the context and for each piece."""
    count = len(question.pieces)
    return (count - 1) * len(question.shared) > (count + 1) * PART // 2


def _longest_first(questions: list[SharedContext]) -> list[tuple[int, ScoredText]]:
    """Every piece, with its question's number."""
    pieces = [(number, piece) for number, question in enumerate(questions) for piece in question.pieces]
    return sorted(pieces, key=lambda entry: -len(entry[1]))


def _filled(items: list[Any], size: int, filler: Any) -> list[Any]:
    return (items[:size] + [filler] * size)[:size]
