"""Carries a run's state over to a model that has grown, so that it computes what it did before.

A stacked weight is taken apart into its layers, since the two models may group those differently.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from treadle.errors import InputError
from treadle.research.config import sections
from treadle.research.config.declared import DeclaredModel
from treadle.research.config.run import can_change
from treadle.research.model.experts import Experts
from treadle.research.model.options import ModelOptions, groups_of
from treadle.research.model.parts import Router
from treadle.research.model.runtime.binding import name_of
from treadle.research.model.runtime.network import Network
from treadle.research.model.runtime.regrouping import Place, by_place, places, stacked
from treadle.research.model.weights import Weight, Weights

if TYPE_CHECKING:
    from treadle.research.training.program import Program, State

# A router this small still spreads tokens over the experts, and gives every expert the same score.
FAINT = 1e-6


def check_growth(old: "Program", new: "Program", step: int, surgery: Any) -> None:
    """Refuses a growth that would lose a weight, or whose weights the run could not store."""
    if surgery or old.network.abstract != new.network.abstract:
        if new.network.fixed:
            raise InputError(
                f"With lora, the model's weights cannot change after step {step:,}. Start a run from this "
                "one with `train --init-from`, and grow that."
            )
        if new.starting:
            raise InputError(
                f"objective.{new.starting[0]} is the starting model, so the model cannot grow after step "
                f"{step:,}. Grow it before this run, or name a model in that key from the start."
            )
    if not surgery and (misfit := next(_misfits(old.network, new.network), None)):
        raise InputError(
            f"The model cannot grow so after step {step:,}: {misfit}. Leave that change out, or give a "
            "`surgery` that makes the new weights (docs/guides/growth.md)."
        )


def grow(old: "Program", new: "Program", state: "State", surgery: Any = None) -> "State":
    """The state of `new`, from that of `old`. Every rank must call it."""
    if not surgery and old.network.abstract == new.network.abstract:
        return state

    def run(function: Callable[..., Any], like: Any, *arguments: Any) -> Any:
        lowered = new.lowered(function, arguments, jax.tree.map(lambda x: x.sharding, like))
        return lowered.compile(new.options)(*arguments)

    def weights_from(weights: Weights) -> Weights:
        network = new.network
        if not surgery:
            return run(lambda *given: _grown(old.network, network, *given), network.abstract, weights, key)
        made = surgery.build()(dict(weights), run(network.initialize, network.abstract, key))
        return placed(made, network.abstract, type(surgery).__name__)

    key = new.key(0)
    after = {"weights": weights_from(state["weights"])}
    if like := new.abstract_state.get("average"):
        average = weights_from(old.averaged(state))
        after["average"] = placed({name: average[name] for name in like}, like, "The average")
    after["optimizer"] = run(
        lambda *given: _optimizer_state(old, new, *given),
        new.moments.abstract,
        state["optimizer"],
        state["weights"],
        after["weights"],
    )
    return after


def placed(arrays: Any, like: Mapping[str, jax.ShapeDtypeStruct], who: str) -> Weights:
    """A copy of the user's arrays that lies as `like` says. It refuses other names or shapes."""
    if not isinstance(arrays, Mapping):
        raise InputError(f"{who} gives {type(arrays).__name__}. Give a dictionary of arrays by name.")
    for name in [*like, *arrays]:
        given = jnp.shape(arrays[name]) if name in arrays else "absent"
        if given != (wanted := like[name].shape if name in like else "absent"):
            raise InputError(f"{who} leaves {name} as {given}, and the model needs it to be {wanted}.")

    def place(x: Any, wanted: jax.ShapeDtypeStruct) -> jax.Array:
        # Each is a copy, since the step uses its arguments up, and one array may have two names.
        if isinstance(x, jax.Array) and not x.is_fully_addressable:
            return jax.device_put(jnp.array(x, wanted.dtype, copy=True), wanted.sharding)
        return jax.make_array_from_callback(
            wanted.shape, wanted.sharding, np.array(x, wanted.dtype).__getitem__
        )

    return {name: place(arrays[name], wanted) for name, wanted in like.items()}


def _described(network: Network) -> dict[Place, Weight]:
    return {place: weight for weight in network.weights.values() for place in places(weight)}


def _source(place: Place, weight: Weight, old: Mapping[Place, Any]) -> Place | None:
    """Where the old model has this weight. An expert may come from a plain MLP."""
    dense = (place[0].replace(".experts.", "."), place[1])
    return place if place in old else dense if "experts" in weight.axes and dense in old else None


def _misfits(old: Network, new: Network) -> Iterator[str]:
    if groups_of(old.model) and groups_of(new.model):
        for layer, pair in enumerate(zip(old.model.each_layer, new.model.each_layer, strict=False)):
            first, then = (sections.flatten(sections.to_tree(options), "model.") for options in pair)
            for key in first | then:
                if first.get(key) != then.get(key) and not can_change(key, first.get(key), then.get(key)):
                    yield f"layer {layer} would have another {key}"
    before, carried = _described(old), set()
    for place, weight in _described(new).items():
        if (source := _source(place, weight, before)) is None:
            continue
        carried.add(source)
        was, now = (x.shape[bool(x.layers) :] for x in (before[source], weight))
        sizes = zip(was[::-1], now[::-1], weight.axes[::-1], strict=False)
        widens = (
            a == b
            or (a < b and (axis == "mlp" or weight.role == "table" or (a, b) == _vocabularies(old, new)))
            for a, b, axis in sizes
        )
        if len(now) - len(was) != (source != place) or not all(widens):
            yield f"{_name(source)} is {was}, and would be {now}"
    yield from (f"{_name(place)} would be lost" for place in before if place not in carried)


