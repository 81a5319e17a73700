"""Which characters of a rendered chat the model should learn to write.

The template itself says where a reply is: by its `generation` tags, or else by what its loop writes while it
is at that reply, less the generation prompt. A painted copy of the chat then checks the answer.
"""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from treadle.data.chat.forms import REASONING, Message, map_strings
from treadle.data.chat.template import Refused, Stretch, Template, Trace
from treadle.data.tokenizer import any_of

# CJK Extension B. These have no case, and neither JSON nor Python's repr escapes them.
COLOURS = range(0x20000, 0x2A6D7)


class Colour(NamedTuple):
    message: int
    repeats: bool
    """A function's name, which a template may write again beside its result."""


class _Paintable(dict[int, int]):
    """For str.translate: `x` for each character that may be painted."""

    def __missing__(self, code: int) -> int:
        one = chr(code)
        self[code] = ord("x") if one.isprintable() and not one.isspace() and one not in "\"'\\" else code
        return self[code]


_PAINTABLE = _Paintable()


class Painting:
    messages: list[Message]
    colours: list[Colour]
    amounts: list[int]
    """The characters that were painted in each colour."""

    def __init__(self, messages: list[Message], kept: re.Pattern[str]) -> None:
        self.colours, self.amounts, self._kept = [], [], kept
        self.messages = [self._message(message, number) for number, message in enumerate(messages)]

    def compare(self, text: str, painted: str) -> np.ndarray | None:
        """The colour of each character, or -1 for the template's own. None if the two differ otherwise."""
        if len(text) != len(painted):
            return None
        plain, codes = (
            np.frombuffer(one.encode("utf-32-le", "surrogatepass"), "<i4") for one in (text, painted)
        )
        differs, colours = plain != codes, codes - COLOURS.start
        if (differs & ((colours < 0) | (colours >= len(self.colours)))).any():
            return None
        return np.where(differs, colours, -1)

    def last(self, painted: str) -> int:
        """The position after the last painted character."""
        mark = re.search(f"[{chr(COLOURS.start)}-{chr(COLOURS[len(self.colours) - 1])}]", painted[::-1])
        return len(painted) - mark.start() if mark else 0

    def _message(self, message: Message, number: int) -> Message:
        painted = message | {"content": self._brush(number)(message["content"])}
        if names := [name for name in REASONING if name in message]:
            # They are other names for one text, of which a template takes its own.
            texts = {message[name] for name in names if isinstance(message[name], str)}
            done = {text: self._brush(number)(text) for text in sorted(texts)}
            painted |= {name: done[message[name]] for name in names if isinstance(message[name], str)}
        if "tool_calls" in message:
            name, arguments = self._brush(number, repeats=True), self._brush(number)

            def function(one: dict[str, Any]) -> dict[str, Any]:
                return one | {
                    "name": name(one["name"]),
                    "arguments": map_strings(arguments, one["arguments"]),
                }

            painted["tool_calls"] = [c | {"function": function(c["function"])} for c in message["tool_calls"]]
        return painted

    def _brush(self, message: int, *, repeats: bool = False) -> Callable[[str], str]:
        colour = len(self.colours)
        if colour == len(COLOURS):
            raise ValueError(f"the chat is over the limit of {len(COLOURS):,} texts")
        self.colours.append(Colour(message, repeats))
        self.amounts.append(0)
        paint = chr(COLOURS[colour])

        def brush(text: str) -> str:
            parts = self._kept.split(text)
            parts[::2] = [part.translate(_PAINTABLE).replace("x", paint) for part in parts[::2]]
            painted = "".join(parts)
            self.amounts[colour] += painted.count(paint) - text.count(paint)
            return painted

        return brush


Span = tuple[int, int]
# A generation prompt is matched by whole tags and words: `<think>` and `<tool_call>` share no start.
_UNITS = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)
_SPACE = re.compile(r"\s*")


