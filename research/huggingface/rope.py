"""RoPE's fields. transformers 4 writes rope_scaling and rope_theta, and 5 puts both in rope_parameters."""

import math
from dataclasses import dataclass, field
from typing import Any

from treadle.errors import InputError
from treadle.research.huggingface.traits import FULL, LOCAL, Facts, Settings, Trait, unimplemented
from treadle.research.model.parts import yarn_gain

CONTEXT, ORIGINAL = "max_position_embeddings", "original_max_position_embeddings"
SHARE = "partial_rotary_factor"
# By rope_type: our key, and their field for each of its own.
_KINDS: dict[str, tuple[str, dict[str, str]]] = {
    "llama3": (
        "rope_scaling",
        {
            "factor": "factor",
            "low": "low_freq_factor",
            "high": "high_freq_factor",
            "original_length": ORIGINAL,
        },
    ),
    "linear": ("rope_linear", {"factor": "factor"}),
    "yarn": (
        "yarn",
        {
            "factor": "factor",
            "low": "beta_slow",
            "high": "beta_fast",
            "truncate": "truncate",
            "gain": "attention_factor",
            "original_length": ORIGINAL,
        },
    ),
    "longrope": (
        "longrope",
        {
            "short": "short_factor",
            "long": "long_factor",
            "gain": "attention_factor",
            "original_length": ORIGINAL,
        },
    ),
}
_IDLE = ("mrope_section", "mrope_interleaved", "finetuned")  # Without images, these change nothing.


