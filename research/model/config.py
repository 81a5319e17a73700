"""The decoder's options, which cover GPT-2, Llama, Mistral, Qwen and Mixtral."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from treadle.errors import InputError
from treadle.keys import FREE, RUNNING
from treadle.limits import Count, Size
from treadle.parallel.mesh import divisors, nearest

if TYPE_CHECKING:
    from flax import nnx

EXPERT_GROUP = 512  # With a capacity factor, experts have slots for each run of this many tokens.


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3's stretch of RoPE's long wavelengths."""

    factor: PositiveFloat = 8.0
    """How much the longest wavelengths are stretched."""
    low: PositiveFloat = 1.0
    """Wavelengths above `original_length / low` are stretched in full."""
    high: PositiveFloat = 4.0
    """Wavelengths below `original_length / high` are left alone."""
    original_length: Size = 8192
    """The sequence length before the stretch."""


@dataclass(frozen=True)
class ModelConfig:
    """A pre-norm decoder."""

    vocab_size: Size | None = None
    """By default, the tokenizer's."""
    layers: Count = 4
    """Blocks in the stack."""
    width: Size = 128
    """Size of the residual stream."""
    heads: Size = 4
    """Query heads."""
    kv_heads: Size | None = None
    """Key and value heads; by default, `heads`."""
    head_width: Size | None = None
    """By default, `width / heads`."""
    mlp_width: Size | None = None
    """By default, 4 × width for GELU, and 8/3 × width rounded up to a multiple of 32 for SwiGLU."""
    activation: Literal["swiglu", "gelu"] = "swiglu"
    """GELU is GPT-2's tanh form."""
    norm: Literal["rms", "layer", "layer_no_bias"] = "rms"
    """RMSNorm, or LayerNorm with or without a bias."""
    norm_eps: PositiveFloat = 1e-5
    """Added to the variance."""
    qk_norm: bool = False
    """RMSNorm on each head's queries and keys."""
    bias: Literal["none", "qkv", "all"] = "none"
    """Which of a block's linear layers have biases."""
    learned_positions: Size | None = None
    """Rows in a learned position table, which replaces RoPE."""
    rope_theta: PositiveFloat = 10_000.0
    """RoPE's base."""
    rope_scaling: RopeScaling | None = None
    """Llama 3's: `factor`, `low`, `high` and `original_length`."""
    window: Size | None = None
    """Attend to this many positions at most, the current one included."""
    tie_embeddings: bool = False
    """Use the embedding table as the output layer."""
    dropout: Annotated[float, Field(ge=0, lt=1), RUNNING] = 0.0
    """On what attention and the MLP add to the residual stream."""
    init_std: Annotated[PositiveFloat | None, RUNNING] = None
    """GPT-2's initialization with this deviation. By default, 1/√fan-in with output layers at zero."""
    experts: Annotated[int, Field(ge=0, le=2**14)] = 0
    """Makes each MLP a mixture of this many experts."""
    top_k: Count = 2
    """Experts that each token visits."""
    capacity_factor: Annotated[PositiveFloat | None, RUNNING] = None
    """An expert's slots, as a multiple of its even share; the excess is dropped. By default none is."""
    balance_loss: Annotated[NonNegativeFloat, RUNNING] = 0.01
    """Weight of the experts' load-balancing loss, which is averaged over layers."""
    fp8: Annotated[bool, RUNNING] = False
    """Run the blocks' matmuls in fp8, with a scale for each tensor."""
    remat: Annotated[Literal["none", "light", "mlp", "full", "offload"], FREE, RUNNING] = "none"
    """What the backward pass recomputes: nothing, all but matmuls, the MLP too, or the whole block.
    `offload` is `light` with the saved values in host memory."""
    scan: Annotated[bool, FREE, RUNNING] = False
    """Compile one block and loop over it, instead of unrolling the stack."""
    attention: Annotated[Literal["auto", "cudnn", "xla"], FREE, RUNNING] = "auto"
    """The attention kernel. `auto` is cuDNN's flash attention for bf16 on a GPU."""
    block: Any = None
    """Your own block: a dataclass whose `build(model_config, rngs)` returns a module."""

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_size(self) -> int:
        return self.head_width or self.width // self.heads

    @property
    def mlp_size(self) -> int:
        return self.mlp_width or (4 * self.width if self.activation == "gelu" else -(-self.width // 12) * 32)

    def check(self) -> None:
        for key, part, name, whole in (
            ("heads", 1 if self.head_width else self.heads, "width", self.width),
            ("kv_heads", self.key_heads, "heads", self.heads),
        ):
            if whole % part:
                mends = " or ".join(f"model.{key}={size}" for size in nearest(part, divisors(whole)))
                raise InputError(f"model.{key}={part} does not divide model.{name}={whole}. Use {mends}.")
        if self.head_size % 2 and not self.learned_positions:
            raise InputError(f"RoPE needs an even head width, not {self.head_size}. Set model.head_width.")
        if 0 < self.experts < self.top_k:
            raise InputError(f"model.top_k={self.top_k} exceeds model.experts={self.experts}. Lower it.")
        if self.rope_scaling and self.rope_scaling.low >= self.rope_scaling.high:
            raise InputError("model.rope_scaling.low must be below model.rope_scaling.high.")

    def build(self, rngs: nnx.Rngs) -> nnx.Module:
        from treadle.research.model.transformer import Transformer

        return Transformer(self, rngs)
