"""The families of transformers, each as a mapping of fields to our options and of tensors to our weights."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import NonNegativeInt, PositiveFloat

from treadle.limits import Size
from treadle.research.huggingface import names
from treadle.research.huggingface.names import Names
from treadle.research.huggingface.rope import Rope
from treadle.research.huggingface.traits import (
    FULL,
    LINEAR,
    Activation,
    Biases,
    ByLayer,
    Facts,
    Field,
    Settings,
    Trait,
    Windows,
    each_layer,
    every,
)


@dataclass(frozen=True)
class Family:
    name: str
    """The stem of transformers' class names."""
    traits: dict[str, Trait]
    """In the order in which they are read."""
    options: Facts = field(default_factory=dict)
    """Our options that are the same throughout the family."""
    names: Names = names.LLAMA
    context: int = 32_768
    """What transformers assumes for max_position_embeddings."""
    cannot: Callable[[Facts], list[str]] = lambda _: []
    """Keys of a layer that its fields can say, but its code refuses."""
    ships_code: bool = False
    """Its checkpoints name code of their own, which transformers has since taken in."""

    @property
    def architecture(self) -> str:
        return self.name + ("LMHeadModel" if self.name == "GPT2" else "ForCausalLM")

    def like(
        self, name: str, *traits: Trait, options: Facts | None = None, without: str = "", **defaults: Any
    ) -> "Family":
        """A family with other traits and options. Keywords set its attributes, or its fields' defaults."""
        own = {key: trait for key, trait in self.traits.items() if key not in without.split()} | _keyed(
            *traits
        )
        attributes = {
            key: defaults.pop(key) for key in ("names", "context", "cannot", "ships_code") if key in defaults
        }
        own |= {key: replace(own[key], default=value) for key, value in defaults.items()}  # type: ignore[type-var]
        return replace(self, name=name, traits=own, options=self.options | (options or {}), **attributes)


def _keyed(*traits: Trait) -> dict[str, Trait]:
    """A trait replaces an earlier one with its key."""
    return {
        trait.ours
        if isinstance(trait, Field)
        else f"{type(trait).__name__}{getattr(trait, 'ours', '')}": trait
        for trait in traits
    }


def _flag(ours: str, theirs: str, default: bool) -> Field:
    return Field(ours, theirs, default, kind=bool | None, inward=lambda value, _: bool(value))


def _uneven_heads(layer: Facts) -> list[str]:
    return ["heads"] if layer["width"] % layer.get("heads", 1) else []


def _own_head_width(layer: Facts) -> list[str]:
    return (
        ["head_width"]
        if layer.get("longrope") and layer["head_width"] * layer["heads"] != layer["width"]
        else []
    )


def _without_rope(settings: Settings, count: int) -> list[bool]:
    usual = [not every(settings, "no_rope_layer_interval", 4, at) for at in range(count)]
    return [not has_rope for has_rope in each_layer(settings, "no_rope_layers", usual, (0, 1))]


def _linear(settings: Settings, count: int) -> list[bool]:
    usual = [FULL if every(settings, "full_attention_interval", 4, at) else LINEAR for at in range(count)]
    return [kind == LINEAR for kind in each_layer(settings, "layer_types", usual, (FULL, LINEAR))]


def _dense(settings: Settings, count: int) -> list[bool]:
    listed = settings.get("mlp_only_layers") or []
    return [at in listed or not every(settings, "decoder_sparse_step", 1, at) for at in range(count)]


TANH = ("gelu_pytorch_tanh", "gelu_new", "gelu_python_tanh", "gelu_accurate", "gelu_fast")
_SILU, _GEGLU = dict.fromkeys(("silu", "swish"), "swiglu"), dict.fromkeys(TANH, "geglu")
_GELU, _EXACT = (
    dict.fromkeys(("gelu_new", *TANH), "gelu"),
    dict.fromkeys(("gelu", "gelu_python"), "gelu_exact"),
)
_RENORMALIZED = {"normalize_gates": True}
_MANY_EXPERTS = (
    Field("experts", "num_experts", 128, alias="num_local_experts"),
    Field("top_k", "num_experts_per_tok", 8),
    Field("expert_width", "moe_intermediate_size", 768),
)
_SOME_DENSE = ByLayer(
    "experts",
    0,
    ("mlp_only_layers", "decoder_sparse_step"),
    _dense,
    lambda dense: {"mlp_only_layers": [at for at, is_dense in enumerate(dense) if is_dense]},
)
_GATED_SHARED = Field("shared.width", "shared_expert_intermediate_size", 512, kind=NonNegativeInt)

