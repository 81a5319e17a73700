"""How far a few updates move a model's outputs, with no run folder."""

import jax
import jax.numpy as jnp

from treadle.data.feed import open_feed
from treadle.parallel.cluster.start import start
from treadle.research.config import Config
from treadle.research.loop import report
from treadle.research.loop.corpus import open_data
from treadle.research.loop.detached import program_for
from treadle.research.model.context import context_for
from treadle.research.model.weights import Weights
from treadle.terminal import say

PROBED_TOKENS = 2048  # Their logits are held whole.


def movement(config: Config) -> tuple[dict[str, float], dict[str, float]]:
    """The RMS of each layer's output and of the logits at the start, and that of their change by the end.

    It is measured on a batch that no step has seen. The tables keep their first values, because what they
    add is the same at any width, and would hide a layer that has stopped learning.
    """
    start(config.cluster, deterministic=config.deterministic)
    corpus = open_data(config, None)
    program = program_for(config, corpus)
    network, state = program.network, program.initialize()
    report.warn_of_mup(program)
    first = jax.tree.map(jnp.copy, state["weights"])
    with open_feed("numpy", corpus.train, program.batch_sharding) as feed:
        for done in range(config.steps):
            state, results = program.step(state, next(feed), done)
            if results["skipped"]:
                say(f"Step {done + 1} was not finite with {network.parameters:,} parameters.")
                state["weights"] = jax.tree.map(lambda x: x * jnp.nan, state["weights"])
                break
        unseen_BxT = next(feed)["inputs"]

    def outputs(weights: Weights, tokens_BxT: jax.Array) -> list[jax.Array]:
        separator = jnp.int32(program.separator) if config.data.pack else None
        context = context_for(tokens_BxT, network.compute, separator)
        context.activations = []
        logits = network(weights, tokens_BxT, context).logits
        return [x.astype(jnp.float32) for x in (*context.activations, logits)]

    def sizes(first: Weights, last: Weights, tokens_BxT: jax.Array) -> list[jax.Array]:
        tokens_BxT = tokens_BxT[: max(1, PROBED_TOKENS // config.seq_len)]
        tables = {name: x for name, x in first.items() if network.weights[name].role == "table"}
        pairs = zip(outputs(first, tokens_BxT), outputs(last | tables, tokens_BxT), strict=True)
        return [jnp.sqrt(jnp.stack([jnp.mean(old**2), jnp.mean((new - old) ** 2)])) for old, new in pairs]

    arguments = (first, state["weights"], unseen_BxT)
    found = program.compiled("movement", {}, lambda: program.lowered(sizes, arguments, program.replicated))(
        *arguments
    )
    parts = [*(f"layers.{layer}" for layer in range(len(found) - 1)), "logits"]
    before, change = (
        dict(zip(parts, each, strict=True)) for each in zip(*(x.tolist() for x in found), strict=True)
    )
    return before, change
