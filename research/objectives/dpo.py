"""DPO (Rafailov and others, 2023), IPO (Azar and others, 2023) and SimPO (Meng and others, 2024). B batch."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax.nn import log_sigmoid

from treadle.research.objectives import policy
from treadle.research.objectives.objective import Batch, Mean, Model, mean

if TYPE_CHECKING:
    from treadle.research.objectives.config import Dpo

# In nats a token, by precision: how far apart two passes of the same weights may come out.
_ROUNDING = {"float32": 1e-4, "bfloat16": 0.03}


def dpo(
    options: Dpo, model: Model, batch: Batch, reference: Model | None = None
) -> tuple[Mean, dict[str, Mean]]:
    def log_ratio(side: str) -> tuple[jax.Array, jax.Array]:
        """log π(reply | prompt) / π_ref(reply | prompt), and whether it is more than rounding, both [B].

        IPO and SimPO take it per token.
        """
        inputs, targets, weights = (batch[side + name] for name in ("inputs", "targets", "weights"))
        weights = weights.astype(jnp.float32)
        prediction = policy.predict(options, model, inputs, targets, weights)
        nats_BxT, tokens_B, rounding = prediction.cross_entropy, weights.sum(1).clip(1), 0.0
        if reference:
            nats_BxT -= policy.predict(options, reference, inputs, targets, weights).cross_entropy
            rounding = _ROUNDING[model.dtype.name]
        moved_B = (nats_BxT**2 * weights).sum(1) / tokens_B > rounding**2
        return -(nats_BxT * weights).sum(1) / (1 if options.loss == "sigmoid" else tokens_B), moved_B

    (chosen_B, chosen_moved_B), (rejected_B, rejected_moved_B) = log_ratio(""), log_ratio("rejected_")
    beta = options.beta
    if options.loss == "ipo":
        loss_B = (chosen_B - rejected_B - 1 / (2 * beta)) ** 2
    else:
        loss_B = -log_sigmoid(beta * (chosen_B - rejected_B) - options.gamma)

    pairs_B = batch["weights"].any(1)  # The last held-out batch is filled with empty rows.
    logged = {
        "accuracy": (chosen_B > rejected_B) & (chosen_moved_B | rejected_moved_B),
        "margin": beta * (chosen_B - rejected_B),
        "chosen_reward": beta * chosen_B,
        "rejected_reward": beta * rejected_B,
    }
    return mean(loss_B, pairs_B), {name: mean(each_B, pairs_B) for name, each_B in logged.items()}
