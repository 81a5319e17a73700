"""Treadle trains language models in JAX. These names are the public API; every other one may change."""

import importlib
from typing import TYPE_CHECKING, Any

from treadle.errors import Diverged, InputError, Preempted, TreadleError

if TYPE_CHECKING:
    from treadle.experiments.recipes import recipe
    from treadle.parallel.cluster.start import simulate_devices
    from treadle.parallel.sharding import constrain
    from treadle.research.config import Config
    from treadle.research.loop.callback import Callback
    from treadle.research.loop.trainer import Trainer
    from treadle.research.model.config import ModelConfig
    from treadle.research.model.layers import Linear
    from treadle.research.model.transformer import Block

# Each is imported at first use, so that `import treadle` and the command line start quickly.
_HOMES = {
    "Block": "research.model.transformer",
    "Callback": "research.loop.callback",
    "Config": "research.config",
    "Linear": "research.model.layers",
    "ModelConfig": "research.model.config",
    "Trainer": "research.loop.trainer",
    "constrain": "parallel.sharding",
    "recipe": "experiments.recipes",
    "simulate_devices": "parallel.cluster.start",
}

__all__ = [
    "Block",
    "Callback",
    "Config",
    "Diverged",
    "InputError",
    "Linear",
    "ModelConfig",
    "Preempted",
    "Trainer",
    "TreadleError",
    "constrain",
    "recipe",
    "simulate_devices",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")
    return getattr(importlib.import_module(f"treadle.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
