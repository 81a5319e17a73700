"""One update, and one batch of evaluation, as pure functions. They are the same for every layout."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from treadle.errors import InputError
from treadle.parallel.compiled.parts import part
from treadle.parallel.sharding import ways
from treadle.research.model.runtime.network import Network
from treadle.research.model.weights import Weight, Weights
from treadle.research.objectives.objective import Batch, Mean, Terms
from treadle.research.training import diagnostics
from treadle.research.training.accumulation import over_batch, summed_gradients

# An objective's terms for some weights, some rows of the batch, and those rows' numbers.
Run = Callable[[Weights, Batch, jax.Array], Terms]
Metrics = dict[str, jax.Array]
_TAKEN = {
    "step",
    "lr",
    "grad_norm",
    "update_norm",
    "skipped",
    "tokens",
    "seconds",
    "tokens_per_second",
    "mfu",
}


def gradients(
    network: Network, run: Run, weights: Weights, batch: Batch, passes: int
) -> tuple[Metrics, Weights]:
    """The objective's metrics, and the gradient of its mean. A statistic's "gradient" is its own mean."""
    described = {
        name: weight for name, weight in network.weights.items() if weight.trained or weight.role == "state"
    }

    def counts(terms: Terms) -> list[jax.Array]:
        return [mean.number for mean in terms.losses + terms.auxiliary]

    # A part's gradient needs the whole batch's counts. Unless they depend on the model, it is dead code here.
    split = ways(["data"]) > 1 or passes > 1
    whole = split and over_batch(lambda *part: counts(run(weights, *part)), batch, passes)

    def minimized(weights: Weights, *part: Any) -> tuple[jax.Array, Terms]:
        terms = run(weights, *part)
        means = zip(terms.losses + terms.auxiliary, whole or counts(terms), strict=True)
        total = sum((Mean(mean.total, number).value for mean, number in means), jnp.zeros(()))
        kept = Terms([] if "loss" in terms.metrics else terms.losses, [], None, terms.metrics)
        if terms.statistics is None:
            return total, kept
        counted = terms.statistics._replace(total=jnp.zeros(()))
        return total + terms.statistics.total, kept._replace(statistics=counted)

    summed, terms = summed_gradients(network, minimized, weights, described, batch, passes)
    for name in (name for name, weight in described.items() if not weight.trained):
        if terms.statistics is None:
            del summed[name]
        else:  # Whole numbers sum alike on any mesh.
            summed[name] = Mean(summed[name], terms.statistics.number).value
    if taken := sorted(_TAKEN & terms.metrics.keys()):
        raise InputError(f"The objective logs {taken[0]}, which is a name of Treadle's own. Choose another.")
    metrics = {name: metric.value for name, metric in terms.metrics.items()}
    return {"loss": sum((loss.value for loss in terms.losses), jnp.zeros(()))} | metrics, summed


@part("optimizer")
def update(
    network: Network,
    optimizer: optax.GradientTransformationExtraArgs,
    weights: Weights,
    moments: Any,
    gradients: Weights,
    *,
    metrics: Metrics,
    clip_norm: jax.Array,
    cheap_moments: bool = False,
    diagnosed: bool = False,
) -> tuple[Weights, Any, Metrics]:
    """The new weights, optimizer state and metrics. If anything is not finite, the old ones come back.

    `cheap_moments` are worked out again once that is known, in place, which beats keeping a second copy.
    """
    trained = {name: x for name, x in gradients.items() if network.weights[name].trained}
    state = {
        name: _ruled(network.weights[name], weights[name], x)
        for name, x in gradients.items()
        if name not in trained
    }
    norm = optax.tree.norm(trained)
    scale = jnp.where((clip_norm > 0) & (norm > clip_norm), clip_norm / norm, 1)
    before = {name: weights[name] for name in trained}
    changes, new_moments = optimizer.update(
        optax.tree.scale(scale, trained), moments, before, value=metrics["loss"]
    )
    update_norm = optax.tree.norm(changes)
    finite = jnp.isfinite(
        jnp.stack([metrics["loss"], norm, update_norm, *map(jnp.sum, state.values())])
    ).all()
    if cheap_moments:
        known = (finite, scale, trained, moments, changes)
        finite, scale, trained, moments, changes = jax.lax.optimization_barrier(known)
        new_moments = optimizer.update(optax.tree.scale(scale, trained), moments, before)[1]
    new_weights = weights | state | {name: before[name] + changes[name] for name in trained}
    weights, moments = optax.tree.where(finite, (new_weights, new_moments), (weights, moments))
    logged = {"grad_norm": norm, "update_norm": update_norm, "skipped": ~finite}
    for kind, arrays in (("grad_norm", trained), ("update_norm", changes)) if diagnosed else ():
        logged |= diagnostics.norms(kind, arrays, network.weights)
    return weights, moments, metrics | logged | _summaries(state, network.weights, metrics)


def evaluate(run: Run, weights: Weights, batch: Batch, passes: int) -> Terms:
    """The sums and counts of the whole batch."""
    return over_batch(lambda *part: run(weights, *part), batch, passes)


def _ruled(weight: Weight, before: jax.Array, mean: jax.Array) -> jax.Array:
    """A statistic after the step. Its rule sees one layer at a time."""
    if weight.rule is None:
        return mean
    after = (jax.vmap(weight.rule) if weight.layers else weight.rule)(before, mean)
    if after.shape != before.shape:
        raise InputError(f"The rule of {weight.family} changes its shape. Return the shape that it is given.")
    return after.astype(before.dtype)


def _summaries(state: Weights, described: Mapping[str, Weight], taken: Metrics) -> Metrics:
    """Each statistic's least, mean and greatest over all layers, under its last name if no other has that."""
    families = defaultdict(list)
    for name, x in state.items():
        families[described[name].family].append(x.ravel())
    names = [family.rpartition(".")[2] for family in families]
    metrics = {}
    for short, (family, parts) in zip(names, families.items(), strict=True):
        shared = names.count(short) > 1 or any(f"{short}_{how}" in taken for how in ("min", "mean", "max"))
        for how in ("min", "mean", "max"):
            metrics[f"{family if shared else short}_{how}"] = getattr(jnp.concatenate(parts), how)()
    return metrics
