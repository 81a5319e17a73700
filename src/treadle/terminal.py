"""What Treadle says to people. It goes to standard error, which leaves standard output for results."""

import logging
import re

from rich.console import Console

# Markup is off everywhere: paths, run names and samples are users' text. Style with rich.text.Text.
console = Console(stderr=True, markup=False, highlight=False, emoji=False)
results = Console(markup=False, highlight=False, emoji=False)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that it cannot drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text).encode(errors="replace").decode()


def say(text: str, style: str | None = None) -> None:
    logging.getLogger("treadle").info(text)  # A run keeps this logger's lines in its folder.
    console.print(printable(text), style=style, soft_wrap=True)


def warn(text: str) -> None:
    say(f"Warning: {text}", "yellow")


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def count(number: float) -> str:
    """Three significant figures with a suffix: 812K, 1.54M, 8.03B."""
    number = float(f"{number:.3g}")
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")):
        if abs(number) >= size:
            return f"{number / size:g}{suffix}"
    return f"{number:g}"
