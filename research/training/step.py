"""One update, and one batch of evaluation, as pure functions. They are the same for every layout."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax

from treadle.parallel.sharding import STORAGE, constrain, on_replicas, split_rows, ways
from treadle.research.model.context import context_for
from treadle.research.model.network import Network, Weights
from treadle.research.model.prediction import Prediction, totals

Batch = dict[str, jax.Array]  # "inputs", "targets" and perhaps "weights", each [batch, position]
Loss = Callable[[Prediction], jax.Array]


def gradients(
    network: Network,
    loss: Loss,
    weights: Weights,
    batch: Batch,
    *,
    key: jax.Array,
    microbatches: int,
    separator: jax.Array | None,
    tokenwise: bool = False,
) -> tuple[jax.Array, Weights]:
    """The mean cross-entropy, and the gradient of the mean loss. A tally's "gradient" is its value."""
    batch = _weighted(batch)
    count = jnp.maximum(batch["weights"].sum(), 1)
    rows, length = batch["inputs"].shape
    batch["number"] = jnp.arange(rows * length).reshape(rows, length)
    varying = {
        name: x for name, x in weights.items() if network.weights[name].trained or network.weights[name].tally
    }

    def objective(varying: Weights, part: Batch) -> tuple[jax.Array, jax.Array]:
        context = context_for(part["inputs"], network.compute, separator)
        keys = jax.vmap(jax.vmap(lambda number: jax.random.fold_in(key, number)))(part["number"])
        context = replace(context, keys=keys, penalty=jnp.zeros_like(part["weights"]))
        prediction = Prediction(network(weights | varying, part["inputs"], context), part["targets"])
        share = part["weights"] / count
        total, entropy = totals(prediction, loss, share, tokenwise)
        assert context.penalty is not None
        return total + (context.penalty * share).sum(), entropy

    def microbatch(part: Batch) -> tuple[jax.Array, Weights]:
        found, entropy = jax.grad(objective, has_aux=True)(varying, part)
        return entropy, {
            name: constrain(x, *network.weights[name].axes, spread=STORAGE) for name, x in found.items()
        }

    zeros = (jnp.zeros(()), jax.tree.map(jnp.zeros_like, varying))
    wire = {
        name: network.compute.reduce_dtype if network.weights[name].matrix else jnp.float32
        for name in varying
    }
    return on_replicas(
        lambda own: _accumulate(microbatch, own, microbatches, zeros), batch, (jnp.float32, wire)
    )


def update(
    network: Network,
    optimizer: optax.GradientTransformation,
    weights: Weights,
    moments: Any,
    found: Weights,
    *,
    loss: jax.Array,
    clip_norm: jax.Array,
    cheap_moments: bool = False,
) -> tuple[Weights, Any, dict[str, jax.Array]]:
    """The new weights, optimizer state and metrics. If anything is not finite, the old ones come back.

    `cheap_moments` are worked out again once that is known, in place, which beats keeping a second copy.
    """
    trained = {name: x for name, x in found.items() if network.weights[name].trained}
    norm = optax.tree.norm(trained)
    scale = jnp.where((clip_norm > 0) & (norm > clip_norm), clip_norm / norm, 1)
    before = {name: weights[name] for name in trained}
    changes, new_moments = optimizer.update(optax.tree.scale(scale, trained), moments, before)
    update_norm = optax.tree.norm(changes)
    finite = jnp.isfinite(loss) & jnp.isfinite(norm) & jnp.isfinite(update_norm)
    if cheap_moments:
        known = (finite, scale, trained, moments, changes)
        finite, scale, trained, moments, changes = jax.lax.optimization_barrier(known)
        new_moments = optimizer.update(optax.tree.scale(scale, trained), moments, before)[1]
    new_weights = weights | found | {name: before[name] + changes[name] for name in trained}
    weights, moments = optax.tree.where(finite, (new_weights, new_moments), (weights, moments))

    metrics = {"loss": loss, "grad_norm": norm, "update_norm": update_norm, "skipped": ~finite}
    for name in sorted(found.keys() - trained.keys()):  # Every rank must trace the same program.
        short = name.rpartition(".")[2]
        metrics |= {f"{short}_{how}": getattr(found[name], how)() for how in ("min", "mean", "max")}
    return weights, moments, metrics


def evaluate(
    network: Network,
    weights: Weights,
    batch: Batch,
    byte_lengths: jax.Array,
    *,
    microbatches: int,
    separator: jax.Array | None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The batch's summed cross-entropy in nats, and how many tokens and bytes it covers."""

    def microbatch(part: Batch) -> jax.Array:
        output = network(weights, part["inputs"], context_for(part["inputs"], network.compute, separator))
        return (Prediction(output, part["targets"]).cross_entropy * part["weights"]).sum()

    batch = _weighted(batch)
    counted = batch["weights"] > 0
    nats = on_replicas(lambda own: _accumulate(microbatch, own, microbatches, jnp.zeros(())), batch)
    return nats, counted.sum(), (byte_lengths[batch["targets"]] * counted).sum()


def _weighted(batch: Batch) -> Batch:
    return batch | {"weights": batch.get("weights", jnp.ones_like(batch["inputs"])).astype(jnp.float32)}


def _accumulate(function: Callable[[Batch], Any], batch: Batch, microbatches: int, zeros: Any) -> Any:
    """The sum of `function` over the microbatches. A pipeline takes the whole batch, and splits it itself."""

    def on_rows(part: Batch) -> Any:
        return function({name: constrain(x, "batch", None) for name, x in part.items()})

    if microbatches == 1 or ways(["stage"]) > 1:
        return on_rows(batch)
    parts = {name: constrain(split_rows(x, microbatches), None, "batch", None) for name, x in batch.items()}
    return jax.lax.scan(lambda total, part: (optax.tree.add(total, on_rows(part)), None), zeros, parts)[0]
