"""GRPO's batches: the model completes each prompt several times, and the rewards rank the completions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.data.config import DataConfig
from treadle.data.corpus import Corpus
from treadle.data.prompts import Prompt, Prompts
from treadle.data.sampling.batches import Drawn, Halted, LiveEvaluation, Write
from treadle.data.sampling.rows import Shift
from treadle.data.source import Array, Arrays
from treadle.errors import InputError
from treadle.research.config.user_code import find_function
from treadle.research.objectives.grpo.loss import advantages, deviations
from treadle.research.objectives.grpo.rewards import Reward, Scoring
from treadle.research.objectives.rollouts.batches import PromptSource, Rollouts, rows_of
from treadle.research.objectives.rollouts.calls import Calls
from treadle.research.objectives.rollouts.episodes import Episode, Player, numbers_of

if TYPE_CHECKING:
    from treadle.research.objectives.grpo.config import Grpo


@dataclass(frozen=True)
class RolloutSource(PromptSource):
    own: Grpo
    title = "GRPO"

    def arrays(self, seq_len: int, *, held_out: bool = False) -> dict[str, Array]:
        rows = dict.fromkeys(["advantages", "entropy", *self.own.row_metrics], Array((), np.float32))
        return (
            Shift(seq_len, masked=True).arrays | {"log_probabilities": Array((seq_len,), np.float32)} | rows
        )

    def settled(self, config: DataConfig) -> DataConfig:
        if not self.own.rewards:
            raise InputError("GRPO needs a reward. Set objective.rewards=FILE.py:FUNCTION.")
        return super().settled(config)

    def open(self, config: DataConfig, **options: Any) -> Corpus:
        for size in (size for size in options["batch_size"].values() if size % self.own.group_size):
            raise InputError(
                f"batch_size={size} is not a multiple of objective.group_size={self.own.group_size}. "
                "Change either."
            )
        return super().open(config, **options)

    def training(self, play: Player) -> Rollouts:
        return Groups(self, play)

    def held_out(self, play: Player, prompts: Prompts, batch_size: int) -> LiveEvaluation:
        return HeldOut(RewardedPlayer(self.own, play), prompts, batch_size)


class RewardedPlayer:
    def __init__(self, own: Grpo, play: Player) -> None:
        self._play = play
        self._rewards = {
            name: Reward(find_function(reward))
            for name, reward in zip(own.reward_names, own.rewards, strict=True)
        }

    def __call__(
        self,
        prompts: Sequence[Prompt],
        write: Write,
        own: Grpo,
        temperature: float,
        seed: list[int],
        size: int,
    ) -> tuple[list[Episode], Arrays]:
        """The episodes, in groups of `size`, and some numbers for each. A reward that is missing is NaN."""
        with Calls(own.concurrency, own.timeout) as calls:
            scoring = Scoring(self._rewards, own, size, calls)
            episodes = self._play(
                prompts, write, temperature, seed, calls, scoring.start if own.concurrency else None
            )
            if not own.concurrency:  # In their order, for a function that has state.
                for number, episode in enumerate(episodes):
                    scoring.start(number, episode)
            parts = scoring.scores()
        total = np.nan_to_num(parts) @ [(own.reward_weights or {}).get(name, 1) for name in self._rewards]
        numbers = {"reward": np.where(np.isnan(parts).all(1), np.nan, total)}
        numbers |= {f"reward/{name}": part for name, part in zip(self._rewards, parts.T, strict=True)}
        numbers |= numbers_of(episodes)
        return episodes, {name: x for name, x in numbers.items() if name in ("entropy", *own.row_metrics)}


class Groups(Rollouts):
    def __init__(self, source: RolloutSource, play: Player) -> None:
        super().__init__(source, play)
        own, self._rewarded = source.own, RewardedPlayer(source.own, play)
        self.group_size, self.held, self.span = own.group_size, own.minibatches, own.span
        self._most = own.max_tokens if own.shares_prompts else None
        self._idle: set[int] = set()
        """The draws since the last that had something to learn from, by the steps before each."""

    @property
    def longest(self) -> int | None:  # type: ignore[override]
        prompts = (prompt for source in self.sources.values() for prompt in source.items)
        return self._most and max(len(prompt.ids) for prompt in prompts) + self._most - 1

    def draw(self, done: int, write: Write, objective: Grpo) -> Drawn:
        own, size = objective, self.group_size
        episodes, numbers = self._rewarded(
            self.prompts(done), write, own, own.temperature, self.seed(done), size
        )
        rewards_PxG = numbers["reward"].reshape(-1, size)
        numbers["advantages"] = advantages(rewards_PxG, own).ravel()
        spread_P = deviations(rewards_PxG)[1]
        arrays = rows_of(episodes, self.play) | numbers
        arrays |= {"reward_std": spread_P.repeat(size), "tied_groups": (spread_P == 0).repeat(size)}
        if own.mask_truncated:
            for name in ("weights", "log_probabilities"):
                arrays[name][numbers["truncated"]] = 0
        self._stop_if_stuck(done, arrays, own.max_ties)
        return Drawn(self.split(arrays), self.samples(done, own.completions_every, episodes, numbers))

    def _stop_if_stuck(self, done: int, arrays: Arrays, most: int) -> None:
        if arrays["weights"][arrays["advantages"] != 0].any():
            self._idle.clear()
            return
        self._idle.add(done)
        if not most or (batches := len(self._idle) * self.held) < most:
            return
        if arrays["advantages"].any():
            cause = "objective.mask_truncated left out every completion that had an advantage"
        else:
            lately = _mean(arrays["reward"])
            cause = f"every group's completions had the same reward (lately {lately:.3g} on average)"
        raise Halted(
            f"In {batches:,} batches in a row, {cause}, so there is nothing to learn from. Check "
            "objective.rewards and objective.max_tokens, or give harder or easier prompts. To go on "
            "all the same, set objective.max_ties=0."
        )


class HeldOut(LiveEvaluation):
    """One completion of each prompt. The `loss` is minus the mean reward, which training minimizes."""

    def __init__(self, play: RewardedPlayer, prompts: Prompts, batch_size: int) -> None:
        self._play, self._prompts, self.batch_size = play, prompts.shuffled().items, batch_size

    def score(self, write: Write, objective: Grpo, limit: int | None) -> dict[str, float]:
        prompts = self._prompts[: limit and limit * self.batch_size]
        _, numbers = self._play(prompts, write, objective, objective.eval_temperature, [0, 0], 1)
        means = {name: _mean(number) for name, number in numbers.items() if not np.isnan(number).all()}
        if "reward" not in means:
            raise Halted(
                f"Every reward returned None for all {len(prompts):,} held-out prompts. Return a number for "
                "some, or give --val-data that the rewards score."
            )
        means["entropy"] = float(np.average(numbers["entropy"], weights=numbers["length"]))
        if objective.skip_unscored:
            means["unscored"] = float(np.isnan(numbers["reward"]).mean())
        return {"loss": -means["reward"]} | means


def _mean(values: np.ndarray) -> float:
    """Of those that are not missing. As in a step's metrics, that of none is 0."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else 0.0
