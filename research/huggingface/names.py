"""What each family calls our weights."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Names:
    """Theirs by ours. A module stands for its weight and its bias.

    Those of ours that share a name lie side by side, in the order in which they are listed.
    """

    outside: dict[str, str]
    layer: str
    inside: dict[str, str]
    """In a layer. The mixer goes by its kind, and the braces take an expert's number."""
    by_turns: dict[str, str] = field(default_factory=dict)
    """Modules whose parts take turns, and the option that says how many times."""
    untransposed: tuple[str, ...] = ()
    """How the names of our matrices start that are [inputs, outputs] there too, unlike PyTorch's Linear."""
    from_zero: bool = False
    """Its norms store their scale less 1."""

    def but(self, inside: dict[str, str], **changes: Any) -> "Names":
        return replace(self, inside=self.inside | inside, **changes)


def _same(theirs: str, module: str, parts: str) -> dict[str, str]:
    return {f"{module}.{part}": theirs for part in parts.split()}


def _mlp(ours: str, theirs: str) -> dict[str, str]:
    return {f"{ours}.{part}": f"{theirs}.{part}_proj" for part in ("gate", "up", "down")}


LLAMA = Names(
    {"embed": "model.embed_tokens.weight", "norm": "model.norm", "head": "lm_head.weight"},
    "model.layers",
    {
        "attention_norm": "input_layernorm",
        **_same("self_attn.q_proj", "attention", "q gate"),
        "attention.k": "self_attn.k_proj",
        "attention.v": "self_attn.v_proj",
        "attention.out": "self_attn.o_proj",
        "attention.q_norm": "self_attn.q_norm",
        "attention.k_norm": "self_attn.k_norm",
        "attention.sinks": "self_attn.sinks",
        "mlp_norm": "post_attention_layernorm",
        **_mlp("mlp", "mlp"),
        "mlp.router": "mlp.gate.weight",
        **_mlp("mlp.experts", "mlp.experts.{}"),
        **_mlp("mlp.shared", "mlp.shared_expert"),
        "mlp.shared_gate": "mlp.shared_expert_gate",
    },
)
STACKED_EXPERTS = {
    **_same("mlp.experts.gate_up_proj", "mlp.experts", "gate.kernel up.kernel"),
    "mlp.experts.down.kernel": "mlp.experts.down_proj",
}
"""Some checkpoints hold all of a layer's experts in these."""
MIXTRAL = LLAMA.but(
    {
        "mlp.router": "block_sparse_moe.gate.weight",
        "mlp.experts.gate": "block_sparse_moe.experts.{}.w1",
        "mlp.experts.down": "block_sparse_moe.experts.{}.w2",
        "mlp.experts.up": "block_sparse_moe.experts.{}.w3",
    }
)
GPT2 = Names(
    {
        "embed": "transformer.wte.weight",
        "positions": "transformer.wpe.weight",
        "norm": "transformer.ln_f",
        "head": "lm_head.weight",
    },
    "transformer.h",
    {
        "attention_norm": "ln_1",
        **_same("attn.c_attn", "attention", "q k v"),
        "attention.out": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
    },
    untransposed=("",),
)
GPT_NEOX = LLAMA.but(
    {
        **_same("attention.query_key_value", "attention", "q k v"),
        "attention.out": "attention.dense",
        "mlp.up": "mlp.dense_h_to_4h",
        "mlp.down": "mlp.dense_4h_to_h",
    },
    outside={
        "embed": "gpt_neox.embed_in.weight",
        "norm": "gpt_neox.final_layer_norm",
        "head": "embed_out.weight",
    },
    layer="gpt_neox.layers",
    by_turns={"attention.query_key_value": "heads"},
)
NORMS_AFTER = LLAMA.but(
    {
        "attention_out_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_out_norm": "post_feedforward_layernorm",
    }
)
GEMMA = NORMS_AFTER.but({}, from_zero=True)
PHI3 = LLAMA.but(
    _same("self_attn.qkv_proj", "attention", "q k v") | _same("mlp.gate_up_proj", "mlp", "gate up")
)
DEEPSEEK = LLAMA.but(
    {
        "latent.q": "self_attn.q_proj",
        "latent.q_down": "self_attn.q_a_proj",
        "latent.q_norm": "self_attn.q_a_layernorm",
        "latent.q_up": "self_attn.q_b_proj",
        "latent.down": "self_attn.kv_a_proj_with_mqa",
        "latent.norm": "self_attn.kv_a_layernorm",
        **_same("self_attn.kv_b_proj", "latent", "k v"),
        "latent.out": "self_attn.o_proj",
        "mlp.balance_bias": "mlp.gate.e_score_correction_bias",
        **_mlp("mlp.shared", "mlp.shared_experts"),
    },
    by_turns={"self_attn.kv_b_proj": "heads"},
)
GPT_OSS = LLAMA.but(
    {
        "mlp.router": "mlp.router.weight",
        "mlp.router_bias": "mlp.router.bias",
        **STACKED_EXPERTS,
        **_same("mlp.experts.gate_up_proj_bias", "mlp.experts", "gate.bias up.bias"),
        "mlp.experts.down.bias": "mlp.experts.down_proj_bias",
    },
    by_turns=dict.fromkeys(("mlp.experts.gate_up_proj", "mlp.experts.gate_up_proj_bias"), "mlp_size"),
    untransposed=("mlp.experts",),
)
QWEN3_5 = LLAMA.but(
    {
        **_same("linear_attn.in_proj_qkv", "delta", "q k v"),
        "delta.gate": "linear_attn.in_proj_z",
        "delta.strength": "linear_attn.in_proj_b",
        "delta.step": "linear_attn.in_proj_a",
        **_same("linear_attn.conv1d.weight", "delta", "q_taps k_taps v_taps"),
        "delta.log_rate": "linear_attn.A_log",
        "delta.step_bias": "linear_attn.dt_bias",
        "delta.norm.scale": "linear_attn.norm.weight",  # In full, as it does not start from zero.
        "delta.out": "linear_attn.out_proj",
    },
    by_turns={"self_attn.q_proj": "heads"},
    from_zero=True,
)
QWEN3_NEXT = QWEN3_5.but(
    _same("linear_attn.in_proj_qkvz", "delta", "q k v gate")
    | _same("linear_attn.in_proj_ba", "delta", "strength step"),
    by_turns=QWEN3_5.by_turns
    | dict.fromkeys(("linear_attn.in_proj_qkvz", "linear_attn.in_proj_ba"), "key_heads"),
)