class Rendering:
    """A chat as its template writes it. Raises ValueError with a reason for a person."""

    text: str
    owners: np.ndarray
    """For each character, the message that it is from, or -1."""

    def __init__(
        self, template: Template, messages: list[Message], variables: dict[str, Any], special: re.Pattern[str]
    ) -> None:
        self._template, self._messages, self._variables, self._special = (
            template,
            messages,
            variables,
            special,
        )
        self._prompts: dict[str, str] = {}
        self.text = template.render(messages, variables)
        for words in (False, True):
            self._painting, self._trace = Painting(messages, _kept(template, words)), Trace()
            try:
                self._painted = self._trace.place(
                    template.render(self._painting.messages, variables, self._trace)
                )
            except Refused:
                continue
            if (colours := self._painting.compare(self.text, self._painted)) is not None:
                break
        else:
            raise _unknown("it rewrites the messages in a way that cannot be followed")
        self._colours = colours
        self.owners = np.array([colour.message for colour in self._painting.colours] + [-1])[colours]
        self._written = self._count(colours)

    def left_out(self) -> tuple[int, int]:
        """How many messages the template left out whole, and how many it wrote only a part of."""
        given, written = np.zeros((2, len(self._messages)), int)
        messages = [colour.message for colour in self._painting.colours]
        np.add.at(given, messages, self._painting.amounts)
        np.add.at(written, messages, np.minimum(self._written, self._painting.amounts))
        return int(((written == 0) & (given > 0)).sum()), int(((written > 0) & (written < given)).sum())

    def lost(self) -> str | None:
        """What the template left out that the model must see or learn: a whole message, or its tool calls."""
        colours = list(zip(self._painting.colours, self._painting.amounts, self._written, strict=False))
        shown = {colour.message for colour, _, written in colours if written}
        for colour, amount, written in colours:
            if amount and colour.message not in shown:
                return f"message {colour.message + 1} ({self._messages[colour.message]['role']})"
            if amount and colour.repeats and not written:
                return f"the tool calls of message {colour.message + 1}"
        return None

    def spans(self, replies: set[int]) -> list[Span]:
        """Where the messages `replies` stand, each with what ends its turn, in the order of the text."""
        spans: list[Span] = []
        painted_replies: set[int] = set()
        own: set[int] = set()
        tagged, unclaimed = self._template.tagged, False
        for stretch in self._trace.tags if tagged else self._trace.turns:
            if stretch.start < 0 or not self.text[stretch.start : stretch.stop].strip():
                continue
            # A tag in no reply's turn holds what ends the reply before it.
            own = self._replies_in(stretch) or (own if tagged else set())
            unclaimed |= not (own or stretch.by_number)
            if own & replies:
                painted_replies |= own
                spans += [(stretch.start, stretch.stop)] if tagged else self._turn(stretch, min(own))
        if unclaimed and replies - painted_replies:
            raise _unknown(f"it hides which turn is message {min(replies - painted_replies) + 1}")
        spans = sorted(span for span in spans if span[0] < span[1])
        self._check(spans, replies, painted_replies)
        return spans

    def _replies_in(self, stretch: Stretch) -> set[int]:
        if stretch.message is not None:
            return {stretch.message}
        seen = set(np.unique(self.owners[stretch.start : stretch.stop]).tolist()) - {-1}
        if not seen and stretch.by_number and len(stretch.reads) == 1:
            seen = stretch.reads
        return {number for number in seen if self._messages[number]["role"] == "assistant"}

    def _turn(self, turn: Stretch, reply: int) -> Iterator[Span]:
        start = turn.start
        for unit in _UNITS.findall(self._prompt(reply, turn.start)):
            if not self._painted.startswith(unit, start, turn.stop):
                break
            start += len(unit)
        for inner in turn.inner:  # Some templates write tools' results inside the turn that called them.
            if inner.start < inner.stop and any(
                self._messages[i]["role"] != "assistant" for i in inner.reads
            ):
                if start < inner.start:
                    yield start, self._next_token(inner.start)
                start = inner.stop
        body = self.text[start : turn.stop].rstrip()
        if any(match.end() == len(body) for match in self._special.finditer(body)):
            yield start, start + len(body)
        elif start < turn.stop or not turn.inner:  # What stops such a reply is the next turn's first token.
            yield start, self._next_token(turn.stop)

    def _next_token(self, position: int) -> int:
        """The end of the template's special token that follows `position`, or `position` if none does."""
        match = self._special.match(self._painted, _SPACE.match(self._painted, position).end())  # type: ignore[union-attr]
        return match.end() if match else position

    def _prompt(self, reply: int, start: int) -> str:
        """The part of the generation prompt that falls in the turn of `reply`, which begins at `start`.

        It is rendered once for each role that a reply follows, which keeps the work linear in the turns.
        """
        role = self._messages[reply - 1]["role"]
        if role not in self._prompts:
            messages = self._painting.messages
            prompt = self._template.render(
                messages[:reply], self._variables | {"add_generation_prompt": True}
            )
            rest = self._beyond(prompt, self._painted[:start])
            if rest is None:  # It may lead to the reply only while that is the last.
                trace = Trace()
                text = trace.place(self._template.render(messages[: reply + 1], self._variables, trace))
                rest = self._beyond(prompt, text[: trace.turns[-1].start]) if trace.turns else None
            if rest is None:
                raise _unknown(f"its generation prompt does not lead to message {reply + 1}")
            self._prompts[role] = rest
        return self._prompts[role]

    def _beyond(self, prompt: str, before: str) -> str | None:
        """What `prompt` has beyond the text `before` a turn, or None if they part ways."""
        if not prompt.startswith(before):  # Earlier messages moved, so line the two up on the last one.
            prompt, before = prompt[self._painting.last(prompt) :], before[self._painting.last(before) :]
        return prompt[len(before) :] if prompt.startswith(before) or before.startswith(prompt) else None

    def _check(self, spans: list[Span], replies: set[int], seen: set[int]) -> None:
        inside = np.zeros(len(self.text), bool)
        for start, stop in spans:
            inside[start:stop] = True
        trained = self._count(self._colours[inside]).tolist()
        for (message, repeats), under, written in zip(
            self._painting.colours, trained, self._written.tolist(), strict=True
        ):
            if message not in replies and under:
                raise _unknown(f"it writes text of message {message + 1} inside a reply")
            # Tags may leave a part of a reply out on purpose.
            partly = under < written and not (repeats or self._template.tagged)
            if message in replies and (partly or (written and message not in seen)):
                raise _unknown(f"it writes message {message + 1} outside that message's turn")

    def _count(self, colours: np.ndarray) -> np.ndarray:
        return np.bincount(colours + 1, minlength=len(self._painting.colours) + 1)[1:]


@functools.lru_cache(maxsize=16)
def _kept(template: Template, words: bool) -> re.Pattern[str]:
    """Most plain words in a template are keys and roles, so they are first tried as text like any other."""
    return any_of(text for text in template.literals if words or not text.isidentifier())


def _unknown(reason: str) -> ValueError:
    return ValueError(
        f"the chat template does not show where the replies are: {reason} "
        "(--chat-template or data.chat.template gives another, such as one with generation tags)"
    )
