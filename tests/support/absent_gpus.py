"""Has the real cuDNN and Mosaic build their kernels for GPUs that are not here. No number is computed."""

import ctypes
import functools
import re
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

import jax

from treadle.parallel.compiled.clusters import CHIPS, Chip, absent_devices, describe, load_cluster

# From NVIDIA's datasheets.
CARDS = CHIPS | {
    "v100": Chip((7, 0), 80, 64, 97, 6, 1.53),
    "t4": Chip((7, 5), 40, 64, 65, 4, 1.59),
    "l4": Chip((8, 9), 58, 128, 100, 48, 2.04),
    "rtx5090": Chip((12, 0), 170, 128, 100, 96, 2.41),
}
DEVICELESS = {"xla_gpu_cudnn_deviceless_compilation_mode": "CUDNN_DEVICELESS_COMPILATION_ALWAYS"}
NO_DRIVER = 34  # CUDA_ERROR_STUB_LIBRARY


@functools.cache
def load_driver():
    """cuDNN loads each kernel that it builds, so it wants a libcuda. This one does that, and nothing else."""
    header = metadata.distribution("nvidia-cuda-runtime-cu12").locate_file(
        "nvidia/cuda_runtime/include/cuda.h"
    )
    lines = ["static long handle[64];"]
    for name in sorted(set(re.findall(r"\bcu[A-Z]\w+", header.read_text()))):
        if re.fullmatch(
            r"cu(Library|Module)Load.*|cuLibraryGet(Kernel|Module)|cu(Kernel|Module)GetFunction", name
        ):
            lines.append(f"int {name}(void **out) {{ *out = handle; return 0; }}")
        elif re.fullmatch(r"cu(Library|Module)Unload|cu(Func|Kernel)Set.*", name):
            lines.append(f"int {name}() {{ return 0; }}")
        else:
            lines.append(f"int {name}() {{ return {NO_DRIVER}; }}")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "libcuda.so.1")
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-xc", "-", "-o", library]
        subprocess.run(command, input="\n".join(lines), text=True, check=True)
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)  # Whoever asks for that name now gets this one.


@functools.cache
def gpus(card, nodes=1, per_node=1):
    load_driver()
    major, minor, patch, _ = metadata.version("nvidia-cudnn-cu12").split(".")
    cluster = load_cluster(f"dgx-{card if card in CHIPS else 'h100'}")
    description = describe(cluster, CARDS[card]).replace(
        "gpu_device_info {", f'gpu_device_info {{ dnn_version: "{major}.{minor}.{patch}"'
    )
    return absent_devices(
        f"{description} dnn_version_info {{ major: {major} minor: {minor} }}", nodes, per_node
    )


def lowering_for(devices):
    """Mosaic takes its instructions from the default device. It keeps the first GPU's for a whole process."""
    return jax.default_device(devices[0])


def lowered(function, card, arguments):
    """`function` for one such card, of arguments that are given as a shape and a type."""
    mesh = jax.sharding.Mesh(gpus(card), "gpu")
    on_it = jax.sharding.NamedSharding(mesh, jax.P())
    with jax.set_mesh(mesh):
        traced = jax.jit(function).trace(*(jax.ShapeDtypeStruct(*each, sharding=on_it) for each in arguments))
        with lowering_for(gpus(card)):
            return traced.lower(lowering_platforms=("cuda",))


def compiled(lowering, options):
    return lowering.compile(options | DEVICELESS)


def compiled_check(check, card, options):
    """The fused half of a check that a run makes before its first step."""

    def both_ways(*arguments):
        out, pullback = jax.vjp(check.fast, *arguments)
        return pullback(out)

    return compiled(lowered(both_ways, card, [(shape, check.dtype) for shape in check.shapes]), options)


def workspaces(executable):
    """The most bytes that cuDNN asked for in a "forward" and in a "backward" call, if there is one."""
    largest = {}
    calls = r'^.*? = (.*?) custom-call\(.*custom_call_target="(__cudnn\$fmha\w+)"'
    for results, target in re.findall(calls, executable.as_text(), re.MULTILINE):
        way = "backward" if target.endswith("Backward") else "forward"
        largest[way] = max(largest.get(way, 0), int(re.search(r"u8\[(\d+)\]", results)[1]))
    return largest
