"""Whether a model's cache can be trusted. A user's part may mix tokens and keep no state."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treadle.research.inference.passes import Passes, at_positions
from treadle.research.kernels.plain import ExactKernels
from treadle.research.model.config import own_classes
from treadle.research.model.context import Compute, context_for
from treadle.research.model.network import Network
from treadle.research.model.weights import Weights
from treadle.terminal import say

LENGTH = 256


class CacheCheck:
    """Holds a model with parts of the user's own to its full pass, in fp32.

    Success holds only for those weights: a part that starts at zero hides its fault until it is trained.
    """

    def __init__(self, network: Network, context: int, options: Mapping[str, Any] | None = None):
        self._network, self._context, self._options = network, context, options
        self._failed = False

    def __call__(self, weights: Weights) -> bool:
        if self._failed or not hasattr(self._network.module(weights), "new_cache"):
            return False
        if not own_classes(self._network.model):
            return True
        try:
            if self._agrees(weights, None)[1]:
                return True
            problem = "gives other logits"
        except (TypeError, ValueError, KeyError) as error:  # The full pass may still work.
            problem = f"fails ({str(error).partition(chr(10))[0][:200]})"
        self._failed = True
        say(
            f"With a cache, this model {problem}, so each token or choice takes a full pass. A part that "
            "mixes tokens can keep its state with new_cache (docs/layers.md)."
        )
        return False

    @cached_property
    def _agrees(self) -> Any:
        """Each shard has two rows, of which the second starts with padding. They are read in three calls."""
        network = self._network.like(compute=Compute(kernels=ExactKernels()))
        passes, length = Passes(network, self._context, self._options), max(3, min(self._context, LENGTH))
        tokens = np.random.default_rng(0).integers(network.model.vocab_size, size=(2 * passes.shards, length))
        first, ends = np.tile([0, 1], passes.shards), (length // 2, length - 1, length)

        def compare(weights: Weights, cache: Any, tokens_BxT: jax.Array, first_B: jax.Array) -> Any:
            cached = []
            for start, end in zip((0, *ends), ends, strict=False):
                cache, prediction = passes.advance(weights, cache, tokens_BxT[:, start:end], first_B, start)
                cached.append(at_positions(prediction, jnp.full((len(first_B), 1), end - start - 1)).logits)
            bare = jax.vmap(jnp.roll)(tokens_BxT, -first_B)
            whole = network(weights, bare, context_for(bare, network.compute))
            expected = at_positions(whole, jnp.array(ends[1:]) - 1 - first_B[:, None]).logits
            return cache, (jnp.concatenate(cached[1:], 1), expected)

        def agrees(weights: Weights, _: None) -> tuple[None, jax.Array]:
            cache = passes.empty(weights, len(tokens), length)
            rows = (jnp.asarray(tokens), jnp.asarray(first))
            found, expected = passes.on_replicas(lambda *own: compare(weights, *own), cache, *rows)[1]
            return None, jnp.abs(found - expected).max() <= 1e-4 * jnp.abs(expected).max()

        return passes.updating(agrees)
