"""The kinds of field that a config.json has. Each is read into the layers' facts, and written from them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from treadle.errors import InputError
from treadle.keys import RUNNING, field_types, marked, members
from treadle.limits import Size
from treadle.research.config import sections
from treadle.research.model.config import ModelConfig
from treadle.research.model.options import ModelOptions
from treadle.research.model.parts import Router

Facts = dict[str, Any]
"""One layer's options by dotted key. The width of its MLP is `expert_width` if it has experts."""

_IDLE = (*marked(ModelConfig, RUNNING), "multi_token", "vision")  # The logits of text do not depend on these.
_OF_ROPE = ("rope_theta", "rope_scaling", "rope_linear", "yarn", "longrope")
_OF_ATTENTION = ("head_width", "window", "score_scale", "score_cap", "sinks", "attention_gate", "rope_share")
_OF_MIXER = {
    "attention": {*_OF_ROPE, *_OF_ATTENTION, "heads", "kv_heads", "qk_norm"},
    "latent": {*_OF_ROPE, *_OF_ATTENTION, "heads", "latent"},
    "delta": {"delta"},
}
_OF_EXPERTS = {"expert_width", "top_k", "normalize_gates", "router", "shared"}


def facts_of(layer: ModelOptions) -> Facts:
    """What decides a layer's share of the logits, spelled so that equal layers have equal facts."""
    facts = {field.name: getattr(layer, field.name) for field in fields(layer) if field.name not in _IDLE}
    router, shared, clamp = layer.router or Router(), layer.shared, layer.clamp
    facts |= {
        "kv_heads": layer.key_heads,
        "head_width": layer.head_size,
        "mlp_width": layer.mlp_size,
        "expert_width": layer.mlp_size,
        "normalize_gates": layer.gates_sum_to_one,
        "score_scale": layer.score_scale or layer.key_size**-0.5,
        "yarn": layer.yarn and replace(layer.yarn, gain=layer.yarn.magnitude),
        "longrope": layer.longrope and replace(layer.longrope, by_text=True),
        "latent": asdict(layer.latent_sizes),
        "delta": asdict(layer.delta_sizes),
        "router": asdict(router) | ({"balance_rate": 0.0} if router.score == "sigmoid" else {}),
        "shared": {"width": shared.width or layer.mlp_size, "gate": shared.gate} if shared else {"width": 0},
        "clamp": {"limit": clamp and clamp.limit} | ({"slope": clamp.slope} if clamp else {}),
    }
    if layer.mixer == "delta":
        facts["bias"] = "mlp" if layer.bias in ("mlp", "all") else "none"
    unused = [] if layer.rope_size else list(_OF_ROPE)
    if layer.learned_positions:
        unused.append("rope_share")
    return _in_use({key: value for key, value in sections.flatten(facts).items() if key not in unused})


def model_of(layers: list[Facts]) -> ModelConfig:
    """The model of these layers, with the prefix and pattern that store them in the fewest groups."""
    options = [_options(layer) for layer in layers]
    start, period = _repetition([options.index(option) for option in options])
    listed = options[: start + period]
    base = {key: value for changes in listed for key, value in changes.items()}
    entries = [{key: value for key, value in changes.items() if value != base[key]} for changes in listed]
    lists = {"prefix": entries[:start], "pattern": entries[start:] if period > 1 else []}
    model = sections.from_tree(ModelConfig, base | lists, "model")
    model.check_stack()
    return model


def _in_use(facts: Facts) -> Facts:
    unused = set().union(*_OF_MIXER.values()) - _OF_MIXER[facts.get("mixer", "attention")]
    unused |= {"mlp_width"} if facts.get("experts") else _OF_EXPERTS
    return {key: value for key, value in facts.items() if key.partition(".")[0] not in unused}


