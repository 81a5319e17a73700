"""The learning rate over time. The host computes it, so the compiled step does not depend on it."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

Fraction = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class ScheduleConfig:
    """A linear warm-up, and then a decay."""

    kind: Literal["cosine", "wsd", "linear", "sqrt", "inverse_sqrt", "constant"] = "cosine"
    """The [shape after the warm-up](branches.md#schedules)."""
    warmup: Fraction = 0.02
    """The share of `steps` that warms up."""
    decay: Fraction = 0.2
    """For `wsd`, the share of `steps` that decays."""
    final: Fraction = 0.0
    """Where the decay ends, as a share of `optim.lr`."""
    warmup_steps: NonNegativeInt | None = None
    """The steps that warm up, in place of the share `warmup`."""
    decay_steps: NonNegativeInt | None = None
    """For any kind, only this many steps decay, at the end of the run. It overrules the share `decay`."""

    def warmup_length(self, steps: int) -> int:
        return round(self.warmup * steps) if self.warmup_steps is None else self.warmup_steps

    def decay_length(self, steps: int) -> int:
        """Where this overlaps the warm-up, the decay is cut short."""
        if self.decay_steps is not None:
            return self.decay_steps
        return {"wsd": round(self.decay * steps), "inverse_sqrt": 0, "constant": 0}.get(self.kind, steps)

    def factor(self, done: int, steps: int) -> float:
        """The share of `optim.lr` for the update that follows `done` finished ones."""
        warmup = self.warmup_length(steps)
        if done < warmup:
            return (done + 1) / warmup
        start = max(warmup, steps - self.decay_length(steps))
        progress = max(done - start, 0) / max(steps - start, 1)
        curves = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "sqrt": 1 - math.sqrt(progress)}
        left = curves.get(self.kind, 1 - progress)
        if self.kind == "inverse_sqrt":
            left *= math.sqrt(max(warmup, 1) / (done + 1))
        return self.final + (1 - self.final) * left
