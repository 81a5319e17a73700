"""From files of prompts to rows of episodes. An objective adds what it makes of them."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from treadle.data.chat.options import configure
from treadle.data.config import DataConfig
from treadle.data.corpus import BatchSource, Corpus
from treadle.data.prompts import Posing, Prompt, Prompts, open_prompts
from treadle.data.sampling.batches import LiveEvaluation, LiveTraining
from treadle.data.sampling.order import BatchSchedule, SampleOrder
from treadle.data.sampling.rows import Shift, blank
from treadle.data.source import Arrays, Read
from treadle.data.tokenizer import load_tokenizer
from treadle.errors import InputError
from treadle.research.config.run import in_force
from treadle.research.objectives.rollouts.episodes import Episode, Player


@dataclass(frozen=True)
class PromptSource(BatchSource):
    own: Any
    """The objective, which has `RolloutOptions`."""
    takes_images = False
    title: ClassVar[str]
    """The objective's name in a message."""

    @property
    def cache_tokens(self) -> int:
        return self.own.cache_tokens

    def settled(self, config: DataConfig) -> DataConfig:
        if config.train is None:
            raise InputError(f"{self.title} needs prompts. Give --data, with a `prompt` in each record.")
        if config.has_own_parts:
            raise InputError(
                f"{self.title} reads prompts from files, and takes no source or data.transform of your own."
            )
        if config.pack:
            raise InputError(
                f"{self.title} gives each completion a row, so it cannot pack. Set data.pack=false."
            )
        return config

    def open(self, config: DataConfig, **options: Any) -> Corpus:
        own, seq_len = self.own, options["seq_len"]
        tokenizer = options["tokenizer"] or load_tokenizer(config.tokenizer)
        tokenizer = configure(tokenizer, config.chat, config.special_tokens)
        play, posing = Player(own, tokenizer, seq_len), Posing(own.chat or bool(own.system), own.system)
        train, held = open_prompts(config, tokenizer, seq_len, own.max_tokens or 1, posing)
        identity = {"tokenizer": tokenizer.identity} | {
            part: {name: prompts.identity for name, prompts in sets.items()}
            for part, sets in (("train", train), ("validation", held))
        }
        validation = {name: self.held_out(play, held[name], options["batch_size"][0]) for name in held}
        rollouts = self.training(play)
        rollouts.deal(train, config.phases(), options["batch_size"], options["skips"], options["seed"])
        return Corpus(tokenizer, rollouts, validation, identity)

    @abstractmethod
    def training(self, play: Player) -> "Rollouts": ...

    @abstractmethod
    def held_out(self, play: Player, prompts: Prompts, batch_size: int) -> LiveEvaluation: ...


class Rollouts(LiveTraining):
    """The sample order and the mixture deal prompts, and each fills `group_size` rows."""

    group_size = held = span = 1

    def __init__(self, source: PromptSource, play: Player) -> None:
        self.play, self.cache_tokens, self.arrays = play, source.cache_tokens, source.arrays(play.seq_len)

    def deal(
        self,
        sources: dict[str, Any],
        phases: dict[int, list[float]],
        sizes: dict[int, int],
        skips: dict[int, int],
        seeds: dict[int, int],
    ) -> None:
        """All but the `sources` go by the steps that are done when they take effect."""
        pace = BatchSchedule({step: size // self.group_size for step, size in sizes.items()}, skips)
        phases = {self._drawn(step): weights for step, weights in sorted(phases.items())}
        by_draw = {self._drawn(step): seed for step, seed in sorted(seeds.items())}
        self.sources, self._seeds, self._order = sources, seeds, SampleOrder(sources, phases, pace, by_draw)

    def epochs(self, steps: int) -> dict[str, float]:
        return self._order.epochs(self._drawn(steps))

    def why_not(self, change: str) -> str:
        return (
            f"This objective keeps its rollouts for several steps, and {change} needs new ones at each. "
            "Leave that out, or set objective.minibatches=1 and objective.iterations=1."
        )

    def prompts(self, done: int) -> list[Prompt]:
        """One for each row of the batches that follow `done` steps."""
        chosen = np.concatenate([self._order.plan(self._drawn(done) + at) for at in range(self.held)], axis=1)
        items = [source.items for source in self.sources.values()]
        return [items[source][place] for source, _, place in chosen.T for _ in range(self.group_size)]

    def seed(self, done: int) -> list[int]:
        return [in_force(self._seeds, done), done + 1]

    def split(self, arrays: Arrays) -> list[Arrays]:
        """Into batches, with the arrays that those hold."""
        parts: dict[str, list[np.ndarray]] = {
            name: np.split(arrays[name].astype(array.dtype), self.held) for name, array in self.arrays.items()
        }
        return [{name: part[at] for name, part in parts.items()} for at in range(self.held)]

    def samples(
        self, done: int, every: int, episodes: Sequence[Episode], numbers: Arrays
    ) -> list[dict[str, Any]]:
        """What to log of the first group, if it is time to."""
        if not every or (done and (done + self.span) // every == done // every):
            return []
        decode, samples = self.play.tokenizer.decode, []
        for at, episode in enumerate(episodes[: self.group_size]):
            sample: dict[str, Any] = {
                "prompt": decode(episode.prompt.ids.tolist()),
                "completion": episode.text,
            }
            if self.play.environment:
                sample |= {"completion": decode(episode.tokens), "messages": episode.messages}
            known = (name for name, x in numbers.items() if name in self.arrays and not np.isnan(x[at]))
            sample |= {name: numbers[name][at].item() for name in known}
            samples.append(sample | {"record": episode.prompt.place})
        return samples

    def _drawn(self, steps: int) -> int:
        """The batches of prompts that `steps` steps take."""
        return -(-steps // self.span) * self.held


def rows_of(episodes: Sequence[Episode], play: Player) -> Arrays:
    """`inputs` and `targets`. Only targets that were drawn have `weights`, and their `log_probabilities`."""
    rows = blank(len(episodes), play.seq_len, play.tokenizer)
    for row, episode in enumerate(episodes):
        start, stop = len(episode.prompt.ids), len(episode.prompt.ids) + len(episode.tokens)
        rows["tokens"][row, :stop] = [*episode.prompt.ids, *episode.tokens]
        rows["weights"][row, start - 1 : stop - 1] = episode.is_drawn
    log_probabilities = np.zeros(rows["weights"].shape, np.float32)
    replies = (reply for episode in episodes for reply in episode.replies)
    log_probabilities[rows["weights"] > 0] = np.concatenate([reply.log_probabilities for reply in replies])
    return Shift(play.seq_len, masked=True).on_host(Read(rows)) | {"log_probabilities": log_probabilities}
