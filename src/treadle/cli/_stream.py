"""Prints samples while they are written."""

import sys

from treadle.parallel.cluster import group
from treadle.terminal import printable


class Stream:
    """The first sample appears as it grows, and the others when all are done. Each follows its `start`."""

    def __init__(self, starts: list[str]):
        self._waiting = list(starts)

    def on_text(self, number: int, text: str) -> None:
        self._waiting[number] += text
        if number == 0:
            _show(self._waiting[0])
            self._waiting[0] = ""

    def on_progress(self, done: int, total: int) -> None:
        if done == total:
            _show("\n---\n".join(self._waiting) + "\n")


def _show(text: str) -> None:
    if group.rank() == 0:
        encoding = sys.stdout.encoding or "utf-8"
        print(printable(text).encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
