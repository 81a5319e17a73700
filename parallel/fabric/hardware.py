"""Checks of the path from one GPU to another: NVLink inside a node, and GPUDirect RDMA between nodes."""

import re
import shutil
import struct
from collections import Counter
from pathlib import Path

from treadle.parallel.cluster.environment import detect
from treadle.parallel.cluster.limits import MORE_CORES, enough_cores
from treadle.parallel.fabric.system import Check, System
from treadle.terminal import plural

# nvidia-smi's names for PCI paths, nearest first. NCCL counts NODE as PHB.
_DISTANCES = {"LOC": 0, "PIX": 1, "PXB": 2, "PHB": 3, "NODE": 3, "SYS": 4}
_NO_NIC = Check("unknown", "there is no active RDMA port to judge it by", "Fix the ports first.")


def nvlink(system: System) -> Check:
    paths = _topology(system)
    if not paths:
        return Check("unknown", "nvidia-smi topo -m shows no GPU", "Run it and read what it says.")
    if len(paths) == 1:
        return Check("pass", "one GPU needs no NVLink")
    links = Counter(paths[a].get(b, "?") for a in paths for b in paths if a < b)
    evidence = "pairs of GPUs: " + ", ".join(f"{count} by {link}" for link, count in sorted(links.items()))
    if not all(link.startswith("NV") for link in links):
        fix = "Expect PCIe speeds. If the node has NVSwitches, check that nvidia-fabricmanager runs."
        return Check("warn", evidence, fix)
    if down := system.run("nvidia-smi", "nvlink", "--status").lower().count("inactive"):
        return Check(
            "warn", f"{evidence}; {down} links inactive", "See nvidia-smi nvlink --status, and dmesg."
        )
    return Check("pass", evidence)


def verbs(system: System) -> Check:
    library = system.library("libibverbs.so.1")
    # Without an RDMA NIC nothing is broken: the host is simply not one for jobs on several nodes.
    has_nic = bool(system.glob("/sys/class/infiniband/*"))
    if not library or not system.loads(library):
        evidence = (
            f"libibverbs.so.1 {'does not load' if library else 'is missing'}, so NCCL uses TCP between nodes"
        )
        return Check("fail" if has_nic else "warn", evidence, "Install rdma-core, inside the container too.")
    if has_nic and not system.glob("/dev/infiniband/uverbs*"):
        fix = "Load ib_uverbs, and pass /dev/infiniband into the container."
        return Check("fail", "/dev/infiniband has no uverbs device, so NCCL uses TCP between nodes", fix)
    return Check("pass", f"{library.name} loads")


def ports(system: System) -> Check:
    every, active = system.glob("/sys/class/infiniband/*/ports/*"), _active_ports(system)
    if not every:
        return Check("warn", "no RDMA NIC, so NCCL uses TCP between nodes", "One node needs none.")
    kinds = Counter(f"{system.read(port / 'rate')} {system.read(port / 'link_layer')}" for port in active)
    evidence = f"{len(active)} of {len(every)} ports active"
    evidence += "".join(f", {count} at {kind}" for kind, count in sorted(kinds.items()))
    if down := [f"{port.parts[-3]}:{port.name}" for port in every if port not in active]:
        evidence += f"; down: {', '.join(down)}"
    fix = "Check cables and the subnet manager with ibstat."
    if not active:
        return Check("fail", evidence, fix)
    # Spare ports are often left unplugged. They matter when the GPUs outnumber those that work.
    return (
        Check("warn", evidence, fix) if down and len(active) < len(system.gpus) else Check("pass", evidence)
    )


def peer_memory(system: System) -> Check:
    if system.glob("/sys/module/nvidia_peermem/version") or system.glob(
        "/sys/kernel/mm/memory_peers/nv_mem*/version"
    ):
        return Check("pass", "peermem is loaded; only NCCL's log shows that it is used")
    kernel = tuple(map(int, re.findall(r"\d+", system.read("/proc/sys/kernel/osrelease"))[:2]))
    obstacles = {
        "the driver is not the open one": "Open Kernel" not in system.read("/proc/driver/nvidia/version"),
        "the kernel is older than 5.12": kernel < (5, 12),
        "NCCL_DMABUF_ENABLE is 0": system.nccl_settings.get("NCCL_DMABUF_ENABLE") == "0",
    }
    if not any(obstacles.values()):
        return Check("pass", "the driver and kernel offer DMA-BUF; only NCCL's log shows that it is used")
    reasons = " and ".join(reason for reason, holds in obstacles.items() if holds)
    fix = "As root: modprobe nvidia-peermem. Or use NVIDIA's open kernel driver on Linux 5.12 or later."
    return Check("fail" if _active_ports(system) else "warn", f"no peermem, and no DMA-BUF as {reasons}", fix)


