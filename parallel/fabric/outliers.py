"""Times a job's devices and links while it trains, and names those that are slower than their like."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from treadle.parallel.cluster.group import gather
from treadle.parallel.fabric.bench import SLOW_SHARE, find_slow, nodes_of, time_pairs, usual_speed
from treadle.parallel.mesh import MeshConfig, build_mesh

# Sound GPUs differ by a tenth under a power cap. CPU processes also wait for cores, so they get more room.
_SLOW_DEVICE = {"gpu": 0.8, "cpu": 0.25}
_BYTES = {"gpu": 1 << 26, "cpu": 1 << 21}
_REPEATS = 5
_LOOKS = 3
"""A part is slow only if it is in so many measurements in a row, at its best."""

Pair = tuple[str, str]


@dataclass(frozen=True)
class Speeds:
    """Every rank has the same."""

    devices: dict[str, float]
    """TFLOP/s of a matmul."""
    inside: list[dict[Pair, float]]
    """For each process: GB/s from one of its GPUs to another."""
    between: dict[Pair, float]
    """GB/s for each device, as two nodes swap buffers."""

    def best(self, other: "Speeds") -> "Speeds":
        """Noise only ever slows, so the better of two measurements is the truer."""

        def higher(ours: dict[Any, float], theirs: dict[Any, float]) -> dict[Any, float]:
            return {part: max(speed, theirs[part]) for part, speed in ours.items()}

        inside = list(map(higher, self.inside, other.inside))
        return Speeds(higher(self.devices, other.devices), inside, higher(self.between, other.between))

    def to_json(self) -> dict[str, Any]:
        links = [item for links in (*self.inside, self.between) for item in links.items()]
        return {
            "device_tflops": self.devices,
            "links": [{"between": list(pair), "gb_per_s": speed} for pair, speed in links],
        }


def look(measure: Callable[[], Speeds], platform: str, first: Speeds | None) -> tuple[Speeds, list[str]]:
    """The speeds, and a sentence for each outlier. It measures again while it seems to have found one."""
    speeds = measure()
    slow = outliers(speeds, platform, first)
    for _ in range(_LOOKS - 1):
        if slow:
            speeds = speeds.best(measure())
            slow = {part: words for part, words in outliers(speeds, platform, first).items() if part in slow}
    return speeds, [f"{part} is slow: {words}." for part, words in slow.items()]


def outliers(speeds: Speeds, platform: str, first: Speeds | None = None) -> dict[str, str]:
    """The evidence against each slow part. The only link of two nodes is held against its `first` speed."""
    slow, usual = {}, usual_speed(speeds.devices.values())
    for device, speed in speeds.devices.items():
        if speed < _SLOW_DEVICE[platform] * usual:
            slow[f"The device {device}"] = f"{speed:.3g} TFLOP/s, where others reach {usual:.3g}"
    share = SLOW_SHARE[platform]
    for links in speeds.inside:
        # Without an NVSwitch, some pairs are further apart by design. So only a device can stand out.
        for device in find_slow(links, share)[0]:
            slow[f"The link of {device} to its host's other GPUs"] = _evidence(links, device)
    nodes, pairs = find_slow(speeds.between, share)
    for node in nodes:
        slow[f"The network link of {node}"] = _evidence(speeds.between, node)
    for pair in pairs:
        slow[f"The link between {pair[0]} and {pair[1]}"] = _evidence(speeds.between, *pair)
    if first and len(speeds.between) == 1:
        ((pair, speed),) = speeds.between.items()
        if speed < share * first.between[pair]:
            words = f"{speed:.3g} GB/s, where it began at {first.between[pair]:.3g}"
            slow[f"The link between {pair[0]} and {pair[1]}"] = words
    return slow


def _evidence(links: dict[Pair, float], *ends: str) -> str:
    best = max(speed for pair, speed in links.items() if set(ends) <= set(pair))
    return f"{best:.3g} GB/s, where others reach {usual_speed(links.values()):.3g}"


def measure(hosts: list[str], flops: Callable[[Any], float]) -> Speeds:
    """Every rank calls this, with idle devices. `hosts` has each rank's, and `flops` times one device."""
    local = jax.local_devices()
    platform = local[0].platform
    nodes = nodes_of(hosts, platform)
    if platform == "cpu":  # A process's simulated devices share its cores and its memory.
        local = local[:1]
    names = [f"{platform}:{device.local_hardware_id} of {nodes[jax.process_index()]}" for device in local]
    own = {name: flops(device) / 1e12 for name, device in zip(names, local, strict=True)}
    copies = [(names[a], names[b], speed) for (a, b), speed in time_copies(local, _BYTES[platform]).items()]
    devices, inside = zip(*gather([own, copies]), strict=True)
    return Speeds(
        {name: speed for speeds in devices for name, speed in speeds.items()},
        [{(a, b): speed for a, b, speed in links} for links in inside],
        time_pairs(build_mesh(MeshConfig(), jax.devices(), nodes), nodes, _BYTES[platform], _REPEATS),
    )


def time_copies(devices: Sequence[Any], size: int) -> dict[tuple[int, int], float]:
    """GB/s from each of a process's devices to each later one, by their places. It compiles nothing."""
    speeds = {}
    for a, source in enumerate(devices[:-1]):
        x = jax.device_put(np.zeros(size, np.uint8), source).block_until_ready()
        for b in range(a + 1, len(devices)):
            best = math.inf
            for _ in range(_REPEATS):
                began = time.perf_counter()
                jax.device_put(x, devices[b]).block_until_ready()
                best = min(best, time.perf_counter() - began)
            speeds[a, b] = size / best / 1e9
    return speeds
