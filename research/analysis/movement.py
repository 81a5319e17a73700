"""How far a few updates move a model's outputs, with no run folder."""

import jax
import jax.numpy as jnp

from treadle.data.feed import open_feed
from treadle.parallel.cluster.start import start
from treadle.research.config.run import Config
from treadle.research.loop.experiment import Experiment
from treadle.research.model.context import context_for
from treadle.research.model.weights import Weights
from treadle.research.objectives.objective import Batch
from treadle.terminal import say

PROBED_TOKENS = 2048  # Their logits are held whole.


def movement(config: Config) -> tuple[dict[str, float], dict[str, float]]:
    """The RMS of each layer's output and of the logits at the start, and that of their change by the end.

    It is measured on a batch that no step has seen. The tables keep their first values, because what they
    add is the same at any width, and would hide a layer that has stopped learning.
    """
    start(config.cluster, deterministic=config.deterministic)
    experiment = Experiment(config)
    batches, program = experiment.corpus.readable, experiment.detached()
    network, state = program.network, program.initialize()
    first = jax.tree.map(jnp.copy, state["weights"])
    with open_feed("numpy", batches, program.batch_sharding) as feed:
        for done in range(config.steps):
            state, results = program.step(state, next(feed), done)
            if results["skipped"]:
                say(f"Step {done + 1} was not finite with {network.parameters:,} parameters.")
                state["weights"] = jax.tree.map(lambda x: x * jnp.nan, state["weights"])
                break
        unseen = next(feed)

    def outputs(weights: Weights, rows: Batch) -> list[jax.Array]:
        separator = jnp.int32(program.separator) if config.data.pack else None
        context = context_for(rows["inputs"], network.compute, separator)
        context.activations, context.arrays, context.outputs_only = [], rows, True
        logits = network(weights, rows["inputs"], context).logits
        return [x.astype(jnp.float32) for x in (*context.activations, logits)]

    def sizes(first: Weights, last: Weights, batch: Batch) -> list[jax.Array]:
        rows = {name: x[: max(1, PROBED_TOKENS // config.seq_len)] for name, x in batch.items()}
        tables = {name: x for name, x in first.items() if network.weights[name].role == "table"}
        pairs = zip(outputs(first, rows), outputs(last | tables, rows), strict=True)
        return [jnp.sqrt(jnp.stack([jnp.mean(old**2), jnp.mean((new - old) ** 2)])) for old, new in pairs]

    arguments = (first, state["weights"], unseen)
    measured = program.compiled(
        "movement", {}, lambda: program.lowered(sizes, arguments, program.replicated)
    )(*arguments)
    parts = [*(f"layers.{layer}" for layer in range(len(measured) - 1)), "logits"]
    before, change = (
        dict(zip(parts, values, strict=True)) for values in zip(*(x.tolist() for x in measured), strict=True)
    )
    return before, change
