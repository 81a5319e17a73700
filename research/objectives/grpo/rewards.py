"""Calls GRPO's rewards, each as soon as its completion or its group is whole."""

import concurrent.futures
import copy
import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.data.sampling.batches import Halted
from treadle.errors import InputError
from treadle.parallel.cluster import group
from treadle.parallel.cluster.signals import any_waits
from treadle.research.objectives.rollouts.calls import Calls, Outcome, parameters_of
from treadle.research.objectives.rollouts.episodes import Episode
from treadle.terminal import plural, warn

if TYPE_CHECKING:
    from treadle.research.objectives.grpo.config import Grpo

LARGEST = float(np.finfo(np.float32).max)
MOMENT = 0.5  # Seconds between two looks for a signal, while rewards are awaited.


class Reward:
    """One whose first parameter is `completions` takes a whole group, and gives a list."""

    def __init__(self, function: Callable[..., Any]) -> None:
        names = parameters_of(function)
        if names[:1] in (["record"], ["prompts"]) or names[1:2] in (["completion"], ["completions"]):
            raise InputError(
                f"A reward takes ({', '.join(names[:2])}). Give it the parameters (completion, record), or "
                "(completions, record) for a whole group."
            )
        self._function, self._asked, self.takes_group = function, names[2:], names[:1] == ["completions"]

    def call_for(self, episodes: list[Episode], *, keeps_state: bool) -> Callable[[], Any]:
        """An environment `keeps_state` in an episode's record, and that may have no deep copy."""
        first, details = episodes[0], [episode.details(self._asked) for episode in episodes]
        if not self.takes_group:
            record = dict(first.record) if keeps_state else copy.deepcopy(first.prompt.record)
            return partial(self._function, first.text, record, **details[0])
        lists = {name: [own[name] for own in details] for name in details[0]}
        texts = [episode.text for episode in episodes]
        return partial(self._function, texts, copy.deepcopy(first.prompt.record), **lists)


class Scoring:
    """The rewards of one set of episodes. The ranks share the work, and all get the same numbers or error."""

    def __init__(self, rewards: Mapping[str, Reward], own: "Grpo", group_size: int, calls: Calls) -> None:
        self._rewards, self._own, self._size, self._calls = rewards, own, group_size, calls
        self._episodes: dict[int, Episode] = {}
        self._started: dict[tuple[int, int], tuple[range, Future[Outcome]]] = {}
        """By their first episode and the reward's place."""

    def start(self, number: int, episode: Episode) -> None:
        """For an episode that has ended."""
        self._episodes[number] = episode
        for column, reward in enumerate(self._rewards.values()):
            size = self._size if reward.takes_group else 1
            numbers = range(number // size * size, (number // size + 1) * size)
            if number // size % group.size() == group.rank() and all(at in self._episodes for at in numbers):
                episodes = [self._episodes[at] for at in numbers]
                call = reward.call_for(episodes, keeps_state=bool(self._own.environment))
                self._started[numbers[0], column] = numbers, self._calls.start(call)

    def scores(self) -> np.ndarray:
        """float64[episode, reward], with NaN for None. It waits for them."""
        futures = [future for _, future in self._started.values()]
        while any_waits(self._is_still_waiting(futures)):
            pass
        names, entries, fault = list(self._rewards), [], None
        for (first, column), (numbers, future) in sorted(self._started.items()):
            try:
                values = self._numbers(names[column], future.result(), numbers)
            except Halted as error:
                fault = (first, column, str(error))
                break
            entries += [(at, column, value) for at, value in zip(numbers, values, strict=True)]
        late = 0 if fault else sum(future.result().timed_out for future in futures)
        shares, faults, lates = zip(*group.gather((entries, fault, late)), strict=True)
        if any(faults):
            raise Halted(min(filter(None, faults))[2])
        if any(lates):
            warn(
                f"{plural(sum(lates), 'call')} of the rewards took over {self._own.timeout:g} s, and counted "
                f"as objective.timeout_reward={self._own.timeout_reward:g}."
            )
        scores = np.empty((len(self._episodes), len(names)))
        for at, column, value in (entry for share in shares for entry in share):
            scores[at, column] = value
        if len(unscored := np.flatnonzero(np.isnan(scores).all(1))) and not self._own.skip_unscored:
            who = f"The reward {names[0]}" if len(names) == 1 else "Every reward"
            raise Halted(
                f"{who} returned None for {self._episodes[unscored[0]].shown}. Return a number, or set "
                "objective.skip_unscored=true to give such a completion no advantage."
            )
        return scores

    def _is_still_waiting(self, futures: list[Future[Outcome]]) -> bool:
        """After a moment. A call that will stop the run ends the wait for the others."""
        done, pending = concurrent.futures.wait(futures, MOMENT)
        is_excused = self._own.timeout_reward is not None
        outcomes = (future.result() for future in done)
        return bool(pending) and not any(one.fault and not (one.timed_out and is_excused) for one in outcomes)

    def _numbers(self, name: str, outcome: Outcome, numbers: range) -> list[float]:
        value, fault, fix, timed_out = outcome
        if timed_out and self._own.timeout_reward is not None:
            return [self._own.timeout_reward] * len(numbers)
        if timed_out:
            fix += " or set objective.timeout_reward"
        elif not fault:
            plain = value.tolist() if hasattr(value, "tolist") else value
            takes_group = self._rewards[name].takes_group
            values = plain if takes_group and plain is not None else [plain] * len(numbers)
            if isinstance(values, list | tuple) and len(values) == len(numbers):
                values = [x.item() if getattr(x, "shape", None) == () else x for x in values]
                if all(x is None or _is_finite(x) for x in values):
                    return [math.nan if x is None else float(x) for x in values]
            wanted = f"a finite number for each of the {len(numbers)}" if takes_group else "a finite number"
            fault = f"returned {value!r:.60}, not {wanted},"
        shown = self._episodes[numbers[0]].shown
        raise Halted(f"The reward {name} {fault} for {shown}. {fix}, and repeat the command.")


def _is_finite(value: Any) -> bool:
    """In float32, as a batch holds it."""
    return issubclass(type(value), Real) and abs(value) <= LARGEST
