"""The `model` section of a config."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from treadle.research.config import sections
from treadle.research.model.options import ModelOptions
from treadle.research.model.parts import Vision

if TYPE_CHECKING:
    from flax import nnx

    from treadle.data.images.layout import ImageLayout
    from treadle.data.source import Array
    from treadle.data.tokenizer import Tokenizer
    from treadle.research.model.weights import Weight


@dataclass(frozen=True)
class ModelConfig(ModelOptions):
    """A decoder."""

    def build(self, rngs: nnx.Rngs) -> nnx.Module:
        if self.vision:
            from treadle.research.model.vision import VisionLanguageModel

            return VisionLanguageModel(self, rngs)
        from treadle.research.model.transformer import Transformer

        return Transformer(self, rngs)

    def other_flops(self, weights: Mapping[str, Weight]) -> float:
        """What a row costs beside its tokens, forward and backward: its images."""
        if not (vision := self.vision):
            return 0
        # No gradient need go back through an encoder that is frozen whole.
        backward = any(weight.trained for weight in weights.values() if weight.stack == "vision")
        matmuls = sum(
            weight.size * vision.inputs_of(name) * (2 + 2 * backward + 2 * weight.trained)
            for name, weight in weights.items()
            if weight.role == "matrix"
        )
        attention = 4 * vision.layers * vision.width * vision.patches**2 * (3 if backward else 1)
        return matmuls + vision.per_row * attention


@dataclass(frozen=True)
class StackConfig(ModelConfig):
    """The base for a model that takes no tokens. Its `build` gives it to `treadle.Stack`, for its layers."""

    takes_tokens = False


def image_layout(model: Any, tokenizer: Tokenizer) -> ImageLayout | None:
    """What a `model` section asks of its images, if it reads any."""
    if not (vision := vision_of(model)):
        return None
    from treadle.data.images.layout import ImageLayout

    same = {
        key: getattr(vision, key)
        for key in ("size", "tokens", "before", "after", "mean", "std", "resample", "per_row")
    }
    return ImageLayout(placeholder=vision.placeholder(model.vocab_size or tokenizer.vocab_size), **same)


def image_layout_of(model: Any) -> Callable[[Tokenizer], ImageLayout | None] | None:
    """`image_layout` for a model that reads images, whose tokenizer is not yet known."""
    return partial(image_layout, model) if vision_of(model) else None


def arrays_of(model: Any) -> dict[str, Array]:
    """What a `model` section reads of a batch, beside its tokens."""
    import numpy as np

    from treadle.data.source import Array

    vision = vision_of(model)
    return {"images": Array((vision.per_row, vision.size, vision.size, 3), np.float32)} if vision else {}


def vision_of(model: Any) -> Vision | None:
    """A field of that name in the user's own class is the user's own business."""
    return vision if isinstance(vision := getattr(model, "vision", None), Vision) else None


def own_classes(model: Any) -> dict[str, type]:
    """The user's own classes in a `model` section, by key."""
    return sections.own_classes(sections.to_tree(model, ModelConfig), "model")
