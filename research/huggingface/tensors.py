"""Where each of our weights lies among a checkpoint's tensors. One list serves import and export."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.research.huggingface.names import STACKED_EXPERTS
from treadle.research.huggingface.table import Family

if TYPE_CHECKING:
    from treadle.research.model.options import ModelOptions
    from treadle.research.model.runtime.network import Network
    from treadle.research.model.weights import Weight

_SUFFIXES = {".kernel": ".weight", ".scale": ".weight", ".bias": ".bias"}
_APART = ("multi_token.", "vision.", "projector.")


@dataclass(frozen=True)
class Tensor:
    """One tensor of a checkpoint."""

    name: str
    shape: tuple[int, ...]
    weights: tuple[str, ...] = ()
    """Ours that it holds, side by side on their last axis. With none, it is zeros."""
    widths: tuple[int, ...] = ()
    """Their sizes on that axis."""
    index: tuple[int, ...] = ()
    """Where it lies on their leading axes: the layer's place in its group, and the expert."""
    transposed: bool = False
    """Whether its last two axes are the other way round."""
    turns: int = 1
    """How many times the weights take turns, as heads do in a fused projection."""
    offset: int = 0
    """What ours are greater by."""
    exact: bool = False
    """It is kept in fp32, since rounding would choose other experts."""

    def dtype(self, asked: np.dtype) -> np.dtype:
        return np.dtype(np.float32) if self.exact else asked

    def split(self, value: np.ndarray) -> list[np.ndarray]:
        """Our weights' parts, laid out as ours. They are views, unless they take turns."""
        if not self.weights:
            return []
        if self.name.endswith("conv1d.weight"):
            value = value[:, 0]
        if self.name.endswith("patch_embedding.weight"):
            value = value.reshape(len(value), -1)
        value = value.swapaxes(-1, -2) if self.transposed else value
        value = value.astype(np.float32) + self.offset if self.offset else value
        ends = np.cumsum(self.widths[:-1], dtype=int) // self.turns
        parts = np.split(value.reshape(*value.shape[:-1], self.turns, -1), ends, -1)
        return [part.reshape(*value.shape[:-1], -1) for part in parts]

    def join(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """The inverse of `split`."""
        if not parts:
            return np.zeros(self.shape, np.float32)
        value = np.concatenate([part.reshape(*part.shape[:-1], self.turns, -1) for part in parts], -1)
        value = value.reshape(*value.shape[:-2], -1)
        value = value - self.offset if self.offset else value
        return (value.swapaxes(-1, -2) if self.transposed else value).reshape(self.shape)


def tensors_of(family: Family, network: Network, *, stacked: bool = False) -> list[Tensor]:
    """The tensors of this model in that family, embeddings first. `stacked` experts share tensors."""
    family = family.like(family.name, names=family.names.but(STACKED_EXPERTS)) if stacked else family
    weights = {
        name: weight
        for name, weight in network.weights.items()
        if (weight.parameter or name.endswith(".balance_bias")) and not name.startswith(_APART)
    }
    tensors = list(_tensors(family, family.names.outside, {name: name for name in weights}, weights))
    for options, layers in network.model.groups:
        own = {
            weight.family.removeprefix("layers.").replace("attention.", f"{options.mixer}."): name
            for name, weight in weights.items()
            if weight.layers == layers
        }
        tensors += _tensors(family, family.names.inside, own, weights, options, layers)
        if options.experts and not options.shared and "shared.width" in family.traits:
            tensors += _no_shared_expert(family, options.width, layers)
    assert {name for tensor in tensors for name in tensor.weights} == weights.keys(), (
        "a weight has no name there"
    )
    return tensors


def _tensors(
    family: Family,
    table: dict[str, str],
    own: dict[str, str],
    weights: Mapping[str, Weight],
    options: ModelOptions | None = None,
    layers: Sequence[int] = (),
) -> Iterator[Tensor]:
    """`own` has our weights' names, by what `table` calls them."""
    names, held = family.names, dict[tuple[str, str], list[str]]()
    for (module, theirs), (ending, suffix) in itertools.product(table.items(), {"": "", **_SUFFIXES}.items()):
        if (ours := module + ending) in own and not (ending and ours in table):
            held.setdefault((theirs, suffix), []).append(ours)
    for (theirs, suffix), parts in held.items():
        described = [weights[own[part]] for part in parts]
        leading, widths = bool(layers) + theirs.count("{}"), tuple(weight.shape[-1] for weight in described)
        shape = (*described[0].shape[leading:-1], sum(widths))
        transposed = bool(layers) and len(shape) > 1 and not parts[0].startswith(names.untransposed)
        shape = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
        details: dict[str, Any] = {
            "shape": (shape[0], 1, shape[1]) if theirs.endswith("conv1d.weight") else shape,
            "weights": tuple(own[part] for part in parts),
            "widths": widths,
            "transposed": transposed,
            "turns": getattr(options, names.by_turns[theirs]) if theirs in names.by_turns else 1,
            "offset": int(names.from_zero and bool(suffix) and parts[0].endswith(".scale")),
            "exact": not described[0].parameter,
        }
        for index in itertools.product(*map(range, described[0].shape[:leading])):
            name = f"{names.layer}.{layers[index[0]]}.{theirs.format(*index[1:])}" if layers else theirs
            yield Tensor(name + suffix, index=index, **details)


def _no_shared_expert(family: Family, width: int, layers: range) -> Iterator[Tensor]:
    """A family that always has a shared expert gets one of no width."""
    shapes = {"shared.gate": (0, width), "shared.up": (0, width), "shared.down": (width, 0)}
    shapes |= {"shared_gate": (1, width)} if family.options.get("shared.gate") else {}
    for layer, (ours, shape) in itertools.product(layers, shapes.items()):
        yield Tensor(f"{family.names.layer}.{layer}.{family.names.inside[f'mlp.{ours}']}.weight", shape)
