"""Distillation (Hinton, Vinyals and Dean, 2015). B batch, T position, N token, V vocabulary, S slice."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.nn import logsumexp, softmax

from treadle.research.model.prediction import Prediction
from treadle.research.objectives.objective import Batch, Mean, Model, mean

if TYPE_CHECKING:
    from treadle.research.objectives.config import Distill


def distill(options: Distill, model: Model, batch: Batch, teacher: Model) -> tuple[Mean, dict[str, Mean]]:
    """Held out, `loss` is the cross-entropy, so that any two students compare, with a teacher or without."""
    if options.on_policy:
        return _on_policy(options, model, batch, teacher)
    inputs, targets, weights = batch["inputs"], batch["targets"], batch["weights"]
    kl_BxT, nats_BxT = token_terms(options, model(inputs, targets, weights), teacher(inputs))
    share = options.cross_entropy
    loss = mean((1 - share) * options.temperature**2 * kl_BxT + share * nats_BxT, weights)
    logged = {"kl": mean(kl_BxT, weights), "cross_entropy": mean(nats_BxT, weights)}
    return loss if model.training else logged["cross_entropy"], logged


def _on_policy(options: Distill, model: Model, batch: Batch, teacher: Model) -> tuple[Mean, dict[str, Mean]]:
    """Held out, `loss` is KL(student ‖ teacher) at temperature 1, whatever the run minimizes."""
    inputs, targets, weights = batch["inputs"], batch["targets"], batch["weights"]
    options = options if model.training else replace(options, kl="reverse", temperature=1.0)
    kl_BxT, _ = token_terms(options, model(inputs, targets, weights), teacher(inputs))
    logged = {"kl": mean(kl_BxT, weights)} | {name: mean(batch[name]) for name in options.row_metrics}
    return mean(options.temperature**2 * kl_BxT, weights), logged


def token_terms(options: Distill, student: Prediction, teacher: Prediction) -> tuple[jax.Array, jax.Array]:
    """Each token's KL(p ‖ q) = E_p[p's logit − q's] − log Z_p + log Z_q, and its cross-entropy.

    One tokenizer may have vocabularies that are padded to two sizes. The KL is over the ids that both have,
    and what the student spends on any others counts against it.
    """

    def on_slice(ours_NxV: jax.Array, theirs_NxV: jax.Array, targets_N: jax.Array, ids_V: jax.Array) -> Any:
        def within(size: int, logits_NxV: jax.Array) -> jax.Array:
            return jnp.where(ids_V < size, logits_NxV, jnp.finfo(jnp.float32).min)

        soft = ours_NxV / options.temperature, jax.lax.stop_gradient(theirs_NxV) / options.temperature
        p, q = soft if options.kl == "reverse" else reversed(soft)
        shared = min(student.vocab_size, teacher.vocab_size)
        own = logsumexp(within(student.vocab_size, soft[0]), -1)
        return {
            "gap": (softmax(within(shared, p)) * (p - q)).sum(-1),
            "target": jnp.where(ids_V == targets_N[:, None], ours_NxV, 0).sum(-1),
        }, {
            "p": logsumexp(within(shared, p), -1),
            "q": logsumexp(within(shared, q), -1),
            "own": own,
            "plain": logsumexp(within(student.vocab_size, ours_NxV), -1),
        }

    sums_BxTxS, log_z_BxTxS = student.reduce(on_slice, teacher)
    log_z = {name: logsumexp(slices, -1) for name, slices in log_z_BxTxS.items()}
    kl_BxT = (softmax(log_z_BxTxS["p"]) * sums_BxTxS["gap"]).sum(-1) - log_z["p"] + log_z["q"]
    if student.vocab_size > teacher.vocab_size:
        kl_BxT += log_z["own"] - log_z["p" if options.kl == "reverse" else "q"]
    return kl_BxT, log_z["plain"] - sums_BxTxS["target"].sum(-1)
