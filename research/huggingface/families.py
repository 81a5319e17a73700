"""Between a Hugging Face config.json and a ModelConfig. A family is a row of the table."""

from dataclasses import dataclass, field, fields
from fnmatch import fnmatch
from typing import Any

from treadle.errors import InputError
from treadle.keys import RUNNING, marked
from treadle.research import sections
from treadle.research.model.config import ModelConfig, own_classes
from treadle.terminal import warn

Settings = dict[str, Any]  # The content of a config.json.


@dataclass(frozen=True)
class Family:
    name: str
    """The stem of transformers' class names."""
    fields: dict[str, tuple[str, Any]]
    """For each of our options, its field and what transformers assumes when that is absent."""
    options: dict[str, Any] = field(default_factory=dict)
    """Our options that are the same throughout the family."""
    context: int = 32_768
    """What transformers assumes for max_position_embeddings."""

    @property
    def architecture(self) -> str:
        return self.name + ("LMHeadModel" if self.name == "GPT2" else "ForCausalLM")


_GPT2 = {
    "vocab_size": ("vocab_size", 50_257),
    "layers": ("n_layer", 12),
    "width": ("n_embd", 768),
    "heads": ("n_head", 12),
    "mlp_width": ("n_inner", None),
    "norm_eps": ("layer_norm_epsilon", 1e-5),
    "learned_positions": ("n_positions", 1024),
    "tie_embeddings": ("tie_word_embeddings", True),
}
_LLAMA = {
    "vocab_size": ("vocab_size", 32_000),
    "layers": ("num_hidden_layers", 32),
    "width": ("hidden_size", 4096),
    "heads": ("num_attention_heads", 32),
    "kv_heads": ("num_key_value_heads", None),
    "head_width": ("head_dim", None),
    "mlp_width": ("intermediate_size", 11_008),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "rope_theta": ("rope_theta", 10_000.0),
    "tie_embeddings": ("tie_word_embeddings", False),
}
_MISTRAL = _LLAMA | {
    "kv_heads": ("num_key_value_heads", 8),
    "mlp_width": ("intermediate_size", 14_336),
    "window": ("sliding_window", 4096),
}
_MIXTRAL = _MISTRAL | {
    "norm_eps": ("rms_norm_eps", 1e-5),
    "rope_theta": ("rope_theta", 1e6),
    "window": ("sliding_window", None),
    "experts": ("num_local_experts", 8),
    "top_k": ("num_experts_per_tok", 2),
}
_QWEN = _MISTRAL | {
    "vocab_size": ("vocab_size", 151_936),
    "kv_heads": ("num_key_value_heads", 32),
    "mlp_width": ("intermediate_size", 22_016),
}
# By model_type. A model exports as the first family that holds it.
FAMILIES = {
    "llama": Family("Llama", _LLAMA, context=2048),
    "mistral": Family("Mistral", _MISTRAL, context=131_072),
    "qwen2": Family("Qwen2", _QWEN, {"bias": "qkv"}),
    "qwen3": Family("Qwen3", _QWEN | {"head_width": ("head_dim", 128)}, {"qk_norm": True}),
    "mixtral": Family("Mixtral", _MIXTRAL, context=131_072),
    "gpt2": Family("GPT2", _GPT2, {"activation": "gelu", "norm": "layer", "bias": "all"}),
}
_SCALING = {
    "factor": "factor",
    "low": "low_freq_factor",
    "high": "high_freq_factor",
    "original_length": "original_max_position_embeddings",
}
# Fields that change the arithmetic, with the values that are implemented.
_ONLY: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "activation_function": (
        "gelu_new",
        "gelu_pytorch_tanh",
        "gelu_python_tanh",
        "gelu_accurate",
        "gelu_fast",
    ),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "is_causal": (True,),
    "partial_rotary_factor": (1, None),
    "rope_interleaved": (False,),
    "pruned_heads": ({}, None),
    "per_layer_config": ({}, None),
    "quantization_config": (None,),
}
# Fields that are read apart from the table, and those that have no bearing on a forward pass.
_OTHERS = (
    *(
        "model_type",
        "architectures",
        "auto_map",
        "max_position_embeddings",
        "rope_scaling",
        "rope_parameters",
    ),
    *("attention_bias", "mlp_bias", "use_sliding_window", "max_window_layers", "layer_types", "n_ctx"),
    *("_*", "*_token_id", "*dtype", "*_version", "*_pdrop", "*dropout", "summary_*", "router_*", "output_*"),
    *("initializer_range", "use_cache", "pretraining_tp", "reorder_and_upcast_attn", "task_specific_params"),
    *("transformers.js_config", "is_llama_config", "id2label", "label2id", "return_dict", "unsloth_*"),
    *("gradient_checkpointing", "max_length", "do_sample", "temperature", "top_k", "top_p"),
)


