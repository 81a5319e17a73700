"""An episode: a prompt, the model's replies, and what the environment answers to each."""

import concurrent.futures
import copy
import json
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from treadle.data.chat.forms import Message, read_messages
from treadle.data.chat.turns import tokens_between
from treadle.data.prompts import Prompt
from treadle.data.sampling.batches import Halted, NextTurn, Rollout, RolloutRequest, Write
from treadle.data.tokenizer import Tokenizer
from treadle.parallel.cluster import group
from treadle.parallel.cluster.signals import any_waits
from treadle.research.config.user_code import find_function
from treadle.research.objectives.rollouts.calls import Calls, Outcome, first_done, parameters_of
from treadle.research.objectives.rollouts.config import RolloutOptions

GRACE = 0.005  # Seconds for which the devices wait, so that a quick answer need not sit out a whole stretch.
LOOK = 0.05  # The most seconds between two looks at the other ranks' answers.


@dataclass
class Episode:
    prompt: Prompt
    tokens: list[int] = field(default_factory=list)
    """All that follow the prompt."""
    is_drawn: list[bool] = field(default_factory=list)
    """For each, whether the model wrote it."""
    replies: list[Rollout] = field(default_factory=list)
    truncated: bool = False
    """Whether a reply was cut off, or an answer found no room."""

    @cached_property
    def messages(self) -> list[Message]:
        return self.prompt.messages

    @cached_property
    def record(self) -> dict[str, Any]:
        """A copy, in which the environment may keep state. That stays on the rank that calls it."""
        return copy.deepcopy(self.prompt.record)

    @property
    def text(self) -> str:
        """The last reply."""
        return self.replies[-1].text

    @property
    def shown(self) -> str:
        """For a message."""
        completion = repr(self.text[:200]) + ("..." if len(self.text) > 200 else "")
        return f"the record at {self.prompt.place}, and the completion {completion}"

    def details(self, asked: Sequence[str]) -> dict[str, Any]:
        """What a function of the user's gets if it has a parameter of that name."""
        return {
            name: copy.deepcopy(getattr(self, name)) for name in ("messages", "truncated") if name in asked
        }

    def add_reply(self, reply: Rollout) -> None:
        if not self.replies and self.prompt.is_begun:
            self.messages[-1] = self.messages[-1] | {"content": self.messages[-1]["content"] + reply.text}
        else:
            self.messages.append({"role": "assistant", "content": reply.text})
        self.replies.append(reply)
        self.tokens += reply.tokens
        self.is_drawn += [True] * len(reply.tokens)
        self.truncated |= not reply.ended

    def add_answer(self, messages: list[Message], tokens: list[int]) -> None:
        self.messages.extend(messages)
        self.tokens += tokens
        self.is_drawn += [False] * len(tokens)


class Player:
    """Has the model play episodes, for training and evaluation alike."""

    def __init__(self, own: RolloutOptions, tokenizer: Tokenizer, seq_len: int) -> None:
        self.tokenizer, self.seq_len, self._most = tokenizer, seq_len, own.max_tokens or seq_len
        self.environment = own.environment and find_function(own.environment)

    def __call__(
        self,
        prompts: Sequence[Prompt],
        write: Write,
        temperature: float,
        seed: list[int],
        calls: Calls,
        on_end: Callable[[int, Episode], None] | None = None,
    ) -> list[Episode]:
        """`seed` and the prompts' order fix the draws. `on_end` gets each episode as soon as it has ended."""
        episodes, tell = [Episode(prompt) for prompt in prompts], on_end or (lambda number, episode: None)

        def end(number: int, reply: Rollout) -> None:
            if not episodes[number].replies:
                episodes[number].add_reply(reply)
                tell(number, episodes[number])

        keys = np.random.SeedSequence(seed).generate_state(2 * len(prompts)).reshape(-1, 2)
        requests = [
            RolloutRequest(
                own.prompt.ids.tolist(), own.prompt.chat, self.room(own), keys[at], partial(end, at)
            )
            for at, own in enumerate(episodes)
        ]
        if self.environment:
            write(requests, temperature, _Dialogue(self, episodes, calls, tell))
        else:
            for number, reply in enumerate(write(requests, temperature)):
                end(number, reply)
        return episodes

    def room(self, episode: Episode, after: int = 0) -> int:
        """The most tokens of a reply that follows the episode, and `after` more."""
        return min(self._most, self.seq_len + 1 - len(episode.prompt.ids) - len(episode.tokens) - after)


