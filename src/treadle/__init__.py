"""Treadle trains language models in JAX. These names are the public API; every other one may change."""

import importlib
from typing import TYPE_CHECKING, Any

from treadle.errors import Corrupted, Diverged, InputError, Preempted, Pruned, TreadleError
from treadle.keys import FREE, RUNNING

if TYPE_CHECKING:
    from treadle.experiments.ablation.comparison import compare as compare
    from treadle.experiments.ablation.status import status as status
    from treadle.experiments.ablation.trials import confirm as confirm
    from treadle.experiments.ablation.trials import sweep as sweep
    from treadle.experiments.coordinates import coordinate_check as coordinate_check
    from treadle.experiments.plan.planner import plan as plan
    from treadle.experiments.plan.profile import profile as profile
    from treadle.experiments.recipes import recipe as recipe
    from treadle.parallel.cluster.start import simulate_devices as simulate_devices
    from treadle.parallel.sharding import constrain as constrain
    from treadle.research.analysis.engines import join_engines as join_engines
    from treadle.research.analysis.replay import replay as replay
    from treadle.research.config.run import Config as Config
    from treadle.research.evaluation.suite import evaluate_tasks as evaluate_tasks
    from treadle.research.evaluation.suite import harness_model as harness_model
    from treadle.research.inference.language_model import LanguageModel as LanguageModel
    from treadle.research.inference.loading import load as load
    from treadle.research.inference.samples import Sample as Sample
    from treadle.research.loop.branching import branch as branch
    from treadle.research.loop.callback import Callback as Callback
    from treadle.research.loop.metrics import Metrics as Metrics
    from treadle.research.loop.trainer import Trainer as Trainer
    from treadle.research.model.block import Block as Block
    from treadle.research.model.config import ModelConfig as ModelConfig
    from treadle.research.model.config import StackConfig as StackConfig
    from treadle.research.model.context import Statistic as Statistic
    from treadle.research.model.layers import Linear as Linear
    from treadle.research.model.recording import expose as expose
    from treadle.research.model.tokenless import Stack as Stack
    from treadle.research.objectives.objective import mean as mean
    from treadle.research.training.optimizer import OptimConfig as OptimConfig
    from treadle.research.training.optimizer import ScheduleConfig as ScheduleConfig

# Each is imported at first use, so that `import treadle` and the command line start quickly.
_HOMES = {
    "Block": "research.model.block",
    "Callback": "research.loop.callback",
    "Config": "research.config.run",
    "LanguageModel": "research.inference.language_model",
    "Linear": "research.model.layers",
    "Metrics": "research.loop.metrics",
    "ModelConfig": "research.model.config",
    "OptimConfig": "research.training.optimizer",
    "Sample": "research.inference.samples",
    "ScheduleConfig": "research.training.optimizer",
    "Stack": "research.model.tokenless",
    "StackConfig": "research.model.config",
    "Statistic": "research.model.context",
    "Trainer": "research.loop.trainer",
    "branch": "research.loop.branching",
    "compare": "experiments.ablation.comparison",
    "confirm": "experiments.ablation.trials",
    "constrain": "parallel.sharding",
    "evaluate_tasks": "research.evaluation.suite",
    "expose": "research.model.recording",
    "harness_model": "research.evaluation.suite",
    "coordinate_check": "experiments.coordinates",
    "join_engines": "research.analysis.engines",
    "load": "research.inference.loading",
    "mean": "research.objectives.objective",
    "plan": "experiments.plan.planner",
    "profile": "experiments.plan.profile",
    "recipe": "experiments.recipes",
    "replay": "research.analysis.replay",
    "simulate_devices": "parallel.cluster.start",
    "status": "experiments.ablation.status",
    "sweep": "experiments.ablation.trials",
}
__all__ = ["FREE", "RUNNING", "Corrupted", "Diverged", "InputError", "Preempted", "Pruned", "TreadleError"]
__all__ += _HOMES


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")
    return getattr(importlib.import_module(f"treadle.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
