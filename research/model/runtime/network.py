"""Any model on a mesh, as a pure function of a flat dictionary of weights."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from treadle.errors import InputError
from treadle.parallel.sharding import STORAGE, spec
from treadle.research.config.declared import DeclaredModel
from treadle.research.kernels.plain import using
from treadle.research.model.context import STEP, Compute, Context, Statistic
from treadle.research.model.prediction import Prediction
from treadle.research.model.runtime.binding import Bound, attributes, name_of
from treadle.research.model.runtime.convolutions import keep_whole
from treadle.research.model.runtime.flax_layers import roles_in
from treadle.research.model.weights import MATRICES, Weight, Weights, matching, role_of


class Network:
    """`model` is a config with `build(rngs)`. Nothing is allocated until `initialize`."""

    step = 0
    """The updates behind its weights, for a call that does not say."""
    needs_whole_rows = False
    """Whether it must run each row's own tokens, even where rows start alike."""

    def __init__(self, model: Any, mesh: Mesh, compute: Compute | None = None, freeze: Iterable[str] = ()):
        self.model, self.mesh, self.compute = model, mesh, compute or Compute()
        with self.tracing():
            module = jax.eval_shape(self._build)
            self._flax_roles = roles_in(module, DeclaredModel(model).vocab_size or 0)
            self._structure, state = nnx.split(module)
            self._variables = {name_of(path): (path, variable) for path, variable in nnx.to_flat_state(state)}
            self.weights = {
                name: self._describe(name, variable) for name, (_, variable) in self._variables.items()
            }
        families = {
            name: weight.family for name, weight in self.weights.items() if weight.parameter or weight.rule
        }
        for name in matching(freeze, families, "freeze"):
            self.weights[name] = replace(self.weights[name], trained=False, rule=lambda state, _: state)

    @property
    def base(self) -> "Network":
        """The model with any adapters off. It takes the same weights."""
        return self

    @property
    def fixed(self) -> dict[str, jax.ShapeDtypeStruct]:
        """As `abstract`, for the weights that no step changes. With any, `base` stays as it starts."""
        return {name: array for name, array in self.abstract.items() if self.weights[name].fixed}

    def remarks(self) -> list[str]:
        """Lines to add where a run announces its model."""
        return []

    def like(self, *, model: Any = None, compute: Compute | None = None, mesh: Any = None) -> "Network":
        """Another way to run the same weights."""
        return Network(model or self.model, self.mesh if mesh is None else mesh, compute or self.compute)

    def merged(self, weights: Weights) -> Weights:
        """Weights with which `base` computes what this model does."""
        return weights

    @property
    def parameters(self) -> int:
        return sum(weight.size for weight in self.weights.values() if weight.parameter)

    @property
    def active_parameters(self) -> int:
        """Entries of the matrices that each token is multiplied by."""
        return round(sum(weight.size * weight.share for weight in self.weights.values()))

    def forward_flops(self, seq_len: int) -> int:
        """For each token."""
        return round(2 * self.active_parameters + DeclaredModel(self.model).attention_flops(seq_len))

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward, with nothing for recomputation or for a frozen weight's gradient."""
        matmuls = sum(
            weight.size * weight.share * (6 if weight.trained else 4) for weight in self.weights.values()
        )
        matmuls += DeclaredModel(self.model).other_flops(self.weights) / seq_len
        return round(matmuls + 3 * DeclaredModel(self.model).attention_flops(seq_len))

    @property
    def abstract(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Each weight's shape, type and place in storage."""
        return {
            name: jax.ShapeDtypeStruct(weight.shape, weight.dtype, sharding=weight.sharding)
            for name, weight in self.weights.items()
        }

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Enter this around a trace of the model. It names the mesh and the kernels, and rules out TF32."""
        exact = "highest" if self.compute.dtype == jnp.float32 else "default"
        mesh = jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh)
        with mesh, jax.default_matmul_precision(exact), using(self.compute.kernels):
            yield

    def initialize(self, key: jax.Array, given: Weights | None = None) -> Weights:
        """Fresh weights, unless they are `given`. Under jit, each device makes only its own slices."""
        if given:
            return given
        state = nnx.state(self.model.build(nnx.Rngs(key)))
        return {name_of(path): variable.get_value() for path, variable in nnx.to_flat_state(state)}

    def module(self, weights: Weights) -> Any:
        """The NNX module around these weights, as they are stored."""
        return nnx.merge(self._structure, self._state(weights))

    def bind(self, weights: Weights) -> Bound:
        return Bound(self._structure, self._state(weights), self.compute, weights.get(STEP))

    def __call__(self, weights: Weights, tokens_BxT: jax.Array, context: Context) -> Prediction:
        return self.predict(self.bind(weights), tokens_BxT, context)

    def predict(self, bound: Bound, tokens_BxT: jax.Array, context: Context) -> Prediction:
        if not DeclaredModel(self.model).takes_tokens:
            raise InputError(
                f"{type(self.model).__name__} takes no tokens, so only an objective of your own can call it, "
                "as model.module(...). A language model needs a field `vocab_size`."
            )
        if context.step is None:
            context.step = jnp.asarray(self.step if bound.step is None else bound.step)
        output = bound(tokens_BxT, context)
        if hasattr(output, "table"):
            return output
        if (shape := jnp.shape(output))[:-1] != tokens_BxT.shape or shape[-1] < self.model.vocab_size:
            wanted = (*tokens_BxT.shape, self.model.vocab_size)
            raise InputError(f"The model gives the shape {shape}. Return logits for each token, {wanted}.")
        return Prediction(output)

    def _build(self) -> nnx.Module:
        module = self.model.build(nnx.Rngs(0))
        keep_whole(module)
        for name, value in attributes(module).items():
            if isinstance(value, jax.Array):
                raise _bare_array(name)
        return module

    def _state(self, weights: Weights) -> Any:
        return nnx.from_flat_state(
            {path: variable.replace(weights[name]) for name, (path, variable) in self._variables.items()}
        )

    def _describe(self, name: str, variable: Any) -> Weight:
        """It also writes the axes and the role on the variable, where it named none."""
        if not isinstance(variable, nnx.Variable):
            raise _bare_array(name)
        if isinstance(variable, nnx.RngState | nnx.BatchStat):
            raise InputError(
                f"The model's {name} changes in the forward pass, so results would depend on the mesh. "
                "Use context.dropout for randomness, and treadle.Statistic for state."
            )
        value, about, parameter = (
            variable.get_value(),
            variable.get_metadata(),
            isinstance(variable, nnx.Param),
        )
        axes = tuple(about.get("axes") or [None] * value.ndim)
        if len(axes) != value.ndim:
            raise InputError(
                f"The model's {name} has shape {value.shape} but axes {axes}. Name one for each."
            )
        if parameter and value.dtype != jnp.float32:
            raise InputError(f"The model's {name} is {value.dtype}. Keep it float32, and set `precision`.")
        declared = about.get("role")
        of_flax = self._flax_roles.get(name)
        by_layer = of_flax.role if of_flax and declared is None and not {*axes} - {None, "layers"} else None
        role = "state" if isinstance(variable, Statistic) else by_layer or role_of(name, axes, declared)
        variable.set_metadata("axes", axes)
        variable.set_metadata("role", role)
        layers, within = about.get("in_stack", (None, name))
        stack = name.removesuffix(within).removesuffix(f"{layers[0]}." if layers else "")
        multiplied = parameter and role in MATRICES and role != "table"
        return Weight(
            shape=value.shape,
            dtype=value.dtype,
            axes=axes,
            role=role,
            declared=declared is not None,
            parameter=parameter,
            trained=parameter,
            sharding=NamedSharding(self.mesh, spec(axes, value.shape, STORAGE if role in MATRICES else ())),
            compute_dtype=self.compute.dtype,
            family=stack + within,
            layers=layers,
            stack=about.get("stack", ""),
            share=about.get("share", 1.0) * multiplied,
            rule=about.get("rule"),
            of_flax=by_layer is not None,
            matrix_axes=of_flax.matrix_axes if of_flax else (1, 1),
        )


def _bare_array(name: str) -> InputError:
    return InputError(
        f"The model's {name} is a bare array. Wrap it in nnx.Param to train it, in nnx.Variable if it is "
        "constant, or in treadle.Statistic if it changes."
    )
