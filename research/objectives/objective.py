"""Runs an objective on some rows of a batch. B batch, T position."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from treadle.errors import InputError
from treadle.research.model.config import own_classes
from treadle.research.model.context import Context, Ledger, context_for, each_token, prefix_ends, text_lengths
from treadle.research.model.options import groups_of, masks_of, rope_limits
from treadle.research.model.prediction import Prediction
from treadle.research.model.runtime.network import Network
from treadle.research.model.sharing import Sharing
from treadle.research.model.tokenless import RowContext
from treadle.research.model.weights import Weights


class Mean(NamedTuple):
    total: jax.Array
    number: jax.Array

    @property
    def value(self) -> jax.Array:
        """Zero where nothing was counted."""
        return self.total / jnp.where(self.number > 0, self.number, 1)


_real_rows = ContextVar[jax.Array | None]("real rows", default=None)
"""While an objective is evaluated: which of its rows are no padding, [B]."""


def mean(values: jax.Array, weights: jax.Array | None = None) -> Mean:
    """The weighted mean of `values`, [batch, ...], over the global batch. `weights` are alike, or [batch].

    The rows that pad the last validation batch never count.
    """
    shape, real_B = jnp.shape(values), _real_rows.get()
    are_implied = weights is None
    weights = jnp.ones(shape) if weights is None else weights
    if not shape or jnp.shape(weights) not in (shape, shape[:1]):
        raise InputError(
            f"treadle.mean got values of shape {shape} and weights of {jnp.shape(weights)}. "
            "Give both for each row or for each token, and take no mean of your own over the batch."
        )
    weights = jax.lax.stop_gradient(spread(weights.astype(jnp.float32), shape))
    if real_B is not None and shape[0] == len(real_B):
        values, weights = (jnp.where(spread(real_B, shape), x, 0) for x in (values, weights))
    elif real_B is not None and are_implied:
        raise InputError(
            f"treadle.mean got values of shape {shape}, whose first axis is not the batch's {len(real_B)} "
            "rows, so it cannot leave padding out. Keep that axis, or give weights from batch['weights']."
        )
    return Mean((values.astype(jnp.float32) * weights).sum(), weights.sum())


def spread(weights: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Weights of that shape, from such or from one for each row."""
    return jnp.broadcast_to(jnp.expand_dims(weights, range(weights.ndim, len(shape))), shape)


class Occasion(NamedTuple):
    """When an objective is called."""

    step: Any = 0
    """The updates done so far."""
    key: Any = np.array([2, 0], np.uint32)
    """The rows' keys come from it. That of evaluation is the same in every run."""
    first: Any = 0
    """In evaluation: the place of the batch's first row in its set."""
    count: Any = None
    """In evaluation: the rows of the set, after which a batch is padding."""

    @classmethod
    def of_update(cls, done: Any, key: Any) -> "Occasion":
        """`key` is the update's. Dropout folds each token's place into it, and none is this large."""
        return cls(done, jax.random.fold_in(key, np.uint32(2**32 - 1)))


AT_THE_START = Occasion()
Batch = dict[str, jax.Array]  # Named arrays, each [row, ...].


