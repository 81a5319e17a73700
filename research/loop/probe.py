"""Before training, looks for a part of the user's own that lets a token see what it must not.

It changes some tokens, and watches the others. It runs in fp32, where a leak is no rounding.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treadle.data.corpus import BatchSource
from treadle.parallel.sharding import RULES
from treadle.research.kernels.plain import ExactKernels
from treadle.research.model.config import own_classes
from treadle.research.model.context import Compute
from treadle.research.model.options import groups_of
from treadle.research.model.runtime.network import Network
from treadle.research.model.weights import Weights
from treadle.research.objectives.config import BuiltIn, LossConfig, source_of
from treadle.research.objectives.next_token import next_token
from treadle.research.objectives.objective import Model
from treadle.research.training.program import Program
from treadle.terminal import warn

LENGTH = 128  # Longer rows would cost more, and show only a leak that skips this many tokens.
CUTS = 4
TOLERANCE = 1e-4


def warn_of_leaks(program: Program, weights: Weights) -> None:
    config = program.config
    own = [
        *own_classes(config.model).values(),
        *(type(part) for part in (config.objective, config.loss) if part and not isinstance(part, BuiltIn)),
    ]
    name = " or ".join(dict.fromkeys(kind.__name__ for kind in own if kind is not LossConfig))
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
        """Each token's cross-entropy, and the sums of what is minimized."""
        weights, rows_B, key = _stirred(weights, network), jnp.arange(len(tokens_BxT)), jax.random.PRNGKey(0)
        model = Model(
            network, weights, rows_B, jnp.int32(program.separator), config.data.pack, None if crowds else key
        )
        batch = {"inputs": tokens_BxT, "targets": jnp.roll(tokens_BxT, -1, 1)}
        terms = objective(weights, frozen, batch, rows_B, model.separator, key)
        sums = jnp.array([(mean.total, mean.number) for mean in terms.losses + terms.auxiliary])
        return model(tokens_BxT, jnp.zeros_like(tokens_BxT)).cross_entropy, sums

    rows = CUTS * math.prod(program.mesh.shape[axis] for axis in RULES["batch"])
    length = min(config.seq_len, LENGTH * config.mesh.context * config.mesh.tensor)

    def lower(length: int) -> jax.stages.Lowered:
        arguments = (weights, program.frozen, np.zeros((rows, length), np.int32))
        return program.lowered(results, arguments, program.replicated)

    try:
        lowered = lower(length)
    except (TypeError, ValueError):  # The model may take rows of one length only.
        lowered = lower(length := config.seq_len)
    compiled = program.compiled("probe", {}, lambda: lowered)
    ids = np.setdiff1d(np.arange(min(config.model.vocab_size or 0, 256)), program.separator)
    tokens = np.random.default_rng(0).choice(ids.astype(np.int32), (2, rows, length))
    separator = program.separator if config.data.pack else None
    for leak in _leaks(
        lambda rows: jax.device_get(compiled(weights, program.frozen, rows)), *tokens, separator=separator
    ):
        warn(f"{name} {leak}")


def _leaks(
    run: Callable[[np.ndarray], Any], tokens: np.ndarray, others: np.ndarray, *, separator: int | None
) -> Iterator[str]:
    rows, length = tokens.shape
    cuts = np.clip(length * (np.arange(rows) % CUTS + 1) // (CUTS + 1), 1, length - 1)[:, None]
    early, upper = (
        np.arange(length) < cuts,
        np.broadcast_to(np.arange(rows)[:, None] < rows // 2, tokens.shape),
    )
    for array in (tokens, others) if separator is not None else ():
        array[np.arange(length) == cuts - 1] = separator
    first, sums = run(tokens)

    def moves(changed: np.ndarray, losses: np.ndarray) -> bool:
        return bool(np.abs(losses - first)[~changed].max() > TOLERANCE * np.abs(first).max())

    # If rows do not mix, sums over them add up, however unlike the rows are.
    (half, one), (_, other), (_, both) = (
        run(np.where(changed, tokens[0, -1], tokens)) for changed in (upper, ~upper, True)
    )
    scale = np.abs([sums, one, other, both]).max(0)
    if (
        moves(upper, half)
        or (np.abs(sums + both - one - other) > TOLERANCE * (scale + 0.01 * scale[:, 1:])).any()
    ):
        yield (
            "mixes the rows of a batch, so results will depend on the mesh and on microbatches. For a mean "
            "over the batch, use treadle.Statistic or treadle.mean (docs/guides/layers.md)."
        )
    if moves(upper, half):  # That would show in the other checks too.
        return
    if moves(~early, run(np.where(early, tokens, others))[0]):
        yield "lets a token see later ones, so its loss will flatter. Make its mixing causal."
    if separator is not None and moves(early, run(np.where(early, others, tokens))[0]):
        yield (
            "lets a token see earlier documents, though data.pack is on. Start what mixes tokens anew where "
            "context.positions is 0."
        )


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