def distance(system: System) -> Check:
    nics = {port.parts[-3] for port in _active_ports(system)}
    if not nics:
        return _NO_NIC
    level = system.nccl_settings.get("NCCL_NET_GDR_LEVEL", "PXB").upper()
    limit = int(level) if level.isdecimal() else _DISTANCES.get(level, _DISTANCES["PXB"])
    nearest = {}
    for gpu, paths in _topology(system).items():
        if known := [path for nic, path in paths.items() if nic in nics and path in _DISTANCES]:
            nearest[gpu] = min(known, key=_DISTANCES.__getitem__)
    if not nearest:
        return Check("unknown", "nvidia-smi topo -m shows no active NIC", "NCCL's log gives the distances.")
    if far := [f"{gpu} ({path})" for gpu, path in nearest.items() if _DISTANCES[path] > limit]:
        fix = "Give each GPU an active NIC on its PCIe switch, or try a higher NCCL_NET_GDR_LEVEL."
        return Check("warn", f"no active NIC within {level} of {', '.join(far)}", fix)
    return Check("pass", f"every GPU has an active NIC within {level}")


def acs(system: System) -> Check:
    if re.search(r"^flags.*\bhypervisor\b", system.read("/proc/cpuinfo"), re.MULTILINE):
        return Check("unknown", "a virtual machine needs ACS, and its host decides", "Ask whether ATS is on.")
    bridges = {
        above for gpu in system.gpus for above in gpu.resolve().parents if system.read(above / "class")
    }
    redirects = {bridge.name: _redirects(bridge) for bridge in sorted(bridges)}
    if on := [name for name, redirect in redirects.items() if redirect]:
        fix = "Turn ACS off in the BIOS, or as root for each: setpci -s BRIDGE ECAP_ACS+0x6.w=0000"
        return Check("warn", f"ACS sends peer traffic through the CPU at {', '.join(on)}", fix)
    if not redirects or None in redirects.values():
        return Check(
            "unknown", "only root can read the bridges' ACS bits", "Run: sudo lspci -vvv | grep ACSCtl"
        )
    return Check("pass", f"off on the {len(redirects)} bridges above the GPUs")


def memlock(system: System) -> Check:
    match = re.search(r"Max locked memory\s+(\w+)", system.read("/proc/self/limits"))
    if not match:
        return Check("unknown", "/proc/self/limits cannot be read", "Run: ulimit -l")
    if match[1] == "unlimited":
        return Check("pass", "unlimited")
    fix = "Set memlock to unlimited in limits.conf and for slurmd. In Docker: --ulimit memlock=-1"
    return Check("fail" if _active_ports(system) else "warn", f"{int(match[1]) >> 10} KiB may be locked", fix)


def shared_memory(system: System) -> Check:
    fix = "Give /dev/shm 1 GiB or more of free space. In Docker: --shm-size=1g"
    try:
        usage = shutil.disk_usage(system.locate("/dev/shm"))
    except OSError:
        return Check("warn", "there is no /dev/shm", fix)
    if usage.free < 2**29:
        return Check("warn", f"/dev/shm has {usage.free >> 20} MiB free", fix)
    return Check("pass", f"/dev/shm holds {usage.total / 2**30:.0f} GiB")


def cores(system: System) -> Check:
    mask = re.search(r"^Cpus_allowed:\s*([\da-f,]+)", system.read("/proc/self/status"), re.MULTILINE)
    on_host = len(re.findall(r"^processor\b", system.read("/proc/cpuinfo"), re.MULTILINE))
    if not (mask and on_host):
        return Check("unknown", "/proc does not say which cores this process may use", "Run: nproc")
    # Ranks that see the same GPUs split them.
    gpus = max(1, len(_topology(system)) // detect(system.env).local_size)
    allowed = min(int(mask[1].replace(",", ""), 16).bit_count(), on_host)
    evidence = f"{allowed} of {on_host} CPU cores for {plural(gpus, 'GPU')}"
    return (
        Check("pass", evidence)
        if enough_cores(allowed, on_host, gpus)
        else Check("warn", evidence, MORE_CORES)
    )


def _active_ports(system: System) -> list[Path]:
    every = system.glob("/sys/class/infiniband/*/ports/*")
    return [port for port in every if system.read(port / "state").endswith(" ACTIVE")]


def _topology(system: System) -> dict[str, dict[str, str]]:
    """The path from each GPU to each GPU and NIC, with NICs under the kernel's names."""
    text = system.run("nvidia-smi", "topo", "-m")
    names = dict(re.findall(r"(NIC\d+): (\S+)", text))
    header, *rows = [line.split() for line in text.splitlines() if re.match(r"\s*GPU\d+\s", line)] or [[]]
    columns = [names.get(column, column) for column in header]
    return {row[0]: dict(zip(columns, row[1:], strict=False)) for row in rows}


def _redirects(bridge: Path) -> bool | None:
    """Whether ACS redirects peer requests or completions. None if the kernel shows only the header."""
    try:
        config = (bridge / "config").read_bytes()
    except OSError:
        return None
    if len(config) < 256:
        return None
    offset, seen = 0x100, set()  # PCI Express lists its extended capabilities from here.
    while 0x100 <= offset <= len(config) - 8 and offset not in seen:
        seen.add(offset)
        capability, link, _, control = struct.unpack_from("<4H", config, offset)
        if capability == 0x000D:
            return bool(control & 0b1100)
        offset = link >> 4
    return False
