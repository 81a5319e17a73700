"""The config of a whole run."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from treadle.data.config import DataConfig
from treadle.errors import InputError
from treadle.keys import FREE, INFERENCE
from treadle.limits import Count, Size
from treadle.parallel.cluster.config import ClusterConfig
from treadle.parallel.mesh import MeshConfig
from treadle.research import sections
from treadle.research.display.table import Table
from treadle.research.model.config import ModelConfig
from treadle.research.objectives.config import LossConfig
from treadle.research.records import CONFIG, FORMAT, read_record
from treadle.research.runs.config import CheckpointConfig
from treadle.research.training.optimizer import OptimConfig
from treadle.research.training.schedule import ScheduleConfig

# Derived from the devices at hand, or by `--extend`, unless they are set. config.json lists those that were.
DERIVED = ("microbatches", "mesh.data", "schedule.warmup_steps")
MOST_TOKENS = 2**31 - 1
"""In a batch. The step counts them in 32 bits."""


@dataclass(frozen=True)
class EvalConfig:
    """The last step is always evaluated, on all of the validation data."""

    every: NonNegativeInt = 1000
    """Also evaluate after each multiple of this many steps; 0 for never."""
    batches: Size | None = None
    """A limit on the batches of those earlier evaluations."""


@dataclass(frozen=True)
class Config:
    """Everything about a run. `model`, `optim` and `loss` may be dataclasses of your own with `build`."""

    steps: Annotated[int, Field(gt=0, lt=2**31)] = 1000
    """Updates in the whole run."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Fixes the initial weights, the sample order and dropout."""
    batch_size: Annotated[Size, INFERENCE] = 16
    """Sequences in the global batch."""
    seq_len: Annotated[Size, INFERENCE] = 64
    """Tokens in a sequence."""
    microbatches: Annotated[Size | None, FREE] = None
    """Parts that a device's batch is taken in. By default, the fewest that keep to `microbatch_tokens`."""
    microbatch_tokens: Annotated[PositiveInt, FREE] = 65_536
    """The most tokens on a device at once, after `context` and `tensor` have split them."""
    clip_norm: NonNegativeFloat = 1.0
    """The gradient's global norm is clipped to this; 0 for never."""
    max_skips: Annotated[Count, FREE] = 5
    """A step that is not finite is skipped. This many in a row end the run as diverged."""
    precision: Annotated[Literal["auto", "fp32", "bf16"], INFERENCE] = "auto"
    """Of activations and matmuls; weights stay fp32. `auto` is bf16 on a GPU, and is kept on a resume."""
    reduce_precision: Annotated[Literal["fp32", "bf16"], FREE] = "fp32"
    """Of the gradients that devices exchange, when `precision` is bf16."""
    deterministic: Annotated[bool, FREE, INFERENCE] = False
    """Repeat bit for bit on GPUs too, at some cost in speed."""
    init_from: str | None = None
    """The run or Hugging Face model whose weights the run starts from."""
    init_overrides: Annotated[tuple[str, ...], FREE] = ()
    """The keys that overrule that model's own. `override` lists those set with `init_from` or after it."""
    freeze: tuple[str, ...] = ()
    """Patterns of the names of weights that are not trained, such as `["embed", "layers.attention.*"]`."""
    log_every: Annotated[PositiveInt, FREE] = 10
    """Steps between rows of metrics. The host waits for the devices only then."""
    diagnostics_every: Annotated[NonNegativeInt, FREE] = 0
    """Steps between rows that have each layer's sizes and largest attention logit; 0 for never."""
    wandb: Annotated[str | None, FREE] = None
    """A Weights & Biases project to send metrics to."""
    profile: Annotated[tuple[PositiveInt, PositiveInt] | None, FREE] = None
    """The first and last step of a profiler trace."""
    model: Annotated[ModelConfig, INFERENCE] = ModelConfig()
    optim: OptimConfig = OptimConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    loss: LossConfig = LossConfig()
    objective: Any = None
    """Your own objective, in place of the next token: a dataclass whose `build()` returns a function."""
    data: DataConfig = DataConfig()
    mesh: Annotated[MeshConfig, FREE, INFERENCE] = MeshConfig()
    eval: Annotated[EvalConfig, FREE] = EvalConfig()
    checkpoint: Annotated[CheckpointConfig, FREE] = CheckpointConfig()
    cluster: Annotated[ClusterConfig, FREE, INFERENCE] = ClusterConfig()

    def override(self, changes: Mapping[str, Any]) -> Config:
        """A validated copy with dotted keys changed: `config.override({"optim.lr": 3e-3})`."""
        tree = sections.to_tree(self)
        sections.assign_all(tree, changes)
        if tree["init_from"]:
            keys = [
                re.sub(r"\.\d+(\..*)?$", "", key) for key in sections.flatten(changes)
            ]  # A list is overruled whole.
            named = {key for key in keys if key.split(".")[0] == "model" or key == "data.tokenizer"}
            tree["init_overrides"] = sorted({*tree["init_overrides"], *named})
        return sections.from_tree(Config, tree)

    def to_dict(self) -> dict[str, Any]:
        """Nested dictionaries of JSON values."""
        return sections.to_json(sections.to_tree(self))

    def check(self) -> None:
        for key, needed in (("model", "vocab_size"), ("optim", "lr"), ("loss", None)):
            part = getattr(self, key)
            if not hasattr(part, "build") or (needed and not hasattr(part, needed)):
                raise InputError(
                    f"{key} must be a dataclass with `build`{f' and a field `{needed}`' * bool(needed)}."
                )
        if self.objective is not None and not (
            dataclasses.is_dataclass(type(self.objective)) and hasattr(self.objective, "build")
        ):
            raise InputError(
                "objective must be an instance of a dataclass with `build()`. Name it in objective.type."
            )
        if self.objective is not None and self.loss != LossConfig():
            raise InputError(
                "loss belongs to the next-token objective, and objective replaces that. Leave one out."
            )
        if not self.init_from:
            getattr(self.model, "check_stack", dict)()
        if self.seq_len > (rows := getattr(self.model, "learned_positions", None) or self.seq_len):
            raise InputError(f"seq_len={self.seq_len} exceeds model.learned_positions={rows}. Change either.")
        if getattr(self.optim, "mup_width", None) and getattr(self.model, "tie_embeddings", False):
            raise InputError(
                "optim.mup_width needs an output layer of its own. Set model.tie_embeddings=false."
            )
        if getattr(self.optim, "mup_width", None) and getattr(self.model, "init_std", None):
            raise InputError(
                "optim.mup_width needs weights that start at 1/√fan-in. Set model.init_std=none."
            )
        if self.batch_size * self.seq_len > MOST_TOKENS:
            raise InputError(
                f"batch_size={self.batch_size} × seq_len={self.seq_len} exceeds the {MOST_TOKENS:,} tokens "
                "that a batch can hold. Lower either."
            )
        if self.profile and self.profile[0] > self.profile[1]:
            raise InputError("profile is the first step and then the last, such as profile=10,12.")

    def _repr_html_(self) -> str:
        """The keys that differ from the defaults, and under a fold the rest."""
        keys, defaults = sections.flatten(self.to_dict()), sections.flatten(type(self)().to_dict())
        changed = [key for key, value in keys.items() if defaults.get(key, ...) != value]

        def table(names: list[str]) -> str:
            return Table(("key", "value"), [(key, sections.spell(keys[key])) for key in names])._repr_html_()

        rest = [key for key in keys if key not in changed]
        fold = f"<details><summary>{len(rest)} keys at their defaults</summary>{table(rest)}</details>"
        return table(changed) + fold


def stored_form(asked: Config, resolved: Config) -> dict[str, Any]:
    """What config.json holds."""
    given, found = (sections.flatten(config.to_dict()) for config in (asked, resolved))
    derived = [key for key in DERIVED if given.get(key) != found.get(key)]
    return {"format": FORMAT, **resolved.to_dict(), "derived": derived}


def load_config(path: str | Path) -> Config:
    """The config in a run's config.json, with what was derived left open again."""
    tree = read_record(Path(path), {"derived": CONFIG["derived"]})
    derived = tree.pop("derived", None) or []
    for key in DERIVED:
        if key in derived:
            sections.assign(tree, key, None)
    return sections.from_tree(Config, tree)


def parse_overrides(arguments: list[str]) -> dict[str, str]:
    """`key=value` arguments as a dictionary for `Config.override`."""
    for argument in arguments:
        if "=" not in argument:
            raise InputError(f"{argument!r} is not of the form key=value. Data is given with --data PATH.")
    return dict(argument.split("=", 1) for argument in arguments)
