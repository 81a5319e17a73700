"""Before training, looks for a part of the user's own that lets a token see what it must not.

It changes some tokens, and watches the others. It runs in fp32, where a leak is no rounding.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treadle.data.corpus import BatchSource
from treadle.errors import InputError
from treadle.parallel.sharding import RULES
from treadle.research.config.declared import DeclaredPart
from treadle.research.kernels.plain import ExactKernels
from treadle.research.loop.changes import under
from treadle.research.model.context import Compute
from treadle.research.model.options import groups_of
from treadle.research.model.runtime.network import Network
from treadle.research.model.weights import Weights
from treadle.research.objectives.config import source_of
from treadle.research.objectives.next_token import next_token
from treadle.research.objectives.objective import Model
from treadle.research.training.program import Program
from treadle.terminal import warn

CUTS = 8  # The places in a row at which it parts earlier tokens from later ones.
TOLERANCE = 1e-4
_ROWS = (
    "mixes the rows of a batch, so results would depend on the mesh and on microbatches. For a mean over the "
    "batch, use treadle.Statistic or treadle.mean (docs/guides/layers.md)."
)


def refuse_leaks(program: Program, weights: Weights) -> None:
    config = program.config
    parts = [part for key, part in config.own_parts().items() if under(key, "model", "objective", "loss")]
    name = " or ".join(dict.fromkeys(type(part).__name__ for part in parts))
    if not name or config.seq_len < 2:
        return
    network = program.network.like(compute=Compute(kernels=ExactKernels()))
    objective = replace(program.objective, network=network)
    if (
        type(source_of(config.objective)) is not BatchSource
    ):  # It cannot read these rows, so only the model is tried.
        objective = replace(objective, function=next_token(), frozen={}, bases=())
    # In training, full experts rightly let one document crowd out the next.
    crowds = config.data.pack and any(group.options.capacity_factor for group in groups_of(config.model))

    @network.tracing()
    def results(weights: Weights, frozen: Any, tokens_BxT: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each token's cross-entropy, in training and in evaluation, and the sums of what is minimized."""
        weights, rows_B, key = _stirred(weights, network), jnp.arange(len(tokens_BxT)), jax.random.PRNGKey(0)
        separator, keys = jnp.int32(program.separator), [None] if crowds else [key, None]
        models = [Model(network, weights, rows_B, separator, config.data.pack, given) for given in keys]
        batch = {"inputs": tokens_BxT, "targets": jnp.roll(tokens_BxT, -1, 1)}
        terms = objective(weights, frozen, batch, rows_B, separator, key)
        sums = jnp.array([(mean.total, mean.number) for mean in terms.losses + terms.auxiliary])
        losses = [model(tokens_BxT, jnp.zeros_like(tokens_BxT)).cross_entropy for model in models]
        return jnp.stack(losses, -1), sums

    rows = max(2, math.prod(program.mesh.shape[axis] for axis in RULES["batch"]))
    ids = np.setdiff1d(np.arange(min(config.model.vocab_size or 0, 256)), program.separator)
    tokens, others = np.random.default_rng(0).choice(ids.astype(np.int32), (2, rows, config.seq_len))
    lowered = program.lowered(results, (weights, program.frozen, tokens), program.replicated)
    compiled = program.compiled("probe", {}, lambda: lowered)
    probe = _Probe(lambda given: jax.device_get(compiled(weights, program.frozen, given)), tokens, others)

    if probe.mixes_rows():
        raise InputError(f"{name} {_ROWS}")
    if not probe.sums_add_up():
        if program.mesh.shape["data"] > 1 or program.microbatches > 1:
            raise InputError(f"{name} {_ROWS}")
        warn(f"{name} {_ROWS} Here the batch is taken whole, so the result is right.")
    if not any(DeclaredPart(part).bidirectional for part in parts) and probe.sees_later():
        raise InputError(
            f"{name} lets a token see later ones, so its loss would flatter. Make its mixing causal. If it "
            "is meant to, give its class the attribute `bidirectional = True`."
        )
    if config.data.pack and probe.sees_other_documents(program.separator):
        raise InputError(
            f"{name} lets a token see earlier documents, though data.pack is on. Start what mixes tokens "
            "anew where context.positions is 0, or set data.pack=false."
        )


class _Probe:
    def __init__(self, run: Callable[[np.ndarray], Any], tokens: np.ndarray, others: np.ndarray):
        """`run` gives each token's loss, and the objective's sums."""
        self._run, self._tokens, self._others = run, tokens, others
        rows, length = tokens.shape
        self._upper = np.broadcast_to(np.arange(rows)[:, None] < rows // 2, tokens.shape)
        # One token over and over moves a mean of many, as other random tokens would not.
        self._repeated = np.full_like(tokens, tokens[0, -1])
        places = np.arange(-(-CUTS // rows) * rows) % CUTS + 1
        cuts = np.clip(length * places // (CUTS + 1), 1, length - 1)
        self._early = [np.arange(length) < some[:, None] for some in cuts.reshape(-1, rows)]

    def mixes_rows(self) -> bool:
        return self._moves(self._upper, self._tokens, self._repeated)

    def sums_add_up(self) -> bool:
        """If rows do not mix, sums over them do, however unlike the rows are."""
        changes = (False, self._upper, ~self._upper, True)
        sums = np.array([self._run(np.where(rows, self._repeated, self._tokens))[1] for rows in changes])
        (neither, one, other, both), scale = sums, np.abs(sums).max(0)
        return not (np.abs(neither + both - one - other) > TOLERANCE * (scale + 0.01 * scale[:, 1:])).any()

    def sees_later(self) -> bool:
        return any(self._moves(~early, self._tokens, self._others, self._repeated) for early in self._early)

    def sees_other_documents(self, separator: int) -> bool:
        for early in self._early:
            last = early & ~np.roll(early, -1, 1)
            if self._moves(early, *(np.where(last, separator, x) for x in (self._tokens, self._others))):
                return True
        return False

    def _moves(self, changed: np.ndarray, tokens: np.ndarray, *replacements: np.ndarray) -> bool:
        """Whether any loss moves where the tokens are not `changed`."""
        first = self._run(tokens)[0]
        later = (self._run(np.where(changed, new, tokens))[0] for new in replacements)
        return any(np.abs(x - first)[~changed].max() > TOLERANCE * np.abs(first).max() for x in later)


def _stirred(weights: Weights, network: Network) -> Weights:
    """Output layers and gates often start at zero, which would hide a leak until they have trained."""
    stirred = dict(weights)
    for number, (name, weight) in enumerate(network.weights.items(), 1):
        # Quicker to compile than a generator of random numbers, and as good for this.
        index = sum(
            along * (axis + 1.37) for axis, along in enumerate(jnp.indices(weight.shape, float, sparse=True))
        )
        size = 0.5 * min(weight.shape[-2:]) ** -0.5 if weight.matrix else 0.1
        if weight.parameter:
            stirred[name] += size * jnp.sin((index % 97 + number) ** 2)
    return stirred
