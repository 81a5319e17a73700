"""The `model` section of a config."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from treadle.research import sections
from treadle.research.model.options import ModelOptions

if TYPE_CHECKING:
    from flax import nnx


@dataclass(frozen=True)
class ModelConfig(ModelOptions):
    """A decoder."""

    def build(self, rngs: nnx.Rngs) -> nnx.Module:
        from treadle.research.model.transformer import Transformer

        return Transformer(self, rngs)


def own_classes(model: Any) -> dict[str, type]:
    """The user's own classes in a `model` section, by key."""
    return sections.own_classes(sections.to_tree(model, ModelConfig), "model")
