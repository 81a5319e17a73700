"""Before training, looks for a part of the user's own that lets a token see what it must not."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treadle.parallel.sharding import RULES
from treadle.research.kernels.plain import ExactKernels
from treadle.research.model.config import own_classes
from treadle.research.model.context import Compute, context_for
from treadle.research.model.network import Network
from treadle.research.model.weights import Weights
from treadle.research.training.placement import Placement
from treadle.terminal import warn

LENGTH = 128  # Longer rows would cost more, and show only a leak that skips this many tokens.
CUTS = 4


def warn_of_leaks(placement: Placement, weights: Weights) -> None:
    """Changes some tokens, and watches the losses of others. It runs in fp32, where a leak is no rounding."""
    config, separator = placement.config, placement.separator
    if not (own := own_classes(config.model)) or config.seq_len < 2:
        return
    network = Network(config.model, placement.mesh, Compute(kernels=ExactKernels()))

    def losses(weights: Weights, tokens_BxT: jax.Array) -> jax.Array:
        context = context_for(tokens_BxT, network.compute, jnp.int32(separator) if config.data.pack else None)
        prediction = network(_stirred(weights, network), tokens_BxT, context)
        prediction.targets = jnp.zeros_like(tokens_BxT)
        return prediction.cross_entropy

    rows = CUTS * int(np.prod([placement.mesh.shape[axis] for axis in RULES["batch"]]))
    length = min(config.seq_len, LENGTH * config.mesh.context * config.mesh.tensor)
    with network.tracing():
        try:
            jax.eval_shape(losses, weights, np.zeros((rows, length), np.int32))
        except (TypeError, ValueError):  # The model takes rows of one length only.
            length = config.seq_len
        run: Any = jax.jit(losses, out_shardings=placement.replicated, compiler_options=placement.options)
        random = np.random.default_rng(0)
        ids = np.setdiff1d(np.arange(min(config.model.vocab_size or 0, 256)), separator).astype(np.int32)
        tokens, others = random.choice(ids, (2, rows, length))
        cuts = np.clip(length * (np.arange(rows) % CUTS + 1) // (CUTS + 1), 1, length - 1)[:, None]
        early = np.arange(length) < cuts
        for each in (tokens, others) if config.data.pack else ():
            each[np.arange(length) == cuts - 1] = separator
        first = np.asarray(run(weights, tokens))

        def leaks(changed: np.ndarray) -> bool:
            moved = np.abs(np.asarray(run(weights, np.where(changed, others, tokens))) - first)
            return bool(moved[~changed].max() > 1e-4 * np.abs(first).max())

        name = " or ".join(dict.fromkeys(each.__name__ for each in own.values()))
        if leaks(~early):
            warn(f"{name} lets a token see later ones, so its loss will flatter. Make its mixing causal.")
        if config.data.pack and leaks(early):
            warn(
                f"{name} lets a token see earlier documents, though data.pack is on. Start what mixes tokens "
                "anew where context.positions is 0."
            )


def _stirred(weights: Weights, network: Network) -> Weights:
    """Output layers and gates often start at zero, which would hide a leak until they have trained."""
    stirred = {}
    for number, (name, each) in enumerate(network.weights.items()):
        # Quicker to compile than a generator of random numbers, and as good for this.
        index = sum(
            jax.lax.broadcasted_iota(jnp.float32, each.shape, at) * (at + 1.37)
            for at in range(len(each.shape))
        )
        noise = jnp.sin((index % 97 + number + 1) ** 2) * (
            0.5 * min(each.shape[-2:]) ** -0.5 if each.matrix else 0.1
        )
        stirred[name] = weights[name] + noise if each.parameter else weights[name]
    return stirred
