"""Where the loop gets its batches and held-out scores: from the data alone, or with the model's help."""

import itertools
import math
import textwrap
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from treadle.data.corpus import Corpus
from treadle.data.feed import open_feed
from treadle.data.sampling.batches import Drawn, LiveEvaluation, LiveTraining
from treadle.errors import InputError
from treadle.parallel.cluster import group
from treadle.parallel.cluster.watchdog import Watchdog
from treadle.research.config.run import Config
from treadle.research.inference.passes import round_up
from treadle.research.inference.writer import RolloutWriter
from treadle.research.loop.report import TRIAL
from treadle.research.model.context import STEP
from treadle.research.model.weights import Weights
from treadle.research.objectives.objective import Batch, can_share
from treadle.research.runs.folder import writing
from treadle.research.runs.metrics import MetricsWriter
from treadle.research.training import evaluation
from treadle.research.training.evaluation import Score
from treadle.research.training.program import Program, State
from treadle.storage import Location, write_json
from treadle.terminal import say

KEPT = "batches"
"""The part of a checkpoint that holds batches which later steps still need."""


class Supply:
    """Batches that the seed and the step fix, so that they are read ahead and need no state."""

    def __init__(self, program: Program, corpus: Corpus) -> None:
        self._program, self._corpus = program, corpus
        self.state: State = {}
        """To be saved with the run's own."""

    def open(self, state: State, run: Location, metrics: MetricsWriter, watchdog: Watchdog) -> None:
        """Takes its part out of a run's `state`."""

    def feed(self, done: int, weights: Callable[[], Weights]) -> AbstractContextManager[Iterator[Batch]]:
        """The batches after `done` steps. Take each only once the step before it has been started."""
        return open_feed(
            self._program.config.data.feed, self._corpus.readable, self._program.batch_sharding, done
        )

    def host_batch(self, index: int, done: int, weights: Weights) -> dict[str, np.ndarray]:
        return self._corpus.readable.host_batch(index)

    def score(self, done: int, weights: Weights, data: Any, limit: int | None, **options: Any) -> Score:
        has_grown = done in self._program.config.growths  # Then only the next step has this model.
        program = self._program.at(done if has_grown else max(done - 1, 0))
        return evaluation.score(
            program,
            program.objective,
            weights,
            data,
            self._corpus.tokenizer,
            done=done,
            frozen=program.frozen,
            limit=limit,
            **options,
        )


class LiveSupply(Supply):
    """Batches that the weights of the moment have a hand in. Every rank draws all of each."""

    def __init__(self, program: Program, corpus: Corpus, source: LiveTraining) -> None:
        super().__init__(program, corpus)
        self._source, self._writer = (
            source,
            RolloutWriter(program, corpus.text_tokenizer, source.cache_tokens),
        )
        self._like = program.abstract_batch(source.arrays)
        self._trim = _trimmer(program, self._like, source.longest)
        if source.span > 1:
            if change := _change_of_batches(program.config):
                raise InputError(source.why_not(change))
            self.state = _kept([self._like] * source.held)

    def open(self, state: State, run: Location, metrics: MetricsWriter, watchdog: Watchdog) -> None:
        self._run, self._metrics, self._watchdog = run, metrics, watchdog
        self.state = {KEPT: state.pop(KEPT)} if KEPT in state else {}

    def feed(self, done: int, weights: Callable[[], Weights]) -> AbstractContextManager[Iterator[Batch]]:
        return nullcontext(self._trim(self._next(step, weights())) for step in itertools.count(done))

    def host_batch(self, index: int, done: int, weights: Weights) -> dict[str, np.ndarray]:
        if index != done:
            return super().host_batch(index, done, weights)
        if done % self._source.span:
            return process_allgather(self._held(done), tiled=True)
        return self._draw(done, weights).batches[0]

    def score(self, done: int, weights: Weights, data: Any, limit: int | None, **options: Any) -> Score:
        assert isinstance(data, LiveEvaluation)
        with self._watchdog.patient("writing"):
            written = data.score(self._write(done, weights), self._objective(max(done - 1, 0)), limit)
            if isinstance(written, dict):
                return Score(written, 0, 0)
            return super().score(done, weights, written, limit, **options)

    def _next(self, done: int, weights: Weights) -> Batch:
        if done % self._source.span:
            return self._held(done)
        drawn = self._draw(done, weights)
        if drawn.samples and group.rank() == 0:
            self._log(done + 1, drawn.samples)
        batches: list[Batch] = [
            {
                name: jax.make_array_from_callback(x.shape, self._like[name].sharding, x.__getitem__)
                for name, x in batch.items()
            }
            for batch in drawn.batches
        ]
        self.state = _kept(batches) if self._source.span > 1 else {}
        return batches[0]

    def _draw(self, done: int, weights: Weights) -> Drawn:
        with self._watchdog.patient("writing"):
            return self._source.draw(done, self._write(done, weights), self._objective(done))

    def _write(self, done: int, weights: Weights) -> Any:
        return partial(self._writer, {**weights, STEP: jnp.int32(done)})

    def _objective(self, done: int) -> Any:
        return self._program.config.at(done).objective

    def _held(self, done: int) -> Batch:
        turn = done % self._source.span % self._source.held
        return {name: self.state[KEPT][_key(turn, name)] for name in self._like}

    def _log(self, step: int, samples: list[dict[str, Any]]) -> None:
        folder = self._run / "completions"
        with writing(folder):
            folder.mkdir(exist_ok=True)
            write_json(folder / f"{step}.json", {"step": step, "samples": samples})
        for number, sample in enumerate(samples):
            self._metrics.write_text(step, f"completions/{number}", sample["prompt"] + sample["completion"])
        if not TRIAL.get():
            prompt, completion = (textwrap.shorten(samples[0][key], 200) for key in ("prompt", "completion"))
            say(f"A completion for step {step:,}: {prompt!r} → {completion!r}")


def supply_for(program: Program, corpus: Corpus) -> Supply:
    """Until it is opened, its `state` has the shapes to restore."""
    if isinstance(corpus.train, LiveTraining):
        return LiveSupply(program, corpus, corpus.train)
    return Supply(program, corpus)


def _trimmer(program: Program, like: Batch, longest: int | None) -> Callable[[Batch], Batch]:
    """Cuts off the positions that are padding in every row of the run, for a model that need not see them."""
    config = program.config
    length = longest and round_up(longest, math.lcm(16, config.mesh.tensor))
    if not length or length >= config.seq_len or not can_share(program.network):
        return lambda batch: batch
    return jax.jit(
        lambda batch: {name: x[:, :length] if x.ndim > 1 else x for name, x in batch.items()},
        out_shardings={name: x.sharding for name, x in like.items()},
    )


def _change_of_batches(config: Config) -> str | None:
    """A setting under which batches that were written for later steps would not serve those."""
    changes = {
        "a change of batch_size": len(config.batch_sizes) > 1,
        "a change of seq_len": config.changes_of("seq_len"),
        "rewind": config.rewind,
        "skip_batches": config.skips,
    }
    return next((name for name, is_used in changes.items() if is_used), None)


def _kept(batches: list[Any]) -> State:
    return {KEPT: {_key(turn, name): x for turn, batch in enumerate(batches) for name, x in batch.items()}}


def _key(turn: int, name: str) -> str:
    """A checkpoint may make a folder of it."""
    return f"{turn}.{name.replace('/', '.')}"
