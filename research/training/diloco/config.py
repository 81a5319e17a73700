"""The `diloco` section of a config."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from treadle.errors import InputError
from treadle.limits import Size


@dataclass(frozen=True)
class DilocoConfig:
    """Each worker trains a copy of the model on its own rows, and an outer step joins the copies."""

    workers: Size
    """They share each batch equally. Their number is part of the experiment, whatever the devices."""
    every: Size = 30
    """Steps in a round. The run's last step ends a round too."""
    lr: PositiveFloat = 0.7
    """Of the outer optimizer, which is SGD with Nesterov's momentum."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """Of the outer optimizer."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """Of the changes that the workers send."""
    parts: Annotated[int, Field(gt=0, le=64)] = 1
    """The weights are joined in this many parts, at steps spread evenly over the round."""

    def check(self) -> None:
        if self.parts > self.every:
            raise InputError(
                f"diloco.parts={self.parts} needs a step for each part, and diloco.every={self.every}. "
                "Lower the first, or raise the second."
            )

    def parts_due(self, step: int, steps: int) -> list[int]:
        """The parts that are joined after `step`, in a run of `steps`."""
        parts = range(self.parts)
        if step == steps:
            return list(parts)
        return [
            part for part in parts if step % self.every == (part + 1) * self.every // self.parts % self.every
        ]
