"""A model's FLOPs for each token: by formula for the built-in families, and from its trace for any other.

Both count the matmuls of the forward and backward passes, and nothing for recomputation.
"""

import enum
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal
from jax.sharding import AbstractMesh

from treadle.data.corpus import BatchSource
from treadle.data.sampling.rows import Shift
from treadle.data.source import Array
from treadle.parallel.regions.experts import dropless, through_experts
from treadle.parallel.regions.mask import Mask
from treadle.research.config.declared import DeclaredModel
from treadle.research.config.run import Config
from treadle.research.kernels.plain import ExactKernels
from treadle.research.model import delta
from treadle.research.model.config import arrays_of, own_classes
from treadle.research.model.context import Compute
from treadle.research.model.options import groups_of, keys_seen
from treadle.research.model.runtime.network import Network
from treadle.research.model.weights import Weights
from treadle.research.objectives.config import BuiltIn, source_of
from treadle.research.objectives.objective import Batch, Model, Objective
from treadle.research.training import traces

_SHARE = "share_of_flops="  # A scope whose matmuls count for this share of their size.


class _From(enum.Flag):
    """What a traced value depends on."""

    NOTHING = 0
    WEIGHTS = enum.auto()
    BATCH = enum.auto()
    GRADIENT = enum.auto()
    """It needs a gradient."""


def flops_per_token(objective: Objective, config: Config, arrays: Mapping[str, Array] | None) -> int:
    """`arrays` are a batch's, if the user's code makes its rows. A row counts as `seq_len` tokens."""
    total = _of_the_model(objective, config, arrays)
    if isinstance(config.objective, BuiltIn):  # Each frozen model reads the same tokens once.
        frozen = [*objective.frozen.values(), *(objective.network.base for _ in objective.bases)]
        total += sum(network.forward_flops(config.seq_len) for network in frozen)
    return total


def _of_the_model(objective: Objective, config: Config, arrays: Mapping[str, Array] | None) -> int:
    network, length = objective.network, config.seq_len
    model = network.model
    if not own_classes(model):
        return network.flops_per_token(length)
    mesh = AbstractMesh((1,) * len(network.mesh.axis_names), network.mesh.axis_names)
    compute = Compute(kernels=_Counting(DeclaredModel(model).vocab_size or 0))
    plain = network.like(compute=compute, mesh=mesh)
    # A model without the stack may say what its attention costs, in place of its products of activations.
    declared = 0 if groups_of(model) else DeclaredModel(model).attention_flops(length)
    frozen, is_whole = {}, _needs_its_objective(config, arrays)
    if is_whole:
        frozen = {name: other.like(compute=compute, mesh=mesh) for name, other in objective.frozen.items()}
        objective = replace(objective, network=plain, frozen=frozen, packed=False)
    if not (is_whole and arrays):
        arrays = Shift(length).arrays | arrays_of(model)

    def forward(weights: Weights, others: dict[str, Weights], batch: Batch) -> Any:
        row_1, separator, key = jnp.arange(1), jnp.int32(0), jax.random.PRNGKey(0)
        if is_whole:
            return objective(weights, others, batch, row_1, separator, key)
        trained = Model(plain, weights, row_1, separator, False, key, batch)
        return trained(batch["inputs"], batch["targets"]).cross_entropy

    weights, others = _shapes(plain), {name: _shapes(other) for name, other in frozen.items()}
    batch = {name: jax.ShapeDtypeStruct((1, *x.shape), x.dtype) for name, x in sorted(arrays.items())}
    with plain.tracing():
        jaxpr = jax.make_jaxpr(forward)(weights, others, batch).jaxpr
    learned = {name for name, weight in network.weights.items() if weight.trained}
    origins = [_From.WEIGHTS | (_From.GRADIENT if name in learned else _From.NOTHING) for name in weights]
    origins += [_From.WEIGHTS] * len(jax.tree.leaves(others))
    flowing = {"inputs", "targets"} if DeclaredModel(model).takes_tokens else set()
    if any(network.weights[name].stack for name in learned):  # It has an encoder.
        flowing |= batch.keys()
    origins += [_From.BATCH | (_From.GRADIENT if name in flowing else _From.NOTHING) for name in batch]
    return round(_count(jaxpr, origins, mixing=not declared)[0] / length + 3 * declared)


def _needs_its_objective(config: Config, arrays: Mapping[str, Array] | None) -> bool:
    """Whether an objective of the user's may call parts that the model does not, or alone knows how."""
    objective = config.objective
    if objective is None or isinstance(objective, BuiltIn):
        return False
    if not DeclaredModel(config.model).takes_tokens or (arrays and "inputs" not in arrays):
        return True
    return not hasattr(objective, "models") and type(source_of(objective)) is BatchSource


def _shapes(network: Network) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in sorted(network.weights.items())}


