"""Hooks into the training loop."""

from pathlib import Path
from typing import Any, Protocol

from treadle.research.config.run import Config
from treadle.research.loop.metrics import Metrics


class TrainerView(Protocol):
    """What the built-in callbacks use of a `Trainer`."""

    config: Config
    path: Path
    metrics: Metrics
    step: int
    state: dict[str, Any]


class Callback:
    """Override what you need, and pass an instance to `Trainer(callbacks=[...])`. It runs on every rank.

    Each hook is given that `Trainer`.
    """

    def on_start(self, trainer: Any) -> None:
        """A call to `train` begins."""

    def on_step(self, trainer: Any) -> None:
        """Update number `trainer.step` has been queued. Reading its arrays makes the host wait for it."""

    def on_log(self, trainer: Any, row: dict[str, Any]) -> None:
        """A row is about to go to metrics.jsonl. Numbers that you add to it are kept."""

    def on_end(self, trainer: Any) -> None:
        """A call to `train` ends, for any reason."""
