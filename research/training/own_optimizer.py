"""Has an optax transformation of the user's do here what it does on a plain Flax model.

It is traced first, and what it turns out to do decides how it is run, or why it is refused.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from treadle.errors import InputError
from treadle.research.config.declared import DeclaredOptimizer
from treadle.research.config.run import Config
from treadle.research.model.weights import Weight, Weights
from treadle.research.training import traces
from treadle.research.training.optimizer import floats_of, mup_width_of, with_floats

_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "sqrt", "rsqrt", "square", "pow"),
    *("integer_pow", "exp", "log", "tanh", "select_n", "eq", "ne", "lt", "le", "gt", "ge", "and", "or"),
    *("not", "convert_element_type", "copy"),
}
_INJECTED = (optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState)


@partial(jax.tree_util.register_dataclass, data_fields=["each"], meta_fields=[])
@dataclass
class Layers:
    """A stacked weight, or its state, taken apart into its layers."""

    each: list[Any]


class OwnOptimizer:
    """Outside it, weights and state are stacked, as they are stored. Make it while tracing the network."""

    def __init__(self, config: Config, trained: dict[str, Weight], floats: list[str]):
        """`floats` are the optimizer's fields that the step takes as arguments."""
        self._optim, self._trained, self._floats = config.optim, trained, floats
        self._name = type(config.optim).__name__
        self._mup_scales: dict[str, float] = {}
        self._depths: dict[str, int] = {}
        try:
            stacked = self._trace_update({})
        except (InputError, jax.errors.ConcretizationTypeError):
            raise
        except Exception as error:
            raise InputError(
                f"{self._name} does not run on gradients, weights and the loss (`value`), which are all that "
                f"an optimizer gets. Choose another, or fix it. It raised {type(error).__name__}: "
                f"{str(error).strip().partition(chr(10))[0][:300]}"
            ) from error
        self._is_elementwise = all(
            equation.primitive.name in _ELEMENTWISE or not any(x.aval.shape for x in equation.invars)
            for equation in traces.operations(stacked)
        )
        self.has_point = False
        """Whether it is evaluated elsewhere than at the weights that it trains."""
        if config.optimizer_view == "stored":
            return
        if self._needs_layers(stacked):
            self._depths = {name: len(weight.layers) for name, weight in trained.items() if weight.layers}
        state = jax.eval_shape(self._optim.build(trained).init, self._abstract({}))
        self.has_point = bool(DeclaredOptimizer(self._optim).evaluation_point or _schedule_free(state))
        steps = config.steps
        factors = {config.schedule.factor(done, steps) for done in (0, steps // 2, steps - 1)}
        if len(factors) > 1 and not traces.is_used(stacked, floats.index("lr")):
            raise InputError(
                f"The updates of {self._name} do not depend on its `lr`, so they would not follow the "
                "schedule. Use self.lr in `build`, or set schedule.kind=constant schedule.warmup=0."
            )

    def scale_by_mup(self, base_width: int) -> None:
        """As AdamW is scaled, which is right where each entry moves alike, whatever its gradient's size."""
        if not self._is_elementwise or self.has_point or not self._ignores_scale():
            raise InputError(
                f"muP knows how to scale an optimizer like Adam or Lion, and {self._name} is not one. Give "
                "it a field `mup_width`, and scale its updates by that (docs/guides/extending.md)."
            )
        widths = {name: mup_width_of(self._trained, name) for name in self._trained}
        self._mup_scales = {name: base_width / width for name, width in widths.items() if width}

    def transformation(self, optim: Any) -> optax.GradientTransformationExtraArgs:
        """Of `optim`, which is the config's with the step's floats."""
        return self._adapted(optim, self._depths)

    def point(self, optim: Any, stored: Any, weights: Weights) -> Weights:
        """The weights to evaluate."""
        layered = _apart(weights, self._depths)
        state = _live(stored, optim.build(self._trained).init(layered))
        if named := DeclaredOptimizer(optim).evaluation_point:
            return weights | _stored(named(state, layered))
        for free in _schedule_free(state):
            own = {name: z for name, z in free.z.items() if jax.tree.leaves(z)}  # It may be masked.
            trained = {name: layered[name] for name in own}
            layered |= optax.contrib.schedule_free_eval_params(free._replace(z=own), trained)
        return _stored(layered)

    def _adapted(self, optim: Any, depths: Mapping[str, int]) -> optax.GradientTransformationExtraArgs:
        inner = given_the_loss(optim.build(self._trained))

        def update(gradients: Any, stored: Any, weights: Any = None, **extra: Any) -> Any:
            weights = _apart(weights, depths)
            fresh = inner.init(weights)
            changes, state = inner.update(_apart(gradients, depths), _live(stored, fresh), weights, **extra)
            self._check_alike("its updates", weights, changes, dtypes=False)
            self._check_alike("its state", fresh, state, dtypes=True)
            changes = _stored(changes)
            if self._mup_scales:  # The weight decay, which is the update for no gradient, is not scaled.
                decay = _stored(inner.update(optax.tree.zeros_like(weights), fresh, weights, **extra)[0])
                for name, scale in self._mup_scales.items():
                    changes[name] = decay[name] + scale * (changes[name] - decay[name])
            return changes, _stored(state)

        return optax.GradientTransformationExtraArgs(
            lambda weights: _stored(inner.init(_apart(weights, depths))), update
        )

    def _abstract(self, depths: Mapping[str, int]) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            name: jax.ShapeDtypeStruct(
                (depths[name], *weight.shape[1:]) if name in depths else weight.shape, weight.dtype
            )
            for name, weight in self._trained.items()
        }

    def _trace_update(self, depths: Mapping[str, int]) -> Any:
        """One update, whose first arguments are the floats. `depths` has the weights to take apart."""

        def adapted(floats: list[jax.Array]) -> optax.GradientTransformationExtraArgs:
            return self._adapted(
                with_floats(self._optim, dict(zip(self._floats, floats, strict=True))), depths
            )

        def update(floats: Any, gradients: Any, state: Any, weights: Any, loss: Any) -> Any:
            return adapted(floats).update(gradients, state, weights, value=loss)

        scalar, weights = jax.ShapeDtypeStruct((), jnp.float32), self._abstract(depths)
        floats = [scalar] * len(self._floats)
        state = jax.eval_shape(lambda floats, weights: adapted(floats).init(weights), floats, weights)
        return jax.make_jaxpr(update)(floats, weights, state, weights, scalar).jaxpr

    def _needs_layers(self, stacked: Any) -> bool:
        """Taking stacks apart costs copies and compile time, so it is done only where it matters."""
        depths = {name: 1 for name, weight in self._trained.items() if weight.layers}
        if not depths:
            return False
        try:
            layered = self._trace_update(depths)
        except Exception:  # Its own code takes each name's weight as one array, and so is written for stacks.
            return False
        stacking = ("unstack", "split", "squeeze", "slice", "stack", "concatenate", "broadcast_in_dim")
        outlines = [[row for row in traces.outline(x) if row[0] not in stacking] for x in (stacked, layered)]
        return not self._is_elementwise or outlines[0] != outlines[1]

    def _ignores_scale(self) -> bool:
        """Whether the first update is the same for a gradient a hundred times as large, and 0 for none."""
        optim = with_floats(self._optim, {"lr": floats_of(self._optim)["lr"] or 1.0})
        adapted = self._adapted(optim, {})

        def moves(size: jax.Array) -> jax.Array:
            zeros = {name: jnp.zeros((1,) * len(weight.shape)) for name, weight in self._trained.items()}
            gradients = {name: x + size for name, x in zeros.items()}
            changes = adapted.update(gradients, adapted.init(zeros), zeros, value=jnp.ones(()))[0]
            return jnp.stack([x.sum() for x in changes.values()])

        none, small, large = np.asarray(jax.jit(jax.vmap(moves))(np.array([0, 1, 100], np.float32)))
        return bool(not none.any() and np.allclose(small, large, rtol=0.01, atol=0))

    def _check_alike(self, what: str, before: Any, after: Any, *, dtypes: bool) -> None:
        def described(tree: Any) -> dict[str, str]:
            return {
                jax.tree_util.keystr(path, simple=True, separator="."): (
                    f"{jnp.asarray(x).dtype if dtypes else ''}{list(jnp.shape(x))}"
                )
                for path, x in jax.tree.leaves_with_path(tree)
            }

        old, new = described(before), described(after)
        for name in (name for name in old | new if old.get(name) != new.get(name)):
            raise InputError(
                f"{self._name} changes the type of {what}: {name or 'it'} should be "
                f"{old.get(name, 'absent')}, and is {new.get(name, 'absent')}. Have `update` keep the shapes "
                "and types of `init`."
            )


def given_the_loss(built: Any) -> optax.GradientTransformationExtraArgs:
    """`built`, which gets the loss if it takes it. Some, such as SAM, claim to take more and do not."""
    inner = optax.with_extra_args_support(built)

    def update(gradients: Any, state: Any, weights: Any = None, **extra: Any) -> Any:
        try:
            return inner.update(gradients, state, weights, **extra)
        except TypeError as error:
            if "unexpected keyword argument 'value'" not in str(error):
                raise
        return inner.update(gradients, state, weights)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _apart(weights: Weights, depths: Mapping[str, int]) -> dict[str, Any]:
    return {name: Layers(list(jnp.unstack(x))) if name in depths else x for name, x in weights.items()}


def _is_layers(node: Any) -> bool:
    return isinstance(node, Layers)


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(jnp.asarray(x).dtype, jax.dtypes.prng_key)


def _stored(tree: Any) -> Any:
    """With layers stacked, and random keys as plain numbers."""

    def stacked(node: Any) -> Any:
        return jax.tree.map(lambda *xs: jnp.stack(xs), *node.each) if _is_layers(node) else node

    tree = jax.tree.map(lambda x: jax.random.key_data(x) if _is_key(x) else jnp.asarray(x), tree)
    return jax.tree.map(stacked, tree, is_leaf=_is_layers)


def _live(stored: Any, fresh: Any) -> Any:
    """Undoes `_stored`. `fresh` is what `init` gives now, which has the form, and this step's rate."""

    def apart(like: Any, node: Any) -> Any:
        if not _is_layers(like):
            return node
        leaves, tree = jax.tree.flatten(node)
        layers = [jnp.unstack(leaf) for leaf in leaves]
        return Layers([jax.tree.unflatten(tree, [x[at] for x in layers]) for at in range(len(like.each))])

    def keyed(like: Any, x: Any) -> Any:
        return jax.random.wrap_key_data(x, impl=jax.random.key_impl(like)) if _is_key(like) else x

    def injected(like: Any, node: Any) -> Any:
        if not isinstance(like, _INJECTED):
            return node
        inner = _map_states(injected, like.inner_state, node.inner_state)
        return node._replace(hyperparams=like.hyperparams, inner_state=inner)

    state = jax.tree.map(keyed, fresh, jax.tree.map(apart, fresh, stored, is_leaf=_is_layers))
    return _map_states(injected, fresh, state)


def _map_states(function: Callable[[Any, Any], Any], fresh: Any, state: Any) -> Any:
    return jax.tree.map(function, fresh, state, is_leaf=lambda node: isinstance(node, _INJECTED))


def _schedule_free(state: Any) -> list[Any]:
    kind = optax.contrib.ScheduleFreeState
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]
