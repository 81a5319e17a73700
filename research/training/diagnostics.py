"""Each layer's sizes, from the step itself. B batch, T position, L layer.

A metric whose name ends in `/layers` has a value for each layer, and is logged as `/layers.0` and so on.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treadle.research.model.context import Context
from treadle.research.model.prediction import Prediction
from treadle.research.model.runtime import watch
from treadle.research.model.runtime.binding import Bound
from treadle.research.model.runtime.network import Network
from treadle.research.model.weights import Weight, Weights
from treadle.research.objectives.objective import Batch, Mean, Objective, Terms

ACTIVATIONS, LOGITS = "activation_rms/layers", "attention_logit_max/layers"
KINDS = ("grad_norm", "update_norm", "activation_rms", "attention_logit_max")


class _Watched:
    """A network that keeps what the layers tell in each forward pass."""

    needs_whole_rows = True  # The means are over every row's tokens, whichever rows a device has.

    def __init__(self, network: Network):
        self._network = network
        self.squares: list[Mean] = []
        self.logits: list[jax.Array] = []
        """For each pass, [B, L]."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._network, name)

    def predict(self, bound: Bound, tokens_BxT: jax.Array, context: Context) -> Prediction:
        if layers := _depth(self.weights):
            watch.begin(context, layers)
        else:  # A model without Treadle's stack may list its own.
            context.activations = []
        prediction = self._network.predict(bound, tokens_BxT, context)
        real_BxT = jnp.ones(tokens_BxT.shape, bool) if context.padding is None else ~context.padding
        if layers:
            self._add(context.carry[watch.SQUARES], real_BxT)
            self.logits.append(jnp.where(real_BxT[..., None], context.carry[watch.LOGITS], -jnp.inf).max(1))
        elif context.activations:
            self._add(jnp.stack([_squares(x, tokens_BxT.shape) for x in context.activations], 2), real_BxT)
        return prediction

    def _add(self, squares_BxTxL: jax.Array, real_BxT: jax.Array) -> None:
        total_L = jnp.where(real_BxT[..., None], squares_BxTxL, 0).sum((0, 1))
        self.squares.append(Mean(total_L, real_BxT.sum(dtype=jnp.float32)))


def _squares(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """[B, T]: the mean square of each token's activations, or of its row's where they have no positions."""
    kept = shape if x.shape[:2] == shape else (shape[0], 1)
    return jnp.broadcast_to(jnp.square(x.astype(jnp.float32)).reshape(*kept, -1).mean(2), shape)


def watching(
    objective: Objective, rows: int, weights: Weights, frozen: Any, part: Batch, rows_B: jax.Array, *rest: Any
) -> Terms:
    """The objective's terms for a part of a batch of `rows`, with more metrics, which `finished` takes."""
    network: Any = _Watched(objective.network)
    terms = replace(objective, network=network)(weights, frozen, part, rows_B, *rest)
    more = {}
    if network.squares:
        more[ACTIVATIONS] = jax.tree.map(lambda *parts: sum(parts), *network.squares)
    if network.logits:
        # Parts of the batch are only ever summed. With a place for each row, a maximum survives that.
        logits_BxL = jnp.stack(network.logits).max(0)
        places = jnp.zeros((rows, logits_BxL.shape[1])).at[rows_B].set(logits_BxL)
        more[LOGITS] = Mean(places, jnp.zeros(()))
    return terms._replace(metrics=terms.metrics | jax.lax.stop_gradient(more))


def finished(metrics: dict[str, jax.Array]) -> dict[str, jax.Array]:
    last_step = {ACTIVATIONS: jnp.sqrt, LOGITS: lambda x: x.max(0)}
    return {name: last_step[name](x) if name in last_step else x for name, x in metrics.items()}


def norms(kind: str, arrays: Weights, described: Mapping[str, Weight]) -> dict[str, jax.Array]:
    """The norm of each layer's arrays together, and of each array outside the stack."""
    squares = {}
    for name, x in arrays.items():
        if (layers := _layers(described[name])) is None:
            squares[name] = jnp.square(x).sum()
        else:
            so_far = squares.get("layers", jnp.zeros(_depth(described)))
            squares["layers"] = so_far.at[np.array(layers)].add(jnp.square(x).sum(range(1, x.ndim)))
    return {f"{kind}/{name}": jnp.sqrt(x) for name, x in squares.items()}


def numbers(results: Mapping[str, jax.Array]) -> dict[str, Any]:
    """Waits for a step's metrics, and gives them as a row has them."""
    row: dict[str, Any] = {}
    for name, x in jax.device_get(results).items():
        if x.ndim and name.endswith("/layers"):
            row |= {f"{name}.{layer}": value for layer, value in enumerate(x.tolist()) if value != -np.inf}
        else:
            row[name] = x.item()
    return row


def _depth(described: Mapping[str, Weight]) -> int:
    return max((layers[-1] + 1 for weight in described.values() if (layers := _layers(weight))), default=0)


def _layers(weight: Weight) -> range | None:
    """An encoder's layers are not the decoder's, so its weights go by their names."""
    return None if weight.stack else weight.layers
