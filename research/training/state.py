"""What training keeps beside the weights: any optimizer's state, and the moving average of `optim.ema`."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding

from treadle.errors import InputError
from treadle.parallel.sharding import STORAGE, spec
from treadle.research.model.weights import Weights
from treadle.research.training.optimizer import OptimConfig, floats_of, with_floats
from treadle.research.training.placement import Placement

_WRAPPERS = re.compile(r"\d+|inner_states?")


class OptimizerState:
    def __init__(self, placement: Placement):
        self._optim, self._replicated = placement.config.optim, placement.replicated
        spread = (*STORAGE, "data") if placement.config.mesh.shard_optimizer else STORAGE
        with placement.network.tracing():
            self.trained = {
                name: replace(
                    weight,
                    sharding=NamedSharding(
                        placement.mesh, spec(weight.axes, weight.shape, spread if weight.matrix else ())
                    ),
                )
                for name, weight in placement.network.weights.items()
                if weight.trained
            }
            """The weights as the optimizer sees them."""
            if not self.trained:
                raise InputError("No weight is left to train. Take something out of freeze.")
            self.floats, state = self._trace()
            """The optimizer's fields that are arguments of the step."""
        leaves, self._tree = jax.tree.flatten_with_path(state)
        paths = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in leaves]
        names = own_names(paths, self.trained)
        self.abstract = {names[path]: self._place(*leaf) for path, leaf in zip(paths, leaves, strict=True)}

    def optimizer(self, floats: jax.Array, names: list[str] | None = None) -> optax.GradientTransformation:
        return with_floats(self._optim, dict(zip(names or self.floats, floats, strict=True))).build(
            self.trained
        )

    def initialize(self, weights: Weights) -> Weights:
        return self.named(
            self._optim.build(self.trained).init({name: weights[name] for name in self.trained})
        )

    def named(self, state: Any) -> Weights:
        return dict(zip(self.abstract, jax.tree.leaves(state), strict=True))

    def nested(self, named: Weights) -> Any:
        return jax.tree.unflatten(self._tree, [named[name] for name in self.abstract])

    def _trace(self) -> tuple[list[str], Any]:
        trained = {
            name: jax.ShapeDtypeStruct(weight.shape, weight.dtype) for name, weight in self.trained.items()
        }
        floats = sorted(floats_of(self._optim))

        def state(names: list[str]) -> Any:
            values = jax.ShapeDtypeStruct((len(names),), jnp.float32)
            return jax.eval_shape(lambda x, tree: self.optimizer(x, names).init(tree), values, trained)

        try:
            return floats, state(floats)
        except jax.errors.ConcretizationTypeError:  # A user's `build` branches on one of them.
            return ["lr"], state(["lr"])

    def _place(self, path: Any, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        """State that mirrors a weight is sharded as the optimizer sees it. The rest is replicated."""
        twins = (self.trained.get(getattr(part, "key", "")) for part in path)
        sharding = next(
            (twin.sharding for twin in twins if twin and twin.shape == leaf.shape), self._replicated
        )
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)


def own_names(paths: Iterable[str], weights: Collection[str]) -> dict[str, str]:
    """For each dotted path into optax's state, a name without positions and wrappers: `adam.mu.embed`.

    Namesakes are numbered in their order: `count`, `count~2`. A name of ours stays as it is.
    """
    names, seen = {}, Counter[str]()
    for path in sorted(paths, key=lambda dotted: [part.zfill(9) for part in dotted.split(".")]):
        parts = path.split(".")
        spans = ((at, end) for at in range(len(parts)) for end in range(len(parts), at, -1))
        start = next(
            (at for at, end in spans if ".".join(parts[at:end]).partition("~")[0] in weights), len(parts)
        )
        name = (
            ".".join([*(part for part in parts[:start] if not _WRAPPERS.fullmatch(part)), *parts[start:]])
            or "state"
        )
        seen[name] += 1
        names[path] = name if seen[name] == 1 else f"{name}~{seen[name]}"
    return names


def average_decay(optim: Any) -> float | None:
    return optim.ema if isinstance(optim, OptimConfig) else None


def kept_share(decay: float, done: int) -> float:
    """What the update after `done` others keeps of the average.

    It is corrected as Adam's moments are, so that the initial weights count for nothing.
    """
    return 1 - (1 - decay) / (1 - decay ** (done + 1))


def moved_average(average: Weights, weights: Weights, kept: jax.Array, skipped: jax.Array) -> Weights:
    """In this form, the rounding of `kept` cannot shrink or swell the average."""
    return {
        name: jnp.where(skipped, x, weights[name] + kept * (x - weights[name])) for name, x in average.items()
    }