def _count(jaxpr: Any, arguments: list[_From], *, mixing: bool) -> tuple[float, list[_From]]:
    """The FLOPs, and what each result depends on. `mixing` counts products of two activations."""
    known, total = dict(zip(jaxpr.invars, arguments, strict=True)), 0.0

    def origin(x: Any) -> _From:
        return _From.NOTHING if isinstance(x, Literal) else known.get(x, _From.NOTHING)

    for equation in jaxpr.eqns:
        inputs, kind = [origin(x) for x in equation.invars], equation.primitive.name
        joined = _From.NOTHING
        for source in inputs:
            joined |= source
        results, flops = [joined] * len(equation.outvars), 0.0
        if kind == "scan":  # What it carries may start as a constant.
            carried = [x.aval for x in equation.outvars]
            inputs = [
                source or (joined if x.aval in carried else source)
                for x, source in zip(equation.invars, inputs, strict=True)
            ]
        for inner in traces.called_by(equation):
            given = inputs[1:] if kind == "cond" else inputs
            fits = len(given) == len(inner.invars)
            own, outputs = _count(inner, given if fits else [joined] * len(inner.invars), mixing=mixing)
            flops = max(flops, own)
            if kind != "cond" and len(outputs) == len(results):
                results = outputs
        if kind == "scan":
            flops *= equation.params["length"]
        elif kind == "pallas_call":
            flops *= math.prod(equation.params["grid_mapping"].grid)
        elif size := _multiplications(equation):
            of_batch = [_From.BATCH in source for source in inputs[:2]]
            is_statistic = any(
                source == _From.WEIGHTS and x.aval.ndim == 1
                for x, source in zip(equation.invars, inputs, strict=True)
            )
            if any(of_batch) and (mixing or not all(of_batch)) and not is_statistic:
                flops = 2 * size * (1 + sum(_From.GRADIENT in source for source in inputs[:2]))
        scopes = str(equation.source_info.name_stack).split("/")
        total += flops * math.prod(float(x.removeprefix(_SHARE)) for x in scopes if x.startswith(_SHARE))
        known.update(zip(equation.outvars, results, strict=True))
    return total, [origin(x) for x in jaxpr.outvars]


def _multiplications(equation: Any) -> int:
    kind, dimensions = equation.primitive.name, equation.params.get("dimension_numbers")
    if kind == "ragged_dot_general":
        dimensions = equation.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    if kind in ("dot_general", "ragged_dot_general"):
        summed = math.prod(equation.invars[0].aval.shape[axis] for axis in dimensions[0][0])
        return equation.outvars[0].aval.size * summed
    if kind == "conv_general_dilated":
        kernel = equation.invars[1].aval
        return equation.outvars[0].aval.size * kernel.size // kernel.shape[dimensions.rhs_spec[0]]
    return 0


class _Counting(ExactKernels):
    """Treadle's own mechanisms cost what their formulas say, and not what the plain code spends on them."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self._vocab_size = vocab_size

    def attention(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, *, asked: str, **scoring: Any
    ) -> jax.Array:
        keys = keys_seen(k.shape[1], mask.window, both_ways=not mask.causal and mask.prefix is None)
        flops = 2 * math.prod(q.shape[:3]) * (q.shape[3] + v.shape[3]) * keys
        return jnp.broadcast_to(_spend(flops, q, k, v), (*q.shape[:3], v.shape[3]))

    def form_of(self, function: Callable[..., Any]) -> Callable[..., Any]:
        forms: dict[Any, Any] = {
            dropless: _dropless,
            through_experts: _through_experts,
            delta.delta_rule: _delta_rule,
            delta.convolve: _convolve,
        }
        return forms.get(function, function)

    def project(self, x_NxD: jax.Array, table_VxD: jax.Array) -> jax.Array:
        with jax.named_scope(f"{_SHARE}{min(1, self._vocab_size / len(table_VxD))}"):  # It may be padded.
            return super().project(x_NxD, table_VxD)


def _spend(flops: float, *inputs: jax.Array) -> jax.Array:
    """A number that depends on `inputs`, and whose forward pass counts so many FLOPs."""
    x = sum(array.sum() for array in inputs) * jnp.ones(1)
    with jax.named_scope(f"{_SHARE}{flops / 2}"):
        return x @ x


def _routed(experts: Callable[..., Any], x_BxTxD: jax.Array, count: int, chosen: int) -> jax.Array:
    with jax.named_scope(f"{_SHARE}{chosen / count}"):
        return experts(jnp.broadcast_to(x_BxTxD, (count, *x_BxTxD.shape))).sum(0)


def _dropless(apply: Any, weights: Any, x: jax.Array, choices: jax.Array, *_: Any) -> jax.Array:
    count = len(jax.tree.leaves(weights)[0])
    return _routed(lambda rows: apply(weights, rows, 1.0), x, count, choices.shape[-1])


def _through_experts(experts: Any, x: jax.Array, choices: jax.Array, *_: Any, count: int, **__: Any) -> Any:
    return _routed(experts, x, count, choices.shape[-1]), choices < 0


def _delta_rule(q: jax.Array, k: jax.Array, v: jax.Array, *rest: jax.Array) -> Any:
    return v + _spend(6 * q.size * v.shape[-1], q, k, v), rest[-1]


def _convolve(x: jax.Array, taps: jax.Array, recent: jax.Array, _: jax.Array) -> Any:
    return x + _spend(2 * x.size * len(taps), x, taps), recent
