"""What each row of a batch gave to a step. B batch, T position."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from treadle.research.model.weights import Weights
from treadle.research.objectives.objective import Batch, Mean, Model, Occasion, Terms
from treadle.research.training import step
from treadle.research.training.program import Program


def by_row(
    program: Program, weights: Weights, batch: Batch, done: int
) -> Callable[[int], dict[str, jax.Array]]:
    """A function of a row's number, for the update after `done` others. It has that row's own dropout.

    It gives the row's `loss` and `grad_norm` as a batch of its own, each token's cross-entropy in `nats`, and
    a `gradient_share`: up to a common factor, how far the row pushes along the whole batch's gradient.
    """
    whole = program.gradients(weights, batch, done)[1]
    # The smallest batch that the mesh takes is a copy of the row for each of its shards.
    copies = math.prod(program.mesh.shape[axis] for axis in program.batch_sharding.spec[0])
    network, key = program.network, np.asarray(jax.random.fold_in(program.key(1), done))

    def measure(
        weights: Weights, frozen: Any, batch: Batch, whole: Weights, row: jax.Array, key: jax.Array
    ) -> Any:
        occasion = Occasion.of_update(done, key)

        def run(weights: Weights, part: Batch, rows_B: jax.Array) -> Terms:
            rows_B, separator = jnp.full_like(rows_B, row), jnp.int32(program.separator)
            terms = program.objective(weights, frozen, part, rows_B, separator, key, occasion)
            model = Model(
                network,
                jax.lax.stop_gradient(weights),
                rows_B,
                separator,
                program.config.data.pack,
                None,
                part,
                occasion=occasion,
            )
            nats_BxT = model(part["inputs"], part["targets"]).cross_entropy * part.get("weights", 1)
            rows = jnp.float32(len(rows_B))
            more = {"row.nats": Mean(nats_BxT.sum(0), rows), "row.count": Mean(terms.losses[0].number, rows)}
            return terms._replace(metrics=terms.metrics | more)

        alone = {name: jnp.repeat(x[row][None], copies, 0) for name, x in batch.items()}
        metrics, gradients = step.gradients(network, run, weights, alone, 1)
        own, total = ({name: tree[name] for name in program.moments.trained} for tree in (gradients, whole))
        return {
            "loss": metrics["loss"],
            "grad_norm": optax.tree.norm(own),
            "gradient_share": metrics["row.count"] * optax.tree.vdot(own, total),
            "nats": metrics["row.nats"],
        }

    def of_row(row: int) -> dict[str, jax.Array]:
        arguments = (weights, program.frozen, batch, whole, np.int32(row), key)
        return program.compiled(
            "row", batch, lambda: program.lowered(measure, arguments, program.replicated)
        )(*arguments)

    return of_row
