"""Checks that the driver, libraries and settings of one host fit together."""

import json
import re

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from treadle.parallel.cluster.gpus import CUBLAS_FIX, cublas_corrupts, generation_of
from treadle.parallel.fabric.system import Check, System, Unanswered

INSTALL = (
    'In Treadle\'s folder, run: pip install ".[cuda13]" (".[cuda12]" with a driver before 580, or a V100)'
)
_OLDEST_DRIVER = {12: 525, 13: 580}
_ASK_JAX = """
import json, os
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
import jax
print("devices:", json.dumps([device.device_kind for device in jax.devices() if device.platform == "gpu"]))
"""


def plugins(system: System) -> list[int]:
    """The major CUDA versions for which JAX's plugin is installed."""
    return [major for major in _OLDEST_DRIVER if system.package(f"jax-cuda{major}-plugin")]


def jax(system: System) -> Check:
    names = [
        "jax",
        "jaxlib",
        *(f"jax-cuda{major}-{part}" for major in plugins(system) for part in ("plugin", "pjrt")),
    ]
    versions = {name: package.version if (package := system.package(name)) else "missing" for name in names}
    evidence = ", ".join(f"{name} {version}" for name, version in versions.items())
    if len(plugins(system)) > 1:
        return Check("fail", evidence, "Uninstall the plugin and pjrt packages of one CUDA version.")
    # jax may be a patch release ahead. The compiled parts are built together, and must match exactly.
    compiled = {version for name, version in versions.items() if name != "jax"}
    if len(compiled) > 1 or versions["jax"].split(".")[:2] != versions["jaxlib"].split(".")[:2]:
        return Check("fail", evidence, f"Install one version of all of these: {', '.join(names)}.")
    treadle = system.package("treadle")
    for wanted in map(Requirement, (treadle and treadle.requires) or []):
        package = system.package(wanted.name) if wanted.name in ("jax", "flax") else None
        if package and not wanted.specifier.contains(package.version, prereleases=True):
            evidence += f"; Treadle is not tested with {wanted.name} {package.version}"
            return Check("warn", evidence, f'Run: pip install "{wanted.name}{wanted.specifier}"')
    return Check("pass", evidence)


def dali(system: System) -> Check:
    """DALI brings its own CUDA runtime, so it need not be built for JAX's."""
    builds = {
        f"nvidia-dali-cuda{major}0": f"DALI {package.version} for CUDA {major}"
        for major in _OLDEST_DRIVER
        if (package := system.package(f"nvidia-dali-cuda{major}0"))
    }
    if len(builds) > 1:
        fix = f"They share their files. Uninstall {' and '.join(builds)}, and install one again."
        return Check("fail", " and ".join(builds.values()), fix)
    if builds:
        return Check("pass", *builds.values())
    if not system.gpus:
        return Check("pass", "DALI is not installed, so the NumPy feed gives the same batches")
    return Check("warn", "DALI is not installed, so the NumPy feed runs", "pip install nvidia-dali-cuda120")


def driver(system: System) -> Check:
    match = re.search(r"Kernel Module.*? (\d+)(\.[\d.]+)", system.read("/proc/driver/nvidia/version"))
    if not match and system.gpus:
        return Check("fail", "a GPU is on the PCI bus, and no driver is loaded", "Install NVIDIA's driver.")
    match = match or re.search(r"(\d+)(\.[\d.]+)", _query(system, "driver_version"))
    if not match:
        return Check("unknown", "nvidia-smi gave no driver version", "Run nvidia-smi and read what it says.")
    major = max(plugins(system), default=12)
    evidence = f"{match[1]}{match[2]}; CUDA {major} needs {_OLDEST_DRIVER[major]} or later"
    if int(match[1]) < _OLDEST_DRIVER[major]:
        return Check("fail", evidence, "Upgrade the driver.")
    return Check("pass", evidence)


def cuda(system: System) -> Check:
    return _library(system, "nvidia-cuda-runtime", f"libcudart.so.{max(plugins(system), default=12)}")


def cublas(system: System) -> Check:
    library = _library(system, "nvidia-cublas", f"libcublas.so.{max(plugins(system), default=12)}")
    if library.status != "pass":
        return library
    version = tuple(int(number) for number in library.evidence.split(".")[:2])
    for capability in sorted(set(re.findall(r"\d+\.\d+", _query(system, "compute_cap")))):
        if cublas_corrupts(version, generation_of(capability)):
            harm = f"before 13.2 it can corrupt results in silence on compute capability {capability}"
            return Check("fail", f"{library.evidence}; {harm}", CUBLAS_FIX)
    return library


def cudnn(system: System) -> Check:
    return _library(system, "nvidia-cudnn", "libcudnn.so.9")


def nccl(system: System) -> Check:
    return _library(system, "nvidia-nccl", "libnccl.so.2")


