"""Between a ModelConfig and a list of its layers' facts, which is what the families read and write."""

from dataclasses import asdict, fields, replace
from typing import Any

from treadle.keys import RUNNING, marked
from treadle.research import sections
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
    facts = {each.name: getattr(layer, each.name) for each in fields(layer) if each.name not in _IDLE}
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
    unused = _OF_ROPE * (not layer.rope_size) + ("rope_share",) * bool(layer.learned_positions)
    return _in_use({key: value for key, value in sections.flatten(facts).items() if key not in unused})


def model_of(layers: list[Facts]) -> ModelConfig:
    """The model of these layers, with the prefix and pattern that store them in the fewest groups."""
    options = [_options(each) for each in layers]
    start, period = _repetition([options.index(each) for each in options])
    listed = options[: start + period]
    base = {key: value for each in listed for key, value in each.items()}
    entries = [{key: value for key, value in each.items() if value != base[key]} for each in listed]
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
    count, found = len(kinds), []
    for period in range(1, count + 1):
        start = next((at + 1 for at in reversed(range(count - period)) if kinds[at] != kinds[at + period]), 0)
        found.append((start + period + (count - start) % period, start, period))
        if period > min(found)[0]:
            break
    return min(found)[1:]