@dataclass(frozen=True)
class Rope(Trait):
    theta: float = 10_000.0
    theta_field: str = "rope_theta"
    share: float | None = None
    """The default share of a head, in a family that can turn less than all of it."""
    share_field: str = SHARE
    local: tuple[str, float] | None = None
    """The field and default for the base of local layers, where they have a RoPE of their own."""
    kinds: dict[str, str] = field(default_factory=lambda: {kind: kind for kind in _KINDS})
    """What each rope_type means in the family."""
    assumed: dict[str, Any] = field(default_factory=dict)
    """The scaling where none is given."""
    original: int | None = None
    """The default, in a family that always has the original length beside the other fields."""
    scales_scores: bool = False
    """YaRN's `mscale_all_dim` scales the whole score."""

    @property
    def known(self) -> tuple[str, ...]:
        optional = ([self.share_field, SHARE] if self.share else []) + [*(self.local or ())[:1]]
        return (
            self.theta_field,
            "rope_theta",
            "rope_scaling",
            "rope_parameters",
            ORIGINAL,
            *map(str, optional),
        )

    def read(self, settings: Settings, layers: list[Facts]) -> None:
        key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
        rope, theta = settings.get(key) or self.assumed, settings.get(self.theta_field, self.theta)
        if self.local:
            nested = settings.get("rope_parameters") or {}
            if nested.keys() - {FULL, LOCAL}:
                raise InputError(f"rope_parameters must hold {FULL} and {LOCAL}. Restore it.")
            rope = (nested.get(FULL) or {}) | (settings.get("rope_scaling") or {})
            local = self._facts(
                "rope_parameters", nested.get(LOCAL) or {}, settings.get(*self.local), settings
            )
        facts = self._facts(key, rope, theta, settings)
        for layer in layers:
            layer |= local if self.local and layer["local"] else facts
            if self.scales_scores and facts["yarn"] and rope.get("mscale_all_dim"):
                gain = yarn_gain(facts["yarn"]["factor"], rope["mscale_all_dim"])
                layer["score_scale"] = _plain_scale(layer) * gain**2

    def write(self, layers: list[Facts], settings: Settings) -> None:
        turned = [layer for layer in layers if "rope_theta" in layer] or [{"rope_theta": self.theta}]
        ordered = sorted(turned, key=lambda layer: bool(layer.get("window")))  # A global layer first.
        scaling = self._scaling(ordered[0], settings[CONTEXT])
        settings[self.theta_field] = ordered[0]["rope_theta"]
        if scaling or self.assumed:
            settings["rope_scaling"] = scaling or {"rope_type": "default"}
        if self.share:
            settings[self.share_field] = ordered[0].get("rope_share", self.share)
        if self.original:
            settings[ORIGINAL] = scaling.get(ORIGINAL, settings[CONTEXT])
        if self.local:
            settings.setdefault(self.local[0], ordered[-1]["rope_theta"])
            settings["rope_parameters"] = {
                kind: {"rope_type": "default", "rope_theta": layer["rope_theta"]}
                | self._scaling(layer, settings[CONTEXT])
                for kind, layer in ((FULL, ordered[0]), (LOCAL, ordered[-1]))
            }

    def _facts(self, key: str, given: Settings, theta: float, settings: Settings) -> Facts:
        rope = {name: value for name, value in given.items() if value is not None and name not in _IDLE}
        named = rope.pop("rope_type", rope.pop("type", "default"))
        facts: Facts = {ours: None for ours, _ in _KINDS.values()} | {
            "rope_theta": rope.pop("rope_theta", theta)
        }
        if self.share:
            facts["rope_share"] = rope.pop(SHARE, settings.get(self.share_field, self.share))
        if named != "default":
            if named not in self.kinds:
                raise unimplemented(f"{key}.rope_type", named)
            ours, names = _KINDS[kind := self.kinds[named]]
            own = rope.pop(ORIGINAL, settings[CONTEXT])
            rope[ORIGINAL] = settings.get(ORIGINAL, self.original) or own
            _fill_in(kind, rope, settings[CONTEXT])
            if self.local and rope.get("truncate") is False:
                raise InputError(
                    f"{key} sets truncate to false, which transformers does not read where each kind of "
                    "layer has its own RoPE. Remove it to get what transformers computes."
                )
            if missing := [theirs for theirs in names.values() if theirs not in rope]:
                raise InputError(f"{key} lacks {missing[0]}. Restore it.")
            section = {name: rope.pop(theirs) for name, theirs in names.items()}
            facts[ours] = section["factor"] if kind == "linear" else section
        for name, value in rope.items():
            if name != ORIGINAL and (name, value) != (SHARE, 1):
                raise unimplemented(f"{key}.{name}", value)
        return facts

    def _scaling(self, layer: Facts, context: int) -> Settings:
        for kind, (ours, names) in _KINDS.items():
            if not (section := layer.get(ours)) or self.kinds.get(kind) != kind:
                continue
            rope = {"rope_type": kind} | {
                theirs: getattr(section, name, section) for name, theirs in names.items()
            }
            if kind == "longrope":
                rope["factor"] = max(1.0, context / section.original_length)
            if kind == "yarn" and self.local:
                del rope["truncate"]
            if kind == "yarn" and self.scales_scores and "latent.rank" in layer and section.factor > 1:
                gain, unit = (
                    (layer["score_scale"] / _plain_scale(layer)) ** 0.5,
                    yarn_gain(section.factor) - 1,
                )
                weights = {"mscale_all_dim": gain - 1, "mscale": section.gain * gain - 1}
                rope |= {name: round(value / unit, 12) for name, value in weights.items()}
            return rope
        return {}


def _fill_in(kind: str, rope: Settings, context: int) -> None:
    """What transformers works out where a field is absent."""
    original = rope[ORIGINAL]
    if kind == "yarn":
        factor: Any = rope.setdefault("factor", context / original)
        above, below = rope.pop("mscale", 0), rope.pop("mscale_all_dim", 0)
        gain = yarn_gain(factor, above) / yarn_gain(factor, below) if above and below else None
        rope |= {"beta_slow": 1, "beta_fast": 32, "truncate": True, "attention_factor": gain} | rope
    if kind == "longrope":
        factor = max(1, rope.pop("factor", context / original))
        rope.setdefault("attention_factor", math.sqrt(1 + math.log(factor, original)))


def _plain_scale(layer: Facts) -> float:
    return (layer["head_width"] + layer["latent.rope_width"]) ** -0.5
