"""The roles of the weights in Flax's own layers, which name no axes."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from flax import nnx

from treadle.research.model.runtime.binding import name_of, variables
from treadle.research.model.weights import Role

_NORMS = (nnx.LayerNorm, nnx.RMSNorm, nnx.GroupNorm, nnx.InstanceNorm)
_CONVOLUTIONS = (nnx.Conv, nnx.ConvTranspose)


class LayerRole(NamedTuple):
    role: Role
    matrix_axes: tuple[int, int] = (1, 1)
    """Of a kernel's last axes, how many are its inputs and how many its outputs."""


def roles_in(module: nnx.Module, vocab_size: int) -> dict[str, LayerRole]:
    """By the weight's name. A kernel that may or may not be the output layer is left out."""
    held = variables(module)
    roles = {
        name_of((*path, attribute)): role
        for path, layer in nnx.iter_modules(module)
        for attribute, role in _roles_of(layer)
        if name_of((*path, attribute)) in held
    }
    vocabularies = {vocab_size}
    inputs, outputs = set(), {}
    for name, (role, (rows, columns)) in roles.items():
        shape = held[name].get_value().shape
        if role == "table" and shape[0] >= vocab_size:  # The vocabulary may be padded.
            vocabularies.add(shape[0])
        if role == "matrix" and "in_stack" not in held[name].get_metadata():
            inputs.add(math.prod(shape[-rows - columns : -columns]))
            outputs[name] = math.prod(shape[-columns:])
    if not vocab_size:  # A model that takes no tokens ends in the linear layer that no other could follow.
        last = [
            name for name, size in outputs.items() if size not in inputs and held[name].get_value().ndim == 2
        ]
        return roles | {name: LayerRole("head") for name in last if len(last) == 1}
    heads = [name for name, size in outputs.items() if size in vocabularies]
    if len(heads) == 1:
        return roles | {heads[0]: roles[heads[0]]._replace(role="head")}
    unclear = heads or [name for name, size in outputs.items() if size > vocab_size and size not in inputs]
    return {name: role for name, role in roles.items() if name not in unclear}


def _roles_of(layer: Any) -> Iterator[tuple[str, LayerRole]]:
    if isinstance(layer, (nnx.Linear, nnx.LinearGeneral, nnx.Einsum, *_CONVOLUTIONS, *_NORMS)):
        yield "bias", LayerRole("bias")
    if isinstance(layer, nnx.Embed):
        yield "embedding", LayerRole("table")
    elif isinstance(layer, _NORMS):
        yield "scale", LayerRole("gain")
    elif isinstance(layer, nnx.Linear):
        yield "kernel", LayerRole("matrix")
    elif isinstance(layer, nnx.LinearGeneral):
        yield "kernel", LayerRole("matrix", (len(layer.in_features), len(layer.out_features)))
    elif isinstance(layer, _CONVOLUTIONS):
        by_channel = isinstance(layer, nnx.Conv) and layer.feature_group_count == layer.in_features > 1
        window = 1 if isinstance(layer.kernel_size, int) else len(layer.kernel_size)
        yield "kernel", LayerRole("gain") if by_channel else LayerRole("matrix", (window + 1, 1))
