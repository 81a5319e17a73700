"""Hooks into the training loop."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle.research.loop.trainer import Trainer


class Callback:
    """Override what you need, and pass an instance to `Trainer(callbacks=[...])`. It runs on every rank."""

    def on_start(self, trainer: Trainer) -> None:
        """A call to `train` begins."""

    def on_step(self, trainer: Trainer) -> None:
        """Update number `trainer.step` has been queued. Reading its arrays makes the host wait for it."""

    def on_log(self, trainer: Trainer, row: dict[str, Any]) -> None:
        """A row is about to go to metrics.jsonl. Numbers that you add to it are kept."""

    def on_end(self, trainer: Trainer) -> None:
        """A call to `train` ends, for any reason."""
