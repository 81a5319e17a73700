"""Clusters that are not there: their descriptions, built in or in TOML, and devices to compile for."""

import dataclasses
import importlib.util
import json
import math
import os
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from treadle.errors import InputError, suggest

FORMAT = 1
LARGEST_FILE = 1 << 20


@dataclass(frozen=True)
class Cluster:
    """One kind of node. Every figure is for one GPU, and every link speed for one direction."""

    name: str
    gpu: str
    """The chip that the compiler targets: a100, h100, h200, b200 or gb200."""
    gpus_per_node: int
    memory_gib: float
    """What CUDA can allocate, in units of 2^30 bytes."""
    memory_gb_per_s: float
    peak_tflops: float
    """The datasheet's dense bf16 rate, against which MFU is counted."""
    matmul_tflops: float
    """The best bf16 rate that a large matmul reaches."""
    nvlink_gb_per_s: float
    """The bus bandwidth that a large collective reaches inside a node."""
    network_gb_per_s: float
    """The same between nodes, for one GPU's share of the node's NICs."""
    nvlink_nodes: int = 1
    """The nodes of a rack that NVLink joins."""

    def joined_nodes(self, nodes: int) -> int:
        """How many of a job's `nodes` share a rack, where it takes equally many of each."""
        return max(count for count in range(1, self.nvlink_nodes + 1) if nodes % count == 0)

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gib * 2**30)


# Collectives reach about 80% of a link's rate, so an H100's 450 GB/s and 400 Gb/s stand here as 360 and 40.
CLUSTERS = {
    cluster.name: cluster
    for cluster in (
        Cluster("dgx-a100", "a100", 8, 79.1, 2039, 312, 271, 240, 20),
        Cluster("dgx-h100", "h100", 8, 79.1, 3350, 989, 795, 360, 40),
        Cluster("dgx-h200", "h200", 8, 139.7, 4800, 989, 795, 360, 40),
        Cluster("dgx-b200", "b200", 8, 178.3, 8000, 2250, 1745, 720, 40),
        Cluster("gb200-nvl72", "gb200", 4, 184.0, 8000, 2500, 1939, 720, 40, nvlink_nodes=18),
    )
}
_BY_GPU = {cluster.gpu: cluster for cluster in CLUSTERS.values()}


def cluster_with(device_kind: str) -> Cluster | None:
    """The built-in cluster whose GPU a device's name mentions, such as "NVIDIA H100 80GB HBM3"."""
    words = device_kind.lower().replace("-", " ").split()
    return next((cluster for gpu, cluster in _BY_GPU.items() if gpu in words), None)


def load_cluster(source: str | os.PathLike[str] | Cluster) -> Cluster:
    """A built-in cluster by name, or the one that a TOML file describes."""
    if isinstance(source, Cluster):
        return source
    if str(source) in CLUSTERS:
        return CLUSTERS[str(source)]
    path = Path(source).expanduser()
    if not path.exists() and path.suffix != ".toml":
        raise InputError(f"Unknown cluster {source}. {suggest(str(source), CLUSTERS)} A TOML file works too.")
    return _described(path, _read_toml(path))


def to_toml(cluster: Cluster) -> str:
    """The text of a file from which `load_cluster` gives `cluster` back."""
    fields = {"format": FORMAT} | dataclasses.asdict(cluster)
    return "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in fields.items())


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(
            f"Cannot read the cluster description {path}: {error.strerror}. Check the path."
        ) from None
    if len(raw) > LARGEST_FILE:
        raise InputError(f"{path} is over 1 MiB, so it is not a cluster description. Check the path.")
    # json knows byte-order marks and UTF-16. Bytes of other encodings can only be in a comment or the name.
    text = raw.decode(json.detect_encoding(raw), errors="replace")
    try:
        return tomllib.loads("\n".join(text.splitlines()))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f'{path} is not valid TOML: {error}. Write lines such as gpu = "h100".') from None


