"""Times and checks collectives through `shard_map`, and the links between pairs of nodes."""

import statistics
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from treadle.errors import TreadleError
from treadle.parallel.cluster.group import barrier, gather
from treadle.parallel.compiled.collectives import Collective, bus_factor, collectives

OPS = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "broadcast", "reduce")
MOST_ROUNDS = 7  # Every pair of up to 8 nodes, and seven partners each beyond that.


@dataclass(frozen=True)
class Timing:
    op: str
    axis: str
    bytes: int
    """One device's whole buffer, which is nccl-tests' size."""
    seconds: float
    """The median run, on the slowest process."""
    compiled: Collective
    """What XLA made of it."""

    @property
    def algorithm_gb_per_s(self) -> float:
        return self.bytes / self.seconds / 1e9

    @property
    def bus_gb_per_s(self) -> float:
        return self.algorithm_gb_per_s * bus_factor(self.op, self.compiled.devices)


def program(op: str, axis: str, platform: str) -> Callable[[jax.Array], jax.Array]:
    """One device's part in a collective. The root of a broadcast or a reduce is the first along the axis."""

    def at_root(x: jax.Array) -> jax.Array:
        return jnp.where(lax.axis_index(axis) == 0, x, 0)

    # XLA has no reduce, and a broadcast only on GPUs. An all-reduce does their work.
    return {
        "all-reduce": lambda x: lax.psum(x, axis),
        "all-gather": lambda x: lax.all_gather(x, axis, tiled=True),
        "reduce-scatter": lambda x: lax.psum_scatter(x, axis, tiled=True),
        "all-to-all": lambda x: lax.all_to_all(x, axis, 0, 0, tiled=True),
        "broadcast": lambda x: (
            lax.psum(at_root(x), axis) if platform == "cpu" else lax.pbroadcast(x, axis, 0)
        ),
        "reduce": lambda x: at_root(lax.psum(x, axis)),
    }[op]


def time_collective(
    op: str, mesh: Mesh, axis: str, size: int, hosts: Sequence[Hashable], repeats: int
) -> Timing:
    """Runs `op` on about `size` bytes along `axis`, in every group at once. A wrong result is an error."""
    ways = mesh.shape[axis]
    whole = max(1, size // (4 * ways)) * ways
    length = whole // ways if op == "all-gather" else whole
    compiled, x = _prepare(program(op, axis, mesh.devices.flat[0].platform), mesh, length)
    positions = np.arange(mesh.size).reshape(mesh.devices.shape)
    groups = np.moveaxis(positions, mesh.axis_names.index(axis), -1).reshape(-1, ways).tolist()
    group_of = {member: group for group in groups for member in group}
    _verify(f"{op} over {axis}", compiled(x), mesh, lambda at: _expected(op, at, group_of[at], length))
    seconds = max(gather(statistics.median(_times(compiled, x, repeats))))
    return Timing(op, axis, 4 * whole, seconds, collectives(compiled.as_text(), mesh, hosts)[0])


def time_pairs(
    mesh: Mesh, hosts: Sequence[Hashable], size: int, repeats: int
) -> dict[tuple[Any, Any], float]:
    """GB/s one way for each device, as pairs of nodes swap `size` bytes between all their devices at once."""
    names = list(dict.fromkeys(hosts[device.process_index] for device in mesh.devices.flat))
    nodes = Mesh(mesh.devices.reshape(len(names), -1), ("node", "device"))
    speeds = {}
    for pairs in rounds(len(names)):
        partner = {node: node for node in range(len(names))} | dict(pairs) | {b: a for a, b in pairs}
        best = gather(_time_swap(nodes, partner, max(1, size // 4), repeats))
        for a, b in pairs:
            seconds = max(
                each for each, host in zip(best, hosts, strict=True) if host in (names[a], names[b])
            )
            speeds[names[a], names[b]] = size / seconds / 1e9
    return speeds


def rounds(nodes: int) -> Iterator[list[tuple[int, int]]]:
    """A round-robin tournament: in a round every node meets at most one other, and no pair meets twice."""
    seats = list(range(nodes + nodes % 2))
    for _ in range(min(len(seats) - 1, MOST_ROUNDS) if nodes > 1 else 0):
        facing = zip(seats[: len(seats) // 2], reversed(seats), strict=False)
        yield [(min(pair), max(pair)) for pair in facing if max(pair) < nodes]
        seats.insert(1, seats.pop())


def _time_swap(nodes: Mesh, partner: dict[int, int], length: int, repeats: int) -> float:
    width = nodes.shape["device"]
    compiled, x = _prepare(lambda x: lax.ppermute(x, "node", list(partner.items())), nodes, length)
    _verify(
        "a swap", compiled(x), nodes, lambda at: _values(partner[at // width] * width + at % width, length)
    )
    # The best run shows the link. A busy host only ever adds time.
    return min(_times(compiled, x, repeats))


def _values(position: int, length: int) -> np.ndarray:
    """Small whole numbers, which differ by device and by place, and whose sums are exact in fp32."""
    return np.resize(np.arange(251, dtype=np.float32) + position % 1021, length)


def _expected(op: str, position: int, group: list[int], length: int) -> np.ndarray:
    place, ways = group.index(position), len(group)
    if op == "all-gather":
        return np.concatenate([_values(member, length) for member in group])
    if op == "broadcast":
        return _values(group[0], length)
    offsets = np.array([_values(member, 1)[0] for member in group])
    base = _values(0, length)
    if op == "all-to-all":
        return (base.reshape(ways, -1)[place] + offsets[:, None]).ravel()
    total = ways * base + offsets.sum()
    return (
        total.reshape(ways, -1)[place]
        if op == "reduce-scatter"
        else total * (op == "all-reduce" or place == 0)
    )


def _prepare(function: Callable[[jax.Array], jax.Array], mesh: Mesh, length: int) -> tuple[Any, jax.Array]:
    spec = PartitionSpec(mesh.axis_names)

    def shard(at: Any) -> np.ndarray:
        return _values((at[0].start or 0) // length, length)

    x = jax.make_array_from_callback((mesh.size * length,), NamedSharding(mesh, spec), shard)
    mapped = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return jax.jit(mapped).lower(x).compile(), x


def _verify(what: str, result: jax.Array, mesh: Mesh, expected: Callable[[int], np.ndarray]) -> None:
    position = {device: at for at, device in enumerate(mesh.devices.flat)}
    shards = result.addressable_shards
    mine = [
        str(shard.device)
        for shard in shards
        if not np.array_equal(shard.data, expected(position[shard.device]))
    ]
    if wrong := [
        f"{device} (rank {rank})" for rank, devices in enumerate(gather(mine)) for device in devices
    ]:
        raise TreadleError(
            f"Wrong result of {what} on {', '.join(wrong[:8])}. Do not train on these devices."
        )


def _times(compiled: Any, x: jax.Array, repeats: int) -> list[float]:
    times = []
    for _ in range(repeats):
        barrier()
        began = time.perf_counter()
        compiled(x).block_until_ready()
        times.append(time.perf_counter() - began)
    return times