def from_settings(settings: Settings) -> tuple[ModelConfig, int]:
    """The model that a config.json describes, and the length that it was trained to."""
    family = _family(settings)
    for key, allowed in _ONLY.items():
        if settings.get(key, allowed[0]) not in allowed:
            raise _unimplemented(key, settings[key])
    known = (*_ONLY, *_OTHERS, *(key for key, _ in family.fields.values()))
    if unknown := [
        key for key, value in settings.items() if value and not any(fnmatch(key, k) for k in known)
    ]:
        warn(f"Ignoring {', '.join(unknown)} in config.json, which {family.architecture} does not have.")

    options = {ours: settings.get(*theirs) for ours, theirs in family.fields.items()}
    for ours, value in options.items():
        sections.from_tree(sections.field_types(ModelConfig)[ours], value, family.fields[ours][0])
    context = options.get("learned_positions") or settings.get("max_position_embeddings", family.context)
    if not isinstance(context, int) or context < 1:
        raise InputError(f"max_position_embeddings cannot be {context!r}.")
    if "rope_theta" in options:
        options |= _rope(settings, options["rope_theta"], context)
        options |= {"window": _window(settings, family, options), "bias": _bias(settings, family)}
    if options.get("top_k") == 1:
        options["normalize_gates"] = True
    return sections.from_tree(ModelConfig, options | family.options, "model"), context


def to_settings(model: Any, context: int) -> Settings:
    """The config.json of the family that computes exactly what `model` does."""
    for key, own in own_classes(model).items():
        raise InputError(f"{key} is your own {own.__name__}, which transformers does not have.")
    if model.pattern or model.prefix:
        raise InputError(
            "model.pattern and model.prefix cannot be exported: each family's layers are all alike."
        )
    wanted, misfits = _architecture(model), {}
    for kind, family in FAMILIES.items():
        settings = _write(kind, wanted, context)
        try:
            found = _architecture(from_settings(settings)[0])
        except InputError:  # Such as an odd head width, for a family with RoPE.
            continue
        misfits[family.name] = [key for key in wanted if wanted[key] != found[key]]
        if kind == "llama" and model.width % model.heads:  # transformers' Llama insists on this.
            misfits[family.name].append("heads")
        if kind == "mixtral" and not model.experts:
            misfits[family.name].append("experts")
        if not misfits[family.name]:
            return settings
    if not misfits:
        raise InputError(f"transformers has no model with model.head_width={model.head_size} at this width.")
    fewest = min(map(len, misfits.values()))
    reasons = "; ".join(
        f"{name} has no " + " or ".join(f"model.{key}={_spelled(wanted[key])}" for key in keys)
        for name, keys in misfits.items()
        if len(keys) == fewest
    )
    raise InputError(f"transformers has no equivalent of this model. Of the nearest families, {reasons}.")


def _family(settings: Settings) -> Family:
    kind, classes = settings.get("model_type"), settings.get("architectures") or []
    family = FAMILIES.get(str(kind))
    usual = (family.architecture.lower(), f"{family.name}model".lower()) if family else ()
    if family is None or any(str(name).lower() not in usual for name in classes):
        raise InputError(
            f"The architecture {', '.join(map(str, classes)) or kind} (model_type {kind}) is not supported. "
            f"Use one of {', '.join(each.architecture for each in FAMILIES.values())}."
        )
    if any(key.startswith("AutoModel") for key in settings.get("auto_map") or {}):
        raise InputError("auto_map names model code of its own, which Treadle never runs. Use another model.")
    return family


