"""The next-token objective."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp

from treadle.errors import InputError
from treadle.parallel.regions.vocabulary import weighted_sums
from treadle.parallel.sharding import ways
from treadle.research.objectives.config import CrossEntropy
from treadle.research.objectives.objective import Batch, Mean, Model, mean, spread


def next_token(loss: Callable[[Any], jax.Array] | None = None) -> Callable[..., Any]:
    """Minimizes `loss` of each token's prediction. What is logged and evaluated is the cross-entropy."""

    def objective(model: Model, batch: Batch) -> tuple[Mean, dict[str, Mean]]:
        targets = batch["targets"]
        weights = spread(batch["weights"], targets.shape)
        prediction = model(batch["inputs"], targets, weights)
        if loss is None or not model.training:
            entropy = mean(prediction.cross_entropy, weights)
            return entropy, {"loss": entropy}
        if isinstance(loss, CrossEntropy) and prediction.table is not None and ways(["tensor"]) == 1:
            # Each chunk's gradient is found while its logits are at hand, which spares a matmul.
            def terms(picked: jax.Array, log_z: jax.Array) -> tuple[jax.Array, jax.Array]:
                return loss(SimpleNamespace(cross_entropy=log_z - picked, log_z=log_z)), log_z - picked

            total, nats = weighted_sums(
                prediction.hidden, prediction.table, targets, weights, prediction.project, terms
            )
            return Mean(total, weights.sum()), {"loss": Mean(nats, weights.sum())}
        if jnp.shape(losses := loss(prediction)) != targets.shape:
            raise InputError(
                f"The loss has the shape {jnp.shape(losses)}. Return one for each token, {targets.shape}, "
                "and Treadle takes the mean."
            )
        return mean(losses, weights), {"loss": mean(prediction.cross_entropy, weights)}

    return objective
