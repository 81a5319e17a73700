"""Where each of our weights lies among a checkpoint's tensors. One table serves import and export."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

# Ours: (the Llama-like families', GPT-2's). A layer's number and then an expert's fill the braces.
# Modules stand for their weight and their bias alike.
_MODULES = {
    "embed": ("model.embed_tokens", "transformer.wte"),
    "positions": (None, "transformer.wpe"),
    "norm": ("model.norm", "transformer.ln_f"),
    "head": ("lm_head", "lm_head"),
    "layers.attention_norm": ("model.layers.{}.input_layernorm", "transformer.h.{}.ln_1"),
    "layers.attention.q": ("model.layers.{}.self_attn.q_proj", "transformer.h.{}.attn.c_attn"),
    "layers.attention.k": ("model.layers.{}.self_attn.k_proj", "transformer.h.{}.attn.c_attn"),
    "layers.attention.v": ("model.layers.{}.self_attn.v_proj", "transformer.h.{}.attn.c_attn"),
    "layers.attention.out": ("model.layers.{}.self_attn.o_proj", "transformer.h.{}.attn.c_proj"),
    "layers.attention.q_norm": ("model.layers.{}.self_attn.q_norm", None),
    "layers.attention.k_norm": ("model.layers.{}.self_attn.k_norm", None),
    "layers.mlp_norm": ("model.layers.{}.post_attention_layernorm", "transformer.h.{}.ln_2"),
    "layers.mlp.gate": ("model.layers.{}.mlp.gate_proj", None),
    "layers.mlp.up": ("model.layers.{}.mlp.up_proj", "transformer.h.{}.mlp.c_fc"),
    "layers.mlp.down": ("model.layers.{}.mlp.down_proj", "transformer.h.{}.mlp.c_proj"),
    "layers.mlp.router": ("model.layers.{}.block_sparse_moe.gate", None),
    "layers.mlp.experts.gate": ("model.layers.{}.block_sparse_moe.experts.{}.w1", None),
    "layers.mlp.experts.down": ("model.layers.{}.block_sparse_moe.experts.{}.w2", None),
    "layers.mlp.experts.up": ("model.layers.{}.block_sparse_moe.experts.{}.w3", None),
}


@dataclass(frozen=True)
class Tensor:
    """One tensor of a checkpoint."""

    name: str
    shape: tuple[int, ...]
    weights: tuple[str, ...]
    """Ours that it holds. Several lie side by side on its last axis."""
    index: tuple[int, ...]
    """The layer and the expert, which are the leading axes of ours."""
    transposed: bool
    """PyTorch's Linear is [outputs, inputs]. GPT-2's Conv1D is [inputs, outputs], as ours are."""


def tensors_of(shapes: Mapping[str, tuple[int, ...]]) -> Iterator[Tensor]:
    """The tensors of a model whose trained weights have these names and shapes."""
    gpt2 = "positions" in shapes
    groups: dict[str, list[str]] = {}
    for module, names in _MODULES.items():
        for ours, theirs in (("", "weight"), (".kernel", "weight"), (".scale", "weight"), (".bias", "bias")):
            if module + ours in shapes:
                groups.setdefault(f"{names[gpt2]}.{theirs}", []).append(module + ours)
    assert sum(map(len, groups.values())) == len(shapes), "a weight is missing from the table"
    for pattern, weights in groups.items():
        whole, leading = shapes[weights[0]], pattern.count("{}")
        shape = (*whole[leading:-1], whole[-1] * len(weights))
        transposed = bool(leading) and not gpt2
        for index in itertools.product(*map(range, whole[:leading])):
            yield Tensor(
                pattern.format(*index),
                shape[::-1] if transposed else shape,
                tuple(weights),
                index,
                transposed,
            )
