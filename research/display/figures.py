"""Figures that need no pyplot, so that no window opens and nothing global changes."""

import io
import warnings
from typing import Any

import matplotlib.figure

from treadle.terminal import printable


class Figure(matplotlib.figure.Figure):
    """A matplotlib figure that a notebook shows even if pyplot was never imported."""

    def __init__(self, width: float = 7, height: float = 4):
        super().__init__(figsize=(width, height), layout="constrained")

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with warnings.catch_warnings():  # Runs have names in any script, and the default font has few.
            warnings.filterwarnings("ignore", "Glyph .* missing")
            super().savefig(*arguments, **options)

    def image(self, kind: str) -> bytes:
        """The content of a "png" or an "svg" file."""
        file = io.BytesIO()
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            self.savefig(file, format=kind)
        return file.getvalue()

    def _repr_png_(self) -> bytes:
        return self.image("png")


def plain_label(name: str) -> str:
    """A name that matplotlib will neither typeset as mathematics nor hide for its leading underscore."""
    name = " ".join(printable(name).split())
    name = name if len(name) <= 60 else f"{name[:29]}…{name[-30:]}"
    escaped = name.replace("$", r"\$")
    return f" {escaped}" if name.startswith("_") else escaped
