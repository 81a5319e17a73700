"""The sections of `model` that size one mechanism each. A section is absent until one of its keys is set."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from treadle.errors import InputError
from treadle.limits import Count, Size
from treadle.parallel.mesh import divisors, nearest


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
class Yarn:
    """YaRN (Peng and others, 2023)."""

    factor: PositiveFloat = 4.0
    """How much the longest wavelengths are stretched."""
    original_length: Size = 4096
    """The sequence length before the stretch."""
    low: PositiveFloat = 1.0
    """Features that turn fewer times than this in `original_length` are stretched in full."""
    high: PositiveFloat = 32.0
    """Features that turn more often than this are left alone."""
    truncate: bool = True
    """Round the ramp between them outward to whole features."""
    gain: PositiveFloat | None = None
    """Multiplies the rotated features. By default 1 + ln(`factor`) / 10."""

    @property
    def magnitude(self) -> float:
        return self.gain or yarn_gain(self.factor)


def yarn_gain(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


@dataclass(frozen=True)
class LongRope:
    """LongRoPE (Ding and others, 2024)."""

    short: tuple[PositiveFloat, ...] = ()
    """The stretch of each wavelength, in sequences of up to `original_length` tokens."""
    long: tuple[PositiveFloat, ...] = ()
    """The same for longer sequences, at all of their positions."""
    original_length: Size = 4096
    """The sequence length before the stretch."""
    gain: PositiveFloat = 1.0
    """Multiplies the rotated features."""
    by_text: bool = True
    """In training and evaluation, each text's own length chooses the stretch. Otherwise `seq_len` does."""


@dataclass(frozen=True)
class Latent:
    """The sizes of latent attention."""

    rank: Size | None = None
    """Width of the latent that keys and values are made from. By default, half of `width`."""
    query_rank: Size | None = None
    """Width of a latent for the queries. By default they have none."""
    rope_width: Size | None = None
    """Features that RoPE turns, added to each head's `head_width`. By default, half as many as those."""
    value_width: Size | None = None
    """Of a head's values. By default, `head_width`."""
    interleaved: bool = True
    """RoPE pairs neighbouring features, as in DeepSeek-V3, and not the two halves."""


@dataclass(frozen=True)
class Delta:
    """The sizes of gated DeltaNet."""

    heads: Size | None = None
    """Value heads, each with a state of `key_width` × `value_width`. By default, the model's `heads`."""
    key_heads: Size | None = None
    """Query and key heads. By default, as many as value heads."""
    key_width: Size | None = None
    """By default, the model's `head_width`."""
    value_width: Size | None = None
    """By default, the model's `head_width`."""
    taps: Annotated[int, Field(ge=1, le=64)] = 4
    """Tokens that the convolution before the recurrence sees."""


@dataclass(frozen=True)
class Clamp:
    """gpt-oss's SwiGLU: gate × sigmoid(`slope` × gate) × (up + 1), of clamped inputs."""

    limit: PositiveFloat = 7.0
    """SwiGLU becomes gpt-oss's, which clamps its inputs at this and adds 1 to the linear one."""
    slope: PositiveFloat = 1.702
    """Multiplies the gate inside its sigmoid."""


@dataclass(frozen=True)
class Router:
    """How a token chooses its experts."""

    score: Literal["softmax", "sigmoid"] = "softmax"
    """What turns the router's logits into gates."""
    bias: bool = False
    """Add a trained bias to the logits."""
    scale: PositiveFloat = 1.0
    """Multiplies the gates."""
    groups: Count = 1
    """Experts form this many groups, each scored by the sum of its best two."""
    top_groups: Count = 1
    """A token chooses among the experts of this many groups."""
    balance_rate: NonNegativeFloat = 0.0
    """Balance by a bias on the choice of experts, which moves this far toward even loads after each step."""

    @property
    def balanced(self) -> bool:
        """Whether there is such a bias. Sigmoid routers always have one, as their checkpoints do."""
        return self.score == "sigmoid" or self.balance_rate > 0

    def check_for(self, experts: int, top_k: int) -> None:
        if self.groups > 1 and (experts % self.groups or experts < 2 * self.groups):
            raise InputError(
                f"model.router.groups={self.groups} does not split model.experts={experts} into equal groups "
                "of two or more. Change either."
            )
        if not top_k * self.groups <= self.top_groups * experts <= self.groups * experts:
            raise InputError(
                f"model.router.top_groups={self.top_groups} must be at most model.router.groups="
                f"{self.groups}, and hold model.top_k={top_k} experts. Change one of them."
            )


