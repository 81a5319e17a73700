"""How likely a model was to write each token, as generation runs it. B batch, T position, V vocabulary."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from treadle.research.model.prediction import Prediction
from treadle.research.objectives.objective import Model

if TYPE_CHECKING:
    from treadle.research.objectives.config import Dpo
    from treadle.research.objectives.grpo.config import Grpo


def predict(
    options: Dpo | Grpo, model: Model, inputs: jax.Array, targets: jax.Array, weights: jax.Array
) -> Prediction:
    """With `exact_policy`, each position has the prediction from which generation would draw its token."""
    exact = options.exact_policy
    prediction = model(inputs, targets, weights, exact=exact, auxiliary=options.auxiliary)
    # LongRoPE turns a short text otherwise than a long one, and a long one was short as it began.
    length = inputs.shape[1]
    while exact and (length := model.rope_switch(length)):
        start = (array[:, :length] for array in (inputs, targets, weights))
        early = model(*start, exact=True, auxiliary=False)
        hidden = jnp.concatenate([early.hidden, prediction.hidden[:, length:]], axis=1)
        prediction = replace(prediction, hidden=hidden)
    return prediction


def log_probabilities(prediction: Prediction, temperature: float, vocab_size: int) -> jax.Array:
    """Of the targets, [B, T], where only the ids below `vocab_size` can be drawn."""

    def on_slice(logits_NxV: jax.Array, targets_N: jax.Array, ids_V: jax.Array) -> Any:
        logits_NxV = jnp.where(ids_V < vocab_size, logits_NxV / temperature, jnp.finfo(jnp.float32).min)
        picked_N = jnp.where(ids_V == targets_N[:, None], logits_NxV, 0).sum(-1)
        return picked_N, jax.nn.logsumexp(logits_NxV, -1)

    picked_BxTxS, log_z_BxTxS = prediction.reduce(on_slice)
    return picked_BxTxS.sum(-1) - jax.nn.logsumexp(log_z_BxTxS, -1)