def _vocabularies(*networks: Network) -> tuple[int | None, ...]:
    return tuple(DeclaredModel(network.model).vocab_size for network in networks)


def _name(place: Place) -> str:
    return place[0] if place[1] is None else f"{place[0]} of layer {place[1]}"


def _grown(old: Network, new: Network, weights: Weights, key: jax.Array) -> Weights:
    """What the old model lacks starts as in a new run, but adds nothing to the residual stream."""
    before, after = by_place(weights, old.weights), by_place(new.initialize(key), new.weights)
    described, mixtures = _described(new), _mixtures(new)
    # A norm undoes the size of what it reads, so where one follows, its gain must be the zero.
    gains = {place for place in after if place[0].endswith("_out_norm.scale") and place not in before}
    normed = {layer for _, layer in gains}
    for place, weight in described.items():
        x, source = after[place], _source(place, weight, before)
        adds = weight.role == "matrix" and weight.layers is not None and weight.axes[-1] == "embed"
        if place in gains or (adds and place[1] not in normed):
            x = jnp.zeros_like(x)
        if source is None:
            after[place] = FAINT * x if _is_uneven_router(place, weight, mixtures, before) else x
            continue
        kept = before[source]
        if source != place and weight.axes[-1] == "embed":
            kept /= _gate_sum(mixtures[place[0].rpartition(".experts.")[0], place[1]])
        for axis in range(-kept.ndim, 0):
            # A new token's logit is the mean of the others', so it takes less than an even share.
            if (sizes := (kept.shape[axis], x.shape[axis])) == _vocabularies(old, new) and sizes[0] < sizes[
                1
            ]:
                x = _over(x, kept.mean(axis, keepdims=True), along=axis)
        after[place] = _over(x, kept)
    return stacked(after, new.weights)


def _over(base: jax.Array, x: jax.Array, along: int | None = None) -> jax.Array:
    """`base`, with `x` in its first corner. `x` is repeated for each expert, and `along` one axis."""
    shape = [*base.shape[: base.ndim - x.ndim], *x.shape]
    if along is not None:
        shape[along] = base.shape[along]
    return base.at[tuple(slice(size) for size in shape)].set(jnp.broadcast_to(x, shape))


def _mixtures(network: Network) -> dict[Place, ModelOptions]:
    """The options of each mixture of experts, by its module's family and its layer."""
    mixtures = {}
    for path, module in nnx.iter_modules(network.module(network.abstract)):  # type: ignore[arg-type]
        if isinstance(module, Experts):
            for family, layer in places(network.weights[name_of((*path, "router"))]):
                mixtures[family.removesuffix(".router"), layer] = module.config
    return mixtures


def _is_uneven_router(
    place: Place, weight: Weight, mixtures: Mapping[Place, ModelOptions], before: Mapping[Place, Any]
) -> bool:
    """Whether it routes to copies of an MLP, with gates whose sum would differ from token to token."""
    module, layer = place[0].removesuffix(".router"), place[1]
    if weight.role != "router" or (f"{module}.down.kernel", layer) not in before:
        return False
    return (module, layer) in mixtures and not mixtures[module, layer].gates_sum_to_one


def _gate_sum(options: ModelOptions) -> float:
    """Of a token's gates, under a `FAINT` router."""
    router = options.router or Router()
    if options.gates_sum_to_one:
        return router.scale
    return router.scale * options.top_k * (0.5 if router.score == "sigmoid" else 1 / options.experts)


def _optimizer_state(
    old: "Program", new: "Program", state: Weights, before: Weights, after: Weights
) -> Weights:
    """It is kept for each entry of a weight that is as it was. The rest starts as in a new run."""
    fresh, networks = new.moments.initialize(after), (old.network, new.network)
    was, now = (by_place(x, network.weights) for x, network in zip((before, after), networks, strict=True))
    stored = {
        (kind, place): x
        for name, kind, weight in _owners(state, old.network)
        for place, x in zip(places(weight), state[name] if weight.layers else [state[name]], strict=True)
    }

    def kept(x: jax.Array, kind: str, place: Place, weight: Weight) -> jax.Array:
        source = _source(place, weight, was)
        if source is None or (earlier := stored.get((kind, source))) is None:
            return x
        mirrors = earlier.shape == was[source].shape and x.shape == now[place].shape
        if not mirrors:  # Such as Adafactor's means of rows.
            if was[source].shape != now[place].shape or earlier.shape != x.shape:
                return x
            return jnp.where((was[source] == now[place]).all(), earlier, x)
        added = x.ndim - earlier.ndim
        if added != (source != place) or np.less(x.shape[added:], earlier.shape).any():
            return x
        # The state may be a copy of the weight, as a schedule-free optimizer's is.
        return jnp.where(_over(now[place], was[source]) == now[place], _over(x, earlier), x)

    owned = {}
    for name, kind, weight in _owners(fresh, new.network):
        parts = zip(fresh[name] if weight.layers else [fresh[name]], places(weight), strict=True)
        owned[name] = jnp.stack([kept(x, kind, place, weight) for x, place in parts]).reshape(
            fresh[name].shape
        )
    same = {name: state[name] for name, x in fresh.items() if name in state and state[name].shape == x.shape}
    return fresh | same | owned


def _owners(state: Weights, network: Network) -> Iterator[tuple[str, str, Weight]]:
    """The arrays that belong to one weight: each one's name, that name less the weight's, and the weight."""
    for name, x in state.items():
        dotted = f".{name.replace('~', '.~')}."
        if owner := max((own for own in network.weights if f".{own}." in dotted), key=len, default=None):
            weight = network.weights[owner]
            if not weight.layers or x.shape[:1] == weight.shape[:1]:
                yield name, dotted.replace(f".{owner}.", ".", 1), weight
