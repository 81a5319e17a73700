"""Any model on a mesh, as a pure function of a flat dictionary of weights."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from treadle.errors import InputError
from treadle.parallel.sharding import STORAGE, Axes, is_matrix, spec
from treadle.research.model.context import Compute, Context, Tally
from treadle.research.model.prediction import Readout
from treadle.research.model.stack import axes_of, for_compute

Weights = dict[str, jax.Array]


@dataclass(frozen=True)
class Weight:
    """What is known of a weight before it exists."""

    shape: tuple[int, ...]
    dtype: Any
    axes: Axes
    kind: type
    """nnx.Param if it is trained, or Tally, or another nnx.Variable, which stays constant."""
    sharding: NamedSharding
    compute_dtype: Any

    @property
    def trained(self) -> bool:
        return issubclass(self.kind, nnx.Param)

    @property
    def tally(self) -> bool:
        return issubclass(self.kind, Tally)

    @property
    def matrix(self) -> bool:
        """Whether it is a matrix or a stack of them, rather than a bias or a norm's scale."""
        return is_matrix(self.axes)


class Network:
    """`model` is a config with `vocab_size` and `build(rngs)`. Nothing is allocated until `initialize`."""

    def __init__(self, model: Any, mesh: Mesh, compute: Compute = Compute()):  # noqa: B008
        self.model, self.mesh, self.compute = model, mesh, compute
        with self.tracing():
            self._structure, state = nnx.split(jax.eval_shape(lambda: model.build(nnx.Rngs(0))))
            self._variables = {_name(path): (path, each) for path, each in nnx.to_flat_state(state)}
            self.weights = {name: self._describe(name, each) for name, (_, each) in self._variables.items()}

    @property
    def parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.weights.values() if weight.trained)

    @property
    def abstract(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Each weight's shape, type and place in storage."""
        return {
            name: jax.ShapeDtypeStruct(weight.shape, weight.dtype, sharding=weight.sharding)
            for name, weight in self.weights.items()
        }

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Enter this inside a jitted function to run the model. It names the mesh and rules out TF32."""
        exact = "highest" if self.compute.dtype == jnp.float32 else "default"
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh), jax.default_matmul_precision(exact):
            yield

    def initialize(self, key: jax.Array) -> Weights:
        """Fresh weights. Under jit with `abstract`'s shardings, each device makes only its own slices."""
        state = nnx.state(self.model.build(nnx.Rngs(key)))
        return {_name(path): each.get_value() for path, each in nnx.to_flat_state(state)}

    def module(self, weights: Weights, context: Context | None = None) -> Any:
        """The NNX module around these weights; given a context, with those outside a stack gathered."""
        flat = {}
        for name, (path, variable) in self._variables.items():
            flat[path] = variable.replace(weights[name])
            if context is not None and "layers" not in self.weights[name].axes:
                flat[path] = for_compute(flat[path], context.compute)
        return nnx.merge(self._structure, nnx.from_flat_state(flat))

    def __call__(self, weights: Weights, tokens_BxT: jax.Array, context: Context) -> Readout | jax.Array:
        return self.module(weights, context)(tokens_BxT, context)

    def _describe(self, name: str, variable: Any) -> Weight:
        if not isinstance(variable, nnx.Variable):
            raise InputError(f"The model's {name} is a bare array. Wrap it in nnx.Param, or nnx.Variable.")
        if isinstance(variable, nnx.RngState | nnx.BatchStat):
            raise InputError(
                f"The model's {name} changes in the forward pass, so results would depend on the mesh. "
                "Use context.dropout for randomness, and a norm that treats each row alone."
            )
        value, axes = variable.get_value(), axes_of(variable)
        if len(axes) != value.ndim:
            raise InputError(
                f"The model's {name} has shape {value.shape} but axes {axes}. Name one for each."
            )
        if isinstance(variable, nnx.Param) and value.dtype != jnp.float32:
            raise InputError(f"The model's {name} is {value.dtype}. Keep it float32, and set `precision`.")
        sharding = NamedSharding(self.mesh, spec(axes, value.shape, STORAGE))
        return Weight(value.shape, value.dtype, axes, type(variable), sharding, self.compute.dtype)


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))
