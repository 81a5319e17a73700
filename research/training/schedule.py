"""The learning rate over time. The host computes it, so the compiled step does not depend on it."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

Fraction = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class ScheduleConfig:
    """A linear warm-up, and then a decay."""

    kind: Literal["cosine", "wsd"] = "cosine"
    """Half a cosine, or warmup-stable-decay: flat, and then a straight line down."""
    warmup: Fraction = 0.02
    """The share of `steps` that warms up."""
    decay: Fraction = 0.2
    """For `wsd`, the share of `steps` that decays."""
    final: Fraction = 0.0
    """Where the decay ends, as a share of `optim.lr`."""

    def factor(self, done: int, steps: int) -> float:
        """The share of `optim.lr` for the update that follows `done` finished ones."""
        warmup = round(self.warmup * steps)
        if done < warmup:
            return (done + 1) / warmup
        start = warmup if self.kind == "cosine" else max(warmup, steps - round(self.decay * steps))
        progress = max(done - start, 0) / max(steps - start, 1)
        left = (1 + math.cos(math.pi * progress)) / 2 if self.kind == "cosine" else 1 - progress
        return self.final + (1 - self.final) * left
