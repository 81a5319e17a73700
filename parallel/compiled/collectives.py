"""Every collective in a compiled step: what it sends, how often, over which link, and behind what."""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.parallel.compiled.clusters import Cluster
from treadle.parallel.compiled.hlo import Instruction, Module, Site, numbers

if TYPE_CHECKING:
    from jax.sharding import Mesh


_ALL_TO_ALL = ("all-to-all", "ragged-all-to-all")
_KNOWN = (
    "all-reduce",
    "all-gather",
    "reduce-scatter",
    "collective-permute",
    "collective-broadcast",
    *_ALL_TO_ALL,
)
_SOUNDS_COLLECTIVE = re.compile(r"all-|collective-|reduce-scatter|^send|^recv")


def bus_factor(op: str, devices: int) -> float:
    """Bytes through a device's link for each byte of the buffer, as nccl-tests defines bus bandwidth."""
    share = (devices - 1) / devices
    if op == "all-reduce":
        return 2 * share
    return share if op in ("all-gather", "reduce-scatter", *_ALL_TO_ALL) else float(devices > 1)


@dataclass(frozen=True)
class Collective:
    op: str
    axes: tuple[str, ...]
    """The mesh axes along which the devices of a group differ."""
    bytes: int
    """One device's whole buffer in one run: after an all-gather, before a reduce-scatter."""
    count: float
    """Runs in a step. It is a fraction for one that runs once in several."""
    link: str
    """The slowest that it crosses: "network" between nodes, else "nvlink" ("memory" for CPU devices)."""
    overlapped: bool
    """It is asynchronous, and a matmul or an attention call is scheduled between its start and its end."""
    dtype: str
    """XLA's name for the type of most of its bytes, such as bf16 or f32."""
    devices: int
    """The size of a group. For a permute it is 2, or 1 if each device sends only to itself."""
    nodes: int
    """How many nodes a group spans."""

    @property
    def sent_bytes(self) -> float:
        """What one device sends in a step, over all links."""
        return self.bytes * self.count * bus_factor(self.op, self.devices)

    @property
    def network_bytes(self) -> float:
        """The part of `sent_bytes` that leaves the node."""
        if self.nodes == 1:
            return 0.0
        if self.op in _ALL_TO_ALL:
            return self.bytes * self.count * (self.nodes - 1) / self.nodes
        # A ring leaves each node once, and NCCL runs enough rings to use the NIC of every GPU in the group.
        return self.sent_bytes * self.nodes / self.devices

    @property
    def nvlink_bytes(self) -> float:
        return self.sent_bytes - self.network_bytes

    def wire_seconds(self, cluster: Cluster) -> float:
        """How long a step's runs keep the slower of the two links busy, without latency."""
        nvlink, network = (
            self.nvlink_bytes / cluster.nvlink_gb_per_s,
            self.network_bytes / cluster.network_gb_per_s,
        )
        return max(nvlink, network) / 1e9

    def as_json(self) -> dict[str, Any]:
        links = {"nvlink_bytes": round(self.nvlink_bytes), "network_bytes": round(self.network_bytes)}
        return dataclasses.asdict(self) | {"axes": list(self.axes)} | links


def collectives(hlo: str | Module, mesh: "Mesh", hosts: Sequence[Hashable] | None = None) -> list[Collective]:
    """The collectives of a step compiled for `mesh`, like ones merged, most traffic first.

    `hosts` names the node of each process. Without it every process is a node. Raises UnreadableProgram
    rather than leave one out.
    """
    module = Module(hlo) if isinstance(hlo, str) else hlo
    wiring = Wiring.of(mesh, hosts)
    counts: Counter[Collective] = Counter()
    for site in module.walk(communicates):
        counts[wiring.read(module, site)] += site.runs
    counted = [dataclasses.replace(collective, count=count) for collective, count in counts.items() if count]
    return sorted(counted, key=lambda collective: -collective.sent_bytes)


def overlapped_share(collectives: Sequence[Collective], which: str = "sent_bytes") -> float:
    """The share of the bytes that travel behind compute: all that are sent, or one link's."""
    total = sum(getattr(collective, which) for collective in collectives)
    return (
        sum(getattr(collective, which) for collective in collectives if collective.overlapped) / total
        if total
        else 1.0
    )


def communicates(instruction: Instruction) -> bool:
    if instruction.opcode.endswith(("-done", "-update")) or "is_host_transfer=true" in instruction.attributes:
        return False
    return bool(
        _SOUNDS_COLLECTIVE.search(instruction.opcode)
        or re.search("nccl|nvshmem|collective", instruction.target, re.IGNORECASE)
        or "replica_groups=" in instruction.attributes
        or "source_target_pairs=" in instruction.attributes
    )


