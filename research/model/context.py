"""What a forward pass carries beside the activations. B batch, T position."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from treadle.errors import InputError
from treadle.parallel.schedule import laps_of
from treadle.parallel.sharding import ways
from treadle.research.kernels.plain import Kernels
from treadle.research.model.sharing import Sharing

ARRAYS = "context.arrays"
"""In generation, a context's `arrays` travel to the compiled loop among the weights, under this name."""
STEP = "context.step"
"""In inference, its `step` does so too."""


class Statistic(nnx.Variable):
    """State that no gradient trains. `context.record` gives it a value for each token.

    After each step it becomes the mean of those values over the global batch or, with a `rule`,
    `rule(what it was, that mean)`.
    """

    def __init__(self, value: Any, rule: Callable[..., jax.Array] | None = None, **metadata: Any):
        super().__init__(jnp.asarray(value, jnp.float32), rule=rule, **metadata)


@dataclass(frozen=True)
class Compute:
    """How a forward pass is carried out. None of it changes more than rounding."""

    dtype: Any = jnp.float32
    reduce_dtype: Any = jnp.float32
    kernels: Kernels = field(default_factory=Kernels)
    pipeline_microbatches: int = 1
    reduce_early: bool = False  # In the last pass, a layer's gradient crosses `data` as soon as it is known.
    interleave: int = 1
    shard_optimizer: bool = False
    keep_gathered: bool = False

    def laps(self, layers: int) -> int:
        """How often a microbatch goes round the stages of the mesh in force, in a group of so many layers."""
        return laps_of(layers, ways(["stage"]), self.interleave)


@dataclass(eq=False)
class Ledger:
    """What one call of a model or a block changes in training. Copies of a context share it."""

    keys: jax.Array
    """A random key for each token: uint32 [B, T, 2]."""
    sums: dict[str, jax.Array]
    """Each token's auxiliary terms so far, [B, T]: "masked", "unmasked" and "statistics"."""
    draws: int = 0
    recorded: dict[int, list[jax.Array]] = field(default_factory=dict)
    """By the id of each statistic that may be recorded."""

    def next_keys(self) -> jax.Array:
        keys = self.keys
        for _ in range(self.draws):
            keys = fold(keys, 1)
        return keys

    def add(self, kind: str, term_BxT: jax.Array) -> None:
        self.sums = self.sums | {kind: self.sums[kind] + term_BxT}


def _static(default: Any = None) -> Any:
    return field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass
