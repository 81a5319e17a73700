"""Compares the copies that devices hold of an array, by checksums that each device takes of its own."""

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


@dataclass(frozen=True)
class Mismatch:
    name: str
    """Of the array."""
    devices: tuple[Any, ...]
    """Those that were outvoted, or without a majority all that hold a copy."""
    outvoted: bool


def mismatches(
    arrays: Mapping[str, jax.Array], along: Collection[str], options: Mapping[str, Any]
) -> list[Mismatch]:
    """Compares the copies that lie `along` some mesh axes. Every rank must call it, and gets the same answer.

    `options` are for the compiler.
    """
    by_mesh: dict[Mesh, dict[str, Any]] = defaultdict(dict)
    for name, x in arrays.items():
        if _axes_of_copies(x.sharding, along):
            by_mesh[x.sharding.mesh][name] = x  # type: ignore[attr-defined]
    found = []
    for mesh, copied in by_mesh.items():
        function = _checksums(mesh, tuple(x.sharding.spec for x in copied.values()), tuple(options.items()))
        table = np.asarray(function(*copied.values()).addressable_data(0))
        for (name, x), sums in zip(copied.items(), table.T, strict=True):
            sums_GxC, devices_GxC = (
                _by_copy(grid, x.sharding, along) for grid in (sums.reshape(mesh.devices.shape), mesh.devices)
            )
            for group in np.flatnonzero((sums_GxC != sums_GxC[:, :1]).any(1)):
                found.append(_vote(name, sums_GxC[group], devices_GxC[group]))
    return found


def checksum(x: jax.Array) -> jax.Array:
    """32 bits, which any change to one entry alters. Whole numbers sum alike in any order."""
    x = jnp.atleast_1d(x.astype(jnp.uint8) if x.dtype == bool else x)
    bits = jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}").astype(jnp.uint32)
    # Both steps are one to one. Without them, two flipped signs would cancel, as would two entries swapped.
    odd = 2 * jnp.arange(x.shape[-1], dtype=jnp.uint32) + 1
    return ((bits ^ (bits >> 16)) * odd).sum(dtype=jnp.uint32)


@functools.lru_cache(8)
def _checksums(mesh: Mesh, specs: tuple[PartitionSpec, ...], options: tuple[tuple[str, Any], ...]) -> Any:
    """A function that gives every device the table [device, array]."""

    def own_row(*shards: jax.Array) -> jax.Array:
        return jnp.stack([checksum(shard) for shard in shards])[None]

    rows = PartitionSpec(mesh.axis_names)
    table = jax.shard_map(own_row, mesh=mesh, in_specs=specs, out_specs=rows, check_vma=False)
    return jax.jit(table, out_shardings=NamedSharding(mesh, PartitionSpec()), compiler_options=dict(options))


def _axes_of_copies(sharding: Any, along: Collection[str]) -> list[int]:
    splitting = set(jax.tree.leaves(tuple(sharding.spec)))
    return [
        place
        for place, (axis, size) in enumerate(sharding.mesh.shape.items())
        if size > 1 and axis in along and axis not in splitting
    ]


def _by_copy(grid: np.ndarray, sharding: Any, along: Collection[str]) -> np.ndarray:
    """From the mesh's shape to [group, copy], where a group of devices holds the same piece."""
    axes = _axes_of_copies(sharding, along)
    moved = np.moveaxis(grid, axes, range(-len(axes), 0))
    return moved.reshape(-1, np.prod(moved.shape[-len(axes) :]))


def _vote(name: str, sums: np.ndarray, devices: np.ndarray) -> Mismatch:
    values, counts = np.unique(sums, return_counts=True)
    if 2 * counts.max() <= len(sums):
        return Mismatch(name, tuple(devices), outvoted=False)
    return Mismatch(name, tuple(devices[sums != values[counts.argmax()]]), outvoted=True)
