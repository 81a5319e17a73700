"""Devices of a cluster that is not there. XLA's GPU compiler compiles for them, and nothing runs on them."""

import importlib.util
import os
from typing import Any, NamedTuple

from treadle.errors import InputError
from treadle.parallel.compiled.clusters import Cluster, load_cluster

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