def _library(system: System, wheel: str, file: str) -> Check:
    """Holds the wheel, or else the system's copy, to the range that JAX's plugin itself asks for."""
    major = max(plugins(system), default=12)
    plugin = system.package(f"jax-cuda{major}-plugin")
    if not plugin:
        return Check("fail", "JAX's CUDA plugin is not installed", INSTALL)
    names = (f"{wheel}-cu{major}", wheel)
    requirements = (Requirement(text) for text in plugin.requires or [])
    wanted = next(
        (requirement.specifier for requirement in requirements if requirement.name in names), SpecifierSet()
    )
    if package := system.package(names[0]) or system.package(names[1]):
        version, source = package.version, "wheel"
    elif path := system.library(file):
        version, source = path.name.partition(".so.")[2], "system's library"
        if not re.fullmatch(r"\d+(\.\d+)+", version):
            return Check("unknown", f"{path.name} does not name its version; JAX wants {wanted}", INSTALL)
        # A file's name stops short of the wheels' fourth number, which must not count against it.
        version += ".999" if version.count(".") == 2 else ""
    else:
        return Check("fail", f"neither {names[0]} nor {file} is installed", INSTALL)
    evidence = f"{version.removesuffix('.999')} ({source}); JAX wants {wanted or 'any'}"
    return (
        Check("pass", evidence)
        if wanted.contains(version, prereleases=True)
        else Check("fail", evidence, INSTALL)
    )


def gpus(system: System) -> Check:
    present = len(_query(system, "name").strip().splitlines())
    match = re.search(r"^devices: (.*)", system.run(system.python, "-c", _ASK_JAX, slowness=4), re.MULTILINE)
    kinds = json.loads(match[1]) if match else []
    limits = [name for name in ("CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS") if name in system.env]
    evidence = f"JAX sees {len(kinds)} of {present} GPUs" + "".join(
        f", {kind}" for kind in sorted(set(kinds))
    )
    if len(system.gpus) > present:
        fix = (
            "That is expected in a job that was given part of a node. Otherwise look for Xid errors in dmesg."
        )
        return Check("warn" if kinds else "fail", f"{evidence}; the PCI bus has {len(system.gpus)}", fix)
    if len(kinds) < present or not kinds:
        fix = f"Unset {' and '.join(limits)} unless you mean it." if limits else INSTALL
        return Check("warn" if kinds else "fail", evidence, fix)
    return Check("pass", evidence)


def _query(system: System, field: str) -> str:
    return system.run("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader")


_ON, _OFF, _ANY = "[1-9].*", "0", ".+"
_HARMFUL_NCCL = [
    ("NCCL_IB_DISABLE", _ON, "forces TCP between nodes"),
    ("NCCL_NET", "(?i)socket", "forces TCP between nodes"),
    ("NCCL_NET_GDR_LEVEL", "(?i)0|LOC", "turns GPUDirect RDMA off"),
    ("NCCL_IB_GDR_LEVEL", _OFF, "turns GPUDirect RDMA off"),
    ("NCCL_IB_CUDA_SUPPORT", _OFF, "turns GPUDirect RDMA off"),
    ("NCCL_NET_GDR_READ", _OFF, "sends through host memory"),
    ("NCCL_DMABUF_ENABLE", _OFF, "leaves GPUDirect RDMA to peermem alone"),
    ("NCCL_P2P_DISABLE", _ON, "turns NVLink off"),
    ("NCCL_P2P_LEVEL", "(?i)0|LOC", "turns NVLink off"),
    ("NCCL_MNNVL_ENABLE", _OFF, "turns NVLink between hosts off"),
    ("NCCL_SHM_DISABLE", _ON, "sends over the network where peer-to-peer fails"),
    ("NCCL_NVLS_ENABLE", _OFF, "turns reduction in the NVSwitch off"),
    ("NCCL_ALGO", _ANY, "overrides NCCL's choice for every size"),
    ("NCCL_PROTO", _ANY, "overrides NCCL's choice for every size"),
    ("NCCL_MAX_NCHANNELS", "[1-3]", "leaves too few channels to fill the links"),
    ("NCCL_DEBUG", "(?i)TRACE", "logs every call"),
]
_HARMFUL_XLA = [
    ("xla_gpu_enable_latency_hiding_scheduler=(?:false|0)", "stops collectives from overlapping compute"),
    ("xla_gpu_disable_async_collectives=\\S+", "stops collectives from overlapping compute"),
    ("xla_gpu_autotune_level=0", "turns the choice of fast kernels off"),
    ("xla_disable_all_hlo_passes(?:=true|=1)?", "turns optimization off"),
    ("xla_backend_optimization_level=0", "turns optimization off"),
]


def settings(system: System) -> Check:
    flags = system.env.get("XLA_FLAGS", "")
    harms = [
        f"{name}={system.nccl_settings[name]} {harm}"
        for name, value, harm in _HARMFUL_NCCL
        if re.fullmatch(value, system.nccl_settings.get(name, ""))
    ]
    harms += [
        f"{match[0]} {harm}" for flag, harm in _HARMFUL_XLA if (match := re.search(rf"--{flag}(?!\S)", flags))
    ]
    if flags:
        # XLA aborts on a flag that it does not know, and only XLA knows which those are.
        try:
            system.run(system.python, "-c", _ASK_JAX, slowness=4 if system.gpus else 1)
        except Unanswered as error:
            if unknown := re.search(r"Unknown flags? in XLA_FLAGS: (.*)", str(error)):
                harms.append(f"{unknown[1].strip()} is unknown to this XLA, which aborts on it")
    if harms:
        fix = "Remove these from the environment, ~/.nccl.conf and /etc/nccl.conf, unless you mean them."
        return Check("warn", "; ".join(harms), fix)
    return Check("pass", "nothing harmful in NCCL_* or XLA_FLAGS")