_BASE = Family(
    "",
    _keyed(
        Field("vocab_size", "vocab_size", 32_000),
        Field("layers", "num_hidden_layers", 32),
        Field("width", "hidden_size", 4096),
        Field("heads", "num_attention_heads", 32),
        Field("kv_heads", "num_key_value_heads", None),
        Field("head_width", "head_dim", None),
        Field("mlp_width", "intermediate_size", 11_008),
        Field("norm_eps", "rms_norm_eps", 1e-6),
        Field("tie_embeddings", "tie_word_embeddings", False),
        Activation("hidden_act", _SILU | _GEGLU),
        Windows(None),
        Rope(),
    ),
)
LLAMA = _BASE.like("Llama", Biases(mlp="mlp_bias"), without="Windows", context=2048, cannot=_uneven_heads)
MISTRAL = _BASE.like("Mistral", Windows(4096), kv_heads=8, mlp_width=14_336, context=131_072)
MIXTRAL = MISTRAL.like(
    "Mixtral",
    Windows(None),
    Rope(1e6),
    Field("experts", "num_local_experts", 8, alias="num_experts"),
    Field("top_k", "num_experts_per_tok", 2),
    Field("expert_width", "intermediate_size", 14_336),
    options=_RENORMALIZED,
    without="mlp_width",
    names=names.MIXTRAL,
    norm_eps=1e-5,
)
QWEN2 = _BASE.like(
    "Qwen2",
    Windows(4096, lambda settings, at: at >= settings.get("max_window_layers", 28), switched=True),
    options={"bias": "qkv"},
    vocab_size=151_936,
    kv_heads=32,
    mlp_width=22_016,
)
QWEN3 = QWEN2.like("Qwen3", Biases(), options={"qk_norm": True}, head_width=128)
QWEN3_MOE = QWEN3.like(
    "Qwen3Moe",
    Windows(4096, switched=True),
    *_MANY_EXPERTS,
    _SOME_DENSE,
    _flag("normalize_gates", "norm_topk_prob", False),
    layers=24,
    width=2048,
    kv_heads=4,
    head_width=None,
    mlp_width=6144,
)
QWEN2_MOE = QWEN3_MOE.like(
    "Qwen2Moe",
    Biases("qkv_bias", True, alone="qkv"),
    replace(_GATED_SHARED, default=5632),
    Windows(
        4096, lambda settings, at: at % 2 == 0 and at < settings.get("max_window_layers", 28), switched=True
    ),
    options={"qk_norm": False, "shared.gate": True},
    heads=16,
    kv_heads=16,
    mlp_width=5632,
    experts=60,
    top_k=4,
    expert_width=1408,
)
GPT2 = Family(
    "GPT2",
    _keyed(
        Field("vocab_size", "vocab_size", 50_257),
        Field("layers", "n_layer", 12),
        Field("width", "n_embd", 768),
        Field("heads", "n_head", 12),
        Field("mlp_width", "n_inner", None),
        Field("norm_eps", "layer_norm_epsilon", 1e-5),
        Field("learned_positions", "n_positions", 1024, kind=Size, outward=lambda rows, _: rows or 1024),
        Field("tie_embeddings", "tie_word_embeddings", True),
        Activation("activation_function", _GELU | _EXACT),
    ),
    {"norm": "layer", "bias": "all"},
    names.GPT2,
)
GPT_NEOX = _BASE.like(
    "GPTNeoX",
    Activation("hidden_act", _EXACT | _GELU),
    Biases(default=True, mlp=True),
    Rope(theta_field="rotary_emb_base", share=0.25, share_field="rotary_pct"),
    Field("norm_eps", "layer_norm_eps", 1e-5),
    Field("parallel", "use_parallel_residual", True),
    options={"norm": "layer"},
    without="kv_heads head_width Windows",
    names=names.GPT_NEOX,
    context=2048,
    vocab_size=50_432,
    layers=44,
    width=6144,
    heads=64,
    mlp_width=24_576,
)
GEMMA2 = _BASE.like(
    "Gemma2",
    Activation("hidden_activation", _GEGLU | _SILU),
    Biases(),
    Windows(4096, lambda _, at: at % 2 == 0),
    Field(
        "score_scale",
        "query_pre_attn_scalar",
        256,
        kind=PositiveFloat,
        inward=lambda scalar, _: scalar**-0.5,
        outward=lambda scale, _: round(scale**-2),
    ),
    Field("score_cap", "attn_logit_softcapping", 50.0),
    Field("logit_cap", "final_logit_softcapping", 30.0),
    options={"norm_place": "both", "scale_embeddings": True},
    names=names.GEMMA,
    context=8192,
    cannot=_uneven_heads,
    vocab_size=256_000,
    layers=26,
    width=2304,
    heads=8,
    kv_heads=4,
    head_width=256,
    mlp_width=9216,
    tie_embeddings=True,
)
GEMMA3 = GEMMA2.like(
    "Gemma3",
    Windows(4096, lambda settings, at: not every(settings, "sliding_window_pattern", 6, at)),
    Rope(1e6, local=("rope_local_base_freq", 10_000.0)),
    options={"qk_norm": True},
    without="score_cap",
    context=131_072,
    vocab_size=262_208,
    logit_cap=None,
)
OLMO2 = _BASE.like(
    "Olmo2",
    Biases(),
    options={"norm_place": "after", "qk_norm": "whole"},
    without="Windows",
    names=names.NORMS_AFTER,
    context=2048,
    vocab_size=50_304,
    norm_eps=1e-5,
)
OLMO3 = OLMO2.like("Olmo3", without="Rope").like(
    "Olmo3", Windows(4096, lambda _, at: at % 4 != 3), Rope(5e5, local=("rope_theta", 5e5))
)
SMOLLM3 = _BASE.like(
    "SmolLM3",
    Biases(mlp="mlp_bias"),
    Rope(2e6),
    Windows(
        None, lambda settings, at: settings.get("use_sliding_window") and _without_rope(settings, at + 1)[at]
    ),
    ByLayer(
        "rope_share",
        0,
        ("no_rope_layers", "no_rope_layer_interval"),
        _without_rope,
        lambda without: {"no_rope_layers": [int(not lacks_rope) for lacks_rope in without]},
        otherwise=1,
    ),
    vocab_size=128_256,
    layers=36,
    width=2048,
    heads=16,
    kv_heads=4,
    tie_embeddings=True,
)
PHI3 = _BASE.like(
    "Phi3",
    Rope(share=1.0, kinds=dict.fromkeys(("longrope", "su", "yarn"), "longrope"), original=4096),
    names=names.PHI3,
    context=4096,
    cannot=_own_head_width,
    ships_code=True,
    vocab_size=32_064,
    width=3072,
    mlp_width=8192,
    norm_eps=1e-5,
)
DEEPSEEK_V3 = _BASE.like("DeepseekV3", without="Windows Rope").like(
    "DeepseekV3",
    Biases(),
    Field("kv_heads", "num_key_value_heads", None),
    Field("head_width", "qk_nope_head_dim", 128, kind=Size),
    Field("latent.rope_width", "qk_rope_head_dim", 64, kind=Size),
    Field("latent.value_width", "v_head_dim", 128),
    Field("latent.rank", "kv_lora_rank", 512),
    Field("latent.query_rank", "q_lora_rank", 1536),
    _flag("latent.interleaved", "rope_interleave", True),
    Rope(scales_scores=True),
    *_MANY_EXPERTS,
    Field("experts", "n_routed_experts", 256, alias="num_local_experts"),
    Field(
        "shared.width",
        "n_shared_experts",
        1,
        kind=NonNegativeInt,
        inward=lambda count, layer: count * layer["expert_width"],
        outward=lambda width, layer: width // layer["expert_width"],
    ),
    _flag("normalize_gates", "norm_topk_prob", True),
    Field("router.scale", "routed_scaling_factor", 2.5),
    Field("router.groups", "n_group", 8),
    Field("router.top_groups", "topk_group", 4),
    ByLayer(
        "experts",
        0,
        ("first_k_dense_replace",),
        lambda settings, count: [at < settings.get("first_k_dense_replace", 3) for at in range(count)],
        lambda dense: {"first_k_dense_replace": [*dense, False].index(False)},
    ),
    options={"mixer": "latent", "router.score": "sigmoid"},
    names=names.DEEPSEEK,
    context=4096,
    ships_code=True,
    cannot=lambda layer: ["experts"] if layer["experts"] == 1 else [],
    vocab_size=129_280,
    layers=61,
    width=7168,
    heads=128,
    mlp_width=18_432,
    expert_width=2048,
)
GPT_OSS = MIXTRAL.like(
    "GptOss",
    Activation("hidden_act", _SILU),
    Biases(default=True, mlp=True),
    Windows(128, lambda _, at: at % 2 == 0),
    Rope(
        150_000.0,
        assumed={
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    ),
    Field("clamp.limit", "swiglu_limit", 7.0, outward=lambda limit, _: limit or 7.0),
    Field("clamp.slope", "swiglu_alpha", 1.702),
    options={"sinks": True, "router.bias": True},
    names=names.GPT_OSS,
    vocab_size=201_088,
    layers=36,
    width=2880,
    heads=64,
    head_width=64,
    experts=128,
    top_k=4,
    expert_width=2880,
)
QWEN3_5 = QWEN3.like(
    "Qwen3_5",
    Activation("hidden_act", _SILU),
    Rope(share=0.25),
    Field("delta.heads", "linear_num_value_heads", 32),
    Field("delta.key_heads", "linear_num_key_heads", 16),
    Field("delta.key_width", "linear_key_head_dim", 128),
    Field("delta.value_width", "linear_value_head_dim", 128),
    Field("delta.taps", "linear_conv_kernel_dim", 4),
    ByLayer(
        "mixer",
        "delta",
        ("full_attention_interval", "layer_types"),
        _linear,
        lambda linear: {"layer_types": [LINEAR if is_linear else FULL for is_linear in linear]},
        otherwise="attention",
    ),
    options={"attention_gate": True},
    without="Windows",
    names=names.QWEN3_5,
    vocab_size=248_320,
    heads=16,
    kv_heads=4,
    head_width=256,
    mlp_width=12_288,
)
QWEN3_5_MOE = QWEN3_5.like(
    "Qwen3_5Moe",
    *_MANY_EXPERTS,
    _GATED_SHARED,
    options=_RENORMALIZED | {"shared.gate": True},
    without="mlp_width",
    layers=40,
    width=2048,
    kv_heads=2,
    experts=256,
    expert_width=512,
)
QWEN3_NEXT = QWEN3_5_MOE.like(
    "Qwen3Next",
    Field("mlp_width", "intermediate_size", 5632),
    _SOME_DENSE,
    _flag("normalize_gates", "norm_topk_prob", True),
    names=names.QWEN3_NEXT,
    vocab_size=151_936,
    layers=48,
    experts=512,
    top_k=10,
)

# By model_type. A model exports as the first family that computes it.
FAMILIES = {
    "llama": LLAMA,
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "mixtral": MIXTRAL,
    "gpt2": GPT2,
    "gpt_neox": GPT_NEOX,
    "smollm3": SMOLLM3,
    "phi3": PHI3,
    "gemma2": GEMMA2,
    "gemma3_text": GEMMA3,
    "olmo2": OLMO2,
    "olmo3": OLMO3,
    "qwen3_moe": QWEN3_MOE,
    "qwen2_moe": QWEN2_MOE,
    "deepseek_v3": DEEPSEEK_V3,
    "gpt_oss": GPT_OSS,
    "qwen3_5_text": QWEN3_5,
    "qwen3_next": QWEN3_NEXT,
    "qwen3_5_moe_text": QWEN3_5_MOE,
}
# Models that also see images, and the family of their text.
WITH_IMAGES = {"gemma3": "gemma3_text", "qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text"}
# The classes of those that also see images, and their model_type.
WRAPPERS = {f"{FAMILIES[text].name}ForConditionalGeneration": kind for kind, text in WITH_IMAGES.items()}
WRAPPERS |= {"Idefics3ForConditionalGeneration": "idefics3", "SmolVLMForConditionalGeneration": "smolvlm"}
# Those whose encoder is read too. Their text is a Llama's.
SMOLVLM = ("idefics3", "smolvlm")
