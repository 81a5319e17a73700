"""Between a Hugging Face config.json and a ModelConfig, by the table of families."""

import math
from fnmatch import fnmatch
from typing import Any

from treadle.errors import InputError
from treadle.research.huggingface.rope import CONTEXT
from treadle.research.huggingface.table import FAMILIES, SMOLVLM, WITH_IMAGES, WRAPPERS, Family
from treadle.research.huggingface.traits import Facts, Field, Settings, facts_of, model_of, unimplemented
from treadle.research.model.config import ModelConfig, own_classes
from treadle.research.model.options import stretched_context
from treadle.terminal import warn

# Fields that change the arithmetic, with the values that are implemented, unless a family reads them itself.
_ONLY: dict[str, tuple[Any, ...]] = {
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False, None),
    "partial_rotary_factor": (1, None),
    "rope_interleaved": (False,),
    "pruned_heads": ({}, None),
    "per_layer_config": ({}, None),
    "scoring_func": ("sigmoid",),
    "topk_method": ("noaux_tc",),
    "moe_layer_freq": (1,),
    "attn_output_gate": (True,),
    "clip_qkv": (None,),
    "configuration_files": (None, []),
}
# Fields that are read apart from the table, those that repeat another, and those that have no bearing on a
# forward pass.
_OTHERS = """
    model_type architectures auto_map max_position_embeddings quantization_config layer_types
    transformers_weights
    use_sliding_window max_window_layers attention_bias mlp_bias n_ctx head_dim qk_head_dim hidden_act
    experts_per_token initial_context_length _* *_token_id *dtype *_version *_pdrop *dropout *dropout_prob
    summary_* router_* output_* initializer_range use_cache cache_implementation pretraining_tp
    reorder_and_upcast_attn task_specific_params transformers.js_config is_llama_config id2label label2id
    return_dict unsloth_* gradient_checkpointing max_length do_sample temperature top_k top_p is_decoder
    ep_size aux_loss_alpha seq_aux num_nextn_predict_layers *mtp_*
""".split()  # noqa: SIM905
_IDLE_IN_SMOLVLM = """
    length_penalty num_beam_groups num_beams num_return_sequences perceiver_config pixel_shuffle_factor
    repetition_penalty typical_p
""".split()  # noqa: SIM905


def kind_of(settings: Settings) -> str:
    """The model_type of the class that a config.json names, if we compute that class, or else its own."""
    kinds = {family.architecture: kind for kind, family in FAMILIES.items()} | WRAPPERS
    named = {kinds.get(str(name)) for name in settings.get("architectures") or []}
    own = str(settings.get("model_type"))
    if "text_config" in settings and named == {WITH_IMAGES.get(own, own)}:  # The text's class, of the whole.
        return own
    return (named.pop() if len(named) == 1 else None) or own


def text_settings(settings: Settings) -> Settings:
    """Those of the language model alone, where the model also sees images."""
    kind, classes = kind_of(settings), settings.get("architectures") or []
    if kind not in (*WITH_IMAGES, *SMOLVLM) or not all(
        str(name).endswith(("ForConditionalGeneration", "ForCausalLM")) for name in classes
    ):
        return settings | {"model_type": kind}
    inherited = ("quantization_config", "tie_word_embeddings", "eos_token_id", "auto_map")
    outer = {key: settings[key] for key in inherited if key in settings}
    if kind in SMOLVLM:
        text = settings.get("text_config") or {}
        if text.get("model_type", "llama") != "llama":
            raise unimplemented("text_config.model_type", text["model_type"])
        own = {key: value for key, value in text.items() if key not in _IDLE_IN_SMOLVLM}
        tied = {"tie_word_embeddings": settings.get("tie_word_embeddings", False)}  # The head is the outer's.
        return outer | own | tied | {"model_type": "llama", "architectures": []}
    return (
        outer | (settings.get("text_config") or {}) | {"model_type": WITH_IMAGES[kind], "architectures": []}
    )


def from_settings(settings: Settings) -> tuple[ModelConfig, int]:
    """The model that a config.json describes, and the length that it was trained or stretched to."""
    own, kind = str(settings.get("model_type")), kind_of(settings)
    model, context = _read(text_settings(settings), strict=own not in (*FAMILIES, *WRAPPERS.values()))
    if own in FAMILIES and own != kind:  # transformers would go by the one, and other programs by the other.
        other = _read(settings | {"architectures": []}, strict=False)[0]
        if keys := differing(model, other):
            raise InputError(
                f"config.json names the class {settings['architectures'][0]} and the model_type {own}, which "
                f"differ in {', '.join(keys)}. Set model_type to {kind}, or correct architectures."
            )
    return model, model.learned_positions or stretched_context(model, context)


def differing(one: ModelConfig, other: ModelConfig) -> list[str]:
    """The keys by which two models give a text other logits."""
    pairs = zip(map(facts_of, one.each_layer), map(facts_of, other.each_layer), strict=False)
    keys = {key for a, b in pairs for key in a | b if not _equal(a.get(key), b.get(key))}
    return sorted({f"model.{key.replace('expert_width', 'mlp_width')}" for key in keys})


