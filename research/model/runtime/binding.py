"""A module around its weights for one forward pass, which refuses writes that would be thrown away."""

import functools
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import jax
from flax import nnx

from treadle.errors import InputError
from treadle.parallel.sharding import gather
from treadle.research.model.context import Compute, Context, Ledger, Statistic
from treadle.research.model.runtime.handover import Readied
from treadle.research.model.weights import ROUNDED
from treadle.terminal import warn

_warn_once = functools.cache(warn)  # Every layer of every trace would say the same.


class Bound:
    """Matrices are gathered in the compute precision. Those still stacked wait for their own layer."""

    def __init__(self, structure: Any, state: Any, compute: Compute, step: Any = None):
        self.step = step
        self.module: Any = nnx.merge(structure, nnx.map_state(lambda _, variable: variable.replace(), state))
        self._statistics = {}
        for variable in variables(self.module).values():
            value, about = variable.get_value(), variable.get_metadata()
            value, ready = value if isinstance(value, Readied) else (value, None)
            if "layers" in about["axes"] and value.ndim == len(about["axes"]):
                continue
            if isinstance(variable, Statistic):
                self._statistics[id(variable)] = value
                variable.set_value(jax.lax.stop_gradient(value))
            elif isinstance(variable, nnx.Param) and about["role"] in ROUNDED and not about.get("stays"):
                axes = about["axes"][-value.ndim :]
                variable.set_value(gather(value, axes, compute.dtype, compute.reduce_dtype, ready))
            elif ready is not None:
                variable.set_value(value)
        self._values, self._attributes = self._read(), attributes(self.module)

    def __call__(self, x: jax.Array, context: Context) -> Any:
        self.begin(context.ledger)
        out = self.module(x, context)
        self.end(context.ledger)
        return out

    def begin(self, ledger: Ledger | None) -> None:
        if ledger:
            ledger.recorded = {key: [] for key in self._statistics}

    def end(self, ledger: Ledger | None) -> None:
        """Call this after the module, and `begin` before it."""
        if written := _changed(self._values, self._read()):
            raise InputError(
                f"{type(self.module).__name__} writes to its variable {written[0]} in the forward pass, "
                "which would be thrown away. Make it a treadle.Statistic, and call context.record "
                "(docs/guides/layers.md)."
            )
        for name in _changed(self._attributes, attributes(self.module)):
            _warn_once(
                f"{type(self.module).__name__} sets its attribute {name} in the forward pass. No later "
                "layer or step will see that: use context.carry or treadle.Statistic (docs/guides/layers.md)."
            )
        if ledger:
            # The term is zero, but its gradient is the sum of the values. So a statistic crosses layers,
            # pipeline, microbatches and replicas by the same road as every other gradient.
            for key, statistic in self._statistics.items():
                for value in ledger.recorded[key]:
                    term = (statistic - jax.lax.stop_gradient(statistic)) * value / len(ledger.recorded[key])
                    ledger.add("statistics", term.reshape(*value.shape[:2], -1).sum(-1))

    def as_layer(self, x: jax.Array, context: Context) -> jax.Array:
        """Calls a block. Of its context, only the carry goes on to the next."""
        given, declared = dict(vars(context)), dict(context.carry)
        name = type(self.module).__name__
        try:
            out = self(x, context)
        except jax.errors.ConcretizationTypeError as error:
            raise InputError(
                f"{name} needs a Python value of a traced array. If that is context.layer, use jnp.where, or "
                f"give the layers different options in model.pattern. JAX says: {str(error).splitlines()[0]}"
            ) from error
        if written := [key for key in _changed(given, vars(context)) if key != "carry"]:
            local = written[0] in (field.name for field in fields(context))
            raise InputError(
                f"{name} sets context.{written[0]}, which no later layer would see. "
                + (
                    f"To change it for one call, pass dataclasses.replace(context, {written[0]}=...)."
                    if local
                    else "Declare it in new_carry, and write to context.carry (docs/guides/layers.md)."
                )
            )
        for key in sorted(declared.keys() | context.carry.keys()):
            was, now = (getattr(carry.get(key), "shape", "absent") for carry in (declared, context.carry))
            if was != now:
                raise InputError(
                    f"{name} leaves context.carry[{key!r}] as {now}, but it was {was}. "
                    "Declare each name, with its shape, in the block's new_carry."
                )
        context.carry = {key: context.carry[key].astype(value.dtype) for key, value in declared.items()}
        return out

    def _read(self) -> dict[str, Any]:
        return {name: variable.get_value() for name, variable in variables(self.module).items()}


def variables(module: nnx.Module) -> dict[str, nnx.Variable]:
    """A module's own variable objects, by dotted name."""
    return {name_of(path): node for path, node in nnx.iter_graph(module) if isinstance(node, nnx.Variable)}


def attributes(module: nnx.Module) -> dict[str, Any]:
    """Those of a module and of the modules inside it, by dotted name."""
    modules = ((path, node) for path, node in nnx.iter_graph(module) if isinstance(node, nnx.Module))
    members = ((path, name, value) for path, owner in modules for name, value in vars(owner).items())
    return {name_of((*path, name)): value for path, name, value in members if not name.startswith("_pytree")}


def having(method: str, module: nnx.Module) -> list[Any]:
    """The module and those inside it, where they have this method."""
    return [
        node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Module) and hasattr(node, method)
    ]


def name_of(path: tuple[Any, ...]) -> str:
    """A matrix keeps its name inside a `LowRank`."""
    return ".".join(str(part) for part in path if part != "unadapted")


def _changed(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    return [name for name, value in after.items() if name not in before or before[name] is not value]
