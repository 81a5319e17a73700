"""The decoder's options, layer by layer. Every family of models is a choice of them."""

from __future__ import annotations

from dataclasses import dataclass, is_dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, PositiveFloat

from treadle.errors import InputError
from treadle.keys import FREE, OPTIONS, RUNNING
from treadle.limits import Count, Size
from treadle.parallel.mesh import divisors, nearest
from treadle.research.model.parts import (
    Clamp,
    Delta,
    Latent,
    LongRope,
    MultiToken,
    RopeScaling,
    Router,
    Shared,
    Vision,
    Yarn,
)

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
    "scale_embeddings",
    "logit_cap",
    "multi_token",
    "vision",
)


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
    """By default, 4 × width for GELU, and 8/3 × width rounded up to a multiple of 32 for the gated kinds."""
    activation: Literal["swiglu", "geglu", "gelu", "gelu_exact"] = "swiglu"
    """`gelu` is GPT-2's tanh form, and `geglu` gates with it."""
    norm: Literal["rms", "layer", "layer_no_bias"] = "rms"
    """RMSNorm, or LayerNorm with or without a bias."""
    norm_eps: PositiveFloat = 1e-5
    """Added to the variance."""
    qk_norm: bool | Literal["whole"] = False
    """RMSNorm on queries and keys: `true` for each head's, `whole` for all heads together."""
    bias: Literal["none", "qkv", "attention", "mlp", "all"] = "none"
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
    fp8: Annotated[bool | Literal["mx"], RUNNING] = False
    """Run the blocks' matmuls in fp8, with a scale for each tensor, or with `mx` for each 32 numbers."""
    remat: Annotated[Literal["none", "light", "mlp", "full", "offload"], FREE, RUNNING] = "none"
    """What the backward pass recomputes: nothing, all but matmuls, the MLP too, or the whole block.
    `offload` is `light` with the saved values in host memory."""
    scan: Annotated[bool, FREE, RUNNING] = False
    """Compile one block and loop over it, instead of unrolling the stack."""
    attention: Annotated[Literal["auto", "cudnn", "xla"], FREE, RUNNING] = "auto"
    """The attention kernel. `auto` is cuDNN's flash attention for bf16 on a GPU."""
    block: Any = None
    """Your own block: a dataclass whose `build(model_config, rngs)` returns a module."""
    pattern: Annotated[tuple[dict[str, Any], ...], OPTIONS] = ()
    """Layers that differ, such as `[{"window": 128}, {}]`. Each entry overrides these options for one layer,
    and the list repeats."""
    prefix: Annotated[tuple[dict[str, Any], ...], OPTIONS] = ()
    """Entries for the first layers, which come before the pattern and count toward `layers`."""
    mixer: Literal["attention", "latent", "delta"] = "attention"
    """What mixes tokens: attention, DeepSeek's latent attention, or gated DeltaNet."""
    latent: Latent | None = None
    """The sizes for `mixer=latent`."""
    delta: Delta | None = None
    """The sizes for `mixer=delta`."""
    norm_place: Literal["before", "after", "both"] = "before"
    """Norm what the mixer and the MLP read, what they add to the residual stream, or both."""
    parallel: bool = False
    """The mixer and the MLP both read the block's input."""
    score_scale: PositiveFloat | None = None
    """Multiplies attention's scores. By default, 1/√(a key's width)."""
    score_cap: PositiveFloat | None = None
    """A soft cap on attention's scores: cap × tanh(score / cap)."""
    sinks: bool = False
    """Each head has a trained score for attending to nothing."""
    attention_gate: bool = False
    """Multiply the heads' outputs by a sigmoid of the token."""
    rope_share: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The share of a head's features that RoPE turns; 0 for a layer without positions."""
    rope_linear: PositiveFloat | None = None
    """Linear scaling: stretch every wavelength of RoPE by this."""
    yarn: Yarn | None = None
    """YaRN's scaling of RoPE."""
    longrope: LongRope | None = None
    """LongRoPE's scaling of RoPE."""
    clamp: Clamp | None = None
    """gpt-oss's clamped SwiGLU."""
    router: Router | None = None
    """How tokens choose experts. By default as in Mixtral."""
    shared: Shared | None = None
    """A shared expert."""
    scale_embeddings: bool = False
    """Multiply the embeddings by √width."""
    logit_cap: PositiveFloat | None = None
    """A soft cap on the logits."""
    multi_token: MultiToken | None = None
    """Multi-token prediction."""
    vision: Vision | None = None
    """An encoder of images."""
    expert_kernel: Annotated[Literal["auto", "xla"], FREE, RUNNING] = "auto"
    """For dropless experts. `auto` is Mosaic's, [where it can serve](../reference/kernels.md#experts)."""
    mask: Literal["causal", "full", "prefix"] = "causal"
    """What a token [attends to](../guides/own-data.md#attention-that-sees-ahead): earlier ones, its whole
    document, or earlier ones and all of its prompt."""

    @property
    def key_heads(self) -> int:
        if self.mixer == "delta":
            return self.delta_sizes.key_heads
        return self.heads if self.mixer == "latent" else self.kv_heads or self.heads

    @property
    def head_size(self) -> int:
        return self.head_width or self.width // self.heads

    @property
    def mlp_size(self) -> int:
        return self.mlp_width or (-(-self.width // 12) * 32 if self.gated else 4 * self.width)

    @property
    def gated(self) -> bool:
        return self.activation in ("swiglu", "geglu")

    @property
    def qkv_bias(self) -> bool:
        return self.bias in ("qkv", "attention", "all")

    @property
    def latent_sizes(self) -> Any:
        """`latent`, with its defaults worked out."""
        rope_width = -(-self.head_size // 4) * 2
        sizes = {"rank": -(-self.width // 2), "rope_width": rope_width, "value_width": self.head_size}
        return _filled(self.latent or Latent(), sizes)

    @property
    def delta_sizes(self) -> Any:
        """`delta`, with its defaults worked out."""
        sizes = {"heads": self.heads, "key_width": self.head_size, "value_width": self.head_size}
        delta = _filled(self.delta or Delta(), sizes)
        return _filled(delta, {"key_heads": delta.heads})

    @property
    def key_size(self) -> int:
        """Of one head's queries and keys, in attention."""
        return self.head_size + (self.latent_sizes.rope_width if self.mixer == "latent" else 0)

    @property
    def value_size(self) -> int:
        return self.latent_sizes.value_width if self.mixer == "latent" else self.head_size

    @property
    def rope_size(self) -> int:
        """The features of a head that RoPE turns."""
        if self.learned_positions or self.mixer == "delta":
            return 0
        return int(self.rope_share * (self.key_size - self.head_size or self.head_size))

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

    @property
    def each_layer(self) -> list[ModelOptions]:
        by_layer = {layer: options for options, layers in self.groups for layer in layers}
        return [by_layer[layer] for layer in range(self.layers)]

    @property
    def encoder(self) -> ModelOptions:
        """Those of the encoder's blocks, which are run as the decoder's are."""
        assert self.vision
        sizes = {
            key: getattr(self.vision, key) for key in ("layers", "width", "heads", "mlp_width", "norm_eps")
        }
        running = {key: getattr(self, key) for key in ("init_std", "remat", "scan", "attention")}
        return ModelOptions(
            activation="gelu", norm="layer", bias="all", rope_share=0, mask="full", **sizes, **running
        )

    def attention_flops(self, seq_len: int) -> float:
        """A token's share of the forward pass that is no matmul with a weight. Hidden keys count nothing."""
        layers = self.each_layer
        layers += layers[-1:] * (self.multi_token.depth if self.multi_token else 0)
        return sum(layer._mixer_flops(seq_len) for layer in layers)

    def _mixer_flops(self, seq_len: int) -> float:
        if self.mixer == "delta":  # As a recurrence: it reads its state twice and writes it once.
            delta = self.delta_sizes
            channels = 2 * delta.key_heads * delta.key_width + delta.heads * delta.value_width
            return 6 * delta.heads * delta.key_width * delta.value_width + 2 * delta.taps * channels
        keys = keys_seen(seq_len, self.window, both_ways=self.mask == "full")
        return 2 * self.heads * (self.key_size + self.value_size) * keys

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
        if self.vision:
            self.vision.check_sizes(self.vocab_size)
        if (listed := len(self.prefix) + len(self.pattern)) > self.layers:
            raise InputError(
                f"model.prefix and model.pattern need {listed} layers, and model.layers is {self.layers}. "
                "Raise it, or list fewer."
            )
        for options, _ in self.groups:
            pairs, longrope = options.rope_size // 2, options.longrope
            if longrope and pairs and not len(longrope.short) == len(longrope.long) == pairs:
                raise InputError(
                    f"model.longrope.short and model.longrope.long each need {pairs} numbers, one for each "
                    "pair of features that RoPE turns."
                )
        for mixer in ("latent", "delta"):
            if getattr(self, mixer) and all(group.options.mixer != mixer for group in self.groups):
                raise InputError(
                    f"model.{mixer} is set, but no layer uses it. Set model.mixer={mixer}, "
                    f"or model.{mixer}=none."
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
        shared_heads = ("kv_heads", self.key_heads, "heads", self.heads)
        if self.mixer == "delta":
            shared_heads = ("delta.key_heads", self.key_heads, "delta.heads", self.delta_sizes.heads)
        for key, part, name, whole in (
            ("heads", 1 if self.head_width else self.heads, "width", self.width),
            shared_heads,
        ):
            if whole % part:
                fixes = " or ".join(f"model.{key}={size}" for size in nearest(part, divisors(whole)))
                raise InputError(f"model.{key}={part} does not divide model.{name}={whole}. Use {fixes}.")
        if 0 < self.experts < self.top_k:
            raise InputError(f"model.top_k={self.top_k} exceeds model.experts={self.experts}. Lower it.")
        if self.experts and self.router:
            self.router.check_for(self.experts, self.top_k)
        if self.mixer == "delta" and self.mask != "causal":
            raise InputError(
                f"DeltaNet cannot see ahead, as model.mask={self.mask} asks. Give it mask=causal."
            )
        if self.clamp and self.activation != "swiglu":
            raise InputError(f"model.clamp is for SwiGLU, not {self.activation}. Set model.clamp=none.")
        self._check_rope()

    def _check_rope(self) -> None:
        if self.rope_size % 2:
            key = "latent.rope_width" if self.mixer == "latent" else "head_width"
            share = " or model.rope_share" if self.rope_share < 1 else ""
            raise InputError(f"RoPE needs an even head width, not {self.rope_size}. Set model.{key}{share}.")
        scalings = [key for key in ("rope_scaling", "rope_linear", "yarn", "longrope") if getattr(self, key)]
        if scalings[1:]:
            raise InputError(f"model.{scalings[0]} and model.{scalings[1]} both scale RoPE. Set one to none.")
        if self.rope_scaling and self.rope_scaling.low >= self.rope_scaling.high:
            raise InputError("model.rope_scaling.low must be below model.rope_scaling.high.")
        if self.yarn and self.yarn.low > self.yarn.high:  # Kimi-K2's are equal, which makes the ramp a step.
            raise InputError("model.yarn.low must not be above model.yarn.high.")
        if self.yarn and self.rope_theta <= 1:
            raise InputError("model.yarn needs wavelengths that grow. Raise model.rope_theta above 1.")


def _filled(section: Any, defaults: dict[str, int]) -> Any:
    return replace(section, **{key: getattr(section, key) or value for key, value in defaults.items()})


class Group(NamedTuple):
    """Layers with the same options, whose weights are stored together."""

    options: ModelOptions
    layers: range


def groups_of(model: Any) -> list[Group]:
    """Those of a model that is built on Treadle's stack, and none for another."""
    return model.groups if hasattr(model, "pattern") and hasattr(model, "prefix") else []


def masks_of(model: Any) -> set[str]:
    return {options.mask for options, _ in groups_of(model)}


def keys_seen(length: int, window: int | None, *, both_ways: bool) -> float:
    """By a query, on average. Those of a prefix depend on the data, and count as a causal mask's."""
    window = min(window or length, length)
    return (window - window**2 / 2 / length) * (2 if both_ways else 1)


def rope_limits(model: Any) -> list[int]:
    """The lengths past which LongRoPE turns all of a text's positions otherwise."""
    return [options.longrope.original_length for options, _ in groups_of(model) if options.longrope]


def rope_reach(model: Any, length: int) -> int:
    """How long a text of `length` tokens can grow before it passes one of the `rope_limits`."""
    return min((limit for limit in rope_limits(model) if limit >= length), default=2**30)


def stretched_context(model: Any, context: int) -> int:
    """`context`, or the length to which YaRN stretches the model if that is more."""
    yarns = [options.yarn for options, _ in groups_of(model) if options.yarn and options.rope_size]
    return max(context, min((int(yarn.factor * yarn.original_length) for yarn in yarns), default=0))