def _read(settings: Settings, *, strict: bool) -> tuple[ModelConfig, int]:
    """A model_type that we do not know may mean something by any field, so `strict` ignores none."""
    family = family_of(settings)
    read = [key for trait in family.traits.values() for key in trait.known]
    for key, allowed in _ONLY.items():
        if key not in read and settings.get(key, allowed[0]) not in allowed:
            raise unimplemented(key, settings[key])
    if "layer_types" not in read and len({*(settings.get("layer_types") or ())}) > 1:
        raise InputError(
            f"layer_types mixes kinds of attention, which {family.name} does not. Use another model."
        )
    known = (*_ONLY, *_OTHERS, *read)
    if unknown := [
        key
        for key, value in settings.items()
        if value and key not in known and not any(fnmatch(key, k) for k in known)
    ]:
        if strict:
            raise InputError(
                f"config.json sets {', '.join(unknown)}, which {family.architecture} does not have. If that "
                f"changes nothing, set model_type to {settings['model_type']}."
            )
        warn(f"Ignoring {', '.join(unknown)} in config.json, which {family.architecture} does not have.")
    context = settings.get(CONTEXT, family.context)
    if not isinstance(context, int) or context < 1:
        raise InputError(f"{CONTEXT} cannot be {context!r}.")
    count = family.traits["layers"]
    assert isinstance(count, Field)
    layers = [dict(family.options) for _ in range(count.value(settings))]
    for trait in family.traits.values():
        trait.read(settings | {CONTEXT: context}, layers)
    return model_of(layers), context


def to_settings(model: Any, context: int, preferred: str | None = None) -> Settings:
    """The config.json of a family that computes just what `model` does: the `preferred`, or the first."""
    for key, own in own_classes(model).items():
        raise InputError(f"{key} is your own {own.__name__}, which transformers does not have.")
    preferred = WITH_IMAGES.get(str(preferred), preferred)
    wanted, misfits = [facts_of(layer) for layer in model.each_layer], {}
    for kind in sorted(FAMILIES, key=lambda kind: kind != preferred):
        family = FAMILIES[kind]
        settings: Settings = {"model_type": kind, "architectures": [family.architecture], CONTEXT: context}
        for trait in family.traits.values():
            trait.write(wanted, settings)
        try:
            read_back = [facts_of(layer) for layer in from_settings(settings)[0].each_layer]
        except InputError:  # Such as an odd head width, for a family with RoPE.
            continue
        misfits[family.name] = _misfits(family, wanted, read_back)
        if not misfits[family.name]:
            return settings
    if not misfits:
        raise InputError(f"transformers has no model with model.head_width={model.head_size} at this width.")
    fewest = min(map(len, misfits.values()))
    nearest = [f"{name} has no {' or '.join(keys)}" for name, keys in misfits.items() if len(keys) == fewest]
    raise InputError(
        f"transformers has no equivalent of this model. Of the nearest families, {'; '.join(nearest[:4])}."
    )


def family_of(settings: Settings) -> Family:
    kind, classes = kind_of(settings), settings.get("architectures") or []
    family = FAMILIES.get(kind)
    usual = (family.architecture.lower(), f"{family.name}model".lower()) if family else ()
    if family is None or any(str(name).lower() not in usual for name in classes):
        raise InputError(
            f"The architecture {', '.join(map(str, classes)) or kind} (model_type {kind}) is not supported. "
            f"Use one of {', '.join(family.name for family in FAMILIES.values())}."
        )
    for key, place in (settings.get("auto_map") or {}).items():
        taken_in = family.ships_code and str(place).rpartition(".")[2].startswith(family.name)
        if key.startswith("AutoModel") and not taken_in:
            raise InputError(
                "auto_map names model code of its own, which Treadle never runs. Use another model."
            )
    return family


def _misfits(family: Family, wanted: list[Facts], read_back: list[Facts]) -> list[str]:
    """Each option that the family did not keep, as it was wanted."""
    lost: dict[str, str] = {}
    for number, (ours, theirs) in enumerate(zip(wanted, read_back, strict=True)):
        for key in [key for key in ours if not _equal(ours[key], theirs.get(key, ours[key]))] + family.cannot(
            ours
        ):
            value = str(ours[key]).lower() if isinstance(ours[key], bool | None) else ours[key]
            where = (
                f" in layer {number}"
                if any(facts.get(key, ours[key]) != ours[key] for facts in wanted)
                else ""
            )
            lost.setdefault(key, f"model.{key.replace('expert_width', 'mlp_width')}={value}{where}")
    return list(lost.values())


def _equal(ours: Any, theirs: Any) -> bool:
    """A scale that went through a root and back may differ in its last bits."""
    both = isinstance(ours, float) and isinstance(theirs, float)
    return math.isclose(ours, theirs, rel_tol=1e-10) if both else ours == theirs
