"""Forward passes that share their rows among all devices, with or without a cache.

B batch, T position. The batch is cut into `shards`, which run the same program on rows of their own. Nothing
here moves a row from one shard to another.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from treadle.parallel.sharding import BATCH, constrain, sharded, spec
from treadle.research.kernels.cpu import CpuKernels, FewRowsKernels
from treadle.research.kernels.plain import naming_refusals
from treadle.research.model.context import ARRAYS, Context, context_for
from treadle.research.model.options import ModelOptions
from treadle.research.model.prediction import Prediction
from treadle.research.model.runtime.network import Network
from treadle.research.model.weights import ROUNDED, Weight, Weights


def round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def bucket(number: int, least: int = 16) -> int:
    """The next power of two."""
    return max(least, 1 << max(number - 1, 0).bit_length())


def padded(rows: Sequence[Sequence[int]], length: int, *, left: bool = False, fill: int = 0) -> np.ndarray:
    """int32 [row, length]."""
    array = np.full((len(rows), length), fill, np.int32)
    for into, row in zip(array, rows, strict=True):
        start = length - len(row) if left else 0
        into[start : start + len(row)] = row
    return array


CPU_TOKENS, GPU_TOKENS = 256, 4096  # In one pass on a shard: about the fewest that keep its matmuls busy.
SCORES = 2**24  # The most attention scores for each head that a pass through the cache holds.


class Passes:
    """The model sees `context` tokens at most. `options` are the compiler's."""

    def __init__(self, network: Network, context: int, options: Mapping[str, Any] | None = None):
        self.network, self.context, self.options = network, context, dict(options or {})
        self.shards = math.prod(network.mesh.shape[axis] for axis in BATCH[0])
        self.tokens = CPU_TOKENS if network.mesh.devices.flat[0].platform == "cpu" else GPU_TOKENS
        self._replicas = network.mesh.shape["data"]
        # The weights may go unused, but they put the cache on their devices.
        self._empty = self.compile(self.empty, static_argnums=(1, 2), keep_unused=True)
        self._fork = self.compile(self._forked, static_argnums=1)
        self._read = self.updating(self._part)

    def compile(self, function: Callable[..., Any], **how: Any) -> Callable[..., Any]:
        jitted = jax.jit(function, compiler_options=self.options, **how)

        def call(*arguments: Any) -> Any:
            with self.network.tracing(), naming_refusals():
                results = jitted(*arguments)
            self.network.compute.kernels.verify(self.options)
            return results

        return call

    def updating(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Compiles `function(weights, cache, ...) -> (cache, results)`, which uses the given cache up.

        The new cache takes the old one's memory and layout. The results come back to every host.
        """

        def in_place(layout: Any, weights: Any, cache: Any, *arguments: Any) -> Any:
            cache, results = function(weights, cache, *arguments)
            everywhere = NamedSharding(self.network.mesh, PartitionSpec())
            return _laid_out(cache, layout), jax.lax.with_sharding_constraint(results, everywhere)

        compiled = self.compile(in_place, static_argnums=0, donate_argnums=2)

        def call(weights: Any, cache: Any, *arguments: Any) -> Any:
            cache, results = jax.block_until_ready(compiled(_layout(cache), weights, cache, *arguments))
            return cache, jax.tree.map(np.asarray, results)

        return call

    def prefill(
        self, weights: Any, rows: Sequence[Sequence[int]], slots: int, part: int
    ) -> tuple[Any, np.ndarray, int]:
        """Reads rows into a new cache, `part` tokens at a time. They are padded on the left, to end together.

        Returns the cache, the slot of each row's first token, and how many slots are filled.
        """
        filled = round_up(max(map(len, rows)), part)
        tokens_BxT = padded(rows, filled, left=True)
        first_B = np.array([filled - len(row) for row in rows], np.int32)
        cache = self._empty(weights, len(rows), slots)
        for at in range(0, filled, part):
            cache, _ = self._read(
                weights, cache, tokens_BxT[:, at : at + part], first_B, np.int32(at), np.int32(filled + 1)
            )
        return cache, first_B, filled

    def part(self, rows: int, slots: int) -> int:
        """How many tokens of each of a shard's `rows` one pass should take."""
        return max(8, min(self.tokens, SCORES // bucket(slots)) // bucket(rows, 1))

    def fork(self, cache: Any, sources_B: np.ndarray) -> Any:
        """A cache whose rows are copies of rows of `cache`, each named by its number within its shard."""
        return self._fork(cache, _layout(cache), sources_B)

    @cached_property
    def forks(self) -> bool:
        """Whether `fork` knows where each row's state is."""
        leaves = zip(self._shapes(2), self._shapes(3), strict=True)
        changes = (
            [pair for pair in zip(a.shape, b.shape, strict=True) if pair[0] != pair[1]] for a, b in leaves
        )
        return all(change in ([], [(2, 3)]) for change in changes)

    @cached_property
    def bytes_per_slot(self) -> float:
        """What a row's cache takes, on average."""
        return sum(shape.size * shape.dtype.itemsize for shape in self._shapes(1, 256)) / 256

    # The rest is for use inside a compiled function.

    def empty(self, weights: Any, rows: int, slots: int) -> Any:
        def new(_: None, own_B: jax.Array) -> tuple[Any, None]:
            return self.new_cache(weights, len(own_B), slots), None

        cache = jax.eval_shape(lambda: self.new_cache(weights, rows, slots))
        return self.on_replicas(new, None, jnp.arange(rows), like=cache)[0]

    def new_cache(self, weights: Any, rows: int, slots: int) -> Any:
        module = self.network.module(joined(weights))
        return jax.tree.map(jnp.asarray, module.new_cache(rows, slots, self.network.compute.dtype))

    def advance(
        self,
        weights: Any,
        cache: Any,
        tokens_BxT: jax.Array,
        first_B: jax.Array,
        filled: Any,
        end: Any = None,
    ) -> tuple[Any, Prediction]:
        """One replica's tokens, which follow `filled` slots. A row's padding ends at the slot `first`.

        LongRoPE needs to know where the texts `end`, which by default is with the first of these tokens.
        """
        slots_T = filled + jnp.arange(tokens_BxT.shape[1])
        segments = jnp.where(slots_T < first_B[:, None], 0, first_B[:, None])
        positions = jnp.clip(slots_T - first_B[:, None], 0, self.context - 1)
        context = Context(positions, segments, compute=self.network.compute)
        context.lengths = (filled + 1 if end is None else end) - first_B[:, None]
        return self._through(weights, cache, tokens_BxT, context)

    def _through(self, weights: Any, cache: Any, tokens_BxT: jax.Array, context: Context) -> tuple[Any, Any]:
        bound = self.network.bind(joined(weights))
        context.cache = caches = {bound.module: cache}
        context.arrays = weights.get(ARRAYS, {})
        prediction = self.network.predict(bound, tokens_BxT, context)
        return jax.tree.map(
            lambda old, new: jnp.asarray(new, old.dtype), cache, caches[bound.module]
        ), prediction

    def on_replicas(self, function: Callable[..., Any], cache: Any, *rows: Any, like: Any = None) -> Any:
        """`function(cache, *rows) -> (cache, rows)`, with each replica of `data` on its own rows.

        Where there is no cache yet, the new one has the structure of `like`.
        """
        structure: Any = jax.tree.structure(cache if like is None else like)
        axes = self._row_axes if structure.num_leaves else []

        def own(leaves: list[jax.Array], rows: Any) -> Any:
            rows = jax.tree.map(lambda x: constrain(x, "batch", *[None] * (x.ndim - 1)), rows)
            new, results = function(jax.tree.unflatten(jax.tree.structure(cache), leaves), *rows)
            return list(map(_by_rows, jax.tree.leaves(new), axes)), results

        if self._replicas == 1:
            leaves, results = own(jax.tree.leaves(cache), rows)
            return jax.tree.unflatten(structure, leaves), results
        leaves = [_split(x, at, self._replicas) for x, at in zip(jax.tree.leaves(cache), axes, strict=False)]
        outputs = jax.vmap(own, (axes[: len(leaves)], 0), (axes, 0), spmd_axis_name="data")
        leaves, results = outputs(leaves, jax.tree.map(lambda x: _split(x, 0, self._replicas), rows))
        merged = jax.tree.map(lambda x: _merged(x, 0), results)
        return jax.tree.unflatten(structure, list(map(_merged, leaves, axes))), merged

    def _part(self, weights: Any, cache: Any, tokens_BxT: jax.Array, first_B: jax.Array, *slots: Any) -> Any:
        def read(cache: Any, *rows: jax.Array) -> tuple[Any, None]:
            return self.advance(weights, cache, rows[0], rows[1], *slots)[0], None

        return self.on_replicas(read, cache, tokens_BxT, first_B)

    def _forked(self, cache: Any, layout: Any, sources_B: jax.Array) -> Any:
        return _laid_out(self.rows_of(cache, sources_B), layout)

    def rows_of(self, cache: Any, rows_B: jax.Array) -> Any:
        """A cache of these rows. Each shard has as many, and names them by their numbers within it."""

        def copied(x: jax.Array, axis: int | None) -> jax.Array:
            if axis is None:
                return x
            take = jax.vmap(lambda own, rows: own.take(rows, axis, mode="clip"), (axis, 0), axis)
            return _merged(take(_split(x, axis, self.shards), rows_B.reshape(self.shards, -1)), axis)

        leaves, structure = jax.tree.flatten(cache)
        return jax.tree.unflatten(structure, map(copied, leaves, self._row_axes))

    def with_rows(self, cache: Any, rows_B: jax.Array, new: Any) -> Any:
        """`cache` with the rows of `new` in those places. One whose number is past the last is left out."""

        def replaced(x: jax.Array, given: jax.Array, axis: int | None) -> jax.Array:
            if axis is None:
                return x

            def put(own: jax.Array, given: jax.Array, rows: jax.Array) -> jax.Array:
                return own.at[(*[slice(None)] * axis, rows)].set(given, mode="drop")

            x, given = (_split(array, axis, self.shards) for array in (x, given))
            return _merged(
                jax.vmap(put, (axis, axis, 0), axis)(x, given, rows_B.reshape(self.shards, -1)), axis
            )

        leaves, structure = jax.tree.flatten(cache)
        return jax.tree.unflatten(structure, map(replaced, leaves, jax.tree.leaves(new), self._row_axes))

    @cached_property
    def _row_axes(self) -> list[int | None]:
        """For each array of the cache, the axis that grows with the rows. A count of slots has none."""
        return [
            next((axis for axis, size in enumerate(a.shape) if size != b.shape[axis]), None)
            for a, b in zip(self._shapes(2), self._shapes(3), strict=True)
        ]

    def _shapes(self, rows: int, slots: int = 16) -> list[Any]:
        with self.network.tracing():
            cache = jax.eval_shape(
                lambda weights: self.new_cache(weights, rows, slots), self.network.abstract
            )
        return jax.tree.leaves(cache)


class FullPasses(Passes):
    """For a model that keeps no state. Its cache is the tokens, and all of them are read again each time."""

    def new_cache(self, weights: Any, rows: int, slots: int) -> Any:
        """Beside the tokens, the slot of each prompt's last."""
        return jnp.zeros((rows, slots), jnp.int32), jnp.zeros(rows, jnp.int32)

    def advance(
        self,
        weights: Any,
        cache: Any,
        tokens_BxT: jax.Array,
        first_B: jax.Array,
        filled: Any,
        end: Any = None,
    ) -> tuple[Any, Prediction]:
        prompt_B = cache[1] if end is None else jnp.full_like(cache[1], end - 1)
        cache = jax.lax.dynamic_update_slice_in_dim(cache[0], tokens_BxT, filled, axis=1)
        slots = first_B[:, None] + jnp.arange(min(cache.shape[1], self.context))
        whole = jnp.take_along_axis(cache, slots, axis=1, mode="clip")
        context = replace(context_for(whole, self.network.compute), lengths=filled + 1 - first_B[:, None])
        context.arrays = weights.get(ARRAYS, {})
        context.prefix = jnp.broadcast_to((prompt_B - first_B)[:, None], whole.shape)
        prediction = self.network(joined(weights), whole, context)
        new_BxT = filled + jnp.arange(tokens_BxT.shape[1]) - first_B[:, None]
        return (cache, prompt_B), at_positions(prediction, new_BxT)


def at_positions(prediction: Prediction, positions_BxN: jax.Array) -> Prediction:
    hidden = jnp.take_along_axis(prediction.hidden, positions_BxN[..., None], axis=1, mode="clip")
    return replace(prediction, hidden=hidden)


def _split(x: jax.Array, axis: int | None, parts: int) -> jax.Array:
    return x if axis is None else x.reshape(*x.shape[:axis], parts, -1, *x.shape[axis + 1 :])


def _merged(x: jax.Array, axis: int | None) -> jax.Array:
    return x if axis is None else x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :])


def _by_rows(x: jax.Array, axis: int | None) -> jax.Array:
    """A user's cache may name no axes, and would then be whole on every device."""
    if axis is None or not sharded():
        return x
    places: list[Any] = [PartitionSpec.UNCONSTRAINED] * x.ndim
    places[axis] = spec(("batch",), x.shape[axis : axis + 1])[0]
    return jax.lax.with_sharding_constraint(x, PartitionSpec(*places))


def _layout(cache: Any) -> tuple[Any, ...]:
    return tuple(leaf.sharding for leaf in jax.tree.leaves(cache))


def _laid_out(cache: Any, layout: tuple[Any, ...]) -> Any:
    return jax.lax.with_sharding_constraint(cache, jax.tree.unflatten(jax.tree.structure(cache), layout))


MOST_COPIED = 2**32  # Bytes on a device, in fp32. A larger model stays stacked, and takes no more memory.


@jax.tree_util.register_dataclass
@dataclass
class Layers:
    """A stacked weight, as an array for each layer."""

    arrays: list[jax.Array]
    transposed: bool = field(metadata={"static": True})


def joined(weights: dict[str, Any]) -> Weights:
    """Stacked again, as the model expects. The model takes them apart at once, and XLA then drops both."""
    return {
        name: jnp.stack([x.T if weight.transposed else x for x in weight.arrays])
        if isinstance(weight, Layers)
        else weight
        for name, weight in weights.items()
    }


class Unstacker:
    """Makes the copy. `network` is the one to run it with."""

    def __init__(self, network: Network):
        model, compute, described = network.model, network.compute, network.weights
        held = 4 * sum(math.prod(weight.sharding.shard_shape(weight.shape)) for weight in described.values())
        fits = compute.dtype != jnp.float32 or held <= MOST_COPIED
        self._apart = isinstance(model, ModelOptions) and network.mesh.shape["stage"] == 1 and fits
        self._transposes = self._apart and isinstance(compute.kernels, CpuKernels) and network.mesh.size == 1
        if self._transposes:
            compute = replace(compute, kernels=FewRowsKernels())
        self.network = (
            network.like(model=replace(model, scan=False), compute=compute) if self._apart else network
        )
        self._changed = {
            name: weight
            for name, weight in described.items()
            if (self._apart and weight.layers) or _dtype(weight) != weight.dtype
        }
        self._copy = jax.jit(
            lambda given: {name: self._one(self._changed[name], x) for name, x in given.items()}
        )

    def __call__(self, weights: Weights) -> dict[str, Any]:
        return weights | self._copy({name: weights[name] for name in self._changed})

    def _one(self, weight: Weight, x: jax.Array) -> Any:
        x = x.astype(_dtype(weight))
        if not (self._apart and weight.layers):
            return jax.lax.with_sharding_constraint(x, weight.sharding)
        if self._transposes and weight.role == "matrix" and weight.declared and x.ndim == 3:
            return Layers([layer.T for layer in jnp.unstack(x)], True)
        sharding = NamedSharding(weight.sharding.mesh, PartitionSpec(*weight.sharding.spec[1:]))
        return Layers(jax.lax.with_sharding_constraint(list(jnp.unstack(x)), sharding), False)


def _dtype(weight: Weight) -> Any:
    return weight.compute_dtype if weight.role in ROUNDED and weight.parameter else weight.dtype
