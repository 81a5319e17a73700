"""The config of a whole run."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from treadle.data.config import DataConfig
from treadle.errors import InputError
from treadle.keys import FREE, INFERENCE
from treadle.limits import Count, Size
from treadle.migrations import upgraded
from treadle.parallel.cluster.config import ClusterConfig
from treadle.parallel.mesh import MeshConfig
from treadle.research.config import sections, user_code
from treadle.research.config.declared import DeclaredModel, DeclaredObjective, DeclaredOptimizer
from treadle.research.config.records import CONFIG, FORMAT, read_record
from treadle.research.display.table import DisplayTable
from treadle.research.inference.config import SamplesConfig
from treadle.research.model.config import ModelConfig
from treadle.research.model.lora.config import LoraConfig
from treadle.research.model.options import masks_of
from treadle.research.objectives.config import BuiltIn, LossConfig
from treadle.research.runs.config import CheckpointConfig
from treadle.research.training.diloco.config import DilocoConfig
from treadle.research.training.optimizer import OptimConfig, ScheduleConfig
from treadle.storage import Location, locate

# Derived from the devices at hand, or by `--extend`, unless they are set. config.json lists those that were.
DERIVED = ("microbatches", "mesh.data", "schedule.warmup_steps")
RATE = "optim.lr"
MOST_TOKENS = 2**31 - 1
"""In a batch. The step counts them in 32 bits."""
SURGERY, TOKENIZER = "surgery", "data.tokenizer"

if TYPE_CHECKING:  # `resolve` turns a ramp into a history, so the code after it sees one length.
    Length = int
else:
    Length = Size | dict[NonNegativeInt, Size]


@dataclass(frozen=True)
class EvalConfig:
    """The last step is always evaluated, on all of the validation data."""

    every: NonNegativeInt = 1000
    """Also evaluate after each multiple of this many steps; 0 for never."""
    batches: Size | None = None
    """A limit on the batches of those earlier evaluations."""
    tasks: tuple[str, ...] = ()
    """Benchmarks to score too: lm-evaluation-harness's names or YAML files, or `.jsonl` files of choices."""
    tasks_every: NonNegativeInt | None = None
    """Score them after each multiple of this many steps; 0 for only the last. By default, `eval.every`."""
    shots: Annotated[int, Field(ge=0, le=2**14)] | None = None
    """Solved examples before each of a task's items. By default, the task's own number."""
    limit: Size | None = None
    """Score only so many of each task's first items."""
    chat: bool = False
    """Pose the tasks in the chat template."""
    delimiter: str | None = None
    """What goes before each choice in a file of choices. By default nothing, but joined words are refused."""
    reasoning_end: Annotated[str, Field(min_length=1)] | None = None
    """In a task's replies, skip what comes up to this, such as `</think>`."""
    max_tokens: Size | None = None
    """The longest such reply. By default, the task's own limit."""


