"""On-policy distillation's batches: what the student writes for each prompt (Agarwal and others, 2024)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from treadle.data.prompts import Prompt, Prompts
from treadle.data.sampling.batches import Drawn, Evaluation, LiveEvaluation, Write
from treadle.data.sampling.rows import Shift
from treadle.data.source import Array, Arrays, Copy, Source
from treadle.research.objectives.rollouts.batches import PromptSource, Rollouts, rows_of
from treadle.research.objectives.rollouts.calls import Calls
from treadle.research.objectives.rollouts.episodes import Episode, Player, numbers_of

if TYPE_CHECKING:
    from treadle.research.objectives.config import Distill


@dataclass(frozen=True)
class StudentSource(PromptSource):
    own: Distill
    title = "On-policy distillation"

    def arrays(self, seq_len: int, *, held_out: bool = False) -> dict[str, Array]:
        return Shift(seq_len, masked=True).arrays | dict.fromkeys(self.own.row_metrics, Array((), np.float32))

    def training(self, play: Player) -> Rollouts:
        return _Training(self, play)

    def held_out(self, play: Player, prompts: Prompts, batch_size: int) -> LiveEvaluation:
        return _HeldOut(play, prompts.shuffled().items, batch_size, self.arrays(play.seq_len))


class _Training(Rollouts):
    def draw(self, done: int, write: Write, objective: Distill) -> Drawn:
        temperature = objective.rollout_temperature
        episodes = _played(self.play, self.prompts(done), write, objective, temperature, self.seed(done))
        numbers = numbers_of(episodes)
        samples = self.samples(done, objective.completions_every, episodes, numbers)
        return Drawn(self.split(rows_of(episodes, self.play) | numbers), samples)


@dataclass
class _HeldOut(LiveEvaluation):
    """An episode for each prompt, at temperature 1 in every run, for the objective to score."""

    play: Player
    prompts: list[Prompt]
    batch_size: int
    arrays: dict[str, Array]

    def score(self, write: Write, objective: Distill, limit: int | None) -> Evaluation:
        prompts = self.prompts[: limit and limit * self.batch_size]
        episodes = _played(self.play, prompts, write, objective, 1.0, [0, 0])
        rows = _Rows(rows_of(episodes, self.play) | numbers_of(episodes), self.arrays)
        return Evaluation(rows, batch_size=self.batch_size, mixed=False)


class _Rows(Source):
    def __init__(self, values: Arrays, arrays: dict[str, Array]) -> None:
        self._values: Arrays = {name: values[name].astype(array.dtype) for name, array in arrays.items()}
        self.count, self.stages = len(values["inputs"]), [Copy(arrays)]

    def read(self, places: Sequence[int]) -> Arrays:
        return {name: x[list(places)] for name, x in self._values.items()}

    def padding(self, rows: int) -> Arrays:
        return {name: np.zeros((rows, *x.shape[1:]), x.dtype) for name, x in self._values.items()}


def _played(
    play: Player, prompts: list[Prompt], write: Write, own: Distill, temperature: float, seed: list[int]
) -> list[Episode]:
    with Calls(own.concurrency, own.timeout) as calls:
        return play(prompts, write, temperature, seed, calls)
