"""A mixture of experts. B batch, T position, D width, E experts, K choices."""

import math
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from treadle.parallel.regions.experts import dropless, through_experts
from treadle.research.kernels.plain import kernels, using
from treadle.research.model.context import Context, Statistic
from treadle.research.model.layers import MLP, Linear, normal, projections
from treadle.research.model.low_rank import LowRank
from treadle.research.model.options import EXPERT_GROUP, ModelOptions
from treadle.research.model.parts import Router
from treadle.research.model.runtime.binding import variables


class Experts(nnx.Module):
    def __init__(self, config: ModelOptions, rngs: nnx.Rngs):
        self.config = config
        self.experts = MLP(config, rngs, experts=config.experts)
        for weight in variables(self.experts).values():
            weight.set_metadata("share", config.top_k / config.experts)
        std = config.init_std or config.width**-0.5
        self.router = normal(rngs, (config.width, config.experts), std, ("embed", None), "router")
        self.expert_load = Statistic(jnp.zeros(config.experts))  # 1 is an even share.
        self.expert_drops = Statistic(jnp.zeros(()))
        routing, shared = config.router or Router(), config.shared
        self.router_bias = nnx.Param(jnp.zeros(config.experts), role="bias") if routing.bias else None
        rule = partial(rebalance, rate=routing.balance_rate)
        self.balance_bias = Statistic(jnp.zeros(config.experts), rule) if routing.balanced else None
        self.shared = (
            MLP(replace(config, mlp_width=shared.width or config.mlp_size), rngs) if shared else None
        )
        widen, _ = projections(config, rngs)
        self.shared_gate = widen(1, None, bias=False, fp8=False) if shared and shared.gate else None

    def _dropless(
        self, x_BxTxD: jax.Array, choices: jax.Array, gates: jax.Array, generating: bool
    ) -> jax.Array:
        structure, weights = nnx.split(self.experts)
        # A grouped matmul reads every expert however few the tokens, and only our own layers know of it.
        ours = all(type(module) in (MLP, Linear, LowRank) for _, module in nnx.iter_modules(self.experts))
        wanted = ours and self.config.expert_kernel == "auto" and not generating
        grouped = wanted and kernels().grouped(x_BxTxD.dtype, self.experts.up.kernel[...], self.config.fp8)

        def apply(own: nnx.State, x: jax.Array, gates: jax.Array, *loads: jax.Array) -> jax.Array:
            experts = nnx.merge(structure, own)
            with using(grouped(*loads) if grouped else kernels()):
                if ours and experts.down.bias is None:  # The gates' gradient then needs none of the outputs.
                    return experts.down((experts.hidden(x) * gates).astype(x.dtype))
                return (experts(x) * gates).astype(x.dtype)

        return kernels().form_of(dropless)(apply, weights, x_BxTxD, choices, gates, bool(grouped))

    def __call__(self, x_BxTxD: jax.Array, context: Context) -> jax.Array:
        config = self.config
        # In fp32, because rounding here would change which experts are chosen.
        logits_BxTxE = kernels().exact_matmul(x_BxTxD, self.router[...])
        if self.router_bias is not None:
            logits_BxTxE += self.router_bias[...]
        bias_E = None if self.balance_bias is None else self.balance_bias[...]
        choices_BxTxK, gates_BxTxK, probabilities_BxTxE = route(logits_BxTxE, bias_E, config)
        routed = (x_BxTxD, choices_BxTxK, gates_BxTxK)
        if config.capacity_factor and context.training:
            group = math.gcd(x_BxTxD.shape[1], EXPERT_GROUP)
            out_BxTxD, dropped_BxTxK = kernels().form_of(through_experts)(
                self.experts,
                *routed,
                count=config.experts,
                group=group,
                capacity_factor=config.capacity_factor,
            )
            context.record(self.expert_drops, dropped_BxTxK.mean(2))
        else:
            out_BxTxD = self._dropless(*routed, generating=context.cache is not None)
        # Switch's balance loss, but with the last step's global loads: it is then a plain sum over tokens,
        # the same however the batch is split.
        balance_BxT = probabilities_BxTxE @ self.expert_load[...]
        context.add_loss(config.balance_loss / config.layers * balance_BxT, masked=False)
        load_BxTxE = jax.nn.one_hot(choices_BxTxK, config.experts).mean(2) * config.experts
        context.record(self.expert_load, load_BxTxE)
        if self.balance_bias is not None:  # Counts, which sum alike on any mesh: the rule reads their signs.
            context.record(self.balance_bias, jax.nn.one_hot(choices_BxTxK, config.experts).sum(2))
        if self.shared is None:
            return out_BxTxD
        share_BxTx1 = 1 if self.shared_gate is None else jax.nn.sigmoid(self.shared_gate(x_BxTxD))
        return out_BxTxD + share_BxTx1 * self.shared(x_BxTxD)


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