@dataclass(frozen=True)
class Wiring:
    """Where a mesh's devices are."""

    axes: dict[str, int]
    nodes: Sequence[int]
    """Each device's node, in the mesh's order. Hosts that NVLink joins are one node."""
    inside: str
    """The link inside a node."""

    @classmethod
    def of(cls, mesh: "Mesh", hosts: Sequence[Hashable] | None = None) -> "Wiring":
        """`hosts` names the node of each process. Without it every process is a node."""
        processes = [device.process_index for device in mesh.devices.flat]
        labels = [hosts[process] for process in processes] if hosts else processes
        numbering: dict[Hashable, int] = {}
        nodes = [numbering.setdefault(label, len(numbering)) for label in labels]
        return cls(dict(mesh.shape), nodes, "memory" if mesh.devices.flat[0].platform == "cpu" else "nvlink")

    def read(self, module: Module, site: Site) -> Collective:
        """One run of the collective at `site`."""
        op = site.instruction.opcode.removesuffix("-start")
        if op not in _KNOWN:
            raise site.instruction.refuse("it communicates in a way that Treadle does not know")
        groups = device_groups(site.instruction, len(self.nodes))
        # A ragged all-to-all also takes its output buffer and offsets. It sends its first operand at most.
        inputs = site.inputs[:1] if op == "ragged-all-to-all" else site.inputs
        places = np.unravel_index(groups, tuple(self.axes.values()))
        nodes = max(len(set(group)) for group in np.asarray(self.nodes)[groups].tolist())
        return Collective(
            op=op,
            axes=tuple(axis for axis, at in zip(self.axes, places, strict=True) if (at != at[:, :1]).any()),
            bytes=sum(array.bytes for array in inputs) * (groups.shape[1] if op == "all-gather" else 1),
            count=1,
            link="network" if nodes > 1 else self.inside,
            overlapped=_overlapped(module, site),
            dtype=max(inputs, key=lambda array: array.bytes).dtype,
            devices=groups.shape[1] if (groups != groups[:, :1]).any() else 1,
            nodes=nodes,
        )


def _overlapped(module: Module, site: Site) -> bool:
    start = site.instruction
    if not start.opcode.endswith("-start"):
        # An asynchronous wrapper or fusion may hold a plain collective.
        wrapped = site.caller and site.caller.instruction.opcode not in ("while", "conditional")
        return bool(wrapped and site.caller and _overlapped(module, site.caller))
    if not start.leaves_running:
        return False
    later = itertools.dropwhile(lambda instruction: instruction is not start, site.computation.values())
    handle, computes = start.name, False
    for instruction in itertools.islice(later, 1, None):
        if handle in instruction.operands and instruction.opcode.endswith("-done"):
            return computes
        if handle in instruction.operands and instruction.opcode.endswith("-update"):
            handle = instruction.name
        computes = computes or module.holds(instruction, lambda inner: inner.is_matmul or inner.is_attention)
    raise start.refuse("it does not end in the computation that starts it")


_LISTED = re.compile(r"\{((?:\{[\d, ]+\},? ?)*)\}")
_IOTA = re.compile(r"\[([\d,]+)\]<=\[([\d,]+)\](?:T\(([\d,]+)\))?")
_MESH = re.compile(
    r"mesh\[([^\]]*)\](?:, device_ids=\((?:\[([\d,]+)\](?:T\(([\d,]+)\))?|([\d,]+))\))? \{([^}]*)\}"
)
_AXIS = re.compile(r"""['"]?([^'",=: ]+)['"]?(?:=(\d+)|:\((\d+)\)(\d+))?""")


def device_groups(instruction: Instruction, devices: int) -> np.ndarray:
    """[group, member] positions in the flattened mesh. A permute's groups are its (source, target) pairs."""
    match = re.search(r"\b(?:replica_groups|source_target_pairs)=", instruction.attributes)
    text = instruction.attributes[match.end() :] if match else ""
    try:
        groups = _parse(text, devices)
    except (ValueError, KeyError):
        raise instruction.refuse(f"its groups are spelled {text[:60]!r}") from None
    if groups.max() >= devices:
        raise instruction.refuse(f"it names device {groups.max()}, and the mesh has {devices}")
    return groups


def _parse(text: str, devices: int) -> np.ndarray:
    if match := _LISTED.match(text):  # {{0,1},{2,3}}, or {} for all devices.
        listed = [numbers(group) for group in re.findall(r"\{[^}]*\}", match[1])]
        return np.array(listed) if listed else np.arange(devices)[None]
    if match := _IOTA.match(text):  # [2,2]<=[2,2]T(1,0)
        return _iota(match[2], match[3]).reshape(numbers(match[1]))
    if match := _MESH.match(text):  # mesh['a'=2,'b'=4], device_ids=(...) {'b':(1)2}
        sizes = {name: int(size) for name, size, _, _ in _AXIS.findall(match[1])}
        if match[4]:
            ids = np.array(numbers(match[4]))
        else:
            ids = _iota(match[2] or ",".join(map(str, sizes.values())), match[3])
        return _along(ids, sizes, match[5])
    raise ValueError(text)


def _iota(shape: str, order: str | None) -> np.ndarray:
    ids = np.arange(np.prod(numbers(shape))).reshape(numbers(shape))
    return ids.transpose(numbers(order)).ravel() if order else ids.ravel()


def _along(ids: np.ndarray, sizes: dict[str, int], axes: str) -> np.ndarray:
    """Groups that run along `axes`. The sub-axis 'b':(2)4 is the middle of b split as [2, 4, the rest]."""
    coordinates = dict(zip(sizes, np.unravel_index(np.arange(ids.size), tuple(sizes.values())), strict=True))
    members = 1
    for name, _, before, size in _AXIS.findall(axes):
        length = int(size or sizes[name])
        stride = sizes[name] // (int(before or 1) * length)
        # With its place along the sub-axis taken away, a device has the coordinates of its group's first.
        coordinates[name] = coordinates[name] - coordinates[name] // stride % length * stride
        members *= length
    firsts = np.ravel_multi_index(tuple(coordinates.values()), tuple(sizes.values()))
    return ids[np.argsort(firsts, kind="stable")].reshape(-1, members)