def _rope(settings: Settings, theta: float, context: int) -> dict[str, Any]:
    """transformers 4 writes rope_scaling beside rope_theta, and 5 writes both in rope_parameters."""
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope = dict(settings.get(key) or {})
    kind, theta = rope.pop("rope_type", rope.pop("type", "default")), rope.pop("rope_theta", theta)
    if kind not in ("default", "llama3"):
        raise _unimplemented(f"{key}.rope_type", kind)
    scaling = None
    if kind == "llama3":
        rope.setdefault(_SCALING["original_length"], context)
        if missing := [theirs for theirs in _SCALING.values() if theirs not in rope]:
            raise InputError(f"{key} lacks {missing[0]}. Restore it.")
        scaling = {ours: rope.pop(theirs) for ours, theirs in _SCALING.items()}
    for name, value in rope.items():
        if value not in _ONLY.get(name, (None,)):
            raise _unimplemented(f"{key}.{name}", value)
    return {"rope_theta": theta, "rope_scaling": scaling}


def _window(settings: Settings, family: Family, options: dict[str, Any]) -> int | None:
    """Qwen's window is off unless asked for, and then applies to the later layers."""
    window, layers = options.get("window"), options["layers"]
    full = 0 if window else layers
    if family.name.startswith("Qwen"):
        window = window if settings.get("use_sliding_window") else None
        full = settings.get("max_window_layers", 28) if window else layers
    kinds = {*(settings.get("layer_types") or [])}
    key = "layer_types" if kinds else "max_window_layers"
    kinds = kinds or {"full_attention" if layer < full else "sliding_attention" for layer in {0, layers - 1}}
    if kinds not in ({"full_attention"}, {"sliding_attention"}):
        raise InputError(
            f"{key} mixes kinds of attention, which Treadle does not implement. Use another model."
        )
    return window if kinds == {"sliding_attention"} else None


def _bias(settings: Settings, family: Family) -> str:
    attention, mlp = bool(settings.get("attention_bias")), bool(settings.get("mlp_bias"))
    if family.name == "Llama" and attention and mlp:
        return "all"
    if family.name in ("Llama", "Qwen3") and (attention or mlp):
        raise _unimplemented("attention_bias" if attention else "mlp_bias", "true by itself")
    return "none"


def _unimplemented(key: str, value: Any) -> InputError:
    return InputError(
        f"{key} is {str(value)[:100]}, which changes the arithmetic in a way that Treadle does not "
        "implement. Use another model."
    )


def _architecture(model: ModelConfig) -> dict[str, Any]:
    """The options that decide the logits, spelled so that equal models have equal ones."""
    options = {
        each.name: getattr(model, each.name)
        for each in fields(model)
        if each.name not in marked(ModelConfig, RUNNING)
    }
    options |= {"kv_heads": model.key_heads, "head_width": model.head_size, "mlp_width": model.mlp_size}
    unused = {"rope_theta": 10_000.0, "rope_scaling": None} if model.learned_positions else {}
    return (
        options
        | unused
        | {"normalize_gates": model.gates_sum_to_one}
        | ({} if model.experts else {"top_k": 2, "normalize_gates": True})
    )


def _write(kind: str, options: dict[str, Any], context: int) -> Settings:
    """As much of `options` as this family can say, in fields that transformers 4 and 5 both read."""
    family = FAMILIES[kind]
    settings: Settings = {"model_type": kind, "architectures": [family.architecture]}
    settings |= {theirs: options[ours] for ours, (theirs, _) in family.fields.items()}
    if kind == "gpt2":
        return settings | {
            "n_positions": options["learned_positions"] or context,
            "activation_function": "gelu_new",
        }
    settings |= {"hidden_act": "silu", "max_position_embeddings": context}
    if scaling := options["rope_scaling"]:
        numbers = {theirs: getattr(scaling, ours) for ours, theirs in _SCALING.items()}
        settings["rope_scaling"] = {"rope_type": "llama3", **numbers}
    if kind == "llama":
        settings |= dict.fromkeys(("attention_bias", "mlp_bias"), options["bias"] == "all")
    if kind.startswith("qwen"):
        settings |= {"use_sliding_window": bool(options["window"]), "max_window_layers": 0}
    return settings


def _spelled(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool | None) else str(value)
