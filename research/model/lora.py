"""The `lora` section of a config."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat


@dataclass(frozen=True)
class LoraConfig:
    """The model is frozen, and each target W acts as W + alpha / rank × A B. Only A and B are trained."""

    rank: Annotated[int, Field(gt=0, le=2**14)] = 16
    """The columns of A, and the rows of B."""
    alpha: PositiveFloat = 32.0
    """The product is scaled by `alpha / rank`."""
    targets: tuple[str, ...] = ("*",)
    """Patterns of linear layers, as in `freeze`. Any other matrix, such as `head`, is named in full."""
    base_precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of the frozen matrices, in memory and on disk. `auto` is the run's `precision`."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank
