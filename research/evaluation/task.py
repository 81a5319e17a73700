"""What every kind of task has in common."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from treadle.data.chat.encode import render_chat
from treadle.data.chat.forms import Chat, read_messages
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.research.evaluation.results import Result

YAML = (".yaml", ".yml")


@dataclass(frozen=True)
class TaskSettings:
    shots: int | None = None
    """Solved examples before each item. None leaves the number to the task."""
    limit: int | None = None
    """Only so many items, from the start."""
    chat: bool = False
    delimiter: str | None = None
    """What goes before each choice in a file of choices. None is nothing, unless words would run together."""
    reasoning_end: str | None = None
    """What ends a reply's reasoning. Stop strings and answers are looked for only after it."""
    max_tokens: int | None = None
    """The longest reply. None leaves that to the task."""

    def __post_init__(self) -> None:
        if self.reasoning_end == "" or (self.max_tokens is not None and self.max_tokens < 1):
            raise InputError("reasoning_end must be text, such as </think>, and max_tokens 1 or more.")
        if (self.shots or 0) < 0 or (self.limit is not None and self.limit < 1):
            raise InputError(f"shots={self.shots} must be 0 or more, and limit={self.limit} 1 or more.")


class Unfinished(str):
    """The empty answer of a reply that was cut off before its reasoning ended."""


@dataclass(frozen=True)
class Request:
    """One thing to ask of a model.

    `score` and `rolling` are answered with (log-probability, is greedy), and `generate` with text. Only a
    rolling continuation may be longer than the model's context.
    """

    kind: Literal["score", "rolling", "generate"]
    item: str
    """Its item's place, for messages: "piqa.jsonl, line 3"."""
    context: str
    continuation: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    """For generation: `max_tokens`, `stop`, `temperature`, `top_k`, `top_p` and perhaps `reasoning_end`."""


class Task(ABC):
    """Opening one reads its data, and needs no model."""

    name: str

    @abstractmethod
    def pose(self, settings: TaskSettings, tokenizer: Tokenizer) -> list[Request]:
        """What to ask. Only a chat needs the tokenizer."""

    @abstractmethod
    def judge(self, answers: Sequence[Any]) -> Result:
        """From an answer to each request of the latest `pose`."""


@dataclass(frozen=True)
class TaskGroup:
    """Tasks whose scores are also averaged, such as MMLU's subjects."""

    name: str
    members: list[str]
    by_size: dict[str, bool]
    """For each metric to average, whether a task weighs as much as it has items."""


def identify(item: Any) -> str:
    return hashlib.sha256(json.dumps(item, sort_keys=True, default=str).encode()).hexdigest()[:12]


def chat_prompt(messages: list[dict[str, str]], tokenizer: Tokenizer, *, new_turn: bool = True) -> str:
    """The text up to the assistant's next turn, or else up to the end of the last message's own words."""
    try:
        text = render_chat(Chat(read_messages(messages, "prompt")), tokenizer, new_turn=new_turn)
        if new_turn:
            return text
        last = messages[-1]["content"].lstrip()
        start = text.rindex(last.rstrip())  # A template may trim a message.
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"Cannot pose the task as a chat: {error}. Score it without the template.") from None
    return text[:start] + (last if text.startswith(last, start) else last.rstrip())
