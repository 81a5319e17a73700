"""The decoder's options, which cover GPT-2, Llama, Mistral, Qwen and Mixtral, layer by layer."""

from __future__ import annotations

from dataclasses import dataclass, is_dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, PositiveFloat

from treadle.errors import InputError
from treadle.keys import FREE, OPTIONS, RUNNING
from treadle.limits import Count, Size
from treadle.parallel.mesh import divisors, nearest

EXPERT_GROUP = 512  # With a capacity factor, experts have slots for each run of this many tokens.
# The options that no one layer can have another value of.
_OF_THE_WHOLE = (
    "vocab_size",
    "layers",
    "width",
    "learned_positions",
    "tie_embeddings",
    "scan",
    "pattern",
    "prefix",
)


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
class ModelOptions:
    """The keys of `ModelConfig`, which the decoder's parts read."""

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
    normalize_gates: bool | None = None
    """Scale a token's gates to sum to 1. By default only if `top_k` is above 1, since a lone gate of 1 would
    leave the router nothing to learn from. A run keeps its setting on a resume."""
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
    expert_kernel: Annotated[Literal["auto", "xla"], FREE, RUNNING] = "auto"
    """For dropless experts. `auto` is Mosaic's grouped matmul for bf16 on a Hopper GPU."""
    block: Any = None
    """Your own block: a dataclass whose `build(model_config, rngs)` returns a module."""
    pattern: Annotated[tuple[dict[str, Any], ...], OPTIONS] = ()
    """Layers that differ, such as `[{"window": 128}, {}]`. Each entry overrides these options for one layer,
    and the list repeats."""
    prefix: Annotated[tuple[dict[str, Any], ...], OPTIONS] = ()
    """Entries for the first layers, which come before the pattern and count toward `layers`."""

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_size(self) -> int:
        return self.head_width or self.width // self.heads

    @property
    def mlp_size(self) -> int:
        return self.mlp_width or (4 * self.width if self.activation == "gelu" else -(-self.width // 12) * 32)

    @property
    def gates_sum_to_one(self) -> bool:
        return self.top_k > 1 if self.normalize_gates is None else self.normalize_gates

    @property
    def groups(self) -> list[Group]:
        """The stack's layers, by the entry that they come from. The lengths of the lists alone decide it."""
        pattern, start = self.pattern or ({},), len(self.prefix)
        left = (self.layers - start) % len(pattern)  # The last repeat may be cut short.
        end = self.layers - left
        spans = [
            *((entry, range(at, at + 1)) for at, entry in enumerate(self.prefix)),
            *((entry, range(at, end, len(pattern))) for at, entry in enumerate(pattern, start)),
            *((entry, range(at, at + 1)) for at, entry in enumerate(pattern[:left], end)),
        ]
        return [
            Group(replace(self, pattern=(), prefix=(), **entry), layers) for entry, layers in spans if layers
        ]

    def attention_flops(self, seq_len: int) -> float:
        """A token's share of the forward pass that is no matmul with a weight. Hidden keys count nothing."""
        total = 0.0
        for options, layers in self.groups:
            window = min(options.window or seq_len, seq_len)
            total += len(layers) * 4 * options.heads * options.head_size * (window - window**2 / 2 / seq_len)
        return total

    def check(self) -> None:
        if not (self.pattern or self.prefix):
            self._check_layer()
        for name in ("prefix", "pattern"):
            for number, entry in enumerate(getattr(self, name)):
                if whole := [key for key in entry if key in _OF_THE_WHOLE]:
                    raise InputError(
                        f"model.{name}.{number} sets {whole[0]}, which is the same for the whole model. "
                        f"Set model.{whole[0]}."
                    )

    def check_stack(self) -> None:
        """What `check` leaves until `init_from` has brought the model's sizes."""
        if (listed := len(self.prefix) + len(self.pattern)) > self.layers:
            raise InputError(
                f"model.prefix and model.pattern need {listed} layers, and model.layers is {self.layers}. "
                "Raise it, or list fewer."
            )
        for options, layers in self.groups:
            try:
                options.check()
            except InputError as error:
                raise InputError(
                    f"In layer {layers[0]} (see model.pattern and model.prefix): {error}"
                ) from None

    def _check_layer(self) -> None:
        if self.block is not None and not (is_dataclass(type(self.block)) and hasattr(self.block, "build")):
            raise InputError(
                "model.block must be an instance of a dataclass with `build(model_config, rngs)`."
            )
        for key, part, name, whole in (
            ("heads", 1 if self.head_width else self.heads, "width", self.width),
            ("kv_heads", self.key_heads, "heads", self.heads),
        ):
            if whole % part:
                fixes = " or ".join(f"model.{key}={size}" for size in nearest(part, divisors(whole)))
                raise InputError(f"model.{key}={part} does not divide model.{name}={whole}. Use {fixes}.")
        if self.head_size % 2 and not self.learned_positions:
            raise InputError(f"RoPE needs an even head width, not {self.head_size}. Set model.head_width.")
        if 0 < self.experts < self.top_k:
            raise InputError(f"model.top_k={self.top_k} exceeds model.experts={self.experts}. Lower it.")
        if self.rope_scaling and self.rope_scaling.low >= self.rope_scaling.high:
            raise InputError("model.rope_scaling.low must be below model.rope_scaling.high.")


class Group(NamedTuple):
    """Layers with the same options, whose weights are stored together."""

    options: ModelOptions
    layers: range


def groups_of(model: Any) -> list[Group]:
    """Those of a model that is built on Treadle's stack, and none for another."""
    return model.groups if hasattr(model, "pattern") and hasattr(model, "prefix") else []
