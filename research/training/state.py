"""What training keeps beside the weights: any optimizer's state, and the moving average of `optim.ema`."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from treadle.errors import InputError
from treadle.parallel.sharding import STORAGE, spec
from treadle.research.config.declared import DeclaredOptimizer
from treadle.research.config.run import Config
from treadle.research.model.weights import Weight, Weights, role_of
from treadle.research.training import traces
from treadle.research.training.optimizer import OptimConfig, floats_of, is_ours, mup_width_of, with_floats
from treadle.research.training.own_optimizer import OwnOptimizer, given_the_loss
from treadle.research.training.placement import Placement

LARGE = 2**16  # Entries, from which even a vector of state is sharded.
_WRAPPERS = re.compile(r"\d+|inner_states?")


class OptimizerState:
    def __init__(self, placement: Placement):
        config = placement.config
        self._optim, self._mesh = config.optim, placement.mesh
        self._spread = (*STORAGE, "data") if config.mesh.shard_optimizer else STORAGE
        self._own: OwnOptimizer | None = None
        with placement.network.tracing():
            self.trained = {
                name: self._seen(name, weight, as_stored=config.optimizer_view == "stored")
                for name, weight in placement.network.weights.items()
                if weight.trained
            }
            """The weights as the optimizer sees them."""
            if not self.trained:
                raise InputError("No weight is left to train. Take something out of freeze.")
            self.floats = sorted(floats_of(self._optim))
            """The optimizer's fields that are arguments of the step."""
            try:
                state = self._trace(config)
            except jax.errors.ConcretizationTypeError:  # A user's `build` branches on one of them.
                self.floats = ["lr"]
                state = self._trace(config)
            leaves, self._tree = jax.tree.flatten_with_path(state)
            paths = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in leaves]
            names = own_names(paths, self.trained)
            self.abstract = {
                names[path]: self._place(*leaf) for path, leaf in zip(paths, leaves, strict=True)
            }
            if config.optimizer_view != "stored":
                self._refuse_guesses(config)
        if self._own and config.own_mup_width:
            self._own.scale_by_mup(config.own_mup_width)

    @property
    def has_point(self) -> bool:
        """Whether the optimizer is evaluated elsewhere than at the weights that it trains."""
        return bool(self._own and self._own.has_point)

    def optimizer(self, floats: jax.Array) -> optax.GradientTransformationExtraArgs:
        return self._built(self._with(floats))

    def point(self, floats: jax.Array, state: Any, weights: Weights) -> Weights:
        """The trained weights at which the optimizer is to be evaluated."""
        trained = {name: weights[name] for name in self.trained}
        return (
            self._own.point(self._with(floats), state, trained) if self._own and self.has_point else trained
        )

    def initialize(self, weights: Weights) -> Weights:
        return self.named(self._built(self._optim).init({name: weights[name] for name in self.trained}))

    def named(self, state: Any) -> Weights:
        return dict(zip(self.abstract, jax.tree.leaves(state), strict=True))

    def nested(self, named: Weights) -> Any:
        return jax.tree.unflatten(self._tree, [named[name] for name in self.abstract])

    def _seen(self, name: str, weight: Weight, *, as_stored: bool) -> Weight:
        if as_stored:
            role = role_of(name, weight.axes, None) if weight.of_flax else weight.role
            weight = replace(weight, role=role, of_flax=False, matrix_axes=(1, 1))
        layout = spec(weight.axes, weight.shape, self._spread if weight.matrix else ())
        return replace(weight, sharding=NamedSharding(self._mesh, layout))

    def _with(self, floats: jax.Array) -> Any:
        return with_floats(self._optim, dict(zip(self.floats, floats, strict=True)))

    def _built(self, optim: Any) -> optax.GradientTransformationExtraArgs:
        return self._own.transformation(optim) if self._own else optim.build(self.trained)

    def _shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            name: jax.ShapeDtypeStruct(weight.shape, weight.dtype) for name, weight in self.trained.items()
        }

    def _trace(self, config: Config) -> Any:
        if not is_ours(self._optim):
            self._own = OwnOptimizer(config, self.trained, self.floats)
        floats = jax.ShapeDtypeStruct((len(self.floats),), jnp.float32)
        return jax.eval_shape(lambda x, weights: self.optimizer(x).init(weights), floats, self._shapes())

    def _refuse_guesses(self, config: Config) -> None:
        """Asks for a weight's role or width where the updates would differ by it."""
        declare = 'role="matrix" in nnx.Param, or kernel_metadata={"role": "matrix"} in a layer of Flax'
        guessed = {
            name: replace(weight, role="table") for name, weight in self.trained.items() if weight.guessed
        }
        if guessed and self._outline(self.trained) != self._outline(self.trained | guessed):
            raise InputError(
                f"The optimizer treats hidden matrices apart, and cannot know the role of "
                f"{', '.join(guessed)}. Declare matrix, table, head or gain, as with {declare} "
                "(docs/guides/extending.md)."
            )
        scaled = (name for name, weight in self.trained.items() if weight.matrix and weight.role != "table")
        unknown = [name for name in scaled if not mup_width_of(self.trained, name)]
        if unknown and (config.own_mup_width or DeclaredOptimizer(self._optim).mup_width):
            raise InputError(
                f'muP cannot know the width of {", ".join(unknown)}. Name an "embed" axis, or declare a '
                f"role, as with {declare} (docs/guides/extending.md)."
            )

    def _outline(self, described: dict[str, Weight]) -> Any:
        def update(gradients: Weights, weights: Weights, loss: jax.Array) -> Any:
            built = given_the_loss(self._optim.build(described))
            return built.update(gradients, built.init(weights), weights, value=loss)

        loss = jax.ShapeDtypeStruct((), jnp.float32)
        return traces.outline(jax.make_jaxpr(update)(self._shapes(), self._shapes(), loss).jaxpr)

    def _place(self, path: Any, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        """State that mirrors a weight is sharded as that is, and other large state where it can be."""
        twins = [self.trained[part.key] for part in path if getattr(part, "key", None) in self.trained]
        for twin in (twin for twin in twins if twin.shape == leaf.shape):
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=twin.sharding)
        stacked = any(twin.layers and leaf.shape[:1] == twin.shape[:1] for twin in twins)
        axes = tuple("layers" if stacked and at == 0 else None for at in range(leaf.ndim))
        is_large = axes.count(None) > 1 or leaf.size >= LARGE
        layout = spec(axes, leaf.shape, (*self._spread, "tensor")) if is_large else PartitionSpec()
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(self._mesh, layout))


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
