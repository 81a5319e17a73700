"""Which experts a token visits, and with what gates. B batch, T position, E experts, K choices."""

import jax
import jax.numpy as jnp

from treadle.research.model.options import ModelOptions
from treadle.research.model.parts import Router


def route(
    logits_BxTxE: jax.Array, bias_E: jax.Array | None, config: ModelOptions
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The choices and their gates, [B, T, K], and each expert's share of the scores, [B, T, E].

    The bias bears on which experts are chosen, and not on their gates.
    """
    router = config.router or Router()
    if router.score == "sigmoid":
        scores_BxTxE = jax.nn.sigmoid(logits_BxTxE)
        shares_BxTxE = _normalized(scores_BxTxE)
    else:
        scores_BxTxE = shares_BxTxE = jax.nn.softmax(logits_BxTxE)
    merits_BxTxE = scores_BxTxE if bias_E is None else scores_BxTxE + bias_E
    if router.top_groups < router.groups:
        grouped = merits_BxTxE.reshape(*merits_BxTxE.shape[:2], router.groups, -1)
        of_groups = _top(grouped, grouped, 2)[1].sum(-1)
        best = _top(of_groups, of_groups, router.top_groups)[0]
        allowed = jax.nn.one_hot(best, router.groups, dtype=bool).any(2)
        merits_BxTxE = jnp.where(allowed[..., None], grouped, -jnp.inf).reshape(merits_BxTxE.shape)
    choices_BxTxK, gates_BxTxK = _top(merits_BxTxE, scores_BxTxE, config.top_k)
    if config.gates_sum_to_one:
        gates_BxTxK = _normalized(gates_BxTxK)
    return choices_BxTxK, router.scale * gates_BxTxK, shares_BxTxE


def rebalance(bias_E: jax.Array, load_E: jax.Array, rate: float) -> jax.Array:
    """The bias after a step (Wang and others, 2024): up for idle experts, and down for busy ones."""
    return bias_E + rate * jnp.sign(load_E.mean() - load_E)


def _normalized(scores: jax.Array) -> jax.Array:
    return scores / (scores.sum(-1, keepdims=True) + 1e-20)  # Sigmoids can all be zero.


def _top(merits: jax.Array, scores: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """The indices of the k largest merits, and their scores. For `lax.top_k`, XLA gathers the batch."""
    indices, values = [], []
    for _ in range(k):
        indices.append(merits.argmax(-1))
        chosen = jax.nn.one_hot(indices[-1], merits.shape[-1], dtype=bool)
        values.append(jnp.where(chosen, scores, 0).sum(-1))
        merits = jnp.where(chosen, -jnp.inf, merits)
    return jnp.stack(indices, -1), jnp.stack(values, -1)
