"""A copy of the weights that is laid out for writing one token at a time.

Such a step does little but read the weights, and a loop over stacked layers would copy each layer out first.
So each layer gets arrays of its own, already rounded, and the layers are unrolled.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from treadle.research.kernels.cpu import CpuKernels, FewRowsKernels
from treadle.research.model.network import Network
from treadle.research.model.options import ModelOptions
from treadle.research.model.weights import ROUNDED, Weight, Weights

MOST_COPIED = 2**32  # Bytes on a device, in fp32. A larger model stays stacked, and takes no more memory.


@jax.tree_util.register_dataclass
@dataclass
class Layers:
    """A stacked weight, as an array for each layer."""

    arrays: list[jax.Array]
    transposed: bool = field(metadata={"static": True})


def joined(weights: dict[str, Any]) -> Weights:
    """Stacked again, as the model expects. The model takes them apart at once, and XLA then drops both."""
    return {
        name: jnp.stack([x.T if each.transposed else x for x in each.arrays])
        if isinstance(each, Layers)
        else each
        for name, each in weights.items()
    }


class Unstacker:
    """Makes the copy. `network` is the one to run it with."""

    def __init__(self, network: Network):
        model, compute, described = network.model, network.compute, network.weights
        held = 4 * sum(math.prod(each.sharding.shard_shape(each.shape)) for each in described.values())
        fits = compute.dtype != jnp.float32 or held <= MOST_COPIED
        self._apart = isinstance(model, ModelOptions) and network.mesh.shape["stage"] == 1 and fits
        self._transposes = self._apart and isinstance(compute.kernels, CpuKernels) and network.mesh.size == 1
        if self._transposes:
            compute = replace(compute, kernels=FewRowsKernels())
        self.network = (
            network.like(model=replace(model, scan=False), compute=compute) if self._apart else network
        )
        self._changed = {
            name: each
            for name, each in described.items()
            if (self._apart and each.layers) or _dtype(each) != each.dtype
        }
        self._copy = jax.jit(
            lambda given: {name: self._one(self._changed[name], x) for name, x in given.items()}
        )

    def __call__(self, weights: Weights) -> dict[str, Any]:
        return weights | self._copy({name: weights[name] for name in self._changed})

    def _one(self, weight: Weight, x: jax.Array) -> Any:
        x = x.astype(_dtype(weight))
        if not (self._apart and weight.layers):
            return jax.lax.with_sharding_constraint(x, weight.sharding)
        if self._transposes and weight.role == "matrix" and weight.declared and x.ndim == 3:
            return Layers([each.T for each in jnp.unstack(x)], True)
        sharding = NamedSharding(weight.sharding.mesh, PartitionSpec(*weight.sharding.spec[1:]))
        return Layers(jax.lax.with_sharding_constraint(list(jnp.unstack(x)), sharding), False)


def _dtype(weight: Weight) -> Any:
    return weight.compute_dtype if weight.role in ROUNDED and weight.parameter else weight.dtype
