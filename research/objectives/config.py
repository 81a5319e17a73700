"""The `loss` section of a config: what the next-token objective minimizes for each token."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pydantic import NonNegativeFloat

if TYPE_CHECKING:
    import jax

    from treadle.research.model.prediction import Prediction


@dataclass(frozen=True)
class LossConfig:
    """Cross-entropy. The step sums a loss over the global batch's tokens and divides by their count."""

    z_loss: NonNegativeFloat = 0.0
    """Weight of (log Z)², which keeps the logits from drifting."""

    def build(self) -> Callable[[Prediction], jax.Array]:
        """A function that gives each token's loss, [batch, position]."""

        def loss(prediction: Prediction) -> jax.Array:
            return prediction.cross_entropy + self.z_loss * prediction.log_z**2

        loss.tokenwise = True  # type: ignore[attr-defined]  # It reads no more than these two of each token.
        return loss
