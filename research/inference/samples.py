"""The text of what is generated: stop strings, streaming, and what the caller gets back."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, Literal, NamedTuple

from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.research.inference.generation import Continuation
from treadle.research.inference.prompts import require_utf8, text_after

LEAD = 8  # Tokens decoded before new ones, which is enough to settle a leading space.


@dataclass(frozen=True)
class Sample:
    """One continuation of a prompt."""

    text: str
    """Without the token or the stop string that ended it."""
    tokens: list[int]
    """Every id that was drawn, with the one that ended the text or completed its stop string."""
    log_probabilities: list[float]
    """The model's own for each of `tokens`, in nats, before any temperature or cut."""
    finish: Literal["end", "stop", "length"]
    """What ended it: an end token, a stop string or `max_tokens`."""
    prompt_tokens: list[int]


class Encoded(NamedTuple):
    """A prompt, ready to be continued."""

    ids: list[int]
    ends: set[int]
    read: list[int]
    """What the model is given, in which an image's placeholders name its features."""
    identity: list[int]
    """What its samples depend on, beside the seed."""

    @classmethod
    def of(cls, ids: list[int], ends: set[int]) -> "Encoded":
        return cls(ids, ends, ids, ids)


@dataclass(kw_only=True)
class TextContinuation(Continuation):
    ids: list[int] | None = None
    """The prompt as the caller knows it, if the model reads another."""
    tokenizer: Tokenizer
    stops: Sequence[str]
    on_text: Callable[[str], None] | None
    reasoning_end: str | None = None
    """Up to this, and the white space after it, only a stop string that is a special token counts."""
    _told: int = 0

    def add(self, tokens: list[int], log_probabilities: list[float]) -> None:
        before = len(self.tokens)
        super().add(tokens, log_probabilities)
        if self.stops and self._may_stop(before):
            counts = range(before + 1, len(self.written) + 1)
            at = bisect.bisect(counts, False, key=lambda count: self._stop_in(self._text(count)) is not None)
            if at < len(counts):
                del self.tokens[counts[at] :], self.log_probabilities[counts[at] :]
                self.finish = "stop"
        if self.on_text and len(text := self.text if self.finish else self._settled()) > self._told:
            self.on_text(text[self._told :])
            self._told = len(text)

    @property
    def text(self) -> str:
        text = self._text(len(self.written))
        return text[: self._stop_in(text)]

    def sample(self) -> Sample:
        assert self.finish
        return Sample(self.text, self.tokens, self.log_probabilities, self.finish, self.ids or self.prompt)

    @cached_property
    def _before(self) -> list[int]:
        """The prompt's text, without its images."""
        return [token for token in self.prompt if token < self.tokenizer.vocab_size]

    def _text(self, count: int) -> str:
        return text_after(self._before, self.tokens[:count], self.tokenizer)

    def _stop_in(self, text: str) -> int | None:
        start = self._answer_start(text)
        places = (text.find(stop, 0 if stop in self.tokenizer.special else start) for stop in self.stops)
        return min((place for place in places if place >= 0), default=None)

    def _answer_start(self, text: str) -> int:
        if not self.reasoning_end:
            return 0
        return len(text) - len(text.partition(self.reasoning_end)[2].lstrip())

    def _may_stop(self, before: int) -> bool:
        """Looks only at the end, so that a long text is not decoded again and again."""
        reach = len(self.tokens) - before + max(len(stop.encode()) for stop in self.stops) + LEAD
        end = self.tokenizer.decode((self._before[-LEAD:] + self.tokens)[-reach:])
        # A character cut in two can garble others.
        return "\ufffd" in end or any(stop in end for stop in self.stops)

    def _settled(self) -> str:
        """The text, less an end that may yet become another character or a stop string."""
        text = self.text.rstrip("\ufffd")
        starts = (size for stop in self.stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
        return text[: len(text) - max(starts, default=0)]


def limits_for(max_tokens: Any, prompts: int) -> list[int]:
    limits = (
        _each("max_tokens", max_tokens, prompts) if isinstance(max_tokens, list | tuple) else [max_tokens]
    )
    for limit in limits:
        if not isinstance(limit, Integral) or int(limit) < 1:
            raise InputError(f"max_tokens={limit!r} must be a whole number, 1 or more.")
    return limits if isinstance(max_tokens, list | tuple) else limits * prompts


def stops_for(stop: Any, prompts: int) -> list[Sequence[str]]:
    given = [] if stop is None else list(stop) if isinstance(stop, list | tuple) else [stop]
    apart = bool(given) and all(isinstance(entry, list | tuple) for entry in given)
    lists = _each("stop", given, prompts) if apart else [given]
    for text in (text for own in lists for text in own):
        if not isinstance(text, str) or not require_utf8(text, "stop string"):
            raise InputError(f"{text!r} cannot be a stop string. Give text of one character or more.")
    return lists if apart else lists * prompts


def _each(name: str, values: Sequence[Any], prompts: int) -> list[Any]:
    if len(values) != prompts:
        raise InputError(f"{name} has {len(values)} entries for {prompts} prompts. Give one for each.")
    return list(values)
