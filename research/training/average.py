"""`optim.ema`: a moving average of the trained weights. It never bears on training."""

from typing import Any

import jax
import jax.numpy as jnp

from treadle.research.model.weights import Weights
from treadle.research.training.optimizer import OptimConfig


def decay_of(optim: Any) -> float | None:
    return optim.ema if isinstance(optim, OptimConfig) else None


def kept_share(decay: float, done: int) -> float:
    """What the update after `done` others keeps of the average.

    It is corrected as Adam's moments are, so that the initial weights count for nothing.
    """
    return 1 - (1 - decay) / (1 - decay ** (done + 1))


def moved(average: Weights, weights: Weights, kept: jax.Array, skipped: jax.Array) -> Weights:
    """In this form, the rounding of `kept` cannot shrink or swell the average."""
    return {
        name: jnp.where(skipped, x, weights[name] + kept * (x - weights[name])) for name, x in average.items()
    }
