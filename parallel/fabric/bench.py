"""`treadle bench collectives`: what the links give, beside what they should, and which node falls short."""

import dataclasses
import io
import json
import math
import socket
import statistics
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from rich.table import Table

from treadle.errors import InputError, TreadleError
from treadle.parallel.cluster.group import barrier, gather, once
from treadle.parallel.compiled.clusters import CLUSTERS, Cluster, cluster_with, to_toml
from treadle.parallel.compiled.collectives import Collective, bus_factor, collectives
from treadle.parallel.mesh import MeshConfig, build_mesh
from treadle.storage.outputs import Output, check_outside_checkpoints, picture
from treadle.terminal import printable, results, say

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
                speed for speed, host in zip(best, hosts, strict=True) if host in (names[a], names[b])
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


# A link is slow below this share of the good ones. CPU processes also wait for cores, so they get more room.
SLOW_SHARE = {"gpu": 0.7, "cpu": 0.25}
_WRITER = "treadle bench collectives"
_FILES = ("collectives.json", "collectives.png", "cluster.toml")
_REPORT = Output(_WRITER, rb'\{\n  "format": \d+,\n  "devices": ".*",\n  "nodes": ')
_DESCRIPTION = Output(_WRITER, rb"# Measured on .*\. The other figures are those of ")
_PLOT = picture(_WRITER)


def bench(
    out: Path, layout: MeshConfig | None, cluster: Cluster | None, largest: int | None, repeats: int
) -> dict[str, Any]:
    """Measures, writes the report, a plot and a cluster description in `out`, and returns the report.

    Every process of a job calls it. By default `data` runs across nodes and `fsdp` within them.
    """
    devices = jax.devices()
    if len(devices) == 1:
        raise InputError(
            "One device has no collectives. Use `treadle launch`, or simulate some with --devices 4."
        )
    platform = devices[0].platform
    hosts = nodes_of(gather(socket.gethostname()), platform)
    widths = set(Counter(hosts[device.process_index] for device in devices).values())
    if len(widths) > 1:
        raise InputError(f"The nodes hold unlike numbers of devices: {sorted(widths)}. Give each the same.")
    width = widths.pop()
    mesh = build_mesh(layout or MeshConfig(fsdp=width), devices, hosts)
    cluster = cluster or cluster_with(devices[0].device_kind)
    largest = largest or (1 << 30 if platform == "gpu" else 1 << 22)
    sizes = [largest >> shift for shift in (16, 12, 8, 4, 0) if largest >> shift >= 1024]
    once(lambda: _make_folder(out))

    timings = []
    for axis in (axis for axis, ways in mesh.shape.items() if ways > 1):
        say(f"Timing {axis}, {mesh.shape[axis]} ways, up to {_size(largest)} ...")
        timings += [time_collective(op, mesh, axis, size, hosts, repeats) for op in OPS for size in sizes]
    pairs = time_pairs(mesh, hosts, min(largest, 1 << 28), repeats)
    slow_nodes, slow_links = find_slow(pairs, SLOW_SHARE.get(platform, 0.7))
    report: dict[str, Any] = {
        "format": 1,
        "devices": f"{len(devices)} x {devices[0].device_kind}",
        "nodes": len(devices) // width,
        "mesh": dict(mesh.shape),
        "compared_with": cluster and cluster.name,
        "results": [_row(timing, cluster) for timing in timings],
        "links": [{"between": list(pair), "gb_per_s": speed} for pair, speed in pairs.items()],
        "slow_nodes": slow_nodes,
        "slow_links": [list(pair) for pair in slow_links],
        "files": [str(out / name) for name in _FILES],
    }
    once(lambda: _write(out, report, _description(timings, cluster, width, report["devices"])))
    return report


def nodes_of(hosts: list[str], platform: str) -> list[str]:
    """Each rank's node. CPU processes talk through sockets even on one host, so each counts as one."""
    return [f"rank {rank} ({name})" for rank, name in enumerate(hosts)] if platform == "cpu" else hosts


def usual_speed(speeds: Iterable[float]) -> float:
    """The upper quartile, since one slow node of three spoils most pairs."""
    ordered = sorted(speeds)
    return ordered[math.ceil(0.75 * (len(ordered) - 1))]


def find_slow(speeds: dict[tuple[Any, Any], float], share: float) -> tuple[list[Any], list[tuple[Any, Any]]]:
    """The nodes that are slow with every partner, and the slow pairs that no such node explains."""
    if not speeds:
        return [], []
    good = usual_speed(speeds.values())
    slow = [pair for pair, speed in speeds.items() if speed < share * good]
    met = Counter(node for pair in speeds for node in pair)
    met_slowly = Counter(node for pair in slow for node in pair)
    nodes = [node for node, times in met_slowly.items() if times == met[node] > 1]
    return nodes, [pair for pair in slow if not set(pair) & set(nodes)]


