"""The `checkpoint` section of a config. It never changes the experiment, so it may differ on a resume."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field


@dataclass(frozen=True)
class CheckpointConfig:
    every: Annotated[int, Field(ge=0)] = 1000
    """Save after each multiple of this many steps; 0 for never. The last step is always saved."""
    minutes: Annotated[float, Field(ge=0)] = 30
    """Also save when this long has passed since the last save; 0 for never."""
    interim: bool = True
    """Unless `minutes` is 0, also save [as often as is cheap](../guides/reliability.md#goodput), so that a
    crash loses little. Such a checkpoint lasts until the next, and does not count toward `keep`."""
    keep: Annotated[int, Field(ge=0)] = 3
    """How many of the newest checkpoints to keep; 0 for all."""
    keep_every: Annotated[int, Field(ge=0)] = 0
    """Also save after each multiple of this many steps, and never remove those checkpoints; 0 for none."""
