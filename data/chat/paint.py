"""Shows where each character of a rendered chat came from.

A copy of the chat has each text painted over with a character of its own, its colour. What a template may
act on stays: white space, what JSON escapes, and the strings that the template looks for. So the copy renders
as the chat does, and differs from it exactly where a message's text stands.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from treadle.data.chat.forms import REASONING, Message, map_strings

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
        found = re.search(f"[{chr(COLOURS.start)}-{chr(COLOURS[len(self.colours) - 1])}]", painted[::-1])
        return len(painted) - found.start() if found else 0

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