def _options(facts: Facts) -> dict[str, Any]:
    """As a user would write them: nested, and without what goes without saying."""
    options: dict[str, Any] = {}
    for key, value in _in_use(facts).items():
        section, _, name = key.rpartition(".")
        (options.setdefault(section, {}) if section else options)[name] = value
    options.pop("local", None)
    if options.get("experts"):
        options["mlp_width"] = options.pop("expert_width")
        if options["normalize_gates"] == (options["top_k"] > 1):
            options["normalize_gates"] = None
        if not options.get("shared", {}).get("width"):
            options["shared"] = None
    return options


def _repetition(kinds: list[int]) -> tuple[int, int]:
    """The lengths of the prefix and of the pattern."""
    count, options = len(kinds), []
    for period in range(1, count + 1):
        start = next((at + 1 for at in reversed(range(count - period)) if kinds[at] != kinds[at + period]), 0)
        options.append((start + period + (count - start) % period, start, period))
        if period > min(options)[0]:
            break
    return min(options)[1:]


Settings = dict[str, Any]  # The content of a config.json.
FULL, LOCAL, LINEAR = "full_attention", "sliding_attention", "linear_attention"


class Trait(ABC):
    """`write` says as much as the family can. Export reads that back, and so finds what it cannot."""

    @property
    @abstractmethod
    def known(self) -> tuple[str, ...]:
        """The fields that it reads."""

    @abstractmethod
    def read(self, settings: Settings, layers: list[Facts]) -> None: ...

    @abstractmethod
    def write(self, layers: list[Facts], settings: Settings) -> None: ...


@dataclass(frozen=True)
class Field(Trait):
    """One of their fields for one of our keys, the same in every layer."""

    ours: str
    theirs: str
    default: Any
    """What transformers assumes when it is absent."""
    alias: str = ""
    kind: Any = None
    """Its type, if that is not our key's."""
    inward: Callable[[Any, Facts], Any] = lambda value, _: value
    outward: Callable[[Any, Facts], Any] = lambda value, _: value

    @property
    def known(self) -> tuple[str, ...]:
        return self.theirs, self.alias

    def value(self, settings: Settings) -> Any:
        given = settings.get(self.theirs, settings.get(self.alias, self.default))
        return sections.from_tree(self.kind or _type_of(self.ours), given, self.theirs)

    def read(self, settings: Settings, layers: list[Facts]) -> None:
        value = self.value(settings)
        for layer in layers:
            layer[self.ours] = self.inward(value, layer)

    def write(self, layers: list[Facts], settings: Settings) -> None:
        having = (
            layer for layer in layers if self.ours in layer and (self.ours != "experts" or layer["experts"])
        )
        settings[self.theirs] = next(
            (self.outward(layer[self.ours], layer) for layer in having), self.default
        )


@dataclass(frozen=True)
class Activation(Trait):
    theirs: str
    names: Mapping[str, str]
    """Ours by theirs. The first is the default."""

    @property
    def known(self) -> tuple[str, ...]:
        return (self.theirs,)

    def read(self, settings: Settings, layers: list[Facts]) -> None:
        if (name := settings.get(self.theirs, next(iter(self.names)))) not in self.names:
            raise unimplemented(self.theirs, name)
        for layer in layers:
            layer["activation"] = self.names[name]

    def write(self, layers: list[Facts], settings: Settings) -> None:
        settings[self.theirs] = max(self.names, key=lambda name: self.names[name] == layers[0]["activation"])


@dataclass(frozen=True)
class Biases(Trait):
    attention: str = "attention_bias"
    default: bool = False
    mlp: str | bool = False
    """The field for the MLP's, or whether it always has them."""
    alone: str = "attention"
    """Our `bias` for attention's alone."""

    @property
    def known(self) -> tuple[str, ...]:
        return self.attention, str(self.mlp)

    def read(self, settings: Settings, layers: list[Facts]) -> None:
        mlp = settings.get(self.mlp) if isinstance(self.mlp, str) else self.mlp
        kinds = (self.alone, "all") if settings.get(self.attention, self.default) else ("none", "mlp")
        for layer in layers:
            layer["bias"] = kinds[bool(mlp)]

    def write(self, layers: list[Facts], settings: Settings) -> None:
        settings[self.attention] = any(layer["bias"] in (self.alone, "all") for layer in layers)
        if isinstance(self.mlp, str):
            settings[self.mlp] = layers[0]["bias"] in ("mlp", "all")


