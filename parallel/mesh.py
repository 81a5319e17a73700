"""The device mesh: its six axes, and which of them cross the network."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from treadle.errors import InputError
from treadle.limits import Size

if TYPE_CHECKING:
    from jax.sharding import Mesh

# Outermost first. Neighbouring devices differ in the last axes, so the busiest ones stay on NVLink.
AXES = ("stage", "data", "fsdp", "expert", "context", "tensor")


@dataclass(frozen=True)
class MeshConfig:
    """How many ways each kind of parallelism splits the job. The product is the number of devices."""

    stage: Size = 1
    """Pipeline stages, which share out the layers."""
    data: Size | None = None
    """Replicas, which meet once a step to sum gradients. By default, the devices left over."""
    fsdp: Size = 1
    """Splits the batch, and the weights between uses."""
    expert: Size = 1
    """Splits the experts; elsewhere in the model it acts as `fsdp` does."""
    context: Size = 1
    """Splits each sequence, and the weights between uses."""
    tensor: Size = 1
    """Splits heads, MLP columns and the vocabulary."""
    shard_optimizer: bool = False
    """Splits the optimizer's state over `data` too."""
    interleave: Size = 1
    """The most runs of layers that a stage holds. More shrink the pipeline's bubble, and send more."""
    in_flight: Size | None = None
    """The most microbatches whose activations a pipeline holds at once. By default all of them, or as many
    as there are stages if those interleave."""
    keep_gathered: bool = False
    """Gathers the layers' weights once a step, and holds them for all its microbatches, unless pipelined."""

    def sizes(self) -> dict[str, int]:
        return {axis: getattr(self, axis) or 1 for axis in AXES}

    def fit(self, devices: int) -> MeshConfig:
        """This mesh with `data` filled in, for that many devices."""
        size = math.prod(self.sizes().values())
        if size == devices or (self.data is None and devices % size == 0):
            return replace(self, data=self.data or devices // size)
        asked = {axis: ways for axis, ways in self.sizes().items() if ways > 1} or {"data": 1}
        fixes = []
        for axis, ways in asked.items():
            room, rest = divmod(devices, size // ways)
            if rest == 0:
                fitting = divisors(room) if self.data is None else [room]
                fixes += [f"mesh.{axis}={near}" for near in nearest(ways, fitting)]
        shape = " × ".join(f"{axis}={ways}" for axis, ways in asked.items())
        raise InputError(
            f"The mesh ({shape}) does not fit {devices} device{'s' if devices > 1 else ''}. "
            f"Use {' or '.join(fixes) or 'sizes whose product divides that'}, "
            f"or run on {size} (--devices {size} simulates them)."
        )


def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def nearest(size: int, choices: Iterable[int]) -> list[int]:
    """The closest choice below `size` and the closest above it, where they exist."""
    choices = sorted(choices)
    return [choice for choice in choices if choice < size][-1:] + [
        choice for choice in choices if choice > size
    ][:1]


def build_mesh(config: MeshConfig, devices: Sequence[Any], hosts: Sequence[Hashable] | None = None) -> Mesh:
    """Lays the devices out node by node. `hosts` names each process's node; by default each has its own.

    The axes are Auto, so that a researcher's own JAX code runs sharded without a word about sharding.
    """
    import numpy as np
    from jax.sharding import Mesh

    ordered = sorted(devices, key=lambda device: (_node(device, hosts), device.process_index, device.id))
    return Mesh(np.array(ordered).reshape(*config.fit(len(devices)).sizes().values()), AXES)


def network_axes(mesh: Mesh, hosts: Sequence[Hashable] | None = None) -> list[str]:
    """The axes whose collectives leave a node."""
    import numpy as np

    nodes = np.array([_node(device, hosts) for device in mesh.devices.flat]).reshape(mesh.devices.shape)
    return [axis for index, axis in enumerate(mesh.axis_names) if np.diff(nodes, axis=index).any()]


def _node(device: Any, hosts: Sequence[Hashable] | None) -> int:
    return hosts.index(hosts[device.process_index]) if hosts else device.process_index
