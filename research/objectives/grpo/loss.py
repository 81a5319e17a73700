"""Group relative policy optimization (Shao et al. 2024), with the losses of DAPO and Dr. GRPO.

B batch, T position, P prompts, G completions of a prompt.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from treadle.errors import InputError
from treadle.parallel.sharding import RULES, ways
from treadle.research.model.sharing import Sharing
from treadle.research.objectives import policy
from treadle.research.objectives.objective import Batch, Mean, Model, mean

if TYPE_CHECKING:
    from treadle.research.objectives.grpo.config import Grpo


def deviations(rewards_PxG: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each reward less its group's mean, and each group's standard deviation. NaN counts in neither."""
    scored_PxG = ~np.isnan(rewards_PxG)
    count_P = scored_PxG.sum(1)
    differ_P = np.fmax.reduce(rewards_PxG, 1) > np.fmin.reduce(rewards_PxG, 1)
    centered_PxG = rewards_PxG - (np.nansum(rewards_PxG, 1) / count_P.clip(1))[:, None]
    centered_PxG[~(scored_PxG & differ_P[:, None])] = 0  # The mean of equal numbers may be rounded off them.
    return centered_PxG, np.sqrt((centered_PxG**2).sum(1) / (count_P - 1).clip(1))


def advantages(rewards_PxG: np.ndarray, config: Grpo) -> np.ndarray:
    """How much better each completion is than the others of its prompt."""
    centered_PxG, spread_P = deviations(rewards_PxG)
    scaled = config.normalize != "dr_grpo" if config.scale_rewards is None else config.scale_rewards
    return centered_PxG / (spread_P[:, None] + 1e-4) if scaled else centered_PxG


def grpo(config: Grpo) -> Callable[..., Any]:
    low, high = 1 - config.epsilon, 1 + (config.epsilon_high or config.epsilon)

    def log_probabilities(model: Model, batch: Batch) -> jax.Array:
        """At the temperature of the rollouts, and 0 outside the completions."""
        rows = [batch[name] for name in ("inputs", "targets", "weights")]
        if sharing := _sharing(config, model, *rows):
            prediction = model(*map(sharing.pack, rows), exact=True, auxiliary=False, sharing=sharing)
        else:
            prediction = policy.predict(config, model, *rows)
        ids = (config.exact_policy and model.written_ids) or prediction.vocab_size
        logs_BxT = policy.log_probabilities(prediction, config.temperature, ids)
        if sharing:  # Rows that are no group's would not fit, and must not pass for right.
            logs_BxT = sharing.unpack(logs_BxT) + jnp.where(sharing.fits, 0, jnp.nan)
        return logs_BxT * batch["weights"]

    def objective(model: Model, batch: Batch, reference: Model | None = None) -> tuple[Mean, dict[str, Mean]]:
        weights_BxT, advantage_Bx1 = batch["weights"], batch["advantages"][:, None]
        new_BxT = log_probabilities(model, batch)
        old_BxT = batch["log_probabilities"] if config.span > 1 else jax.lax.stop_gradient(new_BxT)
        ratio_BxT = jnp.exp(new_BxT - old_BxT)
        plain_BxT, clipped_BxT = ratio_BxT * advantage_Bx1, jnp.clip(ratio_BxT, low, high) * advantage_Bx1
        loss_BxT = -jnp.minimum(plain_BxT, clipped_BxT)
        logged = {"clipped": mean(clipped_BxT < plain_BxT, weights_BxT)}

        if config.beta:
            if reference is None:
                raise InputError("An earlier step has a KL term and the last has none. Keep beta above 0.")
            gap_BxT = log_probabilities(reference, batch) - new_BxT
            kl_BxT = (jnp.expm1(gap_BxT) - gap_BxT) * (ratio_BxT if config.unbiased_kl else 1)
            loss_BxT += config.beta * kl_BxT
            logged["kl"] = mean(kl_BxT, weights_BxT)

        sums_B, lengths_B = (loss_BxT * weights_BxT).sum(1), weights_BxT.sum(1)
        loss = {
            "grpo": mean(sums_B / jnp.maximum(lengths_B, 1)),
            "dapo": mean(loss_BxT, weights_BxT),
            "dr_grpo": mean(sums_B / (config.max_tokens or weights_BxT.shape[1])),
        }[config.normalize]
        logged |= {
            name: mean(jnp.nan_to_num(batch[name]), ~jnp.isnan(batch[name])) for name in config.row_metrics
        }
        return loss, logged | {"entropy": mean(batch["entropy"], lengths_B)}

    return objective


def _sharing(
    config: Grpo, model: Model, inputs_BxT: jax.Array, targets_BxT: jax.Array, weights_BxT: jax.Array
) -> Sharing | None:
    """Among those completions of a prompt that a device takes at once, if that leaves shorter rows."""
    if not (config.shares_prompts and config.max_tokens and model.can_share):
        return None
    rows, length = math.gcd(config.group_size, len(inputs_BxT) // ways(RULES["batch"])), inputs_BxT.shape[1]
    unit = math.lcm(4, ways(["tensor"]))
    packed = unit * math.ceil((length + (rows - 1) * config.max_tokens) / rows / unit)
    if packed >= length:
        return None
    return Sharing.of(jnp.stack([inputs_BxT, targets_BxT], -1), weights_BxT > 0, rows, packed)
