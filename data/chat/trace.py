"""Follows a template while it renders, to learn which stretch of text it writes for each reply."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from treadle.data.chat.forms import Message

# A mark is written where a stretch starts or stops. No valid text holds a lone surrogate.
_MARK = re.compile("\ud800([0-9]+)\ud800")


@dataclass
class Stretch:
    start: int = -1
    stop: int = -1
    message: int | None = None
    """The reply that it was written for, unless the template made messages of its own."""
    by_number: bool = False
    """Its loop counts, so it may be any message's."""
    reads: set[int] = field(default_factory=set)
    """The messages whose content the template read meanwhile."""
    inner: list["Stretch"] = field(default_factory=list)
    """The rounds of the loops directly inside it."""


class Trace:
    """The hooks of `Template` call `round`, `close` and `tag`, and write the marks that they return."""

    def __init__(self) -> None:
        self.turns: list[Stretch] = []
        """Each round of a loop that is at a reply."""
        self.tags: list[Stretch] = []
        self._open: list[tuple[int, Stretch]] = []
        self._marks: list[tuple[Stretch, str]] = []

    def watch(self, messages: list[Message]) -> list[Message]:
        return [_Watched(message, number, self) for number, message in enumerate(messages)]

    def round(self, item: Any, loop: int, captured: bool) -> str:
        """A `captured` loop writes to a string that the template may go on to test or trim."""
        closed = self.close(loop)
        if self._open:
            if captured or len(self._open) > 1:
                return closed
            self._open[0][1].inner.append(stretch := Stretch())
        elif isinstance(item, Mapping) and item.get("role") == "assistant":
            self.turns.append(stretch := Stretch(message=getattr(item, "_number", None)))
        elif isinstance(item, int) and not captured:
            self.turns.append(stretch := Stretch(by_number=True))
        else:
            return closed
        self._open.append((loop, stretch))
        return closed + self._mark(stretch, "start")

    def close(self, loop: int) -> str:
        return self._mark(self._open.pop()[1], "stop") if self._open and self._open[-1][0] == loop else ""

    def tag(self, opens: bool) -> str:
        if opens:
            self.tags.append(Stretch(message=self._open[0][1].message if self._open else None))
        return self._mark(self.tags[-1], "start" if opens else "stop")

    def read(self, message: int) -> None:
        for _, stretch in self._open:
            stretch.reads.add(message)

    def place(self, marked: str) -> str:
        """Gives each stretch its place in the text, and returns that text without the marks."""
        parts, position = _MARK.split(marked), 0
        for text, mark in zip(parts[::2], parts[1::2], strict=False):
            position += len(text)
            setattr(*self._marks[int(mark)], position)
        return "".join(parts[::2])

    def _mark(self, stretch: Stretch, edge: str) -> str:
        self._marks.append((stretch, edge))
        return f"\ud800{len(self._marks) - 1}\ud800"


class _Watched(dict[str, Any]):
    """The sandbox hides attributes that start with an underscore."""

    def __init__(self, message: Message, number: int, trace: Trace) -> None:
        super().__init__(message)
        self._number, self._trace = number, trace

    def __getitem__(self, key: str) -> Any:
        if key == "content":
            self._trace.read(self._number)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401