def _described(path: Path, fields: dict[str, Any]) -> Cluster:
    version = fields.pop("format", FORMAT)
    if version != FORMAT:
        raise InputError(f"{path} has format {version!r}, and this Treadle reads {FORMAT}. Upgrade Treadle.")
    types = {field.name: field.type for field in dataclasses.fields(Cluster)}
    for key, value in fields.items():
        if key not in types:
            raise InputError(f"{path} has an unknown key {key}. {suggest(key, types)}")
        if types[key] is str:
            wanted, valid = "text in quotes", isinstance(value, str)
        elif types[key] is int:
            wanted, valid = "a whole number from 1 to 1024", type(value) is int and 1 <= value <= 1024
        else:
            wanted, valid = "a number above 0", type(value) in (int, float) and 0 < value < math.inf
        if not valid:
            raise InputError(f"In {path}, {key} is {value!r}. Make it {wanted}.")
    gpu = fields.pop("gpu", "").strip().lower()
    if gpu not in _BY_GPU:
        raise InputError(
            f'{path} must name a known GPU, as in gpu = "h100". Choose from: {", ".join(_BY_GPU)}.'
        )
    base = _BY_GPU[gpu]
    if "peak_tflops" in fields:
        fields.setdefault("matmul_tflops", fields["peak_tflops"] * base.matmul_tflops / base.peak_tflops)
    fields.setdefault("name", path.stem)
    cluster = dataclasses.replace(base, **fields)
    if cluster.matmul_tflops > cluster.peak_tflops:
        raise InputError(f"In {path}, matmul_tflops is above peak_tflops. Lower it, or raise peak_tflops.")
    return cluster


MOST_GPUS = 16384


class Chip(NamedTuple):
    """What the compiler asks about a GPU beyond its memory, from NVIDIA's datasheets."""

    compute_capability: tuple[int, int]
    multiprocessors: int
    lanes: int
    shared_kib: int
    l2_mib: int
    clock_ghz: float


CHIPS = {
    "a100": Chip((8, 0), 108, 64, 164, 40, 1.41),
    "h100": Chip((9, 0), 132, 128, 228, 50, 1.98),
    "h200": Chip((9, 0), 132, 128, 228, 50, 1.98),
    "b200": Chip((10, 0), 148, 128, 228, 126, 1.965),
    "gb200": Chip((10, 0), 152, 128, 228, 126, 2.062),
}


def cluster_devices(cluster: str | os.PathLike[str] | Cluster, nodes: int) -> list[Any]:
    """The GPUs of `nodes` nodes in order, a process to a node. Lower for them with the platform "cuda"."""
    cluster = load_cluster(cluster)
    check_nodes(cluster, nodes)
    return absent_devices(describe(cluster, CHIPS[cluster.gpu]), nodes, cluster.gpus_per_node)


def absent_devices(description: str, nodes: int, gpus_per_node: int) -> list[Any]:
    """GPUs like the one that `describe` gave."""
    cuda = next((major for major in (12, 13) if importlib.util.find_spec(f"jax_cuda{major}_plugin")), None)
    if cuda is None:
        raise InputError(
            "Compiling for GPUs needs the CUDA compiler, which runs on any Linux machine. "
            'In Treadle\'s folder, run: pip install ".[plan]"'
        )
    from treadle.parallel.compat import load_gpu_compiler  # Before JAX, which it loads quietly.

    load_gpu_compiler(cuda)
    from jax.experimental import topologies

    shape = f"{nodes}x1x{gpus_per_node}"
    return topologies.get_topology_desc(platform="cuda", target_config=description, topology=shape).devices


def check_nodes(cluster: Cluster, nodes: int) -> None:
    most = MOST_GPUS // cluster.gpus_per_node
    if nodes not in range(1, most + 1):
        raise InputError(f"Cannot compile for {nodes!r} nodes. Choose a whole number from 1 to {most}.")


def describe(cluster: Cluster, chip: Chip) -> str:
    """XLA's GpuTargetConfigProto for one GPU, as text."""
    major, minor = chip.compute_capability
    return f"""
        platform_name: "CUDA"
        device_description_str: "NVIDIA {cluster.gpu.upper()}"
        runtime_version {{ major: 12 minor: 9 }}  # CUDA's. XLA uses fp8 kernels only where it knows one.
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} }}
            core_count: {chip.multiprocessors}
            fpus_per_core: {chip.lanes}
            clock_rate_ghz: {chip.clock_ghz}
            device_memory_size: {cluster.memory_bytes}
            memory_bandwidth: {int(cluster.memory_gb_per_s * 1e9)}
            l2_cache_size: {chip.l2_mib << 20}
            shared_memory_per_core: {chip.shared_kib << 10}
            shared_memory_per_block_optin: {(chip.shared_kib - 1) << 10}
            shared_memory_per_block: 49152
            threads_per_warp: 32
            threads_per_block_limit: 1024
            threads_per_core_limit: 2048
            registers_per_core_limit: 65536
            registers_per_block_limit: 65536
            block_dim_limit_x: 2147483647
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
        }}
    """
