"""AdamW, Muon and the learning rate over time, which the host computes so that the step need not."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from treadle.errors import InputError

if TYPE_CHECKING:
    import optax

    from treadle.research.model.weights import Weight


Decay = Annotated[float, Field(ge=0, lt=1)]
HIDDEN = ("matrix", "router")


@dataclass(frozen=True)
class WeightGroup:
    """Weights with a rate or a decay of their own."""

    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)  # For groups given as JSON.

    match: tuple[str, ...] = ()
    """Patterns of weight names, as in `freeze`. By default, the group's name is the pattern."""
    lr_scale: NonNegativeFloat = 1.0
    """Multiplies the scheduled learning rate."""
    weight_decay: NonNegativeFloat | None = None
    """Replaces `optim.weight_decay`, and applies to the group's biases and norms too."""


@dataclass(frozen=True)
class OptimConfig:
    """When `build` is called, `lr` is the scheduled rate, and the float fields are traced values."""

    name: Literal["adamw", "muon"] = "adamw"
    """Muon updates the hidden matrices, scaled to AdamW's size, and leaves the other weights to AdamW."""
    lr: NonNegativeFloat = 1e-3
    """The peak learning rate."""
    weight_decay: NonNegativeFloat = 0.1
    """Decoupled and multiplied by the learning rate, as in PyTorch. Biases and norms are spared."""
    beta1: Decay = 0.9
    """Adam's first-moment decay, and Muon's momentum."""
    beta2: Decay = 0.95
    """Adam's second-moment decay."""
    eps: PositiveFloat = 1e-8
    """Added to the root of Adam's second moment."""
    mup_width: PositiveInt | None = None
    """muP: the model width at which `lr` was tuned. Other widths scale their matrices' updates to match."""
    groups: dict[str, WeightGroup] | None = None
    """Named groups of weights with their own rate or decay, such as `optim.groups.embed.lr_scale=0.1`."""
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The decay of a moving average of the weights, such as 0.999. It is what is evaluated and loaded."""

    def build(self, weights: dict[str, Weight]) -> optax.GradientTransformation:
        import optax

        from treadle.research.training.muon import scale_by_muon

        by_muon = HIDDEN if self.name == "muon" else ()
        labels = {name: "muon" if weight.role in by_muon else "adam" for name, weight in weights.items()}
        directions = {
            "adam": optax.scale_by_adam(self.beta1, self.beta2, self.eps),
            "muon": scale_by_muon(self.beta1, weights),
        }
        scales = {name: self._mup_scale(weights, name, label) for name, label in labels.items()}
        groups = {name: (self.groups or {})[group] for name, group in members(self, weights).items()}
        decays = {name: self.weight_decay for name, weight in weights.items() if weight.matrix}
        decays |= {
            name: group.weight_decay for name, group in groups.items() if group.weight_decay is not None
        }

        def change(name: str, direction: Any, weight: Any) -> Any:
            direction = direction * scales[name]
            if name in decays:
                direction += decays[name] * weight
            return -(self.lr * groups[name].lr_scale if name in groups else self.lr) * direction

        def changes(optim: Any, before: Any) -> Any:
            return {name: change(name, x, before[name]) for name, x in optim.items()}

        return optax.chain(optax.partition(directions, labels), optax.stateless(changes))

    def _mup_scale(self, weights: dict[str, Weight], name: str, label: str) -> float:
        """Keeps the spectral norm of a matrix's update the same at any width. Tables need nothing."""
        width = mup_width_of(weights, name)
        ratio = self.mup_width / width if self.mup_width and width else 1.0
        return ratio**0.5 if label == "muon" else ratio


def members(optim: Any, weights: Mapping[str, Weight]) -> dict[str, str]:
    """The name of each grouped weight's group. No weight is in two, so their order means nothing."""
    from treadle.research.model.weights import matching

    families = {name: weight.family for name, weight in weights.items()}
    members: dict[str, str] = {}
    for group, options in _groups(optim).items():
        key = f"optim.groups.{group}"
        picked = matching(options.match or [group], families, f"{key} (frozen weights aside)")
        if not picked:
            raise InputError(f"{key}.match takes out all that it picks. Leave it some weight, or drop it.")
        for name in sorted(picked):
            if members.setdefault(name, group) != group:
                raise InputError(
                    f"{name} is in both optim.groups.{members[name]} and {key}. Take it out of one: "
                    f'add "!{families[name]}" to that group\'s match.'
                )
    return members


def floats_of(optim: Any) -> dict[str, Any]:
    """Any optimizer's `lr` and float fields, and those of its groups, by dotted key."""
    sections = {"": optim} | {f"groups.{name}.": group for name, group in _groups(optim).items()}
    return {
        prefix + key: value
        for prefix, section in sections.items()
        for key, value in vars(section).items()
        if type(value) is float or key == "lr"
    }


def with_floats(optim: Any, values: Mapping[str, Any]) -> Any:
    """`optim` with other values for some keys of `floats_of`."""

    def changed(section: Any, prefix: str) -> Any:
        return replace(
            section, **{key: values[prefix + key] for key in vars(section) if prefix + key in values}
        )

    groups = {name: changed(group, f"groups.{name}.") for name, group in _groups(optim).items()}
    return changed(replace(optim, groups=groups) if groups else optim, "")


def _groups(optim: Any) -> dict[str, WeightGroup]:
    """A field of that name in the user's own class is the user's own business."""
    groups = optim.groups if isinstance(optim, OptimConfig) and isinstance(optim.groups, dict) else {}
    return {name: group for name, group in groups.items() if isinstance(group, WeightGroup)}


def mup_width_of(weights: dict[str, Weight], name: str) -> int | None:
    """The width that muP scales a weight by: its "embed" axis or, if its role is known, the model's."""
    weight = weights[name]
    if not weight.matrix or weight.role == "table":
        return None
    for candidate in (weight, *(weights.values() if weight.declared or weight.of_flax else ())):
        if "embed" in candidate.axes:
            return candidate.shape[candidate.axes.index("embed")]
    tables = (other for other in weights.values() if other.of_flax and other.role == "table")
    return next((table.shape[-1] for table in tables if weight.declared or weight.of_flax), None)


def is_ours(optim: Any) -> bool:
    return type(optim).build is OptimConfig.build


Fraction = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class ScheduleConfig:
    """A linear warm-up, and then a decay."""

    kind: Literal["cosine", "wsd", "linear", "sqrt", "inverse_sqrt", "constant"] = "cosine"
    """The [shape after the warm-up](../guides/branches.md#schedules)."""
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
