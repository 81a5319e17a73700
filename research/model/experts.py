"""A mixture of experts with top-k routing, as in Mixtral."""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from treadle.parallel.regions.dropless import dropless
from treadle.parallel.regions.experts import through_experts
from treadle.research.kernels.plain import kernels, using
from treadle.research.model.binding import variables
from treadle.research.model.context import Context, Statistic
from treadle.research.model.layers import MLP, Linear, normal
from treadle.research.model.options import EXPERT_GROUP, ModelOptions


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

    def _dropless(
        self, x_BxTxD: jax.Array, choices: jax.Array, gates: jax.Array, generating: bool
    ) -> jax.Array:
        structure, weights = nnx.split(self.experts)
        # A grouped matmul reads every expert however few the tokens, and only our own layers know of it.
        ours = all(type(each) in (MLP, Linear) for _, each in nnx.iter_modules(self.experts))
        wanted = ours and self.config.expert_kernel == "auto" and not generating
        grouped = wanted and kernels().grouped(x_BxTxD.dtype, self.experts.up.kernel[...], self.config.fp8)

        def apply(own: nnx.State, x: jax.Array, *loads: jax.Array) -> jax.Array:
            with using(grouped(*loads) if grouped else kernels()):
                return nnx.merge(structure, own)(x)

        return dropless(apply, weights, x_BxTxD, choices, gates, bool(grouped))

    def __call__(self, x_BxTxD: jax.Array, context: Context) -> jax.Array:
        config = self.config
        # In fp32, because rounding here would change which experts are chosen.
        logits_BxTxE = jnp.matmul(x_BxTxD.astype(jnp.float32), self.router[...], precision="highest")
        probabilities_BxTxE = jax.nn.softmax(logits_BxTxE)
        choices_BxTxK, gates_BxTxK = _top(probabilities_BxTxE, config.top_k)
        if config.gates_sum_to_one:
            gates_BxTxK /= gates_BxTxK.sum(-1, keepdims=True)
        routed = (x_BxTxD, choices_BxTxK, gates_BxTxK)
        if config.capacity_factor and context.training:
            group = math.gcd(x_BxTxD.shape[1], EXPERT_GROUP)
            out_BxTxD, dropped_BxTxK = through_experts(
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
        context.record(
            self.expert_load, jax.nn.one_hot(choices_BxTxK, config.experts).mean(2) * config.experts
        )
        return out_BxTxD


def _top(scores: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Indices and values of the k largest. XLA would gather the whole batch to run `lax.top_k`."""
    indices, values = [], []
    for _ in range(k):
        indices.append(scores.argmax(-1))
        chosen = jax.nn.one_hot(indices[-1], scores.shape[-1], dtype=bool)
        values.append(jnp.where(chosen, scores, 0).sum(-1))
        scores = jnp.where(chosen, -1, scores)
    return jnp.stack(indices, -1), jnp.stack(values, -1)