def can_share(network: Network) -> bool:
    """Whether it takes a `Sharing`: only our causal attention mixes its tokens, and along whole rows."""
    layers = [group.options for group in groups_of(network.model)]
    is_plain = all(x.mixer != "delta" and x.mask == "causal" and not x.longrope for x in layers)
    is_split = network.mesh.shape["context"] * network.mesh.shape["stage"] > 1
    if network.needs_whole_rows or is_split or own_classes(network.model):
        return False
    return bool(layers) and is_plain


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
        occasion: Occasion = AT_THE_START,
    ):
        self.written_ids, self._occasion, self.step = (
            written_ids,
            occasion,
            jnp.asarray(occasion.step, jnp.int32),
        )
        self._network, self._bound, self._rows = network, network.bind(weights), rows_B
        self._packed, self._key, self._calls, self._batch = packed, key, 0, batch
        self._weights, self.dtype = weights, jnp.dtype(network.compute.dtype)
        self.module, self.training, self.separator = self._bound.module, key is not None, separator
        self.sums = dict.fromkeys(("masked", "unmasked", "statistics"), Mean(jnp.zeros(()), jnp.zeros(())))
        """Of what the model's parts added to the loss or recorded, over all calls."""
        self.recorded = False
        """Whether any call has counted toward `sums`."""

    @property
    def keys(self) -> jax.Array:
        """A random key for each row, [B]: new at each step, and in evaluation fixed by the row."""
        return self._for_rows().keys

    @cached_property
    def context(self) -> RowContext:
        """For the objective to give to `module`, if that takes no tokens."""
        context = self._for_rows()
        if self.training:
            context.ledger = Ledger(
                self._keys(1), dict.fromkeys(self.sums, jnp.zeros(context.positions.shape))
            )
        self._bound.begin(context.ledger)
        return context

    def finish(self) -> None:
        """After the objective: counts what `context` was given, and refuses writes to `module`."""
        ledger = self.context.ledger if "context" in vars(self) else None
        self._bound.end(ledger)
        if ledger:
            weights = self._batch.get("weights", jnp.ones(len(self._rows))).astype(jnp.float32)
            weights_Bx1 = weights.reshape(len(weights), -1).mean(1, keepdims=True)
            self._count(ledger, weights_Bx1, jnp.ones_like(weights_Bx1))

    def __call__(
        self,
        tokens_BxT: jax.Array,
        targets: jax.Array | None = None,
        weights: jax.Array | None = None,
        *,
        exact: bool = False,
        auxiliary: bool = True,
        prefix: jax.Array | None = None,
        sharing: Sharing | None = None,
    ) -> Prediction:
        """`weights` marks the tokens under the loss, over which `context.add_loss` takes its mean.

        An `exact` call computes what generation does: it has no dropout, and its experts drop no token.
        Without `auxiliary`, what the model's parts add to the loss or record does not count. Under
        `model.mask=prefix`, a row's first `prefix` tokens see each other, [B]. By default, those do that
        come before the first target under the loss. With a `sharing`, all the arrays are packed by it.
        """
        if tokens_BxT.ndim != 2 or len(tokens_BxT) != len(self._rows):
            raise InputError(
                f"The objective calls the model on the shape {tokens_BxT.shape}. Keep the batch's "
                f"{len(self._rows)} rows, and call it once for each array of tokens."
            )
        context = context_for(tokens_BxT, self._network.compute, self.separator if self._packed else None)
        context.arrays, context.exact, context.step = dict(self._batch), exact, self.step
        if sharing:
            whole = jnp.indices((len(tokens_BxT), sharing.places.size // len(tokens_BxT)))[1]
            context.sharing, context.positions = sharing, sharing.pack(whole)
        if own_classes(self._network.model):  # Ours draw nothing by row, and a pipeline would carry the keys.
            context.key_data = self._for_rows().key_data
        ones = jnp.ones(tokens_BxT.shape)
        context.prefix = self._prefix(context, weights, prefix)
        weights = ones if weights is None else spread(weights, tokens_BxT.shape)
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
            self._count(context.ledger, weights, ones * ~padding)
        return prediction

    @property
    def can_share(self) -> bool:
        return can_share(self._network)

    def rope_switch(self, length: int) -> int:
        """The last length below `length` at which LongRoPE changes its factors, or 0 if there is none."""
        return max((limit for limit in rope_limits(self._network.model) if limit < length), default=0)

    def base(self) -> "Model":
        """The same weights with LoRA's adapters off, and no dropout."""
        given = (self._rows, self.separator, self._packed, None, self._batch, self.written_ids)
        return Model(
            self._network.base, jax.lax.stop_gradient(self._weights), *given, self._occasion._replace(step=0)
        )

    def _for_rows(self) -> RowContext:
        _, key, first, _ = self._occasion
        key_data = each_token(lambda row: jax.random.fold_in(key, row))(first + self._rows[:, None])
        positions, compute = jnp.zeros((len(self._rows), 1), int), self._network.compute
        return RowContext(
            positions, compute=compute, arrays=dict(self._batch), key_data=key_data, step=self.step
        )

    def _prefix(self, context: Context, weights: Any, lengths_B: jax.Array | None) -> jax.Array | None:
        has_prefix = "prefix" in masks_of(self._network.model)
        shape = context.positions.shape
        if lengths_B is None:
            weights = self._batch.get("weights") if weights is None else weights
            is_known = has_prefix and weights is not None and weights.shape == shape
            return prefix_ends(context, weights) if is_known else None
        if not has_prefix or self._packed or jnp.shape(lengths_B) != self._rows.shape:
            raise InputError(
                "prefix= takes a length for each row, and needs model.mask=prefix and no data.pack."
            )
        return jnp.broadcast_to(jnp.minimum(lengths_B, shape[1])[:, None] - 1, shape)

    def _count(self, ledger: Ledger, under_loss_BxT: jax.Array, real_BxT: jax.Array) -> None:
        self.recorded = True
        for kind, (total, number) in self.sums.items():
            share = under_loss_BxT if kind == "masked" else real_BxT
            self.sums[kind] = Mean(total + (ledger.sums[kind] * share).sum(), number + share.sum())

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
        occasion: Occasion = AT_THE_START,
    ) -> Terms:
        """`rows_B` numbers the rows in the global batch. Without a `key`, it evaluates."""
        model = Model(
            self.network, weights, rows_B, separator, self.packed, key, batch, self.written_ids, occasion
        )
        given = (rows_B, separator, self.packed, None, batch, self.written_ids)
        others = {
            name: Model(network, frozen[name], *given, occasion._replace(step=network.step))
            for name, network in self.frozen.items()
        } | {name: model.base() for name in self.bases}
        if "targets" in batch:
            batch = batch | {
                "weights": batch.get("weights", jnp.ones_like(batch["targets"])).astype(jnp.float32)
            }
        token = _real_rows.set(None if occasion.count is None else occasion.first + rows_B < occasion.count)
        try:
            result = self.function(model, batch, **others)
        finally:
            _real_rows.reset(token)
        model.finish()
        losses, metrics = result if type(result) is tuple and isinstance(result[-1], dict) else (result, {})
        losses = losses if isinstance(losses, list) else [losses]
        if not losses or not all(isinstance(term, Mean) for term in (*losses, *metrics.values())):
            raise InputError(
                "An objective returns treadle.mean(values, weights) or a list of them, and perhaps a "
                "dictionary of more to log. A mean of its own would depend on how the batch is split."
            )
        statistics = model.sums["statistics"] if model.recorded else None
        return Terms(losses, [model.sums["masked"], model.sums["unmasked"]], statistics, metrics)