def show(report: dict[str, Any]) -> None:
    cluster, rows = report["compared_with"], report["results"]
    table = Table("axis", "link", "collective", box=None, title=report["devices"], title_justify="left")
    for heading in ("size", "µs", "algbw", "busbw", *(["expected"] if cluster else [])):
        table.add_column(heading, justify="right")
    for row in rows:
        speeds = [
            row["algorithm_gb_per_s"],
            row["bus_gb_per_s"],
            *([row["expected_bus_gb_per_s"]] if cluster else []),
        ]
        name = row["op"] + ("*" if row["op"] != row["compiled_as"] == "all-reduce" else "")
        time = f"{row['seconds'] * 1e6:,.0f}"
        table.add_row(
            row["axis"], row["link"], name, _size(row["bytes"]), time, *(f"{speed:.3f}" for speed in speeds)
        )
    results.print(table)
    lines = ["Bandwidths are in GB/s, and every result was correct. * XLA runs this as an all-reduce."]
    if cluster:
        # Small sizes wait on latency, so the largest is the one to hold against the links.
        for axis, row in {row["axis"]: row for row in rows if row["op"] == "all-gather"}.items():
            share = row["bus_gb_per_s"] / row["expected_bus_gb_per_s"]
            advice = " Run `treadle doctor` under the same launcher." if share < 0.7 else ""
            lines.append(f"{axis}: all-gather reaches {share:.0%} of what {cluster} should give.{advice}")
    else:
        lines.append("No figures are known for this hardware. --cluster names some to compare with.")
    if speeds := [link["gb_per_s"] for link in report["links"]]:
        lines.append(f"Pairs of nodes swap {min(speeds):.3g} to {max(speeds):.3g} GB/s a device.")
        lines += [f"SLOW NODE: {node}, with every partner." for node in report["slow_nodes"]]
        lines += [f"SLOW LINK: between {a} and {b}." for a, b in report["slow_links"]]
        if not (report["slow_nodes"] or report["slow_links"]):
            lines.append(
                "No node stands out." if len(speeds) > 1 else "It takes three nodes to single one out."
            )
    lines.append(f"Wrote {', '.join(report['files'])}. `treadle plan --cluster` takes the last.")
    results.print(printable("\n".join(lines)), soft_wrap=True)


def _row(timing: Timing, cluster: Cluster | None) -> dict[str, Any]:
    ideal = timing.compiled.wire_seconds(cluster) if cluster else None
    return {
        "op": timing.op,
        "compiled_as": timing.compiled.op,
        "axis": timing.axis,
        "devices": timing.compiled.devices,
        "link": timing.compiled.link,
        "bytes": timing.bytes,
        "seconds": timing.seconds,
        "algorithm_gb_per_s": timing.algorithm_gb_per_s,
        "bus_gb_per_s": timing.bus_gb_per_s,
        "expected_bus_gb_per_s": timing.bus_gb_per_s * timing.seconds / ideal if ideal else None,
    }


def _description(timings: list[Timing], cluster: Cluster | None, width: int, devices: str) -> str:
    base = cluster or CLUSTERS["dgx-h100"]
    measured: dict[str, Any] = {}
    for timing in timings:
        if timing.op == "all-gather":
            sent = timing.compiled
            key = "network_gb_per_s" if sent.network_bytes else "nvlink_gb_per_s"
            speed = (sent.network_bytes or sent.nvlink_bytes) / timing.seconds / 1e9
            measured[key] = max(measured.get(key, 0), float(f"{speed:.3g}"))
    note = f"# Measured on {devices}: {', '.join(measured)}. The other figures are those of {base.gpu}.\n"
    return note + to_toml(dataclasses.replace(base, name="measured", gpus_per_node=width, **measured))


def _make_folder(out: Path) -> None:
    check_outside_checkpoints(out)
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {out}: {error.strerror}. Choose another --out.") from None
    _REPORT.check(out / "collectives.json")
    _DESCRIPTION.check(out / "cluster.toml")
    _PLOT.check(out / "collectives.png")


def _write(out: Path, report: dict[str, Any], description: str) -> None:
    from matplotlib.figure import Figure

    _REPORT.write(out / "collectives.json", json.dumps(report, indent=2) + "\n")
    _DESCRIPTION.write(out / "cluster.toml", description)
    axes = list(dict.fromkeys(row["axis"] for row in report["results"]))
    figure = Figure(figsize=(1 + 4.5 * len(axes), 4), layout="constrained")
    for axis, plot in zip(axes, figure.subplots(1, len(axes), squeeze=False)[0], strict=True):
        for op in OPS:
            rows = [row for row in report["results"] if (row["axis"], row["op"]) == (axis, op)]
            sizes = [row["bytes"] for row in rows]
            plot.loglog(sizes, [row["bus_gb_per_s"] for row in rows], marker="o", label=op)
            if op == "all-gather" and report["compared_with"]:
                plot.axhline(
                    rows[-1]["expected_bus_gb_per_s"], color="grey", linestyle="--", label="expected"
                )
        plot.set_xticks(sizes, map(_size, sizes))
        plot.set_xticks([], minor=True)
        plot.set(
            title=f"{axis}: {rows[0]['devices']} ways over {rows[0]['link']}", ylabel="bus bandwidth, GB/s"
        )
        plot.grid(alpha=0.3)
    figure.axes[0].legend()
    picture_file = io.BytesIO()
    figure.savefig(picture_file, format="png", dpi=120, metadata={"Software": _WRITER})
    _PLOT.write(out / "collectives.png", picture_file.getvalue())


def _size(size: int) -> str:
    power = min(3, int(math.log2(size) + 0.1) // 10)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"
