"""GRPO's batches: the model completes each prompt several times, and the rewards rank the completions."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.data.chat.options import configure
from treadle.data.config import DataConfig
from treadle.data.corpus import BatchSource, Corpus
from treadle.data.prompts import Prompt, Prompts, open_prompts
from treadle.data.sampling.batches import (
    Drawn,
    Halted,
    LiveEvaluation,
    LiveTraining,
    Rollout,
    RolloutRequest,
    Write,
)
from treadle.data.sampling.order import BatchSchedule, SampleOrder
from treadle.data.sampling.rows import Shift, blank
from treadle.data.source import Array, Read
from treadle.data.tokenizer import Tokenizer, load_tokenizer
from treadle.errors import InputError, explain
from treadle.parallel.cluster import group
from treadle.research.config.run import in_force
from treadle.research.config.user_code import find_function
from treadle.research.objectives.grpo.loss import advantages

if TYPE_CHECKING:
    from treadle.research.objectives.grpo.config import Grpo


@dataclass(frozen=True)
class RolloutSource(BatchSource):
    own: Grpo
    takes_images = False

    @property
    def cache_tokens(self) -> int:
        return self.own.cache_tokens

    def arrays(self, seq_len: int, *, held_out: bool = False) -> dict[str, Array]:
        rows = dict.fromkeys(["advantages", "entropy", *self.own.row_metrics], Array((), np.float32))
        return (
            Shift(seq_len, masked=True).arrays | {"log_probabilities": Array((seq_len,), np.float32)} | rows
        )

    def settled(self, config: DataConfig) -> DataConfig:
        if not self.own.rewards:
            raise InputError("GRPO needs a reward. Set objective.rewards=FILE.py:FUNCTION.")
        if config.train is None:
            raise InputError("GRPO needs prompts. Give --data, with a `prompt` in each record.")
        if config.has_own_parts:
            raise InputError(
                "GRPO reads prompts from files, and takes no source or data.transform of your own."
            )
        if config.pack:
            raise InputError("GRPO gives each completion a row, so it cannot pack. Set data.pack=false.")
        return config

    def open(self, config: DataConfig, **options: Any) -> Corpus:
        own, seq_len, sizes = self.own, options["seq_len"], options["batch_size"]
        for size in (size for size in sizes.values() if size % own.group_size):
            raise InputError(
                f"batch_size={size} is not a multiple of objective.group_size={own.group_size}. "
                "Change either."
            )
        play = Player(own, seq_len)
        tokenizer = options["tokenizer"] or load_tokenizer(config.tokenizer)
        tokenizer = configure(tokenizer, config.chat, config.special_tokens)
        train, held = open_prompts(config, tokenizer, seq_len, own.max_tokens or 1)
        identity = {"tokenizer": tokenizer.identity} | {
            part: {name: prompts.identity for name, prompts in sets.items()}
            for part, sets in (("train", train), ("validation", held))
        }
        pace = BatchSchedule({step: size // own.group_size for step, size in sizes.items()}, options["skips"])
        rollouts = Rollouts(play, train, config.phases(), tokenizer, pace=pace, seeds=options["seed"])
        validation: dict[str, Any] = {
            name: HeldOut(play, prompts, sizes[0]) for name, prompts in held.items()
        }
        return Corpus(tokenizer, rollouts, validation, identity)


class Player:
    """Has prompts completed and rewarded, for training and evaluation alike."""

    def __init__(self, own: Grpo, seq_len: int) -> None:
        self.own, self.seq_len = own, seq_len
        self._functions = {
            name: find_function(reward, "objective.rewards")
            for name, reward in zip(own.reward_names, own.rewards, strict=True)
        }

    def __call__(
        self, prompts: Sequence[Prompt], write: Write, own: Grpo, temperature: float, seed: list[int]
    ) -> tuple[list[Rollout], dict[str, np.ndarray]]:
        """The completions, which `seed` and their order fix, and some numbers for each."""
        keys, row = np.random.SeedSequence(seed).generate_state(2 * len(prompts)), self.seq_len + 1
        requests = [
            RolloutRequest(
                prompt.ids.tolist(), prompt.chat, min(own.max_tokens or row, row - len(prompt.ids)), key
            )
            for prompt, key in zip(prompts, keys.reshape(-1, 2), strict=True)
        ]
        written = write(requests, temperature)
        parts = rewards_of(self._functions, prompts, [completion.text for completion in written])
        numbers = {"reward": parts @ [(own.reward_weights or {}).get(name, 1) for name in self._functions]}
        if len(self._functions) > 1:
            numbers |= {f"reward/{name}": part for name, part in zip(self._functions, parts.T, strict=True)}
        return written, numbers | {
            "length": np.array([len(completion.tokens) for completion in written]),
            "truncated": np.array([not completion.ended for completion in written]),
            "entropy": np.array([completion.entropies.mean() for completion in written]),
        }


class Rollouts(LiveTraining):
    """The sample order and the mixture deal prompts, and each fills `group_size` rows."""

    def __init__(
        self,
        play: Player,
        sources: dict[str, Any],
        phases: dict[int, list[float]],
        tokenizer: Tokenizer,
        *,
        pace: BatchSchedule,
        seeds: dict[int, int],
    ) -> None:
        self._play, own, self._seed = play, play.own, seeds
        self.held, self.span, self.cache_tokens = own.minibatches, own.span, own.cache_tokens
        phases = {self._drawn(step): weights for step, weights in sorted(phases.items())}
        seeds = {self._drawn(step): seed for step, seed in sorted(seeds.items())}
        self.sources, self._order = sources, SampleOrder(sources, phases, pace, seeds)
        self.tokenizer, self.seq_len, self.arrays = tokenizer, play.seq_len, own.source().arrays(play.seq_len)
        self._items = [source.items for source in sources.values()]
        self._tied: set[int] = set()
        """The draws since the last that had an advantage, by the steps that were done before each."""

    def epochs(self, steps: int) -> dict[str, float]:
        return self._order.epochs(self._drawn(steps))

    def why_not(self, change: str) -> str:
        return (
            f"This objective keeps its rollouts for several steps, and {change} needs new ones at each. "
            "Leave that out, or set objective.minibatches=1 and objective.iterations=1."
        )

    def draw(self, done: int, write: Write, objective: Grpo) -> Drawn:
        own, size = objective, objective.group_size
        chosen = np.concatenate([self._order.plan(self._drawn(done) + at) for at in range(self.held)], axis=1)
        prompts = [self._items[source][place] for source, _, place in chosen.T for _ in range(size)]
        written, numbers = self._play(
            prompts, write, own, own.temperature, [in_force(self._seed, done), done + 1]
        )

        rewards_PxG = numbers["reward"].reshape(-1, size)
        arrays = self._rows(prompts, written) | numbers
        arrays["advantages"] = advantages(rewards_PxG, own).ravel()
        arrays["reward_std"] = rewards_PxG.std(1, ddof=1).repeat(size)
        arrays["tied_groups"] = (np.ptp(rewards_PxG, axis=1) == 0).repeat(size)
        self._stop_if_stuck(done, rewards_PxG, own.max_ties)
        parts: dict[str, list[np.ndarray]] = {
            name: np.split(arrays[name].astype(array.dtype), self.held) for name, array in self.arrays.items()
        }

        every = own.completions_every
        shown = size if every and (not done or (done + self.span) // every > done // every) else 0
        samples = [
            {"prompt": self.tokenizer.decode(prompts[at].ids.tolist()), "completion": written[at].text}
            | {name: arrays[name][at].item() for name in (*numbers, "advantages")}
            | {"record": prompts[at].place}
            for at in range(shown)
        ]
        return Drawn([{name: part[at] for name, part in parts.items()} for at in range(self.held)], samples)

    def _stop_if_stuck(self, done: int, rewards_PxG: np.ndarray, most: int) -> None:
        if np.ptp(rewards_PxG, axis=1).any():
            self._tied.clear()
            return
        self._tied.add(done)
        if most and (batches := len(self._tied) * self.held) >= most:
            raise Halted(
                f"In {batches:,} batches in a row, every group's completions had the same reward (lately "
                f"{rewards_PxG.mean():.3g} on average), so there is nothing to learn from. Check "
                "objective.rewards and objective.max_tokens, or give harder or easier prompts. To go on "
                "all the same, set objective.max_ties=0."
            )

    def _drawn(self, steps: int) -> int:
        """The batches of prompts that `steps` steps take."""
        return -(-steps // self.span) * self.held

    def _rows(self, prompts: list[Prompt], written: list[Rollout]) -> dict[str, np.ndarray]:
        rows = blank(len(prompts), self.seq_len, self.tokenizer)
        tokens, weights = rows["tokens"], rows["weights"]
        log_probabilities = np.zeros(weights.shape, np.float32)
        for row, (prompt, completion) in enumerate(zip(prompts, written, strict=True)):
            start, stop = len(prompt.ids), len(prompt.ids) + len(completion.tokens)
            tokens[row, :stop] = [*prompt.ids, *completion.tokens]
            weights[row, start - 1 : stop - 1] = 1
            log_probabilities[row, start - 1 : stop - 1] = completion.log_probabilities
        return Shift(self.seq_len, masked=True).on_host(Read(rows)) | {"log_probabilities": log_probabilities}


class HeldOut(LiveEvaluation):
    """One completion of each prompt. The `loss` is minus the mean reward, which training minimizes."""

    def __init__(self, play: Player, prompts: Prompts, batch_size: int) -> None:
        self._play, self._prompts, self.batch_size = play, prompts.shuffled().items, batch_size

    def score(self, write: Write, objective: Grpo, limit: int | None) -> dict[str, float]:
        prompts = self._prompts[: limit and limit * self.batch_size]
        _, numbers = self._play(prompts, write, objective, objective.eval_temperature, [0, 0])
        means = {name: float(number.mean()) for name, number in numbers.items()}
        means["entropy"] = float(np.average(numbers["entropy"], weights=numbers["length"]))
        return {"loss": -means["reward"]} | means


Reward = Callable[[str, dict[str, Any]], Any]
LARGEST = float(np.finfo(np.float32).max)


def rewards_of(
    functions: Mapping[str, Reward], prompts: Sequence[Prompt], texts: Sequence[str]
) -> np.ndarray:
    """float64[completion, function]. The ranks share the work, and all get the same numbers or error."""
    size, scores, fault = group.size(), [], None
    for at in range(group.rank(), len(texts), size):
        try:
            scores.append([_call(*named, texts[at], prompts[at]) for named in functions.items()])
        except Halted as error:
            fault = (at, str(error))
            break
    shares, faults = zip(*group.gather((scores, fault)), strict=True)
    if any(faults):
        raise Halted(min(filter(None, faults))[1])
    return np.array([shares[at % size][at // size] for at in range(len(texts))])


def _call(name: str, function: Reward, text: str, prompt: Prompt) -> float:
    try:
        value = function(text, copy.deepcopy(prompt.record))
        number = value.item() if getattr(value, "shape", None) == () else value
        if isinstance(number, Real) and math.fabs(number) <= LARGEST:
            return float(number)
        fault = f"returned {value!r:.60}, not a finite number,"
    except (Exception, SystemExit) as error:
        fault = f"raised {explain(error)}"
    shown = repr(text[:200]) + ("..." if len(text) > 200 else "")
    raise Halted(
        f"The reward {name} {fault} for the record at {prompt.place}, and the completion {shown}. "
        "Fix the function, and repeat the command."
    )
