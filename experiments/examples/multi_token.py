"""Multi-token prediction (Gloeckle and others, 2024): a second head predicts the token after the next."""

from dataclasses import dataclass, replace
from typing import Any

from flax import nnx

import treadle


@dataclass(frozen=True)
class TwoHeads(treadle.ModelConfig):
    def build(self, rngs: nnx.Rngs) -> nnx.Module:
        model: Any = super().build(rngs)
        model.ahead = treadle.Linear(self.width, self.width, ("embed", None), rngs, role="matrix")
        return model


@dataclass(frozen=True)
class MultiToken:
    weight: float = 0.3

    def build(self) -> Any:
        def objective(model: Any, batch: dict[str, Any]) -> Any:
            targets, weights = batch["targets"], batch["weights"]
            first = model(batch["inputs"], targets, weights)
            later = targets.at[:, :-1].set(targets[:, 1:])
            second = replace(first, hidden=model.module.ahead(first.hidden), targets=later).cross_entropy
            counted = (0 * weights).at[:, :-1].set(weights[:, 1:]) * (targets != model.separator)
            loss = treadle.mean(first.cross_entropy, weights)
            logged = {"loss": loss, "second_loss": treadle.mean(second, counted)}
            return [loss, treadle.mean(self.weight * second, counted)], logged

        return objective


def recipe() -> treadle.Config:
    config = treadle.recipe("tiny")
    return config.override({"model": TwoHeads(**vars(config.model)), "objective": MultiToken()})
