"""The `samples` section of a config."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt


@dataclass(frozen=True)
class SamplesConfig:
    prompts: Annotated[tuple[str, ...], Field(min_length=1)] = ("",)
    """What the model continues. An empty prompt starts a new document."""
    every: NonNegativeInt = 1000
    """Steps between samples; 0 for the last step only, which is always sampled."""
    max_tokens: PositiveInt = 100
    """The most tokens in each."""
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 1.0
    """0 is greedy. The seed is the run's, so samples change only as the weights do."""
    chat: bool = False
    """Give each prompt as a user's message."""

    def due(self, step: int, steps: int) -> bool:
        return step == steps or bool(self.every and step % self.every == 0)