@dataclass(frozen=True)
class Windows(Trait):
    """`sliding_window`, and the layers that have it."""

    size: int | None
    local: Callable[[Settings, int], Any] | None = None
    """Whether a layer has it, unless `layer_types` says. Without this, all layers are alike."""
    switched: bool = False
    """It is off without `use_sliding_window`."""

    @property
    def known(self) -> tuple[str, ...]:
        return (
            "sliding_window",
            "sliding_window_pattern",
            "sliding_window_size",
            *(["layer_types"] if self.local else []),
        )

    def read(self, settings: Settings, layers: list[Facts]) -> None:
        on = settings.get("use_sliding_window") or not self.switched
        size = Field("window", "sliding_window", self.size).value(settings) if on else None
        usual = [LOCAL if not self.local or self.local(settings, at) else FULL for at in range(len(layers))]
        kinds = each_layer(settings, "layer_types", usual, (FULL, LOCAL))
        for layer, kind in zip(layers, kinds, strict=True):
            layer |= {"window": size if kind == LOCAL else None, "local": kind == LOCAL}

    def write(self, layers: list[Facts], settings: Settings) -> None:
        size = next(filter(None, (layer.get("window") for layer in layers)), None)
        # Some families build a local mask whether or not a layer uses it.
        settings["sliding_window"] = size or (self.size if self.local else None)
        settings["use_sliding_window"] = bool(size)
        if self.local:
            settings["layer_types"] = [LOCAL if layer.get("window") else FULL for layer in layers]
        if self.local and self.switched:  # For readers that know no layer_types.
            settings["max_window_layers"] = [*settings["layer_types"], LOCAL].index(LOCAL)


@dataclass(frozen=True)
class ByLayer(Trait):
    """Sets one of our keys in some layers."""

    ours: str
    value: Any
    theirs: tuple[str, ...]
    chosen: Callable[[Settings, int], list[bool]]
    """Which, of so many layers."""
    spelled: Callable[[list[bool]], Settings]
    otherwise: Any = None
    """For the other layers, unless an earlier trait has set it."""

    @property
    def known(self) -> tuple[str, ...]:
        return self.theirs

    def read(self, settings: Settings, layers: list[Facts]) -> None:
        for layer, chosen in zip(layers, self.chosen(settings, len(layers)), strict=True):
            layer[self.ours] = self.value if chosen else layer.get(self.ours, self.otherwise)

    def write(self, layers: list[Facts], settings: Settings) -> None:
        settings |= self.spelled([layer.get(self.ours) == self.value for layer in layers])


def each_layer(settings: Settings, key: str, usual: list[Any], allowed: tuple[Any, ...]) -> list[Any]:
    """A field that lists something for each layer."""
    values = settings.get(key) or usual
    if len(values) < len(usual):
        raise InputError(f"{key} lists {len(values)} layers of {len(usual)}. Restore it.")
    if wrong := [value for value in values if value not in allowed]:
        raise unimplemented(key, wrong[0])
    return values[: len(usual)]


def every(settings: Settings, key: str, default: int, layer: int) -> bool:
    """Whether a layer is the last of each so many."""
    return (layer + 1) % sections.from_tree(Size, settings.get(key, default), key) == 0


def unimplemented(key: str, value: Any) -> InputError:
    return InputError(
        f"{key} is {str(value)[:100]}, which changes the arithmetic in a way that Treadle does not "
        "implement. Use another model."
    )


def _type_of(key: str) -> Any:
    section, _, name = key.replace("expert_width", "mlp_width").partition(".")
    kind = field_types(ModelConfig)[section]
    return field_types(members(kind)[0][0])[name] if name else kind
