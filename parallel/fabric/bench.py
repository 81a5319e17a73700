"""`treadle bench collectives`: what the links give, beside what they should, and which node falls short."""

import dataclasses
import io
import json
import math
import socket
from collections import Counter
from pathlib import Path
from typing import Any

import jax
from rich.table import Table

from treadle.errors import InputError
from treadle.parallel.cluster.group import gather, once
from treadle.parallel.compiled.clusters import CLUSTERS, Cluster, cluster_with, to_toml
from treadle.parallel.fabric.measure import OPS, Timing, time_collective, time_pairs
from treadle.parallel.mesh import MeshConfig, build_mesh
from treadle.storage.outputs import Output, check_outside_checkpoints, picture
from treadle.terminal import printable, results, say

# A link is slow below this share of the good ones. CPU processes also wait for cores, so they get more room.
_SLOW_SHARE = {"gpu": 0.7, "cpu": 0.25}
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
    platform, names = devices[0].platform, gather(socket.gethostname())
    # CPU processes reach each other through sockets even on one host, so each counts as a node.
    hosts = [f"rank {rank} ({name})" for rank, name in enumerate(names)] if platform == "cpu" else names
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
    slow_nodes, slow_links = find_slow(pairs, _SLOW_SHARE.get(platform, 0.7))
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


def find_slow(speeds: dict[tuple[Any, Any], float], share: float) -> tuple[list[Any], list[tuple[Any, Any]]]:
    """The nodes that are slow with every partner, and the slow pairs that no such node explains."""
    if not speeds:
        return [], []
    # One slow node of three spoils most pairs, so the yardstick is the upper quartile.
    good = sorted(speeds.values())[math.ceil(0.75 * (len(speeds) - 1))]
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
            row["axis"], row["link"], name, _size(row["bytes"]), time, *(f"{each:.3f}" for each in speeds)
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