class Context:
    """Given to a model and to each block. Arrays are [B, T] unless noted."""

    positions: jax.Array
    """Each token's position, which restarts in each document when documents are packed."""
    segments: jax.Array | None = None
    """Where each token's document starts, if they are packed. In generation, padding is a document too."""
    layer: jax.Array | None = None
    """In a block, its index: a traced scalar, since layers share their compiled code."""
    carry: dict[str, jax.Array] = field(default_factory=dict)
    """What passes from layer to layer, each [B, T, ...]. A block's `new_carry` declares it."""
    activations: list[jax.Array] | None = None
    """If this is a list, the stack adds to it what each block appends, and then that block's output."""
    cache: dict[Any, Any] | None = _static()
    """In generation, the state of each module that has `new_cache`, by that module."""
    compute: Compute = _static(Compute())
    ledger: Ledger | None = _static()
    targets: jax.Array | None = None
    """In training, the tokens to predict. They are for the model itself, and not for its blocks."""
    lengths: jax.Array | None = None
    """[B, T] or [B, 1]. The length of each token's whole text, where that is not the length of its row."""
    arrays: dict[str, jax.Array] = field(default_factory=dict)
    """These rows of the batch's arrays, such as `images`. They too are for the model, and not its blocks."""
    padding: jax.Array | None = None
    """In training, the tokens that only fill a row up. It is not for the blocks either."""
    trees: bool = _static(False)
    """In scoring, whether texts that begin alike share those tokens, as `mask.ancestors` lays them out."""
    exact: bool = _static(False)
    """Whether a pass with gradients must compute what generation does, as for a policy's loss."""
    outputs_only: bool = _static(False)
    """Whether `activations` leaves out what the blocks would append."""
    key_data: jax.Array | None = None
    """uint32 [B, 1, 2]: `keys`, in a form that passes through a pipeline."""
    step: jax.Array | None = None
    """The updates done so far: a traced scalar."""
    prefix: jax.Array | None = None
    """For `model.mask=prefix`: the place in the row where each token's prefix ends."""
    ragged: bool = _static(False)
    """In generation, whether each row goes at its own pace. A token's slot is then its position."""
    sharing: Sharing | None = None
    """If the rows are packed so that they share their starts: how attention gets the whole rows back."""

    @property
    def keys(self) -> jax.Array:
        """A random key for each row, [B]. Where rows have no place, as in generation, all have the same."""
        data = (
            jnp.zeros((len(self.positions), 2), jnp.uint32) if self.key_data is None else self.key_data[:, 0]
        )
        return jax.random.wrap_key_data(data, impl="threefry2x32")

    @property
    def by_row(self) -> dict[str, jax.Array | None]:
        """The fields that a block gets with its own rows."""
        return {
            name: getattr(self, name) for name in ("positions", "segments", "lengths", "key_data", "prefix")
        }

    @property
    def training(self) -> bool:
        """Whether the pass may differ from generation's, by dropout and the like."""
        return self.ledger is not None and not self.exact

    def dropout(self, x: jax.Array, rate: float) -> jax.Array:
        """Dropout on [B, T, ...], keyed by seed, step, layer, global row and position."""
        if self.ledger is None or self.exact or rate == 0:
            return x
        shape, keys = x.shape[2:], fold(self.ledger.next_keys(), 0)
        self.ledger.draws += 1
        keep = each_token(lambda key: jax.random.bernoulli(key, 1 - rate, shape))(keys)
        return jnp.where(keep, x / (1 - rate), 0)

    def add_loss(self, loss_BxT: jax.Array, *, masked: bool = True) -> None:
        """Adds the mean of a term to what is minimized. The logged `loss` leaves it out.

        The mean is over the tokens under the loss or, if not `masked`, over all but padding.
        """
        if self.ledger is not None:
            self.ledger.add("masked" if masked else "unmasked", loss_BxT)

    def record(self, statistic: Statistic, value: jax.Array) -> None:
        """Gives `statistic` a value for each token: [B, T, *its shape]."""
        if self.ledger is None:
            return
        if id(statistic) not in self.ledger.recorded:
            raise InputError(
                "context.record takes a treadle.Statistic that the module holds. Make it in __init__."
            )
        if value.shape != (shape := (*self.positions.shape, *statistic.shape)):
            raise InputError(
                f"context.record got the shape {value.shape}. Give each token's value, {shape}, and Treadle "
                "takes the mean over the global batch."
            )
        self.ledger.recorded[id(statistic)].append(jax.lax.stop_gradient(value).astype(jnp.float32))


def context_for(tokens_BxT: jax.Array, compute: Compute, separator: jax.Array | None = None) -> Context:
    """With a `separator`, attention and positions stay inside each document, which that token ends."""
    index = jnp.broadcast_to(jnp.arange(tokens_BxT.shape[1]), tokens_BxT.shape)
    if separator is None:
        return Context(index, compute=compute)
    starts = jnp.pad(tokens_BxT[:, :-1] == separator, ((0, 0), (1, 0)))
    first = jax.lax.cummax(jnp.where(starts, index, 0), axis=1)
    return Context(index - first, segments=first, compute=compute)


def text_lengths(context: Context, padding_BxT: jax.Array) -> jax.Array:
    """For `context.lengths`: how many tokens each one's document has in its row, without the padding."""
    if context.segments is None:
        return (~padding_BxT).sum(1, keepdims=True)
    # A document's last token has its greatest position. Padding is a run of empty documents.
    size = context.positions.shape[1]
    last_BxT = jnp.roll(context.positions, -1, 1) == 0
    ends_BxT = jax.lax.cummin(jnp.where(last_BxT, jnp.arange(size) + 1, size), axis=1, reverse=True)
    return ends_BxT - context.segments


def prefix_ends(context: Context, weights_BxT: jax.Array) -> jax.Array:
    """For `context.prefix`. A document's prefix ends at the first token whose target is under the loss."""
    size = weights_BxT.shape[1]
    index_T = jnp.arange(size)
    stops_BxT = (weights_BxT > 0) | (jnp.roll(context.positions, -1, 1) == 0)
    next_BxT = jax.lax.cummin(jnp.where(stops_BxT, index_T, size), axis=1, reverse=True)
    return jnp.take_along_axis(next_BxT, index_T - context.positions, axis=1)


def fold(keys: jax.Array, number: jax.Array | int) -> jax.Array:
    """A new key for each token."""
    return each_token(lambda key: jax.random.fold_in(key, number))(keys)


def each_token(function: Any) -> Any:
    return jax.vmap(jax.vmap(function))
