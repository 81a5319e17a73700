"""Runs an objective on some rows of a batch. B batch, T position."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from treadle.errors import InputError
from treadle.research.model.context import Ledger, context_for, each_token, text_lengths
from treadle.research.model.options import groups_of, rope_limits
from treadle.research.model.prediction import Prediction
from treadle.research.model.runtime.network import Network
from treadle.research.model.weights import Weights


class Mean(NamedTuple):
    total: jax.Array
    number: jax.Array

    @property
    def value(self) -> jax.Array:
        """Zero where nothing was counted."""
        return self.total / jnp.where(self.number > 0, self.number, 1)


def mean(values: jax.Array, weights: jax.Array | None = None) -> Mean:
    """The weighted mean of `values` over the global batch. They are [batch, ...], and `weights` alike."""
    weights = jnp.ones(jnp.shape(values)) if weights is None else weights
    if not jnp.ndim(values) or jnp.shape(values) != jnp.shape(weights):
        raise InputError(
            f"treadle.mean got values of shape {jnp.shape(values)} and weights of {jnp.shape(weights)}. "
            "Give both for each row or for each token, and take no mean of your own over the batch."
        )
    weights = jax.lax.stop_gradient(weights.astype(jnp.float32))
    return Mean((values.astype(jnp.float32) * weights).sum(), weights.sum())


Batch = dict[str, jax.Array]  # Named arrays, each [row, ...].


class Model:
    """A model as an objective holds it. With a random `key`, it is in training."""

    def __init__(
        self,
        network: Network,
        weights: Weights,
        rows_B: jax.Array,
        separator: jax.Array,
        packed: bool,
        key: Any,
        batch: Mapping[str, jax.Array] = {},
        written_ids: int | None = None,
    ):
        self.written_ids = written_ids
        self._network, self._bound, self._rows = network, network.bind(weights), rows_B
        self._packed, self._key, self._calls, self._batch = packed, key, 0, batch
        self._weights, self.dtype = weights, jnp.dtype(network.compute.dtype)
        self.module, self.training, self.separator = self._bound.module, key is not None, separator
        self.sums = dict.fromkeys(("masked", "unmasked", "statistics"), Mean(jnp.zeros(()), jnp.zeros(())))
        """Of what the model's parts added to the loss or recorded, over all calls."""
        self.recorded = False
        """Whether any call has counted toward `sums`."""

    def __call__(
        self,
        tokens_BxT: jax.Array,
        targets: jax.Array | None = None,
        weights: jax.Array | None = None,
        *,
        exact: bool = False,
        auxiliary: bool = True,
    ) -> Prediction:
        """`weights` marks the tokens under the loss, over which `context.add_loss` takes its mean.

        An `exact` call computes what generation does: it has no dropout, and its experts drop no token.
        Without `auxiliary`, what the model's parts add to the loss or record does not count.
        """
        if tokens_BxT.ndim != 2 or len(tokens_BxT) != len(self._rows):
            raise InputError(
                f"The objective calls the model on the shape {tokens_BxT.shape}. Keep the batch's "
                f"{len(self._rows)} rows, and call it once for each array of tokens."
            )
        context = context_for(tokens_BxT, self._network.compute, self.separator if self._packed else None)
        context.arrays, context.exact = dict(self._batch), exact
        ones = jnp.ones(tokens_BxT.shape)
        weights = ones if weights is None else weights
        ends = (tokens_BxT == self.separator) & (targets is None or targets == self.separator)
        padding = ends & (weights == 0)
        layers = groups_of(self._network.model)
        if not exact and any(options.longrope and options.longrope.by_text for options, _ in layers):
            context.lengths = text_lengths(context, padding)
        if self.training:
            context.targets, context.padding = targets, padding
            context.ledger = Ledger(self._keys(tokens_BxT.shape[1]), dict.fromkeys(self.sums, 0 * ones))
        prediction = replace(self._network.predict(self._bound, tokens_BxT, context), targets=targets)
        if context.ledger and auxiliary:
            self.recorded = True
            for kind, (total, number) in self.sums.items():
                share = weights if kind == "masked" else ones * ~padding
                self.sums[kind] = Mean(
                    total + (context.ledger.sums[kind] * share).sum(), number + share.sum()
                )
        return prediction

    def rope_switch(self, length: int) -> int:
        """The last length below `length` at which LongRoPE changes its factors, or 0 if there is none."""
        return max((limit for limit in rope_limits(self._network.model) if limit < length), default=0)

    def base(self) -> "Model":
        """The same weights with LoRA's adapters off, and no dropout."""
        given = (self._rows, self.separator, self._packed, None, self._batch, self.written_ids)
        return Model(self._network.base, jax.lax.stop_gradient(self._weights), *given)

    def _keys(self, length: int) -> jax.Array:
        """One for each token, by its place in the global batch. Each call has others."""
        key = jax.random.split(self._key, (self._calls, 2))[-1, -1] if self._calls else self._key
        self._calls += 1
        return each_token(lambda at: jax.random.fold_in(key, at))(
            self._rows[:, None] * length + jnp.arange(length)
        )


class Terms(NamedTuple):
    losses: list[Mean]
    """The objective's own."""
    auxiliary: list[Mean]
    statistics: Mean | None
    """A term worth zero, whose gradient for each statistic is the sum of what was recorded for it.

    That carries the sums across the mesh as gradients go. With None, the statistics stay as they are.
    """
    metrics: dict[str, Mean]


@dataclass(frozen=True)
class Objective:
    """`function(model, batch, **frozen models)` gives the means to minimize, and perhaps some to log."""

    function: Callable[..., Any]
    network: Network
    packed: bool
    frozen: Mapping[str, Network] = field(default_factory=dict)
    bases: tuple[str, ...] = ()
    """The names of further frozen models, each of which is the model with its adapters off."""
    written_ids: int | None = None
    """The tokenizer's size. Generation draws no id past it, though a padded vocabulary has more."""

    def __call__(
        self,
        weights: Weights,
        frozen: Mapping[str, Weights],
        batch: Batch,
        rows_B: jax.Array,
        separator: Any,
        key: Any,
    ) -> Terms:
        """`rows_B` numbers the rows in the global batch. Without a `key`, it evaluates."""
        model = Model(self.network, weights, rows_B, separator, self.packed, key, batch, self.written_ids)
        others = {
            name: Model(network, frozen[name], rows_B, separator, self.packed, None, batch, self.written_ids)
            for name, network in self.frozen.items()
        } | {name: model.base() for name in self.bases}
        if "targets" in batch:
            batch = batch | {
                "weights": batch.get("weights", jnp.ones_like(batch["targets"])).astype(jnp.float32)
            }
        result = self.function(model, batch, **others)
        losses, metrics = result if type(result) is tuple and isinstance(result[-1], dict) else (result, {})
        losses = losses if isinstance(losses, list) else [losses]
        if not losses or not all(isinstance(term, Mean) for term in (*losses, *metrics.values())):
            raise InputError(
                "An objective returns treadle.mean(values, weights) or a list of them, and perhaps a "
                "dictionary of more to log. A mean of its own would depend on how the batch is split."
            )
        statistics = model.sums["statistics"] if model.recorded else None
        return Terms(losses, [model.sums["masked"], model.sums["unmasked"]], statistics, metrics)
