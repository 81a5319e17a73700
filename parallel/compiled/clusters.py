"""Cluster descriptions: what one node holds and how fast its links are. Built in, or the user's own TOML."""

import dataclasses
import json
import math
import os
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.errors import InputError, suggest

FORMAT = 1
LARGEST_FILE = 1 << 20


@dataclass(frozen=True)
class Cluster:
    """One kind of node. Every figure is for one GPU, and every link speed for one direction."""

    name: str
    gpu: str
    """The chip that the compiler targets: a100, h100, h200 or b200."""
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