class _Dialogue:
    """Each rank calls the environment for its share of the episodes, and all get the same answers."""

    def __init__(
        self, player: Player, episodes: list[Episode], calls: Calls, on_end: Callable[[int, Episode], None]
    ) -> None:
        self._player, self._episodes, self._calls, self._on_end = player, episodes, calls, on_end
        self._asked = parameters_of(player.environment)[2:]
        self._unanswered = 0
        self._own: dict[int, Future[Outcome]] = {}
        self._fresh: list[Future[Outcome]] = []

    def hear(self, number: int, reply: Rollout) -> None:
        episode = self._episodes[number]
        episode.add_reply(reply)
        self._unanswered += 1
        if number % group.size() == group.rank():
            given = (copy.deepcopy(episode.messages), episode.record)
            call = partial(self._player.environment, *given, **episode.details(self._asked))
            self._own[number] = self._calls.start(call)
            self._fresh.append(self._own[number])

    def answers(self, *, wait: bool) -> dict[int, NextTurn | None]:
        turns: dict[int, NextTurn | None] = {}
        while self._unanswered and not turns:
            if wait:
                first_done(list(self._own.values()), LOOK)
            concurrent.futures.wait(self._own.values() if wait else self._fresh, GRACE)
            ready, self._fresh = [number for number, future in self._own.items() if future.done()], []
            shares = group.gather([(number, self._read(number)) for number in ready])
            for number, answer in sorted(pair for share in shares for pair in share):
                turns[number] = self._next_turn(number, answer)
                self._unanswered -= 1
            if not wait:
                break
            if not turns:
                any_waits(True)
        return turns

    def _read(self, number: int) -> dict[str, Any]:
        """The `messages` and their `tokens`, or a `fault`, as JSON."""
        episode, (value, fault, fix, _) = self._episodes[number], self._own.pop(number).result()
        if not fault:
            try:
                messages = _messages_in(value, episode.messages)
                return {"messages": messages, "tokens": messages and self._tokens(episode, messages)}
            except (ValueError, TypeError) as error:
                fault = f"returned {value!r:.100} ({error})"
        return {"fault": f"The environment {fault} for {episode.shown}. {fix}, and repeat the command."}

    def _tokens(self, episode: Episode, messages: list[Message]) -> list[int]:
        asked, tokenizer = episode.prompt.asked, self._player.tokenizer
        if isinstance(asked, str):
            return tokenizer.encode_rest("".join(message["content"] for message in messages)).tolist()
        return tokens_between(asked, messages, tokenizer, is_closed=episode.replies[-1].ended)

    def _next_turn(self, number: int, answer: dict[str, Any]) -> NextTurn | None:
        if "fault" in answer:
            raise Halted(answer["fault"])
        episode, messages, tokens = self._episodes[number], answer["messages"], answer["tokens"]
        if messages and (room := self._player.room(episode, len(tokens))) > 0:
            episode.add_answer(messages, tokens)
            return NextTurn(tokens, room)
        episode.truncated |= bool(messages)
        self._on_end(number, episode)
        return None


def _messages_in(value: Any, so_far: list[Message]) -> list[Message]:
    """An episode's end has none. Raises ValueError or TypeError with a reason for a person."""
    listed = [value] if isinstance(value, dict) else list(value) if isinstance(value, tuple) else value
    if not isinstance(listed, list | None):
        raise ValueError('give None, or messages such as [{"role": "user", "content": "4"}]')
    if listed and listed[: len(so_far)] == so_far:
        raise ValueError("give only the new messages, without the chat so far")
    if any(isinstance(one, dict) and "role" in one and one.get("content") is None for one in listed or ()):
        raise ValueError("give each message a `content`")
    messages = read_messages(json.loads(json.dumps(listed or [])), "it")
    if messages and messages[-1]["role"] == "assistant":
        raise ValueError("the assistant's next message is the model's to write")
    return messages


def numbers_of(episodes: Sequence[Episode]) -> dict[str, np.ndarray]:
    """For each: the tokens that it drew, their mean entropy, its turns, and whether it was cut off."""
    entropies = [np.concatenate([reply.entropies for reply in episode.replies]) for episode in episodes]
    return {
        "length": np.array([len(own) for own in entropies]),
        "truncated": np.array([episode.truncated for episode in episodes]),
        "entropy": np.array([own.mean() for own in entropies]),
        "turns": np.array([len(episode.replies) for episode in episodes]),
    }