@dataclass(frozen=True)
class RewindConfig:
    """At a spike, go back to the checkpoint before it, and skip the batch that caused it."""

    times: Count = 3
    """The most rewinds in the whole run. Setting any key of `rewind` turns the policy on."""
    margin: PositiveFloat = 1.0
    """A spike is a step that is not finite, or whose loss is this far above the recent average."""
    before: Annotated[int, Field(ge=0, le=2**14)] = 0
    """Also skip this many batches before the spike's."""
    after: Annotated[int, Field(ge=0, le=2**14)] = 0
    """Also skip this many batches after the spike's."""
    settle: Annotated[int, Field(ge=0, le=2**14)] = 10
    """For this many steps after a planned change, as of the mixture or the rate, a rise is no spike."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """Everything about a run. `model`, `optim` and `loss` may be dataclasses of your own with `build`."""

    steps: Annotated[int, Field(gt=0, lt=2**31)] = 1000
    """Updates in the whole run."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Fixes the initial weights, the sample order and dropout."""
    batch_size: Annotated[Size | dict[NonNegativeInt, Size], INFERENCE] = 16
    """Sequences in the global batch. `{"0": 256, "5000": 512}` is 512 after 5,000 steps."""
    seq_len: Annotated[Length, INFERENCE] = 64
    """Tokens in a sequence. `{"0": 2048, "9000": 8192}` is 8,192 after 9,000 steps."""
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
    """The keys chosen for that model, and not by the recipe. `override` lists those set with it or later."""
    init_replays: bool = False
    """On the data and seed of the run in `init_from`, take its batches again, and not those after them."""
    encoder_from: str | None = None
    """A SigLIP or SmolVLM, whose [encoder](../guides/vision.md) is added to the model of `init_from`."""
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
    skip_batches: dict[PositiveInt, Size] | None = None
    """Batches to pass over, by step. With `{"14": 2}`, step 14 gets the batch that step 16 would have."""
    history: dict[PositiveInt, dict[str, Any]] | None = None
    """Keys' earlier values, by the last step that used them. [A branch](../guides/branches.md) writes it."""
    surgery: Any = None
    """For a branch: your own [way to make its weights](../guides/growth.md#surgery) from the trunk's."""
    rewinds: tuple[tuple[PositiveInt, Size], ...] = ()
    """The step and the number of batches of each skip that the `rewind` policy has made."""
    rewind: RewindConfig | None = None
    """A policy that steps over spikes. It is off by default."""
    model: Annotated[ModelConfig, INFERENCE] = ModelConfig()
    lora: LoraConfig | None = None
    """Set any of its keys to freeze the model and train [low-rank adapters](../guides/lora.md)."""
    optim: OptimConfig = OptimConfig()
    optimizer_view: Literal["layers", "stored"] = "layers"
    """With `stored`, an optimizer of your own gets whole stacks of layers, and Flax's layers no roles."""
    own_mup_width: PositiveInt | None = None
    """`optim.mup_width`, for an optimizer of your own that is like Adam and has no such field."""
    schedule: ScheduleConfig = ScheduleConfig()
    diloco: DilocoConfig | None = None
    """Set `diloco.workers` to train [workers that meet once a round](../guides/diloco.md)."""
    loss: LossConfig = LossConfig()
    objective: Any | BuiltIn = None
    """What is minimized: one that `objective.name` chooses, or [your own](../guides/objectives.md)."""
    data: DataConfig = DataConfig()
    mesh: Annotated[MeshConfig, FREE, INFERENCE] = MeshConfig()
    eval: Annotated[EvalConfig, FREE] = EvalConfig()
    samples: Annotated[SamplesConfig | None, FREE] = None
    """Set any of its keys to log text that the model writes as it trains."""
    checkpoint: Annotated[CheckpointConfig, FREE] = CheckpointConfig()
    cluster: Annotated[ClusterConfig, FREE, INFERENCE] = ClusterConfig()

    def override(self, changes: Mapping[str, Any]) -> Config:
        """A validated copy with dotted keys changed: `config.override({"optim.lr": 3e-3})`."""
        changes = {key: None if key in DERIVED and str(x) == "auto" else x for key, x in changes.items()}
        tree = sections.to_tree(self)
        sections.assign_all(tree, changes)
        given = sections.flatten(sections.to_tree(changes))
        if tree["init_from"]:
            keys = [
                re.sub(r"\.\d+(\..*)?$", "", key) for key in sections.flatten(changes)
            ]  # A list is overruled whole.
            named = {key for key in keys if key.split(".")[0] == "model" or key == "data.tokenizer"}
            named |= {RATE} & given.keys()
            tree["init_overrides"] = sorted({*tree["init_overrides"], *named})
        config = sections.from_tree(Config, tree)
        user_code.allow(DeclaredObjective(config.objective).functions(), given)
        return config

    def to_dict(self) -> dict[str, Any]:
        """Nested dictionaries of JSON values."""
        return sections.to_json(sections.to_tree(self))

    @property
    def wrapper(self) -> LoraConfig | None:
        """The section that wraps the model in another, if one does."""
        return self.lora

    def own_parts(self) -> dict[str, Any]:
        """The sections that have a class of the user's, by dotted key. Those of `history` are in `eras`."""
        parts = {}
        for key in sections.own_classes(sections.to_tree(replace(self, history=None), Config), ""):
            part: Any = self
            for name in key.split(".")[1:]:
                if isinstance(part, list | tuple):
                    part = part[int(name)]
                elif isinstance(part, Mapping):
                    part = next(item for entry, item in part.items() if str(entry) == name)
                else:
                    part = getattr(part, name)
            parts[key[1:]] = part
        return parts

    def check_can_begin(self) -> None:
        """Refuses what only a run that has begun may go on with."""
        if self.lora and not self.init_from:
            raise InputError("lora would freeze a model that is untrained. Name a trained one in init_from.")
        if self.at(0).surgery:
            raise InputError(
                "surgery needs trained weights to work on. Give it to `treadle branch`, or name its step in "
                'history, as in {"500": {"surgery": null}}. To train without it, set surgery=none.'
            )
        if self.objective is None and not DeclaredModel(self.model).takes_tokens:
            raise InputError(
                "model must have a field `vocab_size` to predict the next token. For one that takes no "
                "tokens, give an objective of your own."
            )
        if "full" in masks_of(self.model) and isinstance(self.objective, BuiltIn | None):
            raise InputError(
                "With model.mask=full, a token would see the one that it predicts. Give an objective of your "
                "own, or set model.mask=prefix."
            )

    @cached_property
    def eras(self) -> dict[int, Config]:
        """Each config that `history` stands for, by the steps that are done when it takes over."""
        return eras(self.unramped())

    def unramped(self) -> Config:
        """The same run, with any ramp of `seq_len` written as history."""
        if not isinstance(ramp := self.seq_len, dict):
            return self
        history, first = dict(self.history or {}), max(self.changes_of("seq_len"), default=0)
        for step in (step for step in ramp if first < step < self.steps):
            if ramp[step] != (before := in_force(ramp, step - 1)):
                history[step] = history.get(step, {}) | {"seq_len": before}
        length = in_force(ramp, self.steps - 1)
        return replace(self, seq_len=length, history=dict(sorted(history.items())) or None)

    def changes_of(self, key: str) -> list[int]:
        """The steps whose entries in `history` name a dotted key, or a key inside it."""
        entries = sorted((self.history or {}).items())
        return [step for step, entry in entries if any(under(name, key) for name in sections.flatten(entry))]

    @cached_property
    def surgeries(self) -> dict[int, Any]:
        """Each `surgery`, by the steps that are done before it. It runs where `history` names that key."""
        named = {step: self.eras[step].surgery for step in self.changes_of(SURGERY)}
        return {step: surgery for step, surgery in named.items() if surgery}

    @cached_property
    def growths(self) -> list[int]:
        """The steps after which the run has another model or length, or cuts its text otherwise."""
        steps = {*self.surgeries, *self.changes_of(TOKENIZER)}
        for (_, earlier), (step, later) in itertools.pairwise(self.eras.items()):
            if any(
                under(key, *_GROWING) and not under(key, *_CHANGEABLE) for key in _changes(earlier, later)
            ):
                steps.add(step)
        return sorted(steps)

    def until_growth(self, done: int) -> Config:
        """This config as far as its first growth after `done` steps. It has that stretch's newest values."""
        stop = next((step for step in self.growths if step > done), None)
        if stop is None:
            return self
        past = {step: entry for step, entry in (self.unramped().history or {}).items() if step < stop}
        return replace(in_force(self.eras, stop - 1), history=past or None)

    @cached_property
    def phases(self) -> dict[int, Config]:
        """`eras`, cut wherever the batch size ramps, so that each has one."""
        phases = {}
        for (start, era), stop in zip(self.eras.items(), [*list(self.eras)[1:], 2**31], strict=True):
            if not isinstance(ramp := era.batch_size, dict):
                phases[start] = era
                continue
            for step in [start, *sorted(step for step in ramp if start < step < stop)]:
                phases[step] = replace(era, batch_size=in_force(ramp, step))
        return phases

    def at(self, done: int) -> Config:
        """The config of the update that follows `done` others, with no history and no ramp."""
        return in_force(self.phases, done)

    @cached_property
    def batch_sizes(self) -> dict[int, int]:
        """The batch size, from each step at which it changes."""
        sizes: dict[int, Any] = {}
        for step, phase in self.phases.items():
            if not step or phase.batch_size != in_force(sizes, step):
                sizes[step] = phase.batch_size
        return sizes

    @property
    def largest_batch(self) -> int:
        """`batch_size`, or the most that it reaches at the run's last `seq_len`."""
        length = self.at(self.steps - 1).seq_len
        steps = (step for step, phase in self.phases.items() if step < self.steps and phase.seq_len == length)
        return max(in_force(self.batch_sizes, step) for step in steps)

    @property
    def skips(self) -> dict[int, int]:
        """The batches that `skip_batches` and `rewinds` pass over, by the steps that are done by then."""
        skips: Counter[int] = Counter()
        for step, batches in [*(self.skip_batches or {}).items(), *self.rewinds]:
            skips[step - 1] += batches
        return dict(skips)

    def skips_after(self, rows: int) -> dict[int, int]:
        """`skips`, for a run that passes over so many rows before its first step."""
        return dict(Counter(self.skips) + Counter({0: -(-rows // self.batch_sizes[0])}))

    def learning_rate(self, done: int) -> float:
        """Of the update that follows `done` others."""
        phase = self.at(done)
        return phase.optim.lr * phase.schedule.factor(done, phase.steps)

    def tokens(self, steps: int) -> int:
        """The tokens in the first `steps` batches. A pair counts as one row."""
        stops = [*list(self.phases)[1:], steps]
        return sum(
            phase.largest_batch * phase.seq_len * max(0, min(stop, steps) - start)
            for (start, phase), stop in zip(self.phases.items(), stops, strict=True)
        )

    def check(self) -> None:
        for key in ("batch_size", "seq_len"):
            if isinstance(ramp := getattr(self, key), dict) and 0 not in ramp:
                raise InputError(f'{key} gives no size for step 0. Add one, as in {{"0": 256, "5000": 512}}.')
        if isinstance(self.seq_len, dict):
            self.unramped().check()
            return
        if self.surgery is not None and not (
            dataclasses.is_dataclass(type(self.surgery)) and hasattr(self.surgery, "build")
        ):
            raise InputError("surgery must be an instance of a dataclass with `build()`.")
        if not hasattr(self.schedule, "factor"):
            raise InputError("schedule must be a dataclass with `factor(done, steps)`.")
        for key, needed in (("model", None), ("optim", "lr"), ("loss", None)):
            part = getattr(self, key)
            if not hasattr(part, "build") or (needed and not hasattr(part, needed)):
                field_too = f" and a field `{needed}`" if needed else ""
                raise InputError(f"{key} must be a dataclass with `build`{field_too}.")
        if self.objective is not None and not (
            dataclasses.is_dataclass(type(self.objective)) and hasattr(self.objective, "build")
        ):
            raise InputError(
                "objective must be an instance of a dataclass with `build()`. Choose one with "
                "objective.name, or name your own in objective.type."
            )
        if self.objective is not None and self.loss != LossConfig():
            raise InputError(
                "loss belongs to the next-token objective, and objective replaces that. Leave one out."
            )
        if self.encoder_from and not self.init_from:
            raise InputError(
                "encoder_from joins an encoder to a trained language model. Name one in init_from."
            )
        if self.own_mup_width and hasattr(self.optim, "mup_width"):
            raise InputError("This optimizer has a key of its own for muP. Set optim.mup_width instead.")
        model, mup = DeclaredModel(self.model), self.own_mup_width or DeclaredOptimizer(self.optim).mup_width
        if not self.init_from:
            model.check_stack()
        if self.seq_len > (rows := model.learned_positions or self.seq_len):
            raise InputError(f"seq_len={self.seq_len} exceeds model.learned_positions={rows}. Change either.")
        if mup and model.tie_embeddings:
            raise InputError(
                "optim.mup_width needs an output layer of its own. Set model.tie_embeddings=false."
            )
        if mup and model.init_std:
            raise InputError(
                "optim.mup_width needs weights that start at 1/√fan-in. Set model.init_std=none."
            )
        if mup and self.lora:
            raise InputError("optim.mup_width has no rule for lora's adapters. Set optim.mup_width=none.")
        if self.largest_batch * self.seq_len > MOST_TOKENS:
            raise InputError(
                f"batch_size={self.largest_batch} × seq_len={self.seq_len} exceeds the {MOST_TOKENS:,} "
                "tokens that a batch can hold. Lower either."
            )
        if self.profile and self.profile[0] > self.profile[1]:
            raise InputError("profile is the first step and then the last, such as profile=10,12.")

    def _repr_html_(self) -> str:
        """The keys that differ from the defaults, and under a fold the rest."""
        keys, defaults = sections.flatten(self.to_dict()), sections.flatten(type(self)().to_dict())
        changed = [key for key, value in keys.items() if defaults.get(key, ...) != value]

        def table(names: list[str]) -> str:
            return DisplayTable(
                ("key", "value"), [(key, sections.spell(keys[key])) for key in names]
            )._repr_html_()

        rest = [key for key in keys if key not in changed]
        fold = f"<details><summary>{len(rest)} keys at their defaults</summary>{table(rest)}</details>"
        return table(changed) + fold


def with_rate_chosen(config: Config) -> Config:
    """`config`, with its learning rate marked as meant for the model that it starts from."""
    return replace(config, init_overrides=tuple(sorted({*config.init_overrides, RATE})))


def stored_form(asked: Config, resolved: Config) -> dict[str, Any]:
    """What config.json holds."""
    given, resolved_keys = (sections.flatten(config.to_dict()) for config in (asked, resolved))
    derived = [key for key in DERIVED if given.get(key) != resolved_keys.get(key)]
    return {"format": FORMAT, **resolved.to_dict(), "derived": derived}


def load_config(path: str | Location) -> Config:
    """The config in a run's config.json, with what was derived left open again."""
    return unstored(upgraded(read_record(locate(path), {"derived": CONFIG["derived"]})))


def unstored(stored: dict[str, Any]) -> Config:
    tree = copy.deepcopy(stored)
    derived = tree.pop("derived", None) or []
    for key in DERIVED:
        # An extension's warm-up is part of the run's history, without which the config gives another run.
        if key in derived and not (key == "schedule.warmup_steps" and tree.get("history")):
            sections.assign(tree, key, None)
    return sections.from_tree(Config, tree)


def stored_wrapper(stored: dict[str, Any]) -> LoraConfig | None:
    """As `Config.wrapper`, without reading the rest of a stored config."""
    return sections.from_tree(Config, {"lora": stored.get("lora")}).wrapper


def batch_shape(stored: dict[str, Any]) -> Config:
    """Of a stored config, only the keys that count rows and tokens. No class of the user's is imported."""

    def counting(keys: Any) -> Any:
        if not isinstance(keys, dict):
            return keys
        sizes = ("steps", "batch_size", "seq_len", "skip_batches", "rewinds")
        return {key: value for key, value in keys.items() if key.partition(".")[0] in sizes}

    history = {step: counting(entry) for step, entry in (stored.get("history") or {}).items()}
    return sections.from_tree(Config, counting(stored) | {"history": history})


def stored_model(stored: dict[str, Any], step: int | None = None) -> Config:
    """Of a stored config, the keys that describe its checkpoint of `step`, or else its last model."""
    data = {key: stored.get("data", {}).get(key, False) for key in ("pack", "special_tokens")}
    kept = {key: stored[key] for key in ("model", "seq_len", "precision") if key in stored}
    config = sections.from_tree(Config, kept | {"data": data})
    for last, entry in sorted((stored.get("history") or {}).items(), key=lambda item: -int(item[0])):
        if step is not None and step <= int(last):
            config = _assigned(config, {key: x for key, x in entry.items() if under(key, *_GROWING)})
    return config


def parse_overrides(arguments: list[str]) -> dict[str, str]:
    """`key=value` arguments as a dictionary for `Config.override`."""
    for argument in arguments:
        if "=" not in argument:
            raise InputError(f"{argument!r} is not of the form key=value. Data is given with --data PATH.")
    return dict(argument.split("=", 1) for argument in arguments)


T = TypeVar("T")

# A key can change in mid-run if the weights and the optimizer's state keep their shapes and their meaning.
_CHANGEABLE = (
    *("steps", "seed", "batch_size", "skip_batches", "clip_norm", "schedule", "loss", "rewind", "rewinds"),
    *("data.train", "optim.groups", "model.dropout", "model.balance_loss", "model.capacity_factor"),
    *("diloco.every", "diloco.lr", "diloco.momentum", "diloco.precision", "diloco.parts"),
)
_CHANGEABLE_IF_FLOAT = ("optim.*", "objective.*")
# With these, the run grows. A weight keeps its meaning, though there may be more of them.
_GROWABLE = (
    *("vocab_size", "layers", "mlp_width", "learned_positions", "pattern", "prefix"),
    *("experts", "top_k", "normalize_gates", "router", "shared"),
    *("window", "rope_theta", "rope_linear", "rope_scaling", "yarn", "longrope"),
)
_GROWING = ("model", "seq_len")


def under(key: str, *sections: str) -> bool:
    """Whether a dotted key is one of `sections`, or inside one."""
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def can_change(key: str, old: Any, new: Any, *, surgery: bool = False) -> bool:
    """Whether a dotted key can go from one value to the other between two steps, with a `surgery` or not."""
    of_model = ["model"] if surgery else [f"model.{name}" for name in _GROWABLE]
    if under(key, *_CHANGEABLE, *of_model, "seq_len", TOKENIZER, SURGERY):
        return True
    return type(old) is type(new) is float and any(
        fnmatchcase(key, pattern) for pattern in _CHANGEABLE_IF_FLOAT
    )


def in_force(by_step: Mapping[int, T], done: int) -> T:
    """The entry that holds for the update after `done` others."""
    return by_step[max(step for step in by_step if step <= done)]


def eras(config: Any) -> dict[int, Any]:
    """By the steps that are done when it takes over: each config that the run follows, without a history."""
    by_step, now = {}, replace(config, history=None) if config.history else config
    for step, entry in sorted((config.history or {}).items(), reverse=True):
        if step >= now.steps:
            raise InputError(
                f"history has a change after step {step:,}, and steps={now.steps}. Raise steps, or set "
                "history=none to train with the newest values from the start."
            )
        by_step[step], now = now, _before(now, step, entry)
        if now.steps < step:
            raise InputError(f"history.{step} ends the run at steps={now.steps}. Make that {step} or more.")
    return dict(sorted((by_step | {0: now}).items()))


def _before(config: Any, step: int, entry: Mapping[str, Any]) -> Any:
    try:
        earlier = _assigned(config, entry)
    except InputError as error:
        raise InputError(f"In history.{step}: {error}") from None
    if isinstance(earlier.seq_len, dict):
        raise InputError(f"history.{step} cannot hold a ramp of seq_len. Give each length an entry.")
    surgery = bool(config.surgery) and any(under(key, SURGERY) for key in entry)
    for key, (old, new) in _changes(earlier, config).items():
        if under(key, "skip_batches", "rewinds") or not can_change(key, old, new, surgery=surgery):
            unless = " without a surgery there" if under(key, "model") else ""
            raise InputError(
                f"history.{step} cannot hold {key}, which has one value for the whole run{unless}."
            )
    return earlier


def _changes(earlier: Any, later: Any) -> dict[str, tuple[Any, Any]]:
    old, new = (sections.flatten(sections.to_tree(era, Config)) for era in (earlier, later))
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def _assigned(config: Config, values: Mapping[str, Any]) -> Config:
    tree = sections.to_tree(config)
    for key, value in values.items():
        sections.assign(tree, key, value)
    return sections.from_tree(type(config), tree)