@dataclass(frozen=True)
class Shared:
    """An MLP beside the experts, which every token visits."""

    width: Size | None = None
    """Width of an MLP beside the experts, which every token visits. By default, an expert's."""
    gate: bool = False
    """Multiply its output by a sigmoid of the token."""


@dataclass(frozen=True)
class MultiToken:
    """DeepSeek-V3's multi-token prediction."""

    depth: Annotated[int, Field(ge=1, le=16)] = 1
    """Tokens predicted beyond the next, each by a block of its own that runs only in training."""
    weight: NonNegativeFloat = 0.3
    """Of their mean cross-entropy, in what is minimized."""


@dataclass(frozen=True)
class Vision:
    """A vision transformer, and the projector that turns its outputs into tokens."""

    size: Annotated[int, Field(gt=0, le=4096)] = 224
    """Side of the square that images are resized to, in pixels."""
    patch: Size = 16
    """Side of a patch, in pixels."""
    layers: Count = 4
    """Blocks in the encoder."""
    width: Size = 128
    """Size of the encoder's residual stream."""
    heads: Size = 4
    """The encoder's attention heads."""
    mlp_width: Size | None = None
    """By default, 4 × `width`."""
    norm_eps: PositiveFloat = 1e-6
    """Added to the variance."""
    merge: Size = 1
    """The projector makes one token of each square of this many patches a side."""
    projector: Literal["linear", "mlp"] = "linear"
    """One matrix, or two with biases and a GELU between them."""
    per_row: Count = 1
    """The most images in a sequence, in training. Every row pays for this many."""
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    """Taken from red, green and blue, which run from 0 to 1."""
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.5, 0.5, 0.5)
    """They are then divided by this."""
    resample: Literal["bilinear", "bicubic", "lanczos"] = "bilinear"
    """The filter that resizes images."""
    token: Annotated[int, Field(ge=0)] | None = None
    """The id that holds the place of an image's token. By default, one past the vocabulary."""
    before: str = ""
    """Text before each image. It may spell special tokens."""
    after: str = ""
    """Text after each image."""
    tile_edge: Annotated[int, Field(gt=0, le=4096)] | None = None
    """In generation, also show an image in SmolVLM's tiles, with its longer edge at this many pixels."""

    @property
    def patches(self) -> int:
        return (self.size // self.patch) ** 2

    @property
    def tokens(self) -> int:
        """That stand for one image."""
        return self.patches // self.merge**2

    def inputs_of(self, weight: str) -> int:
        """How many vectors of a row the weight of this name multiplies, or 0 if it is the decoder's."""
        return self.per_row * {"vision": self.patches, "projector": self.tokens}.get(
            weight.partition(".")[0], 0
        )

    def placeholder(self, vocab_size: int) -> int:
        return vocab_size if self.token is None else self.token

    def check_sizes(self, vocab_size: int | None) -> None:
        for key, whole, name in (
            ("patch", self.size, f"model.vision.size={self.size}"),
            ("merge", self.size // self.patch, f"the {self.size // self.patch} patches along a side"),
            ("heads", self.width, f"model.vision.width={self.width}"),
        ):
            if whole % (part := getattr(self, key)):
                fixes = " or ".join(f"model.vision.{key}={size}" for size in nearest(part, divisors(whole)))
                raise InputError(f"model.vision.{key}={part} does not divide {name}. Use {fixes}.")
        if vocab_size and (self.token or 0) > vocab_size:
            raise InputError(
                f"model.vision.token={self.token} lies past model.vocab_size={vocab_size}. Leave it out."
            )
