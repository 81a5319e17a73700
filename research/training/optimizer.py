"""AdamW and Muon."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

if TYPE_CHECKING:
    import optax

    from treadle.research.model.weights import Weight

Decay = Annotated[float, Field(ge=0, lt=1)]
HIDDEN = ("matrix", "router")


@dataclass(frozen=True)
class OptimConfig:
    """When `build` is called, `lr` is the scheduled rate, and the float fields are traced values."""

    name: Literal["adamw", "muon"] = "adamw"
    """Muon updates the hidden matrices, scaled to AdamW's size, and leaves the other weights to AdamW."""
    lr: NonNegativeFloat = 1e-3
    """The peak learning rate."""
    weight_decay: NonNegativeFloat = 0.1
    """Decoupled and multiplied by the learning rate, as in PyTorch. Biases and norms are spared."""
    beta1: Decay = 0.9
    """Adam's first-moment decay, and Muon's momentum."""
    beta2: Decay = 0.95
    """Adam's second-moment decay."""
    eps: PositiveFloat = 1e-8
    """Added to the root of Adam's second moment."""
    mup_width: PositiveInt | None = None
    """muP: the model width at which `lr` was tuned. Other widths scale their matrices' updates to match."""

    def build(self, weights: dict[str, Weight]) -> optax.GradientTransformation:
        import optax

        from treadle.research.training.muon import scale_by_muon

        by_muon = HIDDEN if self.name == "muon" else ()
        labels = {name: "muon" if weight.role in by_muon else "adam" for name, weight in weights.items()}
        directions = {
            "adam": optax.scale_by_adam(self.beta1, self.beta2, self.eps),
            "muon": scale_by_muon(self.beta1, weights),
        }
        scales = {name: self._mup_scale(weights, name, label) for name, label in labels.items()}
        return optax.chain(
            optax.partition(directions, labels),
            optax.stateless(lambda updates, _: {name: x * scales[name] for name, x in updates.items()}),
            optax.add_decayed_weights(
                self.weight_decay, {name: each.matrix for name, each in weights.items()}
            ),
            optax.scale(-self.lr),
        )

    build.cheap_moments = True  # type: ignore[attr-defined]  # The step may work them out twice.

    def _mup_scale(self, weights: dict[str, Weight], name: str, label: str) -> float:
        """Keeps the spectral norm of a matrix's update the same at any width. Tables need nothing."""
        width = mup_width_of(weights, name)
        ratio = self.mup_width / width if self.mup_width and width else 1.0
        return ratio**0.5 if label == "muon" else ratio


def mup_width_of(weights: dict[str, Weight], name: str) -> int | None:
    """The width that muP scales a weight by: its "embed" axis or, if it declares a role, the model's."""
    weight = weights[name]
    if not weight.matrix or weight.role == "table":
        return None
    named = (
        each for each in (weight, *(weights.values() if weight.declared else ())) if "embed" in each.axes
    )
    return next((each.shape[each.axes.index("embed")] for each in named), None)
