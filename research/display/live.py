"""Output that a notebook redraws in place."""

import sys
import time
from collections.abc import Callable
from typing import Any


def in_notebook() -> bool:
    """Whether a person is watching this kernel. The engines of ipyparallel have no display of their own."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    kernel = getattr(shell, "kernel", None)
    return kernel is not None and not hasattr(kernel, "engine_id")


class LiveDisplay:
    """Shows what `draw` returns, and spends at most a tenth of the time on redrawing it."""

    def __init__(self, draw: Callable[[], Any]):
        self._draw, self._due = draw, 0.0
        self._handle: Any = None

    def update(self, *, now: bool = False) -> None:
        from IPython.display import display

        began = time.monotonic()
        if not now and began < self._due:
            return
        if self._handle is None:
            self._handle = display(self._draw(), display_id=True)
        else:
            self._handle.update(self._draw())
        self._due = began + max(1, 10 * (time.monotonic() - began))
